//! Plans a kernel that takes several steps of a stencil loop in one pass over memory, which is *temporal blocking*.
//!
//! The loop's large carries are **fields** on one **grid** of **cells**, and a step computes each cell from those
//! within a **radius** of it. A block takes a tile of the grid through all the steps. Each step spoils one more radius
//! of the tile's rim, the **halo**, so the tiles overlap and a block stores only its tile's **core**.
//!
//! The grid is taken to be periodic. That serves walls too: the cells beyond a wall are computed, and never read.

mod reach;

use std::ops::Range;

use ferrox_device_model::{Processor, Target};
use ferrox_ir::{Dims, Graph, Op, Value, row_major_strides};
use ferrox_kernel_ir::WARP;
use itertools::{Itertools, iproduct, izip};

use self::reach::{CellWork, Reach};
use crate::cost::{Estimate, memory_cycles, overlapped};
use crate::group::{Group, UNROLLED, in_place_targets, is_fusible};
use crate::index::{Index, Indices};
use crate::plan::{MOST_BUFFERS, plan};
use crate::schedule::MOST_SHARED_BYTES;

/// An axis of at most this size holds a cell's components, such as those of a velocity. A longer one is an axis of the
/// grid.
pub(crate) const MOST_COMPONENTS: usize = 16;
/// The longest reduction that a cell takes without a loop, which is a window of 7×7.
pub(crate) const MOST_UNROLLED: usize = 49;
/// How much shorter than the grid a field may be, as those of a staggered grid are.
const MOST_STAGGER: usize = 2;
/// A block has this many threads, which leaves each of them 128 registers.
const MOST_THREADS: usize = 512;
/// Those that a thread's cells may take for their values and their neighbours' addresses.
const CELL_REGISTERS: usize = 96;
/// The instructions of one step of a thread's cells, which bound the time to assemble the kernel.
const MOST_CODE: f64 = 900.0;
/// The numbers of steps that are tried, and the fewest and the most cells in a tile as powers of two.
const STEP_COUNTS: [u64; 12] = [2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 25, 32];
const TILE_BITS: [u32; 2] = [8, 13];
/// The share of its instructions that a cell at an edge executes in each step. The others compute addresses and bounds
/// checks, once. This and the next are fitted to the stencils of `tests/test_stencils.py` on an H100.
const EXECUTED: f64 = 0.6;
/// The share of its predicted time that a step takes if the grid stays in the L2 cache.
const FROM_CACHE: f64 = 0.5;
/// How many times faster the tiles must be predicted to be than a kernel for each step.
const LEAST_GAIN: f64 = 1.25;

/// The body of a loop, if it is a stencil.
pub struct Stencil<'a> {
    pub(crate) body: &'a Graph,
    pub(crate) grid: Dims,
    pub(crate) reach: Reach,
}

/// How the tiles cover one axis of the grid.
#[derive(Clone, Copy)]
pub(crate) struct Cover {
    pub size: usize,
    pub extent: usize,
    pub radius: usize,
    pub halo: usize,
}

impl Cover {
    pub fn core(self) -> usize {
        self.extent.saturating_sub(2 * self.halo)
    }

    pub fn tiles(self) -> usize {
        self.size.div_ceil(self.core())
    }

    /// The tiles of which no cell reads across an edge of the grid.
    pub fn interior(self) -> Range<usize> {
        let margin = self.halo + self.radius;
        margin.div_ceil(self.core())..self.size.saturating_sub(margin) / self.core()
    }
}

/// Whether the interior tiles get code of their own, without bounds checks. That pays once they are most of the tiles,
/// and the others do not each hold up a multiprocessor that has nothing else to do.
pub(crate) fn specialises_interior(covers: &[Cover], target: &Target) -> bool {
    let [interior, all] = tile_counts(covers);
    2 * interior > all && all > target.processors
}

fn tile_counts(covers: &[Cover]) -> [usize; 2] {
    [covers.iter().map(|cover| cover.interior().len()).product(), covers.iter().map(|cover| cover.tiles()).product()]
}

/// The axes of an array that are axes of the grid.
pub(crate) fn grid_axes(dims: &[usize]) -> Dims {
    dims.iter().positions(|&size| size > MOST_COMPONENTS).collect()
}

