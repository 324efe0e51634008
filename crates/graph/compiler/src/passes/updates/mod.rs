//! Makes an op that touches a whole array, only to change a few windows of it, into an update of those windows.
//!
//! In a loop, such an op makes every iteration cost as much as the carry is large.
//!
//! ```text
//! y = select p, (update x, i, row), x      =>      y = update x, i, (select p, row, x[i])
//! y = total + (update zeros, i, row)       =>      y = update total, i, (total[i] + row)
//! ```
//!
//! | Module | Its job |
//! | --- | --- |
//! | `update` | One view of a scatter and a dynamic update |
//! | `choices` | The first form, which `jnp.where` and a vmapped `cond` or `while` give |
//! | `sums` | The second form, which is the gradient of a lookup in a loop |

mod choices;
mod sums;
pub mod update;

use ferrox_ir::{BinaryOp, Graph, Op, rewrite_graph};
use smallvec::smallvec;

use super::simplify;
use crate::Context;

/// The windows may hold one part in this many of their array. An element of a scatter takes about six instructions
/// where an elementwise op takes one, so with larger windows nothing is gained.
const SPARSITY: usize = 8;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !graph.any_node(&|_, node| matches!(node.op, Op::Scatter { .. } | Op::DynamicUpdateSlice)) {
        return graph.clone();
    }
    let rewritten = within(graph, 0, cx);
    if rewritten == *graph { rewritten } else { simplify::run(&rewritten, cx) }
}

/// The first `carries` parameters of the graph are those of a loop.
fn within(graph: &Graph, carries: usize, cx: &Context) -> Graph {
    rewrite_graph(graph, |b, node, operands| {
        let replacement = match node.op {
            Op::Select => choices::as_updates(b, operands).filter(|_| cx.allows("choose within a window", node)),
            Op::Binary(BinaryOp::Add) => {
                sums::as_updates(b, operands, carries, cx.target).filter(|_| cx.allows("add within a window", node))
            }
            _ => None,
        };
        let inner_carries = if node.op.is_loop() { node.results().len() } else { 0 };
        match replacement {
            Some(value) => smallvec![value],
            None => b.push(node.op.with_bodies(|body| within(body, inner_carries, cx)), operands),
        }
    })
}
