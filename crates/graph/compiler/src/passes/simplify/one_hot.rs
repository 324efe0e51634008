//! The sum along an axis on which at most one element is not zero, as in the gradient of a label's log-probability.

use ferrox_ir::{BinaryOp, Builder, Dims, Direction, ElementType, Monoid, Op, UnaryOp, Value};

use super::{broadcast, emit};

/// The sum of `±select(iota == position, value, 0)`, where the position and the value do not vary along the axis.
pub fn sum(b: &mut Builder, op: &Op, operands: &[Value], result: Value) -> Option<Value> {
    let Op::Reduce { axes, body } = op else { return None };
    let (&[axis], monoid) = (&axes[..], Monoid::of(body).filter(|monoid| monoid.op == BinaryOp::Add)?) else {
        return None;
    };
    let negated = b.operands_of(operands[0], &Op::Unary(UnaryOp::Neg)).map(|operands| operands[0]);
    let &[condition, value, otherwise] = b.operands_of(negated.unwrap_or(operands[0]), &Op::Select)? else {
        return None;
    };
    let sides = b.operands_of(condition, &Op::Compare { direction: Direction::Eq, total_order: false })?;
    let is_iota = |&side: &Value| {
        matches!(&b.producer(side).op, Op::Iota { ty, axis: along }
            if *along == axis && ty.element == ElementType::I32 && ty.dims[axis] <= i32::MAX as usize)
    };
    let position = sides[1 - sides.iter().position(is_iota)?];
    if [otherwise, operands[1]].iter().any(|&zero| b.splat(zero) != Some(&monoid.identity())) {
        return None;
    }
    let (dims, length) = (b.dims(result), b.ty(value).dims[axis]);
    let [position, value] = [position, value].map(|array| match &b.producer(array).op {
        Op::Broadcast { axes, .. } if !axes.contains(&axis) => {
            let axes: Dims = axes.iter().map(|&other| other - usize::from(other > axis)).collect();
            Some(broadcast(b, b.producer(array).operands[0], &dims, &axes))
        }
        _ => None,
    });
    let (position, mut value) = (position?, value?);
    if negated.is_some() {
        value = emit(b, Op::Unary(UnaryOp::Neg), &[value]);
    }
    let position = emit(b, Op::Bitcast(ElementType::U32), &[position]);
    let (length, zero) = (b.like(position, length as f64), b.like(value, 0.0));
    let is_inside = emit(b, Op::Compare { direction: Direction::Lt, total_order: false }, &[position, length]);
    let total = emit(b, Op::Binary(BinaryOp::Add), &[value, zero]);
    Some(emit(b, Op::Select, &[is_inside, total, zero]))
}
