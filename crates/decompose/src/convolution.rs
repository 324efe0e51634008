//! Convolution as products of the kernel with a view of the input's windows.

use ferrox_ir::{BinaryOp, Builder, Convolution, Dims, Dot, ElementType, Literal, Op, PadAxis, SliceAxis};
use ferrox_ir::{Value, WindowAxis};
use itertools::{Itertools, chain};

use crate::Options;
use crate::shorthand::{Shorthand, product};

/// Each phase is a product of its own, to be compiled.
const MOST_PHASES: usize = 32;

#[derive(Clone, Copy)]
struct Limits {
    /// The size of a matrix of windows that may be stored.
    window_bytes: usize,
    /// The multiplications from which it pays to skip those by an input's inserted zeros.
    phased_work: usize,
}

pub(crate) fn expand(b: &mut Builder, spec: &Convolution, input: Value, kernel: Value, options: &Options) -> Value {
    // On a GPU, a product with so few columns reads the windows where they lie.
    let is_stored = options.serial || b.ty(kernel).dims[spec.kernel_layout[0]] > 2 * groups(spec);
    let window_bytes = match options.serial {
        _ if !is_stored => usize::MAX,
        true => 32 << 20,
        false => 256 << 20,
    };
    by_phases(b, spec, [input, kernel], Limits { window_bytes, phased_work: 1 << 22 }, MOST_PHASES)
}

fn groups(spec: &Convolution) -> usize {
    spec.feature_groups * spec.batch_groups
}

fn result_dims(b: &Builder, spec: &Convolution, [input, kernel]: [Value; 2]) -> Dims {
    let (mut dims, sizes) = (b.dims(input), b.ty(input).sizes_of(&spec.input_layout));
    let named = [sizes[0] / spec.batch_groups, b.ty(kernel).dims[spec.kernel_layout[0]]];
    let positions = spec.window.iter().zip(&sizes[2..]).map(|(axis, &size)| axis.positions(size));
    spec.output_layout.iter().zip(chain!(named, positions)).for_each(|(&axis, size)| dims[axis] = size);
    dims
}

/// Along a dilated axis of the input, the positions take turns at meeting a subset of the taps. Each such phase is a
/// convolution of the input without its zeros.
fn by_phases(b: &mut Builder, spec: &Convolution, operands: [Value; 2], limits: Limits, most_phases: usize) -> Value {
    let ([input, kernel], dims) = (operands, result_dims(b, spec, operands));
    let zeros = b.filled(Literal::integer(spec.result, 0), &dims);
    if operands.iter().any(|&operand| b.ty(operand).count() == 0) {
        return zeros;
    }
    let work = product(&dims).saturating_mul(b.ty(kernel).count() / dims[spec.output_layout[1]]);
    let pays = |axis: &WindowAxis| match axis.size {
        1 => axis.padding.interior < MOST_PHASES,
        _ => work >= limits.phased_work && axis.padding.interior < most_phases,
    };
    let Some(index) = spec.window.iter().position(|axis| axis.padding.interior > 0 && pays(axis)) else {
        let (spec, input) = without_padding(b, spec, input, &dims);
        return match is_depthwise(b, &spec, operands) {
            true => depthwise(b, &spec, [input, kernel]),
            false if is_depthwise_gradient(b, &spec, operands) => depthwise_gradient(b, &spec, [input, kernel]),
            false => in_pieces(b, &spec, [input, kernel], limits),
        };
    };

    let (WindowAxis { size, stride, dilation, padding }, spacing) =
        (spec.window[index], spec.window[index].padding.interior + 1);
    let (input_size, output_axis) = (b.ty(input).dims[spec.input_layout[2 + index]], spec.output_layout[2 + index]);
    let period = |step: usize| (1..spacing).find(|count| (count * step).is_multiple_of(spacing)).unwrap_or(spacing);
    let (phases, tap_step) = (period(stride), period(dilation));
    let mut parts = Vec::new();
    for phase in 0..phases.min(dims[output_axis]) {
        let source = |tap: usize| (phase * stride + tap * dilation) as i64 - padding.low;
        let Some(first) = (0..size.min(tap_step)).find(|&tap| source(tap) % spacing as i64 == 0) else { continue };
        let (positions, taps) = ((dims[output_axis] - phase).div_ceil(phases), (size - first).div_ceil(tap_step));
        let (stride, dilation) = (phases * stride / spacing, tap_step * dilation / spacing);
        let low = -source(first) / spacing as i64;
        let high = ((positions - 1) * stride + (taps - 1) * dilation + 1) as i64 - low - input_size as i64;
        let mut part = spec.clone();
        part.window[index] = WindowAxis { size: taps, stride, dilation, padding: PadAxis { low, high, interior: 0 } };
        let kernel = b.slice_axis(kernel, spec.kernel_layout[2 + index], first, size);
        let kernel = b.every(kernel, spec.kernel_layout[2 + index], tap_step);
        let part = by_phases(b, &part, [input, kernel], limits, most_phases / spacing.min(size));

        let mut placement = vec![PadAxis::default(); dims.len()];
        let after = dims[output_axis] - 1 - phase - (positions - 1) * phases;
        placement[output_axis] = PadAxis { low: phase as i64, high: after as i64, interior: phases - 1 };
        let zero = b.zero(spec.result);
        parts.push(b.op(Op::Pad(placement), &[part, zero]));
    }
    parts.into_iter().reduce(|sum, part| b.add(sum, part)).unwrap_or(zeros)
}

