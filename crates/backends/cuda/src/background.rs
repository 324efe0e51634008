//! Preparation that outlasts the call that began it: loading libraries, planning and assembling.

use std::thread;
use std::time::Duration;

use ferrox_runtime::{Error, Result};
use parking_lot::{Condvar, Mutex};

/// Loading code can wait for the card, which may be running something endless.
const PATIENCE: Duration = Duration::from_secs(30);

static UNFINISHED: Mutex<usize> = Mutex::new(0);
static FINISHED: Condvar = Condvar::new();

struct Task;

impl Drop for Task {
    fn drop(&mut self) {
        *UNFINISHED.lock() -= 1;
        FINISHED.notify_all();
    }
}

/// The same work, which counts as unfinished from now until it has run.
pub fn counted(work: impl FnOnce() + Send) -> impl FnOnce() + Send {
    *UNFINISHED.lock() += 1;
    let task = Task;
    move || {
        work();
        drop(task);
    }
}

/// Prepares something on a thread of its own.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    start_thread(name, counted(work))
}

pub fn start_thread(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = thread::Builder::new().name(name.into()).spawn(work);
    thread.map(drop).map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))
}

/// Call this before changing the environment. NVIDIA's libraries read it as they load, plan and assemble, and glibc
/// before 2.41 frees it under a reader.
pub fn finish_preparation() {
    FINISHED.wait_while_for(&mut UNFINISHED.lock(), |unfinished| *unfinished > 0, PATIENCE);
}
