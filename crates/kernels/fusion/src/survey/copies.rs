//! Finds the operands of a pipelined matmul that need no arithmetic, and so can be copied as they lie in memory.

use ferrox_ir::{BinaryOp, Builder, ElementType, Graph, Node, Op, Value};
use ferrox_kernel_ir::VECTOR_BYTES;
use ferrox_tile::gemm::SourceKind;
use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Matrix;
use crate::access::{Start, Within};
use crate::index::{Frequency, Index, Indices};

/// Marks the variables that run along an operand's lines and along K, and so every index that depends on them.
const WITHIN_MATRIX: Frequency = Frequency { per_row: 2, spread: true };
/// The TMA's limit on the distance between rows.
const MOST_ROW_BYTES: i64 = 1 << 39;
/// Elements that are closer than this, such as the parts of complex numbers, still share vectors.
const LEAST_SCATTERED_STEP: i64 = 3;

/// How an operand that only views, gathers and zeros as padding separate from a stored array lies in that.
#[derive(Clone, Copy, Debug)]
pub struct Copied {
    pub kind: SourceKind,
    pub k_is_minor: bool,
    /// Whether neighbours lie far apart both along the lines and along K, as when the batch is the minor axis.
    pub is_scattered: bool,
    /// Whether the program [truncates](truncated_to_tf32) it, as the tensor cores do with an f32 that is copied to them.
    pub is_truncated: bool,
}

struct Tracer<'a> {
    graph: &'a Graph,
    is_stored: &'a dyn Fn(Value) -> bool,
    indices: Indices,
    starts: FxHashMap<Start, Index>,
    /// What must hold for the elements that have been traced not to be padding.
    bounds: Vec<Within>,
    is_truncated: bool,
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
        let mut tracer = Tracer::new(graph, is_stored);
        let outer = [batches, matrix.groups(graph)].map(|extent| tracer.indices.variable(extent, Frequency::ONCE));
        let (sizes, bytes) = ([lines, matrix.k], graph.ty(graph.producer(matrix.matmul).operands[0]).element.bytes());
        let (run, place) = (VECTOR_BYTES / bytes, sizes.map(|size| tracer.indices.variable(size, WITHIN_MATRIX)));
        let at = |tracer: &mut Tracer, place| {
            let (value, index) = matrix.operand(graph, &mut tracer.indices, outer, side, place);
            Some(tracer.trace(value, index)?.1)
        };
        let index = at(&mut tracer, place)?;
        let origin = tracer.indices.evaluate(index, &|_| 0);
        let is_padded = !std::mem::take(&mut tracer.bounds).is_empty();
        let mean_step = |axis: usize, steps: usize| {
            let steps = steps.min(sizes[axis] - 1).max(1) as i64;
            (tracer.indices.evaluate(index, &|number| if number == 2 + axis { steps } else { 0 }) - origin) / steps
        };
        // Over a whole vector, a minor axis that is shorter than one counts as far apart too.
        let (steps, means) = ([0, 1].map(|axis| mean_step(axis, 1)), [0, 1].map(|axis| mean_step(axis, run - 1).abs()));
        let least_mean = (0..2).filter(|&axis| sizes[axis] > 1).map(|axis| means[axis]).min().unwrap_or(1);
        let is_scattered = least_mean >= LEAST_SCATTERED_STEP;
        let minor = usize::from(if least_mean > 1 { means[1] < means[0] } else { steps[0] != 1 || steps[1] == 1 });
        let is_truncated = tracer.is_truncated;
        let copied = |kind| Some(Self { kind, k_is_minor: minor == 1, is_scattered, is_truncated });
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
        // The TMA would round what the program truncates.
        if has_aligned_rows
            && !is_padded
            && !is_truncated
            && tracer.indices.frequency(start) == Frequency::ONCE
            && is_aligned(&tracer.indices, start)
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
        let each = tracer.bounds.len() / run;
        let is_whole = |(number, bound): (usize, &Within)| {
            let first = tracer.bounds[number % each.max(1)];
            let is_aligned_run = bound.index == first.index.plus((number / each.max(1)) as i64)
                && is_aligned(&tracer.indices, first.index)
                && bound.size.is_multiple_of(run);
            bound.size == first.size && (bound.index == first.index || is_aligned_run)
        };
        let is_padded_whole = tracer.bounds.len().is_multiple_of(run) && tracer.bounds.iter().enumerate().all(is_whole);
        copied(if lies_together && is_padded_whole && is_aligned(&tracer.indices, piece[0]) {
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
    let mut tracer = Tracer::new(graph, &is_stored);
    let [batch, line, k] = [dims[0], dims[1], matrix.k].map(|extent| tracer.indices.variable(extent, Frequency::ONCE));
    let [left, right] = [0, 1].map(|side| {
        let (value, index) = matrix.operand(graph, &mut tracer.indices, [batch, Index::constant(0)], side, [line, k]);
        tracer.trace(value, index)
    });
    left == right && tracer.bounds.is_empty()
}

/// The bits of an f32 that TF32 keeps.
const TF32_BITS: u32 = !0x1fff;

/// `value`, an f32, without the bits that TF32 lacks. A matmul can copy such an operand as it lies in memory.
pub fn truncated_to_tf32(b: &mut Builder, value: Value) -> Value {
    let bits = b.bitcast(value, ElementType::U32);
    let kept = b.binary_with(BinaryOp::And, bits, TF32_BITS.into());
    b.bitcast(kept, ElementType::F32)
}

/// The value that was given to [`truncated_to_tf32`], if that made this one and nothing between them is stored.
pub fn before_truncation(graph: &Graph, value: Value, is_stored: &dyn Fn(Value) -> bool) -> Option<Value> {
    let operands = |value: Value, op: Op| graph.operands_of(value, &op).filter(|_| !is_stored(value));
    let &[bits, mask] = operands(operands(value, Op::Bitcast(ElementType::F32))?[0], Op::Binary(BinaryOp::And))? else {
        return None;
    };
    let source = operands(bits, Op::Bitcast(ElementType::U32))?[0];
    (graph.splat(mask)?.bits_at(0) == TF32_BITS.into() && graph.ty(source).element == ElementType::F32)
        .then_some(source)
}

impl<'a> Tracer<'a> {
    fn new(graph: &'a Graph, is_stored: &'a dyn Fn(Value) -> bool) -> Self {
        let (starts, bounds, is_truncated) = Default::default();
        Self { graph, is_stored, indices: Indices::new(), starts, bounds, is_truncated }
    }

    /// The stored array that has an element of `value`, and its index there.
    fn trace(&mut self, value: Value, index: Index) -> Option<(Value, Index)> {
        if (self.is_stored)(value) {
            return Some((value, index));
        }
        let (graph, node) = (self.graph, self.graph.producer(value));
        if let Some(source) = before_truncation(graph, value, self.is_stored) {
            self.is_truncated = true;
            return self.trace(source, index);
        }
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
            Op::Pad(_) if graph.splat(node.operands[1]).is_some_and(|filler| filler.bits_at(0) == 0) => {
                let choices = self.indices.choices(graph, node, index, &[]);
                let inside = choices.into_iter().next().filter(|inside| inside.value == node.operands[0])?;
                self.bounds.extend(inside.conditions);
                return self.trace(inside.value, inside.index);
            }
            op if op.is_view() => self.indices.view_source(graph, node, index),
            _ => return None,
        };
        self.trace(node.operands[0], source)
    }
}