/// The elements that an array has in the cell at `coordinates`, which are all of them if it is not a field.
pub(crate) fn cell_elements(indices: &mut Indices, dims: &[usize], coordinates: &[Index]) -> Vec<Index> {
    let (axes, strides) = (grid_axes(dims), row_major_strides(dims));
    let inside = izip!(&axes, coordinates).map(|(&axis, &at)| (indices.confine(at, dims[axis]), strides[axis] as i64));
    let inside = inside.collect_vec();
    let first = indices.sum(inside);
    let components = (0..dims.len()).filter(|axis| !axes.contains(axis));
    components.fold(vec![first], |elements, axis| {
        iproduct!(elements, 0..dims[axis]).map(|(element, at)| element.plus((at * strides[axis]) as i64)).collect()
    })
}

/// How many elements an array has in each cell.
pub(crate) fn components(dims: &[usize]) -> usize {
    dims.iter().filter(|&&size| size <= MOST_COMPONENTS).product()
}

impl<'a> Stencil<'a> {
    /// `None` unless the carries are fields and a few numbers, and each cell follows from the cells near it.
    pub fn of(body: &'a Graph, target: &Target) -> Option<Self> {
        let is_simple = body.nodes().all(|(_, node)| match node.op {
            Op::Parameter(..) => true,
            Op::Dot(_) | Op::RaggedDot(_) | Op::Dft(_) | Op::SegmentedReduce(_) => false,
            _ => is_fusible(&node.op) && in_place_targets(body, node).is_empty(),
        });
        let carries = || body.results().iter().map(|&carry| &body.ty(carry).dims);
        let shapes = carries().map(|dims| grid_axes(dims).into_iter().map(|axis| dims[axis]).collect::<Dims>());
        let shapes = shapes.filter(|shape| !shape.is_empty()).collect_vec();
        let grid = shapes.iter().cloned().reduce(|a, b| izip!(a, b).map(|(a, b)| a.max(b)).collect())?;
        let is_on_grid = |shape: &Dims| {
            shape.len() == grid.len() && izip!(shape, &grid).all(|(own, all)| own + MOST_STAGGER >= *all)
        };
        let fits = carries().all(|dims| (1..=MOST_COMPONENTS).contains(&components(dims)))
            && carries().all(|dims| !grid_axes(dims).is_empty() || components(dims) <= UNROLLED)
            && body.parameters().len() + body.results().len() <= MOST_BUFFERS;
        if !(target.has_warps() && is_simple && fits && shapes.iter().all(is_on_grid)) {
            return None;
        }
        Some(Self { reach: Reach::of(body, &grid, target)?, body, grid })
    }

    /// The steps of one launch and the tile, if they beat a kernel for each of a loop's `count` steps.
    pub fn choose(&self, count: u64, target: &Target) -> Option<(u64, Dims)> {
        let extents =
            self.grid.iter().map(|size| (0..=size.next_power_of_two().ilog2().min(TILE_BITS[1])).collect_vec());
        let tiles = extents
            .multi_cartesian_product()
            .filter(|bits| (TILE_BITS[0]..=TILE_BITS[1]).contains(&bits.iter().sum()))
            .map(|bits| bits.into_iter().map(|bits| 1 << bits).collect::<Dims>())
            .filter(|tile| self.fits(tile));
        let seconds = |steps: u64, tile: &[usize]| {
            let launches = [(count / steps, steps), (u64::from(!count.is_multiple_of(steps)), count % steps)];
            let each = launches.map(|(times, steps)| Some(times as f64 * self.estimate(steps, tile, target)?.seconds));
            each.into_iter().sum::<Option<f64>>()
        };
        let limit = count as f64 * self.step_seconds(target) / LEAST_GAIN;
        let candidates = iproduct!(tiles, STEP_COUNTS.map(|steps| steps.min(count)).into_iter().dedup());
        let candidates = candidates.filter_map(|(tile, steps)| Some((seconds(steps, &tile)?, steps, tile)));
        let faster = candidates.filter(|(seconds, ..)| *seconds < limit || target.schedule_seed.is_some());
        let (_, steps, tile) = target.chooser(self.body).cheapest(faster, |(seconds, ..)| *seconds)?;
        Some((steps, tile))
    }

