//! The predicted time of a kernel that is cut into rows: the greatest of its memory, cache, issue and latency bounds.

use ferrox_device_model::{Multiprocessor, Processor, Target};
use ferrox_ir::Graph;
use ferrox_kernel_ir::{VECTOR_BYTES, WARP};
use itertools::Itertools;

use crate::group::SERIAL_UNROLL;
use crate::requests::{loaded_lines, stored_sectors};
use crate::schedule::Schedule;
use crate::survey::{Role, Survey, Traffic};

/// The share of the lesser bounds that does not overlap with the greatest.
const EXPOSED: f64 = 0.15;
/// For a thread to find its rows and columns.
const SETUP_INSTRUCTIONS: f64 = 12.0;
/// For each word of a reduction's accumulator: a shuffle and an addition at each level within a warp, and then the way
/// through shared memory if a row has several warps.
const SHUFFLE_INSTRUCTIONS: f64 = 2.0;
const ACROSS_WARPS_INSTRUCTIONS: f64 = 14.0;
/// The wait for the lanes to combine a stage's reductions, or for a block to exchange its rows in shared memory, as a
/// share of a wait for memory.
const STAGE_WAIT: f64 = 0.4;
/// Tiles in registers read both a transposed array and a plain one as if neighbouring threads were at most this far apart.
const TILED_STRIDE: f64 = 2.0;
/// In an array of this size, an access that has a cache line to itself is charged for all of it. That matches the 1.7
/// cycles that an H100 took for each element of a sum of 16 MiB whose threads were 512 bytes apart. Sums of 2 to 4 MiB
/// were slower in the schedules that such a charge chose.
pub const LEAST_STRIDED_BYTES: usize = 8 << 20;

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
        let streaming = target.launch_seconds + bytes / target.streaming_bandwidth();
        Self { seconds: streaming.max(self.seconds), bytes, ..self }
    }
}

/// The bytes that a kernel moves to and from each level of memory.
struct Moved {
    memory: f64,
    cache: f64,
}

pub fn predict(graph: &Graph, survey: &Survey, schedule: &Schedule, target: &Target) -> Estimate {
    let (work, moved) = (&survey.work, moved_bytes(graph, survey, schedule, target));
    let seconds = match &target.processor {
        Processor::Multiprocessor(sm) => gpu_cycles(survey, schedule, &moved, sm, target) / target.clock_hz,
        Processor::Core(core) => {
            let busy = schedule.blocks().min(target.processors) as f64;
            schedule.core_cycles(survey, core) / (target.clock_hz * busy) + moved.memory / target.streaming_bandwidth()
        }
    };
    let columns = (schedule.width * schedule.unroll) as f64;
    let row_code = shared(work.row_code, 1.0, schedule)
        + combining_instructions(survey, schedule)
        + columns * shared(work.column_code, 1.0, schedule)
        + transform_code(survey, schedule);
    Estimate {
        seconds: target.launch_seconds + seconds,
        bytes: moved.memory,
        code: schedule.rows_per_thread() as f64 * row_code,
        has_matmuls: false,
    }
}

/// Every access draws on the cache, but no array comes from memory more than once.
fn moved_bytes(graph: &Graph, survey: &Survey, schedule: &Schedule, target: &Target) -> Moved {
    let (rows, mut moved) = (survey.rows as f64, Moved { memory: 0.0, cache: 0.0 });
    let line_bytes = if let Processor::Multiprocessor(sm) = &target.processor { sm.line_bytes as f64 } else { 0.0 };
    let mut account = |traffics: &mut dyn Iterator<Item = (&Traffic, f64)>| {
        let (mut touched, mut lines, mut size, mut vectors) = (0.0, 0.0, 0.0, Vec::new());
        for (traffic, share) in traffics {
            let stride = match schedule.tile {
                _ if schedule.shared_tile.is_some() => traffic.row_stride.min(1.0),
                Some(_) => traffic.row_stride.min(TILED_STRIDE),
                None if traffic.frequency.spread && !schedule.rows_fastest => traffic.column_stride,
                None => traffic.row_stride,
            };
            let accesses = rows * share * traffic.frequency.per_row as f64;
            touched += accesses * traffic.moved_bytes(stride, target);
            // Neighbours, such as the parts of a complex number, come in one vector.
            let vector =
                (traffic.index.terms, traffic.index.constant * traffic.element_bytes as i64 / VECTOR_BYTES as i64);
            if traffic.strided_lines(stride, target) == 1.0 && !vectors.contains(&vector) {
                vectors.push(vector);
                lines += accesses;
            }
            size = graph.ty(traffic.value).bytes() as f64;
        }
        moved.memory += touched.min(size);
        // A thread that loops alone joins the loads of several trips, and the strides of a gather are a guess.
        let is_strided = size >= LEAST_STRIDED_BYTES as f64 && !survey.work.has_lone_loops && !survey.has_gathers();
        moved.cache += (if is_strided { touched.max(lines * line_bytes) } else { touched } / schedule.reuse)
            .max(touched.min(size));
    };
    for (_, loads) in &survey.loads.iter().sorted_unstable_by_key(|load| load.value).chunk_by(|load| load.value) {
        account(&mut loads.map(|load| (load, load.share)));
    }
    for (store, role) in survey.stores.iter().zip(&survey.roles) {
        let share = if let Role::ColumnSums { rows, .. } = role { 1.0 / *rows as f64 } else { 1.0 };
        account(&mut [(store, share)].into_iter());
    }
    moved
}

