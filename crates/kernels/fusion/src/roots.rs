//! The first choice of stored values, from the graph's structure alone.

use std::hash::BuildHasher;

use cranelift_entity::{EntitySet, SecondaryMap};
use ferrox_ir::{BinaryOp, Graph, Node, NodeId, Op, Value};
use rustc_hash::FxBuildHasher;

use crate::group::{in_place_targets, is_fusible, strip_reshapes};
use crate::plan::is_pipelined;

/// Operands in one first cluster, which bounds the length of its kernel and the number of its buffers.
const MOST_OPERANDS: u32 = 380;
/// Ops in an expression that every kernel recomputes without asking.
const MOST_TRIVIAL_OPS: u32 = 12;
/// Ops, counted as a tree, in an expression that each segmented reduction computes for itself.
const MOST_SEGMENTED_OPS: u32 = 96;

pub struct Seeds {
    pub roots: EntitySet<NodeId>,
    /// Values that must be in memory whatever is fused.
    pub pinned: EntitySet<Value>,
    /// Nodes that kernels recompute even when they are stored.
    pub trivial: EntitySet<NodeId>,
}

/// How a node's elements are asked for.
#[derive(Clone, Copy, Default, PartialEq)]
enum Demand {
    #[default]
    None,
    /// Each at most once, by one root, through the views that `path` sums up.
    Once {
        root: NodeId,
        path: u64,
    },
    /// Only by segmented reductions, which ask for rows in an order of their own.
    Segmented,
    Repeated,
}

pub fn roots(graph: &Graph) -> Seeds {
    let (mut pinned, mut targets) = (EntitySet::new(), EntitySet::new());
    pinned.extend(graph.results().iter().map(|&result| strip_reshapes(graph, result)));
    for (_, node) in graph.nodes() {
        let in_place = in_place_targets(graph, node);
        let stored = if is_fusible(&node.op) { in_place } else { &node.operands };
        pinned.extend(stored.iter().map(|&operand| strip_reshapes(graph, operand)));
        pinned.extend(node.results().filter(|_| matches!(node.op, Op::Update(_))));
        targets.extend(in_place.iter().map(|&target| graph.producer_id(strip_reshapes(graph, target))));
    }
    let segmented = segmented_operands(graph);
    let between_transforms = between_transforms(graph);
    let trivial = trivial_nodes(graph, &targets);
    let tree_sizes = tree_sizes(graph, &pinned);
    let others =
        graph.nodes().filter(|(_, node)| !matches!(node.op, Op::Slice(_))).flat_map(|(_, node)| &node.operands);
    let mut has_other_readers_than_slices = EntitySet::new();
    has_other_readers_than_slices.extend(others.map(|&operand| graph.producer_id(operand)));

    let (mut roots, mut demands, mut sizes) =
        (EntitySet::new(), SecondaryMap::<NodeId, Demand>::new(), SecondaryMap::<NodeId, u32>::new());
    for (id, node) in graph.nodes().rev() {
        let is_in_place = !in_place_targets(graph, node).is_empty();
        let is_root = match (&node.op, demands[id]) {
            _ if !is_fusible(&node.op) || is_in_place || node.results().any(|result| pinned.contains(result)) => true,
            (Op::Reduce { .. } | Op::SegmentedReduce(_) | Op::Dft(_) | Op::Dot(_) | Op::RaggedDot(_), _) => true,
            (Op::Reshape(_), _) => false,
            _ if between_transforms.contains(id) => true,
            _ if segmented.contains(id) => false,
            _ if trivial.contains(id) => false,
            (_, Demand::Segmented) if tree_sizes[node.result()] <= MOST_SEGMENTED_OPS => false,
            (_, Demand::Once { root, .. }) => sizes[root] + node.operands.len() as u32 > MOST_OPERANDS,
            (Op::Pad(_), _) if !has_other_readers_than_slices.contains(id) && pads_computed_array(graph, node) => false,
            (op, _) => !op.is_view() && !widens_computed_float(graph, node),
        };
        if is_root {
            roots.insert(id);
        }
        let demand = if is_root { Demand::Once { root: id, path: 0 } } else { demands[id] };
        for (position, &operand) in node.operands.iter().enumerate() {
            let asked = match demand {
                _ if reduces_wide_segments(graph, node, position) => Demand::Segmented,
                Demand::Segmented if !repeats(graph, node, position) => Demand::Segmented,
                // What an in-place update reads may be its own target, which only the cost model's plan can tell.
                Demand::Once { root, path } if !is_in_place && !repeats(graph, node, position) => {
                    sizes[root] += 1;
                    let keeps_order = node.op.is_elementwise() || matches!(node.op, Op::Reshape(_));
                    Demand::Once {
                        root,
                        path: if keeps_order { path } else { FxBuildHasher.hash_one((path, id, position)) },
                    }
                }
                _ => Demand::Repeated,
            };
            let so_far = &mut demands[graph.producer_id(operand)];
            *so_far = if *so_far == Demand::None || *so_far == asked { asked } else { Demand::Repeated };
        }
    }
    Seeds { roots, pinned, trivial }
}

/// Whether the node gives the result of an elementwise op a border, as a stencil does. If that result is stored and not
/// the padded array, its kernel has the same shape as those of its neighbours, and can join them.
fn pads_computed_array(graph: &Graph, node: &Node) -> bool {
    graph.producer(node.operands[0]).op.is_elementwise() && !repeats(graph, node, 0)
}

