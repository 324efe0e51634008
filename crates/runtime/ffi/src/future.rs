//! The futures of handlers that finish after they have returned, and the threads on which they do so.

use std::sync::OnceLock;

use parking_lot::{Condvar, Mutex};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{Error, Result};

#[derive(Default)]
pub struct Future {
    outcome: Mutex<Option<Result<()>>>,
    is_set: Condvar,
}

impl Future {
    pub fn set(&self, outcome: Result<()>) {
        *self.outcome.lock() = Some(outcome);
        self.is_set.notify_all();
    }

    pub fn wait(&self) -> Result<()> {
        let mut outcome = self.outcome.lock();
        self.is_set.wait_while(&mut outcome, |outcome| outcome.is_none());
        outcome.take().unwrap_or(Ok(()))
    }
}

/// It is not a device's pool, because one of that pool's threads, perhaps the only one, waits for these tasks.
pub fn pool() -> Result<&'static ThreadPool> {
    /// What the C library gives a thread, and so what handlers are tested with.
    const STACK_BYTES: usize = 8 << 20;
    static POOL: OnceLock<Result<ThreadPool>> = OnceLock::new();
    let start = || {
        let builder = ThreadPoolBuilder::new().thread_name(|index| format!("ferrox-ffi-{index}"));
        let pool = builder.stack_size(STACK_BYTES).build();
        pool.map_err(|error| Error::unready(format!("cannot start a thread: {error}")))
    };
    POOL.get_or_init(start).as_ref().map_err(Error::clone)
}
