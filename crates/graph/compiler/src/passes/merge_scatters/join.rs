//! Joins independent reductions over the same segments, so that one loop loads the indices and computes what they share.
//!
//! The gradient of every gather from one table of indices is such a reduction.

use cranelift_entity::SecondaryMap;
use ferrox_ir::{Builder, Graph, NodeId, Op, Value, Values, regroup};
use itertools::Itertools;
use rustc_hash::FxHashMap;

/// Each reduction adds its totals and its loads in flight to a thread's registers.
const MOST_JOINED: usize = 3;

pub fn run(graph: &Graph) -> Graph {
    // Reductions with as many others on the longest path to them cannot need one another.
    let mut depths = SecondaryMap::<NodeId, u32>::new();
    let (mut groups, mut open) = (Vec::<Vec<NodeId>>::new(), FxHashMap::default());
    for (id, node) in graph.nodes() {
        depths[id] = node.operands.iter().map(|&operand| depths[graph.producer_id(operand)]).max().unwrap_or(0);
        let mut group = groups.len();
        // Joining moves nodes, which calls to the host must not be.
        if matches!(node.op, Op::SegmentedReduce(_)) && !graph.has_effects() {
            depths[id] += 1;
            let (count, shape) = (node.results().len(), |value| &graph.ty(value).dims);
            let key = (depths[id], &node.operands[2 * count..], shape(node.operands[count]));
            let (first, members) = open.entry(key).or_insert((group, 0));
            if *members == MOST_JOINED {
                (*first, *members) = (group, 0);
            }
            (group, *members) = (*first, *members + 1);
        }
        if group == groups.len() { groups.push(vec![id]) } else { groups[group].push(id) }
    }
    regroup(graph, &groups, join)
}

fn join(b: &mut Builder, reductions: &[(&Op, Values)]) -> Values {
    let bodies = reductions.iter().map(|(op, _)| op.regions()[0]).collect_vec();
    let scalars = bodies.iter().flat_map(|body| body.types(body.results())).collect_vec();
    let (mut joined, parameters) = Builder::with_parameters([&scalars[..], &scalars].concat());
    let (mut results, mut initial, mut inputs) = (Vec::new(), Vec::<Value>::new(), Vec::<Value>::new());
    for (body, (_, operands)) in bodies.into_iter().zip(reductions) {
        let count = body.results().len();
        let sides = [0, scalars.len()].map(|side| &parameters[side + results.len()..][..count]);
        results.extend(joined.inline(body, &sides.concat()));
        initial.extend(&operands[..count]);
        inputs.extend(&operands[count..2 * count]);
    }
    let bounds = &reductions[0].1[reductions[0].1.len() - 2..];
    b.push(Op::SegmentedReduce(joined.finish(&results).into()), &[&initial, &inputs, bounds].concat())
}
