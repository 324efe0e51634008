//! Finds the operands of a pipelined matmul that need no arithmetic, and so can be copied as they lie in memory.

use ferrox_ir::{Graph, Node, Op, Value};
use ferrox_kernel_ir::VECTOR_BYTES;
use ferrox_tile::gemm::SourceKind;
use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Matrix;
use crate::access::Start;
use crate::index::{Frequency, Index, Indices};

/// Marks the variables that run along an operand's lines and along K, and so every index that depends on them.
const WITHIN_MATRIX: Frequency = Frequency { per_row: 2, spread: true };
/// The TMA's limit on the distance between rows.
const MOST_ROW_BYTES: i64 = 1 << 39;
/// Elements that are closer than this, such as the parts of complex numbers, still share vectors.
const LEAST_SCATTERED_STEP: i64 = 3;

/// How an operand that only views and gathers separate from a stored array lies in that.
#[derive(Clone, Copy, Debug)]
pub struct Copied {
    pub kind: SourceKind,
    pub k_is_minor: bool,
    /// Whether neighbours lie far apart both along the lines and along K, as when the batch is the minor axis.
    pub is_scattered: bool,
}

struct Tracer<'a> {
    graph: &'a Graph,
    is_stored: &'a dyn Fn(Value) -> bool,
    indices: Indices,
    starts: FxHashMap<Start, Index>,
}

impl Copied {
    /// For the whole of one operand of a matmul, if the first op in front of it that is not a view were stored.
    pub fn of_operand(graph: &Graph, matmul: &Node, operand: usize) -> Self {
        let is_stored = |value| !graph.producer(value).op.is_view();
        let dims = &graph.ty(matmul.result()).dims;
        let matrix = Matrix::whole(graph, matmul.result());
        Self::of(graph, &is_stored, &matrix, (dims[0], operand), dims[1 + operand]).expect("views only copy")
    }

    /// For the `lines` of one side of a matrix that has `batches`. `None` if they are computed.
    pub(super) fn of(
        graph: &Graph,
        is_stored: &dyn Fn(Value) -> bool,
        matrix: &Matrix,
        (batches, side): (usize, usize),
        lines: usize,
    ) -> Option<Self> {
        let mut tracer = Tracer { graph, is_stored, indices: Indices::new(), starts: FxHashMap::default() };
        let outer = [batches, matrix.groups(graph)].map(|extent| tracer.indices.variable(extent, Frequency::ONCE));
        let (sizes, bytes) = ([lines, matrix.k], graph.ty(graph.producer(matrix.matmul).operands[0]).element.bytes());
        let (run, place) = (VECTOR_BYTES / bytes, sizes.map(|size| tracer.indices.variable(size, WITHIN_MATRIX)));
        let at = |tracer: &mut Tracer, place| {
            let (value, index) = matrix.operand(graph, &mut tracer.indices, outer, side, place);
            Some(tracer.trace(value, index)?.1)
        };
        let index = at(&mut tracer, place)?;
        let origin = tracer.indices.evaluate(index, &|_| 0);
        let mean_step = |axis: usize, steps: usize| {
            let steps = steps.min(sizes[axis] - 1).max(1) as i64;
            (tracer.indices.evaluate(index, &|number| if number == 2 + axis { steps } else { 0 }) - origin) / steps
        };
        // Over a whole vector, a minor axis that is shorter than one counts as far apart too.
        let (steps, means) = ([0, 1].map(|axis| mean_step(axis, 1)), [0, 1].map(|axis| mean_step(axis, run - 1).abs()));
        let least_mean = (0..2).filter(|&axis| sizes[axis] > 1).map(|axis| means[axis]).min().unwrap_or(1);
        let is_scattered = least_mean >= LEAST_SCATTERED_STEP;
        let minor = usize::from(if least_mean > 1 { means[1] < means[0] } else { steps[0] != 1 || steps[1] == 1 });
        let copied = |kind| Some(Self { kind, k_is_minor: minor == 1, is_scattered });
        // A group may start anywhere, so it would not be aligned along the minor axis.
        if steps[minor] != 1 || matrix.ragged_axis(side) == Some(minor) {
            return copied(SourceKind::Computed);
        }

        let is_aligned = |indices: &Indices, index: Index| (indices.step(index) | index.constant) % run as i64 == 0;
        let start = tracer.indices.sum([(index, 1), (place[0], -steps[0]), (place[1], -steps[1])]);
        // A single row, as in a matrix times a vector, has no distance to the next.
        let stride = if sizes[1 - minor] == 1 { sizes[minor].next_multiple_of(run) as i64 } else { steps[1 - minor] };
        let has_aligned_rows =
            stride % run as i64 == 0 && (sizes[minor] as i64..MOST_ROW_BYTES / bytes as i64).contains(&stride);
        if has_aligned_rows && tracer.indices.frequency(start) == Frequency::ONCE && is_aligned(&tracer.indices, start)
        {
            return copied(SourceKind::Strided(stride as usize * bytes));
        }
        if !sizes[minor].is_multiple_of(run) {
            return copied(SourceKind::Computed);
        }
        let piece = tracer.indices.variable(sizes[minor] / run, WITHIN_MATRIX);
        let piece = (0..run as i64).map(|offset| {
            let mut place = place;
            place[minor] = tracer.indices.join(piece, run, Index::constant(offset));
            at(&mut tracer, place)
        });
        let piece = piece.collect::<Option<Vec<_>>>()?;
        let lies_together = piece.iter().zip(0..).all(|(&index, offset)| index == piece[0].plus(offset));
        copied(if lies_together && is_aligned(&tracer.indices, piece[0]) {
            SourceKind::Gathered
        } else {
            SourceKind::Computed
        })
    }
}

