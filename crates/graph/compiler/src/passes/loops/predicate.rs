//! Recognises a vmapped `while`: it goes on while any of a batch of tests holds, and freezes the slices whose test
//! has failed. Each slice can then stop by itself.

use std::sync::Arc;

use ferrox_ir::{BinaryOp, Builder, Graph, Monoid, NodeId, Op, Region, Value, Values};

/// The reduction over the tests in the loop's condition, if the loop has that form.
pub fn batched_test(condition: &Graph, body: &Graph) -> Option<NodeId> {
    let any = condition.producer(condition.results()[0]);
    let Op::Reduce { body: combiner, .. } = &any.op else { return None };
    if Monoid::of(combiner)?.op != BinaryOp::Or || condition.splat(any.operands[1])?.bits_at(0) != 0 {
        return None;
    }
    // Nodes are interned, so the body's own copy of the tests is the same value as the condition's.
    let (mut b, state) = Builder::with_parameters(body.types(body.parameters()));
    let any = b.inline(condition, &state)[0];
    let tests = source(&b, b.producer(any).operands[0]);
    let next = b.inline(body, &state);
    let is_frozen = |(&new, &old): (&Value, &Value)| {
        let node = b.producer(new);
        new == old || (node.op == Op::Select && node.operands[2] == old && source(&b, node.operands[0]) == tests)
    };
    next.iter().zip(&state).all(is_frozen).then(|| condition.producer_id(condition.results()[0]))
}

/// The body without the choices that its condition has already made.
pub fn assuming(condition: &Graph, body: &Graph) -> Region {
    let (mut b, state) = Builder::with_parameters(body.types(body.parameters()));
    let holds = b.inline(condition, &state)[0];
    let holds = source(&b, holds);
    let results = b.inline_with(body, &state, |b, node, operands| match node.op {
        Op::Select if source(b, operands[0]) == holds => Values::from_slice(&operands[1..2]),
        _ => b.push(node.op.clone(), operands),
    });
    Arc::new(b.finish(&results))
}

/// What `value` repeats. A reduction of one element only repeats it.
fn source(graph: &Graph, value: Value) -> Value {
    let node = graph.producer(value);
    let is_identity = |body: &Region| {
        Monoid::of(body).is_some_and(|monoid| graph.splat(node.operands[1]) == Some(&monoid.identity()))
    };
    match &node.op {
        Op::Broadcast { .. } | Op::Reshape(_) => source(graph, node.operands[0]),
        Op::Reduce { body, .. } if graph.ty(node.operands[0]).count() == 1 && is_identity(body) => {
            source(graph, node.operands[0])
        }
        _ => value,
    }
}
