//! Adds up the time that executions take on their devices, for each measurement that is open when they are submitted.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::executor::Stopwatch;

static NEXT_KEY: AtomicU64 = AtomicU64::new(1);
static MEASUREMENTS: Mutex<BTreeMap<Key, Weak<Accumulator>>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// The keys of this thread's scopes, the innermost last.
    static SCOPES: RefCell<Vec<Key>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DeviceType {
    Unknown,
    Tpu,
    Gpu,
    Cpu,
}

impl DeviceType {
    pub fn of_platform(name: &str) -> Self {
        match name.to_ascii_lowercase().as_str() {
            "cuda" | "rocm" | "sycl" => Self::Gpu,
            "tpu" => Self::Tpu,
            "cpu" => Self::Cpu,
            _ => Self::Unknown,
        }
    }
}

/// Names a measurement without keeping it alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(pub u64);

/// Totals of device time. An execution adds to every measurement in whose scope it was submitted.
pub struct Measurement {
    key: Key,
    accumulator: Arc<Accumulator>,
}

#[derive(Default)]
struct Accumulator {
    state: Mutex<Totals>,
    finished: Condvar,
}

#[derive(Default)]
struct Totals {
    by_type: BTreeMap<DeviceType, Duration>,
    in_flight: usize,
}

/// While this lives, the executions that its thread submits are measured.
#[must_use]
pub struct Scope {
    key: Key,
    thread_bound: PhantomData<*const ()>,
}

impl Measurement {
    pub fn new() -> Self {
        let measurement = Self { key: Key(NEXT_KEY.fetch_add(1, Relaxed)), accumulator: Arc::default() };
        measurement.record(Duration::ZERO, DeviceType::Tpu);
        measurement.record(Duration::ZERO, DeviceType::Gpu);
        MEASUREMENTS.lock().insert(measurement.key, Arc::downgrade(&measurement.accumulator));
        measurement
    }

    pub fn key(&self) -> Key {
        self.key
    }

    pub fn record(&self, elapsed: Duration, device: DeviceType) {
        self.accumulator.record(elapsed, device);
    }

    /// Waits for the measured executions that are still in flight, as does [`Self::totals`].
    pub fn total(&self, device: DeviceType) -> Duration {
        self.totals().get(&device).copied().unwrap_or_default()
    }

    pub fn totals(&self) -> BTreeMap<DeviceType, Duration> {
        let mut state = self.accumulator.state.lock();
        self.accumulator.finished.wait_while(&mut state, |state| state.in_flight > 0);
        state.by_type.clone()
    }
}

impl Default for Measurement {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Measurement {
    fn drop(&mut self) {
        MEASUREMENTS.lock().remove(&self.key);
    }
}

impl Key {
    /// The key of this thread's innermost scope.
    pub fn current() -> Option<Self> {
        SCOPES.with_borrow(|keys| keys.last().copied())
    }

    pub fn enter(self) -> Scope {
        SCOPES.with_borrow_mut(|keys| keys.push(self));
        Scope { key: self, thread_bound: PhantomData }
    }

    /// Adds to the measurement, unless it has vanished.
    pub fn record(self, elapsed: Duration, device: DeviceType) {
        if let Some(accumulator) = self.accumulator() {
            accumulator.record(elapsed, device);
        }
    }

    fn accumulator(self) -> Option<Arc<Accumulator>> {
        MEASUREMENTS.lock().get(&self)?.upgrade()
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        // The thread may be ending, and its scopes gone already.
        let _ = SCOPES.try_with(|keys| {
            let mut keys = keys.borrow_mut();
            keys.iter().rposition(|&key| key == self.key).map(|position| keys.remove(position))
        });
    }
}

impl Accumulator {
    fn record(&self, elapsed: Duration, device: DeviceType) {
        *self.state.lock().by_type.entry(device).or_default() += elapsed;
    }
}

/// One execution, which its measurements wait for until this is dropped.
pub(crate) struct Interval {
    accumulators: Vec<Arc<Accumulator>>,
    device: DeviceType,
}

impl Interval {
    /// `None` outside every scope.
    pub fn open(device: DeviceType) -> Option<Self> {
        let mut keys = SCOPES.try_with(|keys| keys.borrow().clone()).ok().filter(|keys| !keys.is_empty())?;
        keys.sort_unstable();
        keys.dedup();
        let accumulators: Vec<_> = keys.into_iter().filter_map(Key::accumulator).collect();
        accumulators.iter().for_each(|accumulator| accumulator.state.lock().in_flight += 1);
        Some(Self { accumulators, device })
    }

    pub fn close(self, stopwatch: Stopwatch) {
        if let Ok(elapsed) = stopwatch() {
            self.accumulators.iter().for_each(|accumulator| accumulator.record(elapsed, self.device));
        }
    }
}

impl Drop for Interval {
    fn drop(&mut self) {
        for accumulator in &self.accumulators {
            accumulator.state.lock().in_flight -= 1;
            accumulator.finished.notify_all();
        }
    }
}
