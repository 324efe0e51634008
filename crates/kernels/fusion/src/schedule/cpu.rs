//! Schedules for a CPU, and their times. A block's threads are the lanes of a vector, and a block is one core's task.

use ferrox_device_model::Target;
use ferrox_ir::{Graph, row_major_strides};

use super::{Schedule, TransposeTile, has_serial_loops, power_of_two_in, transposed_axis};
use crate::index::Atom;
use crate::survey::{Role, Survey, Traffic};

/// The lanes of a vector. It is the same on every processor, so that sums are taken in the same order.
pub const LANES: usize = 16;
/// The cycles of a block: enough to hide handing it to another core.
pub const BLOCK_CYCLES: f64 = 30_000.0;
/// For one instruction on a scalar. One on a vector takes a cycle.
pub const SCALAR_CYCLES: f64 = 0.5;
/// For a vector of elements that are not neighbours: loaded by one instruction, or moved one by one.
pub const GATHER_CYCLES: f64 = 32.0;
const SCATTER_CYCLES: f64 = 48.0;
/// To add up a vector's lanes, and to store one of them.
const COMBINING_CYCLES: f64 = 14.0;
/// Instructions in the body of a loop, up to which it takes more vectors at once.
const LOOP_CODE: f64 = 64.0;
/// Sums that hide the latency of a multiply-add, and that fit in the registers.
const SUMS: usize = 8;

impl Schedule {
    /// Column sums dictate the `rounds`.
    pub(super) fn for_cpu(self, graph: &Graph, survey: &Survey, rounds: Option<usize>) -> Self {
        let along = survey.extents().max().map(|extent| self.vectors_along_rows(survey, extent));
        if let Some((along, rounds)) = along.zip(rounds) {
            return Self { rounds, jam: 1, ..along }.in_even_trips(survey);
        }
        let candidates = [self, self.vectors_across_rows(graph, survey)].into_iter().chain(along);
        let timed = candidates.map(|schedule| (schedule, schedule.core_cycles(survey)));
        let (mut best, cycles) = timed.min_by(|a, b| a.1.total_cmp(&b.1)).expect("there are candidates");
        let turns = best.groups().div_ceil(best.slots);
        best.rounds = turns.div_ceil(((cycles / BLOCK_CYCLES) as usize).clamp(1, turns));
        best.in_even_trips(survey)
    }

    fn vectors_along_rows(mut self, survey: &Survey, extent: usize) -> Self {
        let affordable = if has_serial_loops(survey) { 1 } else { (LOOP_CODE / survey.work.column_code) as usize };
        let shares_loads = survey.loads.iter().any(|load| load.frequency.spread && load.row_stride == 0.0);
        if shares_loads && survey.passes() == 1 {
            self.jam = power_of_two_in(self.rows, affordable.min(4));
        }
        let vectors = vectors_together(survey.work.column_code / f64::from(survey.passes())) / self.jam;
        Self { lanes: threads_for(extent, vectors.min(2)), ..self }
    }

    fn vectors_across_rows(mut self, graph: &Graph, survey: &Survey) -> Self {
        let sums = match survey.stages() {
            0 if survey.work.repeated_trips == 0.0 => vectors_together(survey.work.row_code + survey.work.column_code),
            0 => 4,
            _ => ((2.0 * LOOP_CODE / survey.work.column_code) as usize).min(SUMS * 4 / survey.accumulator_bytes),
        };
        let is_plain = survey.stages() == 0 && survey.roles.iter().all(|&role| role == Role::Narrow(1));
        let is_worth_tiles = |&(stride, _): &(usize, usize)| is_plain && stride >= LANES;
        self.rows_fastest = true;
        self.slots = threads_for(self.rows, sums.min(4));
        if let Some((stride, extent)) = shared_axis(graph, survey) {
            self.slots = threads_for(stride, (sums / power_of_two_in(extent, 4)).min(4));
            let height = (1..=sums * LANES / self.slots).rfind(|&height| extent.is_multiple_of(height)).unwrap_or(1);
            self.tile = Some(TransposeTile { stride, extent, height, patch: [self.slots, extent / height] });
        } else if let Some((stride, extent)) = transposed_axis(graph, survey).filter(is_worth_tiles) {
            let affordable = (2.0 * LOOP_CODE / survey.work.row_code) as usize;
            let height = power_of_two_in(extent, affordable.min(LANES));
            let patch = match stride.is_multiple_of(LANES) {
                true => [LANES, power_of_two_in(extent / height, 4)],
                false => [stride, 1],
            };
            (self.slots, self.tile) = (LANES, Some(TransposeTile { stride, extent, height, patch }));
        } else if self.is_cut_by(survey) {
            self.slots = LANES;
        }
        self
    }

    /// Whether a block's slots straddle the rows of some array more often than one vector would.
    fn is_cut_by(&self, survey: &Survey) -> bool {
        let divides_badly = |atom: Atom| match atom {
            Atom::Div(_, size) | Atom::Rem(_, size) => {
                size % self.slots as i64 != 0 && (size % LANES as i64 == 0 || size < 8 * self.slots as i64)
            }
            _ => false,
        };
        survey.indices.atoms().any(divides_badly)
    }

    /// Unrolls the loops over columns as far as adds no iteration's worth of idle lanes.
    fn in_even_trips(self, survey: &Survey) -> Self {
        let vectors = (self.rows_per_thread() * self.threads().div_ceil(LANES)) as f64;
        let affordable = (LOOP_CODE / (survey.work.column_code * vectors)) as usize;
        let most = if has_serial_loops(survey) { 1 } else { affordable.min(4) };
        let is_even =
            |&unroll: &usize| survey.extents().all(|extent| extent.div_ceil(self.lanes).is_multiple_of(unroll));
        Self { unroll: (1..=most).rfind(is_even).unwrap_or(1), ..self }
    }

