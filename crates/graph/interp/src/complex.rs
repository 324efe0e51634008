//! Complex functions in f64, with C99's values at infinities.

use std::f64::consts::LN_2;

use ferrox_ir::{BinaryOp, UnaryOp};
use num_complex::{Complex64, c64};

pub(crate) fn unary(op: UnaryOp, z: Complex64) -> Complex64 {
    match op {
        UnaryOp::Abs => z.norm().into(),
        UnaryOp::Neg => -z,
        UnaryOp::Sign if z == Complex64::ZERO => z,
        UnaryOp::Sign => normalised(z).0 / normalised(z).0.norm(),
        UnaryOp::Sqrt => sqrt(z),
        UnaryOp::Rsqrt => divide(Complex64::ONE, sqrt(z)),
        UnaryOp::Cbrt => exp(log(z) / 3.0),
        UnaryOp::Exp => exp(z),
        UnaryOp::Exp2 => exp(z * LN_2),
        UnaryOp::Expm1 if z.re.abs() < 1.0 => {
            c64(libm::expm1(z.re) * libm::cos(z.im) - 2.0 * libm::sin(z.im / 2.0).powi(2), exp(z).im)
        }
        UnaryOp::Expm1 => exp(z) - 1.0,
        UnaryOp::Log => log(z),
        UnaryOp::Log2 => log(z) / LN_2,
        UnaryOp::Log1p if (0.5..2.0).contains(&(z + 1.0).norm()) => {
            c64(libm::log1p(sum_of_squares(z, 2.0 * z.re)) / 2.0, (z + 1.0).arg())
        }
        UnaryOp::Log1p => log(z + 1.0),
        UnaryOp::Logistic if z.re < 0.0 => divide(exp(z), exp(z) + 1.0),
        UnaryOp::Logistic => divide(Complex64::ONE, exp(-z) + 1.0),
        UnaryOp::Sin => c64(times(libm::sin(z.re), libm::cosh(z.im)), times(libm::sinh(z.im), libm::cos(z.re))),
        UnaryOp::Cos => {
            let (sin, sinh) = (libm::sin(z.re), libm::sinh(z.im));
            c64(libm::cos(z.re) * libm::cosh(z.im), -if sin == 0.0 { times(sin, sinh) } else { times(sinh, sin) })
        }
        UnaryOp::Tanh => tanh(z),
        UnaryOp::Tan => swapped(tanh(swapped(z))),
        _ => unreachable!("{} computes no complex number", op.name()),
    }
}

pub(crate) fn binary(op: BinaryOp, z: Complex64, w: Complex64) -> Complex64 {
    match op {
        BinaryOp::Add => z + w,
        BinaryOp::Sub => z - w,
        BinaryOp::Mul => z * w,
        BinaryOp::Div => divide(z, w),
        BinaryOp::Max if (z.re, z.im) > (w.re, w.im) || z.is_nan() => z,
        BinaryOp::Min if (z.re, z.im) < (w.re, w.im) || z.is_nan() => z,
        BinaryOp::Max | BinaryOp::Min => w,
        BinaryOp::Pow if w == Complex64::ZERO || z == Complex64::ONE => Complex64::ONE,
        BinaryOp::Pow if z == Complex64::ZERO && w.re > 0.0 => Complex64::ZERO,
        BinaryOp::Pow => {
            let log = log(z);
            exp(c64(w.re * log.re - w.im * log.im, times(log.im, w.re) + times(w.im, log.re)))
        }
        BinaryOp::Atan2 => {
            let log = log(divide(c64(w.re - z.im, w.im + z.re), sqrt(z * z + w * w)));
            c64(log.im, -log.re)
        }
        _ => unreachable!("{} takes no complex numbers", op.name()),
    }
}

fn swapped(z: Complex64) -> Complex64 {
    c64(z.im, z.re)
}