/// Whether a matmul multiplies an array by its own transpose.
pub fn is_symmetric(graph: &Graph, matmul: Value) -> bool {
    let (matrix, dims) = (Matrix::whole(graph, matmul), &graph.ty(matmul).dims);
    if dims[1] != dims[2] || matrix.ragged.is_some() {
        return false;
    }
    let is_stored = |value| !graph.producer(value).op.is_view();
    let mut tracer = Tracer { graph, is_stored: &is_stored, indices: Indices::new(), starts: FxHashMap::default() };
    let [batch, line, k] = [dims[0], dims[1], matrix.k].map(|extent| tracer.indices.variable(extent, Frequency::ONCE));
    let [left, right] = [0, 1].map(|side| {
        let (value, index) = matrix.operand(graph, &mut tracer.indices, [batch, Index::constant(0)], side, [line, k]);
        tracer.trace(value, index)
    });
    left == right
}

impl Tracer<'_> {
    /// The stored array that has an element of `value`, and its index there.
    fn trace(&mut self, value: Value, index: Index) -> Option<(Value, Index)> {
        if (self.is_stored)(value) {
            return Some((value, index));
        }
        let (graph, node) = (self.graph, self.graph.producer(value));
        let source = match &node.op {
            Op::DynamicSlice(_) | Op::Gather { .. } => {
                let starts = self.indices.starts(graph, node, index).into_iter().map(|start| {
                    *self.starts.entry(start).or_insert_with(|| self.indices.loaded(start.index, start.greatest + 1))
                });
                let starts: SmallVec<[Index; 4]> = starts.collect();
                self.indices.window_source(graph, node, index, &starts)
            }
            Op::Concatenate(_) => {
                let part = self.indices.choices(graph, node, index, &[]).into_iter().exactly_one().ok()?;
                return self.trace(part.value, part.index);
            }
            op if op.is_view() => self.indices.view_source(graph, node, index),
            _ => return None,
        };
        self.trace(node.operands[0], source)
    }
}
