//! Recognises a plain reduction, such as a sum, a maximum or an `any`.

use ferrox_ir::{BinaryOp, Graph, Monoid, Op, Value};

/// The op and the input of the reduction that gives `value`, if it starts from its monoid's identity.
pub fn reduction(graph: &Graph, value: Value) -> Option<(BinaryOp, Value)> {
    let node = graph.producer(value);
    let Op::Reduce { body, .. } = &node.op else { return None };
    let monoid = Monoid::of(body).filter(|monoid| graph.splat(node.operands[1]) == Some(&monoid.identity()))?;
    Some((monoid.op, node.operands[0]))
}
