//! Holds a change to `os.environ` back while NVIDIA's libraries may be reading the environment on Ferrox's threads.
//!
//! The C library has no lock for that, and before glibc 2.41 it frees the list under a reader. Python announces each
//! change to its audit hooks. This one is native, because a hook written in Python would slow every call of `id()`.

use std::ffi::{CStr, c_char, c_int, c_void};

use ferrox::unstable::{finish_preparation, is_forked_child};

type Hook = unsafe extern "C" fn(*const c_char, *mut c_void, &'static Python) -> c_int;

/// `PySys_AddAuditHook`, `PyEval_SaveThread` and `PyEval_RestoreThread`. The plugin does not link against Python.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Python {
    add_audit_hook: unsafe extern "C" fn(Hook, &'static Python) -> c_int,
    release_lock: unsafe extern "C" fn() -> *mut c_void,
    take_lock: unsafe extern "C" fn(*mut c_void),
}

/// # Safety
///
/// The functions must be Python's, and the caller must hold its lock.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferrox_guard_environment(python: &Python) -> c_int {
    // SAFETY: the caller vouches for the function, and the hook's argument is never freed.
    unsafe { (python.add_audit_hook)(audit, Box::leak(Box::new(*python))) }
}

unsafe extern "C" fn audit(event: *const c_char, _arguments: *mut c_void, python: &'static Python) -> c_int {
    // SAFETY: Python passes the event's name, and holds its lock.
    unsafe {
        // A forked child has none of the threads to wait for.
        if [c"os.putenv", c"os.unsetenv"].contains(&CStr::from_ptr(event)) && !is_forked_child() {
            let thread = (python.release_lock)();
            finish_preparation();
            (python.take_lock)(thread);
        }
    }
    0
}
