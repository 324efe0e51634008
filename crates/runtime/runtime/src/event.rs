//! [`Event`] tracks asynchronous work through its two stages: being issued to the stream, and finishing on the device.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::executor::{Callback, Fence};
use crate::{Result, catch_panic, fork};

/// The outcome of issuing work, and where it ends in the stream if it is not done already.
pub(crate) type Issued = Result<Option<Arc<dyn Fence>>>;

/// Work is first issued to the stream, and then done there; its event is ready after both.
#[derive(Clone)]
pub struct Event(Arc<State>);

#[derive(Default)]
struct State {
    issued: OnceLock<Issued>,
    /// Counts the events that were pending when they were made. Work waits only for work with a lower number.
    number: u64,
    /// Those that came before the work was issued.
    callbacks: Mutex<Vec<Callback>>,
}

impl Event {
    /// An event that is ready from the start.
    pub fn ready(outcome: Result<()>) -> Self {
        Self::issued(outcome.map(|()| None))
    }

    pub(crate) fn issued(issued: Issued) -> Self {
        Self(Arc::new(State { issued: issued.into(), ..State::default() }))
    }

    pub(crate) fn pending() -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self(Arc::new(State { number: MADE.fetch_add(1, Ordering::Relaxed), ..State::default() }))
    }

    pub(crate) fn number(&self) -> u64 {
        self.0.number
    }

    pub(crate) fn set_issued(&self, issued: Issued) {
        let issued = self.0.issued.get_or_init(|| issued);
        let callbacks = std::mem::take(&mut *self.0.callbacks.lock());
        for callback in callbacks {
            // A callback's panic has nobody to go to, and must not stop the stream.
            let _ = catch_panic(|| {
                call_when_done(issued, callback);
                Ok(())
            });
        }
    }

    /// The outcome of issuing the work, if that has happened.
    pub(crate) fn poll_issued(&self) -> Option<Result<()>> {
        self.0.issued.get().map(outcome)
    }

    pub(crate) fn wait_issued(&self) -> Result<()> {
        outcome(self.0.issued.wait())
    }

    /// The outcome in a forked child, where only what the host had finished ever will be.
    fn inherited(&self) -> Option<Result<()>> {
        let refusal = fork::refuse_child().err()?;
        Some(match self.0.issued.get() {
            None | Some(Ok(Some(_))) => Err(refusal),
            Some(issued) => outcome(issued),
        })
    }

    /// The outcome, if the work is over.
    pub fn poll(&self) -> Option<Result<()>> {
        if let Some(outcome) = self.inherited() {
            return Some(outcome);
        }
        match self.0.issued.get()? {
            Ok(Some(fence)) => fence.poll(),
            issued => Some(outcome(issued)),
        }
    }

    pub fn is_ready(&self) -> bool {
        self.poll().is_some()
    }

    pub fn wait(&self) -> Result<()> {
        if let Some(outcome) = self.inherited() {
            return outcome;
        }
        match self.0.issued.wait() {
            Ok(Some(fence)) => fence.wait(),
            issued => outcome(issued),
        }
    }

    /// Calls `callback` when the work is over, on this thread or one of the device's. It must not wait for the device.
    pub fn on_ready(&self, callback: impl FnOnce(Result<()>) + Send + 'static) {
        if let Some(outcome) = self.inherited() {
            return callback(outcome);
        }
        let mut callbacks = self.0.callbacks.lock();
        match self.0.issued.get() {
            None => callbacks.push(Box::new(callback)),
            Some(issued) => {
                drop(callbacks);
                call_when_done(issued, Box::new(callback));
            }
        }
    }
}

fn outcome(issued: &Issued) -> Result<()> {
    issued.as_ref().map(drop).map_err(Clone::clone)
}

fn call_when_done(issued: &Issued, callback: Callback) {
    match issued {
        Ok(Some(fence)) => fence.clone().on_done(callback),
        issued => callback(outcome(issued)),
    }
}
