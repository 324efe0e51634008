//! Ops on floats of every format.

use ferrox_ir::{BinaryOp, ElementType, NonFinite, UnaryOp};
use ferrox_kernel_ir::Unary;

use crate::encoding::{format_of, narrow, round_to_odd, widen};
use crate::functions::{division, erf, exponential, logarithm, power, root, trigonometry};
use crate::term::{Term, power_of_two};

/// Whether an error of some hundred f32 ulps is lost in rounding to `element`, and the target can profit from that.
fn is_coarse(element: ElementType, x: Term) -> bool {
    x.has_special_functions() && format_of(element).mantissa_bits <= 7
}

/// [`narrow`], for a value that `element` holds exactly unless it is beyond the format's range.
fn narrow_exact(element: ElementType, x: Term) -> Term {
    if element == ElementType::Bf16 { x } else { narrow(element, x) }
}

pub fn unary(op: UnaryOp, element: ElementType, operand: Term) -> Term {
    let (format, x) = (format_of(element), widen(element, operand));
    let is_sign_and_magnitude =
        !operand.ty().is_float() && (format.non_finite == NonFinite::Ieee || element == ElementType::F8E4M3Fn);
    let coarse = is_coarse(element, x);
    let result = match op {
        UnaryOp::Real => return operand,
        UnaryOp::Imag => return operand.constant(operand.ty(), 0),
        UnaryOp::IsFinite => return x.abs().lt(f64::INFINITY),
        UnaryOp::Neg if is_sign_and_magnitude => return operand ^ format.sign_bit() as i64,
        UnaryOp::Abs if is_sign_and_magnitude => return operand & (format.sign_bit() - 1) as i64,
        UnaryOp::Neg => return narrow_exact(element, -x),
        UnaryOp::Abs => return narrow_exact(element, x.abs()),
        UnaryOp::Sign => return narrow_exact(element, x.unless(x.abs().gt(0.0), x.like(1.0).copy_sign(x))),
        UnaryOp::Floor => return narrow_exact(element, x.unary(Unary::Floor)),
        UnaryOp::Ceil => return narrow_exact(element, x.unary(Unary::Ceil)),
        UnaryOp::RoundEven => return narrow_exact(element, x.unary(Unary::RoundEven)),
        UnaryOp::RoundAway => return narrow_exact(element, round_away(x)),
        UnaryOp::Exp if coarse => exponential::coarse_exp(x),
        UnaryOp::Exp => exponential::exp(x),
        UnaryOp::Exp2 => exponential::exp2(x),
        UnaryOp::Expm1 => exponential::expm1(x),
        UnaryOp::Logistic if coarse => exponential::coarse_logistic(x),
        UnaryOp::Logistic => exponential::logistic(x),
        UnaryOp::Tanh if coarse => exponential::coarse_tanh(x),
        UnaryOp::Tanh => exponential::tanh(x),
        UnaryOp::Log if coarse => logarithm::coarse_log2(x) * std::f64::consts::LN_2,
        UnaryOp::Log => logarithm::log(x),
        UnaryOp::Log2 if coarse => logarithm::coarse_log2(x),
        UnaryOp::Log2 => logarithm::log2(x),
        UnaryOp::Log1p => logarithm::log1p(x),
        UnaryOp::Sqrt => root::sqrt(x),
        UnaryOp::Rsqrt => root::rsqrt(x),
        UnaryOp::Cbrt => root::cbrt(x),
        UnaryOp::Sin => trigonometry::sin(x),
        UnaryOp::Cos => trigonometry::cos(x),
        UnaryOp::Tan => trigonometry::tan(x),
        UnaryOp::Erf if coarse => erf::coarse_erf(x),
        UnaryOp::Erf => erf::erf(x),
        UnaryOp::Erfc if coarse => erf::coarse_erfc(x),
        UnaryOp::Erfc => erf::erfc(x),
        UnaryOp::Not | UnaryOp::Popcount | UnaryOp::CountLeadingZeros => {
            unreachable!("{} takes no floats", op.name())
        }
    };
    narrow(element, result)
}

pub fn binary<'a>(op: BinaryOp, element: ElementType, lhs: Term<'a>, rhs: Term<'a>) -> Term<'a> {
    let (x, y) = (widen(element, lhs), widen(element, rhs));
    let result = match op {
        BinaryOp::Min => return narrow_exact(element, x.min(y)),
        BinaryOp::Max => return narrow_exact(element, x.max(y)),
        BinaryOp::Rem => return narrow_exact(element, division::remainder(x, y)),
        BinaryOp::Add => x + y,
        BinaryOp::Sub => x - y,
        BinaryOp::Mul => x * y,
        // A quotient of 8-bit numbers is never near a tie, unless it is subnormal.
        BinaryOp::Div if element == ElementType::Bf16 => division::coarse_divide(x, y),
        BinaryOp::Div => division::divide(x, y),
        BinaryOp::Pow => power::pow(x, y, is_coarse(element, x)),
        BinaryOp::Atan2 => trigonometry::atan2(x, y),
        _ => unreachable!("{} takes no real floats", op.name()),
    };
    narrow(element, result)
}

pub fn fma(element: ElementType, operands: [Term; 3]) -> Term {
    let [a, b, c] = operands.map(|operand| widen(element, operand));
    let sum = a.fma(b, c);
    if element.bits() >= 32 {
        return sum;
    }
    // The product is exact, so Knuth's two-sum gives the error.
    let addend = sum - a * b;
    let error = (a * b - (sum - addend)) + (c - addend);
    narrow(element, round_to_odd(sum, error.abs().gt(0.0), (error.bits() ^ sum.bits()).lt(0)))
}

fn round_away(x: Term) -> Term {
    let just_below_half = x.like(0.5 - power_of_two(-2 - x.mantissa_bits()));
    (x + just_below_half.copy_sign(x)).unary(Unary::Trunc)
}
