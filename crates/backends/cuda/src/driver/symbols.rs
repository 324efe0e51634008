//! Finds the driver's functions, and calls them with the parameter types that `cudarc` declares.
//!
//! `cudarc`'s own functions are never called. They would prefer `libcuda.so`, which may be the toolkit's stub, and they
//! return the status as a Rust enum, for which a value from a newer driver is undefined behaviour.

use std::path::Path;
use std::sync::LazyLock;

use cudarc::driver::sys::CUresult;
use ferrox_runtime::{Error, Result};

use crate::binding::{Bind, Function, SharedObject};

/// Calls a function of the driver, and gives its status as a number. It fails only if there is no such function.
macro_rules! status {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::symbols::status!($function as $function($($argument),*))
    };
    ($symbol:ident as $function:ident($($argument:expr),*)) => {{
        static FOUND: once_cell::sync::OnceCell<$crate::driver::symbols::Untyped> = once_cell::sync::OnceCell::new();
        let declared: unsafe fn($($crate::driver::symbols::status!(@inferred $argument)),*) -> _ =
            cudarc::driver::sys::$function;
        match FOUND.get_or_try_init(|| $crate::driver::symbols::find(stringify!($symbol))) {
            Ok(&found) => Ok($crate::driver::symbols::Declared::retype(declared, found)($($argument),*)),
            Err(missing) => Err(missing),
        }
    }};
    (@inferred $argument:expr) => { _ };
}
pub(super) use status;

pub type Untyped = unsafe extern "C" fn();

pub fn find(name: &'static str) -> Result<Untyped> {
    static DRIVER: LazyLock<Option<SharedObject>> =
        LazyLock::new(|| SharedObject::open(Path::new("libcuda.so.1")).ok());
    let missing = || Error::unavailable("no NVIDIA driver is installed: libcuda.so.1 cannot be loaded");
    // SAFETY: the pointer is not called until it has been given its real type.
    unsafe { Function::<Untyped>::bind(DRIVER.as_ref().ok_or_else(missing)?, [name]) }.map(|function| *function)
}

/// The type of one of `cudarc`'s functions.
pub trait Declared {
    /// The type of the driver's function of the same name.
    type InC;

    /// # Safety
    ///
    /// `function` must take the parameters of `self`.
    unsafe fn retype(self, function: Untyped) -> Self::InC;
}

/// Implements [`Declared`] for functions of up to so many parameters.
macro_rules! declare {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$($rest),*> Declared for unsafe fn($($rest),*) -> CUresult {
            type InC = unsafe extern "C" fn($($rest),*) -> u32;

            unsafe fn retype(self, function: Untyped) -> Self::InC {
                // SAFETY: the caller vouches for the parameters, and a status has 32 bits.
                unsafe { std::mem::transmute::<Untyped, Self::InC>(function) }
            }
        }
        declare!($($rest)*);
    };
}
declare!(Unused A B C D E F G H I J K L);
