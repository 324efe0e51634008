//! Transposes through shared memory.
//!
//! A block takes a rectangle of the kernel's rows. Its threads first compute the transposed values going *down* the
//! rectangle, which is the order of their inputs in memory. After a barrier they compute the rest going *across* it,
//! which is the order of the outputs. Both sides thus move whole cache lines, whatever the sizes.

use ferrox_device_model::Target;
use ferrox_ir::{Graph, Op, Value};
use ferrox_kernel_ir::{VECTOR_BYTES, WARP};
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::gpu::{CODE_BUDGET, MOST_JAM};
use super::{LEAST_STRIDE, MOST_SHARED_BYTES, Schedule, power_of_two_in, transposed_axis};
use crate::group::{Group, in_place_targets};
use crate::survey::{Role, Survey, Traffic};

/// Shared memory is interleaved among its banks in words of this size.
const BANK_BYTES: usize = 4;

// The other constants come from timing transposes of 8- to 32-bit types, of round and of odd sizes, on an H100.

/// The shared memory that a tile aims for, and the bounds on its elements.
const TILE_BYTES: usize = 32 << 10;
const MOST_AREA: usize = 128 * 128;
const LEAST_AREA: usize = 32 * 32;
/// The elements from which a shared tile beats even the best tiles in registers.
const LARGE_TRANSPOSE: usize = 1 << 22;
/// The most threads of a block, and the elements that each should have.
const MOST_THREADS: usize = 512;
const LEAST_SHARE: usize = 8;
/// For each element, the instructions that threads outside the matrix may spend while the kernel waits for memory.
const MOST_WASTED_INSTRUCTIONS: f64 = 32.0;

/// Each pair is for the directions down and across.
#[derive(Clone, Copy, Debug)]
pub struct SharedTile {
    /// The kernel's rows are a batch of matrices of this shape.
    pub matrix: [usize; 2],
    /// Powers of two. The last tile in each direction may reach past the matrix.
    pub sides: [usize; 2],
    /// The neighbouring elements that a thread takes together. They divide the matrix's sides and the tile's.
    pub runs: [usize; 2],
}

impl SharedTile {
    pub fn area(&self) -> usize {
        self.sides[0] * self.sides[1]
    }

    /// How many matrices there are, and how many tiles lie down and across each.
    pub fn grid(&self, rows: usize) -> [usize; 3] {
        let [down, across] = [0, 1].map(|side| self.matrix[side].div_ceil(self.sides[side]));
        [rows / (self.matrix[0] * self.matrix[1]), down, across]
    }

    pub fn is_exact(&self) -> bool {
        (0..2).all(|side| self.matrix[side].is_multiple_of(self.sides[side]))
    }

    /// The unused elements after each run of lines in shared memory. They put the threads that go down the tile in
    /// different banks, and keep aligned the vectors of those that go across.
    pub fn padding(&self, element_bytes: usize) -> usize {
        (self.runs[1] * element_bytes).clamp(BANK_BYTES, VECTOR_BYTES) / element_bytes
    }

    /// The elements of one value's array in shared memory.
    pub fn length(&self, element_bytes: usize) -> usize {
        self.area() + self.sides[0] / self.runs[0] * self.padding(element_bytes)
    }

    pub fn bytes(&self, graph: &Graph, values: &[Value]) -> usize {
        values.iter().map(|&value| graph.ty(value).element.bytes()).map(|bytes| bytes * self.length(bytes)).sum()
    }
}

