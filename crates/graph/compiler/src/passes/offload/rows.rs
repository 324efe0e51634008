//! Replaces the index of a transfer's rows with a number, where it is a constant or follows a short loop's counter.
//!
//! The host starts each transfer, so it would otherwise have to wait for the device to compute the index. The `unroll`
//! pass later unrolls such a loop completely, which also lets a transfer overlap with other iterations.
//!
//! ```text
//! for t: x = copy-to-device ys, 11 - t      =>      for t: x = copy-to-device ys row=11 step=-1
//! ```

use ferrox_ir::{Callee, FirstRow, Graph, Op, Region, region, rewrite_graph};

use crate::Context;
use crate::passes::scans::form::{Progressions, progressions};
use crate::passes::unroll::may_unroll_in_full;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if super::has_transfers(graph) { within(graph, &Progressions::new(), cx) } else { graph.clone() }
}

/// `counters` are those of the loop of which `graph` is the body, if that may be unrolled.
fn within(graph: &Graph, counters: &Progressions, cx: &Context) -> Graph {
    let uses = graph.use_counts();
    rewrite_graph(graph, |b, node, operands| {
        if let Some(mut transfer) = node.op.transfer().cloned()
            && let Some(rows) = transfer.rows_mut().filter(|rows| matches!(rows.first, FirstRow::Operand(_)))
            && let Some((&index, _)) = node.operands.split_last()
            && let Some([first, second]) =
                graph.splat(index).map(|row| [row.integer_at(0); 2]).or(counters[index].map(|row| row.ends(2)))
            && let (Ok(row), Ok(step)) = (first.try_into(), (second - first).try_into())
            && cx.allows("find a transfer's rows", node)
        {
            rows.first = FirstRow::Known { row, step };
            return b.push(Callee::Transfer(transfer).into(), &operands[..operands.len() - 1]);
        }
        let inner = match &node.op {
            Op::Repeat { count, body } if may_unroll_in_full(*count, body) => {
                progressions(graph, *count as usize, body, &node.operands)
            }
            _ => Progressions::new(),
        };
        let mut op = node.op.with_bodies(|body| within(body, &inner, cx));
        if op != node.op
            && let Op::Repeat { body, .. } = &mut op
        {
            *body = without_idle_counters(body, node.results().map(|result| uses[result] > 0));
        }
        b.push(op, operands)
    })
}

/// The body, leaving unchanged each carry that only its own next value reads. `simplify` would drop such a carry, but
/// it might also peel an iteration off the loop, which the transfers' steps do not allow.
fn without_idle_counters(body: &Graph, is_used: impl Iterator<Item = bool>) -> Region {
    let uses = body.use_counts();
    region(body.types(body.parameters()), |b, state| {
        let mut results = b.inline(body, state);
        for (carry, is_used) in is_used.enumerate() {
            let (old, new) = (body.parameters()[carry], body.results()[carry]);
            let step = body.producer(new);
            if !is_used && step.op.is_elementwise() && step.operands.contains(&old) && uses[old] + uses[new] == 2 {
                results[carry] = state[carry];
            }
        }
        results
    })
}
