//! Makes the reductions between devices fewer and smaller. Small ones, such as those of a model's gradients, are
//! joined, so that they share the wait for the other devices.

use cranelift_entity::SecondaryMap;
use ferrox_ir::{
    BinaryOp, Builder, Collective, ElementType, Exchange, Graph, NodeId, Op, Value, Values, regroup, rewrite_graph,
};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::smallvec;

/// Beyond this the wait is a small part of the time, and starting early, to overlap with kernels, gains more.
const MOST_BYTES: usize = 4 << 20;

pub fn run(graph: &Graph) -> Graph {
    if !graph.any_node(&|_, node| node.op.collective().is_some()) {
        return graph.clone();
    }
    let graph = round_halfway(&reduce_sums_once(&graph.with_bodies(run)));
    regroup(&graph, &groups(&graph), join)
}

/// Adds before reducing instead of after, as for the gradient that several layers give their common input.
fn reduce_sums_once(graph: &Graph) -> Graph {
    let uses = graph.use_counts();
    let reduction_behind = |graph: &Graph, value: Value| {
        let mut flat = value;
        while is_reshape_or_rounding(graph, flat) {
            flat = graph.producer(flat).operands[0];
        }
        let exchange = &graph.producer(flat).op.collective()?.exchange;
        matches!(exchange, Exchange::AllReduce(BinaryOp::Add) | Exchange::ReduceScatter(BinaryOp::Add)).then_some(flat)
    };
    rewrite_graph(graph, |b, node, operands| {
        let is_sum = node.op == Op::Binary(BinaryOp::Add) && node.operands.iter().all(|&operand| uses[operand] == 1);
        if is_sum
            && let Some((x, y)) = reduction_behind(b, operands[0]).zip(reduction_behind(b, operands[1]))
            && b.producer(x).op == b.producer(y).op
        {
            let (op, [x, y]) = (b.producer(x).op.clone(), [x, y].map(|reduced| b.producer(reduced).operands[0]));
            let sum = b.binary(BinaryOp::Add, x, y);
            let reduced = b.op(op, &[sum]);
            let reduced = b.reshape(reduced, &graph.ty(node.result()).dims);
            return smallvec![b.convert(reduced, graph.ty(node.result()).element)];
        }
        b.push(node.op.clone(), operands)
    })
}

/// An all-reduce is a reduce-scatter and then an all-gather. A large sum that is rounded to 16 bits is rounded between
/// the two, which gives the same result for three quarters of the traffic.
fn round_halfway(graph: &Graph) -> Graph {
    let uses = graph.use_counts();
    rewrite_graph(graph, |b, node, operands| {
        if let Op::Convert(element) = node.op
            && is_reshape_or_rounding(graph, node.result())
            && uses[node.operands[0]] == 1
            && let Op::Reshape(dims) = b.producer(operands[0]).op.clone()
            && let reduction = b.producer(b.producer(operands[0]).operands[0]).clone()
            && let Some(sum) =
                reduction.op.collective().filter(|sum| sum.exchange == Exchange::AllReduce(BinaryOp::Add))
            && let (ty, size) = (b.ty(operands[0]).clone(), sum.group_size())
            && ty.bytes() > MOST_BYTES
            && ty.count().is_multiple_of(size)
        {
            let pieces = b.reshape(reduction.operands[0], &[size, ty.count() / size]);
            let own = b.exchange(&Exchange::ReduceScatter(BinaryOp::Add), &sum.groups, pieces);
            let rounded = b.convert(own, element);
            let all = b.exchange(&Exchange::AllGather, &sum.groups, rounded);
            return smallvec![b.reshape(all, &dims)];
        }
        b.push(node.op.clone(), operands)
    })
}

/// Sums of 16-bit floats are reduced in f32 and then rounded, and adding two of them first only spares a rounding.
fn is_reshape_or_rounding(graph: &Graph, value: Value) -> bool {
    let node = graph.producer(value);
    match node.op {
        Op::Convert(ElementType::Bf16 | ElementType::F16) => graph.ty(node.operands[0]).element == ElementType::F32,
        ref op => matches!(op, Op::Reshape(_)),
    }
}

/// The nodes in their order, but with those that are joined in the place of the last of them.
fn groups(graph: &Graph) -> Vec<Vec<NodeId>> {
    // Collectives with equally many after them, on the longest path, cannot depend on each other.
    let mut heights = SecondaryMap::<NodeId, usize>::new();
    for (id, node) in graph.nodes().rev() {
        let height = heights[id] + usize::from(node.op.collective().is_some());
        for producer in node.operands.iter().map(|&operand| graph.producer_id(operand)) {
            heights[producer] = heights[producer].max(height);
        }
    }
    let (mut joined, mut open) = (Vec::<Vec<NodeId>>::new(), FxHashMap::default());
    for (id, node) in graph.nodes() {
        let mut group = joined.len();
        // Joining moves nodes, and those with effects must stay in order.
        if let Some(Collective { exchange, groups, .. }) = node.op.collective().filter(|_| !graph.has_effects())
            && matches!(exchange, Exchange::AllReduce(_) | Exchange::ReduceScatter(_))
        {
            let bytes: usize = node.operands.iter().map(|&operand| graph.ty(operand).bytes()).sum();
            let (latest, total) = open.entry((heights[id], exchange, groups)).or_insert((group, 0));
            if *total + bytes > MOST_BYTES {
                (*latest, *total) = (group, 0);
            }
            (group, *total) = (*latest, *total + bytes);
        }
        if group == joined.len() { joined.push(vec![id]) } else { joined[group].push(id) }
    }
    joined.sort_by_key(|members| members.last().copied());
    joined
}

fn join(b: &mut Builder, members: &[(&Op, Values)]) -> Values {
    let collectives = members.iter().filter_map(|(op, _)| op.collective()).collect_vec();
    let pieces = collectives.iter().flat_map(|collective| &collective.pieces).copied().collect();
    let operands = members.iter().flat_map(|(_, operands)| operands).copied().collect_vec();
    b.push(Collective { pieces, ..collectives[0].clone() }.into(), &operands)
}
