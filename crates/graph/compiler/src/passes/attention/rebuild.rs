//! Rebuilds a graph with the replacements of some [`Plan`]s.
//!
//! One pass of a kernel replaces several ops, and needs the operands of all of them. So a node waits until all that it
//! needs has been built, and the nodes otherwise keep their order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use cranelift_entity::SecondaryMap;
use ferrox_device_model::Target;
use ferrox_ir::{Builder, Graph, NodeId, Op, Value, Values};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::emit::{Built, Emitter, Pending};
use super::plan::{Plan, Sharing};

/// The error is a plan that waits for its own results.
pub fn rebuild(graph: &Graph, plans: &[Plan], target: &Target) -> Result<Graph, usize> {
    let mut replaced = FxHashMap::default();
    for (index, plan) in plans.iter().enumerate() {
        replaced.extend(plan.site.replacements.iter().map(|own| (graph.producer_id(own.result.value), (index, own))));
    }
    let effects = graph.nodes().filter(|(_, node)| graph.has_effects() && node.op.has_effects()).map(|(id, _)| id);
    let previous_effect: FxHashMap<NodeId, NodeId> = effects.tuple_windows().map(|(before, id)| (id, before)).collect();

    let (mut b, parameters) = Builder::with_parameters(graph.types(graph.parameters()));
    let mut passes = plans.iter().map(|plan| Built::new(&mut b, plan)).collect_vec();
    let mut built = SecondaryMap::<NodeId, Option<Values>>::new();
    let mut waiters = FxHashMap::<NodeId, Vec<NodeId>>::default();
    let mut ready: BinaryHeap<_> = graph.nodes().map(|(id, _)| Reverse(id)).collect();
    while let Some(Reverse(id)) = ready.pop() {
        let node = graph.node(id);
        let translate = |value| translated(graph, &built, value);
        b.locate(node.location.clone());
        let results = match (&node.op, replaced.get(&id), previous_effect.get(&id)) {
            (&Op::Parameter(position, _), ..) => Ok(smallvec![parameters[position]]),
            (.., Some(&before)) if built[before].is_none() => Err(before),
            (_, Some(&(index, replacement)), _) => {
                let mut emitter = Emitter {
                    b: &mut b,
                    plan: &plans[index],
                    built: &mut passes[index],
                    translate: &translate,
                    target,
                };
                emitter.replacement(replacement).map(|value| smallvec![value]).map_err(|value| graph.producer_id(value))
            }
            (op, ..) => {
                let operands: Pending<Values> = node.operands.iter().copied().map(translate).collect();
                operands.map(|operands| b.push(op.clone(), &operands)).map_err(|value| graph.producer_id(value))
            }
        };
        match results {
            Ok(results) => {
                built[id] = Some(results);
                ready.extend(waiters.remove(&id).into_iter().flatten().map(Reverse));
            }
            Err(awaited) => waiters.entry(awaited).or_default().push(id),
        }
    }
    // The first node that is left waits for a later one, as only a replacement can.
    if let Some(id) = waiters.values().flatten().min() {
        return Err(replaced[id].0);
    }
    let translate = |value| translated(graph, &built, value);
    let mut results: Values = graph.results().iter().flat_map(|&result| translate(result)).collect();
    for (plan, built) in plans.iter().zip(&mut passes).filter(|(plan, _)| plan.sharing == Sharing::Exports) {
        results.extend(
            Emitter { b: &mut b, plan, built, translate: &translate, target }.exports().expect("every node is built"),
        );
    }
    Ok(b.finish(&results))
}

fn translated(graph: &Graph, built: &SecondaryMap<NodeId, Option<Values>>, value: Value) -> Pending<Value> {
    built[graph.producer_id(value)].as_ref().map(|results| results[graph.result_index(value)]).ok_or(value)
}
