//! A library whose functions are called by name, since most come in one for each element type.

#![expect(unsafe_code, reason = "loads libraries")]

use std::path::Path;

use ferrox_runtime::{Error, ErrorKind, Result};
use libloading::Library;

use crate::libraries;

/// Calls a function that returns a status. Its C type is taken from the arguments, so each must have exactly the type
/// of its parameter, except that a device address is a `u64`, which is passed as a pointer is.
macro_rules! call {
    (@any $argument:expr) => { _ };
    ($library:expr, $name:expr $(, $argument:expr)* $(,)?) => {{
        let name: &str = &$name;
        let function = $library.function::<unsafe extern "C" fn($(call!(@any $argument)),*) -> i32>(name);
        function.and_then(|function| $library.check(name, function($($argument),*)))
    }};
}
pub(super) use call;

/// It is never unloaded. Its names include those of the libraries that it depends on.
pub struct SharedObject {
    library: &'static Library,
    /// What a function's status means.
    describe: fn(&str, i32) -> (ErrorKind, &'static str),
}

impl SharedObject {
    pub fn load(path: &Path, describe: fn(&str, i32) -> (ErrorKind, &'static str)) -> Result<Self> {
        Ok(Self { library: libraries::open(path)?, describe })
    }

    pub fn has(&self, name: &str) -> bool {
        // SAFETY: the function is not called.
        unsafe { self.function::<unsafe extern "C" fn()>(name) }.is_ok()
    }

    /// # Safety
    /// `F` must be the function's type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.library.get::<F>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| Error::unavailable(format!("the library is too old to have {name}")))
    }

    pub fn check(&self, name: &str, status: i32) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let (kind, text) = (self.describe)(name, status);
        Err(Error::new(kind, format!("{name}: {text} (status {status})")))
    }
}
