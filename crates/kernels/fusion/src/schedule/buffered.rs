//! The schedule for short rows that are not whole vectors, such as those of a softmax over 10 classes.
//!
//! With a lane for each column, too few bytes would be in flight to keep memory busy. So a row has only a few lanes,
//! and the block moves its rows of each dense array through a *buffer* in shared memory, in aligned vectors.

use ferrox_device_model::Target;
use ferrox_ir::{Graph, Value};
use ferrox_kernel_ir::WARP;
use itertools::Itertools;

use super::gpu::{MOST_RESIDENT_COLUMNS, RESIDENT_CODE_BUDGET, vector_length};
use super::{Schedule, power_of_two_in};
use crate::index::Atom;
use crate::survey::{Role, Survey, Traffic};

// These constants come from timing sums and softmaxes of rows of 10 to 501 f32 and bf16 elements on an H100.

/// The threads of a block, and the most shared memory for each.
const BUFFERED_BLOCK: usize = 128;
const MOST_BUFFERED_BYTES: usize = 256;
/// The schedule is used only if the device is still full with this many columns for each thread.
const LEAST_SHORT_ROW_COLUMNS: usize = 4;
/// The lanes that a row needs if it is loaded, and if it is stored, without a buffer. The L1 cache joins loads of parts
/// of a sector, but each such store goes to the L2 cache.
const LEAST_DIRECT_LANES: [usize; 2] = [4, 16];

impl Schedule {
    /// `None` unless there are many short rows that are not whole vectors.
    pub(super) fn short_rows(mut self, graph: &Graph, survey: &Survey, extent: usize, target: &Target) -> Option<Self> {
        if survey.common_extent().is_multiple_of(vector_length(survey))
            || survey.work.has_lone_loops
            || survey.work.has_uneven_loops
        {
            return None;
        }
        let affordable = (RESIDENT_CODE_BUDGET / 2.0 / survey.work.column_code) as usize;
        let plentiful = self.rows * extent / target.saturating_threads();
        let columns = MOST_RESIDENT_COLUMNS.min(affordable).min(plentiful);
        if columns < LEAST_SHORT_ROW_COLUMNS {
            return None;
        }
        let is_direct = |traffic: &Traffic| {
            traffic.frequency.spread && traffic.row_stride > 0.0 && buffered_extent(graph, survey, traffic).is_none()
        };
        let least_lanes = [
            extent.div_ceil(columns),
            buffered_bytes(graph, survey).div_ceil(MOST_BUFFERED_BYTES),
            if survey.loads.iter().any(is_direct) { LEAST_DIRECT_LANES[0] } else { 1 },
            if survey.stores.iter().any(is_direct) { LEAST_DIRECT_LANES[1] } else { 1 },
        ];
        self.width = power_of_two_in(survey.common_extent(), columns);
        let chunks = extent / self.width;
        self.lanes = least_lanes.into_iter().max()?.next_power_of_two();
        (self.unroll, self.slots) = (chunks.div_ceil(self.lanes), BUFFERED_BLOCK / self.lanes);
        (self.lanes <= WARP && self.unroll > 1).then_some(Self { is_buffered: true, ..self })
    }
}

/// The length of an array's rows, if `traffic` goes through all of it in order, with a row for each of the kernel's.
fn buffered_extent(graph: &Graph, survey: &Survey, traffic: &Traffic) -> Option<usize> {
    let extent = traffic.frequency.per_row as usize;
    let is_dense = traffic.frequency.spread
        && traffic.index.constant == 0
        && survey.indices.terms(traffic.index).all(|(atom, _)| matches!(atom, Atom::Variable(_)))
        && (traffic.row_stride, traffic.column_stride) == (extent as f64, 1.0)
        && graph.ty(traffic.value).count() == survey.rows * extent;
    is_dense.then_some(extent)
}

/// Each input that has a buffer, with the length of its rows.
pub fn buffered_inputs(graph: &Graph, survey: &Survey) -> impl Iterator<Item = (Value, usize)> {
    survey.loads.iter().filter_map(|load| Some((load.value, buffered_extent(graph, survey, load)?))).unique()
}

/// The same for outputs, which are given by their positions.
pub fn buffered_outputs(graph: &Graph, survey: &Survey) -> impl Iterator<Item = (usize, usize)> {
    let wide = survey.roles.iter().positions(|role| matches!(role, Role::Wide(..)));
    wide.filter_map(|position| Some((position, buffered_extent(graph, survey, &survey.stores[position])?)))
}

/// The shared memory that one row takes in all the buffers.
pub(super) fn buffered_bytes(graph: &Graph, survey: &Survey) -> usize {
    let outputs = buffered_outputs(graph, survey).map(|(position, extent)| (survey.stores[position].value, extent));
    buffered_inputs(graph, survey).chain(outputs).map(|(value, extent)| extent * graph.ty(value).element.bytes()).sum()
}
