//! Expands the CHLO ops that work on the bits of their operands, such as the upper half of an integer product.

use ferrox_ir::formula::Expr;
use ferrox_ir::{ElementKind, ElementType};

use super::idioms::Idioms;

/// Takes floats of 8 bits or more that are encoded as a sign and a magnitude.
pub fn next_after<'b>(from: Expr<'b>, to: Expr<'b>) -> Expr<'b> {
    let element = from.element();
    let integer = ElementType::with_kind_and_bits(ElementKind::Signed, element.bits()).expect("an integer is as wide");
    let bits = from.bitcast(integer);
    let outwards = from.lt(to).eq(from.gt(0.0));
    let least_of_sign = (to.bitcast(integer) & integer.integer_range().0 as f64) | 1.0;
    let stepped = (bits - 1.0).unless(outwards, bits + 1.0).unless(from.eq(0.0), least_of_sign);
    stepped.bitcast(element).unless(from.eq(to), to).unless(from.ne(from) | to.ne(to), f64::NAN)
}

/// The upper half of the full product of two integers.
pub fn mulhi<'b>(x: Expr<'b>, y: Expr<'b>) -> Expr<'b> {
    let element = x.element();
    let shifted = |term: Expr<'b>, bits: u32| term >> f64::from(bits);
    if let Some(wide) = ElementType::with_kind_and_bits(element.kind(), 2 * element.bits()) {
        return shifted(x.convert(wide) * y.convert(wide), element.bits()).convert(element);
    }
    let (low, high) = (|term: Expr<'b>| term & f64::from(u32::MAX), |term| shifted(term, 32));
    let first = high(x) * low(y) + high(low(x) * low(y));
    let second = low(x) * high(y) + low(first);
    let unsigned = high(x) * high(y) + high(first) + high(second);
    let excess = |of: Expr<'b>, other: Expr<'b>| of.like(0.0).unless(of.lt(0.0), other);
    if element.is_signed() { unsigned - excess(x, y) - excess(y, x) } else { unsigned }
}
