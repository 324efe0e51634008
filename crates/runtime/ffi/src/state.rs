//! The objects that a handler makes at one stage and uses at later ones.

use std::ffi::c_void;

use parking_lot::Mutex;

use crate::abi::Deleter;
use crate::{Code, Error, Result, gate, registry};

/// Holds the object of one stage, and deletes it when dropped.
#[derive(Default)]
pub(crate) struct Slot(Mutex<Option<Object>>);

struct Object {
    type_id: i64,
    pointer: *mut c_void,
    deleter: Option<Deleter>,
}

// SAFETY: the interface lets any thread use a state, and delete it.
unsafe impl Send for Object {}

/// What a call's prepare and initialize stages have made for one execution of its program.
#[derive(Default)]
pub struct RunState {
    // The later object may refer to the earlier, so it is deleted first.
    pub(crate) initialized: Slot,
    pub(crate) prepared: Slot,
}

impl Slot {
    pub fn set(&self, type_id: i64, pointer: *mut c_void) -> Result<()> {
        let (deleter, mut object) = (registry::deleter(type_id)?, self.0.lock());
        if object.is_some() {
            return Err(Error::unready("the state of this stage has been set already"));
        }
        *object = Some(Object { type_id, pointer, deleter });
        Ok(())
    }

    pub fn get(&self, type_id: i64) -> Result<*mut c_void> {
        match &*self.0.lock() {
            Some(object) if object.type_id == type_id => Ok(object.pointer),
            Some(_) => Err(Error::new(Code::INVALID_ARGUMENT, "the state of that stage has another type")),
            None => Err(Error::new(Code::NOT_FOUND, "no handler has set the state of that stage")),
        }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // An exiting process leaks it.
        let _ = gate::enter(|| {
            // SAFETY: the object's library registered this deleter for its type, and gave the object away.
            self.deleter.inspect(|delete| unsafe { delete(self.pointer) });
            Ok(())
        });
    }
}
