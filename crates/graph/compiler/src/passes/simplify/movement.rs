//! Composition of views, slices and concatenations.
//!
//! Afterwards a broadcast's operand has no axis of size 1, and whatever keeps the order of elements is a reshape.

use ferrox_ir::{Builder, Dims, Op, PadAxis, SliceAxis, Value, Values, other_axes};
use itertools::Itertools;

use super::{broadcast, emit, reshape};

/// A kernel takes a bounded number of buffers, so longer concatenations become trees.
const MOST_PIECES: usize = 64;

pub fn concatenation_tree(b: &mut Builder, op: &Op, operands: &[Value]) -> Option<Value> {
    (matches!(op, Op::Concatenate(_)) && operands.len() > MOST_PIECES).then(|| {
        let pieces: Values = operands.chunks(MOST_PIECES).map(|pieces| emit(b, op.clone(), pieces)).collect();
        emit(b, op.clone(), &pieces)
    })
}

pub fn simplify(b: &mut Builder, op: &Op, operands: &[Value], result: Value) -> Option<Value> {
    let (&operand, dims) = (operands.first()?, b.dims(result));
    let same_shape = b.ty(operand).dims == dims;
    match op {
        Op::Broadcast { .. } => None,
        Op::Reshape(_) if same_shape => Some(operand),
        Op::Slice(_) | Op::DynamicSlice(_) if same_shape => Some(operand),
        _ if (op.is_view() || matches!(op, Op::DynamicSlice(_) | Op::Gather { .. })) && b.splat(operand).is_some() => {
            Some(b.filled(b.splat(operand)?.clone(), &dims))
        }
        Op::Reshape(_) => simplify_reshape(b, operand, &dims),
        Op::Transpose(permutation) => simplify_transpose(b, operand, &dims, permutation),
        Op::Slice(axes) => simplify_slice(b, operand, &dims, axes),
        Op::Reverse(axes) => axes.iter().all(|&axis| dims[axis] == 1).then_some(operand),
        Op::Pad(axes) => axes.iter().all(|axis| *axis == PadAxis::default()).then_some(operand),
        Op::DynamicUpdateSlice => (b.ty(operands[1]).dims == dims).then_some(operands[1]),
        Op::DynamicSlice(sizes) => {
            let slice = itertools::izip!(&operands[1..], sizes, &b.ty(operand).dims).map(|(&start, &size, &limit)| {
                let start = if size == limit {
                    0
                } else {
                    b.splat(start)?.integer_at(0).clamp(0, (limit - size) as i128) as usize
                };
                Some(SliceAxis::range(start, start + size))
            });
            let slice = slice.collect::<Option<_>>()?;
            Some(emit(b, Op::Slice(slice), &[operand]))
        }
        Op::Concatenate(_) if operands.len() == 1 => Some(operand),
        Op::Concatenate(axis) => rejoined(b, operands, *axis, &dims),
        _ => None,
    }
}

/// The array of `dims` that `pieces` were cut from, in order along `axis`.
fn rejoined(b: &Builder, pieces: &[Value], axis: usize, dims: &[usize]) -> Option<Value> {
    let (&whole, mut start) = (b.producer(pieces[0]).operands.first()?, 0);
    let is_next = |&piece: &Value| {
        let (node, expected) = (b.producer(piece), start);
        start += b.ty(piece).dims[axis];
        matches!(&node.op, Op::Slice(slice)
            if node.operands[0] == whole && slice[axis].start == expected && slice[axis].stride == 1)
    };
    (b.ty(whole).dims[..] == *dims && pieces.iter().all(is_next)).then_some(whole)
}

fn large_axes(dims: &[usize]) -> Dims {
    dims.iter().positions(|&size| size != 1).collect()
}

pub fn normal_broadcast(b: &mut Builder, op: &Op, operands: &[Value]) -> Option<Value> {
    let (Op::Broadcast { dims, axes }, &[operand]) = (op, operands) else { return None };
    let dims = &dims[..];
    let (source, inner) = (b.ty(operand).clone(), b.producer(operand));
    let kept = large_axes(&source.dims);
    let kept_axes: Dims = kept.iter().map(|&axis| axes[axis]).collect();
    if let Op::Broadcast { axes: first, .. } = &inner.op {
        let (origin, composed): (_, Dims) = (inner.operands[0], first.iter().map(|&axis| axes[axis]).collect());
        Some(broadcast(b, origin, dims, &composed))
    } else if kept.len() < source.rank() {
        let squeezed = reshape(b, operand, &source.sizes_of(&kept));
        Some(broadcast(b, squeezed, dims, &kept_axes))
    } else if source.count() == dims.iter().product()
        && axes.is_sorted()
        && (dims.is_empty() || b.splat(operand).is_none())
    {
        Some(reshape(b, operand, dims))
    } else {
        None
    }
}

