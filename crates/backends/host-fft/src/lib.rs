//! Fourier transforms on the host, by rustfft with the processor's vectors.
//!
//! That is generic and slow to compile, so nothing public here is generic, and this crate depends on no other of the
//! project. Threads share out lines in a way that their number does not change, so neither do the bits.

mod plans;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use num_complex::Complex;
use rayon::prelude::*;
use rustfft::{FftDirection, FftNum};

pub use self::plans::{forget_plans, kept_plan_bytes};

/// Fewer points than this take less time than waking a thread.
const TASK_POINTS: usize = 1 << 14;
/// Neighbouring columns that are transformed together, so that whole lines of the cache are used.
const STRIP: usize = 16;

/// A transform of each of the row-major arrays of `lengths` that lie one after another.
///
/// Complex numbers lie interleaved, and no inverse is scaled. A real signal has only the first half of its spectrum
/// along the last axis, and whatever in that no real signal could give is ignored.
#[derive(Clone, Copy, Debug)]
pub struct Transform<'a> {
    pub lengths: &'a [usize],
    pub real: bool,
    pub inverse: bool,
}

trait Real: FftNum + Pod {}

impl Real for f32 {}
impl Real for f64 {}

impl Transform<'_> {
    pub fn of_f32(self, input: &[f32], output: &mut [f32]) {
        self.of(input, output);
    }

    pub fn of_f64(self, input: &[f64], output: &mut [f64]) {
        self.of(input, output);
    }

    /// The most memory that a batch of transforms takes on `threads`, its plans included, if a real number has
    /// `real_bytes`.
    pub fn scratch_bytes(self, batch: usize, real_bytes: usize, threads: usize) -> usize {
        let (&last, outer) = self.lengths.split_last().expect("there is an axis");
        let (rows, point_bytes) = (batch * outer.iter().product::<usize>(), 2 * real_bytes);
        let mut width = if self.real { last / 2 + 1 } else { last };
        let spectrum = rows * width;

        // The axes are transformed in turn. A real row is also copied, since its plan overwrites what it reads.
        let each_row = plans::scratch_points(last) + if self.real { width } else { 0 };
        let mut busiest = threads.min(rows) * each_row * point_bytes;
        for &length in outer.iter().rev() {
            let strips = spectrum / (length * width) * width.div_ceil(STRIP);
            let each_strip = width.min(STRIP) * length + plans::scratch_points(length);
            let lists = strips * (size_of::<Vec<()>>() * 2 + length * size_of::<&[()]>());
            busiest = busiest.max(threads.min(strips) * each_strip * point_bytes + lists);
            width *= length;
        }
        let tables: usize = self.lengths.iter().map(|&length| plans::table_points(length)).sum();
        let copy = if self.real && self.inverse && !outer.is_empty() { spectrum } else { 0 };
        busiest + (tables + copy) * point_bytes
    }

    fn of<T: Real>(self, input: &[T], output: &mut [T]) {
        let (&last, outer) = self.lengths.split_last().expect("there is an axis");
        let direction = if self.inverse { FftDirection::Inverse } else { FftDirection::Forward };
        let half = last / 2 + 1;
        if !self.real {
            rows::<T>(cast_slice(input), cast_slice_mut(output), last, direction);
            columns::<T>(cast_slice_mut(output), outer, last, direction);
        } else if !self.inverse {
            rows_from_real(input, cast_slice_mut(output), last);
            columns::<T>(cast_slice_mut(output), outer, half, direction);
        } else if outer.is_empty() {
            rows_to_real(cast_slice(input), output, last);
        } else {
            let mut spectrum = cast_slice(input).to_vec();
            columns::<T>(&mut spectrum, outer, half, direction);
            rows_to_real(&spectrum, output, last);
        }
    }
}

/// Gives `work` runs of whole rows, which have `widths` in the input and the output.
fn share_rows<A: Sync, B: Send>(
    input: &[A],
    output: &mut [B],
    widths: [usize; 2],
    work: impl Fn(&[A], &mut [B]) + Sync,
) {
    let [read, written] = widths.map(|width| width * TASK_POINTS.div_ceil(widths[0]));
    input.par_chunks(read).zip(output.par_chunks_mut(written)).for_each(|(input, output)| work(input, output));
}

fn rows<T: Real>(input: &[Complex<T>], output: &mut [Complex<T>], length: usize, direction: FftDirection) {
    let plan = plans::complex(length, direction);
    share_rows(input, output, [length; 2], |input, output| {
        output.copy_from_slice(input);
        plan.process(output);
    });
}

fn rows_from_real<T: Real>(input: &[T], output: &mut [Complex<T>], length: usize) {
    let (plan, half) = (plans::from_real(length), length / 2 + 1);
    share_rows(input, output, [length, half], |input, output| {
        let (mut signal, mut scratch) = (plan.make_input_vec(), plan.make_scratch_vec());
        for (input, output) in input.chunks(length).zip(output.chunks_mut(half)) {
            signal.copy_from_slice(input);
            plan.process_with_scratch(&mut signal, output, &mut scratch).expect("the lengths are the plan's");
        }
    });
}

fn rows_to_real<T: Real>(input: &[Complex<T>], output: &mut [T], length: usize) {
    let (plan, half) = (plans::to_real(length), length / 2 + 1);
    share_rows(input, output, [half, length], |input, output| {
        let (mut spectrum, mut scratch) = (plan.make_input_vec(), plan.make_scratch_vec());
        for (input, output) in input.chunks(half).zip(output.chunks_mut(length)) {
            spectrum.copy_from_slice(input);
            spectrum[0].im = T::zero();
            if length.is_multiple_of(2) {
                spectrum[half - 1].im = T::zero();
            }
            plan.process_with_scratch(&mut spectrum, output, &mut scratch).expect("the spectrum is a real signal's");
        }
    });
}

/// Transforms the axes of `lengths`, the last of which has its neighbours `width` apart.
fn columns<T: Real>(points: &mut [Complex<T>], lengths: &[usize], mut width: usize, direction: FftDirection) {
    for &length in lengths.iter().rev() {
        let plan = plans::complex(length, direction);
        let transform = |(lines, scratch): &mut (Vec<_>, Vec<_>), mut strip: Vec<&mut [Complex<T>]>| {
            let zero = Complex::from(T::zero());
            lines.resize(strip[0].len() * length, zero);
            scratch.resize(plan.get_inplace_scratch_len(), zero);
            for (row, points) in strip.iter().enumerate() {
                points.iter().enumerate().for_each(|(column, &point)| lines[column * length + row] = point);
            }
            plan.process_with_scratch(lines, scratch);
            for (row, points) in strip.iter_mut().enumerate() {
                points.iter_mut().enumerate().for_each(|(column, point)| *point = lines[column * length + row]);
            }
        };
        let mut strips = Vec::new();
        for matrix in points.chunks_mut(length * width) {
            let first = strips.len();
            strips.resize_with(first + width.div_ceil(STRIP), || Vec::with_capacity(length));
            for row in matrix.chunks_mut(width) {
                strips[first..].iter_mut().zip(row.chunks_mut(STRIP)).for_each(|(strip, part)| strip.push(part));
            }
        }
        let fewest = TASK_POINTS.div_ceil(length * width.min(STRIP));
        strips.into_par_iter().with_min_len(fewest).for_each_init(Default::default, transform);
        width *= length;
    }
}
