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

type Request = (Arc<EventFence>, Callback);

pub struct Completions {
    requests: Sender<Request>,
    spare_events: Mutex<Vec<Event>>,
}

pub struct EventFence {
    gpu: &'static Gpu,
    /// Taken only on drop.
    event: Option<Event>,
    /// Each of an execution's results asks for itself, and there may be hundreds, so the driver is asked only once.
    is_passed: AtomicBool,
    is_awaited: AtomicBool,
    /// How many were issued before it.
    collectives: u64,
}

impl Completions {
    pub fn start() -> Result<Self> {
        let (requests, receiver) = mpsc::channel();
        background::start_thread("ferrox-done", move || serve(&receiver))?;
        Ok(Self { requests, spare_events: Mutex::default() })
    }
}

fn serve(requests: &Receiver<Request>) {
    while let Some((fence, callback)) = next(requests) {
        let outcome = fence.wait();
        if shutdown::is_exiting() {
            // What the callback would touch, even by being dropped, may be gone.
            loop {
                thread::park();
            }
        }
        // A callback's panic has nobody to go to, and must not stop the others.
        let _ = catch_panic(|| {
            callback(outcome);
            Ok(())
        });
    }
}

fn next(requests: &Receiver<Request>) -> Option<Request> {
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
        gpu.stream.record(&event)?;
        let collectives = gpu.used_lane().map_or(0, Lane::issued);
        Ok(Self { gpu, event: Some(event), is_passed: false.into(), is_awaited: false.into(), collectives })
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
        let is_known_pending = self.is_awaited.load(Ordering::Relaxed) && !self.is_passed.load(Ordering::Acquire);
        if !is_known_pending && let Some(outcome) = self.poll() {
            return callback(outcome);
        }
        self.is_awaited.store(true, Ordering::Relaxed);
        if let Err(mpsc::SendError((fence, callback))) = self.gpu.completions.requests.send((self, callback)) {
            callback(fence.wait());
        }
    }
}

impl Drop for EventFence {
    fn drop(&mut self) {
        self.gpu.completions.spare_events.lock().extend(self.event.take());
    }
}
