//! A kernel that is cut into rows: which rows and columns each thread takes, and in what order things happen.

mod buffered;
mod column_sums;
mod kept;
mod outputs;
mod prologue;
mod shared_tile;
mod stages;
mod transforms;

use ferrox_ir::Value;
use ferrox_kernel_ir::{Array, Binary, Comparison, Reg, Regs, VECTOR_BYTES, WARP};
use itertools::Itertools;

use self::buffered::Buffer;
use self::kept::KeptRow;
pub(super) use self::prologue::emit_prologue;
pub(super) use self::stages::reduce_with_lanes;
pub(super) use self::transforms::Line;
use super::emitter::Emitter;
use super::loops::Loops;
use super::memory::{Memory, Place};
use crate::access::Within;
use crate::group::Group;
use crate::index::Index;
use crate::schedule::{Schedule, transposed_values};
use crate::survey::Survey;

struct RowKernel<'e, 'a> {
    e: &'e mut Emitter<'a>,
    schedule: Schedule,
    kept: Vec<KeptRow>,
    input_buffers: Vec<Buffer>,
    output_buffers: Vec<Buffer>,
    /// The thread's place in its row, and the place of that row in the block.
    lane: Index,
    slot: Index,
    /// The same as `slot`, but in a thread that repeats the last row it is that row's.
    slot_of_row: Index,
    /// The thread's rows in the current round.
    rows: Vec<Index>,
    /// False in a thread that only repeats the last row.
    has_rows: Reg,
    /// For each run of `jam` rows, whether it is the thread's own, and not one that its tile shares with the one before.
    owns_runs: Vec<Reg>,
}

/// Neighbouring columns that a lane takes together.
struct Chunk {
    columns: Vec<Index>,
    /// False where the chunk is past the end of the row, and only repeats an earlier one.
    exists: Reg,
    /// Which of the row's chunks it is, counting on past the end.
    position: Index,
}

/// The rows of the `kept` values are computed by one pass, and loaded by the later ones.
pub(super) fn emit(e: &mut Emitter, survey: &Survey, schedule: Schedule, kept: &[Value]) {
    let (thread, block) = (e.b.thread(), e.b.block());
    let blocks = schedule.blocks().max(if schedule.is_general && schedule.slots > 1 { 2 } else { 1 });
    let (thread, block) = (e.bind(thread, schedule.threads()), e.bind(block, blocks));
    for &total in &survey.totals {
        let (lane, results) = (e.indices.rem(thread, WARP as i64), e.graph.node(total).results());
        let places = reduce_with_lanes(e, total, WARP, lane);
        e.places.extend(results.zip(places));
    }
    let minor = if schedule.rows_fastest { schedule.slots } else { schedule.lanes } as i64;
    let (slow, fast) = (e.indices.div(thread, minor), e.indices.rem(thread, minor));
    let (slot, lane) = if schedule.rows_fastest { (fast, slow) } else { (slow, fast) };
    RowKernel::new(e, schedule, kept, slot, lane).body(survey, thread, block);
}

impl<'e, 'a> RowKernel<'e, 'a> {
    fn new(e: &'e mut Emitter<'a>, schedule: Schedule, kept: &[Value], slot: Index, lane: Index) -> Self {
        let (kept, has_rows) = (kept.iter().copied().map(KeptRow::new).collect(), e.always);
        e.run_length = schedule.jam * schedule.width;
        let (input_buffers, output_buffers, rows, owns_runs) = Default::default();
        Self {
            e,
            schedule,
            kept,
            input_buffers,
            output_buffers,
            lane,
            slot,
            slot_of_row: slot,
            rows,
            has_rows,
            owns_runs,
        }
    }
}

impl<'a> Loops<'a> for RowKernel<'_, 'a> {
    fn emitter(&mut self) -> &mut Emitter<'a> {
        self.e
    }
}

impl RowKernel<'_, '_> {
    fn body(&mut self, survey: &Survey, thread: Index, block: Index) {
        let schedule = self.schedule;
        // A lone block stores last, so that its outputs may overwrite its inputs.
        let short = if schedule.is_single_phase() {
            self.e.short_outputs(survey, thread)
        } else {
            self.e.store_short_outputs_in_first_block(survey, thread, block);
            Vec::new()
        };
        if let Some(tile) = schedule.shared_tile {
            let graph = self.e.graph;
            let is_input = |value| self.e.places.contains_key(&value);
            let group = Group { graph, outputs: graph.results(), is_input: &is_input };
            let values = transposed_values(group, survey, tile.matrix[1]);
            self.in_rounds(block, tile.grid(schedule.rows).iter().product(), Regs::new(), |kernel, nothing, number| {
                kernel.transpose(survey, tile, &values, number);
                nothing
            });
            return;
        }
        if schedule.is_buffered {
            self.fill_buffers(survey, thread, block);
        }
        let sums = self.initial_column_sums(survey);
        let turns = schedule.groups().div_ceil(schedule.slots);
        let sums = self.in_rounds(block, turns, sums, |kernel, sums, turn| {
            if schedule.rounds > 1 {
                // Column sums take so many registers that few warps are left to hide the wait for memory.
                let next = kernel.e.indices.join(turn.plus(1), schedule.slots, kernel.slot);
                kernel.prefetch_row(survey, next);
            }
            kernel.turn(survey, turn, sums)
        });
        self.drain_buffers(thread, block);
        self.store_column_sums(survey, [thread, block], sums);
        short.into_iter().for_each(|stores| self.e.flush(stores));
    }

