//! The errors that pass between handlers and Ferrox, in both directions.

use std::ffi::CString;
use std::fmt;

pub type Result<T> = std::result::Result<T, Error>;

/// One of Abseil's status codes. A handler may give any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Code(u32);

impl Code {
    pub const UNKNOWN: Self = Self(2);
    pub const INVALID_ARGUMENT: Self = Self(3);
    pub const NOT_FOUND: Self = Self(5);
    pub const RESOURCE_EXHAUSTED: Self = Self(8);
    pub const FAILED_PRECONDITION: Self = Self(9);
    pub const UNIMPLEMENTED: Self = Self(12);
    pub const INTERNAL: Self = Self(13);
}

#[derive(Clone, Debug)]
pub struct Error {
    pub code: Code,
    pub(crate) message: CString,
}

impl Error {
    pub fn new(code: Code, message: impl Into<Vec<u8>>) -> Self {
        let mut message: Vec<u8> = message.into();
        message.retain(|&byte| byte != 0);
        Self { code, message: CString::new(message).unwrap_or_default() }
    }

    pub(crate) fn unimplemented(message: impl Into<Vec<u8>>) -> Self {
        Self::new(Code::UNIMPLEMENTED, message)
    }

    pub(crate) fn unready(message: impl Into<Vec<u8>>) -> Self {
        Self::new(Code::FAILED_PRECONDITION, message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message.to_string_lossy())
    }
}
