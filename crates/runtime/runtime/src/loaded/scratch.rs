//! Counts the memory that a program's library calls take by themselves, before an execution starts.

use std::sync::{Arc, Weak};

use ferrox_program::Program;
use parking_lot::Mutex;

use crate::memory::{Charge, Holder};
use crate::{Device, Result};

/// Calls run one at a time, so a program needs what its greatest call does, and queued executions share that.
pub(super) struct Scratch {
    bytes: usize,
    holder: Holder,
    shared: Mutex<Weak<Charge>>,
}

impl Scratch {
    /// `None` if no call takes any.
    pub fn of(device: &Device, program: &Program) -> Option<Self> {
        let mut greatest: Option<Self> = None;
        program.root.for_all(&mut |thunk| {
            let bytes = device.executor().scratch_bytes(&thunk.kind, device.queue().threads());
            if bytes > greatest.as_ref().map_or(0, |greatest| greatest.bytes) {
                greatest = Some(Self { bytes, holder: Holder::scratch_of(&thunk.info), shared: Mutex::default() });
            }
        });
        greatest
    }

    pub fn reserve(&self, device: &Device) -> Result<Arc<Charge>> {
        if let Some(charge) = self.shared.lock().upgrade() {
            return Ok(charge);
        }
        let charge = Arc::new(device.reserve(self.bytes, &self.holder)?);
        *self.shared.lock() = Arc::downgrade(&charge);
        Ok(charge)
    }
}
