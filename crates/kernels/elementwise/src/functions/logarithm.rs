//! Logarithms.

use std::f64::consts::FRAC_1_SQRT_2;

use ferrox_kernel_ir::Unary;

use super::division::reciprocal;
use super::polynomial::{ATANH, LOG, horner};
use super::{LN_2, LOG2_E, TWELFTH};
use crate::term::{Term, power_of_two};

/// A number as `2^exponent * (1 + fraction)`, where the second factor is within `sqrt(2)` times 1.
struct Reduced<'a> {
    /// The number, scaled up if it is subnormal.
    normal: Term<'a>,
    exponent: Term<'a>,
    fraction: Term<'a>,
}

/// What to subtract from the encoding of a normal `x` to bring it near 1.
fn exponent_field(x: Term) -> Term {
    (x.bits() - x.like(FRAC_1_SQRT_2).bits()) & (-1 << x.mantissa_bits())
}

/// The exponent in `field`, plus `offset`.
fn exponent_of<'a>(field: Term<'a>, offset: Term<'a>) -> Term<'a> {
    field.convert(offset.ty(), true).fma(power_of_two(-offset.mantissa_bits()), offset)
}

/// A normal number, and the power of two that it must be multiplied by to give `x`.
fn normalise(x: Term) -> (Term, Term) {
    let (is_tiny, shift) = (x.lt(x.least_normal()), x.mantissa_bits());
    (x.unless(is_tiny, x * power_of_two(shift)), x.like(0.0).unless(is_tiny, -shift as f64))
}

impl<'a> Reduced<'a> {
    fn new(x: Term<'a>) -> Self {
        let (normal, offset) = normalise(x);
        let field = exponent_field(normal);
        Self { normal, exponent: exponent_of(field, offset), fraction: (normal.bits() - field).as_float() - 1.0 }
    }

    /// `ln(1 + fraction) - fraction`.
    fn tail(&self) -> Term<'a> {
        let f = self.fraction;
        if f.is_single() {
            return horner(LOG, f) * f * f;
        }
        // The logarithm is 2 atanh(u / 2), and u = f - u f / 2.
        let u = (f + f) / (f + 2.0);
        let square = u * u;
        u * square.fma(square.fma(ATANH.at(square), TWELFTH.0), f * -0.5)
    }

    fn log(&self) -> Term<'a> {
        let (ln2_high, ln2_low) = LN_2.parts(self.normal);
        self.or_special(self.exponent.fma(ln2_high, self.fraction + self.exponent.fma(ln2_low, self.tail())))
    }

    /// `logarithm` if the number is positive and finite; else its logarithm in every base.
    fn or_special(&self, logarithm: Term<'a>) -> Term<'a> {
        let x = self.normal;
        let special = match x.has_special_functions() {
            true => x.unary(Unary::Log2Approx),
            false => x.unless(x.lt(0.0), f64::NAN).unless(x.eq(0.0), f64::NEG_INFINITY),
        };
        special.unless(x.gt(0.0) & x.lt(f64::INFINITY), logarithm)
    }
}

pub fn log(x: Term) -> Term {
    Reduced::new(x).log()
}

pub fn log2(x: Term) -> Term {
    let reduced = Reduced::new(x);
    let (f, (log2e_high, log2e_low)) = (reduced.fraction, LOG2_E.parts(x));
    reduced.or_special(reduced.exponent + f.fma(log2e_high, f.fma(log2e_low, reduced.tail() * log2e_high)))
}

pub fn coarse_log2(x: Term) -> Term {
    let (normal, offset) = normalise(x);
    normal.unary(Unary::Log2Approx) + offset
}

pub fn log1p(x: Term) -> Term {
    // The fraction is x / 2^e + (1 / 2^e - 1), which keeps the digits of x that the sum rounds away.
    let normal = x + 1.0;
    let field = exponent_field(normal);
    let fraction = (x.bits() - field).as_float() + (x.like(4.0).bits() - field).as_float().fma(0.25, -1.0);
    Reduced { normal, exponent: exponent_of(field, x.like(0.0)), fraction }.log().copy_sign(x)
}

/// The natural logarithm as a sum of two floats, good to about ten bits more than one of them holds.
pub fn extended_log(x: Term) -> (Term, Term) {
    let reduced = Reduced::new(x);
    let f = reduced.fraction;

    // ln(1 + f) = u + u^3 k, where u = 2 f / (2 + f) and k is a little over 1 / 12.
    let inverse = reciprocal(f.fma(0.5, 1.0));
    let u = f * inverse;
    let u_low = (f * -0.5).fma(u, f - u) * inverse;
    let square = u * u;
    let cube = square * u;
    let cube_low = u.fma(u, -square).fma(u, square.fma(u, -cube));
    let (twelfth_high, twelfth_low) = TWELFTH.parts(x);
    let (k, k_low) = two_sum(x.like(twelfth_high), square.fma(ATANH.at(square), twelfth_low));
    let term = cube * k;
    let term_low = cube_low.fma(k, cube.fma(k_low, cube.fma(k, -term)));
    let (near, near_low) = two_sum(u, term);
    let slope = square.fma(square.fma(0.0625, 0.25), 1.0);
    let low = u_low.fma(slope, near_low + term_low);

    let (exponent, (ln2_high, ln2_low)) = (reduced.exponent, LN_2.parts(x));
    let high = exponent.fma(ln2_high, near);
    (reduced.or_special(high), exponent.fma(ln2_high, -high) + near + exponent.fma(ln2_low, low))
}

/// The rounded sum, and its error.
fn two_sum<'a>(larger: Term<'a>, smaller: Term<'a>) -> (Term<'a>, Term<'a>) {
    let sum = larger + smaller;
    (sum, larger - sum + smaller)
}
