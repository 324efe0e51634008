//! How the results of products are given to blocks and warps.
//!
//! Operands go from memory straight to the registers of the threads that feed them to the tensor cores, and a block's
//! warps share them through the cache. That has the least latency and takes any computation in front of it, but does
//! not reach the library's rate on large products.

mod time;

use ferrox_device_model::Target;
use ferrox_ir::Graph;
use ferrox_kernel_ir::{VECTOR_BYTES, WARP};
use itertools::{Itertools, iproduct};
use num_integer::Integer;

use crate::cost::{Estimate, SECTOR_BYTES};
use crate::survey::{Products, Survey, Sweep, Traffic};

/// The threads of a warp lie in this many quads. A quad shares lines, and divides the depth.
pub const QUADS: usize = 8;
pub const QUAD: usize = WARP / QUADS;
const MOST_WARPS: usize = 16;
/// Instructions up to which the loop along the depth is unrolled.
const CODE_BUDGET: f64 = 700.0;

#[derive(Clone, Copy, Debug)]
pub struct MatmulTiling {
    /// The side whose lines the tensor cores take 16 at a time; they take the other's 8 at a time.
    pub tall_side: usize,
    /// For each side, the neighbouring lines that a thread loads.
    pub per_thread: [usize; 2],
    /// For each side, the warps of a block that lie along it.
    pub warps: [usize; 2],
    /// Warps that share out the depth of one tile.
    pub slices: usize,
    /// Steps along the depth in one iteration.
    pub unroll: usize,
}

impl Products {
    /// The neighbouring positions along the depth that a thread takes in one step: a full vector.
    pub fn run(&self) -> usize {
        VECTOR_BYTES / self.element_bytes
    }

    pub fn steps(&self, depth: usize) -> usize {
        depth.div_ceil(QUAD * self.run())
    }

    fn matrices(&self) -> usize {
        self.sweeps.iter().map(|sweep| sweep.matrices.len()).sum()
    }
}

impl MatmulTiling {
    pub fn choose(graph: &Graph, survey: &Survey, products: &Products, target: &Target) -> Option<(Self, Estimate)> {
        let values = survey.loads.iter().into_grouping_map_by(|load| load.value);
        let touched = values.fold(0.0, |bytes, _, load| bytes + products.distinct(load) * load.element_bytes as f64);
        let read = touched.into_iter().sorted_by_key(|&(value, _)| value);
        let written = survey.stores.iter().map(|store| (products.domain.count() * store.element_bytes, store.value));
        let bytes = read.map(|(value, bytes)| bytes.min(graph.ty(value).bytes() as f64)).sum::<f64>()
            + written.map(|(bytes, value)| bytes.min(graph.ty(value).bytes()) as f64).sum::<f64>();

        let inner_sides = products.sweeps.iter().filter_map(|sweep| Some(sweep.inner.as_ref()?.0)).collect_vec();
        let most_steps = products.sweeps.iter().map(|sweep| products.steps(sweep.depth)).max()?;
        let mut best: Option<(Self, Estimate)> = None;
        for (tall_side, tall, short) in iproduct!(0..2, [2, 4, 8], [1, 2, 4, 8]) {
            let per_thread = if tall_side == 0 { [tall, short] } else { [short, tall] };
            let plain = Self { tall_side, per_thread, warps: [1, 1], slices: 1, unroll: 1 };
            if inner_sides.iter().any(|&side| side != tall_side) || plain.is_wasteful(products) {
                continue;
            }
            let steps = products.sweeps.iter().map(|sweep| plain.step(products, sweep)).collect_vec();
            let wholes =
                iproduct!([1, 2, 4], [1, 2, 4]).map(|(rows, columns)| Self { warps: [rows, columns], ..plain });
            for whole in wholes.filter(|whole| !whole.is_wasteful(products) && !whole.splits_sectors(products)) {
                for slices in 1..=most_steps.min(MOST_WARPS * WARP / whole.threads()) {
                    let offer = Self { slices, ..whole }
                        .unrolled(products, &steps)
                        .and_then(|tiling| Some((tiling, tiling.predict(products, &steps, bytes, target)?)));
                    best = best.into_iter().chain(offer).min_by(|a, b| a.1.seconds.total_cmp(&b.1.seconds));
                }
            }
        }
        best
    }

