//! How the results of a kernel's matmuls are given to blocks and warps.
//!
//! A block computes one *tile* of the results. Its warps split the tile, or K, among them. A *side* of a matmul is M (0)
//! or N (1), and a side's *lines* are the result's rows or its columns. A *step* is the part of K that a warp covers
//! with one vector load for each line.
//!
//! Operands go from memory straight to the registers of the threads that feed them to the tensor cores, and a block's
//! warps share them through the cache. That has the least latency and takes any computation in front of it, but does
//! not reach the library's rate on large matmuls.

mod time;

use ferrox_device_model::{Chooser, Processor, Target};
use ferrox_ir::Graph;
use ferrox_kernel_ir::{VECTOR_BYTES, WARP};
use itertools::{Itertools, iproduct};
use num_integer::Integer;

use self::time::Model;
use crate::cost::Estimate;
use crate::survey::{KLoop, Matmuls, Survey, Traffic};

/// The threads of a warp lie in this many quads. The four threads of a quad have the same lines, and divide K.
pub const QUADS: usize = 8;
pub const QUAD: usize = WARP / QUADS;
/// In a block.
const MOST_WARPS: usize = 16;
/// Accumulators are f32.
const ACCUMULATOR_BYTES: usize = 4;
/// Those that one vector access holds.
const VECTOR_ACCUMULATORS: usize = VECTOR_BYTES / ACCUMULATOR_BYTES;
/// Instructions up to which the loop along K is unrolled.
const CODE_BUDGET: f64 = 700.0;

#[derive(Clone, Copy, Debug)]
pub struct MatmulTiling {
    /// The side whose lines the tensor cores take 16 at a time; they take the other's 8 at a time.
    pub tall_side: usize,
    /// For each side, the neighbouring lines that a thread loads.
    pub per_thread: [usize; 2],
    /// For each side, the warps of a block that lie along it.
    pub warps: [usize; 2],
    /// Warps that compute the same results, each over its own part of K.
    pub k_splits: usize,
    /// Steps along K in one iteration.
    pub unroll: usize,
}

impl Matmuls {
    /// The neighbouring positions along K that a thread takes in one step: a full vector.
    pub fn run(&self) -> usize {
        VECTOR_BYTES / self.element_bytes
    }

    pub fn steps(&self, k: usize) -> usize {
        k.div_ceil(QUAD * self.run())
    }

    fn matrices(&self) -> usize {
        self.k_loops.iter().map(|k_loop| k_loop.matrices.len()).sum()
    }

    /// About how many bytes the kernel moves to and from main memory.
    fn memory_bytes(&self, graph: &Graph, survey: &Survey) -> f64 {
        let values = survey.loads.iter().into_grouping_map_by(|load| load.value);
        let touched = values.fold(0.0, |bytes, _, load| bytes + self.distinct(load) * load.element_bytes as f64);
        let read = touched.into_iter().sorted_by_key(|&(value, _)| value);
        let written = survey.stores.iter().map(|store| (self.domain.count() * store.element_bytes, store.value));
        read.map(|(value, bytes)| bytes.min(graph.ty(value).bytes() as f64)).sum::<f64>()
            + written.map(|(bytes, value)| bytes.min(graph.ty(value).bytes()) as f64).sum::<f64>()
    }

    /// About how many different elements a load reads in the whole kernel.
    fn distinct(&self, load: &Traffic) -> f64 {
        let lines = if load.row_stride > 0.0 { self.domain.lines[0].max(self.domain.lines[1]) } else { 1 };
        (self.domain.batches * lines) as f64 * load.frequency.per_row as f64
    }
}

impl MatmulTiling {
    /// Predicts the time of every tiling that fits, and chooses among them.
    pub fn choose(
        graph: &Graph,
        survey: &Survey,
        matmuls: &Matmuls,
        target: &Target,
        chooser: &Chooser,
    ) -> Option<(Self, Estimate)> {
        let Processor::Multiprocessor(sm) = &target.processor else { return None };
        let model = Model { matmuls, bytes: matmuls.memory_bytes(graph, survey), sm, target };
        let inner_sides = matmuls.k_loops.iter().filter_map(|k_loop| Some(k_loop.inner.as_ref()?.0)).collect_vec();
        let most_steps = matmuls.k_loops.iter().map(|k_loop| matmuls.steps(k_loop.k)).max()?;
        let mut candidates = Vec::new();
        for (tall_side, tall, short) in iproduct!(0..2, [2, 4, 8], [1, 2, 4, 8]) {
            let per_thread = if tall_side == 0 { [tall, short] } else { [short, tall] };
            let plain = Self { tall_side, per_thread, warps: [1, 1], k_splits: 1, unroll: 1 };
            if inner_sides.iter().any(|&side| side != tall_side) || plain.is_wasteful(matmuls) {
                continue;
            }
            let steps = matmuls.k_loops.iter().map(|k_loop| model.step(&plain, k_loop)).collect_vec();
            let wholes =
                iproduct!([1, 2, 4], [1, 2, 4]).map(|(rows, columns)| Self { warps: [rows, columns], ..plain });
            for whole in wholes.filter(|whole| !whole.is_wasteful(matmuls) && !whole.splits_sectors(matmuls, target)) {
                candidates.extend((1..=most_steps.min(MOST_WARPS * WARP / whole.threads())).filter_map(|k_splits| {
                    let mut tiling = Self { k_splits, ..whole };
                    tiling.unroll = chooser.first((1..=model.most_unroll(&tiling, &steps)).rev())?;
                    Some((tiling, model.predict(&tiling, &steps)?))
                }));
            }
        }
        chooser.cheapest(candidates, |(_, estimate)| estimate.seconds)
    }

