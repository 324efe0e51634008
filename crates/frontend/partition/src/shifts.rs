//! Writes the ways in which a stencil reads its neighbours as **shifts**: pads that keep an array's size, and so need
//! only a [halo](crate::halo). The arrays in between have sizes that no mesh divides.
//!
//! ```text
//! slice [2:] (pad x by 1, 1)                  =>      pad x by -1, 1
//! concatenate (slice x [1:]), (slice x [:1])  =>      select (iota < n - 1), (pad x by -1, 1), (pad x by n - 1, 1 - n)
//! ```

use ferrox_ir::formula::formula;
use ferrox_ir::{BinaryOp, Builder, ElementType, Graph, Literal, Node, Op, PadAxis, SliceAxis, Value, rewrite_graph};
use itertools::{Itertools, izip};
use smallvec::smallvec;

/// The gradient of a stencil adds up a padded array for each neighbour. This many cover a cube of 3×3×3.
const MOST_TERMS: usize = 27;

pub fn run(graph: &Graph) -> Graph {
    rewrite_graph(graph, |b, node, operands| {
        let shifted = match &node.op {
            op if let Some(slice) = as_slice(b, op, operands) => {
                slice_of_pads(b, operands[0], &slice, &mut { MOST_TERMS })
            }
            Op::Pad(padding) if padding.iter().all(|axis| axis.interior == 0) => {
                let starts = padding.iter().map(|axis| axis.low).collect_vec();
                placed(b, operands[0], &starts, &graph.ty(node.result()).dims, operands[1])
            }
            &Op::Concatenate(axis) => roll(b, operands, axis, &graph.ty(node.result()).dims),
            Op::ReduceWindow { .. } => windows_of_pad(b, &node.op, operands),
            _ => None,
        };
        shifted.map_or_else(|| b.push(node.op.with_bodies(run), operands), |value| smallvec![value])
    })
}

/// The value's producer, behind the constraints that JAX puts on every array under an explicit mesh.
fn unconstrained(b: &Builder, value: Value) -> Node {
    let node = b.producer(value);
    if matches!(node.op, Op::Shard(_)) { unconstrained(b, node.operands[0]) } else { node.clone() }
}

/// The ranges that an op takes, if it is a slice without strides, or a pad that only cuts.
fn as_slice(b: &Builder, op: &Op, operands: &[Value]) -> Option<Vec<SliceAxis>> {
    let cut = |(axis, &size): (&PadAxis, &usize)| {
        let range = || SliceAxis::range(-axis.low as usize, (size as i64 + axis.high).max(0) as usize);
        (axis.interior == 0 && axis.low.max(axis.high) <= 0).then(range)
    };
    match op {
        Op::Slice(axes) => axes.iter().all(|axis| axis.stride == 1).then(|| axes.to_vec()),
        Op::Pad(padding) => padding.iter().zip(&b.dims(operands[0])).map(cut).collect(),
        _ => None,
    }
}

fn shift(low: i64) -> PadAxis {
    PadAxis { low, high: -low, interior: 0 }
}

/// A slice of a pad, or of a sum of up to `terms` of them, if each comes to a shift.
fn slice_of_pads(b: &mut Builder, value: Value, slice: &[SliceAxis], terms: &mut usize) -> Option<Value> {
    let node = unconstrained(b, value);
    match &node.op {
        Op::Pad(padding) => {
            let as_shift = |(padding, slice, size): (&PadAxis, &SliceAxis, usize)| {
                let keeps_size = padding.interior == 0 && slice.start + size == slice.limit;
                keeps_size.then(|| shift(padding.low - slice.start as i64))
            };
            let shifts = izip!(padding, slice, b.dims(node.operands[0])).map(as_shift).collect::<Option<_>>()?;
            Some(b.op(Op::Pad(shifts), &node.operands))
        }
        Op::Binary(BinaryOp::Add) => {
            *terms = terms.checked_sub(1)?;
            let sides: Option<Vec<_>> =
                node.operands.iter().map(|&side| slice_of_pads(b, side, slice, terms)).collect();
            Some(b.op(node.op, &sides?))
        }
        _ => None,
    }
}

/// An array of `dims` that has `piece` at `starts` and `around` elsewhere, if the piece was sliced from one of that
/// shape.
/// `around` is a scalar, or has that shape too.
fn placed(b: &mut Builder, piece: Value, starts: &[i64], dims: &[usize], around: Value) -> Option<Value> {
    let node = unconstrained(b, piece);
    let slice = as_slice(b, &node.op, &node.operands).filter(|_| b.dims(node.operands[0])[..] == *dims)?;
    let shifts = starts.iter().zip(&slice).map(|(start, slice)| shift(start - slice.start as i64)).collect();
    let zero = b.constant(Literal::integer(b.element(piece), 0));
    let mut result = b.op(Op::Pad(shifts), &[node.operands[0], zero]);
    for (axis, (&start, size)) in starts.iter().zip(b.dims(piece)).enumerate() {
        if (start, size) != (0, dims[axis]) {
            let positions = b.iota(ElementType::index_for(dims[axis]), dims, axis);
            let [first, end] = [start, start + size as i64].map(|bound| bound.clamp(0, dims[axis] as i64) as usize);
            result = formula(b, [positions, result, around], |[position, inside, around]| {
                (position.ge(first) & position.lt(end)).select(inside, around)
            });
        }
    }
    Some(result)
}

fn roll(b: &mut Builder, pieces: &[Value], axis: usize, dims: &[usize]) -> Option<Value> {
    let &[first, second] = pieces else { return None };
    let (zero, mut starts) = (b.constant(Literal::integer(b.element(first), 0)), vec![0; dims.len()]);
    let front = placed(b, first, &starts, dims, zero)?;
    starts[axis] = b.dims(first)[axis] as i64;
    placed(b, second, &starts, dims, front)
}

/// JAX writes the gradient of a sum over windows as windows over a padded array.
fn windows_of_pad(b: &mut Builder, op: &Op, operands: &[Value]) -> Option<Value> {
    let (mut op, &[padded, initial]) = (op.clone(), operands) else { return None };
    let pad = unconstrained(b, padded);
    let (Op::ReduceWindow { window, .. }, Op::Pad(padding)) = (&mut op, &pad.op) else { return None };
    if b.splat(initial)? != b.splat(pad.operands[1])? || window.iter().any(|axis| axis.padding != PadAxis::default()) {
        return None;
    }
    window.iter_mut().zip(padding).for_each(|(axis, &padding)| axis.padding = padding);
    Some(b.op(op, &[pad.operands[0], initial]))
}
