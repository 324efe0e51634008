//! Rebuilds a graph in another order, with some independent nodes joined into one.

use cranelift_entity::{EntitySet, SecondaryMap};
use itertools::Itertools;
use smallvec::smallvec;

use crate::{Builder, Graph, NodeId, Op, Value, Values};

/// `groups` hold every node once, and are built in their order, except that what a group needs comes before it.
///
/// `join` builds a group of several from each member's op and operands, and gives all their results in turn.
pub fn regroup(
    graph: &Graph,
    groups: &[Vec<NodeId>],
    mut join: impl FnMut(&mut Builder, &[(&Op, Values)]) -> Values,
) -> Graph {
    let mut group_of = SecondaryMap::<NodeId, usize>::new();
    groups.iter().enumerate().for_each(|(group, members)| members.iter().for_each(|&id| group_of[id] = group));
    let (mut b, parameters) = Builder::with_parameters(graph.types(graph.parameters()));
    let mut built = SecondaryMap::<Value, Option<Value>>::new();
    let translate = |built: &SecondaryMap<Value, Option<Value>>, values: &[Value]| -> Values {
        values.iter().map(|&value| built[value].expect("no group needs itself")).collect()
    };

    let (mut pending, mut seen) = ((0..groups.len()).rev().map(|group| (group, false)).collect_vec(), EntitySet::new());
    while let Some((group, is_ready)) = pending.pop() {
        let nodes = groups[group].iter().map(|&id| graph.node(id));
        if is_ready {
            b.locate(graph.node(groups[group][0]).location.clone());
            let members = nodes.clone().map(|node| (&node.op, translate(&built, &node.operands))).collect_vec();
            let results = match &members[..] {
                [(Op::Parameter(position, _), _)] => smallvec![parameters[*position]],
                [(op, operands)] => b.push((*op).clone(), operands),
                members => join(&mut b, members),
            };
            nodes.flat_map(|node| node.results()).zip_eq(results).for_each(|(old, new)| built[old] = Some(new));
        } else if seen.insert(groups[group][0]) {
            pending.push((group, true));
            let missing = nodes.flat_map(|node| &node.operands).filter(|&&operand| built[operand].is_none());
            pending.extend(missing.map(|&operand| (group_of[graph.producer_id(operand)], false)).rev());
        }
    }
    b.finish(&translate(&built, graph.results()))
}