    pub fn threads(&self) -> usize {
        self.warps[0] * self.warps[1] * self.k_splits * WARP
    }

    /// The lines of each side that a block computes.
    pub fn tile(&self) -> [usize; 2] {
        [0, 1].map(|side| QUADS * self.per_thread[side] * self.warps[side])
    }

    /// How many tiles lie along each side.
    pub fn grid(&self, matmuls: &Matmuls) -> [usize; 2] {
        [0, 1].map(|side| matmuls.domain.lines[side].div_ceil(self.tile()[side]))
    }

    pub fn blocks(&self, matmuls: &Matmuls) -> usize {
        matmuls.domain.batches * self.grid(matmuls).iter().product::<usize>()
    }

    /// The side along which the outputs are contiguous.
    pub fn minor_side(matmuls: &Matmuls) -> usize {
        usize::from(matmuls.domain.strides[2] == 1)
    }

    /// The lines of a tile, along the other side, whose accumulators are kept: a vector fills only one of them.
    pub fn kept_lines(&self, matmuls: &Matmuls) -> usize {
        let side = 1 - Self::minor_side(matmuls);
        self.tile()[side].min(matmuls.domain.lines[side])
    }

    fn kept_count(&self, matmuls: &Matmuls) -> usize {
        self.kept_lines(matmuls) * self.tile()[Self::minor_side(matmuls)]
    }

    /// The neighbouring elements of each output that a thread computes together.
    pub fn output_width(&self, matmuls: &Matmuls) -> usize {
        let affordable = (CODE_BUDGET / matmuls.epilogue.instructions) as usize;
        let most = (self.kept_count(matmuls) / self.threads()).min(affordable).clamp(1, VECTOR_ACCUMULATORS);
        matmuls.domain.lines[Self::minor_side(matmuls)].gcd(&(1 << most.ilog2()))
    }

    pub fn output_trips(&self, matmuls: &Matmuls) -> usize {
        self.kept_count(matmuls).div_ceil(self.threads() * self.output_width(matmuls))
    }

    /// Whether no thread only repeats an element of the outputs that another stores.
    pub fn is_exact(&self, matmuls: &Matmuls) -> bool {
        let count = self.blocks(matmuls) * self.output_trips(matmuls) * self.threads() * self.output_width(matmuls);
        count == matmuls.domain.count()
    }

    /// The distance between the lines of a tile in shared memory, which keeps neighbouring quads in different banks.
    pub fn pitch(&self, matmuls: &Matmuls) -> usize {
        self.tile()[Self::minor_side(matmuls)] + VECTOR_ACCUMULATORS
    }

    /// The accumulators of one matrix that all splits of K leave in shared memory.
    pub fn shared_length(&self, matmuls: &Matmuls) -> usize {
        self.k_splits * self.kept_lines(matmuls) * self.pitch(matmuls)
    }

    /// The iterations along a K of size `k`, and the steps in each.
    pub fn trips(&self, matmuls: &Matmuls, k: usize) -> [usize; 2] {
        let steps = matmuls.steps(k).div_ceil(self.k_splits);
        let trips = steps.div_ceil(self.unroll);
        [trips, steps.div_ceil(trips)]
    }

    /// Whether neighbouring threads load neighbouring lines of a side, and then exchange them.
    ///
    /// The tensor cores want neighbouring threads along K, and so each would read a sector of another row.
    pub fn regroups(&self, k_loop: &KLoop, side: usize) -> bool {
        let has_inner = k_loop.inner.as_ref().is_some_and(|(inner_side, _)| *inner_side == side);
        let streamed =
            || k_loop.operands[side].loads.iter().filter(|load| load.row_stride > 0.0 && load.column_stride > 0.0);
        let is_wide = |load: &Traffic| load.row_stride == 1.0 && self.per_thread[side] * load.element_bytes >= 8;
        !has_inner && streamed().next().is_some() && streamed().all(is_wide)
    }

    /// Whether half the tile would do as well.
    fn is_wasteful(&self, matmuls: &Matmuls) -> bool {
        let least = |side| if side == self.tall_side { 2 * QUADS } else { QUADS };
        (0..2).any(|side| self.tile()[side] > least(side) && self.tile()[side] >= 2 * matmuls.domain.lines[side])
    }

    /// Whether a block would use only part of the sectors that it reads of some operand.
    fn splits_sectors(&self, matmuls: &Matmuls, target: &Target) -> bool {
        iproduct!(&matmuls.k_loops, 0..2).any(|(k_loop, side)| {
            let lines = self.tile()[side];
            let splits = |load: &Traffic| {
                load.row_stride == 1.0
                    && load.column_stride > 1.0
                    && lines * load.element_bytes.max(2) < target.sector_bytes
            };
            lines < matmuls.domain.lines[side] && k_loop.operands[side].loads.iter().any(splits)
        })
    }
}
