//! Improves the folds of segments that scatters have become.

mod indices;
mod join;

use ferrox_ir::{Graph, Op, rewrite_graph};

use crate::with_bodies;

pub fn run(graph: &Graph) -> Graph {
    if !graph.any_node(&|_, node| matches!(node.op, Op::FoldSegments(_))) {
        return graph.clone();
    }
    let graph = rewrite_graph(graph, |b, node, operands| b.push(with_bodies(&node.op, run), operands));
    join::run(&indices::run(&graph))
}
