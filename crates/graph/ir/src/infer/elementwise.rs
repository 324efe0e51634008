//! Infers the result types of elementwise ops.

use super::{Rule, exactly};
use crate::ElementKind::{self, Bool, Complex, Float, Signed, Unsigned};
use crate::{BinaryOp, ElementType, Op, TensorType, UnaryOp};

const ANY: &[ElementKind] = &[Bool, Signed, Unsigned, Float, Complex];
const NUMBER: &[ElementKind] = &[Signed, Unsigned, Float, Complex];
const INEXACT: &[ElementKind] = &[Float, Complex];
const INTEGER: &[ElementKind] = &[Signed, Unsigned];
const LOGICAL: &[ElementKind] = &[Bool, Signed, Unsigned];

pub(super) fn result(op: &Op, operands: &[&TensorType]) -> Rule<TensorType> {
    let (operand, element) = match op {
        Op::Unary(op) => {
            use UnaryOp::*;
            let kinds = match op {
                Abs | Neg | Sign => NUMBER,
                Not => LOGICAL,
                CountLeadingZeros | Popcount => INTEGER,
                Ceil | Erf | Erfc | Floor | IsFinite | RoundAway | RoundEven => &[Float],
                _ => INEXACT,
            };
            let operand = alike::<1>(operands, kinds)?;
            let element = match op {
                IsFinite => ElementType::Bool,
                Abs | Real | Imag => operand.element.real(),
                _ => operand.element,
            };
            (operand, element)
        }
        Op::Binary(BinaryOp::Complex) => {
            let operand = alike::<2>(operands, &[Float])?;
            let element = ElementType::with_kind_and_bits(Complex, 2 * operand.element.bits());
            (operand, element.ok_or("the parts must be f32 or f64")?)
        }
        Op::Binary(op) => {
            use BinaryOp::*;
            let kinds = match op {
                Add | Mul | Max | Min => ANY,
                And | Or | Xor => LOGICAL,
                ShiftLeft | ShiftRightArithmetic | ShiftRightLogical => INTEGER,
                Atan2 => INEXACT,
                Rem => &[Signed, Unsigned, Float],
                _ => NUMBER,
            };
            alike::<2>(operands, kinds).map(|operand| (operand, operand.element))?
        }
        Op::Compare { .. } => (alike::<2>(operands, ANY)?, ElementType::Bool),
        Op::Fma => alike::<3>(operands, &[Float]).map(|operand| (operand, operand.element))?,
        Op::Select => {
            let [condition, on_true, on_false] = exactly(operands)?;
            ensure!(on_true == on_false, "the two choices differ in type");
            ensure!(*condition == on_true.with_element(ElementType::Bool), "the condition must be pred of their shape");
            (on_true, on_true.element)
        }
        Op::ReducePrecision { exponent_bits, .. } => {
            ensure!(*exponent_bits >= 1, "it needs an exponent bit");
            alike::<1>(operands, &[Float]).map(|operand| (operand, operand.element))?
        }
        Op::Convert(ElementType::Token) | Op::Bitcast(ElementType::Token) => {
            return Err("a token is not an array".into());
        }
        Op::Convert(element) => (alike::<1>(operands, ANY)?, *element),
        Op::Bitcast(element) => return bitcast(alike::<1>(operands, ANY)?, *element),
        _ => unreachable!("{} is not elementwise", op.name()),
    };
    Ok(operand.with_element(element))
}

/// The one type of `N` operands, which must be of one of `kinds`.
fn alike<'a, const N: usize>(operands: &[&'a TensorType], kinds: &[ElementKind]) -> Rule<&'a TensorType> {
    let first = exactly::<N>(operands)?[0];
    ensure!(operands.iter().all(|ty| *ty == first), "the operands differ in type");
    ensure!(kinds.contains(&first.element.kind()), "it is not defined on {}", first.element);
    Ok(first)
}

fn bitcast(operand: &TensorType, element: ElementType) -> Rule<TensorType> {
    let (from, to) = (operand.element.bits() as usize, element.bits() as usize);
    ensure!(from.is_multiple_of(to) || to.is_multiple_of(from), "neither width divides the other");
    let mut result = operand.with_element(element);
    if from > to {
        result.dims.push(from / to);
    } else if from < to {
        ensure!(result.dims.pop() == Some(to / from), "the last axis must have size {}", to / from);
    }
    Ok(result)
}
