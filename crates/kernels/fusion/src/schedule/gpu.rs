//! Schedules for a GPU. They follow from rules, and not from a search: a thread takes as much as fills a vector access,
//! as long as the code stays short (is *affordable*) and enough threads are left to fill the device (are *plentiful*).

use std::cmp::min_by;
use std::iter::successors;

use ferrox_device_model::Target;
use ferrox_ir::Graph;
use ferrox_kernel_ir::{VECTOR_BYTES, WARP};

use super::{MOST_SHARED_BYTES, MOST_THREADS, RegisterTile, SECTOR_STRIDE, Schedule, power_of_two_in, transposed_axis};
use crate::cost::predict;
use crate::group::Group;
use crate::survey::{Role, Survey, Traffic};

/// Instructions up to which code is unrolled. Assembly time, which the user waits for, grows with them.
pub(super) const CODE_BUDGET: f64 = 900.0;
/// A row that stays in registers is read once, which is worth more code.
pub(super) const RESIDENT_CODE_BUDGET: f64 = 2600.0;
/// The most columns of such a row that one lane holds.
pub(super) const MOST_RESIDENT_COLUMNS: usize = 16;
/// Neighbouring threads take neighbouring rows if that moves less than this share of the bytes that columns would.
const ACROSS_ROWS_SHARE: f64 = 0.9;
/// The most chunks that a lane takes in one iteration, when its neighbours take other columns, and other rows.
const MOST_UNROLL_ALONG: usize = 4;
const MOST_UNROLL_ACROSS: usize = 8;
/// The most rows that a thread takes in order to share their loads, and the longest side of a thread's tile.
pub(super) const MOST_JAM: usize = 4;
/// With fewer lanes, their vectors would not fill a sector of memory twice.
const LEAST_DIRECT_LANES: usize = 4;
/// The threads of a block, unless one row needs more.
const USUAL_BLOCK: usize = 256;
/// The same when neighbouring threads take neighbouring rows.
const ACROSS_ROWS_BLOCK: usize = 512;

impl Schedule {
    /// Schedules whose code is the same for all sizes but for its constants, the most widely useful first.
    pub fn general(survey: &Survey, target: &Target) -> impl Iterator<Item = Self> {
        let plain = Self::plain(survey.rows, target);
        let blocks: &[[usize; 2]] = match survey.extents().next() {
            _ if survey.roles.iter().any(|role| matches!(role, Role::Short | Role::ColumnSums { .. })) => &[],
            None => &[[1, 4 * WARP]],
            Some(_) => &[[4 * WARP, 1], [WARP, 4], [MOST_THREADS, 1]],
        };
        blocks.iter().map(move |&[lanes, slots]| Self { lanes, slots, is_general: true, ..plain })
    }

    /// Column sums dictate a block's `summed_rows`, and need their row to stay in registers. `None` if it cannot.
    pub(super) fn for_gpu(
        self,
        group: Group,
        survey: &Survey,
        summed_rows: Option<usize>,
        target: &Target,
    ) -> Option<Self> {
        let rows_fastest = prefers_rows_fastest(survey, target);
        Some(match (survey.extents().max(), summed_rows) {
            (None, _) => self
                .through_shared_tile(group, survey, target)
                .unwrap_or_else(|| self.without_columns(group.graph, survey, target)),
            (Some(_), None)
                if let Some(sliding) = self.sliding(group.graph, survey, self.plentiful_rows(target), target) =>
            {
                sliding
            }
            (Some(extent), None) => {
                let along = || {
                    let buffered = self.short_rows(group.graph, survey, extent, target);
                    buffered.unwrap_or_else(|| {
                        self.along_rows(survey, extent, target).with_fewer_lanes(group.graph, survey, extent, target)
                    })
                };
                let seconds = |schedule: &Self| predict(group.graph, survey, schedule, target).seconds;
                let scatters_stores =
                    survey.stores.iter().any(|store| store.frequency.spread && store.row_stride > store.column_stride);
                match rows_fastest.then(|| self.across_rows(survey, extent, target)) {
                    Some(across) if scatters_stores => {
                        min_by(across, along(), |a, b| seconds(a).total_cmp(&seconds(b)))
                    }
                    across => across.unwrap_or_else(along),
                }
            }
            (Some(extent), Some(rows)) => {
                self.resident(survey, extent, target)?.with_column_sums(group.graph, survey, rows, USUAL_BLOCK)?
            }
        })
    }

