//! Specialises a graph to the case that some of its predicates are known.

use ferrox_ir::{BinaryOp, Builder, ElementType, Graph, Literal, Op, UnaryOp, Value, Values};
use rustc_hash::FxHashMap;

use super::idle_updates;
use crate::Context;
use crate::passes::monoids::reduction;
use crate::passes::simplify;

/// A round of `simplify` sees through one more level of nested loops. Diffrax has three levels, and needs a round
/// before them and one after.
const MOST_ROUNDS: usize = 6;

/// Predicates of a graph under construction, each with the truth of all its elements.
pub struct Assumptions(FxHashMap<Value, bool>);

impl Assumptions {
    /// That every element of `predicate` has this `truth`, and what follows for the predicates that it is made of.
    pub fn of(graph: &Graph, predicate: Value, truth: bool) -> Self {
        let (mut known, mut pending) = (FxHashMap::default(), vec![(predicate, truth)]);
        while let Some((value, truth)) = pending.pop() {
            let node = graph.producer(value);
            let decisive = if truth { BinaryOp::And } else { BinaryOp::Or };
            match &node.op {
                _ if known.insert(value, truth).is_some() => {}
                Op::Broadcast { .. } | Op::Reshape(_) => pending.push((node.operands[0], truth)),
                Op::Unary(UnaryOp::Not) => pending.push((node.operands[0], !truth)),
                Op::Binary(op) if *op == decisive => pending.extend(node.operands.iter().map(|&side| (side, truth))),
                Op::Reduce { .. } => {
                    let is_decided = |&(op, input): &(BinaryOp, Value)| op == decisive || graph.ty(input).count() == 1;
                    pending.extend(reduction(graph, value).filter(is_decided).map(|(_, input)| (input, truth)));
                }
                _ => {}
            }
        }
        Self(known)
    }

    /// `value`, or the constant that it is known to be.
    pub fn resolve(&self, b: &mut Builder, value: Value) -> Value {
        match self.0.get(&value) {
            Some(&truth) => b.filled(Literal::integer(ElementType::Bool, truth.into()), &b.dims(value)),
            None => value,
        }
    }

    /// Like [`Builder::inline`]. Nodes are interned, so where `graph` computes an assumed predicate again, it gets the
    /// same value, and that is then replaced.
    pub fn inline(&self, b: &mut Builder, graph: &Graph, arguments: &[Value]) -> Values {
        let arguments: Values = arguments.iter().map(|&argument| self.resolve(b, argument)).collect();
        b.inline_with(graph, &arguments, |b, node, operands| {
            let results = match (&node.op, operands.first().and_then(|&first| b.splat(first))) {
                (Op::Select, Some(truth)) => [operands[if truth.bits_at(0) != 0 { 1 } else { 2 }]][..].into(),
                _ => b.push(node.op.clone(), operands),
            };
            results.into_iter().map(|result| self.resolve(b, result)).collect()
        })
    }
}

/// Whether simplifying the graph shows the two values of each pair to be the same.
pub fn are_equal(b: Builder, pairs: &[[Value; 2]], cx: &Context) -> bool {
    let mut graph = b.finish(pairs.as_flattened());
    for _ in 0..MOST_ROUNDS {
        if graph.results().chunks(2).all(|pair| pair[0] == pair[1]) {
            return true;
        }
        let simpler = simplify::run(&idle_updates::without(&graph), &cx.trial());
        if simpler == graph {
            break;
        }
        graph = simpler;
    }
    false
}
