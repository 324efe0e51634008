//! The conventions from before the typed interface, in which a function gets bare addresses and some opaque bytes.
//!
//! | `api_version` | On the host                           | On a GPU                                     |
//! | ------------- | ------------------------------------- | -------------------------------------------- |
//! | 1             | `(out, in)`                           | `(stream, buffers, opaque, length)`          |
//! | 2             | `(out, in, status)`                   | `(stream, buffers, opaque, length, status)`  |
//! | 3             | `(out, in, opaque, length, status)`   | The same                                     |

use std::ffi::c_void;
use std::{mem, ptr, slice};

use ferrox_ir::{Convention, Foreign};

use crate::{Code, Error, Handler, Result};

type Pointer = *const c_void;
type WithStatus = unsafe extern "C" fn(Pointer, Pointer, *mut Status);
type WithOpaque = unsafe extern "C" fn(Pointer, Pointer, *const u8, usize, *mut Status);

/// An `XlaCustomCallStatus`, which is a `std::optional<std::string>` that the function's own copy of XLA's code sets.
/// In any C++ library, zeros are an empty one.
#[derive(Default)]
#[repr(C)]
struct Status([usize; 8]);

/// # Safety
/// The function must follow the call's convention, and `addresses` be those of its operands and then its results.
pub unsafe fn call(function: Handler, call: &Foreign, addresses: &[u64], stream: Option<*mut c_void>) -> Result<()> {
    let &Convention::Untyped { version, ref opaque, returns_tuple } = &call.convention else {
        return Err(Error::new(Code::INTERNAL, "an untyped function was given a typed call"));
    };
    let (first, results) = (addresses.as_ptr().cast(), &addresses[call.declared.operands.len()..]);
    let out = match results {
        &[only] if !returns_tuple => ptr::with_exposed_provenance(only as usize),
        _ => results.as_ptr().cast(),
    };
    // Functions read it as a C string, or as a structure that needs the allocator's alignment.
    let (terminated, mut status) = ([opaque, &[0; 16][..]].concat(), Status::default());
    // SAFETY: the caller's promise. A C function ignores arguments beyond its own, so two types serve for all.
    unsafe {
        if stream.is_none() && version == 2 {
            mem::transmute::<Handler, WithStatus>(function)(out, first, &raw mut status);
        } else {
            let function = mem::transmute::<Handler, WithOpaque>(function);
            let leading = stream.map_or(out, <*mut c_void>::cast_const);
            function(leading, first, terminated.as_ptr(), opaque.len(), &raw mut status);
        }
        status.outcome()
    }
}

impl Status {
    /// A long message is leaked, since only its own library can free it.
    ///
    /// # Safety
    /// Nothing but `XlaCustomCallStatusSetFailure` or `XlaCustomCallStatusSetSuccess` may have written it.
    unsafe fn outcome(&self) -> Result<()> {
        // The flag that says whether there is a string follows it: after four words in libstdc++, and three in libc++.
        let is_set = |word: usize| word.to_ne_bytes()[0] == 1;
        match self.0 {
            [start, length, _, _, flag, ..] if is_set(flag) => {
                // SAFETY: libstdc++'s string starts with its address and its length.
                let message = unsafe { slice::from_raw_parts(ptr::with_exposed_provenance::<u8>(start), length) };
                Err(Error::new(Code::INTERNAL, message))
            }
            [_, _, _, 1, 0, ..] => {
                Err(Error::new(Code::INTERNAL, "it failed, with a message that only libc++ can read"))
            }
            _ => Ok(()),
        }
    }
}
