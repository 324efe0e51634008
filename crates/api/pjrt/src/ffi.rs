//! Takes the registrations of `jax.ffi` from the Python package, since PJRT passes on none of those for the CPU.
//!
//! Structures are passed as `void *`, because the wheel's build parses a C header of these functions, in which the types
//! of other crates are unknown.

use std::ffi::{CStr, c_char, c_void};

use ferrox::unstable::ffi::{self, Callback, Function, Handler, Platform, Stages, Target, TypeInfo};

use crate::exit::Pass;

/// Which of its fields are set says which kind of function is registered.
#[repr(C)]
struct Registration {
    name: *const c_char,
    is_for_cuda: bool,
    traits: u32,
    instantiate: Option<Handler>,
    prepare: Option<Handler>,
    initialize: Option<Handler>,
    execute: Option<Handler>,
    untyped: Option<Handler>,
    callback: Option<Callback>,
}

/// Says whether the registration had a function.
///
/// # Safety
/// It must be a [`Registration`], whose name is a C string, and whose functions are as [`ffi::register`] demands.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferrox_ffi_register(registration: *const c_void) -> bool {
    // SAFETY: the caller's promise.
    let registration = unsafe { &*registration.cast::<Registration>() };
    let &Registration { name, is_for_cuda, traits, instantiate, prepare, initialize, .. } = registration;
    let typed = registration.execute.map(|execute| Stages { instantiate, prepare, initialize, execute });
    let others = registration.untyped.map(Function::Untyped).or(registration.callback.map(Function::Callback));
    let Some(function) = typed.map(Function::Typed).or(others) else { return false };
    ffi::set_gate(|| Ok(Box::new(Pass::for_host_callback()?)));
    let platform = if is_for_cuda { Platform::Cuda } else { Platform::Host };
    // SAFETY: the caller's promise.
    unsafe { ffi::register(platform, &CStr::from_ptr(name).to_string_lossy(), Target { function, traits }) };
    true
}

/// Says whether the target is gone, so that its functions may be freed.
///
/// # Safety
/// The name must be a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferrox_ffi_forget(name: *const c_char) -> bool {
    // SAFETY: the caller's promise.
    ffi::forget(&unsafe { CStr::from_ptr(name) }.to_string_lossy())
}

/// # Safety
/// As for [`ffi::register_type`]. `info` is a [`TypeInfo`], or null.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferrox_ffi_register_type(id: &mut i64, info: *const c_void) {
    // SAFETY: the caller's promise.
    unsafe { ffi::register_type(id, info.cast::<TypeInfo>().as_ref()) }
}