/// Whether the node casts the result of an elementwise op to a wider float. That result is the cheaper one to store.
fn widens_computed_float(graph: &Graph, node: &Node) -> bool {
    let Op::Convert(to) = node.op else { return false };
    let from = graph.ty(node.operands[0]).element;
    let mut source = graph.producer(node.operands[0]);
    while matches!(source.op, Op::Reshape(_) | Op::Transpose(_)) {
        source = graph.producer(source.operands[0]);
    }
    from.is_float() && from.bytes() == 2 && to.bytes() > 2 && source.op.is_elementwise()
}

/// The operands of transforms that are computed from another's results. The two may run along different axes, and only the
/// cost model can tell in which kernel the work between them belongs.
fn between_transforms(graph: &Graph) -> EntitySet<NodeId> {
    let (mut follows, mut operands) = (EntitySet::new(), EntitySet::new());
    for (id, node) in graph.nodes() {
        let followed = node.operands.iter().filter(|&&operand| follows.contains(graph.producer_id(operand)));
        let followed = followed.map(|&operand| graph.producer_id(strip_reshapes(graph, operand))).collect::<Vec<_>>();
        if matches!(node.op, Op::Dft(_)) {
            operands.extend(followed);
            follows.insert(id);
        } else if !followed.is_empty() && is_fusible(&node.op) {
            follows.insert(id);
        }
    }
    operands
}

/// Where both operands of a pipelined matmul are concatenations along K, the kernel reads the parts where they lie.
fn segmented_operands(graph: &Graph) -> EntitySet<NodeId> {
    let mut operands = EntitySet::new();
    for (_, matmul) in graph.nodes().filter(|(_, node)| is_pipelined(graph, node)) {
        let ids = [0, 1].map(|side| graph.producer_id(matmul.operands[side]));
        if ids.map(|id| &graph.node(id).op) == [&Op::Concatenate(2), &Op::Concatenate(1)] {
            operands.extend(ids);
        }
    }
    operands
}

/// Whether the operand is the input of a segmented reduction, and has rows that fill sectors of memory, so that any
/// order reads it as fast.
fn reduces_wide_segments(graph: &Graph, node: &Node, position: usize) -> bool {
    let input = graph.ty(node.operands[position]);
    matches!(node.op, Op::SegmentedReduce(_)) && position / node.results().len() == 1 && input.dims.get(1) >= Some(&8)
}

/// The ops of each value's expression, as far as arrays that are stored or smaller than it, with repeats.
fn tree_sizes(graph: &Graph, pinned: &EntitySet<Value>) -> SecondaryMap<Value, u32> {
    let mut sizes = SecondaryMap::new();
    for (_, node) in graph.nodes().filter(|(_, node)| is_fusible(&node.op) && node.op.regions().is_empty()) {
        let inline =
            |&(position, &operand): &(usize, &Value)| !repeats(graph, node, position) && !pinned.contains(operand);
        let operands = node.operands.iter().enumerate().filter(inline).map(|(_, &operand)| sizes[operand]);
        sizes[node.result()] = operands.fold(1, u32::saturating_add);
    }
    sizes
}

/// Whether the node may ask for an element of an operand more than once.
fn repeats(graph: &Graph, node: &Node, position: usize) -> bool {
    // A loop or a branch that runs only for its effects has no result.
    let Some(result) = node.results().next() else { return false };
    let (operand, result) = (graph.ty(node.operands[position]).count(), graph.ty(result).count());
    match node.op {
        Op::SegmentedReduce(_) if (node.results().len()..2 * node.results().len()).contains(&position) => false,
        Op::Dot(_) | Op::RaggedDot(_) => true,
        Op::Pad(_) if position == 0 => result > 2 * operand,
        _ => result > operand,
    }
}

/// Constants, iotas, and a few cheap ops on those and on scalars: masks and the arithmetic of loop counters.
fn trivial_nodes(graph: &Graph, in_place_targets: &EntitySet<NodeId>) -> EntitySet<NodeId> {
    let (mut trivial, mut ops) = (EntitySet::new(), SecondaryMap::<Value, Option<u32>>::new());
    for (id, node) in graph.nodes() {
        let own = match &node.op {
            _ if in_place_targets.contains(id) => continue,
            op if !is_fusible(op) => {
                node.results().for_each(|result| ops[result] = (graph.ty(result).count() == 1).then_some(0));
                continue;
            }
            Op::Constant(_) | Op::Broadcast { .. } | Op::Reshape(_) => 0,
            Op::Binary(
                BinaryOp::Add
                | BinaryOp::Sub
                | BinaryOp::Mul
                | BinaryOp::And
                | BinaryOp::Or
                | BinaryOp::Min
                | BinaryOp::Max,
            ) => 1,
            Op::Iota { .. } | Op::Compare { .. } | Op::Select | Op::Convert(_) => 1,
            _ => continue,
        };
        let total = node.operands.iter().try_fold(own, |total, &operand| Some(total + ops[operand]?));
        ops[node.result()] = total.filter(|&total| total <= MOST_TRIVIAL_OPS);
        trivial.extend(ops[node.result()].map(|_| id));
    }
    trivial
}
