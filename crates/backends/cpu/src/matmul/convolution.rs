//! A convolution or one of its gradients, as a few matmuls.
//!
//! Places that meet the same taps form a **region**: the interior, an edge, a corner, or in the gradient of a strided
//! layer one phase of those. Each is one matmul whose matrices walk the arrays, so that no window is stored and no
//! padding is multiplied.

use std::iter::once;

use ferrox_ir::{ComputedArray, Correlation, WindowAxis, row_major_strides};

use super::microkernels::Microkernels;
use super::partition::{Batch, TASK_WORK, in_parallel};
use super::problem::Matmul;
use super::vector::Element;
use super::walk::{Matrix, Walk};

const INPUT: usize = 0;
const KERNEL: usize = 1;
const OUTPUT: usize = 2;

/// A region along one axis. Each triple holds an index of the input, the kernel and the output, or their steps.
#[derive(Clone, Copy)]
struct Span {
    first: [isize; 3],
    places: usize,
    place_step: [isize; 3],
    taps: usize,
    tap_step: [isize; 3],
}

/// # Safety
///
/// The arrays, each given as one row, are the operands and the result of the correlation's signature. No one else uses
/// the result, and the processor can run the microkernels.
pub unsafe fn compute<E: Element>(
    correlation: &Correlation,
    arrays: [Matrix<E>; 3],
    microkernels: &'static Microkernels<E>,
) {
    let (&Correlation { computed, batch, groups, inputs, outputs, .. }, dims) = (correlation, correlation.dims());
    let (result, mut arrays) = (arrays[2], arrays);
    arrays[computed as usize..].rotate_right(1);
    let strides = dims.each_ref().map(|dims| row_major_strides(dims));
    let along = |(index, axis)| spans(computed, axis, dims[INPUT][index + 1], dims[OUTPUT][index + 1]);
    let mut axes: Vec<Vec<Span>> = correlation.window.iter().enumerate().map(along).collect();
    if computed == ComputedArray::Kernel || axes.iter().flatten().any(|span| span.taps == 0) {
        // SAFETY: the row is the result, and a float of zero bits is zero.
        unsafe { result.start.write_bytes(0, result.columns.count()) };
        axes.iter_mut().for_each(|spans| spans.retain(|span| span.taps > 0));
    }

    let region = |mut index: usize| {
        let next = |spans: &Vec<Span>| {
            let span = spans[index % spans.len()];
            index /= spans.len();
            span
        };
        let spans: Vec<Span> = axes.iter().map(next).collect();
        let spatial = |array: usize| spans.iter().zip(strides[array][1..].iter().map(|&stride| stride as isize));
        let places = |array: usize| {
            let places = spatial(array).map(move |(span, stride)| (span.places, span.place_step[array] * stride));
            Walk::new(once((batch, strides[array][0] as isize)).chain(places))
        };
        let taps = |array: usize, features: usize, feature_stride: usize| {
            let taps = spatial(array).map(move |(span, stride)| (span.taps, span.tap_step[array] * stride));
            Walk::new(taps.chain([(features, feature_stride as isize)]))
        };
        let matrix = |array: usize, rows, columns| {
            let offset = spatial(array).map(|(span, stride)| span.first[array] * stride).sum::<isize>();
            Matrix { rows, columns, ..arrays[array].moved(offset as usize) }
        };
        let filter = strides[KERNEL][0];
        let windows = matrix(INPUT, places(INPUT), taps(INPUT, inputs, 1));
        let kernel = matrix(KERNEL, Walk::line(outputs, filter), taps(KERNEL, inputs, 1));
        let output = matrix(OUTPUT, places(OUTPUT), Walk::line(outputs, 1));
        let (parts, [lhs, rhs, result]) = match computed {
            ComputedArray::Output => ([INPUT, KERNEL, OUTPUT], [windows, kernel.transposed(), output]),
            ComputedArray::Kernel => ([OUTPUT, INPUT, KERNEL], [output.transposed(), windows, kernel]),
            ComputedArray::Input => {
                let lhs = Matrix { columns: taps(OUTPUT, outputs, 1), ..output };
                let rhs = matrix(KERNEL, taps(KERNEL, outputs, filter), Walk::line(inputs, 1));
                ([OUTPUT, KERNEL, INPUT], [lhs, rhs, Matrix { columns: Walk::line(inputs, 1), ..windows }])
            }
        };
        let accumulates = computed == ComputedArray::Kernel;
        let matmul = Matmul { lhs, rhs, result, accumulates, lhs_microkernels: microkernels, microkernels };
        // SAFETY: a span ties only indices that are within the arrays. Regions that run together write different places.
        unsafe { matmul.compute(Batch(groups, parts.map(|array| [inputs, outputs * filter, outputs][array])), true) }
    };
    let regions = axes.iter().map(Vec::len).product();
    let work = dims[OUTPUT].iter().fold(strides[KERNEL][0], |work, &size| work.saturating_mul(size));
    if computed == ComputedArray::Kernel || work < 2 * TASK_WORK {
        (0..regions).for_each(region)
    } else {
        in_parallel(regions, 1, &region)
    }
}

/// Cuts the input's places into spans if it is the array being computed, and otherwise the output's.
fn spans(computed: ComputedArray, axis: &WindowAxis, size: usize, positions: usize) -> Vec<Span> {
    let [size, positions, taps, stride, dilation] =
        [size, positions, axis.size, axis.stride, axis.dilation].map(|count| count as isize);
    let low = axis.padding.low as isize;
    // The taps whose distance from the window's start is within these bounds.
    let between =
        |least: isize, most: isize| -(-least.max(0)).div_euclid(dilation)..taps.min(most.div_euclid(dilation) + 1);
    let mut spans: Vec<Span> = Vec::new();
    let mut push = |first: [isize; 3], taps: usize, tap_step| match spans.last_mut() {
        Some(last)
            if (last.taps, last.first[KERNEL]) == (taps, first[KERNEL])
                && last.first[INPUT] + last.places as isize * stride == first[INPUT] =>
        {
            last.places += 1
        }
        _ => spans.push(Span { first, places: 1, place_step: [stride, 0, 1], taps, tap_step }),
    };
    if computed == ComputedArray::Input {
        let period = (1..stride).find(|count| count * dilation % stride == 0).unwrap_or(stride);
        for place in (0..stride.min(size)).flat_map(|phase| (phase..size).step_by(stride as usize)) {
            let near = between(place + low - (positions - 1) * stride, place + low);
            let tap = near.clone().find(|tap| (place + low - tap * dilation) % stride == 0).unwrap_or(taps);
            let count = (tap..near.end).len().div_ceil(period as usize);
            let tap_step = [0, period, -period * dilation / stride];
            push([place, tap, (place + low - tap * dilation) / stride], count, tap_step);
        }
    } else {
        for position in 0..positions {
            let start = position * stride - low;
            let met = between(-start, size - 1 - start);
            push([start + met.start * dilation, met.start, position], met.len(), [dilation, 1, 0]);
        }
    }
    spans
}
