//! How rows and columns are given to blocks and threads.

pub mod cpu;

use ferrox_device_model::{Capability, Target};
use ferrox_ir::{Graph, row_major_strides};
use ferrox_kernel_ir::{VECTOR_BYTES, WARP};
use num_integer::Integer;

use crate::cost::moved_bytes;
use crate::survey::{Role, Survey, Traffic};

/// Less than the 48 KiB of every GPU, to leave room for aligning each array.
pub const MOST_SHARED_BYTES: usize = 40 << 10;
const MOST_THREADS: usize = Capability::MOST_THREADS as usize;
/// Resident threads on each multiprocessor at which memory latency is hidden.
pub const BUSY_THREADS: usize = 1024;
/// Instructions up to which code is unrolled. Assembly time, which the user waits for, grows with them.
const CODE_BUDGET: f64 = 900.0;
/// A row that stays in registers is read once, which is worth more code.
const RESIDENT_CODE_BUDGET: f64 = 2600.0;

/// A thread takes `height` runs of rows, `stride` apart, so that it reads whole vectors of a transposed array.
#[derive(Clone, Copy, Debug)]
pub struct TransposeTile {
    pub stride: usize,
    /// The size of the axis that has that stride.
    pub extent: usize,
    pub height: usize,
    /// How many threads lie across and down a patch of tiles, which neighbouring threads take.
    pub patch: [usize; 2],
}