/// What is left of the `instructions` for some `columns`, if windows overlap. Each column still needs one for its total.
fn shared(instructions: f64, columns: f64, schedule: &Schedule) -> f64 {
    instructions / schedule.sharing + columns * (1.0 - 1.0 / schedule.sharing)
}

/// A lane's share of each line is unrolled, with the code of the transform's operands.
fn transform_code(survey: &Survey, schedule: &Schedule) -> f64 {
    let points = survey.transforms.iter().map(|staged| staged.extent.div_ceil(schedule.lanes)).max().unwrap_or(0);
    points.saturating_sub(schedule.width * schedule.unroll) as f64 * survey.work.column_code
}

/// Those with which each lane joins its totals for a row to those of the other lanes.
fn combining_instructions(survey: &Survey, schedule: &Schedule) -> f64 {
    let in_warp = SHUFFLE_INSTRUCTIONS * (schedule.lanes_in_warp() as f64).log2();
    let across_warps = if schedule.lanes > schedule.lanes_in_warp() { ACROSS_WARPS_INSTRUCTIONS } else { 0.0 };
    survey.accumulator_words() as f64 * (in_warp + across_warps)
}

fn gpu_cycles(survey: &Survey, schedule: &Schedule, moved: &Moved, sm: &Multiprocessor, target: &Target) -> f64 {
    let (work, lanes, blocks) = (&survey.work, schedule.lanes as f64, schedule.blocks());
    // Lanes past the end of a short row repeat the work of others, which matters if that has loops.
    let shortest = survey.extents().min().filter(|_| work.spread_trips > 0.0);
    let lanes = shortest.map_or(lanes, |extent| lanes.min((extent / schedule.width) as f64));
    let rows_in_turn = (schedule.rows_per_thread() * schedule.rounds) as f64;
    let spread = shared(work.spread, survey.extents().max().unwrap_or(0) as f64, schedule);
    let each_row = shared(work.repeated, 1.0, schedule) + spread / lanes + combining_instructions(survey, schedule);
    let instructions = rows_in_turn * each_row + SETUP_INSTRUCTIONS;

    let busy = blocks.min(target.processors) as f64;
    let warps_on_each = (blocks.div_ceil(target.processors) * schedule.threads().div_ceil(WARP)) as f64;
    let waves = (blocks * schedule.threads()).div_ceil(target.processors * sm.usual_resident_threads) as f64;
    let column_trips = survey.extents().map(|extent| schedule.trips(extent)).max().filter(|&trips| trips > 1);
    let trips = column_trips.map_or(1, |trips| trips * survey.passes() as usize) as f64;
    let serial_trips = (work.repeated_trips + work.spread_trips / lanes) / SERIAL_UNROLL as f64;
    let stages = survey.stages() + u32::from(schedule.is_buffered || schedule.shared_tile.is_some());
    let waits = schedule.rounds as f64 * (trips + serial_trips + STAGE_WAIT * f64::from(stages));
    let lines = loaded_lines(survey, schedule, sm);
    let requests = lines + stored_sectors(survey, schedule, target) * sm.l2_request_cycles;
    overlapped(&[
        memory_cycles(moved.memory, busy, sm, target),
        (moved.cache / sm.cache_bytes_per_cycle).max(requests) / busy,
        // A warp that waits for its lines issues nothing, so recomputing a value is never free beside them.
        warps_on_each * instructions / sm.warp_instructions_per_cycle + lines / busy,
        instructions * sm.lone_warp_instruction_cycles + waves * waits * sm.memory_latency_cycles,
    ])
}

/// To move `bytes` to or from main memory, with `busy` multiprocessors.
pub fn memory_cycles(bytes: f64, busy: f64, sm: &Multiprocessor, target: &Target) -> f64 {
    bytes / (target.streaming_bandwidth() / target.clock_hz).min(busy * sm.memory_bytes_per_cycle)
}

/// The cycles of a kernel that has these lower bounds.
pub fn overlapped(bounds: &[f64]) -> f64 {
    ferrox_device_model::overlapped(bounds, EXPOSED)
}
