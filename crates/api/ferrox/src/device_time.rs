//! Measures the time that executions spend on their devices, without compilation, transfers or gaps between them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrox_runtime::device_time::{self as runtime, Measurement, Scope};

/// A family of devices whose times are added together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DeviceType {
    /// Any GPU.
    Gpu,
    /// The host's processors, also where they run the simulator.
    Cpu,
}

/// What [`device_time`] measured. Reading it waits for the measured executions that are still running.
#[derive(Clone)]
pub struct DeviceTime(Arc<Measurement>);

/// Calls `work`, and measures on the device every execution that it starts from this thread.
///
/// Compilation, transfers and the time between executions do not count. Calls may nest: an execution counts in each.
pub fn device_time<T>(work: impl FnOnce() -> T) -> (T, DeviceTime) {
    let (_scope, time) = start();
    (work(), time)
}

/// Measures until the scope is dropped.
pub fn start() -> (Scope, DeviceTime) {
    let measurement = Measurement::new();
    (measurement.key().enter(), DeviceTime(Arc::new(measurement)))
}

impl DeviceTime {
    /// The time on all devices.
    pub fn total(&self) -> Duration {
        self.0.totals().values().sum()
    }

    /// The time on each type of device, which is zero for one that was not used.
    pub fn totals(&self) -> BTreeMap<DeviceType, Duration> {
        let types = [(DeviceType::Gpu, runtime::DeviceType::Gpu), (DeviceType::Cpu, runtime::DeviceType::Cpu)];
        types.map(|(public, inner)| (public, self.0.total(inner))).into()
    }
}

impl fmt::Debug for DeviceTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceTime").finish_non_exhaustive()
    }
}