impl Schedule {
    /// `None` unless the kernel is a large transpose that gains from a shared tile.
    pub(super) fn through_shared_tile(self, group: Group, survey: &Survey, target: &Target) -> Option<Self> {
        let (graph, work) = (group.graph, &survey.work);
        let (stride, extent) = transposed_axis(graph, survey, LEAST_STRIDE)?;
        let (affordable, plentiful) = ((CODE_BUDGET / work.row_code) as usize, self.rows / target.processors);
        // Tiles in registers need whole vectors, but are as fast if the kernel is small or has much to compute.
        let has_vectors = stride.is_multiple_of(MOST_JAM) && extent.is_multiple_of(MOST_JAM);
        let suits_registers = has_vectors && (self.rows < LARGE_TRANSPOSE || affordable < MOST_JAM * MOST_JAM);
        if suits_registers || work.has_lone_loops || work.has_uneven_loops || plentiful < LEAST_AREA {
            return None;
        }
        let values = transposed_values(group, survey, stride);
        let bytes = values.iter().map(|&value| graph.ty(value).element.bytes()).sum();
        let [loaded_bytes, stored_bytes] = [&survey.loads, &survey.stores].map(|traffics| widest_element(traffics));

        // The tile is as square as the matrix allows. But where the lines of the outputs start within sectors, the
        // stores at its edges are slow, and it has half the area and is twice as wide.
        let skew = if (stride * stored_bytes).is_multiple_of(target.sector_bytes) { 1 } else { 2 };
        let most = TILE_BYTES.checked_div(bytes)?.min(MOST_AREA) / skew;
        let area = power_of_two_in(0, most.min(MOST_THREADS * affordable).min(plentiful));
        let across = stride.next_power_of_two().min(skew << area.ilog2().div_ceil(2));
        let down = extent.next_power_of_two().min(area / across).max(1);
        let across = stride.next_power_of_two().min(area / down);

        let area = down * across;
        let slots = (area / power_of_two_in(LEAST_SHARE, affordable)).clamp(WARP, MOST_THREADS);
        let run =
            |size, side: usize, bytes: usize| power_of_two_in(size, side.min(VECTOR_BYTES / bytes).min(area / slots));
        let runs = [run(extent, down, loaded_bytes), run(stride, across, stored_bytes)];
        let tile = SharedTile { matrix: [extent, stride], sides: [down, across], runs };
        let outside = (tile.grid(self.rows).iter().product::<usize>() * area) as f64 / self.rows as f64 - 1.0;
        let suits = area >= LEAST_AREA && outside * work.row_code <= MOST_WASTED_INSTRUCTIONS;
        (suits && tile.bytes(graph, &values) <= MOST_SHARED_BYTES).then_some(Self {
            shared_tile: Some(tile),
            slots,
            ..self
        })
    }
}

/// In bytes, among the arrays that are streamed.
fn widest_element(traffics: &[Traffic]) -> usize {
    traffics.iter().filter(|traffic| traffic.row_stride > 0.0).map(|traffic| traffic.element_bytes).max().unwrap_or(1)
}

/// The values to compute going down a tile whose lines are `stride` rows apart. The outputs are elementwise functions
/// of them, as `x + y.T` is of `y.T`.
///
/// It is empty if a shared tile does not suit the kernel, as when such a value also reads an array the other way.
pub fn transposed_values(group: Group, survey: &Survey, stride: usize) -> Vec<Value> {
    let graph = group.graph;
    if survey.extents().next().is_some()
        || survey.roles.iter().any(|role| !matches!(role, Role::Narrow(1) | Role::Short))
    {
        return Vec::new();
    }
    let outputs = group.outputs.iter().zip(&survey.roles).filter(|(_, role)| **role != Role::Short);
    let stored = outputs.map(|(&output, _)| match in_place_targets(graph, graph.producer(output)) {
        [] => output,
        _ => graph.producer(output).operands[1],
    });
    let keeps_order = |op: &Op| op.is_elementwise() || matches!(op, Op::Reshape(_));
    let is_read_down = |input: Value| {
        let mut loads = survey.loads.iter().filter(|load| load.value == input);
        loads.any(|load| survey.probe(load.index, stride as i64, 0).abs_diff(survey.probe(load.index, 0, 0)) <= 1)
    };

    let mut values = Vec::new();
    for value in sources(group, stored.collect(), keeps_order) {
        if (group.is_input)(value) || keeps_order(&graph.producer(value).op) {
            continue;
        }
        let (inputs, computed): (Vec<_>, Vec<_>) =
            sources(group, vec![value], |_| true).into_iter().partition(|&source| (group.is_input)(source));
        if computed.iter().any(|&source| matches!(graph.producer(source).op, Op::Transpose(_))) {
            if !inputs.into_iter().all(is_read_down) {
                return Vec::new();
            }
            values.push(value);
        }
    }
    values
}

/// The `pending` values and all that they are computed from, looking only through the ops that `passes` accepts.
fn sources(group: Group, mut pending: Vec<Value>, passes: impl Fn(&Op) -> bool) -> Vec<Value> {
    let mut seen = FxHashSet::default();
    while let Some(value) = pending.pop() {
        let node = group.graph.producer(value);
        if seen.insert(value) && !(group.is_input)(value) && passes(&node.op) {
            pending.extend(&node.operands);
        }
    }
    seen.into_iter().sorted().collect()
}