    /// Calls `body` for each of the block's share of all `turns`.
    fn in_rounds(
        &mut self,
        block: Index,
        turns: usize,
        carried: Regs,
        body: impl FnOnce(&mut Self, Regs, Index) -> Regs,
    ) -> Regs {
        if self.schedule.rounds == 1 {
            return body(self, carried, block);
        }
        let first = self.e.indices.join(block, self.schedule.rounds, Index::constant(0));
        let first = self.e.register(first);
        let end = self.e.b.binary_with(Binary::Add, first, self.schedule.rounds as i64);
        let end = self.e.b.binary_with(Binary::Min, end, turns as i64);
        self.carrying_loop(first, end, turns, carried, body)
    }

    /// Brings a row of each input that is laid out in rows into the cache.
    fn prefetch_row(&mut self, survey: &Survey, row: Index) {
        /// The rows that all blocks have in hand must fit in the cache together.
        const MOST_BYTES: usize = 128 << 10;
        if self.schedule.lanes == 1
            || self.schedule.rows_fastest
            || self.schedule.is_general
            || self.schedule.in_lockstep
        {
            return;
        }
        let (graph, row) = (self.e.graph, self.e.indices.confine(row, survey.rows));
        for load in survey.loads.iter().filter(|load| load.column_stride == 1.0).unique_by(|load| load.value) {
            let extent = load.frequency.per_row as usize;
            if let Place::Memory(Memory { array, .. }) = self.e.places[&load.value]
                && survey.extents().contains(&extent)
                && extent * load.element_bytes <= MOST_BYTES
                && load.row_stride == extent as f64
                && graph.ty(load.value).count() == survey.rows * extent
            {
                self.over_columns(extent, Regs::new(), |kernel, nothing, chunks| {
                    for chunk in chunks {
                        let index = kernel.e.indices.join(row, extent, chunk.columns[0]);
                        let address = kernel.e.address(array, index);
                        kernel.e.b.prefetch(address);
                    }
                    nothing
                });
            }
        }
    }

    /// Gives each of the block's slots a group of rows.
    fn turn(&mut self, survey: &Survey, turn: Index, sums: Regs) -> Regs {
        let group = self.e.indices.join(turn, self.schedule.slots, self.slot);
        if self.schedule.has_spare_threads() {
            let group = self.e.register(group);
            self.round_with_spare_threads(survey, turn, group);
            return sums;
        }
        // Lanes are known to be neighbours, or to agree, only while the slot is a term of its own.
        if self.schedule.in_lockstep || self.schedule.rounds > 1 {
            return self.round(survey, group, sums);
        }
        let group = self.e.register(group);
        let group = self.e.bind(group, self.schedule.groups());
        self.round(survey, group, sums)
    }

    fn round_with_spare_threads(&mut self, survey: &Survey, turn: Index, group: Reg) {
        let groups = self.schedule.groups();
        let exists = self.e.b.compare_with(Comparison::Lt, group, groups as i64);
        if self.schedule.skips_spare_threads() {
            self.e.b.begin_if();
            let group = self.e.bind(group, groups);
            self.round(survey, group, Regs::new());
            self.e.b.end_if(exists);
        } else {
            self.has_rows = exists;
            let group = self.e.b.binary_with(Binary::Min, group, groups as i64 - 1);
            let group = self.e.bind(group, groups);
            if !self.input_buffers.is_empty() {
                let slot = self.e.indices.sum([(group, 1), (turn, -(self.schedule.slots as i64))]);
                let slot = self.e.register(slot);
                self.slot_of_row = self.e.bind(slot, self.schedule.slots);
            }
            self.round(survey, group, Regs::new());
        }
    }

