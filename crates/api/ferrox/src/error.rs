//! The public API's one error type, and the broad causes that a caller can tell apart.

use std::sync::Arc;

use ferrox_compiler::CompileError;
use ferrox_runtime as runtime;
use ferrox_stablehlo::ReadError;

/// The result of anything in Ferrox that can fail.
pub type Result<T> = std::result::Result<T, Error>;

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A malformed program, a wrong argument or a bad setting.
    InvalidArgument,
    /// A valid program that Ferrox cannot run.
    Unsupported,
    /// The device or the host has too little memory.
    OutOfMemory,
    /// A device, driver or library is missing, or too old.
    Unavailable,
    /// Work failed on the device.
    Device,
    /// Host code that the program called failed.
    Callback,
    /// A bug in Ferrox.
    Internal,
}

/// What went wrong. Its text is meant for people, and may change.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
}

// Conversions are plain functions, because a `From` would make the internal crates' types public.
impl Error {
    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<Arc<str>>) -> Self {
        Self { kind, message: message.into() }
    }

    pub(crate) fn invalid(message: impl Into<Arc<str>>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub(crate) fn from_reader(error: ReadError) -> Self {
        match error {
            ReadError::Invalid(message) => Self::invalid(message),
            ReadError::Unsupported(message) => Self::new(ErrorKind::Unsupported, message),
        }
    }

    pub(crate) fn from_compiler(error: CompileError) -> Self {
        let kind = match error {
            CompileError::Unsupported(_) => ErrorKind::Unsupported,
            CompileError::TooLarge { .. } => ErrorKind::OutOfMemory,
            CompileError::Internal(_) => ErrorKind::Internal,
        };
        Self::new(kind, error.to_string())
    }

    pub(crate) fn from_runtime(error: runtime::Error) -> Self {
        let kind = match error.kind() {
            runtime::ErrorKind::InvalidArgument => ErrorKind::InvalidArgument,
            runtime::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            runtime::ErrorKind::Unavailable => ErrorKind::Unavailable,
            runtime::ErrorKind::Unimplemented => ErrorKind::Unsupported,
            runtime::ErrorKind::DeviceFault => ErrorKind::Device,
            runtime::ErrorKind::Callback => ErrorKind::Callback,
            runtime::ErrorKind::Internal => ErrorKind::Internal,
        };
        Self::new(kind, error.message())
    }
}

/// Runs `work`, and turns a panic into an internal error.
pub fn catch_panic<T, E: From<Error>>(work: impl FnOnce() -> std::result::Result<T, E>) -> std::result::Result<T, E> {
    runtime::catch_panic(|| Ok(work())).map_err(Error::from_runtime)?
}

/// Calls the runtime.
pub(crate) fn guarded<T>(work: impl FnOnce() -> runtime::Result<T>) -> Result<T> {
    refuse_forked_child()?;
    runtime::catch_panic(work).map_err(Error::from_runtime)
}

/// Comes before any work that starts threads, or waits for them.
pub(crate) fn refuse_forked_child() -> Result<()> {
    runtime::fork::watch();
    runtime::fork::refuse_child().map_err(Error::from_runtime)
}
