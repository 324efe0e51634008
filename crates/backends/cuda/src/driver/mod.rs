//! Checked calls to the CUDA driver, and owners for its objects.
//!
//! Except in `context`, a call expects its thread to have activated the context.

#![expect(unsafe_code, reason = "calls the driver")]

mod card;
pub mod code;
pub mod context;
pub mod graph;
pub mod memory;
pub mod stream;
mod symbols;
mod tensor_map;

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::CUresult::*;
use ferrox_runtime::{Error, ErrorKind, Result};

pub use self::card::Card;
use self::symbols::status;

/// This version has all the functions that are used without a further check.
const OLDEST_DRIVER: Version = Version(12, 0);

/// Calls a function of the driver, and turns its status into a `Result`.
macro_rules! cuda {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::shutdown::guarded(|| {
            $crate::driver::check($crate::driver::symbols::status!($function($($argument),*))?, stringify!($function))
        })
    };
}
use cuda;

/// A version of CUDA: major and minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub i32, pub i32);

/// An opaque handle of the driver or a library.
pub struct Handle<T>(pub *mut T);

// SAFETY: CUDA's handles belong to no thread. Those of graphs need their use serialised, which `&mut` sees to.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// The handle that `create` writes.
    pub fn from_call(create: impl FnOnce(*mut *mut T) -> Result<()>) -> Result<Self> {
        let mut handle = ptr::null_mut();
        create(&raw mut handle)?;
        Ok(Self(handle))
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

/// Loads and initialises the driver, once. This comes before any other call.
pub fn start() -> Result<Version> {
    static STARTED: OnceLock<Result<Version>> = OnceLock::new();
    STARTED.get_or_init(initialise).clone()
}

fn initialise() -> Result<Version> {
    let mut number = 0;
    // SAFETY: every driver has this function, and it needs no initialisation.
    unsafe { cuda!(cuDriverGetVersion(&mut number)) }?;
    let version = Version(number / 1000, number % 1000 / 10);
    if version < OLDEST_DRIVER {
        return Err(Error::unavailable(format!(
            "the NVIDIA driver is too old: it supports CUDA {}.{}, and Ferrox needs {}.{}",
            version.0, version.1, OLDEST_DRIVER.0, OLDEST_DRIVER.1
        )));
    }
    // SAFETY: takes no pointer.
    match unsafe { status!(cuInit(0)) }? {
        status if status == CUDA_ERROR_NO_DEVICE as u32 => Err(no_card()),
        status => check(status, "cuInit")
            .map(|()| version)
            .map_err(|error| Error::unavailable(format!("the NVIDIA driver cannot start: {error}"))),
    }
}

/// How many cards there are: at least one, or an error that says why there is none.
pub fn device_count() -> Result<usize> {
    start()?;
    let mut count = 0;
    // SAFETY: the driver writes one integer.
    unsafe { cuda!(cuDeviceGetCount(&mut count)) }?;
    if count > 0 { Ok(count as usize) } else { Err(no_card()) }
}

fn no_card() -> Error {
    Error::unavailable("the NVIDIA driver finds no card (CUDA_VISIBLE_DEVICES may hide it)")
}

fn text_before_nul(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

fn check(status: u32, function: &str) -> Result<()> {
    if status == CUDA_SUCCESS as u32 { Ok(()) } else { Err(describe(status, function)) }
}

#[cold]
fn describe(status: u32, function: &str) -> Error {
    let unavailable = [
        CUDA_ERROR_NOT_INITIALIZED,
        CUDA_ERROR_DEINITIALIZED,
        CUDA_ERROR_DEVICE_UNAVAILABLE,
        CUDA_ERROR_JIT_COMPILER_NOT_FOUND,
        CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
    ];
    let fatal = [
        CUDA_ERROR_ILLEGAL_ADDRESS,
        CUDA_ERROR_ILLEGAL_INSTRUCTION,
        CUDA_ERROR_MISALIGNED_ADDRESS,
        CUDA_ERROR_INVALID_ADDRESS_SPACE,
        CUDA_ERROR_INVALID_PC,
        CUDA_ERROR_HARDWARE_STACK_ERROR,
        CUDA_ERROR_ECC_UNCORRECTABLE,
        CUDA_ERROR_LAUNCH_TIMEOUT,
        CUDA_ERROR_LAUNCH_FAILED,
        CUDA_ERROR_CONTAINED,
        CUDA_ERROR_MPS_CLIENT_TERMINATED,
        CUDA_ERROR_EXTERNAL_DEVICE,
    ];
    let kinds = [
        (&[CUDA_ERROR_OUT_OF_MEMORY][..], ErrorKind::OutOfMemory),
        (&unavailable, ErrorKind::Unavailable),
        (&fatal, ErrorKind::DeviceFault),
    ];
    let known = kinds.into_iter().find(|(statuses, _)| statuses.iter().any(|&known| known as u32 == status));
    let kind = known.map_or(ErrorKind::Internal, |(_, kind)| kind);
    let mut text: *const c_char = ptr::null();
    // SAFETY: that is the function's type. It takes any number, and writes a pointer to a static string, or null.
    let text = unsafe {
        type GetErrorString = unsafe extern "C" fn(u32, *mut *const c_char) -> u32;
        if let Ok(function) = symbols::find("cuGetErrorString") {
            std::mem::transmute::<symbols::Untyped, GetErrorString>(function)(status, &mut text);
        }
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let consequence = if kind == ErrorKind::DeviceFault { "; this process can no longer use the card" } else { "" };
    Error::new(kind, format!("{function}: {} (CUDA error {status}){consequence}", text.to_string_lossy()))
}

/// For a failure in a destructor, which has no caller to go to.
pub fn log_failure(outcome: Result<()>) {
    if let Err(error) = outcome
        && !crate::shutdown::is_exiting()
    {
        tracing::debug!(%error, "the driver did not release an object");
    }
}
