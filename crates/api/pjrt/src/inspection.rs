//! Gives the Python package the descriptions of a program for which JAX does not ask a plugin, or cannot use its answer.
//!
//! Each text goes back through `ferrox_text_free`.

use std::cell::RefCell;
use std::ffi::c_char;
use std::sync::{Arc, Weak};

use ferrox::unstable::{self, SourceCosts};
use serde_json::json;

use crate::abi::{Address, List};
use crate::error::Error;
use crate::executable::{Compiled, Executable};
use crate::scopes::answer;

thread_local! {
    static LAST_SHOWN: RefCell<Weak<Compiled>> = const { RefCell::new(Weak::new()) };
}

/// Called for each executable whose program is asked for.
pub fn remember(executable: &Executable) {
    LAST_SHOWN.set(Arc::downgrade(executable));
}

/// The buffers and thunks of the executable whose program this thread last asked for: Python has no other way to name it.
#[unsafe(no_mangle)]
extern "C" fn ferrox_last_listing() -> *mut c_char {
    answer(|| {
        let executable = LAST_SHOWN.take().upgrade().ok_or_else(|| Error::invalid("no program has been asked for"))?;
        Ok(json!({ "text": unstable::listing(&executable.inner) }))
    })
}

/// The costs of a program in StableHLO, which is read but not compiled.
///
/// # Safety
/// `source` must point to `bytes` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferrox_source_costs(source: Address<u8>, bytes: usize) -> *mut c_char {
    answer(|| {
        // SAFETY: the caller's promise.
        let SourceCosts { flops, bytes_accessed } =
            SourceCosts::of(unsafe { List { start: source, len: bytes }.items() }?)?;
        Ok(json!({ "flops": flops, "bytes accessed": bytes_accessed }))
    })
}
