//! Quotients and remainders.
//!
//! On the GPU an IEEE division is long, and takes a slow path on zeros, so F32 uses the special function unit.

use ferrox_kernel_ir::Unary;

use crate::term::{Term, power_of_two};

/// To an ulp, where both `x` and the result are normal.
pub fn reciprocal(x: Term) -> Term {
    if x.has_special_functions() { x.unary(Unary::RecipApprox) } else { x.like(1.0) / x }
}

/// Exact where the quotient can be, and nearly always correctly rounded.
pub fn divide<'a>(x: Term<'a>, y: Term<'a>) -> Term<'a> {
    if let Some(quotient) = divide_by_constant(x, y) {
        return quotient;
    }
    if !x.has_special_functions() {
        return x / y;
    }
    let (x, y) = scale_for_reciprocal(x, y);
    let estimate = x * reciprocal(y);
    let corrected = (-y).fma(estimate, x).fma(reciprocal(y), estimate);
    // The correction turns infinities into NaNs, and may lose the sign of a zero.
    estimate.unless(corrected.abs().gt(0.0), corrected)
}

/// To 2 ulps.
pub fn coarse_divide<'a>(x: Term<'a>, y: Term<'a>) -> Term<'a> {
    if !x.has_special_functions() || y.known_bits().is_some() {
        return divide(x, y);
    }
    let (x, y) = scale_for_reciprocal(x, y);
    x * reciprocal(y)
}

/// Scales both alike, so that the divisor and its reciprocal are normal. The factor depends on the divisor alone.
fn scale_for_reciprocal<'a>(x: Term<'a>, y: Term<'a>) -> (Term<'a>, Term<'a>) {
    let (is_huge, is_tiny) = (y.abs().gt(power_of_two(126)), y.abs().lt(y.least_normal()));
    let scale = y.like(1.0).unless(is_huge, 0.25).unless(is_tiny, power_of_two(24));
    (x * scale, y * scale)
}

fn divide_by_constant<'a>(x: Term<'a>, y: Term<'a>) -> Option<Term<'a>> {
    let divisor = y.known_float().filter(|divisor| (power_of_two(-64)..power_of_two(64)).contains(&divisor.abs()))?;
    let inverse = 1.0 / divisor;
    if divisor.to_bits() << 12 == 0 {
        return Some(x * inverse);
    }
    // Truncation gives both parts of the reciprocal one sign, which keeps infinities and the signs of zeros.
    let high = f64::from_bits(inverse.to_bits() >> 29 << 29);
    x.has_special_functions().then(|| x.fma(high, x * (inverse - high)))
}

/// Exact. Each step takes away a multiple of the divisor, scaled so that a float holds the quotient.
pub fn remainder<'a>(x: Term<'a>, y: Term<'a>) -> Term<'a> {
    let (divisor, digits) = (y.abs(), x.mantissa_bits());
    let fraction_mask = (1 << digits) - 1;
    let normal = divisor.unless(divisor.lt(y.least_normal()), divisor * power_of_two(digits));
    let unit = ((normal.bits() & fraction_mask) | x.like(power_of_two(2 - digits)).bits()).as_float();
    let start = x.like(f64::NAN).unless(x.abs().lt(f64::INFINITY) & divisor.gt(0.0), x.abs());
    let [rest] = Term::iterate(
        [start],
        |[rest]| !divisor.le(rest),
        |[rest]| {
            let step = ((rest.bits() & !fraction_mask).as_float() * unit).max(divisor);
            let rest = (rest / step).unary(Unary::RoundEven).fma(-step, rest);
            [rest.unless(rest.lt(0.0), rest + step)]
        },
    );
    rest.copy_sign(x)
}