fn simplify_reshape(b: &mut Builder, operand: Value, dims: &[usize]) -> Option<Value> {
    let inner = b.producer(operand).clone();
    match &inner.op {
        Op::Reshape(_) => Some(reshape(b, inner.operands[0], dims)),
        Op::Broadcast { dims: before, axes } => {
            let (from, to) = (large_axes(before), large_axes(dims));
            let only_unit_axes_change = from.iter().map(|&axis| before[axis]).eq(to.iter().map(|&axis| dims[axis]));
            let moved = |axis: &usize| to[from.partition_point(|other| other < axis)];
            only_unit_axes_change
                .then(|| broadcast(b, inner.operands[0], dims, &axes.iter().map(moved).collect::<Dims>()))
        }
        _ => None,
    }
}

fn simplify_transpose(b: &mut Builder, operand: Value, dims: &[usize], permutation: &[usize]) -> Option<Value> {
    let inner = b.producer(operand).clone();
    match &inner.op {
        _ if large_axes(dims).iter().map(|&axis| permutation[axis]).is_sorted() => Some(reshape(b, operand, dims)),
        Op::Transpose(first) => {
            Some(emit(b, Op::Transpose(permutation.iter().map(|&axis| first[axis]).collect()), &inner.operands))
        }
        Op::Broadcast { axes, .. } => {
            let axes: Dims =
                axes.iter().filter_map(|axis| permutation.iter().position(|source| source == axis)).collect();
            Some(broadcast(b, inner.operands[0], dims, &axes))
        }
        // It may undo a transpose in front of the reshape, as where only axes of size one were added in between.
        Op::Reshape(_) if matches!(b.producer(inner.operands[0]).op, Op::Transpose(_)) => {
            let (original, sizes) = (b.producer(inner.operands[0]).operands[0], b.dims(operand));
            let view =
                ferrox_fusion::strided_views(b, operand, &sizes).into_iter().find(|view| view.holder == original)?;
            let is_in_place = |(&axis, stride): (&usize, usize)| sizes[axis] == 1 || view.strides[axis] == stride;
            permutation
                .iter()
                .zip(ferrox_ir::row_major_strides(dims))
                .all(is_in_place)
                .then(|| reshape(b, original, dims))
        }
        _ => None,
    }
}

fn simplify_slice(b: &mut Builder, operand: Value, dims: &[usize], slice: &[SliceAxis]) -> Option<Value> {
    let inner = b.producer(operand).clone();
    let last = |axis: usize| slice[axis].start + (dims[axis] - 1) * slice[axis].stride;
    match &inner.op {
        Op::Slice(first) => {
            let composed = first.iter().enumerate().map(|(axis, first)| SliceAxis {
                start: first.start + slice[axis].start * first.stride,
                limit: first.start + last(axis) * first.stride + 1,
                stride: if dims[axis] == 1 { 1 } else { first.stride * slice[axis].stride },
            });
            Some(emit(b, Op::Slice(composed.collect()), &inner.operands))
        }
        Op::Broadcast { axes, .. } if !other_axes(dims.len(), &[axes]).is_empty() => {
            let sliced = emit(b, Op::Slice(axes.iter().map(|&axis| slice[axis]).collect()), &inner.operands);
            Some(broadcast(b, sliced, dims, axes))
        }
        Op::Concatenate(axis) => {
            let mut start = 0;
            let piece = inner.operands.iter().find(|&&piece| {
                start += b.ty(piece).dims[*axis];
                start > last(*axis)
            })?;
            let (offset, mut within) = (start - b.ty(*piece).dims[*axis], slice.to_vec());
            within[*axis] = SliceAxis {
                start: slice[*axis].start.checked_sub(offset)?,
                limit: last(*axis) + 1 - offset,
                ..slice[*axis]
            };
            Some(emit(b, Op::Slice(within), &[*piece]))
        }
        _ => None,
    }
}
