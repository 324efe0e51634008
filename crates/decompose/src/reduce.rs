//! Reductions, and the precision in which they accumulate.

use ferrox_ir::{BinaryOp, Builder, ElementType, Graph, Monoid, Op, Region, Value, Values};

/// Narrow floats are summed and multiplied in f32: in their own type, a long sum stops growing.
pub(crate) fn wider_monoid(body: &Graph) -> Option<Monoid> {
    let Monoid { op, element } = Monoid::of(body)?;
    let narrow = element.is_float() && element.bits() < 32 && matches!(op, BinaryOp::Add | BinaryOp::Mul);
    narrow.then_some(Monoid { op, element: ElementType::F32 })
}

/// Runs `fold` on `body` and `operands`, both widened if the body needs it, and rounds its results once.
pub(crate) fn accumulating(
    b: &mut Builder,
    body: &Region,
    operands: &[Value],
    fold: impl FnOnce(&mut Builder, &Region, &[Value]) -> Values,
) -> Values {
    let Some(wider) = wider_monoid(body) else { return fold(b, body, operands) };
    let widened: Values = operands.iter().map(|&operand| b.convert(operand, wider.element)).collect();
    fold(b, &wider.region(), &widened).into_iter().map(|result| b.convert(result, b.element(operands[0]))).collect()
}

pub(crate) fn reduce(b: &mut Builder, axes: &[usize], body: &Region, operands: &[Value]) -> Values {
    accumulating(b, body, operands, |b, body, operands| {
        b.push(Op::Reduce { axes: axes.into(), body: body.clone() }, operands)
    })
}
