//! The GPU executor: contexts, memory, graphs and libraries.
//!
//! The driver and the libraries are loaded at run time, so this builds, and fails with a clear error, without them.

mod background;
mod binding;
mod builtins;
mod calls;
mod clock;
mod code;
mod collectives;
mod completion;
mod convolution;
mod copy_engine;
mod driver;
mod executor;
mod fft;
mod foreign;
mod gemm;
mod gpu;
mod graph;
mod inventory;
mod kernels;
mod libraries;
mod memory;
mod module;
mod offload;
mod plans;
mod recorder;
mod shutdown;
mod solver;
mod stream;
mod tracer;
mod transfer;
mod workspace;

use std::collections::BTreeMap;
use std::sync::Arc;

use ferrox_runtime::{Device, Result, catch_panic};
use parking_lot::Mutex;

pub use background::finish_preparation;
pub use driver::context::{Activation, Context, ContextMap};
pub use driver::device_count;
pub use driver::memory::card_of;
pub use inventory::{InstalledLibrary, Inventory, inventory, library_name};
pub use libraries::add_library_directories;

/// The device for a card. It is started on first use, and lasts as long as the process.
pub fn executor(ordinal: usize) -> Result<Device> {
    logical_executor(ordinal, 0)
}

/// One of several devices on a card, which share nothing but its context. Different devices may start at once.
pub fn logical_executor(ordinal: usize, index: usize) -> Result<Device> {
    type Slot = Arc<Mutex<Option<Device>>>;
    static DEVICES: Mutex<BTreeMap<(usize, usize), Slot>> = Mutex::new(BTreeMap::new());
    let slot = DEVICES.lock().entry((ordinal, index)).or_default().clone();
    let mut slot = slot.lock();
    if let Some(device) = &*slot {
        return Ok(device.clone());
    }
    let device = catch_panic(|| Device::new(gpu::Gpu::start(ordinal)?))?;
    Ok(slot.insert(device).clone())
}