#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub rows: usize,
    /// Neighbouring rows that a thread takes together; it divides `rows`.
    pub jam: usize,
    pub tile: Option<TransposeTile>,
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
            lanes: 1,
            slots: 1,
            rounds: 1,
            rows_fastest: false,
            width: 1,
            unroll: 1,
            is_general: false,
            in_lockstep: !target.is_gpu(),
        }
    }

    /// Schedules for a GPU whose code is the same for all sizes but for its constants, the most widely useful first.
    pub fn general(survey: &Survey, target: &Target) -> impl Iterator<Item = Self> {
        let plain = Self::plain(survey.rows, target);
        let blocks: &[[usize; 2]] = match survey.extents().next() {
            _ if survey.roles.iter().any(|role| matches!(role, Role::Short | Role::ColumnSums { .. })) => &[],
            None => &[[1, 4 * WARP]],
            Some(_) => &[[4 * WARP, 1], [WARP, 4], [MOST_THREADS, 1]],
        };
        blocks.iter().map(move |&[lanes, slots]| Self { lanes, slots, is_general: true, ..plain })
    }

    pub fn choose(graph: &Graph, survey: &Survey, target: &Target) -> Option<Self> {
        let plain = Self::plain(survey.rows, target);
        let spread = || survey.loads.iter().chain(&survey.stores).filter(|traffic| traffic.frequency.spread);
        let moved = |stride: fn(&Traffic) -> f64| {
            spread().map(|t| moved_bytes(t, stride(t)) * t.frequency.per_row as f64).sum::<f64>()
        };
        let rows_fastest = survey.rows > 1 && moved(|t| t.row_stride) < 0.9 * moved(|t| t.column_stride);
        let mut sums = survey
            .roles
            .iter()
            .filter_map(|role| if let Role::ColumnSums { rows, .. } = role { Some(*rows) } else { None });

        Some(match (survey.extents().max(), sums.next()) {
            (_, rounds) if !target.is_gpu() => {
                let schedule = plain.for_cpu(graph, survey, rounds);
                sums.all(|other| Some(other) == rounds).then_some(schedule)?
            }
            (None, _) => plain.without_columns(graph, survey, target),
            (Some(extent), None) if rows_fastest => plain.across_rows(survey, extent, target),
            (Some(extent), None) => plain.along_rows(survey, extent, target),
            (Some(extent), Some(rounds)) => {
                let resident = plain.resident(survey, extent, target).filter(|schedule| schedule.lanes >= WARP)?;
                sums.all(|other| other == rounds).then_some(Self { rounds, slots: 1, ..resident })?
            }
        })
    }

    pub fn threads(&self) -> usize {
        self.lanes * self.slots
    }

    pub fn rows_per_thread(&self) -> usize {
        self.jam * self.tile.map_or(1, |tile| tile.height)
    }

    pub fn groups(&self) -> usize {
        self.rows / self.rows_per_thread()
    }

    pub fn blocks(&self) -> usize {
        self.groups().div_ceil(self.slots * self.rounds)
    }

    /// Iterations of the loop over `extent` columns.
    pub fn trips(&self, extent: usize) -> usize {
        // A general loop always has a second iteration, and a last one that runs past the row's end.
        let chunks = if self.is_general { extent.max(self.lanes) + 1 } else { extent / self.width };
        chunks.div_ceil(self.lanes * self.unroll)
    }

    /// Whether one barrier can part all of the kernel's loads from the stores of its narrow and short outputs.
    pub fn is_single_phase(&self) -> bool {
        self.blocks() == 1 && self.rounds == 1 && !self.is_general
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
        self.in_lockstep || (!self.is_general && no_spare_rows && no_spare_columns)
    }

    /// The lanes of a row that one warp holds, and so the number of warps that hold a row.
    pub fn lanes_in_warp(&self) -> usize {
        self.lanes.min(if self.rows_fastest { (WARP / self.slots).max(1) } else { WARP })
    }

    fn without_columns(mut self, graph: &Graph, survey: &Survey, target: &Target) -> Self {
        let narrow = |role: &Role| if let Role::Narrow(count) = role { *count } else { 1 };
        let per_row = survey.roles.iter().map(narrow).max().unwrap_or(1);
        let affordable = (CODE_BUDGET / survey.work.row_code) as usize;
        let plentiful = self.rows / (target.processors * BUSY_THREADS / 4);
        if !has_serial_loops(survey) && !survey.roles.contains(&Role::Scatter) {
            self.jam = power_of_two_in(self.rows, (vector_length(survey) / per_row).min(affordable).min(plentiful));
            if let Some((stride, extent)) = transposed_axis(graph, survey).filter(|_| per_row == 1 && plentiful > 0) {
                self.jam = power_of_two_in(stride, 4.min(affordable.isqrt()).min(plentiful));
                let height = power_of_two_in(extent, 4.min(affordable / self.jam));
                // A warp is a patch of 4 by 8 tiles, so that it fills sectors in both directions.
                let patch = [(stride / self.jam).gcd(&8), (extent / height).gcd(&4)];
                self.tile = Some(TransposeTile { stride, extent, height, patch });
            }
        }
        // A block keeps its place on a multiprocessor until its slowest warp ends.
        let most = if survey.work.has_uneven_loops { 2 * WARP } else { MOST_THREADS };
        self.slots = block_threads(self.groups(), target).min(most);
        self
    }

    /// Neighbouring threads take neighbouring columns.
    fn along_rows(mut self, survey: &Survey, extent: usize, target: &Target) -> Self {
        let resident = self.resident(survey, extent, target);
        let passes = survey.passes();
        if let Some(resident) = resident.filter(|resident| passes > 1 || resident.lanes <= 4 * WARP) {
            return resident;
        }
        self.width = chunk_width(survey, CODE_BUDGET);
        let wanted = 2 * target.processors * BUSY_THREADS;
        if passes == 1 && !has_serial_loops(survey) {
            // Rows that read the same columns share those loads.
            let shared = survey.loads.iter().filter(|load| load.frequency.spread).all(|load| load.row_stride == 0.0);
            let affordable = (CODE_BUDGET / (survey.work.column_code * self.width as f64)) as usize;
            self.jam = power_of_two_in(
                self.rows,
                if shared { 4.min(affordable).min(self.rows * WARP * 4 / wanted) } else { 1 },
            );
        }
        // With several passes, few rows at a time let the later ones read from the cache.
        let lanes = if passes > 1 { MOST_THREADS } else { (wanted / self.groups()).next_power_of_two() };
        self.lanes = lanes.clamp(WARP, MOST_THREADS).min((extent / self.width).next_power_of_two());
        self.slots = (block_threads(self.groups() * self.lanes, target) / self.lanes).max(1);
        self.unrolled(survey, extent, 4)
    }

    /// Each lane keeps its columns in registers from the first pass to the last.
    fn resident(mut self, survey: &Survey, extent: usize, target: &Target) -> Option<Self> {
        self.width = chunk_width(survey, RESIDENT_CODE_BUDGET);
        let chunks = extent / self.width;
        let affordable = (RESIDENT_CODE_BUDGET / (survey.work.column_code * self.width as f64)) as usize;
        let plentiful = self.rows * chunks / (target.processors * BUSY_THREADS);
        let wanted = (16 / self.width).clamp(1, 4).min(plentiful).min(affordable / 2).min(chunks / WARP).max(1);
        let lanes = chunks.div_ceil(power_of_two_in(0, wanted));
        self.lanes =
            if lanes <= WARP { lanes.next_power_of_two() } else { lanes.next_multiple_of(WARP).min(MOST_THREADS) };
        self.unroll = chunks.div_ceil(self.lanes);
        self.slots = (block_threads(self.rows * self.lanes, target) / self.lanes).max(1);
        (self.unroll <= affordable.max(1) && self.unroll * self.width <= 16).then_some(self)
    }

    /// Neighbouring threads take neighbouring rows, as when the columns of a matrix are summed.
    fn across_rows(mut self, survey: &Survey, extent: usize, target: &Target) -> Self {
        const THREADS: usize = 512;
        let wanted = target.processors * BUSY_THREADS;
        if !has_serial_loops(survey) {
            let affordable = (CODE_BUDGET / (survey.work.column_code + survey.work.row_code)) as usize;
            let affordable = affordable.min(MOST_SHARED_BYTES / (THREADS * survey.accumulator_bytes.max(1)));
            let plentiful = self.rows * extent / (wanted / 2);
            self.jam =
                power_of_two_in(self.rows, vector_length(survey).min(affordable).min(plentiful).min(self.rows / 8));
        }
        // A warp's accesses to one column must fill a sector of memory.
        let least_slots = (2 * vector_length(survey) / self.jam).min(self.groups().next_power_of_two());
        self.rows_fastest = true;
        self.lanes = power_of_two_in(0, (wanted / self.groups()).min(extent / 2).min(THREADS / least_slots));
        let threads = block_threads(self.groups() * self.lanes, target).next_power_of_two();
        self.slots = (threads / self.lanes).max(least_slots);
        self.unrolled(survey, extent, 8)
    }

    fn unrolled(mut self, survey: &Survey, extent: usize, most: usize) -> Self {
        // With several passes, each loop has only a part of the code.
        let budget = if survey.passes() > 1 { CODE_BUDGET } else { CODE_BUDGET / 2.0 };
        let affordable = (budget / (survey.work.column_code * (self.width * self.jam) as f64)) as usize;
        let most = if has_serial_loops(survey) { 1 } else { most.min(affordable.max(1)) };
        let chunks = (extent / self.width).div_ceil(self.lanes);
        self.unroll = chunks.div_ceil(chunks.div_ceil(most));
        self
    }
}

