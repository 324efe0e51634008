//! Exposes the command line to the Python package, so that a wheel need not hold a second copy of Ferrox.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::{env, slice};

/// Runs the command `ferrox`, and returns its exit status. `libraries` lists folders of NVIDIA's libraries, as in PATH.
///
/// # Safety
/// `libraries` must be a C string, and `arguments` must point to `count` of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrox_main(arguments: *const *const c_char, count: usize, libraries: *const c_char) -> u8 {
    // SAFETY: the caller's promise.
    let (arguments, libraries) = unsafe {
        let text = |&start| OsStr::from_bytes(CStr::from_ptr(start).to_bytes()).to_owned();
        (slice::from_raw_parts(arguments, count).iter().map(text).collect::<Vec<_>>(), text(&libraries))
    };
    let directories = env::split_paths(&libraries).filter(|path| !path.as_os_str().is_empty());
    ferrox::unstable::add_library_directories(directories);
    ferrox_cli::main(arguments)
}
