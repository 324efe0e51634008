//! What the simulator reports.

use std::fmt;

/// The first undefined thing that a launch did.
#[derive(Clone, PartialEq, Eq)]
pub struct Fault {
    pub cause: Cause,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The kernel breaks a rule of the IR, or the arguments do not fit it.
    Malformed,
    OutOfBounds,
    Misaligned,
    Uninitialised,
    ReadOnly,
    Race,
    Divergence,
    /// Every specialised warp that has not ended is waiting.
    Deadlock,
    Division,
    Shift,
}

impl Fault {
    pub(crate) fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into() }
    }

    #[cold]
    pub(crate) fn in_thread(cause: Cause, thread: usize, message: impl fmt::Display) -> Self {
        Self::new(cause, format!("thread {thread}: {message}"))
    }

    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        Self::new(self.cause, format!("{place}, {}", self.message))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// The message, so that an `unwrap` in a test reads well.
impl fmt::Debug for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.cause)
    }
}

impl std::error::Error for Fault {}
