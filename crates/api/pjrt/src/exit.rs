//! Keeps our threads out of the caller's code once its interpreter is shutting down. Python ends a thread that asks
//! for its lock then by unwinding it, which aborts the process.

use std::thread::{self, ThreadId};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// A callback that takes longer is taken to be stuck, and the process should end regardless.
const PATIENCE: Duration = Duration::from_secs(10);

static GATE: Mutex<Gate> = Mutex::new(Gate { stage: Stage::Open, running: 0 });
static IDLE: Condvar = Condvar::new();

struct Gate {
    stage: Stage,
    running: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Open,
    /// Events are still announced, since a host callback that is running may wait for one.
    Closing,
    ClosedBy(ThreadId),
}

/// Held for as long as a callback runs.
#[must_use]
pub struct Pass(());

impl Pass {
    pub fn for_event() -> Option<Self> {
        Self::during(&[Stage::Open, Stage::Closing])
    }

    pub fn for_host_callback() -> Result<Self, String> {
        Self::during(&[Stage::Open]).ok_or_else(|| "the process is exiting".into())
    }

    fn during(stages: &[Stage]) -> Option<Self> {
        let mut gate = GATE.lock();
        stages.contains(&gate.stage).then(|| {
            gate.running += 1;
            Self(())
        })
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        GATE.lock().running -= 1;
        IDLE.notify_all();
    }
}

/// Whether this is the thread that shuts the interpreter down, and so the only one that may still enter it.
pub fn is_last_thread() -> bool {
    matches!(GATE.lock().stage, Stage::ClosedBy(closer) if closer == thread::current().id())
}

/// Waits for the callbacks that are running, and lets no other start. The caller must not hold Python's lock.
#[unsafe(no_mangle)]
extern "C" fn ferrox_stop_callbacks() {
    let mut gate = GATE.lock();
    gate.stage = Stage::Closing;
    IDLE.wait_while_for(&mut gate, |gate| gate.running > 0, PATIENCE);
    gate.stage = Stage::ClosedBy(thread::current().id());
}
