//! Evaluates elementwise ops, one element at a time.

use std::cmp::Ordering;

use ferrox_ir::{BinaryOp, Direction, ElementType, Literal, Op, TensorType, UnaryOp};
use num_complex::Complex64;

use crate::complex;
use crate::number::{Bits, Number, low_bits, round_to_odd, sign_extended};

pub(crate) fn map(op: &Op, operands: &[Literal], result: &TensorType) -> Literal {
    let element = operands[0].ty().element;
    if matches!(op, Op::Bitcast(_)) {
        return bitcast(&operands[0], result);
    }
    let at = |offset| apply(op, element, result.element, |operand| operands[operand].bits_at(offset));
    Literal::from_bits(result.clone(), (0..result.count()).map(at))
}

/// One element of the result, where `element` is the type of the first operand.
pub(crate) fn apply(op: &Op, element: ElementType, result: ElementType, operand: impl Fn(usize) -> Bits) -> Bits {
    let number = |index| Number::decode(element, operand(index));
    let value = match *op {
        Op::Select => return operand(if operand(0) != 0 { 1 } else { 2 }),
        Op::Bitcast(_) => return operand(0),
        Op::Unary(UnaryOp::Real) => return low_bits(operand(0), result.bits()),
        Op::Unary(UnaryOp::Imag) => return operand(0) >> result.bits(),
        Op::Binary(BinaryOp::Complex) => return operand(0) | operand(1) << element.bits(),
        Op::ReducePrecision { exponent_bits, mantissa_bits } => {
            return reduce_precision(element, operand(0), exponent_bits, mantissa_bits);
        }
        Op::Convert(_) => number(0),
        Op::Unary(op) => match number(0) {
            Number::Integer(x) => Number::Integer(integer_unary(op, x, element.bits())),
            Number::Float(x) => Number::Float(float_unary(op, x)),
            Number::Complex(z) => Number::Complex(complex::unary(op, z)),
        },
        Op::Binary(op) => match (number(0), number(1)) {
            (Number::Integer(x), Number::Integer(y)) => Number::Integer(integer_binary(op, x, y, element.bits())),
            (Number::Float(x), Number::Float(y)) => Number::Float(float_binary(op, x, y)),
            (x, y) => Number::Complex(complex::binary(op, x.complex(), y.complex())),
        },
        Op::Compare { direction, total_order: true } => {
            holds(direction, total_order(element, operand(0), operand(1))).into()
        }
        Op::Compare { direction, .. } => holds(direction, partial_order(number(0), number(1))).into(),
        Op::Fma => Number::Float(fma(element, number(0).real(), number(1).real(), number(2).real())),
        _ => unreachable!("{} is not elementwise", op.name()),
    };
    value.encode(result)
}

/// Narrow elements are the pieces of a wide one, least significant first.
fn bitcast(operand: &Literal, result: &TensorType) -> Literal {
    let (from, to) = (operand.ty().element.bits() as usize, result.element.bits() as usize);
    let element = |offset: usize| match from / to {
        0 => (0..to / from).map(|piece| operand.bits_at(offset * (to / from) + piece) << (piece * from)).sum(),
        pieces => operand.bits_at(offset / pieces) >> (offset % pieces * to),
    };
    Literal::from_bits(result.clone(), (0..result.count()).map(element))
}

fn integer_unary(op: UnaryOp, x: i128, width: u32) -> i128 {
    let bits = low_bits(x as Bits, width);
    match op {
        UnaryOp::Abs => x.abs(),
        UnaryOp::Neg => -x,
        UnaryOp::Sign => x.signum(),
        UnaryOp::Not => low_bits(!bits, width) as i128,
        UnaryOp::Popcount => bits.count_ones().into(),
        UnaryOp::CountLeadingZeros => (bits.leading_zeros() - (128 - width)).into(),
        _ => unreachable!("{} takes no integers", op.name()),
    }
}

fn integer_binary(op: BinaryOp, x: i128, y: i128, width: u32) -> i128 {
    let shift = low_bits(y as Bits, width).min(width.into());
    match op {
        BinaryOp::Add => x + y,
        BinaryOp::Sub => x - y,
        BinaryOp::Mul => x.wrapping_mul(y),
        BinaryOp::Div => x.checked_div(y).unwrap_or(-1),
        BinaryOp::Rem => x.checked_rem(y).unwrap_or(x),
        BinaryOp::Pow if y < 0 && x.abs() != 1 => 0,
        BinaryOp::Pow => (0..64).rev().fold(1, |power: i128, bit| {
            power.wrapping_mul(power).wrapping_mul(if y.unsigned_abs() >> bit & 1 == 1 { x } else { 1 })
        }),
        BinaryOp::Max => x.max(y),
        BinaryOp::Min => x.min(y),
        BinaryOp::And => x & y,
        BinaryOp::Or => x | y,
        BinaryOp::Xor => x ^ y,
        BinaryOp::ShiftLeft => x << shift,
        BinaryOp::ShiftRightLogical => (low_bits(x as Bits, width) >> shift) as i128,
        BinaryOp::ShiftRightArithmetic => sign_extended(x as Bits, width) >> shift,
        BinaryOp::Atan2 | BinaryOp::Complex => unreachable!("{} takes no integers", op.name()),
    }
}

