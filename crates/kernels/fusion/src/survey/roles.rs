//! The part that each output plays in a kernel of a given number of rows.

use ferrox_device_model::Target;
use ferrox_ir::{Graph, Node, NodeId, Op, Value};
use ferrox_kernel_ir::WARP;

use crate::group::{UNROLLED, in_place_targets, reduced_extent};

/// The most elements of a [`Role::Short`] output. Each has a thread, and every block of a GPU has this many.
pub const MOST_SHORT: usize = WARP;

/// How an output is shared out among threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// So few elements in each row that every lane computes them all.
    Narrow(usize),
    /// This many elements in each row, spread over its lanes. If a staged reduction has an input of that extent, they
    /// are taken in its order, and likewise in that of a transform.
    Wide(usize, Option<NodeId>),
    /// Too small to cut into rows; the first block computes it on the side.
    Short,
    /// A reduction of `[blocks, rows, columns]` over the rows of each block, which the block takes one after another.
    ColumnSums { rows: usize, columns: usize },
    /// An [`Op::Update`], with a row for each of its lanes.
    Scatter,
    /// Laid over the tiles of the kernel's matmuls.
    Tiled,
    /// Stored by the first block, as it computes a matmul's [prologue](super::Prologue).
    InPrologue,
}

/// How many elements a kernel computes to produce `output`.
pub fn domain(graph: &Graph, output: Value) -> usize {
    let node = graph.producer(output);
    match (&node.op, in_place_targets(graph, node)) {
        (Op::Update(_), targets) => graph.ty(node.operands[targets.len()]).dims[0],
        (_, [_]) => graph.ty(node.operands[1]).count(),
        _ => graph.ty(output).count(),
    }
}

/// The blocks, rows in each and columns of a reduction that could take the role of [`Role::ColumnSums`].
pub fn column_sum_shape(graph: &Graph, node: &Node) -> Option<[usize; 3]> {
    let Op::Reduce { axes, .. } = &node.op else { return None };
    let shape: [usize; 3] = graph.ty(node.operands[0]).dims[..].try_into().ok()?;
    (axes[..] == [1] && shape[1] > 1 && shape[2] >= WARP).then_some(shape)
}

pub(super) fn role(graph: &Graph, nodes: &[NodeId], output: Value, rows: usize, target: &Target) -> Option<Role> {
    let (node, count) = (graph.producer(output), domain(graph, output));
    if let Some([blocks, block_rows, columns]) = column_sum_shape(graph, node)
        && blocks * block_rows == rows
        && count != rows
        && (target.has_warps() || node.results().len() == 1)
    {
        return Some(Role::ColumnSums { rows: block_rows, columns });
    }
    let extent = count / rows;
    let has_that_input = |&id: &NodeId| {
        let node = graph.node(id);
        matches!(node.op, Op::Reduce { .. })
            && graph.ty(node.result()).count() == rows
            && reduced_extent(graph, node) == extent
    };
    match node.op {
        Op::Update(_) => (count == rows).then_some(Role::Scatter),
        _ if count % rows != 0 => (count <= if target.has_warps() { MOST_SHORT } else { 1 }).then_some(Role::Short),
        _ if extent <= UNROLLED => Some(Role::Narrow(extent)),
        _ => {
            let transforms = nodes.iter().copied().filter(|&id| matches!(graph.node(id).op, Op::Dft(_)));
            Some(Role::Wide(extent, transforms.max().or_else(|| nodes.iter().copied().filter(has_that_input).min())))
        }
    }
}
