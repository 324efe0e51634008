//! How rows and columns are given to blocks and threads: what a [`Schedule`] says, and what follows from that.
//!
//! [`gpu`] and [`cpu`] choose one. On a GPU, large transposes ([`shared_tile`]), many short rows ([`buffered`]), windows
//! that overlap ([`sliding`]) and Fourier [`transforms`] have rules of their own.

mod buffered;
pub mod cpu;
mod gpu;
mod random;
mod shared_tile;
mod sliding;
mod transforms;

use ferrox_device_model::{Capability, Chooser, Processor, Target};
use ferrox_ir::{Graph, row_major_strides};
use ferrox_kernel_ir::WARP;
use itertools::Itertools;
use num_integer::Integer;

pub use self::buffered::{buffered_inputs, buffered_outputs};
pub use self::shared_tile::{SharedTile, transposed_values};
pub use self::transforms::padded_position;
use crate::group::Group;
use crate::survey::{LEAST_STRIDE, Role, Survey};

/// What every GPU gives a block, less room for aligning each array.
pub const MOST_SHARED_BYTES: usize = Capability::MOST_STATIC_SHARED_BYTES - (8 << 10);
/// The part of that through which a block may add up the column sums of its slots.
const MOST_COLUMN_SUM_BYTES: usize = 32 << 10;
const MOST_THREADS: usize = Capability::MOST_THREADS as usize;
/// From this stride on, each f32 that is loaded lies in a sector of its own.
const SECTOR_STRIDE: f64 = 8.0;

/// A thread takes `height` runs of rows, `stride` apart, so that it reads whole vectors of a transposed array, or
/// shares the elements of windows that overlap.
#[derive(Clone, Copy, Debug)]
pub struct RegisterTile {
    pub stride: usize,
    /// The size of the axis that has that stride.
    pub extent: usize,
    /// If it does not divide `extent`, the last tile moves back to overlap the one before, and stores only its own rows.
    pub height: usize,
    /// How many threads lie across and down a patch of tiles, which neighbouring threads take.
    pub patch: [usize; 2],
}

impl RegisterTile {
    /// A warp is a patch of 8 by 4 tiles of `jam` by `height` rows, so that it fills sectors in both directions.
    fn for_warp(stride: usize, extent: usize, [jam, height]: [usize; 2]) -> Self {
        Self { stride, extent, height, patch: [(stride / jam).gcd(&8), (extent / height).gcd(&4)] }
    }
}

/// For example, a softmax of 4,096 rows of 512 floats might have `lanes: 32, width: 4, unroll: 4, slots: 8`. A warp
/// then holds a row in registers, each thread loads four vectors of four floats, and a block has eight rows.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub rows: usize,
    /// Neighbouring rows that a thread takes together, as in unroll-and-jam; it divides `rows`.
    pub jam: usize,
    pub tile: Option<RegisterTile>,
    /// With this, a block's rows are a tile that it transposes in shared memory, or on a CPU in its vectors, and
    /// `slots` are its threads.
    pub shared_tile: Option<SharedTile>,
    /// Whether the block's rows of dense [inputs](buffered_inputs) and [outputs](buffered_outputs) pass through
    /// shared memory. A thread then has one row.
    pub is_buffered: bool,
    /// Threads to a row: a power of two, or a multiple of a warp.
    pub lanes: usize,
    /// Groups of rows that a block has in hand at once.
    pub slots: usize,
    /// How many times a block takes new groups.
    pub rounds: usize,
    /// Whether neighbouring threads have neighbouring rows, rather than neighbouring columns.
    pub rows_fastest: bool,
    /// Neighbouring columns that a lane takes together, a *chunk*; it divides every extent.
    pub width: usize,
    /// Chunks that a lane takes in one iteration. Where one iteration covers the row, there is no loop.
    pub unroll: usize,
    /// Where windows overlap, how many of a thread's rows and columns share one element, and how many share the
    /// instructions that find and load it.
    pub reuse: f64,
    pub sharing: f64,
    /// Whether the code keeps every loop and bounds check that some other size would need.
    pub is_general: bool,
    /// Whether all of a block's threads finish each statement before any starts the next, as on a CPU.
    pub in_lockstep: bool,
}

impl Schedule {
    /// One thread, in a block of its own, for each row.
    pub fn plain(rows: usize, target: &Target) -> Self {
        Self {
            rows,
            jam: 1,
            tile: None,
            shared_tile: None,
            is_buffered: false,
            lanes: 1,
            slots: 1,
            rounds: 1,
            rows_fastest: false,
            width: 1,
            unroll: 1,
            reuse: 1.0,
            sharing: 1.0,
            is_general: false,
            in_lockstep: target.threads_are_vector_lanes(),
        }
    }

    /// `None` if the survey's column sums cannot be scheduled.
    pub fn choose(group: Group, survey: &Survey, target: &Target, chooser: &Chooser) -> Option<Self> {
        let plain = Self::plain(survey.rows, target);
        let summed_rows = |role: &Role| if let Role::ColumnSums { rows, .. } = role { Some(*rows) } else { None };
        let rounds = survey.roles.iter().filter_map(summed_rows).dedup().at_most_one().ok()?;
        match &target.processor {
            Processor::Core(core) => Some(plain.for_cpu(group, survey, rounds, core, chooser)),
            _ if !survey.transforms.is_empty() => {
                plain.for_transforms(group.graph, survey, target, chooser).filter(|_| rounds.is_none())
            }
            _ if chooser.is_random() => plain.random_for_gpu(group, survey, rounds, target, chooser),
            Processor::Multiprocessor(_) => plain.for_gpu(group, survey, rounds, target),
        }
    }

