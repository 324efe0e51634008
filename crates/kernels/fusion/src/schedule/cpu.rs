//! Schedules for a CPU, and their times. A block's threads are the lanes of a vector, and a block is one core's task.
//!
//! The candidates are scalar code, vectors across rows, vectors along a row, and transposed squares. The fastest is
//! taken.

use ferrox_device_model::{Chooser, Core};
use ferrox_ir::{Graph, row_major_strides};
use itertools::Itertools;

use super::{RegisterTile, SECTOR_STRIDE, Schedule, SharedTile, power_of_two_in, transposed_axis, transposed_values};
use crate::group::Group;
use crate::index::Atom;
use crate::survey::{Role, Survey, Traffic};

/// Instructions in the body of a loop, up to which it takes more vectors at once.
const LOOP_CODE: f64 = 64.0;
/// The most vectors of threads in a block.
const MOST_VECTORS: usize = 4;
/// The most rows that a thread takes in order to share their loads, and the most chunks in an iteration.
const MOST_JAM: usize = 4;
const MOST_UNROLL: usize = 4;
/// For the loop around each row of scalar code, and around each vector of rows.
const SCALAR_LOOP_INSTRUCTIONS: f64 = 1.0;
const VECTOR_LOOP_INSTRUCTIONS: f64 = 2.0;
/// For each vector of a square that is transposed: a shuffle and three selects for each pair, in each of four steps.
const TRANSPOSING_INSTRUCTIONS: f64 = 8.0;
/// Elements within so many vectors are loaded whole and permuted. Each vector takes about this long, as do the tests.
const WINDOW_VECTORS: usize = 3;
const WINDOW_CYCLES: f64 = 6.0;

impl Schedule {
    /// Column sums dictate the `rounds`.
    pub(super) fn for_cpu(
        self,
        group: Group,
        survey: &Survey,
        rounds: Option<usize>,
        core: &Core,
        chooser: &Chooser,
    ) -> Self {
        let along = survey.extents().max().map(|extent| self.vectors_along_rows(survey, extent, core, chooser));
        if let Some((along, rounds)) = along.zip(rounds) {
            return Self { rounds, jam: 1, ..along }.in_even_trips(survey, core, chooser);
        }
        let across = self.vectors_across_rows(group.graph, survey, core, chooser);
        let candidates = [self, across].into_iter().chain(along).chain(self.transposing_squares(group, survey, core));
        let timed = candidates.map(|schedule| (schedule, schedule.core_cycles(survey, core)));
        let (mut best, cycles) = chooser.cheapest(timed, |&(_, cycles)| cycles).expect("there are candidates");
        let turns = best.blocks();
        let blocks = chooser.usually((cycles / core.block_cycles) as usize, [2, 3, 7, 64]);
        best.rounds = turns.div_ceil(blocks.clamp(1, turns));
        best.in_even_trips(survey, core, chooser)
    }

    fn vectors_along_rows(mut self, survey: &Survey, extent: usize, core: &Core, chooser: &Chooser) -> Self {
        let affordable = if survey.work.has_lone_loops { 1 } else { (LOOP_CODE / survey.work.column_code) as usize };
        let shares_loads = survey.loads.iter().any(|load| load.frequency.spread && load.row_stride == 0.0);
        let jam = if shares_loads && survey.passes() == 1 { affordable.min(MOST_JAM) } else { 1 };
        self.jam = power_of_two_in(self.rows, chooser.usually(jam, [2, MOST_JAM]));
        let vectors = vectors_together(survey.work.column_code / f64::from(survey.passes())) / self.jam;
        Self { lanes: chooser.usually(threads_for(extent, vectors.min(2), core), block_sizes(core)), ..self }
    }

