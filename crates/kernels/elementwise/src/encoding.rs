//! Work on the encodings of floats: to and from narrow formats, reduced precision and total order.

use ferrox_ir::{ElementType, FloatFormat, NonFinite};
use ferrox_kernel_ir::{Binary, Type, Unary};

use crate::form::{from_bits, to_bits};
use crate::integer::sign_extended;
use crate::term::{Term, power_of_two};

pub fn format_of(element: ElementType) -> FloatFormat {
    element.float_format().expect("the element is a float")
}

/// The value of a float in register form, as an F32 or, for f64, an F64.
pub fn widen(element: ElementType, x: Term) -> Term {
    match x.known_bits() {
        _ if x.ty().is_float() => x,
        Some(bits) => x.float(Type::F32, format_of(element).decode(bits)),
        None => as_f16(element, x).map_or_else(|| decode(format_of(element), x), |half| half.unary(Unary::DecodeF16)),
    }
}

/// The encoding of the f16 that has the value of `x`, if that takes one instruction at most.
pub fn as_f16(element: ElementType, x: Term) -> Option<Term> {
    match element {
        ElementType::F16 => Some(x),
        ElementType::F8E5M2 => Some(x << 8),
        ElementType::F8E4M3Fn if x.has_float8_conversions() => Some(x.unary(Unary::E4m3ToF16)),
        _ => None,
    }
}

/// The reverse of [`widen`], rounding to nearest even.
pub fn narrow(element: ElementType, x: Term) -> Term {
    match element {
        ElementType::F32 | ElementType::F64 => x,
        ElementType::Bf16 => x.unary(Unary::RoundToBf16),
        ElementType::F16 => x.unary(Unary::EncodeF16),
        ElementType::F8E4M3Fn if x.has_float8_conversions() => x.unary(Unary::EncodeE4m3),
        ElementType::F8E5M2 if x.has_float8_conversions() => x.unary(Unary::EncodeE5m2),
        ElementType::F8E8M0Fnu => encode_exponent(x),
        _ => encode(format_of(element), x),
    }
}

/// `nearest`, or where it is `inexact` the odd one of the true value's two neighbours, so that rounding it again
/// to a narrower type gives what rounding the true value would. It `overshoots` if it is further from zero.
pub fn round_to_odd<'a>(nearest: Term<'a>, inexact: Term<'a>, overshoots: Term<'a>) -> Term<'a> {
    let truncated = nearest.bits().unless(overshoots, nearest.bits() - 1);
    nearest.unless(inexact, (truncated | 1).as_float())
}

fn sign_and_magnitude(format: FloatFormat, bits: Term) -> (Term, Term) {
    (bits & format.sign_bit() as i64, bits & (format.sign_bit() - 1) as i64)
}

fn encodes_nan(format: FloatFormat, bits: Term) -> Term {
    let (_, magnitude) = sign_and_magnitude(format, bits);
    match format.non_finite {
        NonFinite::Ieee => magnitude.gt(format.max_finite() as i64 + 1),
        NonFinite::NanIsAllOnes => magnitude.eq(format.nan() as i64),
        NonFinite::NanIsNegativeZero => bits.eq(format.nan() as i64),
        NonFinite::Absent => bits.constant(Type::Pred, 0),
    }
}

fn decode(format: FloatFormat, bits: Term) -> Term {
    let (sign, magnitude) = sign_and_magnitude(format, bits);
    let aligned = (magnitude << i64::from(23 - format.mantissa_bits)).as_float();
    let mut value = match format.mantissa_bits {
        0 => aligned.max(power_of_two(-127)),
        _ => aligned * power_of_two(i64::from(127 - format.bias)),
    };
    if format.non_finite == NonFinite::Ieee {
        value = value.unless(magnitude.gt(format.max_finite() as i64), f64::INFINITY);
    }
    let sign = sign << i64::from(31 - format.sign_bit().ilog2());
    (value.unless(encodes_nan(format, bits), f64::NAN).bits() | sign).as_float()
}

/// `bits / 2^dropped`, to nearest even.
fn round_off(bits: Term, dropped: i64) -> Term {
    if dropped == 0 { bits } else { (bits + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped }
}

/// Joins a sign bit to a magnitude that may have overflowed.
fn assemble<'a>(format: FloatFormat, sign: Term<'a>, magnitude: Term<'a>) -> Term<'a> {
    // What an overflow becomes is encoded as the greatest finite value, or right after it.
    let bits = sign | magnitude.binary(Binary::MinUnsigned, format.encode(f64::INFINITY) as i64);
    if format.non_finite == NonFinite::NanIsNegativeZero { bits.unless(magnitude.eq(0), 0) } else { bits }
}

fn encode(format: FloatFormat, x: Term) -> Term {
    let (mantissa_bits, bias) = (i64::from(format.mantissa_bits), i64::from(format.bias));
    let normal = round_off(x.abs().bits(), 23 - mantissa_bits) - ((127 - bias) << mantissa_bits);
    // The last place of this number is worth the format's least subnormal, so adding it rounds to one of those.
    let anchor = x.like(power_of_two(24 - bias - mantissa_bits));
    let subnormal = (x.abs() + anchor).bits() - anchor.bits();
    let magnitude = normal.unless(x.abs().lt(power_of_two(1 - bias)), subnormal);
    let sign = x.bits() >> 31 << i64::from(format.sign_bit().ilog2());
    assemble(format, sign, magnitude).unless(x.is_nan(), sign | format.nan() as i64)
}

/// The format that is only an exponent, where all but the positive numbers are NaN.
fn encode_exponent(x: Term) -> Term {
    let exponent = ((x.bits() + (1 << 22)) >> 23).unless(x.lt(1.5 * power_of_two(-127)), 0);
    exponent.unless(!x.gt(0.0), 0xff)
}

pub fn reduce_precision(element: ElementType, x: Term, exponent_bits: u32, mantissa_bits: u32) -> Term {
    let (format, bits) = (format_of(element), to_bits(element, x));
    let (sign, magnitude) = sign_and_magnitude(format, bits);
    let dropped = i64::from(format.mantissa_bits.saturating_sub(mantissa_bits));
    let mut magnitude = round_off(magnitude, dropped) << dropped;
    if exponent_bits < format.exponent_bits {
        let bias = (1 << (exponent_bits - 1)) - 1;
        let encoded = |value| format.encode(value) as i64;
        magnitude = magnitude
            .unless(magnitude.ge(encoded(power_of_two(bias + 1))), encoded(f64::INFINITY))
            .unless(magnitude.lt(encoded(power_of_two(1 - bias))), encoded(0.0));
    }
    // Without a mantissa, a NaN's encoding is infinity's.
    let nan = if mantissa_bits > 0 { bits } else { bits.constant(bits.ty(), format.encode(f64::INFINITY)) };
    from_bits(element, assemble(format, sign, magnitude).unless(encodes_nan(format, bits), nan))
}

/// A signed integer that is ordered as the float is in IEEE's total order.
pub fn total_order_key(element: ElementType, x: Term) -> Term {
    let (format, bits) = (format_of(element), to_bits(element, x));
    let extended = sign_extended(bits, format.sign_bit().ilog2() + 1);
    let key = extended ^ (extended.shift_signed(i64::from(bits.ty().bits() - 1)) & (format.sign_bit() - 1) as i64);
    match format.non_finite {
        NonFinite::NanIsNegativeZero => key.unless(encodes_nan(format, bits), i64::from(i32::MIN)),
        _ => key,
    }
}
