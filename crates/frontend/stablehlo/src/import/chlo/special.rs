//! Error, gamma and Bessel functions of f32 and f64.
//!
//! For negative arguments the gamma family goes through a reflection, so near its zeros there the error is small only
//! in absolute terms.

use std::f64::consts::{PI, TAU};

use ferrox_ir::formula::Expr;

use super::idioms::Idioms;
use super::polynomials::*;

/// From here on the asymptotic series, with all of [`BERNOULLI`], are exact in f64.
const ASYMPTOTIC: u8 = 10;
/// From here on they are exact in f32, with so many terms.
const SINGLE_ASYMPTOTIC: (u8, usize) = (6, 4);

/// The Bernoulli numbers B2, B4, and so on.
const BERNOULLI: [f64; 9] = [
    1.0 / 6.0,
    -1.0 / 30.0,
    1.0 / 42.0,
    -1.0 / 30.0,
    5.0 / 66.0,
    -691.0 / 2730.0,
    7.0 / 6.0,
    -3617.0 / 510.0,
    43867.0 / 798.0,
];

/// The positive zero of digamma, as an f32 and the remainder.
const DIGAMMA_ROOT: (f64, f64) = (1.4616321325302124, 1.2438149938918909e-8);

/// Each Bernoulli number with its index.
fn bernoulli() -> impl DoubleEndedIterator<Item = (f64, f64)> + ExactSizeIterator {
    BERNOULLI.into_iter().enumerate().map(|(index, number)| (2.0 * (index + 1) as f64, number))
}

/// Where the asymptotic series of the gamma functions take over for the type of `x`, and their Bernoulli numbers.
fn asymptotic(x: Expr) -> (u8, impl DoubleEndedIterator<Item = (f64, f64)> + use<>) {
    let (least, terms) = if x.element().bits() == 64 { (ASYMPTOTIC, BERNOULLI.len()) } else { SINGLE_ASYMPTOTIC };
    (least, bernoulli().take(terms))
}

pub fn erf_inv(x: Expr) -> Expr {
    let w = -(-x).fma(x, 1.0).log();
    let ratio = (w.sqrt() - 4.5)
        .polynomial(&ERF_INV_TAIL)
        .unless(w.lt(9.0), (w.sqrt() - 2.5).polynomial(&ERF_INV_SHOULDER))
        .unless(w.lt(4.0), (w - 2.0).polynomial(&ERF_INV_CENTRE));
    x * ratio.unless(x.abs().eq(1.0), f64::INFINITY)
}

pub fn bessel_i1e(x: Expr) -> Expr {
    let size = x.abs();
    let near = ((size - 4.0) / (size + 4.0)).polynomial(&BESSEL_NEAR) * size / ((1.0 + size) * (1.0 + size).sqrt());
    let far = (24.0 / size - 1.0).polynomial(&BESSEL_FAR) / size.sqrt();
    far.unless(size.lt(12.0), near).odd_in(x)
}

pub fn lgamma(x: Expr) -> Expr {
    let is_reflected = x.lt(-0.5);
    let y = x.unless(is_reflected, -x);
    let (whole, fraction) = (y.round(), y - y.round());
    // The recurrence leads from 2 + fraction, where the polynomial holds, up or down to y.
    let (least, bernoulli) = asymptotic(x);
    let factors = (2..least).map(|step| (fraction + f64::from(step)).unless(whole.le(f64::from(step)), 1.0));
    let up = factors.reduce(|product, factor| product * factor).expect("there are steps");
    // No argument needs more than one of these logarithms.
    let is_near = y.lt(f64::from(least));
    let log = y.abs().unless(is_near & whole.ne(0.0), up).log();
    let near = fraction.fma(fraction.polynomial(&LGAMMA), log.unless(whole.lt(2.0), -fraction.log1p()));
    let near = near.unless(whole.eq(0.0), near - log);

    let inverse = 1.0 / y;
    let series = (inverse * inverse).horner(bernoulli.map(|(index, number)| number / (index * (index - 1.0))));
    let far = (y - 0.5).fma(log - 1.0, series.fma(inverse, 0.5 * TAU.ln() - 0.5));
    let direct = far.unless(is_near, near);
    let reflected = -(y * (PI * fraction.abs()).sin() / PI).log() - direct;
    direct.unless(is_reflected, reflected).unless(x.abs().eq(f64::INFINITY) | is_pole(x), f64::INFINITY)
}

pub fn digamma(x: Expr) -> Expr {
    let y = x.abs();
    let (whole, fraction) = (y.floor(), y - y.floor());
    let base = fraction + 1.0;
    let at_base = (base - DIGAMMA_ROOT.0 - DIGAMMA_ROOT.1) * (fraction - 0.5).polynomial(&DIGAMMA) / base;
    // The reciprocals of the recurrence are summed as one fraction, whose terms are all positive.
    let ((least, bernoulli), inverse) = (asymptotic(x), 1.0 / y);
    let (numerator, denominator) = (1..least - 1).fold((y.like(0.0), y.like(1.0)), |(numerator, denominator), step| {
        let (factor, is_past) = (fraction + f64::from(step), whole.le(f64::from(step)));
        (
            numerator.fma(factor, denominator).unless(is_past, numerator),
            (denominator * factor).unless(is_past, denominator),
        )
    });
    let near = at_base + (numerator / denominator).unless(y.lt(1.0), -inverse);

    let series = (inverse * inverse).horner(bernoulli.map(|(index, number)| number / index));
    let direct = (y.log() - series.fma(inverse, 0.5) * inverse).unless(y.lt(f64::from(least)), near);
    let reflected = (direct + inverse).unless(y.lt(1.0), at_base) - PI / (PI * (x - x.round())).tan();
    direct.unless(x.lt(0.0), reflected).unless(is_pole(x), f64::NAN)
}

/// Hurwitz's zeta function, by the Euler-Maclaurin formula.
pub fn zeta<'b>(s: Expr<'b>, q: Expr<'b>) -> Expr<'b> {
    let power = |base: Expr<'b>| base.pow(-s);
    let end = q + f64::from(ASYMPTOTIC);
    let corrections = bernoulli().rev().fold(s.like(0.0), |later, (index, number)| {
        let growth = (s + (index - 1.0)) * (s + index) / ((index + 1.0) * (index + 2.0) * (end * end));
        growth.fma(later, number)
    });
    let tail = power(end) * (end / (s - 1.0) + 0.5 + 0.5 * s / end * corrections);
    let tail = tail.unless(power(end).eq(0.0), 0.0);
    let sum = (0..ASYMPTOTIC).rev().fold(tail, |sum, step| sum + power(q + f64::from(step)));
    let at_pole = s.like(f64::NAN).unless(is_integer(0.5 * s), f64::INFINITY);
    sum.unless(is_pole(q), at_pole).unless(s.lt(1.0), f64::NAN).unless(s.eq(1.0), f64::INFINITY)
}

pub fn polygamma<'b>(n: Expr<'b>, x: Expr<'b>) -> Expr<'b> {
    let size = lgamma(n + 1.0).exp().round() * zeta(n + 1.0, x);
    let signed = size.unless(is_integer(0.5 * n), -size);
    signed.unless(n.eq(0.0), digamma(x)).unless(n.lt(0.0) | n.ne(n.floor()), f64::NAN)
}

fn is_integer(x: Expr) -> Expr {
    x.eq(x.floor())
}

fn is_pole(x: Expr) -> Expr {
    x.le(0.0) & is_integer(x)
}
