//! Ops on integers.

use ferrox_ir::{BinaryOp, ElementType, UnaryOp};
use ferrox_kernel_ir::{Binary, Type, Unary};

use crate::term::Term;

pub fn sign_extended(x: Term, width: u32) -> Term {
    let unused = i64::from(x.ty().bits() - width);
    (x << unused).shift_signed(unused)
}

pub fn zero_extended(x: Term, width: u32) -> Term {
    if width == x.ty().bits() { x } else { x & ((1 << width) - 1) }
}

/// The element that has the low bits of `x`.
pub fn wrap(element: ElementType, x: Term) -> Term {
    if element.is_signed() { sign_extended(x, element.bits()) } else { zero_extended(x, element.bits()) }
}

pub fn unary(op: UnaryOp, element: ElementType, x: Term) -> Term {
    let width = element.bits();
    let result = match op {
        UnaryOp::Abs if element.is_signed() => x.abs(),
        UnaryOp::Abs => return x,
        UnaryOp::Sign if element.is_signed() => return x.min(1).max(-1),
        UnaryOp::Sign => return x.binary(Binary::MinUnsigned, 1),
        UnaryOp::Neg => -x,
        UnaryOp::Not => !x,
        UnaryOp::Popcount => zero_extended(x, width).unary(Unary::Popcount),
        UnaryOp::CountLeadingZeros => {
            zero_extended(x, width).unary(Unary::LeadingZeros) - i64::from(x.ty().bits() - width)
        }
        _ => unreachable!("{} takes no integers", op.name()),
    };
    wrap(element, result)
}

pub fn binary<'a>(op: BinaryOp, element: ElementType, x: Term<'a>, y: Term<'a>) -> Term<'a> {
    let (signed, width) = (element.is_signed(), element.bits());
    let result = match op {
        BinaryOp::And => return x & y,
        BinaryOp::Or => return x | y,
        BinaryOp::Xor => return x ^ y,
        BinaryOp::Min => return x.binary(if signed { Binary::Min } else { Binary::MinUnsigned }, y),
        BinaryOp::Max => return x.binary(if signed { Binary::Max } else { Binary::MaxUnsigned }, y),
        BinaryOp::Rem => return remainder(signed, x, y),
        BinaryOp::Add => x + y,
        BinaryOp::Sub => x - y,
        BinaryOp::Mul => x * y,
        BinaryOp::Div => quotient(signed, x, y),
        BinaryOp::Pow => power(signed, x, y),
        BinaryOp::ShiftLeft => shift(Binary::ShiftLeft, x, y),
        BinaryOp::ShiftRightLogical => shift(Binary::ShiftRightUnsigned, zero_extended(x, width), y),
        BinaryOp::ShiftRightArithmetic => shift(Binary::ShiftRight, sign_extended(x, width), y),
        BinaryOp::Atan2 | BinaryOp::Complex => unreachable!("{} takes no integers", op.name()),
    };
    wrap(element, result)
}

/// A count beyond the register's width shifts every bit out.
fn shift<'a>(op: Binary, x: Term<'a>, count: Term<'a>) -> Term<'a> {
    let last = u64::from(x.ty().bits() - 1);
    let (clamped, oversized) = match count.known_bits() {
        Some(count) => (x.constant(Type::I32, count.min(last)), x.constant(Type::Pred, (count > last).into())),
        None => {
            let clamped = count.binary(Binary::MinUnsigned, last as i64);
            (clamped.convert(Type::I32, false), clamped.ne(count))
        }
    };
    if op == Binary::ShiftRight { x.binary(op, clamped) } else { x.binary(op, clamped).unless(oversized, 0) }
}

/// `y`, or 1 where dividing by it could fault: at 0 and, if signed, at -1.
fn safe_divisor(signed: bool, y: Term) -> Term {
    y.unless(if signed { (y + 1).lt_unsigned(2) } else { y.eq(0) }, 1)
}

fn known_safe_divisor(y: Term) -> Option<u64> {
    y.known_bits().filter(|&bits| bits != 0 && bits.count_ones() != y.ty().bits())
}

fn quotient<'a>(signed: bool, x: Term<'a>, y: Term<'a>) -> Term<'a> {
    let op = if signed { Binary::Div } else { Binary::DivUnsigned };
    match known_safe_divisor(y) {
        Some(divisor) if !signed && divisor.is_power_of_two() => x >> i64::from(divisor.ilog2()),
        Some(_) => x.binary(op, y),
        None if signed => x.binary(op, safe_divisor(signed, y)).unless(y.eq(-1), -x).unless(y.eq(0), -1),
        None => x.binary(op, safe_divisor(signed, y)).unless(y.eq(0), -1),
    }
}

fn remainder<'a>(signed: bool, x: Term<'a>, y: Term<'a>) -> Term<'a> {
    let op = if signed { Binary::Rem } else { Binary::RemUnsigned };
    match known_safe_divisor(y) {
        Some(divisor) if !signed && divisor.is_power_of_two() => x & (divisor - 1) as i64,
        Some(_) => x.binary(op, y),
        None => x.binary(op, safe_divisor(signed, y)).unless(y.eq(0), x),
    }
}

/// By repeated squaring. A negative power truncates to 0, but for those of 1 and -1.
fn power<'a>(signed: bool, base: Term<'a>, exponent: Term<'a>) -> Term<'a> {
    let one = base.constant(base.ty(), 1);
    if let Some(exponent @ ..256) = exponent.known_bits() {
        let step = |power: Term<'a>, bit: u32| power * power * if exponent >> bit & 1 == 1 { base } else { one };
        return (0..8).rev().fold(one, step);
    }
    let [power, ..] = Term::iterate(
        [one, base, if signed { exponent.abs() } else { exponent }],
        |[.., rest]| rest.eq(0),
        |[power, square, rest]| [power.unless((rest & 1).ne(0), power * square), square * square, rest >> 1],
    );
    if signed { power.unless(exponent.lt(0) & base.abs().ne(1), 0) } else { power }
}
