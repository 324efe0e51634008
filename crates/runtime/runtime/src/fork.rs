//! Detects that this process is a forked child. A child inherits devices, but neither their threads nor a usable
//! driver, so it must not wait for them.

#![expect(unsafe_code, reason = "calls the C library")]

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::{Error, Result};

static IS_CHILD: AtomicBool = AtomicBool::new(false);

/// Call this before starting a thread or the driver. A child that is forked earlier may start its own.
pub fn watch() {
    extern "C" fn mark_child() {
        IS_CHILD.store(true, Relaxed);
    }
    static WATCHING: Once = Once::new();
    // SAFETY: the handler only stores a flag, which is safe just after a fork.
    WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(mark_child)) });
}

pub fn is_child() -> bool {
    IS_CHILD.load(Relaxed)
}

pub fn refuse_child() -> Result<()> {
    if !is_child() {
        return Ok(());
    }
    Err(Error::unavailable(
        "this process was forked after Ferrox had started, and cannot use it: \
         fork before the first use, or use multiprocessing's \"spawn\" start method",
    ))
}