/// The input with exactly the elements that the windows span.
fn without_padding(b: &mut Builder, spec: &Convolution, input: Value, result: &[usize]) -> (Convolution, Value) {
    let (mut spec, dims) = (spec.clone(), b.dims(input));
    let mut padding = vec![PadAxis::default(); dims.len()];
    for (index, axis) in spec.window.iter_mut().enumerate() {
        let (place, positions) = (spec.input_layout[2 + index], result[spec.output_layout[2 + index]]);
        let span = (positions - 1) * axis.stride + (axis.size - 1) * axis.dilation + 1;
        padding[place] = std::mem::take(&mut axis.padding);
        padding[place].high += (span as i128 - padding[place].padded(dims[place])) as i64;
    }
    if padding.iter().any(|axis| axis.low.max(axis.high) > 0 || axis.interior > 0) {
        let zero = b.zero(b.element(input));
        return (spec, b.op(Op::Pad(padding), &[input, zero]));
    }
    let cut = |input, (place, axis): (usize, &PadAxis)| {
        b.slice_axis(input, place, axis.low.unsigned_abs() as usize, dims[place] - axis.high.unsigned_abs() as usize)
    };
    (spec, padding.iter().enumerate().fold(input, cut))
}

fn is_depthwise(b: &Builder, spec: &Convolution, operands: [Value; 2]) -> bool {
    let features = b.ty(operands[1]).sizes_of(&spec.kernel_layout[..2]);
    is_float(b, spec, operands) && spec.feature_groups > 1 && features[..] == [spec.feature_groups, 1]
}

fn is_depthwise_gradient(b: &Builder, spec: &Convolution, [input, kernel]: [Value; 2]) -> bool {
    let channels = [b.ty(input).dims[spec.input_layout[0]], b.ty(kernel).dims[spec.kernel_layout[0]]];
    is_float(b, spec, [input, kernel]) && spec.batch_groups > 1 && channels == [spec.batch_groups; 2]
}

fn is_float(b: &Builder, spec: &Convolution, operands: [Value; 2]) -> bool {
    operands.iter().all(|&operand| b.element(operand).is_float()) && spec.result.is_float()
}

/// The operands, in the type in which their products are summed.
fn widened(b: &mut Builder, spec: &Convolution, operands: [Value; 2]) -> [Value; 2] {
    let is_f64 = chain!(operands.map(|operand| b.element(operand)), [spec.result]).contains(&ElementType::F64);
    operands.map(|operand| b.convert(operand, if is_f64 { ElementType::F64 } else { ElementType::F32 }))
}