    fn vectors_across_rows(mut self, graph: &Graph, survey: &Survey, core: &Core, chooser: &Chooser) -> Self {
        let (work, lanes) = (&survey.work, core.lanes);
        let vectors = match survey.stages() {
            0 if work.repeated_trips == 0.0 => vectors_together(work.row_code + work.column_code),
            0 => MOST_VECTORS,
            _ => ((2.0 * LOOP_CODE / work.column_code) as usize).min(core.accumulators / survey.accumulator_words()),
        };
        let is_plain = survey.stages() == 0 && survey.roles.iter().all(|&role| role == Role::Narrow(1));
        let is_worth_tiles = |&(stride, _): &(usize, usize)| is_plain && stride >= lanes;
        self.rows_fastest = true;
        if let Some((stride, extent)) = shared_axis(graph, survey, lanes) {
            self.slots = threads_for(stride, (vectors / power_of_two_in(extent, MOST_JAM)).min(MOST_VECTORS), core);
            let heights = (1..=vectors * lanes / self.slots).rev().filter(|&height| extent.is_multiple_of(height));
            let height = chooser.first(heights).unwrap_or(1);
            self.tile = Some(RegisterTile { stride, extent, height, patch: [self.slots, extent / height] });
        } else if let Some((stride, extent)) = transposed_axis(graph, survey, SECTOR_STRIDE).filter(is_worth_tiles) {
            let affordable = (2.0 * LOOP_CODE / work.row_code) as usize;
            let height = power_of_two_in(extent, chooser.usually(affordable.min(lanes), [1, 2, 4]));
            let patch = match stride.is_multiple_of(lanes) {
                true => [lanes, power_of_two_in(extent / height, 4)],
                false => [stride, 1],
            };
            (self.slots, self.tile) = (lanes, Some(RegisterTile { stride, extent, height, patch }));
        } else {
            let slots = threads_for(self.rows, vectors.min(MOST_VECTORS), core);
            self.slots =
                chooser.usually(if straddles_rows(survey, slots, lanes) { lanes } else { slots }, block_sizes(core));
        }
        self
    }

    /// For a transpose: squares of one vector each way, which are loaded down and transposed by shuffles.
    fn transposing_squares(self, group: Group, survey: &Survey, core: &Core) -> Option<Self> {
        let (stride, extent) = transposed_axis(group.graph, survey, SECTOR_STRIDE)?;
        let tile = SharedTile { matrix: [extent, stride], sides: [core.lanes; 2], runs: [1; 2] };
        let is_short = !survey.work.has_lone_loops && survey.work.row_code <= LOOP_CODE;
        (is_short && !transposed_values(group, survey, stride).is_empty()).then_some(Self {
            shared_tile: Some(tile),
            slots: core.lanes,
            ..self
        })
    }

    /// Unrolls the loops over columns as far as adds no iteration's worth of idle lanes.
    fn in_even_trips(self, survey: &Survey, core: &Core, chooser: &Chooser) -> Self {
        let vectors = (self.rows_per_thread() * self.threads().div_ceil(core.lanes)) as f64;
        let affordable = (LOOP_CODE / (survey.work.column_code * vectors)) as usize;
        let most = if survey.work.has_lone_loops { 1 } else { affordable.min(MOST_UNROLL) };
        let is_even =
            |&unroll: &usize| survey.extents().all(|extent| extent.div_ceil(self.lanes).is_multiple_of(unroll));
        Self { unroll: (1..=chooser.usually(most, 1..=MOST_UNROLL)).rfind(is_even).unwrap_or(1), ..self }
    }

    /// What all of the kernel's blocks would take on one core, with their arrays in its cache.
    pub fn core_cycles(&self, survey: &Survey, core: &Core) -> f64 {
        let (work, rows) = (&survey.work, self.rows as f64);
        if self.threads() == 1 {
            return rows * (work.repeated + work.spread + SCALAR_LOOP_INSTRUCTIONS) * core.scalar_cycles;
        }
        if let Some(tile) = self.shared_tile {
            let vectors = tile.grid(self.rows).iter().product::<usize>() * core.lanes;
            return vectors as f64 * (work.repeated + TRANSPOSING_INSTRUCTIONS * survey.loads.len() as f64);
        }
        let stored = |(store, role)| (store, if let &Role::Narrow(count) = role { count } else { 1 }, true);
        let accesses = survey.loads.iter().map(|load| (load, 1, false));
        let accesses = accesses.chain(survey.stores.iter().zip(&survey.roles).map(stored));
        let scattering = accesses.map(|(traffic, count, is_store)| {
            let words = traffic.element_bytes.div_ceil(4);
            let each = match self.span(survey, traffic, core.lanes).map(|span| (span * words).div_ceil(core.lanes)) {
                None => 0.0,
                Some(vectors @ ..=WINDOW_VECTORS) if !is_store => WINDOW_CYCLES * (words * (1 + vectors)) as f64,
                _ if is_store || traffic.element_bytes < 4 => core.scatter_cycles,
                _ => core.gather_cycles,
            };
            count as f64 * traffic.frequency.per_row as f64 * each
        });
        let mut scattering: f64 = scattering.sum();
        if self.lanes == 1 {
            if survey.roles.contains(&Role::Scatter) {
                scattering += survey.stores[0].frequency.per_row as f64 * core.gather_cycles;
            }
            let each_vector = work.repeated + work.spread + scattering + VECTOR_LOOP_INSTRUCTIONS;
            return self.rows.div_ceil(core.lanes) as f64 * each_vector;
        }
        let extent = survey.extents().max().unwrap_or(1);
        let vectors_per_column = extent.div_ceil(core.lanes) as f64 / extent as f64;
        let combining = survey.accumulator_words() as f64 * core.horizontal_sum_cycles;
        rows * (work.repeated + combining + (work.spread + scattering) * vectors_per_column)
    }