    /// All the work of one group of rows. Returns the updated column sums.
    fn round(&mut self, survey: &Survey, group: Index, sums: Regs) -> Regs {
        self.rows = self.rows_of(group);
        // The first pass over a long row has little to compute, and would wait for memory on each trip.
        if survey.transforms.is_empty()
            && survey.passes() > 1
            && survey.extents().any(|extent| self.schedule.trips(extent) > 1)
        {
            self.prefetch_row(survey, self.rows[0]);
        }
        for stage in 1..=survey.stages() {
            self.stage(survey, stage);
            self.transforms(survey, stage);
        }
        let narrow = self.narrow_outputs(survey);
        let sums = self.add_to_column_sums(survey, sums);
        self.wide_outputs(survey);
        self.scatter_outputs(survey);
        // A later stage's barrier keeps the next round from overwriting the partial results of an earlier one.
        let shares_partials = self.schedule.lanes > self.schedule.lanes_in_warp();
        let reuses_partials = self.schedule.rounds > 1 && survey.stages() == 1 && shares_partials;
        if self.schedule.threads() > 1 && (self.schedule.is_single_phase() || reuses_partials) {
            self.e.b.barrier();
        }
        narrow.into_iter().for_each(|stores| self.e.flush(stores));
        sums
    }

    fn rows_of(&mut self, group: Index) -> Vec<Index> {
        let (rows, jam) = (self.schedule.rows, self.schedule.jam);
        let Some(tile) = self.schedule.tile else {
            let first = self.e.indices.join(group, jam, Index::constant(0));
            return (0..jam as i64).map(|offset| first.plus(offset)).collect();
        };
        let (across, down) = (tile.stride / jam, tile.extent.div_ceil(tile.height));
        let [patch_across, patch_down] = tile.patch;
        let axes = [
            (rows / (tile.stride * tile.extent), tile.stride * tile.extent),
            (down / patch_down, tile.stride * tile.height * patch_down),
            (across / patch_across, jam * patch_across),
            (patch_down, tile.stride * tile.height),
            (patch_across, jam),
        ];
        let mut first = self.e.indices.strided(group, axes.map(|(size, stride)| (size, stride as i64)));
        if self.schedule.has_overlapping_tiles() {
            let [matrix, turn, run] = self.e.unravel(group, [axes[0].0, down, across]);
            let (wanted, starts) = (self.e.indices.sum([(turn, tile.height as i64)]), tile.extent - tile.height + 1);
            let start = self.e.register(wanted);
            let start = self.e.b.binary_with(Binary::Min, start, starts as i64 - 1);
            let start = self.e.bind(start, starts);
            first = self.e.indices.sum([(matrix, axes[0].1 as i64), (start, tile.stride as i64), (run, jam as i64)]);
            let (is_whole, shared) =
                (self.e.holds(Within { index: wanted, size: starts }), down * tile.height - tile.extent);
            self.owns_runs = (0..tile.height).map(|run| if run < shared { is_whole } else { self.e.always }).collect();
        }
        (0..tile.height * jam).map(|offset| first.plus((offset / jam * tile.stride + offset % jam) as i64)).collect()
    }

    /// Calls `body` with the lane's chunks of `extent` columns: once, or in each iteration of a loop.
    fn over_columns(
        &mut self,
        extent: usize,
        carried: Regs,
        body: impl FnOnce(&mut Self, Regs, &[Chunk]) -> Regs,
    ) -> Regs {
        self.repeat(self.schedule.trips(extent), carried, |kernel, carried, trip| {
            let chunks = kernel.chunks(extent, trip);
            kernel.recall_rows(extent, &chunks);
            kernel.read_buffers(extent, &chunks);
            let carried = body(kernel, carried, &chunks);
            kernel.keep_rows(extent, &chunks);
            carried
        })
    }

    fn chunks(&mut self, extent: usize, trip: Index) -> Vec<Chunk> {
        let (lanes, width, unroll) = (self.schedule.lanes, self.schedule.width, self.schedule.unroll);
        let size = extent / width;
        let first = self.e.indices.join(trip, lanes * unroll, self.lane);
        let chunk = |step: usize| {
            let index = first.plus((step * lanes) as i64);
            let (inside, exists) = self.clamped(index, size);
            let start = self.e.indices.join(inside, width, Index::constant(0));
            Chunk { columns: (0..width as i64).map(|offset| start.plus(offset)).collect(), exists, position: index }
        };
        (0..unroll.min(size.div_ceil(lanes))).map(chunk).collect()
    }

    /// An index in `0..size`, and whether it is the one that was asked for.
    fn clamped(&mut self, index: Index, size: usize) -> (Index, Reg) {
        (self.e.indices.confine(index, size), self.e.holds(Within { index, size }))
    }

    /// Takes the elements of `value` at `indices` from a shared array, where they are an aligned run from `first`.
    fn recall(&mut self, value: Value, indices: &[Index], array: Array, first: Index) {
        let element = self.e.graph.ty(value).element;
        let length = indices.len().min(VECTOR_BYTES / element.bytes());
        for (offset, indices) in (0..).step_by(length).zip(indices.chunks(length)) {
            let address = self.e.address(array, first.plus(offset));
            for (&index, stored) in indices.iter().zip(self.e.b.load(address, length)) {
                let reg = ferrox_elementwise::from_storage(&mut self.e.b, element, stored);
                self.e.elements.insert((value, index), reg);
            }
        }
    }
}
