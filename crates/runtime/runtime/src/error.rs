//! The runtime's one error type.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::float_mode::StandardMode;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ErrorKind {
    InvalidArgument,
    OutOfMemory,
    /// A driver, library or device is missing, or too old.
    Unavailable,
    Unimplemented,
    /// A kernel did something illegal.
    DeviceFault,
    /// The caller's handler for a host channel failed.
    Callback,
    /// A fault in Ferrox itself.
    Internal,
}

/// Cheap to clone, because one failure reaches everything computed from it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<Arc<str>>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn invalid_argument(message: impl Into<Arc<str>>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub fn unavailable(message: impl Into<Arc<str>>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub fn device_fault(message: impl Into<Arc<str>>) -> Self {
        Self::new(ErrorKind::DeviceFault, message)
    }

    pub fn internal(message: impl Into<Arc<str>>) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    /// The same error, with `subject` and a colon before its message.
    pub fn within(self, subject: impl std::fmt::Display) -> Self {
        Self::new(self.kind, format!("{subject}: {}", self.message))
    }
}

impl From<ferrox_device_model::ProfileError> for Error {
    fn from(error: ferrox_device_model::ProfileError) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

/// Runs `work` in the standard floating-point mode, and turns a panic into an internal error.
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let _mode = StandardMode::enter();
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
        Err(Error::internal(format!("internal error: {}", text.unwrap_or("a panic without a message"))))
    })
}