    /// How many elements a typical vector of `lanes` spans. `None` if they are neighbours, or all the same.
    fn span(&self, survey: &Survey, traffic: &Traffic, lanes: usize) -> Option<usize> {
        let count = if self.lanes == 1 { self.rows } else { traffic.frequency.per_row as usize };
        let (first, last) = (if count > 3 * lanes { lanes as i64 } else { 0 }, count.min(lanes) as i64 - 1);
        let at = |lane: i64| match self.lanes {
            1 => survey.probe(traffic.index, first + lane, 0),
            _ => survey.probe(traffic.index, 0, first + lane),
        };
        let rises = [last.min(1), last].map(|lane| at(lane) - at(0));
        let is_scattered = rises != [0, 0] && rises != [last.min(1), last];
        let span = || (0..=last).map(at).minmax().into_option().map(|(least, most)| most.abs_diff(least) as usize + 1);
        is_scattered.then(span).flatten()
    }
}

/// The threads that a block of vectors may have.
fn block_sizes(core: &Core) -> [usize; 3] {
    [1, 2, MOST_VECTORS].map(|vectors| vectors * core.lanes)
}

/// Whether a block of `slots` straddles the rows of some array more often than one vector of `lanes` would.
fn straddles_rows(survey: &Survey, slots: usize, lanes: usize) -> bool {
    let divides_badly = |atom: Atom| match atom {
        Atom::Div(_, size) | Atom::Rem(_, size) => {
            size % slots as i64 != 0 && (size % lanes as i64 == 0 || size < 8 * slots as i64)
        }
        _ => false,
    };
    survey.indices.atoms().any(divides_badly)
}

/// Each instruction waits for the one before it, and a core cannot look far enough ahead to overlap two iterations. So
/// it is given several vectors at once, unless that makes the `code` long.
fn vectors_together(code: f64) -> usize {
    match code {
        ..24.0 => MOST_VECTORS,
        ..400.0 => 2,
        _ => 1,
    }
}

/// Up to `vectors` of threads for `count` elements, as long as few are idle.
fn threads_for(count: usize, vectors: usize, core: &Core) -> usize {
    /// Among this many vectors, a few idle ones do not matter.
    const MANY_VECTORS: usize = 32;
    let needed = count.div_ceil(core.lanes);
    let may_idle = needed >= MANY_VECTORS && !count.is_multiple_of(core.lanes);
    core.lanes * power_of_two_in(if may_idle { 0 } else { needed }, vectors)
}

/// Whether the values that several passes over a row use should be kept, which spares the work of `separate`.
pub fn keeps_rows(
    graph: &Graph,
    [survey, separate]: [&Survey; 2],
    schedule: &Schedule,
    core: &Core,
    chooser: &Chooser,
) -> bool {
    /// A store and a load, and the room that they take in the cache.
    const INSTRUCTIONS: f64 = 4.0;
    let types = || survey.repeated_rows.iter().map(|&value| graph.ty(value));
    let elements = types().map(|ty| ty.count() / survey.rows).sum::<usize>();
    let gains = separate.work.spread - survey.work.spread > INSTRUCTIONS * elements as f64;
    elements > 0
        && schedule.lanes > 1
        && types().map(|ty| ty.bytes() / survey.rows).sum::<usize>() <= core.cache_bytes
        && chooser.usually(gains, [!gains])
}

/// The stride and size of an axis of a reduction's results along which whole vectors that it loads are the same, as a
/// matmul's right operand is for each row of the left.
fn shared_axis(graph: &Graph, survey: &Survey, lanes: usize) -> Option<(usize, usize)> {
    let staged = survey.staged.iter().find(|staged| staged.results_per_row == 1)?;
    let dims = &graph.ty(graph.node(staged.node).result()).dims;
    let axes = row_major_strides(dims).into_iter().zip(dims.iter().copied()).rev();
    let vectors = || survey.loads.iter().filter(|load| load.frequency.spread && load.row_stride == 1.0);
    axes.filter(|&(stride, size)| stride.is_multiple_of(lanes) && size > 1).find(|&(stride, _)| {
        vectors().any(|load| survey.probe(load.index, stride as i64, 0) == survey.probe(load.index, 0, 0))
    })
}