/// Each element would get a loop of its own, so there is nothing to gain by taking several.
fn has_serial_loops(survey: &Survey) -> bool {
    survey.work.has_lone_loops
}

/// The greatest power of two that divides `size` and is at most `limit`, or else 1.
fn power_of_two_in(size: usize, limit: usize) -> usize {
    1 << size.trailing_zeros().min(limit.max(1).ilog2())
}

/// Elements in a full vector of the narrowest of the arrays that are streamed most.
fn vector_length(survey: &Survey) -> usize {
    let streamed = || survey.loads.iter().chain(&survey.stores).filter(|t| t.row_stride + t.column_stride > 0.0);
    let most = streamed().map(|traffic| traffic.frequency.per_row).max();
    let narrowest =
        streamed().filter(|traffic| Some(traffic.frequency.per_row) == most).map(|traffic| traffic.element_bytes).min();
    VECTOR_BYTES / narrowest.unwrap_or(4).max(2)
}

fn chunk_width(survey: &Survey, budget: f64) -> usize {
    let affordable = if has_serial_loops(survey) { 1 } else { (budget / survey.work.column_code) as usize };
    let common = survey.extents().fold(0, |common, extent| extent.gcd(&common));
    // A launch of a few warps ends soonest with an element for each thread.
    let plentiful = survey.rows * survey.extents().max().unwrap_or(1) / 256;
    power_of_two_in(common, vector_length(survey).min(affordable).min(plentiful))
}

/// Whole warps, and small enough that a small launch still reaches many multiprocessors.
fn block_threads(threads: usize, target: &Target) -> usize {
    match threads {
        ..=256 => threads.next_power_of_two().max(WARP),
        _ => power_of_two_in(0, threads / (2 * target.processors)).clamp(2 * WARP, 256),
    }
}

/// The stride and size of an axis of the first output along which a badly strided load is contiguous.
fn transposed_axis(graph: &Graph, survey: &Survey) -> Option<(usize, usize)> {
    let dims = &graph.ty(survey.stores.iter().find(|store| graph.ty(store.value).count() == survey.rows)?.value).dims;
    let axes = || {
        row_major_strides(dims).into_iter().zip(dims.iter().copied()).filter(|&(stride, size)| stride > 1 && size > 1)
    };
    survey.loads.iter().filter(|load| load.row_stride >= 8.0).find_map(|load| {
        let origin = survey.probe(load.index, 0, 0);
        axes().find(|&(stride, _)| survey.probe(load.index, stride as i64, 0) == origin + 1)
    })
}
