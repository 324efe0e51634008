//! Computes a value of one graph again in another, from values that the other can get.

use ferrox_ir::{Builder, Graph, Node, NodeId, Op, Value, Values};
use rustc_hash::{FxHashMap, FxHashSet};

/// A recipe is at most this long. Dropout's random bits take about 130 ops.
const MOST_OPS: usize = 256;

pub struct Recipe {
    value: Value,
    /// In the graph's order.
    pub nodes: Vec<NodeId>,
    /// What those read, besides one another.
    pub leaves: Vec<Value>,
}

/// Whether the op costs no more than reading its operands, and fuses into its users.
pub fn is_cheap(graph: &Graph, node: &Node) -> bool {
    match node.op {
        Op::Constant(_) => graph.ty(node.result()).rank() == 0,
        Op::Iota { .. } | Op::Concatenate(_) | Op::Pad(_) => true,
        ref op => op.is_elementwise() || op.is_view(),
    }
}

/// Whether the op costs far less than the matmuls of attention.
pub fn is_repeatable(graph: &Graph, node: &Node) -> bool {
    is_cheap(graph, node) || matches!(node.op, Op::Reduce { .. } | Op::Gather { .. } | Op::Constant(_))
}

impl Recipe {
    /// Follows `value` back through all that `is_computed`. `None` if that is too much.
    pub fn of(graph: &Graph, value: Value, is_computed: impl Fn(Value) -> bool) -> Option<Self> {
        let (mut recipe, mut pending, mut seen) =
            (Self { value, nodes: Vec::new(), leaves: Vec::new() }, vec![value], FxHashSet::default());
        while let Some(value) = pending.pop() {
            if !seen.insert(value) {
            } else if is_computed(value) {
                recipe.nodes.push(graph.producer_id(value));
                pending.extend(&graph.producer(value).operands);
            } else {
                recipe.leaves.push(value);
            }
            if recipe.nodes.len() > MOST_OPS {
                return None;
            }
        }
        recipe.nodes.sort_unstable();
        Some(recipe)
    }

    /// Builds the value again. `leaf` gives each of the leaves in `b`.
    pub fn build(&self, graph: &Graph, b: &mut Builder, mut leaf: impl FnMut(&mut Builder, Value) -> Value) -> Value {
        let mut built: FxHashMap<Value, Value> = self.leaves.iter().map(|&own| (own, leaf(b, own))).collect();
        let location = b.location();
        for node in self.nodes.iter().map(|&id| graph.node(id)) {
            let operands: Values = node.operands.iter().map(|operand| built[operand]).collect();
            b.locate(node.location.clone());
            built.extend(node.results().zip(b.push(node.op.clone(), &operands)));
        }
        b.locate(location);
        built[&self.value]
    }
}
