//! Has a forward scan stack O and the statistics for the backward scan, in place of the scores that it no longer saves.
//!
//! After [`residuals`](super::residuals), both loops hold the same forward pass. The second can be dropped if all that
//! it reads is provably what the first read in the same step.

use std::sync::Arc;

use ferrox_fusion::strip_reshapes;
use ferrox_ir::{Builder, Graph, Literal, Node, NodeId, Op, Value, Values, rewrite_graph};
use itertools::{Itertools, chain};
use rustc_hash::FxHashMap;

use super::axes::Array;
use super::plan::{Plan, Sharing};
use super::recipe::{Recipe, is_repeatable};
use super::scalars::Input;
use super::{Matches, prepared, run};
use crate::Context;
use crate::passes::scans::form::{Role, Scan};
use crate::passes::scans::{read_step, update_step};

/// How many arrays a plan saves: O, the row maxima and the logarithms of the sums.
const SAVED: usize = 3;

/// A loop's fused body, whose extra results or parameters are those that are saved, and how it finds its step.
struct Body {
    fused: Graph,
    original: Graph,
    index: Recipe,
}

/// Fuses the attention in every region of `graph`.
pub fn fuse_regions(graph: &Graph, cx: &Context) -> Graph {
    let (mut savers, mut readers) = (FxHashMap::<NodeId, Body>::default(), FxHashMap::default());
    for (id, reader) in graph.nodes().filter(|(_, node)| matches!(node.op, Op::Repeat { .. })) {
        let is_saver = |&id: &NodeId| {
            matches!(graph.node(id).op, Op::Repeat { .. }) && !savers.contains_key(&id) && !readers.contains_key(&id)
        };
        if let Some(saver) = reader.operands.iter().map(|&operand| graph.producer_id(operand)).find(is_saver)
            && let Some((first, second, sources)) = fuse_pair(graph, [graph.node(saver), reader], cx)
        {
            savers.insert(saver, first);
            readers.insert(id, (saver, second, sources));
        }
    }
    let mut stacks = FxHashMap::<NodeId, Values>::default();
    rewrite_graph(graph, |b, node, operands| {
        let (id, carries) = (node.results().next().map(|first| graph.producer_id(first)), node.results().len());
        match (&node.op, id) {
            (&Op::Repeat { count, .. }, Some(id)) if let Some(body) = savers.get(&id) => {
                let mut results = body.saving(b, count, operands, carries);
                stacks.insert(id, results.drain(carries..).collect());
                results
            }
            (&Op::Repeat { count, .. }, Some(id)) if let Some((saver, body, sources)) = readers.get(&id) => {
                let saved = sources.iter().flat_map(|source| &stacks[saver][SAVED * source..][..SAVED]);
                body.reading(b, count, operands, &saved.copied().collect_vec())
            }
            (op, _) => b.push(op.with_bodies(|body| run(body, cx)), operands),
        }
    })
}

/// Both bodies, and for each plan of the second that imports, which of the first's exporting plans it reads.
fn fuse_pair(graph: &Graph, loops: [&Node; 2], cx: &Context) -> Option<(Body, Body, Vec<usize>)> {
    let [Op::Repeat { count, body: first }, Op::Repeat { count: own, body: second }] = loops.map(|node| &node.op)
    else {
        return None;
    };
    let is_scan = |(body, node): (&Arc<Graph>, &Node)| Scan::of(graph, *count, body, &node.operands).is_some();
    if count != own || ![first, second].into_iter().zip(loops).all(is_scan) {
        return None;
    }
    let bodies = [first, second].map(|body| prepared(body, cx).into_owned());
    let [Some(saver), Some(reader)] = [0, 1].map(|side| Scan::of(graph, *count, &bodies[side], &loops[side].operands))
    else {
        return None;
    };
    let index = |scan: &Scan| Recipe::of(scan.body, scan.index, |value| scan.body.parameter_position(value).is_none());
    let indices = (index(&saver)?, index(&reader)?);
    let mut twins =
        Twins { saver: &saver, reader: &reader, stacks: loops[0].results().collect(), known: FxHashMap::default() };
    let [mut first, mut second] = bodies.each_ref().map(|body| Matches::of(body, cx.target));
    let mut sources = FxHashMap::default();
    for plan in &mut second.plans {
        if let Some(twin) = first.plans.iter_mut().find(|twin| twins.have_one_forward_pass(twin, plan))
            && cx.allows("save attention's result for its gradients", loops[0])
        {
            twin.sharing = Sharing::Exports;
            plan.forwards[0].wanted = twin.forwards[0].wanted.clone();
            plan.site.forwards[0].features = twin.site.forwards[0].features;
            sources.insert(plan.scores(), twin.scores());
        }
    }
    let fused = first.fuse(&bodies[0], cx);
    let exporters = first.plans.iter().filter(|plan| plan.sharing == Sharing::Exports).map(Plan::scores).collect_vec();
    let source = |plan: &Plan| exporters.iter().position(|exporter| Some(exporter) == sources.get(&plan.scores()));
    second.plans.iter_mut().filter(|plan| source(plan).is_some()).for_each(|plan| plan.sharing = Sharing::Imports);
    let saving = Body { fused, original: bodies[0].clone(), index: indices.0 };
    let reading = Body { fused: second.fuse(&bodies[1], cx), original: bodies[1].clone(), index: indices.1 };
    Some((saving, reading, second.plans.iter().filter_map(source).collect()))
}

