//! Records which nodes read each stored value, for the passes that reorder kernels. A value's last reader must stay the
//! last, or it could no longer overwrite the value or free it.

use cranelift_entity::SecondaryMap;
use ferrox_fusion::strip_reshapes;
use ferrox_ir::{Graph, Node, NodeId, Op, Value};
use itertools::Itertools;

pub struct Readers<'a> {
    graph: &'a Graph,
    lists: SecondaryMap<Value, Vec<NodeId>>,
}

impl<'a> Readers<'a> {
    /// For nodes that run in `order`.
    pub fn new(graph: &'a Graph, order: impl IntoIterator<Item = NodeId>) -> Self {
        let mut lists = SecondaryMap::<Value, Vec<NodeId>>::new();
        for id in order {
            reads(graph, graph.node(id)).for_each(|value| lists[value].push(id));
        }
        Self { graph, lists }
    }

    pub fn of(&self, value: Value) -> impl Iterator<Item = NodeId> {
        self.lists[value].iter().copied()
    }

    /// The values that the node is the last to read.
    pub fn spent_by(&self, id: NodeId) -> impl Iterator<Item = Value> {
        reads(self.graph, self.graph.node(id)).filter(move |&value| self.lists[value].last() == Some(&id))
    }
}

/// Whether one of the node's results could take the memory of `value`.
pub fn may_replace(graph: &Graph, node: &Node, value: Value) -> bool {
    node.results().any(|result| graph.ty(result) == graph.ty(value))
}

/// The stored values that a node reads.
pub fn reads(graph: &Graph, node: &Node) -> impl Iterator<Item = Value> {
    let operands = if matches!(node.op, Op::Reshape(_)) { &[] } else { &node.operands[..] };
    operands.iter().map(|&operand| strip_reshapes(graph, operand)).unique()
}
