//! Lists the tilings of a kernel's matmuls, and chooses among them.

use ferrox_device_model::{Chooser, Processor, Target};
use ferrox_ir::Graph;
use ferrox_kernel_ir::WARP;
use itertools::{Itertools, iproduct};

use super::time::Model;
use super::{MatmulTiling, QUADS};
use crate::cost::Estimate;
use crate::survey::{Matmuls, OperandLoad, Survey, Traffic};

/// In a block.
const MOST_WARPS: usize = 16;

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
        let talls: &[usize] = if matmuls.streams_bytes() { &[2, 4, 8, 16] } else { &[2, 4, 8] };
        for (tall_side, &tall, short) in iproduct!(0..2, talls, [1, 2, 4, 8]) {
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

    /// Whether half the tile would do as well.
    fn is_wasteful(&self, matmuls: &Matmuls) -> bool {
        let least = |side| if side == self.tall_side { 2 * QUADS } else { QUADS };
        (0..2).any(|side| self.tile()[side] > least(side) && self.tile()[side] >= 2 * matmuls.domain.lines[side])
    }

    /// Whether a block would use only part of the sectors that it reads of some operand.
    fn splits_sectors(&self, matmuls: &Matmuls, target: &Target) -> bool {
        iproduct!(&matmuls.k_loops, 0..2).any(|(k_loop, side)| {
            let lines = self.tile()[side];
            let splits = |load: &OperandLoad| {
                load.strides[0] == 1.0
                    && load.strides[1] > 1.0
                    && lines / load.sharers[0] * load.element_bytes.max(2) < target.sector_bytes
            };
            lines < matmuls.domain.lines[side] && k_loop.operands[side].loads.iter().any(splits)
        })
    }
}

impl Matmuls {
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