/// A product that is zero if `x` is, whatever `y` may be.
fn times(x: f64, y: f64) -> f64 {
    if x == 0.0 { x * 1f64.copysign(y) } else { x * y }
}

fn scaled(z: Complex64, exponent: i32) -> Complex64 {
    c64(libm::scalbn(z.re, exponent), libm::scalbn(z.im, exponent))
}

/// `z` as a number of about unit size and an even power of two.
fn normalised(z: Complex64) -> (Complex64, i32) {
    let exponent = libm::frexp(z.re.abs().max(z.im.abs())).1 & !1;
    (scaled(z, -exponent), exponent)
}

/// `|z|² + addend`, with the rounding error of every step added back.
fn sum_of_squares(z: Complex64, addend: f64) -> f64 {
    let (mut sum, mut error) = (addend, 0.0);
    for part in [z.re, z.im] {
        let (square, next) = (part * part, sum + part * part);
        error += part.mul_add(part, -square) + ((sum - (next - (next - sum))) + (square - (next - sum)));
        sum = next;
    }
    sum + error
}

fn divide(z: Complex64, w: Complex64) -> Complex64 {
    let infinite = |z: Complex64| z.re.is_infinite() || z.im.is_infinite();
    let unit = |x: f64| f64::from(x.is_infinite()).copysign(x);
    let direction = |z: Complex64| c64(unit(z.re), unit(z.im));
    if w == Complex64::ZERO {
        z * f64::INFINITY.copysign(w.re)
    } else if infinite(z) && w.is_finite() {
        direction(z) * w.conj() * f64::INFINITY
    } else if infinite(w) && z.is_finite() {
        normalised(z).0 * direction(w).conj() * 0.0
    } else {
        let ((z, up), (w, down)) = (normalised(z), normalised(w));
        scaled(z / w, up - down)
    }
}

fn sqrt(z: Complex64) -> Complex64 {
    if z.im.is_infinite() {
        return c64(f64::INFINITY, z.im);
    } else if z == Complex64::ZERO {
        return c64(0.0, z.im);
    }
    let (unit, exponent) = normalised(z);
    let greater = libm::scalbn(((unit.re.abs() + unit.norm()) / 2.0).sqrt(), exponent / 2);
    let lesser = z.im.abs() / (2.0 * greater);
    if z.re >= 0.0 { c64(greater, lesser.copysign(z.im)) } else { c64(lesser, greater.copysign(z.im)) }
}

fn log(z: Complex64) -> Complex64 {
    if (0.5..2.0).contains(&z.norm()) {
        return c64(libm::log1p(sum_of_squares(z, -1.0)) / 2.0, z.arg());
    }
    let (unit, exponent) = normalised(z);
    c64(libm::log(unit.norm()) + f64::from(exponent) * LN_2, z.arg())
}

fn exp(z: Complex64) -> Complex64 {
    let direction = c64(libm::cos(z.im), libm::sin(z.im));
    match z.re {
        _ if z.im == 0.0 => c64(libm::exp(z.re), z.im),
        f64::NEG_INFINITY if !z.im.is_finite() => Complex64::ZERO,
        f64::INFINITY if !z.im.is_finite() => c64(z.re, f64::NAN),
        700.0.. => direction * libm::exp(z.re / 2.0) * libm::exp(z.re / 2.0),
        _ => direction * libm::exp(z.re),
    }
}

fn tanh(z: Complex64) -> Complex64 {
    let (sin, cos) = (libm::sin(z.im), libm::cos(z.im));
    if z.re.abs() > 40.0 && (z.im.is_finite() || z.re.is_infinite()) {
        return c64(z.re.signum(), times(libm::exp(-2.0 * z.re.abs()), 4.0 * sin * cos));
    }
    let (sinh, cosh) = (libm::sinh(z.re), libm::cosh(z.re));
    let denominator = sinh * sinh + cos * cos;
    c64(sinh * cosh / denominator, if z.im == 0.0 { z.im } else { sin * cos / denominator })
}
