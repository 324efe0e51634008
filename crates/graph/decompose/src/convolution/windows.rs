//! Expands a convolution without padding into a matmul of the kernel with a view of the input's windows (im2col). If
//! that matrix of windows would be too large to store, a loop takes the input in pieces.

use ferrox_ir::{BinaryOp, Builder, Convolution, Dims, Dot, ElementType, Literal, Op, SliceAxis, Value, WindowAxis};
use itertools::Itertools;
use smallvec::smallvec;

use super::{Limits, groups, result_dims};
use crate::shorthand::Shorthand;

/// Along one of the input's axes, the elements that one index selects: a position, or a tap.
#[derive(Clone, Copy)]
struct Walk {
    /// The place of the axis in the input's layout.
    role: usize,
    is_summed: bool,
    count: usize,
    step: usize,
}

/// For each axis of an input without padding, its positions and its taps. The batch has one tap, and the features
/// have one position.
fn walks(b: &Builder, spec: &Convolution, input: Value) -> Vec<[Walk; 2]> {
    let along = |(role, &place): (usize, &usize)| {
        let size = b.ty(input).dims[place];
        let axis = if role < 2 { WindowAxis::sliding([1, size][role]) } else { spec.window[role - 2] };
        [(false, axis.positions(size), axis.stride), (true, axis.size, axis.dilation)]
            .map(|(is_summed, count, step)| Walk { role, is_summed, count, step })
    };
    spec.input_layout.iter().enumerate().sorted_by_key(|(_, place)| **place).map(along).collect()
}

/// Loops over the input's outermost axis until the windows of a piece are few enough to store.
pub(super) fn in_pieces(b: &mut Builder, spec: &Convolution, operands: [Value; 2], limits: Limits) -> Value {
    let (walks, input) = (walks(b, spec, operands[0]), b.ty(operands[0]).clone());
    let bytes = walks.iter().flatten().fold(input.element.bytes(), |bytes, walk| bytes.saturating_mul(walk.count));
    let can_split = |walk: &Walk| {
        let groups = [spec.batch_groups, spec.feature_groups].get(walk.role).copied().unwrap_or(1);
        walk.count > 1 && groups == 1 && input.dims[spec.input_layout[walk.role]] <= i32::MAX as usize
    };
    let longer = walks.iter().map(|&[positions, taps]| if taps.count > positions.count { taps } else { positions });
    let is_large = bytes > limits.window_bytes.max(input.bytes());
    let Some(walk) = longer.filter(|_| is_large).find(can_split) else { return multiply(b, spec, operands) };

    let length = (walk.count / bytes.div_ceil(limits.window_bytes)).max(1);
    let (whole, dims) = (walk.count / length * length, result_dims(b, spec, operands));
    let is_narrow = spec.result.is_float() && spec.result.bits() < 32;
    let element = if walk.is_summed && is_narrow { ElementType::F32 } else { spec.result };
    let add_piece = |b: &mut Builder, start: Value, length: usize, result: Value, [whole_input, kernel]: [Value; 2]| {
        let (place, offset) = (spec.input_layout[walk.role], b.binary_with(BinaryOp::Mul, start, walk.step as f64));
        let input = b.slice_from(whole_input, place, offset, input.dims[place] - (walk.count - length) * walk.step);
        if !walk.is_summed {
            let piece = in_pieces(b, spec, [input, kernel], limits);
            return b.update_from(result, piece, spec.output_layout[walk.role], start);
        }
        let mut spec = Convolution { result: element, ..spec.clone() };
        walk.role.checked_sub(2).into_iter().for_each(|index| spec.window[index].size = length);
        let kernel = b.slice_from(kernel, spec.kernel_layout[walk.role], start, length);
        let piece = in_pieces(b, &spec, [input, kernel], limits);
        b.add(result, piece)
    };
    let zeros = b.filled(Literal::integer(element, 0), &dims);
    let mut result = b.counted_loop((whole, length), zeros, operands, |b, start, result, operands| {
        add_piece(b, start, length, result, operands)
    });
    if whole < walk.count {
        let start = b.constant(Literal::integer(ElementType::I32, whole as i128));
        result = add_piece(b, start, walk.count - whole, result, operands);
    }
    b.convert(result, spec.result)
}

/// A view of every window, and what each of its axes walks along. It stays close to the order of the input's memory.
fn windows(b: &mut Builder, spec: &Convolution, input: Value) -> (Value, Vec<Walk>) {
    let walks = walks(b, spec, input);
    if walks.iter().all(|pair| pair.iter().any(|walk| walk.count == 1)) {
        let slice = walks.iter().zip(b.dims(input)).map(|(pair, limit)| SliceAxis {
            start: 0,
            limit,
            stride: pair.iter().find(|walk| walk.count > 1).map_or(1, |walk| walk.step),
        });
        return (b.op(Op::Slice(slice.collect()), &[input]), walks.concat());
    }
    let minor = walks.iter().rfind(|pair| pair.iter().any(|walk| walk.count > 1));
    let inner = usize::from(minor.is_some_and(|[positions, taps]| taps.count >= positions.count));
    let window = walks.iter().map(|pair| WindowAxis {
        stride: pair[1 - inner].step,
        dilation: pair[inner].step,
        ..WindowAxis::sliding(pair[inner].count)
    });
    let order = [1 - inner, inner].into_iter().flat_map(|half| walks.iter().map(move |pair| pair[half]));
    (b.op(Op::Windows(window.collect()), &[input]), order.collect())
}

fn multiply(b: &mut Builder, spec: &Convolution, operands: [Value; 2]) -> Value {
    let (groups, dims) = (groups(spec), result_dims(b, spec, operands));
    let (view, walks) = windows(b, spec, operands[0]);
    let split = spec.kernel_layout[0];
    let kernel = b.split_axis(operands[1], split, &[groups, b.ty(operands[1]).dims[split] / groups]);

    let (lhs_batch, lhs_contracting, rhs_contracting) = Default::default();
    let (rhs_batch, precision, result) = (smallvec![split], spec.precision, spec.result);
    let mut dot = Dot { lhs_batch, rhs_batch, lhs_contracting, rhs_contracting, precision, result };
    // The matmul's axes are the groups, the positions in the view's order, and the output features of a group.
    let (mut sizes, mut places) = (Dims::new(), vec![(spec.output_layout[1], 0)]);
    for mut walk in walks.into_iter().filter(|walk| walk.role != usize::from(!walk.is_summed)) {
        if walk.role == usize::from(spec.batch_groups == 1) {
            dot.lhs_batch.push(sizes.len());
            sizes.push(groups);
            walk.count /= groups;
        }
        if walk.is_summed {
            dot.lhs_contracting.push(sizes.len());
            dot.rhs_contracting
                .push(spec.kernel_layout[walk.role] + usize::from(spec.kernel_layout[walk.role] > split));
        } else {
            places.push((spec.output_layout[walk.role], places.len()));
        }
        sizes.push(walk.count);
    }
    places.push((spec.output_layout[1], places.len()));
    let view = b.reshape(view, &sizes);
    let result = b.op(Op::Dot(Box::new(dot)), &[view, kernel]);
    let result = b.transpose(result, &places.into_iter().sorted().map(|(_, axis)| axis).collect_vec());
    b.reshape(result, &dims)
}
