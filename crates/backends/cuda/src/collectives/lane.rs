//! The stream that a card's collectives run in, beside its computation, and the thread that watches them.
//!
//! A kernel of NCCL's waits for its peers for ever. The watcher aborts it, which lets the work behind it run on
//! whatever it left, so from then on every fence behind it reports the failure.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use ferrox_runtime::{Error, Result};
use parking_lot::Mutex;

use super::Link;
use super::api::Handle;
use crate::background::start_thread;
use crate::driver::log_failure;
use crate::driver::stream::{Counter, Event, Stream};
use crate::gpu::Gpu;
use crate::tracer::timed_in;

const WATCH_INTERVAL: Duration = Duration::from_millis(20);

pub struct Lane {
    /// One for all groups, so that every card runs its collectives in the program's order.
    stream: Stream,
    inputs_ready: Event,
    issued: AtomicU64,
    /// Rises as each collective starts, and again as it ends. The watcher cannot ask the driver, whose locks may be
    /// held by a thread that waits for the card.
    progress: Counter,
    watcher: Sender<(u64, Link)>,
    links: Mutex<Vec<Link>>,
    /// With the number of collectives that had finished by then.
    failure: OnceLock<(u64, Error)>,
}

impl Lane {
    /// Starts it on first use. The context must be active.
    pub fn of(gpu: &'static Gpu) -> Result<&'static Self> {
        let start = || {
            if !gpu.context.card().can_set_counters()? {
                let name = &gpu.target.name;
                return Err(Error::unavailable(format!(
                    "collectives need stream memory operations, which {name} lacks"
                )));
            }
            let (watcher, collectives) = mpsc::channel();
            start_thread("ferrox-watch", move || watch(&collectives))?;
            let (issued, links, failure) = Default::default();
            let (stream, inputs_ready, progress) = (Stream::urgent()?, Event::new()?, Counter::new()?);
            Ok(Self { stream, inputs_ready, issued, progress, watcher, links, failure })
        };
        gpu.lane.get_or_try_init(start)
    }

    /// How many collectives have been issued.
    pub fn issued(&self) -> u64 {
        self.issued.load(SeqCst)
    }

    /// Fails if any of the first `count` collectives was aborted.
    pub fn check(&self, count: u64) -> Result<()> {
        self.failure.get().filter(|(finished, _)| count > *finished).map_or(Ok(()), |(_, error)| Err(error.clone()))
    }

    pub(super) fn add(&self, link: Link) {
        self.links.lock().push(link);
    }

    /// Has what `issue` issues follow the compute stream's work so far, and gives its end.
    pub(super) fn run(&self, link: &Link, issue: impl FnOnce(&Stream) -> Result<()>) -> Result<Event> {
        self.check(u64::MAX)?;
        let (number, done) = (self.issued.fetch_add(1, SeqCst), Event::new()?);
        link.gpu.stream.record(&self.inputs_ready)?;
        self.stream.wait(&self.inputs_ready)?;
        self.stream.set(&self.progress, 2 * number + 1)?;
        self.watcher.send((number, link.clone())).map_err(|_| Error::internal("nothing watches the collectives"))?;
        timed_in(link.gpu, &self.stream, || issue(&self.stream))?;
        self.stream.record(&done)?;
        self.stream.set(&self.progress, 2 * number + 2)?;
        Ok(done)
    }

    /// Aborts every communicator, each on a thread of its own, since that waits for the kernels of the others.
    pub(super) fn stop(&self, error: &Error) {
        self.failure.get_or_init(|| (self.progress.get() / 2, error.clone()));
        for link in self.links.lock().drain(..) {
            log_failure(start_thread("ferrox-abort", move || log_failure(link.close())));
        }
    }
}

/// A collective's time counts from when its card reaches it, however long the work before it takes.
fn watch(collectives: &Receiver<(u64, Link)>) {
    for (number, link) in collectives {
        let has_reached = |mark| link.lane.progress.get() >= 2 * number + mark;
        let mut was_running = false;
        while !has_reached(2) && !was_running {
            was_running = has_reached(1);
            thread::sleep(WATCH_INTERVAL);
        }
        let poll = || if has_reached(2) { Ok(Some(())) } else { link.with_handle(Handle::is_ready).map(|_| None) };
        if let Err(error) = link.group.wait_for(poll) {
            link.lane.stop(&error);
        }
    }
}
