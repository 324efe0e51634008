//! Gives one launch to independent fusions that have the same body, such as an optimiser's update of equal leaves.
//!
//! A fusion that makes little but the program's results is put off until something needs it, and by then it may have
//! been joined by others. The body is still assembled once, and finds its buffers in a table.
//!
//! ```text
//! a = fusion(w1, g1) { .. }      =>      a, b = batch 2 (w1, g1, w2, g2) { .. }
//! b = fusion(w2, g2) { .. }
//! ```

use cranelift_entity::SecondaryMap;
use ferrox_fusion::{MOST_BUFFERS, is_pipelined, strip_reshapes};
use ferrox_ir::{Graph, NodeId, Op, Value, regroup};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Context;
use crate::readers::{Readers, may_replace};

/// What waiting keeps in memory is at most the size of the parameters and results, over this.
const MEMORY_RATIO: usize = 32;
/// Keeping a value of this size costs nothing.
const NEGLIGIBLE_BYTES: usize = 64;

#[derive(Default)]
struct Group {
    members: Vec<NodeId>,
    /// Waiting groups that must run before this one. Its depth is greater than theirs, unless it is a reshape.
    needs: Vec<usize>,
    depth: u32,
    /// The temporaries that its members make, and those that they are the last to read.
    made: usize,
    held: usize,
    has_run: bool,
}

#[derive(Default)]
struct Queue {
    groups: Vec<Group>,
    order: Vec<Vec<NodeId>>,
    /// No group before this one is waiting.
    oldest: usize,
    /// The sums over the waiting groups.
    made: usize,
    held: usize,
}

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !cx.target.launches_are_expensive() {
        return graph.clone();
    }
    let graph = graph.with_bodies(|body| run(body, cx));
    let order = order(&graph);
    if order.iter().all(|members| members.len() == 1) || !cx.allows("batch equal kernels", None) {
        return graph;
    }
    regroup(&graph, &order, |b, members| {
        let op = Op::Batch { count: members.len(), body: members[0].0.regions()[0].clone() };
        b.push(op, &members.iter().flat_map(|(_, operands)| operands).copied().collect_vec())
    })
}

fn order(graph: &Graph) -> Vec<Vec<NodeId>> {
    let lasting = || graph.parameters().iter().chain(graph.results()).map(|&value| strip_reshapes(graph, value));
    let budget = lasting().map(|value| graph.ty(value).bytes() / MEMORY_RATIO).sum::<usize>();
    let lasting: FxHashSet<Value> = lasting().collect();
    let temporary_bytes = |value| if lasting.contains(&value) { 0 } else { graph.ty(value).bytes() };
    let readers = Readers::new(graph, graph.nodes().map(|(id, _)| id));

    let (mut queue, mut open) = (Queue::default(), FxHashMap::default());
    let mut group_of = SecondaryMap::<NodeId, usize>::new();
    for (id, node) in graph.nodes() {
        let spent = readers.spent_by(id).collect_vec();
        let matters = |&&value: &&Value| graph.ty(value).bytes() > NEGLIGIBLE_BYTES || may_replace(graph, node, value);
        let earlier = spent.iter().filter(matters).flat_map(|&value| readers.of(value)).filter(|&other| other != id);
        let needs = node.operands.iter().map(|&operand| graph.producer_id(operand)).chain(earlier);
        let needs = needs.map(|other| group_of[other]).filter(|&group| !queue.groups[group].has_run).collect_vec();

        let is_fusion = matches!(node.op, Op::Fusion(_));
        let depth = needs.iter().map(|&group| queue.groups[group].depth).max().unwrap_or(0) + u32::from(is_fusion);
        let made = if is_fusion { node.results().map(temporary_bytes).sum() } else { 0 };
        let fills_device = matches!(&node.op, Op::Fusion(body) if body.any_node(&is_pipelined));
        let waits = matches!(node.op, Op::Reshape(_)) || is_fusion && !fills_device && made <= budget / 8;
        let is_idle = node.operands.is_empty() && !is_fusion;
        if queue.made + if waits || is_idle { 0 } else { queue.held } > budget {
            queue.run_all();
        }

        let mut index = queue.groups.len();
        if waits && is_fusion {
            let most = MOST_BUFFERS / (node.operands.len() + node.results().len());
            let latest = open.entry((&node.op, depth)).or_insert(index);
            if queue.groups.get(*latest).is_some_and(|group| group.has_run || group.members.len() >= most) {
                *latest = index;
            }
            index = *latest;
        }
        if index == queue.groups.len() {
            queue.groups.push(Group { depth, ..Group::default() });
        }
        group_of[id] = index;
        queue.add(index, id, needs, made, spent.into_iter().map(temporary_bytes).sum());
        if !waits {
            queue.run(index);
        }
    }
    queue.run_all();
    queue.order
}

impl Queue {
    fn add(&mut self, index: usize, id: NodeId, needs: Vec<usize>, made: usize, held: usize) {
        let group = &mut self.groups[index];
        group.members.push(id);
        group.needs.extend(needs);
        (group.made, group.held) = (group.made + made, group.held + held);
        (self.made, self.held) = (self.made + made, self.held + held);
    }

    fn run(&mut self, index: usize) {
        let mut pending = vec![(index, false)];
        while let Some((index, is_ready)) = pending.pop() {
            let group = &mut self.groups[index];
            if is_ready {
                (self.made, self.held) = (self.made - group.made, self.held - group.held);
                self.order.push(std::mem::take(&mut group.members));
            } else if !std::mem::replace(&mut group.has_run, true) {
                pending.push((index, true));
                pending.extend(group.needs.iter().rev().map(|&need| (need, false)));
            }
        }
    }

    fn run_all(&mut self) {
        (std::mem::replace(&mut self.oldest, self.groups.len())..self.groups.len()).for_each(|index| self.run(index));
    }
}
