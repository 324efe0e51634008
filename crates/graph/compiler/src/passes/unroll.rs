//! Runs a short counted loop two iterations at a time.
//!
//! A carry that is swapped with another, or read by other threads while its next value is made, cannot be updated in
//! place. With two iterations in the body, the first writes to spare memory and the second writes back, so nothing
//! is copied. The kernels are already fused, so both halves share them.
//!
//! ```text
//! repeat 100: x = stencil(x)      =>      repeat 50: y = stencil(x); x = stencil(y)
//! ```
//!
//! A loop that gives a library another part of an array in each iteration is always unrolled in full, because a library
//! call's addresses are fixed. See `library_slices`. So is one whose
//! transfers each take other rows: see `offload::rows`.

use ferrox_ir::{Builder, Callee, FirstRow, Graph, Op, Rows, Value, Values, rewrite_graph};

use crate::Context;

/// In a longer body a copy is lost among the kernels, and doubling would only lengthen the building of its graph.
const MOST_NODES: usize = 64;

/// The length, in steps and in ops, up to which a loop may be unrolled completely. Its steps share their kernels.
const MOST_STEPS: u64 = 128;
const MOST_UNROLLED_NODES: usize = 1 << 16;

pub fn may_unroll_in_full(count: u64, body: &Graph) -> bool {
    count <= MOST_STEPS.min((MOST_UNROLLED_NODES / body.nodes().len().max(1)) as u64)
}

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    rewrite_graph(graph, |b, node, operands| match node.op.with_bodies(|body| run(body, cx)) {
        Op::Repeat { count, body } if body.nodes().any(|(_, node)| has_step(&node.op)) => {
            let transfers = body.nodes().any(|(_, node)| node.op.transfer().is_some());
            let gain = if transfers {
                "transfers overlap with other steps"
            } else {
                "library calls read their slices in place"
            };
            cx.remark(node, format!("unrolled in full, so that {gain}"));
            fully_unrolled(b, count, &body, operands)
        }
        Op::Repeat { count, body }
            if (count == 2 || count >= 4) && length(&body) <= MOST_NODES && cx.allows("unroll a loop twice", node) =>
        {
            cx.remark(node, "unrolled twice, so that its carries are not copied");
            let (mut twice, state) = Builder::with_parameters(body.types(body.parameters()));
            let halfway = step(&mut twice, &body, &state);
            let results = twice.inline(&body, &halfway);
            let state = if count % 2 == 1 { step(b, &body, operands) } else { operands.into() };
            b.push(Op::Repeat { count: count / 2, body: twice.finish(&results).into() }, &state)
        }
        op => b.push(op, operands),
    })
}

fn length(graph: &Graph) -> usize {
    let inner = graph.nodes().filter(|(_, node)| node.op.is_control_flow()).flat_map(|(_, node)| node.op.regions());
    graph.nodes().len() - graph.parameters().len() + inner.map(|region| length(region)).sum::<usize>()
}

fn has_step(op: &Op) -> bool {
    let first_row = op.transfer().and_then(|transfer| transfer.rows()).map(|rows| rows.first);
    matches!(op, Op::Part(part) if part.step != 0)
        || matches!(first_row, Some(FirstRow::Known { step, .. }) if step != 0)
}

fn fully_unrolled(b: &mut Builder, count: u64, body: &Graph, operands: &[Value]) -> Values {
    let mut state = Values::from_slice(operands);
    for iteration in 0..count as isize {
        let carries = b.inline_with(body, &state, |b, node, operands| {
            let mut op = node.op.clone();
            if let Op::Part(part) = &mut op {
                part.offset = part.offset.wrapping_add_signed(std::mem::take(&mut part.step) * iteration);
            } else if let Op::Call(callee) = &mut op
                && let Callee::Transfer(transfer) = &mut **callee
                && let Some(Rows { first: FirstRow::Known { row, step }, .. }) = transfer.rows_mut()
            {
                *row = row.saturating_add(std::mem::take(step).saturating_mul(iteration as i64));
            }
            b.push(op, operands)
        });
        state[..carries.len()].copy_from_slice(&carries);
    }
    state[..body.results().len()].into()
}

/// The carries and invariants after one iteration.
fn step(b: &mut Builder, body: &Graph, state: &[Value]) -> Values {
    b.inline(body, state).into_iter().chain(state[body.results().len()..].iter().copied()).collect()
}