    pub fn threads(&self) -> usize {
        self.lanes * self.slots
    }

    pub fn rows_per_thread(&self) -> usize {
        match self.shared_tile {
            Some(tile) => tile.area() / self.slots,
            None => self.jam * self.tile.map_or(1, |tile| tile.height),
        }
    }

    /// Whether tiles or buffers put the threads' accesses in another order than that of their rows.
    pub fn rearranges(&self) -> bool {
        self.is_buffered || self.tile.is_some() || self.shared_tile.is_some()
    }

    pub fn groups(&self) -> usize {
        match self.tile {
            Some(tile) => self.rows / (tile.extent * self.jam) * tile.extent.div_ceil(tile.height),
            None => self.rows / self.rows_per_thread(),
        }
    }

    /// Whether some rows are computed by two threads.
    pub fn has_overlapping_tiles(&self) -> bool {
        self.tile.is_some_and(|tile| !tile.extent.is_multiple_of(tile.height))
    }

    pub fn blocks(&self) -> usize {
        match self.shared_tile {
            Some(tile) => tile.grid(self.rows).iter().product::<usize>().div_ceil(self.rounds),
            None => self.groups().div_ceil(self.slots * self.rounds),
        }
    }

    /// Iterations of the loop over `extent` columns.
    pub fn trips(&self, extent: usize) -> usize {
        // A general loop always has a second iteration, and a last one that runs past the row's end.
        let chunks = if self.is_general { extent.max(self.lanes) + 1 } else { extent / self.width };
        chunks.div_ceil(self.lanes * self.unroll)
    }

    /// Whether one barrier can part all of the kernel's loads from the stores of its narrow and short outputs.
    pub fn is_single_phase(&self) -> bool {
        self.blocks() == 1 && self.rounds == 1 && !self.is_general && self.shared_tile.is_none()
    }

    /// Whether the last block may have threads past the last row.
    pub fn has_spare_threads(&self) -> bool {
        !self.groups().is_multiple_of(self.slots) || (self.is_general && self.slots > 1)
    }

    /// Whether threads past the last row skip the work. Otherwise they repeat the last row, to keep up with barriers
    /// or to spare a mask.
    pub fn skips_spare_threads(&self) -> bool {
        self.lanes == 1 && !self.is_single_phase() && !self.in_lockstep
    }

    /// Whether no element of rows of `extent` columns is read again once some thread has done with it.
    pub fn reads_once(&self, extent: usize) -> bool {
        let no_spare_rows = self.skips_spare_threads() || !self.has_spare_threads();
        let (chunks, per_trip) = (extent / self.width, self.lanes * self.unroll);
        let no_spare_columns = chunks.is_multiple_of(if chunks <= per_trip { self.lanes } else { per_trip });
        self.in_lockstep || (!self.is_general && !self.is_buffered && no_spare_rows && no_spare_columns)
    }

    /// A block sums the columns of `rows` rows, of which it has as many in hand as `most_threads` allow. `None` if that
    /// is less than a warp.
    fn with_column_sums(self, graph: &Graph, survey: &Survey, rows: usize, most_threads: usize) -> Option<Self> {
        let sums = survey.stores.iter().zip(&survey.roles).filter_map(|(store, role)| {
            let Role::ColumnSums { columns, .. } = role else { return None };
            Some(columns * graph.producer(store.value).results().map(|v| graph.ty(v).element.bytes()).sum::<usize>())
        });
        let slots = power_of_two_in(rows, (most_threads / self.lanes).min(MOST_COLUMN_SUM_BYTES / sums.sum::<usize>()));
        (slots * self.lanes >= WARP).then_some(Self { rounds: rows / slots, slots, ..self })
    }

    /// The lanes of a row that one warp holds, and so the number of warps that hold a row.
    pub fn lanes_in_warp(&self) -> usize {
        self.lanes.min(if self.rows_fastest { (WARP / self.slots).max(1) } else { WARP })
    }
}

/// The greatest power of two that divides `size` and is at most `limit`, or else 1. Every power divides 0.
fn power_of_two_in(size: usize, limit: usize) -> usize {
    1 << size.trailing_zeros().min(limit.max(1).ilog2())
}

/// The stride and size of an axis of the first output along which a load is contiguous, although its neighbouring rows
/// are at least `least_stride` apart. The axes before it count as part of it, as long as the load stays contiguous.
fn transposed_axis(graph: &Graph, survey: &Survey, least_stride: f64) -> Option<(usize, usize)> {
    let dims = &graph.ty(survey.stores.iter().find(|store| graph.ty(store.value).count() == survey.rows)?.value).dims;
    let axes = || {
        row_major_strides(dims).into_iter().zip(dims.iter().copied()).filter(|&(stride, size)| stride > 1 && size > 1)
    };
    survey.loads.iter().filter(|load| load.row_stride >= least_stride).find_map(|load| {
        let origin = survey.probe(load.index, 0, 0);
        let step = |stride: usize| survey.probe(load.index, stride as i64, 0) - origin;
        let (stride, mut extent) = axes().find(|&(stride, _)| step(stride) == 1)?;
        while let Some((_, size)) = axes().find(|&(outer, _)| outer == stride * extent && step(outer) == extent as i64)
        {
            extent *= size;
        }
        Some((stride, extent))
    })
}
