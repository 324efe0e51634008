//! Evaluates Fourier transforms.

use std::f64::consts::TAU;

use ferrox_ir::{FftKind, Literal, TensorType, other_axes};
use itertools::Itertools;
use num_complex::Complex64;

use crate::array::{from_complex, offsets_along, to_complex};

pub(crate) fn fft(kind: FftKind, lengths: &[usize], operand: &Literal, result: &TensorType) -> Literal {
    if result.count() == 0 {
        return from_complex(result, []);
    }
    let inverse = matches!(kind, FftKind::Inverse | FftKind::RealInverse);
    let (ty, mut values) = (operand.ty(), to_complex(operand));
    let (last, length) = (ty.rank() - 1, lengths[lengths.len() - 1]);
    (ty.rank() - lengths.len()..last).for_each(|axis| transform_along(&mut values, ty, axis, inverse));
    let rows = values.chunks(ty.dims[last]).flat_map(|row| {
        // A real signal's spectrum is given by half: the rest mirrors it.
        let whole = (0..length).map(|k| row.get(k).copied().unwrap_or_else(|| row[length - k].conj())).collect_vec();
        transform(&whole, inverse).into_iter().take(result.dims[last])
    });
    from_complex(result, rows)
}

/// The parts of the forward transform along the middle axis.
pub(crate) fn dft(real: &Literal, imaginary: &Literal) -> Vec<Literal> {
    let ty = real.ty();
    let mut values = (0..ty.count()).map(|at| Complex64::new(real.f64_at(at), imaginary.f64_at(at))).collect_vec();
    transform_along(&mut values, ty, 1, false);
    let part = |of: fn(&Complex64) -> f64| Literal::from_f64(ty.clone(), values.iter().map(of));
    vec![part(|value| value.re), part(|value| value.im)]
}

fn transform_along(values: &mut [Complex64], ty: &TensorType, axis: usize, inverse: bool) {
    let steps = offsets_along(ty, &[axis]);
    for first in offsets_along(ty, &other_axes(ty.rank(), &[&[axis]])) {
        let line = transform(&steps.iter().map(|step| values[first + step]).collect_vec(), inverse);
        steps.iter().zip(line).for_each(|(step, value)| values[first + step] = value);
    }
}

fn transform(line: &[Complex64], inverse: bool) -> Vec<Complex64> {
    let (sign, divisor) = if inverse { (1.0, line.len() as f64) } else { (-1.0, 1.0) };
    cooley_tukey(line, sign).into_iter().map(|value| value / divisor).collect()
}

/// Splits by the least factor of the length, so a prime length is summed by the definition.
fn cooley_tukey(line: &[Complex64], sign: f64) -> Vec<Complex64> {
    let n = line.len();
    let Some(radix) = (2..=n).find(|&factor| n.is_multiple_of(factor)) else { return line.to_vec() };
    let roots = (0..n).map(|k| Complex64::cis(sign * TAU * k as f64 / n as f64)).collect_vec();
    let part = |first: usize| cooley_tukey(&line[first..].iter().copied().step_by(radix).collect_vec(), sign);
    let parts = (0..radix).map(part).collect_vec();
    (0..n).map(|k| parts.iter().enumerate().map(|(j, part)| part[k % part.len()] * roots[j * k % n]).sum()).collect()
}
