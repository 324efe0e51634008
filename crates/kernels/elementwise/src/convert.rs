//! Conversions between element types. Each rounds at most once.

use ferrox_ir::{ElementKind, ElementType};
use ferrox_kernel_ir::Type;

use crate::encoding::{as_f16, format_of, narrow, round_to_odd, widen};
use crate::form::register;
use crate::integer::wrap;
use crate::term::{Term, power_of_two};

pub fn convert(from: ElementType, to: ElementType, x: Term) -> Term {
    match (from.kind(), to.kind()) {
        _ if from == to => x,
        (ElementKind::Bool, _) => small_constant(to, 0, x).unless(x, small_constant(to, 1, x)),
        (ElementKind::Float, ElementKind::Bool) => widen(from, x).ne(0.0),
        (_, ElementKind::Bool) => x.ne(0),
        (ElementKind::Float, _) if to == ElementType::F16 => {
            as_f16(from, x).unwrap_or_else(|| float_to_float(to, widen(from, x)))
        }
        (ElementKind::Float, ElementKind::Float) => float_to_float(to, widen(from, x)),
        (ElementKind::Float, _) => float_to_integer(to, widen(from, x)),
        (_, ElementKind::Float) => integer_to_float(from, to, x),
        _ => integer_to_integer(from, to, x),
    }
}

fn small_constant(element: ElementType, value: u8, any: Term) -> Term {
    match (register(element), element.float_format()) {
        (ty, _) if ty.is_float() => any.float(ty, value.into()),
        (ty, Some(format)) => any.constant(ty, format.encode(value.into())),
        (ty, None) => any.constant(ty, value.into()),
    }
}

fn float_to_float(to: ElementType, x: Term) -> Term {
    if x.is_single() || to.bits() >= 32 {
        return narrow(to, x.convert(if to == ElementType::F64 { Type::F64 } else { Type::F32 }, true));
    }
    let nearest = x.convert(Type::F32, true);
    let back = nearest.convert(Type::F64, true);
    narrow(to, round_to_odd(nearest, back.ne(x), back.abs().gt(x.abs())))
}

fn float_to_integer(to: ElementType, x: Term) -> Term {
    if to.bits() >= 32 {
        return x.convert(register(to), to.is_signed());
    }
    let (least, greatest) = to.integer_range();
    x.convert(Type::I32, true).max(least as i64).min(greatest as i64)
}

fn integer_to_float(from: ElementType, to: ElementType, x: Term) -> Term {
    let signed = from.is_signed();
    if to.bits() >= 32 {
        return x.convert(register(to), signed);
    }
    // Every integer that f32 would round overflows the formats of fewer exponent bits.
    if from.bits() <= 24 || format_of(to).exponent_bits < 8 {
        return narrow(to, x.convert(Type::F32, signed));
    }
    // Round a large integer to odd, at the bit that lets the float of its width hold it exactly.
    let nearest = x.convert(if from.bits() == 32 { Type::F32 } else { Type::F64 }, signed);
    let digits = nearest.mantissa_bits() + 1;
    let dropped = (1 << (i64::from(from.bits()) - digits)) - 1;
    let odd = (x | ((x & dropped) + dropped)) & !dropped;
    float_to_float(to, nearest.unless(nearest.abs().ge(power_of_two(digits)), odd.convert(nearest.ty(), signed)))
}

fn integer_to_integer(from: ElementType, to: ElementType, x: Term) -> Term {
    let resized = x.convert(register(to), from.is_signed());
    let (source, target) = (from.integer_range(), to.integer_range());
    if target.0 <= source.0 && source.1 <= target.1 { resized } else { wrap(to, resized) }
}
