//! Converts Ferrox's errors to PJRT's error objects and status codes.

use std::mem::MaybeUninit;

use ferrox::ErrorKind;

use crate::abi::{Address, List, Out, Text};

pub type Result<T> = std::result::Result<T, Error>;

/// The status codes that Ferrox uses, with Abseil's numbers.
#[derive(Clone, Copy, Debug)]
#[repr(i32)]
pub enum Code {
    Unknown = 2,
    InvalidArgument = 3,
    NotFound = 5,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    Unimplemented = 12,
    Internal = 13,
}

#[derive(Clone)]
#[repr(C)]
pub struct Error {
    functions: &'static Functions,
    pub code: Code,
    pub message: String,
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { functions: &FUNCTIONS, code, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    pub fn unimplemented(what: &str) -> Self {
        Self::new(Code::Unimplemented, format!("Ferrox does not implement {what}"))
    }
}

impl From<ferrox::Error> for Error {
    fn from(error: ferrox::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::InvalidArgument => Code::InvalidArgument,
            ErrorKind::Unsupported => Code::Unimplemented,
            ErrorKind::OutOfMemory => Code::ResourceExhausted,
            ErrorKind::Unavailable => Code::FailedPrecondition,
            ErrorKind::Device | ErrorKind::Internal => Code::Internal,
            _ => Code::Unknown,
        };
        Self::new(code, error.to_string())
    }
}

/// The table through which a caller may use an error without the API at hand.
#[repr(C)]
struct Functions {
    size: usize,
    instance_size: usize,
    extensions: Address<()>,
    destroy: extern "C" fn(Option<Box<Error>>),
    message: extern "C" fn(&Error, &mut MaybeUninit<*const u8>, &mut MaybeUninit<usize>),
    code: extern "C" fn(&Error) -> Code,
    for_each_payload: extern "C" fn(&Error, Address<()>, Address<()>),
}

static FUNCTIONS: Functions = {
    extern "C" fn destroy(_: Option<Box<Error>>) {}
    extern "C" fn message(error: &Error, start: &mut MaybeUninit<*const u8>, len: &mut MaybeUninit<usize>) {
        start.write(error.message.as_ptr());
        len.write(error.message.len());
    }
    extern "C" fn code(error: &Error) -> Code {
        error.code
    }
    extern "C" fn for_each_payload(_: &Error, _: Address<()>, _: Address<()>) {}

    let (size, instance_size) = (size_of::<Functions>(), size_of::<&Functions>());
    Functions { size, instance_size, extensions: Address::NULL, destroy, message, code, for_each_payload }
};

pub fn message(error: &Error, message: Out<Text>) -> Result<()> {
    message.lend(error.message.as_bytes());
    Ok(())
}

pub fn code(error: &Error, code: Out<Code>) -> Result<()> {
    code.set(error.code);
    Ok(())
}

/// What a host callback calls to make the error that it returns.
pub extern "C" fn from_callback(_code: i32, message: Address<u8>, len: usize) -> Box<Error> {
    // SAFETY: the callback passes a string that outlives this call.
    let message = unsafe { List { start: message, len }.items() }.unwrap_or_default();
    Box::new(Error::new(Code::Unknown, String::from_utf8_lossy(message)))
}