    pub(crate) fn carries(&self) -> &'a [Value] {
        &self.body.parameters()[..self.body.results().len()]
    }

    pub(crate) fn covers(&self, steps: u64, tile: &[usize]) -> Vec<Cover> {
        let cover = |(&size, &extent, &radius): (&usize, &usize, &usize)| Cover {
            size,
            extent,
            radius,
            halo: if extent >= size { 0 } else { radius * steps as usize },
        };
        izip!(&self.grid, tile, &self.reach.radii).map(cover).collect()
    }

    pub(crate) fn threads(tile: &[usize]) -> usize {
        tile.iter().product::<usize>().min(MOST_THREADS)
    }

    /// Whether a block can hold the tile, and its warps read whole lines of memory.
    fn fits(&self, tile: &[usize]) -> bool {
        let volume: usize = tile.iter().product();
        let (cells, work) = (volume / Self::threads(tile), &self.reach.anywhere);
        let words = self.cell_bytes(self.carries()).div_ceil(4) + work.neighbours + work.invariant_loads;
        tile[tile.len() - 1] >= WARP
            && cells * words <= CELL_REGISTERS
            && cells as f64 * work.instructions <= MOST_CODE
            && volume * self.cell_bytes(&self.reach.shared) <= MOST_SHARED_BYTES
    }

    /// What one cell holds of those `arrays` that are fields.
    fn cell_bytes(&self, arrays: &[Value]) -> usize {
        let fields = arrays.iter().map(|&array| self.body.ty(array)).filter(|ty| !grid_axes(&ty.dims).is_empty());
        fields.map(|ty| components(&ty.dims) * ty.element.bytes()).sum()
    }

    fn bytes(&self, arrays: impl IntoIterator<Item = &'a Value>) -> f64 {
        arrays.into_iter().map(|&array| self.body.ty(array).bytes() as f64).sum()
    }

    fn stays_in_cache(&self, target: &Target) -> bool {
        self.bytes(self.body.parameters()) + self.bytes(self.carries()) <= target.last_level_cache_bytes as f64 / 2.0
    }

    /// The time of one step in a kernel of its own, which writes only the carries that it computes.
    fn step_seconds(&self, target: &Target) -> f64 {
        let is_input = |value| self.body.parameter_position(value).is_some();
        let outputs = self.body.results().iter().copied().filter(|&result| !is_input(result)).unique().collect_vec();
        let seconds =
            |outputs| Some(plan(Group { graph: self.body, outputs, is_input: &is_input }, target)?.estimate.seconds);
        let apart: f64 = outputs.chunks(1).filter_map(seconds).sum();
        let together = Some(&outputs[..]).filter(|outputs| outputs.len() > 1).and_then(seconds);
        let work = together.map_or(apart, |together| together.min(apart)) - target.launch_seconds;
        target.launch_seconds + work * if self.stays_in_cache(target) { FROM_CACHE } else { 1.0 }
    }

    /// For one launch. `None` if the halo leaves the tile no core.
    pub(crate) fn estimate(&self, steps: u64, tile: &[usize], target: &Target) -> Option<Estimate> {
        let Processor::Multiprocessor(sm) = &target.processor else { return None };
        let covers = Some(self.covers(steps, tile)).filter(|covers| covers.iter().all(|cover| cover.core() > 0))?;
        let ([interior, blocks], volume) = (tile_counts(&covers), tile.iter().product::<usize>());
        let (cells, warps) = ((volume / Self::threads(tile)) as f64, (volume / WARP) as f64);
        let (waves, busy) = (blocks.div_ceil(target.processors) as f64, blocks.min(target.processors) as f64);

        let block_cycles = |work: &CellWork, executed: f64, spared_bytes: f64| {
            let (instructions, stored) = (work.instructions * executed, self.cell_bytes(&self.reach.shared));
            let step = overlapped(&[
                warps * instructions / sm.warp_instructions_per_cycle,
                warps * ((work.neighbour_bytes + stored) as f64 - spared_bytes) / 4.0,
                cells * instructions * sm.lone_warp_instruction_cycles,
            ]);
            steps as f64 * (step + sm.barrier_cycles) + warps * work.instructions / sm.warp_instructions_per_cycle
        };
        let Reach { anywhere, interior: inside, .. } = &self.reach;
        let share = if specialises_interior(&covers, target) { interior as f64 / blocks as f64 } else { 0.0 };
        let block = share * block_cycles(inside, 1.0, inside.in_line_bytes as f64 * (1.0 - 1.0 / cells))
            + (1.0 - share) * block_cycles(anywhere, EXECUTED, 0.0);
        let (read, written) = (self.bytes(self.body.parameters()), self.bytes(self.carries()));
        let overlap = (blocks * volume) as f64 / self.grid.iter().product::<usize>() as f64;
        let missed = if self.stays_in_cache(target) { 0.0 } else { read + written };
        let from_cache = (read * overlap + written) / (busy * sm.contended_l2_bytes_per_cycle);
        let traffic = sm.memory_latency_cycles + memory_cycles(missed, busy, sm, target).max(from_cache);
        // A multiprocessor holds one block of a large tile, which loads, computes and stores in turn.
        let cycles = traffic + waves * block;
        Some(Estimate {
            seconds: target.launch_seconds + cycles / target.clock_hz,
            bytes: read + written,
            code: cells * anywhere.instructions,
            has_matmuls: false,
        })
    }
}
