//! The predicted time of a kernel: the greatest of its memory, cache, issue and latency bounds.

use ferrox_device_model::Target;
use ferrox_ir::Graph;
use ferrox_kernel_ir::WARP;
use itertools::Itertools;

use crate::schedule::{Schedule, cpu};
use crate::survey::{Role, Survey, Traffic};

/// The least that the caches move.
pub const SECTOR_BYTES: usize = 32;
/// The share of the nominal bandwidth that a streaming kernel reaches.
const BANDWIDTH_REACHED: f64 = 0.88;
/// What a multiprocessor can draw from the caches in a cycle, and from main memory.
const CACHE_BYTES_PER_CYCLE: f64 = 80.0;
const MEMORY_BYTES_PER_CYCLE: f64 = 40.0;
pub const WARP_INSTRUCTIONS_PER_CYCLE: f64 = 3.4;
/// For a warp that has a scheduler to itself.
pub const CYCLES_PER_INSTRUCTION: f64 = 2.5;
pub const MEMORY_LATENCY_CYCLES: f64 = 450.0;
const RESIDENT_THREADS: usize = 1536;
/// The bounds never overlap perfectly; this share of the lesser ones is paid too.
const EXPOSED: f64 = 0.15;

#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub seconds: f64,
    /// Those that move to and from main memory.
    pub bytes: f64,
    /// The kernel's length, in instructions.
    pub code: f64,
    pub has_matmuls: bool,
}

impl Estimate {
    /// For `count` of the kernel in one launch.
    pub fn times(self, count: usize, target: &Target) -> Self {
        let bytes = self.bytes * count as f64;
        let streaming = launch_seconds(target) + bytes / (target.bandwidth * BANDWIDTH_REACHED);
        Self { seconds: streaming.max(self.seconds), bytes, ..self }
    }
}

/// The cost of one more kernel, however small.
pub fn launch_seconds(target: &Target) -> f64 {
    if target.is_gpu() { 1.5e-6 } else { 1e-7 }
}

/// Bytes that one access draws from the cache when neighbouring threads are `stride` elements apart.
pub fn moved_bytes(traffic: &Traffic, stride: f64) -> f64 {
    let bytes = traffic.element_bytes as f64;
    (bytes * stride).clamp(bytes / 8.0, SECTOR_BYTES as f64)
}

/// Instructions with which each lane joins its totals for a row to those of the other lanes.
fn combining_work(survey: &Survey, schedule: &Schedule) -> f64 {
    let across_warps = if schedule.lanes > schedule.lanes_in_warp() { 14.0 } else { 0.0 };
    (survey.accumulator_bytes / 4) as f64 * (2.0 * (schedule.lanes_in_warp() as f64).log2() + across_warps)
}

pub fn predict(graph: &Graph, survey: &Survey, schedule: &Schedule, target: &Target) -> Estimate {
    let rows = survey.rows as f64;
    let (mut memory_bytes, mut cache_bytes) = (0.0, 0.0);
    let mut account = |traffics: &mut dyn Iterator<Item = (&Traffic, f64)>| {
        let (mut touched, mut size) = (0.0, 0.0);
        for (traffic, share) in traffics {
            let stride = match schedule.tile {
                Some(_) => traffic.row_stride.min(2.0),
                None if traffic.frequency.spread && !schedule.rows_fastest => traffic.column_stride,
                None => traffic.row_stride,
            };
            let moved = rows * share * traffic.frequency.per_row as f64 * moved_bytes(traffic, stride);
            (touched, size) = (touched + moved, graph.ty(traffic.value).bytes() as f64);
        }
        memory_bytes += touched.min(size);
        cache_bytes += touched;
    };
    for (_, loads) in &survey.loads.iter().sorted_unstable_by_key(|load| load.value).chunk_by(|load| load.value) {
        account(&mut loads.map(|load| (load, 1.0)));
    }
    for (store, role) in survey.stores.iter().zip(&survey.roles) {
        let share = if let Role::ColumnSums { rows, .. } = role { 1.0 / *rows as f64 } else { 1.0 };
        account(&mut [(store, share)].into_iter());
    }

    let (work, lanes, blocks) = (&survey.work, schedule.lanes as f64, schedule.blocks());
    // Lanes past the end of a short row repeat the work of others, which matters if that has loops.
    let shortest = survey.extents().min().filter(|_| work.spread_trips > 0.0);
    let lanes = shortest.map_or(lanes, |extent| lanes.min((extent / schedule.width) as f64));
    let combining = combining_work(survey, schedule);
    let rows_in_turn = (schedule.rows_per_thread() * schedule.rounds) as f64;
    let instructions = rows_in_turn * (work.repeated + work.spread / lanes + combining) + 12.0;
    let columns = (schedule.width * schedule.unroll) as f64;
    let code = schedule.rows_per_thread() as f64 * (work.row_code + combining + columns * work.column_code);
    let estimate = |seconds: f64| Estimate {
        seconds: launch_seconds(target) + seconds,
        bytes: memory_bytes,
        code,
        has_matmuls: false,
    };
    if !target.is_gpu() {
        return estimate(cpu::seconds(survey, schedule, memory_bytes, target));
    }

    let busy = blocks.min(target.processors) as f64;
    let warps_on_each = (blocks.div_ceil(target.processors) * schedule.threads().div_ceil(WARP)) as f64;
    let waves = (blocks * schedule.threads()).div_ceil(target.processors * RESIDENT_THREADS) as f64;
    let column_trips = survey.extents().map(|extent| schedule.trips(extent)).max().filter(|&trips| trips > 1);
    let trips = column_trips.map_or(1, |trips| trips * survey.passes() as usize) as f64;
    let serial_trips = (work.repeated_trips + work.spread_trips / lanes) / 4.0;
    let waits = schedule.rounds as f64 * (trips + serial_trips + 0.4 * f64::from(survey.stages()));
    let cycles = [
        memory_cycles(memory_bytes, busy, target),
        cache_bytes / (busy * CACHE_BYTES_PER_CYCLE),
        warps_on_each * instructions / WARP_INSTRUCTIONS_PER_CYCLE,
        instructions * CYCLES_PER_INSTRUCTION + waves * waits * MEMORY_LATENCY_CYCLES,
    ];
    estimate(overlapped(&cycles) / target.clock_hz)
}

/// To move `bytes` to or from main memory, with `busy` multiprocessors.
pub fn memory_cycles(bytes: f64, busy: f64, target: &Target) -> f64 {
    bytes / (target.bandwidth * BANDWIDTH_REACHED / target.clock_hz).min(busy * MEMORY_BYTES_PER_CYCLE)
}

/// The cycles of a kernel that has these lower bounds.
pub fn overlapped(bounds: &[f64]) -> f64 {
    let greatest = bounds.iter().copied().fold(0.0, f64::max);
    greatest + EXPOSED * (bounds.iter().sum::<f64>() - greatest)
}
