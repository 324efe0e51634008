//! Expands a convolution that no library takes.
//!
//! Input dilation and padding are removed first. What is left becomes a sum over windows if it is depthwise, and
//! otherwise a matmul of the kernel with the input's windows (im2col).

mod depthwise;
mod windows;

use std::ops::Range;

use ferrox_ir::{Builder, Convolution, Dims, Literal, Op, PadAxis};
use ferrox_ir::{Value, WindowAxis, other_axes};
use itertools::chain;
use smallvec::smallvec;

use crate::Options;
use crate::shorthand::{Shorthand, product};

/// Each phase is a matmul of its own, to be compiled.
const MOST_PHASES: usize = 32;

#[derive(Clone, Copy)]
struct Limits {
    /// The size of a matrix of windows that may be stored.
    window_bytes: usize,
    /// The multiplications from which it pays to skip those by an input's inserted zeros.
    phased_work: usize,
}

pub(crate) fn expand(b: &mut Builder, spec: &Convolution, input: Value, kernel: Value, options: &Options) -> Value {
    // On a GPU, a matmul with very few columns reads the windows where they lie, even without tensor cores.
    let reads_windows =
        options.reads_windows.is_some_and(|test| test(spec, [input, kernel].map(|array| b.element(array))));
    let is_stored =
        options.few_threads || !reads_windows && b.ty(kernel).dims[spec.kernel_layout[0]] > 2 * groups(spec);
    let window_bytes = match options.few_threads {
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
    let has_many_phases = |axis: &WindowAxis| {
        axis.padding.interior > 0
            && (axis.stride, axis.dilation) == (1, 1)
            && work >= limits.phased_work
            && (axis.size.is_multiple_of(axis.padding.interior + 1) || !pays(axis))
    };
    if let Some(index) = spec.window.iter().position(has_many_phases) {
        return phases_as_features(b, spec, operands, index, limits, most_phases);
    }
    let Some(index) = spec.window.iter().position(|axis| axis.padding.interior > 0 && pays(axis)) else {
        let (spec, input) = without_padding(b, spec, input, &dims);
        let operands = [input, kernel];
        return depthwise::expand(b, &spec, operands).unwrap_or_else(|| windows::in_pieces(b, &spec, operands, limits));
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

/// Takes the phases of one axis as the output features of a convolution, and then interleaves those.
///
/// Unless the stride divides the kernel, the first phases have one more tap than the others. Each kind then has its own
/// convolution, because a zero that lengthened the kernel would turn an infinite input into NaN.
fn phases_as_features(
    b: &mut Builder,
    spec: &Convolution,
    operands: [Value; 2],
    index: usize,
    limits: Limits,
    most_phases: usize,
) -> Value {
    let ([input, kernel], dims) = (operands, result_dims(b, spec, operands));
    let WindowAxis { size, padding, .. } = spec.window[index];
    let (phases, most_taps) = (padding.interior + 1, size.div_ceil(padding.interior + 1));
    let [kernel_features, tap_axis] = [0, 2 + index].map(|role| spec.kernel_layout[role]);
    let (unread, missing) = (b.zero(b.element(kernel)), most_taps * phases - size);
    let lengthened = b.pad_axis(kernel, unread, tap_axis, missing, 0);
    let split = b.split_axis(lengthened, tap_axis, &[most_taps, phases]);
    let split = b.op(Op::Reverse(smallvec![tap_axis + 1]), &[split]);

    // The result is a part of the full convolution, which has every position at which a tap meets the input.
    let [feature_axis, position_axis] = [1, 2 + index].map(|role| spec.output_layout[role]);
    let (first, count) = (size as i64 - 1 - padding.low, dims[position_axis]);
    let (first_frame, skipped) = (first.div_euclid(phases as i64), first.rem_euclid(phases as i64) as usize);
    let frames = (skipped + count).div_ceil(phases);
    // A phase comes before the features, unless those are in groups.
    let is_after = groups(spec) > 1;
    let convolve = |(own, taps): (Range<usize>, usize)| {
        let (low, mut kernel_dims) = (taps as i64 - 1 - first_frame, b.dims(kernel));
        let part = b.slice_axis(split, tap_axis + 1, own.start, own.end);
        let part = b.slice_axis(part, tap_axis, most_taps - taps, most_taps);
        let by_phase =
            moved_beside(b, part, tap_axis + 1, kernel_features + usize::from(kernel_features > tap_axis), is_after);
        (kernel_dims[kernel_features], kernel_dims[tap_axis]) = (kernel_dims[kernel_features] * own.len(), taps);
        let kernel = b.reshape(by_phase, &kernel_dims);
        let high = (frames + taps - 1) as i64 - low - b.ty(input).dims[spec.input_layout[2 + index]] as i64;
        let mut part = spec.clone();
        part.window[index] = WindowAxis { padding: PadAxis { low, high, interior: 0 }, ..WindowAxis::sliding(taps) };
        let result = by_phases(b, &part, [input, kernel], limits, most_phases);
        let parted = if is_after { [dims[feature_axis], own.len()] } else { [own.len(), dims[feature_axis]] };
        b.split_axis(result, feature_axis, &parted)
    };
    let kinds = [(0..phases - missing, most_taps), (phases - missing..phases, most_taps - 1)];
    let parts: Vec<_> = kinds.into_iter().filter(|(own, taps)| own.len() * taps > 0).map(convolve).collect();
    let (phase_axis, zero) = (feature_axis + usize::from(is_after), b.zero(spec.result));
    let with_taps = b.concatenate(&parts, phase_axis);
    let by_phase = b.pad_axis(with_taps, zero, phase_axis, 0, phases.saturating_sub(size));

    let beside = position_axis + usize::from(position_axis > feature_axis);
    let (interleaved, mut all) = (moved_beside(b, by_phase, phase_axis, beside, true), dims);
    all[position_axis] = frames * phases;
    let whole = b.reshape(interleaved, &all);
    b.slice_axis(whole, position_axis, skipped, skipped + count)
}

/// The array with one `axis` moved to just before its `neighbour`, or just after it.
fn moved_beside(b: &mut Builder, array: Value, axis: usize, neighbour: usize, is_after: bool) -> Value {
    let mut order = other_axes(b.ty(array).rank(), &[&[axis]]);
    order.insert(neighbour - usize::from(neighbour > axis) + usize::from(is_after), axis);
    b.transpose(array, &order)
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

#[cfg(test)]
mod tests {
    use ferrox_interp::evaluate;
    use ferrox_ir::{ElementType, Precision, TensorType};
    use itertools::Itertools;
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
                let parts =
                    by_phases(&mut b, &spec, [operands[0], operands[1]], limits, [MOST_PHASES, 1][seed as usize % 2]);
                let equal = b.compare(ferrox_ir::Direction::Eq, whole, parts);
                let equal = evaluate(&b.finish(&[equal]), &arguments).unwrap().remove(0);
                assert!((0..equal.ty().count()).all(|at| equal.bits_at(at) == 1), "{spec:?}");
            }
        }
    }
}
