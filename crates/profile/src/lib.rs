//! Profiles of executions, as tables, traces and pages.

mod row;
mod table;

use std::sync::Arc;

use ferrox_program::Program;
use ferrox_runtime::profile::Recording;
use serde_json::Value;

pub use row::Row;

/// Where one execution's time went. Its `Display` is the table.
pub struct Profile {
    program: Arc<Program>,
    device: String,
    rows: Vec<Row>,
}

impl Profile {
    /// `device` names what ran the program, which on the simulator is not its target.
    pub fn new(Recording { program, mut timings }: Recording, device: &str) -> Self {
        let mut rows = Vec::new();
        program.root.for_all(&mut |thunk| {
            rows.extend(timings.remove(&thunk.info.id).map(|timing| Row::new(&program, thunk, timing)));
        });
        rows.sort_by(|a, b| b.timing.seconds.total_cmp(&a.timing.seconds));
        Self { program, device: device.into(), rows }
    }

    /// One for each thunk that ran, the slowest first.
    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    pub fn seconds(&self) -> f64 {
        self.rows.iter().fold(0.0, |sum, row| sum + row.timing.seconds)
    }

    pub fn rows_as_json(&self) -> Value {
        self.rows.iter().map(|row| row.to_json(self.bandwidth_limit())).collect()
    }

    /// Only a card reports its bandwidth.
    fn bandwidth_limit(&self) -> Option<f64> {
        let target = &self.program.target;
        (target.is_gpu() && target.name == self.device).then_some(target.bandwidth)
    }
}
