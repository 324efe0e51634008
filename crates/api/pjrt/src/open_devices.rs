//! Remembers the newest client's devices, for calls from the Python package that have no client to pass.

use std::ffi::c_char;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde_json::Value;

use crate::device::Device;
use crate::scopes::answer;

static DEVICES: Mutex<Vec<Weak<Device>>> = Mutex::new(Vec::new());

pub fn set(devices: &[Arc<Device>]) {
    *DEVICES.lock() = devices.iter().map(Arc::downgrade).collect();
}

pub fn all() -> Vec<Arc<Device>> {
    DEVICES.lock().iter().filter_map(Weak::upgrade).collect()
}

/// Gives every device's idle memory back to the system. The text goes back through `ferrox_text_free`.
#[unsafe(no_mangle)]
extern "C" fn ferrox_release_memory() -> *mut c_char {
    answer(|| {
        all().iter().flat_map(|device| device.inner()).try_for_each(ferrox::Device::release_memory)?;
        Ok(Value::Null)
    })
}
