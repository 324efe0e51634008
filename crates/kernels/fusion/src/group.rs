//! The ops that one kernel would compute.

use ferrox_ir::{Builder, Graph, Node, NodeId, Op, Value, Values};
use rustc_hash::{FxHashMap, FxHashSet};

/// Reductions and rows of up to this many elements are unrolled within one thread.
pub const UNROLLED: usize = 8;

/// A longer reduction that one thread runs alone loads this many elements before it combines any, to overlap their
/// latencies.
pub const SERIAL_UNROLL: usize = 4;

/// The elements that each lane loads before it combines any, when a warp computes a reduction to one number.
pub const LOADS_IN_FLIGHT: usize = 12;

/// Up to this many alternatives are all computed and one is selected, which keeps loads wide and in flight together.
pub const MOST_SELECTED: usize = 4;

/// The elements of a few warps. In shorter pieces of a concatenation, a warp's threads would take different branches.
const LEAST_SEARCHED_PIECE: usize = 1024;

/// Neighbouring columns of a segmented reduction that share one loop, and so its loads of indices.
pub const SEGMENT_COLUMNS: usize = 4;

/// Part of a graph: whatever lies between some outputs and the nearest values that are in memory.
#[derive(Clone, Copy)]
pub struct Group<'a> {
    pub graph: &'a Graph,
    pub outputs: &'a [Value],
    pub is_input: &'a dyn Fn(Value) -> bool,
}

impl Group<'_> {
    /// The nodes in no particular order, and the inputs.
    pub fn contents(&self) -> (Vec<NodeId>, Vec<Value>) {
        let (mut nodes, mut inputs) = (Vec::new(), Vec::new());
        let (mut seen, mut pending) = (FxHashSet::default(), self.outputs.to_vec());
        while let Some(value) = pending.pop() {
            let node = self.graph.producer(value);
            if (self.is_input)(value) {
                inputs.extend(seen.insert(value).then_some(value));
            } else if seen.insert(node.result()) {
                nodes.push(self.graph.producer_id(value));
                pending.extend(&node.operands);
            }
        }
        (nodes, inputs)
    }

    /// The group as a graph of its own, and the input that each of its parameters stands for. The order follows only from
    /// the structure, so that equal layers give equal graphs, and one kernel.
    pub fn extract(&self) -> (Graph, Vec<Value>) {
        let (graph, (nodes, inputs)) = (self.graph, self.contents());
        let (mut b, parameters) = Builder::with_parameters(graph.types(&inputs));
        let mut inner: FxHashMap<Value, Value> = inputs.iter().copied().zip(parameters).collect();
        for node in in_dependency_order(graph, &nodes).into_iter().map(|id| graph.node(id)) {
            b.locate(node.location.clone());
            let operands: Values = node.operands.iter().map(|operand| inner[operand]).collect();
            inner.extend(node.results().zip(b.push(node.op.clone(), &operands)));
        }
        (b.finish(&self.outputs.iter().map(|output| inner[output]).collect::<Values>()), inputs)
    }
}

/// `nodes` with each after its operands, and otherwise in the reverse of their order.
fn in_dependency_order(graph: &Graph, nodes: &[NodeId]) -> Vec<NodeId> {
    fn visit(graph: &Graph, id: NodeId, unplaced: &mut FxHashSet<NodeId>, order: &mut Vec<NodeId>) {
        if unplaced.remove(&id) {
            graph
                .node(id)
                .operands
                .iter()
                .for_each(|&operand| visit(graph, graph.producer_id(operand), unplaced, order));
            order.push(id);
        }
    }
    let (mut unplaced, mut order) = (nodes.iter().copied().collect(), Vec::new());
    nodes.iter().rev().for_each(|&id| visit(graph, id, &mut unplaced, &mut order));
    order
}

/// Whether a kernel can compute the node's elements. Constant arrays are read from memory.
pub fn is_fusible(op: &Op) -> bool {
    match op {
        Op::Constant(literal) => literal.ty().rank() == 0,
        Op::Iota { .. } | Op::Pad(_) | Op::Concatenate(_) | Op::Gather { .. } => true,
        Op::DynamicSlice(_) | Op::DynamicUpdateSlice | Op::Update(_) => true,
        Op::Reduce { .. } | Op::SegmentedReduce(_) | Op::Dft(_) | Op::Dot(_) | Op::RaggedDot(_) => true,
        _ => op.is_elementwise() || op.is_view(),
    }
}

/// The operands whose memory the node's results take over, writing only what changes. Such a node is always an
/// output of its kernel, and its targets are inputs.
pub fn in_place_targets<'a>(graph: &Graph, node: &'a Node) -> &'a [Value] {
    /// Rewriting a target this small costs no more than a launch, and lets the update fuse with its users.
    const REWRITTEN: usize = 64;
    match node.op {
        Op::Update(_) => &node.operands[..node.results().len()],
        Op::DynamicUpdateSlice if graph.ty(node.result()).count() > REWRITTEN => &node.operands[..1],
        _ => &[],
    }
}

/// `value`, and in turn each value whose memory the last takes over. For an op that is not a mere renaming, `updated`
/// gives the operand that one of its results takes over, both by position.
pub fn update_chain(
    graph: &Graph,
    value: Value,
    updated: impl Fn(&Node, usize) -> Option<usize>,
) -> impl Iterator<Item = Value> {
    std::iter::successors(Some(value), move |&value| {
        let (node, position) = (graph.producer(value), graph.result_index(value));
        let is_renaming = matches!(node.op, Op::Reshape(_) | Op::Barrier);
        Some(node.operands[if is_renaming { position } else { updated(node, position)? }])
    })
}

/// The parameter in which that chain ends, if it does.
pub fn updated_parameter(
    graph: &Graph,
    value: Value,
    updated: impl Fn(&Node, usize) -> Option<usize>,
) -> Option<usize> {
    graph.parameter_position(update_chain(graph, value, updated).last()?)
}

/// The value whose memory `value` shares.
pub fn strip_reshapes(graph: &Graph, mut value: Value) -> Value {
    while let Node { op: Op::Reshape(_), operands, .. } = graph.producer(value) {
        value = operands[0];
    }
    value
}

/// How many elements of its inputs a reduction combines into each result.
pub fn reduced_extent(graph: &Graph, node: &Node) -> usize {
    graph.ty(node.operands[0]).count() / graph.ty(node.result()).count()
}

/// Whether `node` is a concatenation in which a thread finds its piece, among `pieces`, by a binary search.
pub fn searches_pieces(graph: &Graph, node: &Node, pieces: usize) -> bool {
    let Op::Concatenate(axis) = node.op else { return false };
    let in_all_pieces: usize = graph.ty(node.result()).dims[axis..].iter().product();
    pieces > MOST_SELECTED && in_all_pieces >= LEAST_SEARCHED_PIECE * node.operands.len()
}
