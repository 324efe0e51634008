//! Turns the timings that `ferrox-runtime` records into reports, for the command line and the Python package.
//!
//! A [`Profile`] shows where one execution's time went, as a table, a Chrome trace or an HTML page. [`xspace()`]
//! writes devices' timelines for `jax.profiler`. Separately, [`measure_ops`] times each elementwise op on a GPU.

mod memory;
mod ops;
mod row;
mod table;
mod timeline;
mod xspace;

use std::sync::Arc;

use ferrox_program::Program;
use ferrox_runtime::device_time::DeviceType;
use ferrox_runtime::profile::Recording;
use serde_json::Value;

pub use ops::measure_ops;
use row::Row;
pub use xspace::xspace;

/// Where one execution's time went. Its `Display` is the table.
pub struct Profile {
    program: Arc<Program>,
    device: String,
    /// In bytes a second. Only a card reports one.
    bandwidth_limit: Option<f64>,
    /// One for each thunk that ran, the slowest first.
    rows: Vec<Row>,
}

impl Profile {
    pub fn new(Recording { program, device, device_type, mut timings }: Recording) -> Self {
        let mut rows = Vec::new();
        program.root.for_all(&mut |thunk| {
            rows.extend(timings.remove(&thunk.info.id).map(|timing| Row::new(&program, thunk, timing)));
        });
        rows.sort_by(|a, b| b.timing.seconds.total_cmp(&a.timing.seconds));
        let bandwidth_limit = (device_type == DeviceType::Gpu).then_some(device.bandwidth);
        Self { program, device: device.name, bandwidth_limit, rows }
    }

    pub fn seconds(&self) -> f64 {
        self.rows.iter().fold(0.0, |sum, row| sum + row.timing.seconds)
    }

    pub fn rows_as_json(&self) -> Value {
        self.rows.iter().map(|row| row.to_json(self.bandwidth_limit)).collect()
    }
}