    pub fn threads(&self) -> usize {
        self.warps[0] * self.warps[1] * self.slices * WARP
    }

    /// The lines of each side that a block computes.
    pub fn tile(&self) -> [usize; 2] {
        [0, 1].map(|side| QUADS * self.per_thread[side] * self.warps[side])
    }

    /// How many tiles lie along each side.
    pub fn grid(&self, products: &Products) -> [usize; 2] {
        [0, 1].map(|side| products.domain.lines[side].div_ceil(self.tile()[side]))
    }

    pub fn blocks(&self, products: &Products) -> usize {
        products.domain.batches * self.grid(products).iter().product::<usize>()
    }

    /// The side along which the outputs are contiguous.
    pub fn minor_side(products: &Products) -> usize {
        usize::from(products.domain.strides[2] == 1)
    }

    /// The lines of a tile, along the other side, whose sums are kept: a vector fills only one of them.
    pub fn kept_lines(&self, products: &Products) -> usize {
        let side = 1 - Self::minor_side(products);
        self.tile()[side].min(products.domain.lines[side])
    }

    fn kept_count(&self, products: &Products) -> usize {
        self.kept_lines(products) * self.tile()[Self::minor_side(products)]
    }

    /// The neighbouring elements of each output that a thread computes together.
    pub fn output_width(&self, products: &Products) -> usize {
        let affordable = (CODE_BUDGET / products.epilogue.instructions) as usize;
        let most = (self.kept_count(products) / self.threads()).min(affordable).clamp(1, 4);
        products.domain.lines[Self::minor_side(products)].gcd(&(1 << most.ilog2()))
    }

    pub fn output_trips(&self, products: &Products) -> usize {
        self.kept_count(products).div_ceil(self.threads() * self.output_width(products))
    }

    /// Whether no thread only repeats an element of the outputs that another stores.
    pub fn is_exact(&self, products: &Products) -> bool {
        let count = self.blocks(products) * self.output_trips(products) * self.threads() * self.output_width(products);
        count == products.domain.count()
    }

    /// The distance between the lines of a tile in shared memory, which keeps neighbouring quads in different banks.
    pub fn pitch(&self, products: &Products) -> usize {
        self.tile()[Self::minor_side(products)] + 4
    }

    /// The sums of one matrix that all slices leave in shared memory.
    pub fn shared_length(&self, products: &Products) -> usize {
        self.slices * self.kept_lines(products) * self.pitch(products)
    }

    /// The iterations along `depth`, and the steps in each.
    pub fn trips(&self, products: &Products, depth: usize) -> [usize; 2] {
        let steps = products.steps(depth).div_ceil(self.slices);
        let trips = steps.div_ceil(self.unroll);
        [trips, steps.div_ceil(trips)]
    }

    /// Whether neighbouring threads load neighbouring lines of a side, and then exchange them.
    ///
    /// The tensor cores want neighbouring threads along the depth, and so each would read a sector of another row.
    pub fn regroups(&self, sweep: &Sweep, side: usize) -> bool {
        let has_inner = sweep.inner.as_ref().is_some_and(|(inner_side, _)| *inner_side == side);
        let streamed =
            || sweep.operands[side].loads.iter().filter(|load| load.row_stride > 0.0 && load.column_stride > 0.0);
        let is_wide = |load: &Traffic| load.row_stride == 1.0 && self.per_thread[side] * load.element_bytes >= 8;
        !has_inner && streamed().next().is_some() && streamed().all(is_wide)
    }

    /// Whether half the tile would do as well.
    fn is_wasteful(&self, products: &Products) -> bool {
        let least = |side| if side == self.tall_side { 2 * QUADS } else { QUADS };
        (0..2).any(|side| self.tile()[side] > least(side) && self.tile()[side] >= 2 * products.domain.lines[side])
    }

    /// Whether a block would use only part of the sectors that it reads of some operand.
    fn splits_sectors(&self, products: &Products) -> bool {
        iproduct!(&products.sweeps, 0..2).any(|(sweep, side)| {
            let lines = self.tile()[side];
            let splits = |load: &Traffic| {
                load.row_stride == 1.0 && load.column_stride > 1.0 && lines * load.element_bytes.max(2) < SECTOR_BYTES
            };
            lines < products.domain.lines[side] && sweep.operands[side].loads.iter().any(splits)
        })
    }
}
