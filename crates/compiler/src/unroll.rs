//! Runs a short counted loop two iterations at a time.
//!
//! A carry that is swapped with another, or read by other threads while its next value is made, cannot be updated in
//! place. With two iterations in the body, the first writes to spare memory and the second writes back, so nothing
//! is copied. The kernels are already fused, so both halves share them.

use ferrox_ir::{Builder, Graph, Op, Value, Values, rewrite_graph};

use crate::with_bodies;

/// In a longer body a copy is lost among the kernels, and doubling would only lengthen the building of its graph.
const MOST_NODES: usize = 64;

pub fn run(graph: &Graph) -> Graph {
    rewrite_graph(graph, |b, node, operands| match with_bodies(&node.op, run) {
        Op::Repeat { count, body } if count >= 4 && is_short(&body) => {
            let (mut twice, state) = Builder::with_parameters(body.types(body.parameters()));
            let halfway = step(&mut twice, &body, &state);
            let results = twice.inline(&body, &halfway);
            let state = if count % 2 == 1 { step(b, &body, operands) } else { operands.into() };
            b.push(Op::Repeat { count: count / 2, body: twice.finish(&results).into() }, &state)
        }
        op => b.push(op, operands),
    })
}

fn is_short(body: &Graph) -> bool {
    body.nodes().len() - body.parameters().len() <= MOST_NODES
        && body.nodes().all(|(_, node)| !node.op.is_control_flow())
}

/// The carries and invariants after one iteration.
fn step(b: &mut Builder, body: &Graph, state: &[Value]) -> Values {
    b.inline(body, state).into_iter().chain(state[body.results().len()..].iter().copied()).collect()
}
