//! Expands a depthwise convolution, in which each feature has a filter of its own, or its filter's gradient, into a
//! multiplication and a sum over windows.

use ferrox_ir::{BinaryOp, Builder, Convolution, ElementType, Op, Value, WindowAxis};
use itertools::{Itertools, chain};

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

/// The operands, in the type in which their products are summed.
fn widened(b: &mut Builder, spec: &Convolution, operands: [Value; 2]) -> [Value; 2] {
    let is_f64 = chain!(operands.map(|operand| b.element(operand)), [spec.result]).contains(&ElementType::F64);
    operands.map(|operand| b.convert(operand, if is_f64 { ElementType::F64 } else { ElementType::F32 }))
}

/// As a weighted sum over windows, this keeps the input's layout and fuses.
fn filter(b: &mut Builder, spec: &Convolution, operands: [Value; 2]) -> Value {
    let [input, kernel] = widened(b, spec, operands);
    let rank = spec.input_layout.len();
    let (mut window, mut kernel_axes) = (vec![WindowAxis::sliding(1); rank], vec![0; rank]);
    spec.input_layout[2..].iter().zip(&spec.window).for_each(|(&place, &axis)| window[place] = axis);
    let view = b.op(Op::Windows(window), &[input]);
    let places = chain!([spec.input_layout[1]], spec.input_layout[1..].iter().map(|place| rank + place));
    spec.kernel_layout.iter().zip(places).for_each(|(&axis, place)| kernel_axes[axis] = place);
    let weights = b.broadcast(kernel, &b.dims(view), &kernel_axes);
    let terms = b.mul(view, weights);
    let sums = b.reduce(BinaryOp::Add, terms, &(rank..2 * rank).collect_vec());
    let result = b.convert(sums, spec.result);
    let order = spec.output_layout.iter().zip(&spec.input_layout).sorted().map(|(_, &place)| place);
    b.transpose(result, &order.collect_vec())
}

/// The gradient of the filters, in which the batch and the features have changed places, as have the positions and
/// the taps. With the summed axes first, it is the sum of a matrix's columns.
fn filter_gradient(b: &mut Builder, spec: &Convolution, operands: [Value; 2]) -> Value {
    let [input, kernel] = widened(b, spec, operands);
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
    let terms = b.mul(view, weights);
    let sums = b.reduce(BinaryOp::Add, terms, &(0..rank).collect_vec());
    let result = b.convert(sums, spec.result);
    let mut places = spec.input_layout.clone();
    places.swap(0, 1);
    b.transpose(result, &spec.output_layout.iter().zip(places).sorted().map(|(_, place)| place).collect_vec())
}
