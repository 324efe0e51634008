//! [`Event`] lets a caller poll, wait for or be called back after asynchronous work on a device.

use std::fmt;

use crate::error::catch_panic;
use crate::{Error, Result};

/// Work on a device that is over, or will be.
#[derive(Clone)]
pub struct Event(pub(crate) ferrox_runtime::Event);

impl Event {
    /// Whether the work has succeeded or failed.
    pub fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    /// Waits for the work, and gives its outcome.
    pub fn wait(&self) -> Result<()> {
        catch_panic(|| self.0.wait().map_err(Error::from_runtime))
    }

    /// Calls `callback` with the outcome, on this thread or one of the device's. It must not wait for the device.
    pub fn on_ready(&self, callback: impl FnOnce(Result<()>) + Send + 'static) {
        self.0.on_ready(|outcome| callback(outcome.map_err(Error::from_runtime)));
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("is_ready", &self.is_ready()).finish()
    }
}
