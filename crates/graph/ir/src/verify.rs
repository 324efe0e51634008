//! Checks a finished graph against the typing rules.

use crate::infer::infer;
use crate::{Graph, Op, TypeError};

/// Checks, here and in every region, that operands precede their users and that each node has the types its op gives.
pub fn verify(graph: &Graph) -> Result<(), TypeError> {
    for (id, node) in graph.nodes().filter(|(_, node)| !matches!(node.op, Op::Parameter(..))) {
        let fail = |reason: &str| Err(TypeError::new(graph, &node.op, &node.operands, reason.into()));
        if node.operands.iter().any(|&operand| graph.producer_id(operand) >= id) {
            return fail("an operand is defined after its use");
        }
        if !infer(graph, &node.op, &node.operands)?.iter().eq(node.results().map(|value| graph.ty(value))) {
            return fail("the results have other types than the op gives");
        }
        node.op.regions().into_iter().try_for_each(|region| verify(region))?;
    }
    Ok(())
}
