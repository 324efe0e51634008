//! Expands the inverse trigonometric and hyperbolic functions, of real and complex numbers, into elementwise ops.

use std::f64::consts::LN_2;

use ferrox_ir::formula::Expr;

use super::idioms::Idioms;

/// From here on `x² + 1` is `x²`, even in f64.
const HUGE: f64 = (1 << 28) as f64;

pub fn asin(x: Expr) -> Expr {
    if !x.element().is_complex() {
        return x.atan2(((1.0 - x) * (1.0 + x)).sqrt());
    }
    let ((a, b), (c, d)) = roots(x);
    complex(x.real().atan2(a * c - b * d), asinh(a * d - b * c))
}

pub fn acos(x: Expr) -> Expr {
    if !x.element().is_complex() {
        return ((1.0 - x) * (1.0 + x)).sqrt().atan2(x);
    }
    let ((a, b), (c, d)) = roots(x);
    complex(2.0 * a.atan2(c), asinh(b * c - a * d))
}

pub fn atan(x: Expr) -> Expr {
    if x.element().is_complex() { rotated(atanh, x) } else { x.atan2(1.0) }
}

pub fn asinh(x: Expr) -> Expr {
    if x.element().is_complex() {
        return rotated(asin, x);
    }
    let size = x.abs();
    let moderate = (size + x * x / (1.0 + x.fma(x, 1.0).sqrt())).log1p();
    moderate.unless(size.gt(HUGE), size.log() + LN_2).odd_in(x)
}

pub fn acosh(x: Expr) -> Expr {
    if x.element().is_complex() {
        let ((a, b), (c, d)) = (shifted_root(x, -1.0), shifted_root(x, 1.0));
        return complex(asinh(a * c + b * d), 2.0 * b.atan2(c));
    }
    let moderate = (x - 1.0 + ((x - 1.0) * (x + 1.0)).sqrt()).log1p();
    moderate.unless(x.gt(HUGE), x.log() + LN_2).unless(x.lt(1.0), f64::NAN)
}

pub fn atanh(x: Expr) -> Expr {
    if !x.element().is_complex() {
        return (0.5 * (2.0 * x.abs() / (1.0 - x.abs())).log1p()).odd_in(x);
    }
    let (size, y) = (x.real().abs(), x.imag());
    let distance = complex(1.0 - size, y).abs();
    let real = 0.25 * (4.0 * (size / distance / distance)).log1p();
    complex(real.odd_in(x.real()), 0.5 * (2.0 * y).atan2((-y).fma(y, (1.0 - size) * (1.0 + size))))
}

pub fn sinh(x: Expr) -> Expr {
    if x.element().is_complex() {
        return complex(sinh(x.real()) * x.imag().cos(), cosh(x.real()) * x.imag().sin());
    }
    let growth = x.abs().expm1();
    without_overflow(0.5 * (growth + growth / (growth + 1.0)), x).odd_in(x)
}

pub fn cosh(x: Expr) -> Expr {
    if x.element().is_complex() {
        return complex(cosh(x.real()) * x.imag().cos(), sinh(x.real()) * x.imag().sin());
    }
    let power = x.abs().exp();
    without_overflow(0.5 * power + 0.5 / power, x)
}

pub fn square(x: Expr) -> Expr {
    if !x.element().is_complex() {
        return x * x;
    }
    let (real, imag) = (x.real(), x.imag());
    complex((real - imag) * (real + imag), 2.0 * (real * imag))
}

pub fn conj(x: Expr) -> Expr {
    if x.element().is_complex() { complex(x.real(), -x.imag()) } else { x }
}

/// `exp(|x|)` overflows a little sooner than half of it, which is all of sinh and cosh by then.
fn without_overflow<'b>(moderate: Expr<'b>, x: Expr<'b>) -> Expr<'b> {
    let root = (0.5 * x.abs()).exp();
    moderate.unless(x.abs().gt(80.0), 0.5 * root * root)
}

fn complex<'b>(real: Expr<'b>, imag: Expr<'b>) -> Expr<'b> {
    real.complex(imag)
}

/// `-i f(iz)`.
fn rotated<'b>(function: fn(Expr<'b>) -> Expr<'b>, z: Expr<'b>) -> Expr<'b> {
    let result = function(complex(-z.imag(), z.real()));
    complex(result.imag(), -result.real())
}

/// The parts of `sqrt(z + shift)`.
fn shifted_root(z: Expr, shift: f64) -> (Expr, Expr) {
    let root = complex(z.real() + shift, z.imag()).sqrt();
    (root.real(), root.imag())
}

/// The parts of `sqrt(1 - z)` and `sqrt(1 + z)`. Kahan's formulas combine them without cancellation, and get the
/// branch cuts right.
fn roots(z: Expr) -> ((Expr, Expr), (Expr, Expr)) {
    (shifted_root(-z, 1.0), shifted_root(z, 1.0))
}