    /// What all of the kernel's blocks would take on one core, with their arrays in its cache.
    pub fn core_cycles(&self, survey: &Survey) -> f64 {
        let (work, rows) = (&survey.work, self.rows as f64);
        if self.threads() == 1 {
            return rows * (work.repeated + work.spread + 1.0) * SCALAR_CYCLES;
        }
        let stored = |(store, role)| (store, if let &Role::Narrow(count) = role { count } else { 1 }, true);
        let accesses = survey.loads.iter().map(|load| (load, 1, false));
        let accesses = accesses.chain(survey.stores.iter().zip(&survey.roles).map(stored));
        let scattering = accesses.map(|(traffic, count, is_store)| {
            let each = if is_store || traffic.element_bytes < 4 { SCATTER_CYCLES } else { GATHER_CYCLES };
            let times = count as f64 * traffic.frequency.per_row as f64;
            if self.is_scattered(survey, traffic) { times * each } else { 0.0 }
        });
        let mut scattering: f64 = scattering.sum();
        if self.lanes == 1 {
            if survey.roles.contains(&Role::Scatter) {
                scattering += survey.stores[0].frequency.per_row as f64 * GATHER_CYCLES;
            }
            return self.rows.div_ceil(LANES) as f64 * (work.repeated + work.spread + scattering + 2.0);
        }
        let extent = survey.extents().max().unwrap_or(1);
        let vectors_per_column = extent.div_ceil(LANES) as f64 / extent as f64;
        let combining = (survey.accumulator_bytes / 4) as f64 * COMBINING_CYCLES;
        rows * (work.repeated + combining + (work.spread + scattering) * vectors_per_column)
    }

    /// Whether a typical vector's elements are neither neighbours nor all the same.
    fn is_scattered(&self, survey: &Survey, traffic: &Traffic) -> bool {
        let count = if self.lanes == 1 { self.rows } else { traffic.frequency.per_row as usize };
        let (first, last) = (if count > 3 * LANES { LANES as i64 } else { 0 }, count.min(LANES) as i64 - 1);
        let at = |lane: i64| match self.lanes {
            1 => survey.probe(traffic.index, first + lane, 0),
            _ => survey.probe(traffic.index, 0, first + lane),
        };
        let rises = [last.min(1), last].map(|lane| at(lane) - at(0));
        rises != [0, 0] && rises != [last.min(1), last]
    }
}

/// Each instruction waits for the one before it, and a core cannot look far enough ahead to overlap two iterations. So
/// it is given several vectors at once, unless that makes the `code` long.
fn vectors_together(code: f64) -> usize {
    match code {
        ..24.0 => 4,
        ..400.0 => 2,
        _ => 1,
    }
}

/// Up to `vectors` of threads for `count` elements, as long as few are idle.
fn threads_for(count: usize, vectors: usize) -> usize {
    let needed = count.div_ceil(LANES);
    LANES * power_of_two_in(if needed >= 32 && !count.is_multiple_of(LANES) { 0 } else { needed }, vectors)
}

/// Whether the values that several passes over a row use should be kept, which spares the work of `separate`.
pub(crate) fn keeps_rows(graph: &Graph, survey: &Survey, separate: &Survey, schedule: &Schedule) -> bool {
    /// What stays in a core's own cache.
    const MOST_BYTES: usize = 256 << 10;
    /// A store and a load, and the room that they take in the cache.
    const INSTRUCTIONS: f64 = 4.0;
    let types = || survey.repeated_rows.iter().map(|&value| graph.ty(value));
    let elements = types().map(|ty| ty.count() / survey.rows).sum::<usize>();
    elements > 0
        && schedule.lanes > 1
        && types().map(|ty| ty.bytes() / survey.rows).sum::<usize>() <= MOST_BYTES
        && separate.work.spread - survey.work.spread > INSTRUCTIONS * elements as f64
}

/// The stride and size of an axis of a sum's results along which whole vectors that it loads are the same, as a
/// matmul's right factor is for each row of the left.
fn shared_axis(graph: &Graph, survey: &Survey) -> Option<(usize, usize)> {
    let staged = survey.staged.iter().find(|staged| staged.results_per_row == 1)?;
    let dims = &graph.ty(graph.node(staged.node).result()).dims;
    let axes = row_major_strides(dims).into_iter().zip(dims.iter().copied()).rev();
    let vectors = || survey.loads.iter().filter(|load| load.frequency.spread && load.row_stride == 1.0);
    axes.filter(|&(stride, size)| stride.is_multiple_of(LANES) && size > 1).find(|&(stride, _)| {
        vectors().any(|load| survey.probe(load.index, stride as i64, 0) == survey.probe(load.index, 0, 0))
    })
}

/// How many slices of a loop run side by side. A second vector has work while the first waits for its last result.
pub fn slices_in_block(slices: usize) -> usize {
    match slices {
        ..4 => 1,
        4..256 => LANES,
        _ => 2 * LANES,
    }
}

/// The time of a kernel that moves `memory_bytes` from and to memory.
pub(crate) fn seconds(survey: &Survey, schedule: &Schedule, memory_bytes: f64, target: &Target) -> f64 {
    let busy = schedule.blocks().min(target.processors) as f64;
    schedule.core_cycles(survey) / (target.clock_hz * busy) + memory_bytes / target.bandwidth
}
