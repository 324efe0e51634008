//! Powers of floats.

use ferrox_kernel_ir::Unary;

use super::division::divide;
use super::exponential::{coarse_exp, exp_limit, exp2, precise_exp};
use super::logarithm::{extended_log, log};
use super::root::{rsqrt, sqrt};
use crate::term::Term;

pub fn pow<'a>(base: Term<'a>, exponent: Term<'a>, coarse: bool) -> Term<'a> {
    // Powers differ from roots at -0 and at negative infinity.
    let radicand = || (base + 0.0).unless(base.eq(f64::NEG_INFINITY), f64::INFINITY);
    match (base.known_float(), exponent.known_float()) {
        (_, Some(0.0)) => base.like(1.0),
        (_, Some(1.0)) => base,
        (_, Some(2.0)) => base * base,
        (_, Some(3.0)) => base * base * base,
        (_, Some(-1.0)) => divide(base.like(1.0), base),
        (_, Some(0.5)) => sqrt(radicand()),
        (_, Some(-0.5)) => rsqrt(radicand()),
        (Some(2.0), _) => exp2(exponent),
        (Some(known), _) if known > 0.0 => unsigned_pow(base, exponent, coarse),
        _ => with_sign(unsigned_pow(base.abs(), exponent, coarse), base, exponent),
    }
}

fn unsigned_pow<'a>(base: Term<'a>, exponent: Term<'a>, coarse: bool) -> Term<'a> {
    let power = if coarse {
        coarse_exp(exponent * log(base))
    } else {
        let (high, low) = extended_log(base);
        let product = exponent * high;
        let error = exponent.fma(low, exponent.fma(high, -product));
        precise_exp(product, Some(base.like(0.0).unless(product.abs().lt(exp_limit(base)), error)))
    };
    power.unless(base.eq(1.0) | exponent.eq(0.0), 1.0)
}

fn with_sign<'a>(size: Term<'a>, base: Term<'a>, exponent: Term<'a>) -> Term<'a> {
    let is_fraction = |x: Term<'a>| x.unary(Unary::Trunc).ne(x);
    let is_odd = !is_fraction(exponent) & is_fraction(exponent * 0.5);
    let is_complex = base.lt(0.0) & base.gt(f64::NEG_INFINITY) & is_fraction(exponent);
    size.unless(is_odd, size.copy_sign(base)).unless(is_complex, f64::NAN)
}
