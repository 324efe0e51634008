//! The error that the parsers and the importer all return.

use std::fmt::Display;

use ferrox_ir::TypeError;

/// Why a program could not be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    /// The input is not a well-formed program.
    #[error("{0}")]
    Invalid(String),
    /// The program uses something that Ferrox does not implement.
    #[error("{0}")]
    Unsupported(String),
}

pub(crate) type Result<T, E = ReadError> = std::result::Result<T, E>;

impl ReadError {
    /// The same error, with `place` in front of its message.
    pub(crate) fn within(self, place: impl Display) -> Self {
        match self {
            Self::Invalid(message) => Self::Invalid(format!("{place}: {message}")),
            Self::Unsupported(message) => Self::Unsupported(format!("{place}: {message}")),
        }
    }
}

impl From<TypeError> for ReadError {
    fn from(error: TypeError) -> Self {
        Self::Invalid(error.to_string())
    }
}

macro_rules! invalid {
    ($($message:tt)+) => { $crate::ReadError::Invalid(format!($($message)+)) };
}

macro_rules! unsupported {
    ($($message:tt)+) => { $crate::ReadError::Unsupported(format!($($message)+)) };
}

/// Returns [`ReadError::Invalid`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::ReadError::Invalid(format!($($message)+)).into());
        }
    }};
}

pub(crate) use {ensure, invalid, unsupported};
