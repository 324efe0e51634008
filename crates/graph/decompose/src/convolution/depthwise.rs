//! Expands a depthwise convolution, in which each feature has a filter of its own, or its filter's gradient, into a
//! multiplication and a sum over windows.

use ferrox_ir::{BinaryOp, Builder, Convolution, ElementType, Op, Value, WindowAxis};
use itertools::{Itertools, chain};

use crate::shorthand::product;

/// A filter's gradient is summed in pieces that give about this many partial sums. A thread takes some thirty of them, so
/// they fill an H100, and stay in its cache.
const PARTIAL_SUMS: usize = 3 << 20;
/// The least terms in each, so that the partial sums cost less than their operands.
const SHORTEST_PIECE: usize = 128;
/// The positions that a thread takes in one trip of its loop.
const LONGEST_RUN: usize = 8;

/// `None` if the convolution, whose input needs no padding, is neither.
pub fn expand(b: &mut Builder, spec: &Convolution, operands: [Value; 2]) -> Option<Value> {
    let [input, kernel] = operands.map(|operand| b.ty(operand));
    let features = kernel.sizes_of(&spec.kernel_layout[..2]);
    if ![input.element, kernel.element, spec.result].iter().all(|element| element.is_float()) {
        None
    } else if spec.feature_groups > 1 && features[..] == [spec.feature_groups, 1] {
        Some(filter(b, spec, operands))
    } else if spec.batch_groups > 1 && [input.dims[spec.input_layout[0]], features[0]] == [spec.batch_groups; 2] {
        Some(filter_gradient(b, spec, operands))
    } else {
        None
    }
}

/// The products of two views, in the type in which they are summed. Widening a view, and not its array, keeps the fuser
/// from storing that array in the wider type.
fn products(b: &mut Builder, spec: &Convolution, views: [Value; 2]) -> Value {
    let is_f64 = chain!(views.map(|view| b.element(view)), [spec.result]).contains(&ElementType::F64);
    let [windows, weights] =
        views.map(|view| b.convert(view, if is_f64 { ElementType::F64 } else { ElementType::F32 }));
    b.mul(windows, weights)
}

/// As a weighted sum over windows, this keeps the input's layout and fuses.
fn filter(b: &mut Builder, spec: &Convolution, [input, kernel]: [Value; 2]) -> Value {
    let rank = spec.input_layout.len();
    let (mut window, mut kernel_axes) = (vec![WindowAxis::sliding(1); rank], vec![0; rank]);
    spec.input_layout[2..].iter().zip(&spec.window).for_each(|(&place, &axis)| window[place] = axis);
    let view = b.op(Op::Windows(window), &[input]);
    let places = chain!([spec.input_layout[1]], spec.input_layout[1..].iter().map(|place| rank + place));
    spec.kernel_layout.iter().zip(places).for_each(|(&axis, place)| kernel_axes[axis] = place);
    let weights = b.broadcast(kernel, &b.dims(view), &kernel_axes);
    let terms = products(b, spec, [view, weights]);
    let sums = b.reduce(BinaryOp::Add, terms, &(rank..2 * rank).collect_vec());
    let result = b.convert(sums, spec.result);
    let order = spec.output_layout.iter().zip(&spec.input_layout).sorted().map(|(_, &place)| place);
    b.transpose(result, &order.collect_vec())
}

/// The gradient of the filters, in which the batch and the features have changed places, as have the positions and
/// the taps. With the summed axes first, it is the sum of a matrix's columns.
fn filter_gradient(b: &mut Builder, spec: &Convolution, [input, kernel]: [Value; 2]) -> Value {
    let (dims, rank) = (b.dims(input), spec.input_layout.len());
    let (mut window, mut kernel_axes) = (vec![WindowAxis::sliding(1); rank], vec![0; rank]);
    window[spec.input_layout[0]] = WindowAxis::sliding(spec.batch_groups);
    for (&place, axis) in spec.input_layout[2..].iter().zip(&spec.window) {
        let positions = WindowAxis::sliding(axis.positions(dims[place]));
        window[place] = WindowAxis { stride: axis.dilation, dilation: axis.stride, ..positions };
    }
    let view = b.op(Op::Windows(window), &[input]);
    let places = chain!([rank + spec.input_layout[0]], spec.input_layout[1..].iter().copied());
    spec.kernel_layout.iter().zip(places).for_each(|(&axis, place)| kernel_axes[axis] = place);
    let weights = b.broadcast(kernel, &b.dims(view), &kernel_axes);
    let terms = products(b, spec, [view, weights]);
    let sums = sum_in_pieces(b, terms, rank);
    let result = b.convert(sums, spec.result);
    let mut places = spec.input_layout.clone();
    places.swap(0, 1);
    b.transpose(result, &spec.output_layout.iter().zip(places).sorted().map(|(_, place)| place).collect_vec())
}

/// The sum along the first `rank` axes. A piece holds whole runs of the last of those that is longer than one, so that a
/// thread can slide along it.
fn sum_in_pieces(b: &mut Builder, terms: Value, rank: usize) -> Value {
    let dims = b.dims(terms);
    let [summed, kept] = [&dims[..rank], &dims[rank..]].map(product);
    let line = dims[..rank].iter().rfind(|&&size| size > 1).copied().unwrap_or(1);
    let run = (1..=LONGEST_RUN).rfind(|&run| line.is_multiple_of(run)).unwrap_or(1);
    let wanted = (PARTIAL_SUMS / kept).min(summed / SHORTEST_PIECE).max(1);
    let pieces = (1..=wanted).rfind(|&pieces| (summed / run).is_multiple_of(pieces)).unwrap_or(1);
    let cut = b.reshape(terms, &[pieces, summed / pieces, kept]);
    let partial = b.reduce(BinaryOp::Add, cut, &[1]);
    let sums = b.reduce(BinaryOp::Add, partial, &[0]);
    b.reshape(sums, &dims[rank..])
}
