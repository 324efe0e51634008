//! Each device has a queue, which issues its jobs one at a time and in order while the caller runs ahead.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;

use parking_lot::{Condvar, Mutex};
use rayon::ThreadPoolBuilder;

use crate::event::Issued;
use crate::{Error, Event, Result, catch_panic};

/// How far a caller may run ahead: in jobs, and in the memory that they hold.
const DEPTH: usize = 32;
const WAITING_BYTES: usize = 256 << 20;
/// Libraries and Cranelift's code keep scratch arrays on the stack.
const STACK_BYTES: usize = 16 << 20;

thread_local! {
    /// The address of the queue that this thread serves.
    static SERVED: Cell<usize> = const { Cell::new(0) };
    /// The address of the queue whose job is calling a host handler on this thread.
    static SUSPENDED: Cell<usize> = const { Cell::new(0) };
    /// The number of the event of the job that this thread has taken from its queue.
    static JOB: Cell<u64> = const { Cell::new(0) };
}

/// Whether this thread is inside [`Queue::suspend`] of any queue.
pub(crate) fn is_in_handler() -> bool {
    SUSPENDED.get() != 0
}

/// Whether this thread may wait for work that has been submitted, none of which can then be waiting for it.
pub(crate) fn may_wait() -> bool {
    SERVED.get() == 0 && !is_in_handler()
}

/// Runs jobs one at a time and in order: a quick one on the caller's thread if nothing is ahead, any other on its own.
pub(crate) struct Queue {
    shared: Arc<Shared>,
    /// How many threads share out a job's work.
    threads: usize,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    work: Condvar,
    room: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<(Event, Box<dyn FnOnce() -> Issued + Send>)>,
    busy: bool,
    closed: bool,
}

impl Queue {
    /// The thread of a queue that `computes` is one of a pool, so it shares work out and takes part without a
    /// hand-over.
    pub fn new(computes: bool) -> Result<Self> {
        let shared = Arc::<Shared>::default();
        let served = shared.clone();
        let refused = |error: &dyn std::fmt::Display| Error::unavailable(format!("cannot start a thread: {error}"));
        let mut threads = 1;
        if computes {
            let builder = ThreadPoolBuilder::new().thread_name(|index| format!("ferrox-core-{index}"));
            let pool = builder.stack_size(STACK_BYTES).build().map_err(|error| refused(&error))?;
            threads = pool.current_num_threads();
            // A pool lasts until what was spawned in it has ended.
            pool.spawn(move || served.serve());
        } else {
            let builder = thread::Builder::new().name("ferrox-stream".into()).stack_size(STACK_BYTES);
            builder.spawn(move || served.serve()).map_err(|error| refused(&error))?;
        }
        Ok(Self { shared, threads })
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The job is dropped, with all that it holds, before its event is ready.
    pub fn submit(&self, quick: bool, job: impl FnOnce() -> Issued + Send + 'static) -> Event {
        if self.is_suspended() {
            return Event::issued(catch_panic(job));
        }
        let mut state = self.shared.state.lock();
        if !quick || state.busy || !state.jobs.is_empty() {
            let event = Event::pending();
            state.jobs.push_back((event.clone(), Box::new(job)));
            self.shared.work.notify_one();
            return event;
        }
        state.busy = true;
        drop(state);
        let issued = catch_panic(job);
        let mut state = self.shared.state.lock();
        state.busy = false;
        if !state.jobs.is_empty() {
            self.shared.work.notify_one();
        }
        Event::issued(issued)
    }

    /// Waits until there is room for a job that holds `bytes` of new memory.
    pub fn wait_for_room(&self, bytes: usize) {
        let depth = (WAITING_BYTES / bytes.max(1)).clamp(1, DEPTH);
        let mut state = self.shared.state.lock();
        while state.jobs.len() >= depth && SERVED.get() != Arc::as_ptr(&self.shared).addr() {
            self.shared.room.wait(&mut state);
        }
    }

    /// Waits until the jobs submitted so far have been issued and dropped, unless one of them may wait for this thread.
    pub fn drain(&self) {
        if may_wait() {
            let _ = self.submit(true, || Ok(None)).wait();
        }
    }

    /// Calls a host handler from a job. What the handler submits runs at once, for it could never run after the job.
    pub fn suspend<T>(&self, handler: impl FnOnce() -> Result<T>) -> Result<T> {
        let outer = SUSPENDED.replace(Arc::as_ptr(&self.shared).addr());
        let outcome = catch_panic(handler);
        SUSPENDED.set(outer);
        outcome
    }

    /// Whether this thread is inside [`Self::suspend`], so that its jobs overtake those that wait.
    pub fn is_suspended(&self) -> bool {
        SUSPENDED.get() == Arc::as_ptr(&self.shared).addr()
    }

    /// Whether this thread is in a host handler, and the work of `event` may be waiting for that to return.
    pub fn overtakes(&self, event: &Event) -> bool {
        self.is_suspended() && event.poll_issued().is_none() && event.number() >= JOB.get()
    }

    /// Waits until the work of `event` has been issued.
    pub fn wait_issued(&self, event: &Event) -> Result<()> {
        match self.overtakes(event) {
            true => {
                Err(Error::invalid_argument("a host callback used an array that is computed only after it returns"))
            }
            false => event.wait_issued(),
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.shared.state.lock().closed = true;
        self.shared.work.notify_one();
    }
}

impl Shared {
    fn serve(&self) {
        SERVED.set(std::ptr::from_ref(self).addr());
        loop {
            let mut state = self.state.lock();
            self.work.wait_while(&mut state, |state| state.busy || state.jobs.is_empty() && !state.closed);
            let Some((event, job)) = state.jobs.pop_front() else { return };
            state.busy = true;
            drop(state);
            self.room.notify_all();
            JOB.set(event.number());
            let issued = catch_panic(job);
            self.state.lock().busy = false;
            event.set_issued(issued);
        }
    }
}