    /// The rows that a thread may take, if a quarter of the threads that saturate the device are to be left.
    fn plentiful_rows(&self, target: &Target) -> usize {
        self.rows / (target.saturating_threads() / 4)
    }

    /// Each row has one thread, as in an elementwise kernel or a transpose.
    fn without_columns(mut self, graph: &Graph, survey: &Survey, target: &Target) -> Self {
        let narrow = |role: &Role| if let Role::Narrow(count) = role { *count } else { 1 };
        let per_row = survey.roles.iter().map(narrow).max().unwrap_or(1);
        let affordable = (CODE_BUDGET / survey.work.row_code) as usize;
        let plentiful = self.plentiful_rows(target);
        if !survey.work.has_lone_loops && !survey.roles.contains(&Role::Scatter) {
            self.jam = power_of_two_in(self.rows, (vector_length(survey) / per_row).min(affordable).min(plentiful));
            if let Some((stride, extent)) =
                transposed_axis(graph, survey, SECTOR_STRIDE).filter(|_| per_row == 1 && plentiful > 0)
            {
                self.jam = power_of_two_in(stride, MOST_JAM.min(affordable.isqrt()).min(plentiful));
                let height = power_of_two_in(extent, MOST_JAM.min(affordable / self.jam));
                self.tile = Some(RegisterTile::for_warp(stride, extent, [self.jam, height]));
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
        let wanted = 2 * target.saturating_threads();
        // Rows that read the same columns share those loads.
        let shared = survey.loads.iter().filter(|load| load.frequency.spread).all(|load| load.row_stride == 0.0);
        if passes == 1 && shared && !survey.work.has_lone_loops {
            let affordable = (CODE_BUDGET / (survey.work.column_code * self.width as f64)) as usize;
            let plentiful = self.rows * WARP * 4 / wanted;
            self.jam = power_of_two_in(self.rows, MOST_JAM.min(affordable).min(plentiful));
        }
        // With several passes, few rows at a time let the later ones read from the cache.
        let lanes = if passes > 1 { MOST_THREADS } else { (wanted / self.groups()).next_power_of_two() };
        self.lanes = lanes.clamp(WARP, MOST_THREADS).min((extent / self.width).next_power_of_two());
        self.slots = (block_threads(self.groups() * self.lanes, target) / self.lanes).max(1);
        self.unrolled(survey, extent, MOST_UNROLL_ALONG)
    }

    /// Every lane repeats the work that a row has apart from its columns. If that is the greater part, fewer may be faster.
    fn with_fewer_lanes(self, graph: &Graph, survey: &Survey, extent: usize, target: &Target) -> Self {
        let halved =
            |wider: &Self| {
                let (lanes, work) = (wider.lanes / 2, &survey.work);
                let unroll = (extent / self.width).div_ceil(lanes.max(1));
                let is_repetitive = work.repeated > work.spread / wider.lanes as f64;
                let fits = unroll * self.width <= 2 * MOST_RESIDENT_COLUMNS
                    && (unroll * self.width) as f64 * work.column_code <= CODE_BUDGET;
                let slots = (block_threads(self.groups() * lanes, target) / lanes.max(1)).max(1);
                (is_repetitive && fits && wider.lanes.is_power_of_two() && lanes >= LEAST_DIRECT_LANES)
                    .then_some(Self { lanes, unroll, slots, ..self })
            };
        let seconds = |schedule: &Self| predict(graph, survey, schedule, target).seconds;
        successors(Some(self), halved).min_by(|a, b| seconds(a).total_cmp(&seconds(b))).unwrap_or(self)
    }

    /// Each lane keeps its columns in registers from the first pass to the last.
    fn resident(mut self, survey: &Survey, extent: usize, target: &Target) -> Option<Self> {
        self.width = chunk_width(survey, RESIDENT_CODE_BUDGET);
        let chunks = extent / self.width;
        let affordable = (RESIDENT_CODE_BUDGET / (survey.work.column_code * self.width as f64)) as usize;
        let plentiful = self.rows * chunks / target.saturating_threads();
        let most = (MOST_RESIDENT_COLUMNS / self.width).clamp(1, MOST_UNROLL_ALONG);
        let wanted = most.min(plentiful).min(affordable / 2).min(chunks / WARP).max(1);
        let lanes = chunks.div_ceil(power_of_two_in(0, wanted));
        self.lanes =
            if lanes <= WARP { lanes.next_power_of_two() } else { lanes.next_multiple_of(WARP).min(MOST_THREADS) };
        self.unroll = chunks.div_ceil(self.lanes);
        self.slots = (block_threads(self.rows * self.lanes, target) / self.lanes).max(1);
        (self.unroll <= affordable.max(1) && self.unroll * self.width <= MOST_RESIDENT_COLUMNS).then_some(self)
    }

    /// Neighbouring threads take neighbouring rows, as when the columns of a matrix are summed.
    fn across_rows(mut self, survey: &Survey, extent: usize, target: &Target) -> Self {
        let wanted = target.saturating_threads();
        if !survey.work.has_lone_loops {
            let affordable = (CODE_BUDGET / (survey.work.column_code + survey.work.row_code)) as usize;
            let affordable = affordable.min(MOST_SHARED_BYTES / (ACROSS_ROWS_BLOCK * survey.accumulator_bytes.max(1)));
            let plentiful = self.rows * extent / (wanted / 2);
            self.jam =
                power_of_two_in(self.rows, vector_length(survey).min(affordable).min(plentiful).min(self.rows / 8));
        }
        // A warp's accesses to one column must fill a sector of memory.
        let in_sector = target.sector_bytes / VECTOR_BYTES * vector_length(survey);
        let least_slots = (in_sector / self.jam).min(self.groups().next_power_of_two());
        self.rows_fastest = true;
        self.lanes = power_of_two_in(0, (wanted / self.groups()).min(extent / 2).min(ACROSS_ROWS_BLOCK / least_slots));
        let threads = block_threads(self.groups() * self.lanes, target).next_power_of_two();
        self.slots = (threads / self.lanes).max(least_slots);
        self.unrolled(survey, extent, MOST_UNROLL_ACROSS)
    }

    fn unrolled(mut self, survey: &Survey, extent: usize, most: usize) -> Self {
        // With several passes, each loop has only a part of the code.
        let budget = if survey.passes() > 1 { CODE_BUDGET } else { CODE_BUDGET / 2.0 };
        let affordable = (budget / (survey.work.column_code * (self.width * self.jam) as f64)) as usize;
        let most = if survey.work.has_lone_loops { 1 } else { most.min(affordable.max(1)) };
        let chunks = (extent / self.width).div_ceil(self.lanes);
        self.unroll = chunks.div_ceil(chunks.div_ceil(most));
        self
    }
}

/// Whether less moves if neighbouring threads take neighbouring rows than if they take neighbouring columns.
pub(super) fn prefers_rows_fastest(survey: &Survey, target: &Target) -> bool {
    let spread = || survey.loads.iter().chain(&survey.stores).filter(|traffic| traffic.frequency.spread);
    let moved = |stride: fn(&Traffic) -> f64| {
        spread().map(|t| t.moved_bytes(stride(t), target) * t.frequency.per_row as f64).sum::<f64>()
    };
    survey.rows > 1 && moved(|t| t.row_stride) < ACROSS_ROWS_SHARE * moved(|t| t.column_stride)
}

/// Elements in a full vector of the narrowest of the arrays that are streamed most.
pub(super) fn vector_length(survey: &Survey) -> usize {
    let streamed = || survey.loads.iter().chain(&survey.stores).filter(|t| t.row_stride + t.column_stride > 0.0);
    let most = streamed().map(|traffic| traffic.frequency.per_row).max();
    let narrowest =
        streamed().filter(|traffic| Some(traffic.frequency.per_row) == most).map(|traffic| traffic.element_bytes).min();
    VECTOR_BYTES / narrowest.unwrap_or(4).max(2)
}

fn chunk_width(survey: &Survey, budget: f64) -> usize {
    let affordable = if survey.work.has_lone_loops { 1 } else { (budget / survey.work.column_code) as usize };
    // A launch of a few warps ends soonest with an element for each thread.
    let plentiful = survey.rows * survey.extents().max().unwrap_or(1) / USUAL_BLOCK;
    power_of_two_in(survey.common_extent(), vector_length(survey).min(affordable).min(plentiful))
}

/// Whole warps, and small enough that a small launch still reaches many multiprocessors.
pub(super) fn block_threads(threads: usize, target: &Target) -> usize {
    match threads {
        ..=USUAL_BLOCK => threads.next_power_of_two().max(WARP),
        _ => power_of_two_in(0, threads / (2 * target.processors)).clamp(2 * WARP, USUAL_BLOCK),
    }
}