fn float_unary(op: UnaryOp, x: f64) -> f64 {
    match op {
        UnaryOp::Abs => x.abs(),
        UnaryOp::Cbrt => libm::cbrt(x),
        UnaryOp::Ceil => x.ceil(),
        UnaryOp::Cos => libm::cos(x),
        UnaryOp::Erf => libm::erf(x),
        UnaryOp::Erfc => libm::erfc(x),
        UnaryOp::Exp => libm::exp(x),
        UnaryOp::Exp2 => libm::exp2(x),
        UnaryOp::Expm1 => libm::expm1(x),
        UnaryOp::Floor => x.floor(),
        UnaryOp::IsFinite => x.is_finite().into(),
        UnaryOp::Log => libm::log(x),
        UnaryOp::Log1p => libm::log1p(x),
        UnaryOp::Log2 => libm::log2(x),
        UnaryOp::Logistic if x < 0.0 => libm::exp(x) / (1.0 + libm::exp(x)),
        UnaryOp::Logistic => 1.0 / (1.0 + libm::exp(-x)),
        UnaryOp::Neg => -x,
        UnaryOp::RoundAway => x.round(),
        UnaryOp::RoundEven => x.round_ties_even(),
        UnaryOp::Rsqrt => 1.0 / x.sqrt(),
        UnaryOp::Sign if x == 0.0 => x,
        UnaryOp::Sign => x.signum(),
        UnaryOp::Sin => libm::sin(x),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Tan => libm::tan(x),
        UnaryOp::Tanh => libm::tanh(x),
        _ => unreachable!("{} computes no float", op.name()),
    }
}

/// f64 has over twice the digits of every narrower float, so arithmetic in it and then rounding is exact rounding.
pub(crate) fn float_binary(op: BinaryOp, x: f64, y: f64) -> f64 {
    match op {
        BinaryOp::Add => x + y,
        BinaryOp::Sub => x - y,
        BinaryOp::Mul => x * y,
        BinaryOp::Div => x / y,
        BinaryOp::Rem => x % y,
        BinaryOp::Pow => f64::powf(x, y),
        BinaryOp::Atan2 => libm::atan2(x, y),
        BinaryOp::Max | BinaryOp::Min if x.is_nan() || y.is_nan() => f64::NAN,
        BinaryOp::Max => std::cmp::max_by(x, y, f64::total_cmp),
        BinaryOp::Min => std::cmp::min_by(x, y, f64::total_cmp),
        _ => unreachable!("{} computes no float", op.name()),
    }
}

fn fma(element: ElementType, a: f64, b: f64, c: f64) -> f64 {
    if element == ElementType::F64 {
        return a.mul_add(b, c);
    }
    // The product is exact, and the sum's error is found by Knuth's two-sum.
    let (product, sum) = (a * b, a * b + c);
    let addend = sum - product;
    round_to_odd(sum, (product - (sum - addend)) + (c - addend))
}

fn reduce_precision(element: ElementType, bits: Bits, exponent_bits: u32, mantissa_bits: u32) -> Bits {
    let format = element.float_format().expect("only floats have a precision");
    if format.decode(bits as u64).is_nan() {
        // Without a mantissa, a NaN's encoding is infinity's.
        return if mantissa_bits > 0 { bits } else { format.encode(f64::INFINITY).into() };
    }
    let (sign, mut magnitude) = (bits as u64 & format.sign_bit(), bits as u64 & (format.sign_bit() - 1));
    if let dropped @ 1.. = format.mantissa_bits.saturating_sub(mantissa_bits) {
        magnitude = (magnitude + (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped << dropped;
    }
    let mut value = if magnitude > format.max_finite() { f64::INFINITY } else { format.decode(magnitude) };
    if exponent_bits < format.exponent_bits {
        let bias = (1 << (exponent_bits - 1)) - 1;
        if value >= 2f64.powi(bias + 1) {
            value = f64::INFINITY;
        } else if value < 2f64.powi(1 - bias) {
            value = 0.0;
        }
    }
    format.encode(if sign == 0 { value } else { -value }).into()
}

fn holds(direction: Direction, order: Option<Ordering>) -> bool {
    match direction {
        Direction::Eq => order.is_some_and(Ordering::is_eq),
        Direction::Ne => order.is_none_or(Ordering::is_ne),
        Direction::Lt => order.is_some_and(Ordering::is_lt),
        Direction::Le => order.is_some_and(Ordering::is_le),
        Direction::Gt => order.is_some_and(Ordering::is_gt),
        Direction::Ge => order.is_some_and(Ordering::is_ge),
    }
}

fn partial_order(x: Number, y: Number) -> Option<Ordering> {
    let parts = |z: Complex64| (z.re, z.im);
    match (x, y) {
        (Number::Integer(x), Number::Integer(y)) => Some(x.cmp(&y)),
        _ => parts(x.complex()).partial_cmp(&parts(y.complex())),
    }
}

/// IEEE's total order for floats, and the usual one for everything else.
pub(crate) fn total_order(element: ElementType, x: Bits, y: Bits) -> Option<Ordering> {
    let Some(format) = element.float_format() else {
        return partial_order(Number::decode(element, x), Number::decode(element, y));
    };
    // NaNs of one sign all decode alike, and are ordered by their payloads.
    let by_payload = if x as u64 & format.sign_bit() == 0 { x.cmp(&y) } else { y.cmp(&x) };
    Some(format.decode(x as u64).total_cmp(&format.decode(y as u64)).then(by_payload))
}
