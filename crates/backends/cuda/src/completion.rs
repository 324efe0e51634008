//! Fences, and the thread that calls back when they are passed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use ferrox_runtime::executor::{Callback, Fence};
use ferrox_runtime::{Result, catch_panic};
use parking_lot::Mutex;

use crate::collectives::Lane;
use crate::driver::stream::Event;
use crate::gpu::Gpu;
use crate::{background, shutdown};

/// The thread stays awake this long after a callback: waking it would cost a run of small calls more than they take.
const LINGER: Duration = Duration::from_micros(500);

pub struct Completions {
    requests: Sender<Arc<EventFence>>,
    /// How many fences there have been, and the number of the latest that the thread has been asked to wait for.
    /// Each is held while the stream or the thread is given the fence, so that their order is that of the numbers.
    recorded: Mutex<u64>,
    latest_awaited: Mutex<u64>,
    spare_events: Mutex<Vec<Event>>,
}

pub struct EventFence {
    gpu: &'static Gpu,
    /// Taken only on drop.
    event: Option<Event>,
    /// Each of an execution's results asks for itself, and there may be hundreds, so the driver is asked only once.
    is_passed: AtomicBool,
    /// While there are any, a thread is waiting to call them.
    callbacks: Mutex<Vec<Callback>>,
    number: u64,
    /// How many were issued before it.
    collectives: u64,
}

impl Completions {
    pub fn start() -> Result<Self> {
        let (requests, receiver) = mpsc::channel();
        let serve = move || std::iter::from_fn(|| next(&receiver)).for_each(|fence| fence.announce());
        background::start_thread("ferrox-done", serve)?;
        let (recorded, latest_awaited, spare_events) = Default::default();
        Ok(Self { requests, recorded, latest_awaited, spare_events })
    }
}

fn next(requests: &Receiver<Arc<EventFence>>) -> Option<Arc<EventFence>> {
    let start = Instant::now();
    while start.elapsed() < LINGER {
        match requests.try_recv() {
            Ok(request) => return Some(request),
            Err(_) => thread::yield_now(),
        }
    }
    requests.recv().ok()
}

impl EventFence {
    pub fn record(gpu: &'static Gpu) -> Result<Self> {
        let _active = gpu.context.activate()?;
        let spare = gpu.completions.spare_events.lock().pop();
        let event = spare.map_or_else(Event::new, Ok)?;
        let number = {
            let mut recorded = gpu.completions.recorded.lock();
            gpu.stream.record(&event)?;
            *recorded += 1;
            *recorded
        };
        let collectives = gpu.used_lane().map_or(0, Lane::issued);
        Ok(Self { gpu, event: Some(event), is_passed: false.into(), callbacks: Mutex::default(), number, collectives })
    }

    /// Waits for the fence, and calls its callbacks.
    fn announce(&self) {
        let outcome = self.wait();
        // What a callback would touch, even by being dropped, may be gone.
        while shutdown::is_exiting() {
            thread::park();
        }
        let callbacks = std::mem::take(&mut *self.callbacks.lock());
        for callback in callbacks {
            // A callback's panic has nobody to go to, and must not stop the others.
            let _ = catch_panic(|| {
                callback(outcome.clone());
                Ok(())
            });
        }
    }

    /// For when the event has happened.
    fn pass(&self) -> Result<()> {
        self.gpu.used_lane().map_or(Ok(()), |lane| lane.check(self.collectives))?;
        self.is_passed.store(true, Ordering::Release);
        Ok(())
    }
}

impl Fence for EventFence {
    fn poll(&self) -> Option<Result<()>> {
        if self.is_passed.load(Ordering::Acquire) {
            return Some(Ok(()));
        }
        let outcome = match self.gpu.context.activate() {
            Ok(_active) => self.event.as_ref().and_then(Event::poll)?,
            Err(error) => Err(error),
        };
        Some(outcome.and_then(|()| self.pass()))
    }

    fn wait(&self) -> Result<()> {
        if !self.is_passed.load(Ordering::Acquire) {
            let _active = self.gpu.context.activate()?;
            self.event.iter().try_for_each(Event::wait)?;
            self.pass()?;
        }
        Ok(())
    }

    fn on_done(self: Arc<Self>, callback: Callback) {
        let mut callbacks = self.callbacks.lock();
        if !callbacks.is_empty() {
            return callbacks.push(callback);
        }
        if let Some(outcome) = self.poll() {
            drop(callbacks);
            return callback(outcome);
        }
        callbacks.push(callback);
        drop(callbacks);
        // The thread takes its fences in turn, so one that is before another that it has gets a thread of its own.
        let (completions, fence) = (&self.gpu.completions, self.clone());
        let mut latest = completions.latest_awaited.lock();
        *latest = self.number.max(*latest);
        let is_handed_over = match *latest > self.number {
            true => background::start_thread("ferrox-done", move || fence.announce()).is_ok(),
            false => completions.requests.send(fence).is_ok(),
        };
        drop(latest);
        if !is_handed_over {
            self.announce();
        }
    }
}

impl Drop for EventFence {
    fn drop(&mut self) {
        self.gpu.completions.spare_events.lock().extend(self.event.take());
    }
}
