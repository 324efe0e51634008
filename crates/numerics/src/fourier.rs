//! Fourier transforms of row-major arrays of `lengths`, which lie one after another. No inverse is scaled.

use num_complex::Complex64;
use rustfft::{FftDirection, FftPlannerScalar};

pub fn fft(mut numbers: Vec<f64>, lengths: &[usize], inverse: bool) -> Vec<f64> {
    let direction = if inverse { FftDirection::Inverse } else { FftDirection::Forward };
    along_axes(bytemuck::cast_slice_mut(&mut numbers), lengths, 1, direction);
    numbers
}

/// Gives the first half of the spectrum along the last axis.
pub fn real_fft(numbers: &[f64], lengths: &[usize]) -> Vec<f64> {
    let (&last, outer) = lengths.split_last().expect("there is an axis");
    let mut whole: Vec<_> = numbers.iter().map(Complex64::from).collect();
    along_axes(&mut whole, &[last], 1, FftDirection::Forward);
    let mut half: Vec<_> = whole.chunks(last).flat_map(|row| &row[..=last / 2]).copied().collect();
    along_axes(&mut half, outer, last / 2 + 1, FftDirection::Forward);
    bytemuck::cast_slice(&half).to_vec()
}

pub fn inverse_real_fft(mut numbers: Vec<f64>, lengths: &[usize]) -> Vec<f64> {
    let (&last, outer) = lengths.split_last().expect("there is an axis");
    let half: &mut [Complex64] = bytemuck::cast_slice_mut(&mut numbers);
    along_axes(half, outer, last / 2 + 1, FftDirection::Inverse);
    let mirrored = |row: &[Complex64], at: usize| if at < row.len() { row[at] } else { row[last - at].conj() };
    let rows = half.chunks(last / 2 + 1);
    let mut whole: Vec<_> = rows.flat_map(|row| (0..last).map(move |at| mirrored(row, at))).collect();
    along_axes(&mut whole, &[last], 1, FftDirection::Inverse);
    whole.iter().map(|number| number.re).collect()
}

/// Transforms the axes of `lengths`, the last of which has its neighbours `stride` apart.
fn along_axes(numbers: &mut [Complex64], lengths: &[usize], mut stride: usize, direction: FftDirection) {
    let mut planner = FftPlannerScalar::new();
    for &length in lengths.iter().rev() {
        let plan = planner.plan_fft(length, direction);
        if stride == 1 {
            plan.process(numbers);
        } else {
            let mut lines = vec![Complex64::ZERO; length * stride];
            for block in numbers.chunks_mut(length * stride) {
                transpose(block, &mut lines, stride);
                plan.process(&mut lines);
                transpose(&lines, block, length);
            }
        }
        stride *= length;
    }
}

fn transpose(source: &[Complex64], destination: &mut [Complex64], width: usize) {
    for (column, line) in destination.chunks_mut(source.len() / width).enumerate() {
        line.iter_mut().zip(source[column..].iter().step_by(width)).for_each(|(to, from)| *to = *from);
    }
}
