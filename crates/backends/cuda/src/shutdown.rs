//! Keeps the process's exit from tearing NVIDIA's libraries down under a thread that is inside them.

#![expect(unsafe_code, reason = "calls the C library")]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{process, thread};

use ferrox_runtime::{Error, Result, catch_panic, fork};

/// A step that takes longer is waiting for the card, and the process should end regardless.
const PATIENCE: Duration = Duration::from_secs(2);

static EXITING: AtomicBool = AtomicBool::new(false);
static STEPS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The main thread's destructors run before any library's exit handler, whenever that was registered.
    static ON_MAIN_THREAD: Hook = const { Hook };
}

/// The loader runs this, mostly on the main thread, which need not be the one that starts an executor.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = hook_main_thread;

struct Hook;

impl Drop for Hook {
    fn drop(&mut self) {
        wait_for_steps();
    }
}

/// Has exit wait for the steps in progress. Exit handlers run last first, so call it again after loading a library.
pub fn install() {
    hook_main_thread();
    // SAFETY: the handler is a plain function that does not unwind.
    unsafe { libc::atexit(wait_for_steps) };
}

extern "C" fn hook_main_thread() {
    // SAFETY: this system call takes no argument.
    if unsafe { libc::syscall(libc::SYS_gettid) } == process::id().into() {
        ON_MAIN_THREAD.with(|_| ());
    }
}

/// Runs a step inside the driver or a library, unless the process is exiting or is a forked child.
pub fn guarded<T>(step: impl FnOnce() -> Result<T>) -> Result<T> {
    fork::refuse_child()?;
    STEPS.fetch_add(1, SeqCst);
    let outcome = if is_exiting() { Err(Error::unavailable("the process is exiting")) } else { catch_panic(step) };
    STEPS.fetch_sub(1, SeqCst);
    outcome
}

pub fn is_exiting() -> bool {
    EXITING.load(SeqCst)
}

extern "C" fn wait_for_steps() {
    // A forked child inherits the count of steps, but not their threads.
    if EXITING.swap(true, SeqCst) || fork::is_child() {
        return;
    }
    let start = Instant::now();
    while STEPS.load(SeqCst) > 0 && start.elapsed() < PATIENCE {
        thread::sleep(Duration::from_millis(1));
    }
}
