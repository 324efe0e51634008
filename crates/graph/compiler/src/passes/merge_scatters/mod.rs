//! Improves the segmented reductions that `decompose` has made of scatters.
//!
//! A graph network scatters several arrays by one table of indices. Each becomes a reduction over rows in sorted
//! order, and alone each would load that order, and chase two indices for every row.
//!
//! ```text
//! a = segmented-reduce table[ids][order]      =>      sorted = ids[order]
//! b = segmented-reduce other[order]                   a, b = segmented-reduce table[sorted], other[order]
//! ```

mod indices;
mod join;

use ferrox_ir::{Graph, Op};

use crate::Context;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !graph.any_node(&|_, node| matches!(node.op, Op::SegmentedReduce(_))) {
        return graph.clone();
    }
    let graph = graph.with_bodies(|body| run(body, cx));
    let graph = if cx.allows("sort the indices of gathered rows", None) { indices::run(&graph) } else { graph };
    if cx.allows("join segmented reductions", None) { join::run(&graph) } else { graph }
}
