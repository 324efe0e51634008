//! Improves the folds of segments that scatters have become.

mod indices;
mod join;

use ferrox_ir::{Graph, Op};

pub fn run(graph: &Graph) -> Graph {
    if !graph.any_node(&|_, node| matches!(node.op, Op::SegmentedReduce(_))) {
        return graph.clone();
    }
    let graph = graph.with_bodies(run);
    join::run(&indices::run(&graph))
}
