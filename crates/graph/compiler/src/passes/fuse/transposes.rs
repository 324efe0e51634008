//! Offers the fuser the choice of storing a large transpose that feeds a reduction.
//!
//! A view is otherwise never stored. But a kernel with reductions has no tile to transpose in, so if it reads one array
//! along its rows and another across them, as a norm over a transposed axis does, every element of one costs a cache line.

use cranelift_entity::EntitySet;
use ferrox_device_model::Target;
use ferrox_fusion::LEAST_STRIDED_BYTES;
use ferrox_ir::{Graph, Node, NodeId, Op, Value};

pub fn worth_storing(graph: &Graph, target: &Target) -> Vec<NodeId> {
    let (mut reduced, mut transposes) = (EntitySet::<Value>::new(), Vec::new());
    for (id, node) in graph.nodes().rev().filter(|_| target.has_warps()) {
        let is_reduced = node.results().any(|result| reduced.contains(result));
        match node.op {
            Op::Reduce { .. } => reduced.extend(node.operands.iter().copied()),
            Op::Transpose(_) if is_reduced && moves_minor_axis(graph, node, target) => transposes.push(id),
            _ if is_reduced && (node.op.is_elementwise() || matches!(node.op, Op::Reshape(_))) => {
                reduced.extend(node.operands.iter().copied())
            }
            _ => {}
        }
    }
    transposes
}

/// Whether the transpose is large, and puts the elements of each sector of its operand far apart.
fn moves_minor_axis(graph: &Graph, node: &Node, target: &Target) -> bool {
    let (Op::Transpose(order), ty) = (&node.op, graph.ty(node.operands[0])) else { return false };
    let (Some(&minor), Some(size)) = (order.last(), ty.dims.last()) else { return false };
    minor != order.len() - 1 && size * ty.element.bytes() >= target.sector_bytes && ty.bytes() >= LEAST_STRIDED_BYTES
}
