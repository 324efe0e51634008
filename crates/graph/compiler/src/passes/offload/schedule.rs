//! Orders transfers so that an array leaves the device as soon as it is made, and comes back just ahead of its use.
//!
//! ```text
//! a = copy-to-device ha              a = copy-to-device ha
//! b = copy-to-device hb              b = copy-to-device hb
//! c = copy-to-device hc      =>      x = f(a)
//! x = f(a)                           c = copy-to-device hc
//! y = g(x, b)                        y = g(x, b)
//! z = h(y, c)                        z = h(y, c)
//! ```

use cranelift_entity::SecondaryMap;
use ferrox_fusion::strip_reshapes;
use ferrox_ir::{Graph, NodeId, Op, Space, Transfer, regroup};
use itertools::Itertools;

use crate::Context;
use crate::readers::{Readers, reads};

/// Arrays that have been asked for and not yet read take less than this many times the largest of them. It is the least
/// that fetches one array ahead of another of the same size, with room for small ones between them.
const WINDOW: usize = 3;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !super::has_transfers(graph) {
        return graph.clone();
    }
    let graph = graph.with_bodies(|body| run(body, cx));
    if !cx.allows("move transfers", None) {
        return graph;
    }
    let order = fetch_ahead(&graph, &send_early(&graph));
    // A reshape is built when something needs it, and so holds no fetch in its old place.
    let order = order.into_iter().sorted_by_key(|&id| matches!(graph.node(id).op, Op::Reshape(_)));
    regroup(&graph, &order.map(|id| vec![id]).collect_vec(), |_, _| unreachable!("each group has one member"))
}

fn goes_to(graph: &Graph, id: NodeId, space: Space) -> bool {
    graph.node(id).op.transfer().is_some_and(|transfer| transfer.to() == space)
}

/// Each copy to the host follows its last operand, and the earlier readers of an array that it updates.
fn send_early(graph: &Graph) -> Vec<NodeId> {
    let readers = Readers::new(graph, graph.nodes().map(|(id, _)| id));
    let mut anchors = SecondaryMap::<NodeId, Option<NodeId>>::new();
    for (id, node) in graph.nodes() {
        let updated = matches!(node.op.transfer(), Some(Transfer::Write(_))).then(|| node.operands[0]);
        let earlier = updated.into_iter().flat_map(|array| readers.of(strip_reshapes(graph, array)));
        let needs = node.operands.iter().map(|&operand| graph.producer_id(operand)).chain(earlier);
        anchors[id] = match goes_to(graph, id, Space::Host) || matches!(node.op, Op::Reshape(_)) {
            true => needs.filter(|&need| need < id).filter_map(|need| anchors[need]).max(),
            false => Some(id),
        };
    }
    graph.nodes().map(|(id, _)| id).sorted_by_key(|&id| anchors[id]).collect()
}

/// Each copy to the device starts just before the first reader of the earliest other copy in its [`WINDOW`].
fn fetch_ahead(graph: &Graph, order: &[NodeId]) -> Vec<NodeId> {
    let readers = Readers::new(graph, order.iter().copied());
    let mut positions = SecondaryMap::<NodeId, usize>::new();
    order.iter().enumerate().for_each(|(position, &id)| positions[id] = position);
    // Any later reader of the source may overwrite it, unless it is a fetch too.
    let deadline = |id: NodeId| {
        let rivals = reads(graph, graph.node(id)).flat_map(|source| readers.of(source));
        let rivals = rivals.filter(|&other| !goes_to(graph, other, Space::Device));
        let needs = readers.of(graph.node(id).result()).chain(rivals).map(|other| positions[other]);
        needs.filter(|&position| position > positions[id]).min().unwrap_or(order.len())
    };
    let bytes = |id: NodeId| graph.ty(graph.node(id).result()).bytes();
    let fetches = order.iter().copied().filter(|&id| goes_to(graph, id, Space::Device));
    let fetches = fetches.map(|id| (deadline(id), id)).sorted().collect_vec();
    let budget = fetches.iter().map(|&(_, id)| bytes(id)).max().unwrap_or(0).saturating_mul(WINDOW);

    // Each node runs before the one at a position, in the order of the second number.
    let mut places = SecondaryMap::<NodeId, (usize, usize)>::new();
    order.iter().for_each(|&id| places[id] = (positions[id], usize::MAX));
    let (mut oldest, mut held) = (0, 0);
    for (rank, &(_, id)) in fetches.iter().enumerate() {
        held += bytes(id);
        while held >= budget && oldest < rank {
            held -= bytes(fetches[oldest].1);
            oldest += 1;
        }
        let ready = reads(graph, graph.node(id)).map(|source| positions[graph.producer_id(source)] + 1).max();
        places[id] = (fetches[oldest].0.max(ready.unwrap_or(0)), rank);
    }
    order.iter().copied().sorted_by_key(|&id| places[id]).collect()
}
