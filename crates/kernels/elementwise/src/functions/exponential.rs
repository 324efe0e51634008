//! Exponentials, and the sigmoids made of them.

use std::f64::consts;

use ferrox_kernel_ir::Unary;

use super::division::reciprocal;
use super::polynomial::{EXP, TANH};
use super::{LN_2, LOG2_E, rounder};
use crate::term::{Term, power_of_two};

/// Beyond this, `exp` overflows and `exp` of the negation is zero.
pub fn exp_limit(x: Term) -> f64 {
    x.by_type(105.0, 750.0)
}

/// By selects, which a CPU does faster than the `Min` and `Max` that keep NaNs.
fn clamp(x: Term, least: f64, greatest: f64) -> Term {
    x.unless(x.lt(least), least).unless(x.gt(greatest), greatest)
}

/// `e^(high + low) - 1 - high`, for a reduced argument.
fn tail<'a>(high: Term<'a>, low: Term<'a>) -> Term<'a> {
    let r = high + low;
    (r * r).fma(EXP.at(r), low)
}

/// `2^(n + offset)`, where `rounded` is `n` plus the [`rounder`].
fn exp2_of_rounded(rounded: Term, offset: i64) -> Term {
    ((rounded.bits() + (rounded.bias() + offset)) << rounded.mantissa_bits()).as_float()
}

/// `2^n * e^(high + low)`. The power is applied in two halves, since it may be beyond the range of a float.
fn reconstruct<'a>(rounded: Term<'a>, high: Term<'a>, low: Term<'a>) -> Term<'a> {
    let half = (rounded.bits() >> 1).as_float();
    let other_half = (rounded.bits() - half.bits()).as_float();
    (high + tail(high, low) + 1.0) * exp2_of_rounded(half, 0) * exp2_of_rounded(other_half, 0)
}

/// `e^(x + extra)` by polynomial, where `extra` is a few ulps of `x` at most.
pub fn precise_exp<'a>(x: Term<'a>, extra: Option<Term<'a>>) -> Term<'a> {
    // A product that underflows stalls a CPU for a hundred cycles, and a masked softmax is full of them.
    let vanishes = x.lt(-exp_limit(x));
    let x = x.unless(vanishes, 0.0).unless(x.gt(exp_limit(x)), exp_limit(x));
    let (ln2_high, ln2_low) = LN_2.parts(x);
    let rounded = x.fma(consts::LOG2_E, rounder(x));
    let n = rounded - rounder(x);
    let low = extra.map_or(n * -ln2_low, |extra| n.fma(-ln2_low, extra));
    reconstruct(rounded, n.fma(-ln2_high, x), low).unless(vanishes, 0.0)
}

/// `e^x` by the special function unit. It may be told that `x` is not positive.
fn fast_exp(x: Term, may_be_positive: bool) -> Term {
    // The sum's low bits are the biased exponent of 2^n. Where that is clamped, the fraction takes the excess.
    let (log2e_high, log2e_low) = LOG2_E.parts(x);
    let biased_zero = rounder(x) + 127.0;
    let encoded = |n: f64| x.like(biased_zero + n).bits();
    let mut biased = x.fma(log2e_high, biased_zero).bits().max(encoded(-126.0));
    if may_be_positive {
        biased = biased.min(encoded(127.0));
    }
    let fraction = x.fma(log2e_low, x.fma(log2e_high, x.like(biased_zero) - biased.as_float()));
    fraction.unary(Unary::Exp2Approx) * (biased << 23).as_float()
}

pub fn exp(x: Term) -> Term {
    if x.has_special_functions() { fast_exp(x, true) } else { precise_exp(x, None) }
}

/// Squaring yields the subnormals that the special function unit would flush.
pub fn coarse_exp(x: Term) -> Term {
    let root = (x * (consts::LOG2_E / 2.0)).unary(Unary::Exp2Approx);
    root * root
}

pub fn exp2(x: Term) -> Term {
    if x.has_special_functions() {
        let is_tiny = x.lt(-126.0);
        let power = x.unless(is_tiny, x + 32.0).unary(Unary::Exp2Approx);
        return power.unless(is_tiny, power * power_of_two(-32));
    }
    let limit = exp_limit(x) * consts::LOG2_E;
    let x = clamp(x, -limit, limit);
    let (ln2_high, ln2_low) = LN_2.parts(x);
    let rounded = x + rounder(x);
    let fraction = x - (rounded - rounder(x));
    let high = fraction * ln2_high;
    reconstruct(rounded, high, fraction.fma(ln2_low, fraction.fma(ln2_high, -high)))
}

pub fn expm1(x: Term) -> Term {
    let clamped = clamp(x, -40.0, x.by_type(89.0, 710.0));
    let (ln2_high, ln2_low) = LN_2.parts(x);
    // Leaving a little more unreduced avoids the worst cancellation.
    let rounded = clamped.fma(consts::LOG2_E, rounder(x)).unless(x.abs().lt(0.41), rounder(x));
    let n = rounded - rounder(x);
    let high = n.fma(-ln2_high, clamped);
    // Half of the result, since 2^n may overflow where the result does not.
    let scale = exp2_of_rounded(rounded, -1);
    let half = scale.fma(tail(high, n * -ln2_low), scale.fma(high, scale - 0.5));
    (half + half).unless(x.abs().lt(power_of_two(-60)), x)
}

pub fn logistic(x: Term) -> Term {
    let small = if x.has_special_functions() { fast_exp(-x.abs(), false) } else { precise_exp(-x.abs(), None) };
    let numerator = small.unless(x.ge(0.0), 1.0);
    let inverse = reciprocal(small + 1.0);
    let estimate = numerator * inverse;
    (-estimate).fma(small, numerator - estimate).fma(inverse, estimate)
}

/// Scaling the denominator down yields the subnormals that the special function unit would flush.
pub fn coarse_logistic(x: Term) -> Term {
    /// Enough for every subnormal of bf16, which has seven binades of them.
    const SHIFT: i64 = 8;
    let scaled_exp = x.fma(-consts::LOG2_E, -SHIFT as f64).unary(Unary::Exp2Approx);
    reciprocal(scaled_exp + power_of_two(-SHIFT)) * power_of_two(-SHIFT)
}

/// `1 - 2 / (e^2x + 1)`, which cancels near zero.
fn tanh_of_large(x: Term) -> Term {
    let growth = match x.has_special_functions() {
        true => (x * (2.0 * consts::LOG2_E)).unary(Unary::Exp2Approx),
        false => precise_exp(x + x, None),
    };
    reciprocal(growth + 1.0).fma(-2.0, 1.0)
}

pub fn tanh(x: Term) -> Term {
    let (size, square) = (x.abs(), x * x);
    let near_zero = (TANH.at(square) * square).fma(size, size);
    tanh_of_large(size).unless(size.lt(0.75), near_zero).copy_sign(x)
}

pub fn coarse_tanh(x: Term) -> Term {
    x.unary(Unary::TanhApprox)
}
