//! Short Fourier transforms within one thread's registers.

use ferrox_ir::root_of_unity;
use ferrox_kernel_ir::{Builder, Reg, Unary};
use itertools::Itertools;

/// The real and the imaginary part.
pub type Complex = [Reg; 2];

pub fn multiply(b: &mut Builder, [re, im]: Complex, [cos, sin]: Complex) -> Complex {
    let (cross, straight) = (b.mul(im, sin), b.mul(im, cos));
    let cross = b.unary(Unary::Neg, cross);
    [b.fma(re, cos, cross), b.fma(re, sin, straight)]
}

/// The forward transform, by decimation in time down to prime lengths.
pub fn transform(b: &mut Builder, points: &[Complex]) -> Vec<Complex> {
    let length = points.len();
    let Some(radix) = (2..length).find(|&factor| length.is_multiple_of(factor)) else { return of_prime(b, points) };
    let decimated = |first: usize| points[first..].iter().copied().step_by(radix).collect_vec();
    let parts = (0..radix).map(|first| transform(b, &decimated(first))).collect_vec();
    let mut results = points.to_vec();
    for frequency in 0..length / radix {
        let turned = (0..radix).map(|part| turn(b, parts[part][frequency], part * frequency, length)).collect_vec();
        for (result, point) in results[frequency..].iter_mut().step_by(length / radix).zip(of_prime(b, &turned)) {
            *result = point;
        }
    }
    results
}

/// Multiplies by a power of the forward transform's root of unity. A quarter turn needs no arithmetic.
fn turn(b: &mut Builder, [re, im]: Complex, power: usize, order: usize) -> Complex {
    match power {
        0 => [re, im],
        _ if 4 * power == order => [im, b.unary(Unary::Neg, re)],
        _ => {
            let [cos, sin] = root_of_unity(power, order);
            let factor = [cos, -sin].map(|part| b.float(b.ty(re), part));
            multiply(b, [re, im], factor)
        }
    }
}

/// Opposite points share their cosines and sines, and so do opposite frequencies.
fn of_prime(b: &mut Builder, points: &[Complex]) -> Vec<Complex> {
    let add = |b: &mut Builder, x: Complex, y: Complex| [0, 1].map(|part| b.add(x[part], y[part]));
    let sub = |b: &mut Builder, x: Complex, y: Complex| [0, 1].map(|part| b.sub(x[part], y[part]));
    if let [x, y] = *points {
        return vec![add(b, x, y), sub(b, x, y)];
    }
    let (length, ty, mut results) = (points.len(), b.ty(points[0][0]), points.to_vec());
    let opposites = (1..=length / 2).map(|at| (points[at], points[length - at]));
    let (sums, differences): (Vec<_>, Vec<_>) = opposites.map(|(x, y)| (add(b, x, y), sub(b, x, y))).unzip();
    results[0] = sums.iter().fold(points[0], |total, &sum| add(b, total, sum));
    for frequency in 1..=length / 2 {
        let (mut even, mut odd) = (points[0], None::<Complex>);
        for (at, (sum, difference)) in (1..).zip(sums.iter().zip(&differences)) {
            let [cos, sin] = root_of_unity(at * frequency, length).map(|part| b.float(ty, part));
            even = [0, 1].map(|part| b.fma(sum[part], cos, even[part]));
            odd = Some([0, 1].map(|part| match odd {
                Some(odd) => b.fma(difference[part], sin, odd[part]),
                None => b.mul(difference[part], sin),
            }));
        }
        let odd = odd.expect("an odd prime has opposite points");
        results[frequency] = [b.add(even[0], odd[1]), b.sub(even[1], odd[0])];
        results[length - frequency] = [b.sub(even[0], odd[1]), b.add(even[1], odd[0])];
    }
    results
}