impl Body {
    /// The loop's results, and then the stacks.
    fn saving(&self, outer: &mut Builder, count: u64, operands: &[Value], carries: usize) -> Values {
        let empty = |&saved: &Value| {
            let ty = self.fused.ty(saved);
            outer.filled(Literal::scalar(ty.element, 0.0), &[&[count as usize], &ty.dims[..]].concat())
        };
        let stacks = self.fused.results()[carries..].iter().map(empty).collect_vec();
        let all = [&operands[..carries], &stacks, &operands[carries..]].concat();
        let (mut b, parameters) = Builder::with_parameters(outer.types(&all));
        let arguments = [&parameters[..carries], &parameters[carries + stacks.len()..]].concat();
        let (mut results, index) = (b.inline(&self.fused, &arguments), self.index(&mut b, &arguments));
        for (result, &stack) in results.iter_mut().zip(&parameters).skip(carries) {
            *result = update_step(&mut b, stack, index, *result);
        }
        outer.push(Op::Repeat { count, body: b.finish(&results).into() }, &all)
    }

    fn reading(&self, outer: &mut Builder, count: u64, operands: &[Value], stacks: &[Value]) -> Values {
        let all = [operands, stacks].concat();
        let (mut b, mut arguments) = Builder::with_parameters(outer.types(&all));
        let index = self.index(&mut b, &arguments);
        for (argument, &saved) in arguments.iter_mut().zip(self.fused.parameters()).skip(operands.len()) {
            *argument = read_step(&mut b, *argument, index, &self.fused.ty(saved).dims);
        }
        let results = b.inline(&self.fused, &arguments);
        outer.push(Op::Repeat { count, body: b.finish(&results).into() }, &all)
    }

    /// The step, in a body that takes `arguments` for the original's parameters.
    fn index(&self, b: &mut Builder, arguments: &[Value]) -> Value {
        let position = |value| self.original.parameter_position(value);
        self.index.build(&self.original, b, |_, leaf| arguments[position(leaf).expect("a leaf is a counter")])
    }
}

/// Compares values of the saving loop with those of the reading loop, in the same step.
struct Twins<'a> {
    saver: &'a Scan<'a>,
    reader: &'a Scan<'a>,
    /// The saver's results.
    stacks: Values,
    known: FxHashMap<[Value; 2], bool>,
}

impl Twins<'_> {
    fn have_one_forward_pass(&mut self, first: &Plan, second: &Plan) -> bool {
        let [lhs, rhs] = [first, second].map(|plan| &plan.forwards[0].problem);
        // A pass without values is wanted only for its statistics.
        let has_values = second.site.forwards[0].values.is_some();
        let inputs = |plan: &Plan| {
            let term = |&term: &Value| match plan.site.trace.algebra.scalars.as_input(term) {
                Some(Input::Term { array, negated }) => Some((array.clone(), *negated)),
                _ => None,
            };
            let matrices =
                chain!(plan.site.factors.iter().flatten(), plan.site.forwards[0].values.iter().filter(|_| has_values))
                    .map(|array| (array.clone(), false));
            matrices.chain(plan.forwards[0].terms.iter().filter_map(term)).collect_vec()
        };
        let (own, others) = (inputs(first), inputs(second));
        (&lhs.batch, lhs.query, &first.site.keys, lhs.element, lhs.scale)
            == (&rhs.batch, rhs.query, &second.site.keys, rhs.element, rhs.scale)
            && lhs.logits == rhs.logits
            && (!has_values || lhs.weights == rhs.weights)
            && (&first.site.trace.ratios, own.len()) == (&second.site.trace.ratios, others.len())
            && own.iter().zip(&others).all(|(own, other)| own.1 == other.1 && self.are_same_array(&own.0, &other.0))
    }

    /// The saver's value of which `read` is the saved copy.
    fn saved(&self, read: Value) -> Option<Value> {
        let carry = self.stacks.iter().position(|stack| Some(stack) == self.reader.inputs.get(&read))?;
        if let Role::Output(value) = self.saver.roles[carry] { Some(value) } else { None }
    }

    fn are_same_array(&mut self, first: &Array, second: &Array) -> bool {
        match self.saved(second.value) {
            Some(saved) => second.with(saved).origin(self.saver.body) == *first,
            None => first.order == second.order && self.are_same([first.value, second.value]),
        }
    }

    /// Whether two values have the same elements in the same order. A matmul that is computed again is not followed:
    /// its author has asked for less to be saved.
    fn are_same(&mut self, values: [Value; 2]) -> bool {
        let scans = [self.saver, self.reader];
        let values = [0, 1].map(|side| strip_reshapes(scans[side].body, values[side]));
        if let Some(&known) = self.known.get(&values) {
            return known;
        }
        let [first, second] = [0, 1].map(|side| scans[side].body.producer(values[side]));
        let outside = |side: usize| {
            let (scan, value) = (scans[side], values[side]);
            let invariant = scan.body.parameter_position(value).filter(|&position| position >= scan.roles.len());
            [scan.inputs.get(&value).copied(), invariant.map(|position| scan.operands[position])]
        };
        let are_same = match self.saved(values[1]) {
            Some(saved) => saved == values[0],
            None if outside(0) != [None; 2] => outside(0) == outside(1),
            None => {
                let operands = first.operands.iter().zip(&second.operands);
                (first.op == second.op && first.results().len() == 1)
                    && is_repeatable(scans[0].body, first)
                    && scans[0].body.types(&first.operands) == scans[1].body.types(&second.operands)
                    && operands.into_iter().all(|(&own, &other)| self.are_same([own, other]))
            }
        };
        *self.known.entry(values).or_insert(are_same)
    }
}
