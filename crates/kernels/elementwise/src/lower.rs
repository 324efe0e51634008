//! Chooses the code for an op.

use ferrox_ir::{BinaryOp, Direction, ElementKind, ElementType, Graph, Op, UnaryOp, Value};
use ferrox_kernel_ir::{Builder, Comparison, Reg, Regs};

use crate::convert::convert;
use crate::encoding::{reduce_precision, total_order_key, widen};
use crate::form::{constant, from_bits, to_bits};
use crate::term::{Term, emit};
use crate::{float, integer};

/// Computes a well-typed elementwise op on real operands. Operands and result are in register form.
pub fn lower(b: &mut Builder, op: &Op, operands: &[(ElementType, Reg)]) -> Reg {
    let (element, first) = operands[0];
    emit(b, first, |x| {
        let operand = |index: usize| x.sibling(operands[index].1);
        match *op {
            Op::Unary(UnaryOp::Not) if element == ElementType::Bool => !x,
            Op::Unary(op) if element.is_float() => float::unary(op, element, x),
            Op::Unary(op) => integer::unary(op, element, x),
            Op::Binary(op) if element == ElementType::Bool => logical(op, x, operand(1)),
            Op::Binary(op) if element.is_float() => float::binary(op, element, x, operand(1)),
            Op::Binary(op) => integer::binary(op, element, x, operand(1)),
            Op::Compare { direction, total_order } => compare(direction, total_order, element, [x, operand(1)]),
            Op::Select => operand(2).unless(x, operand(1)),
            Op::Fma => float::fma(element, [x, operand(1), operand(2)]),
            Op::Convert(to) => convert(element, to, x),
            Op::Bitcast(to) => from_bits(to, to_bits(element, x)),
            Op::ReducePrecision { exponent_bits, mantissa_bits } => {
                reduce_precision(element, x, exponent_bits, mantissa_bits)
            }
            _ => unreachable!("{} is not elementwise", op.name()),
        }
    })
}

/// Inlines a region in which every value is one real element.
pub fn apply(b: &mut Builder, region: &Graph, arguments: &[Reg]) -> Regs {
    let mut registers: Vec<Reg> = Vec::with_capacity(region.value_count());
    let index = |value: Value| value.as_u32() as usize;
    for (_, node) in region.nodes() {
        let operands: Vec<_> = node.operands.iter().map(|&v| (region.ty(v).element, registers[index(v)])).collect();
        match &node.op {
            Op::Parameter(position, _) => registers.push(arguments[*position]),
            Op::Constant(literal) => registers.push(constant(b, literal.ty().element, literal.bits_at(0) as u64)),
            op if op.is_view() || *op == Op::Barrier => registers.extend(operands.iter().map(|&(_, reg)| reg)),
            op => registers.push(lower(b, op, &operands)),
        }
    }
    region.results().iter().map(|&value| registers[index(value)]).collect()
}

fn logical<'a>(op: BinaryOp, x: Term<'a>, y: Term<'a>) -> Term<'a> {
    match op {
        BinaryOp::Or | BinaryOp::Add | BinaryOp::Max => x | y,
        BinaryOp::And | BinaryOp::Mul | BinaryOp::Min => x & y,
        BinaryOp::Xor => x ^ y,
        _ => unreachable!("{} takes no booleans", op.name()),
    }
}

fn compare(direction: Direction, total_order: bool, element: ElementType, operands: [Term; 2]) -> Term {
    let [x, y] = operands.map(|operand| match element.kind() {
        ElementKind::Bool => to_bits(element, operand),
        ElementKind::Float if total_order => total_order_key(element, operand),
        ElementKind::Float => widen(element, operand),
        _ => operand,
    });
    let (less, at_most) = match element.kind() {
        ElementKind::Unsigned => (Comparison::LtUnsigned, Comparison::LeUnsigned),
        _ => (Comparison::Lt, Comparison::Le),
    };
    match direction {
        Direction::Eq => x.eq(y),
        Direction::Ne => x.ne(y),
        Direction::Lt => x.compare(less, y),
        Direction::Le => x.compare(at_most, y),
        Direction::Gt => y.compare(less, x),
        Direction::Ge => y.compare(at_most, x),
    }
}
