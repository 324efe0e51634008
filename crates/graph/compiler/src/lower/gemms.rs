//! Lists the matmuls that a generated kernel computes, for the API trace and for profiles.

use ferrox_ir::{Gemm, Graph, Node, Op};

/// Those of one launch of `op`. By now a dot in a fusion is `[batch, m, k]` by `[batch, k, n]`, on the tensor cores.
pub fn of_kernel(op: &Op) -> Vec<Gemm> {
    let (Op::Fusion(body) | Op::Batch { body, .. }) = op else { return Vec::new() };
    let gemms: Vec<_> = body.nodes().filter_map(|(_, node)| of_node(body, node)).collect();
    if let Op::Batch { count, .. } = op { gemms.repeat(*count) } else { gemms }
}

fn of_node(graph: &Graph, node: &Node) -> Option<Gemm> {
    let operand = |position: usize| graph.ty(node.operands[position]);
    match &node.op {
        Op::Dot(dot) => Some(Gemm::of([0, 1].map(operand), [false; 2], dot.precision, dot.result)),
        Op::RaggedDot(dot) => Some(Gemm::of_ragged_dot(dot, [0, 1, 2].map(operand))),
        _ => None,
    }
}