/// Each feature has a filter of its own. As a weighted sum over windows, this keeps the input's layout and fuses.
fn depthwise(b: &mut Builder, spec: &Convolution, operands: [Value; 2]) -> Value {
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

/// The gradient of those filters, in which the batch and the features have changed places, as have the positions and
/// the taps. With the summed axes first, it is the sum of a matrix's columns.
fn depthwise_gradient(b: &mut Builder, spec: &Convolution, operands: [Value; 2]) -> Value {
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
fn in_pieces(b: &mut Builder, spec: &Convolution, operands: [Value; 2], limits: Limits) -> Value {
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
    let (rhs_batch, precision, result) = ([split][..].into(), spec.precision, spec.result);
    let mut dot = Dot { lhs_batch, rhs_batch, lhs_contracting, rhs_contracting, precision, result };
    // The product's axes are the groups, the positions in the view's order, and the output features of a group.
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

#[cfg(test)]
mod tests {
    use ferrox_interp::evaluate;
    use ferrox_ir::{Precision, TensorType};
    use rand::rngs::SmallRng;
    use rand::seq::{IndexedRandom, SliceRandom};
    use rand::{Rng, SeedableRng};

    use super::*;

    fn random_convolution(random: &mut SmallRng) -> (Convolution, [Literal; 2]) {
        let (feature_groups, batch_groups) = *[(1, 1), (1, 1), (2, 1), (1, 2)].choose(random).unwrap();
        let mut up_to = |most: usize| random.random_range(1..=most);
        let window = (0..up_to(2)).map(|_| {
            let padding = PadAxis { low: up_to(5) as i64 - 2, high: up_to(5) as i64 - 2, interior: up_to(4) - 1 };
            WindowAxis { size: up_to(5), stride: up_to(3), dilation: up_to(2), padding }
        });
        let (window, features) = (window.collect_vec(), up_to(3));
        let mut input = vec![up_to(3) * batch_groups, features * feature_groups];
        input.extend(window.iter().map(|_| up_to(20 / window.len().pow(2))));
        let outputs = up_to(2) * feature_groups * batch_groups;
        let kernel = chain!([outputs, features], window.iter().map(|axis| axis.size)).collect_vec();
        let [input_layout, kernel_layout, output_layout] = [(); 3].map(|()| {
            let mut layout: Dims = (0..input.len()).collect();
            layout.shuffle(random);
            layout
        });
        let arguments = [(input, &input_layout), (kernel, &kernel_layout)].map(|(sizes, layout)| {
            let dims = layout.iter().zip(sizes).sorted().map(|(_, size)| size).collect_vec();
            let numbers = (0..product(&dims)).map(|_| f64::from(random.random_range(-99..99)));
            Literal::from_f64(TensorType::new(ElementType::Bf16, &dims), numbers)
        });
        let (precision, result) = (Precision::Default, ElementType::Bf16);
        let spec = Convolution {
            input_layout,
            kernel_layout,
            output_layout,
            window,
            feature_groups,
            batch_groups,
            precision,
            result,
        };
        (spec, arguments)
    }

    #[test]
    fn phases_and_pieces_add_up_to_the_whole() {
        for seed in 0..200 {
            let (spec, arguments) = random_convolution(&mut SmallRng::seed_from_u64(seed));
            let (mut b, operands) = Builder::with_parameters(arguments.iter().map(|argument| argument.ty().clone()));
            let whole = b.op(Op::Convolution(Box::new(spec.clone())), &operands);
            if b.ty(whole).count() > 0 {
                let limits = Limits { window_bytes: 16 << (seed % 6), phased_work: 0 };
                let parts = by_phases(&mut b, &spec, [operands[0], operands[1]], limits, MOST_PHASES);
                let equal = b.compare(ferrox_ir::Direction::Eq, whole, parts);
                let equal = evaluate(&b.finish(&[equal]), &arguments).unwrap().remove(0);
                assert!((0..equal.ty().count()).all(|at| equal.bits_at(at) == 1), "{spec:?}");
            }
        }
    }
}
