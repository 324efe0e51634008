//! Starts each collective early and reads it late, so that a GPU computes while the data travels.
//!
//! ```text
//! g = gradient of layer 2              g = gradient of layer 2
//! h = gradient of layer 1      =>      s = all-reduce g
//! s = all-reduce g                     h = gradient of layer 1
//! w = update with s                    w = update with s
//! ```

use cranelift_entity::{EntitySet, SecondaryMap};
use ferrox_ir::{Exchange, Graph, NodeId, Op, regroup};
use itertools::Itertools;

use crate::Context;
use crate::readers::{Readers, may_replace, reads};

/// How many kernels may overtake those that wait for a collective. What each makes stays in memory for longer.
const MOST_OVERTAKERS: usize = 16;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !cx.target.has_streams() || !graph.any_node(&|_, node| node.op.collective().is_some()) {
        return graph.clone();
    }
    let graph = graph.with_bodies(|body| run(body, cx));
    if !cx.allows("move collectives", None) {
        return graph;
    }
    let order = read_late(&graph, &start_early(&graph)).into_iter().map(|id| vec![id]).collect_vec();
    regroup(&graph, &order, |_, _| unreachable!("each group has one member"))
}

/// Each collective follows its last operand. A gather stays, or all of a sharded model would be whole from the start.
fn start_early(graph: &Graph) -> Vec<NodeId> {
    let mut anchors = SecondaryMap::<NodeId, Option<NodeId>>::new();
    for (id, node) in graph.nodes() {
        let moves = matches!(node.op, Op::Reshape(_))
            || node.op.collective().is_some_and(|collective| collective.exchange != Exchange::AllGather);
        let latest = node.operands.iter().filter_map(|&operand| anchors[graph.producer_id(operand)]).max();
        anchors[id] = latest.filter(|_| moves).or(Some(id));
    }
    graph.nodes().map(|(id, _)| id).sorted_by_key(|&id| anchors[id]).collect()
}

/// What needs a collective is put off until the next has started, which also fetches a layer's weights a layer ahead.
fn read_late(graph: &Graph, order: &[NodeId]) -> Vec<NodeId> {
    let readers = Readers::new(graph, order.iter().copied());
    let (mut placed, mut waiting, mut overtakers) = (Vec::new(), Vec::new(), 0);
    // The collective that is under way, and what waits for it.
    let mut unfinished = EntitySet::new();
    for &id in order {
        let node = graph.node(id);
        let spent = readers.spent_by(id).filter(|&value| may_replace(graph, node, value));
        let producers = node.operands.iter().map(|&operand| graph.producer_id(operand));
        let waits = producers.chain(spent.flat_map(|value| readers.of(value))).any(|id| unfinished.contains(id));

        let is_collective = node.op.collective().is_some();
        if is_collective || node.op.is_control_flow() || node.op.has_effects() || overtakers == MOST_OVERTAKERS {
            waiting.insert(if is_collective && !waits { 0 } else { waiting.len() }, id);
            placed.append(&mut waiting);
            unfinished.clear();
            unfinished.extend(is_collective.then_some(id));
            overtakers = 0;
        } else if waits {
            waiting.push(id);
            unfinished.insert(id);
        } else {
            placed.push(id);
            overtakers += usize::from(!waiting.is_empty() && reads(graph, node).next().is_some());
        }
    }
    placed.append(&mut waiting);
    placed
}
