//! Has a backward pass compute again the scores, and what follows from them, that the forward pass saved for it.
//!
//! A `scan` saves its residuals by stacking them for a second loop, and `jax.checkpoint` passes those that its policy
//! keeps through a barrier. Either way, neither side has all of attention. Once the backward pass starts from Q and K,
//! which are saved too, both sides can be fused.
//!
//! ```text
//! for i:  p = softmax(q @ k);  save p, q, k        =>      for i:  p = softmax(q @ k);  save q, k
//! for i:  dv = p[i] @ do                                   for i:  dv = softmax(q[i] @ k[i]) @ do
//! ```

use ferrox_fusion::strip_reshapes;
use ferrox_ir::{BinaryOp, Builder, Graph, Literal, Node, NodeId, Op, Value, Values, rewrite_graph};
use itertools::{Itertools, chain};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use super::recipe::{Recipe, is_cheap, is_repeatable};
use super::{Matches, Users, candidates, split};
use crate::Context;
use crate::passes::scans::form::{Role, Scan};
use crate::passes::{scans, simplify};

/// What becomes of attention's result, if that is saved too.
#[derive(Clone, Copy, PartialEq)]
enum Outputs {
    Saved,
    /// The gradient through a maximum cancels only against the result's own recipe, if the division comes late.
    Recomputed,
}

/// `None` unless that lets more attention be fused.
pub fn recompute(graph: &Graph, cx: &Context) -> Option<Graph> {
    if !graph.nodes().any(|(_, node)| matches!(node.op, Op::Repeat { .. } | Op::Barrier)) {
        return None;
    }
    let attempt = |outputs| rewritten(graph, outputs, cx).map(|graph| (Census::of(&graph, cx), graph));
    let mut best = attempt(Outputs::Saved)?;
    if best.0.stored > 0
        && let Some(second) = attempt(Outputs::Recomputed).filter(|second| second.0.fused > best.0.fused)
    {
        best = second;
    }
    (best.0.fused > Census::of(graph, cx).fused && cx.allows("compute saved scores again", None)).then_some(best.1)
}

/// How many matmuls of scores would be fused in a graph and in its regions, and how many would not.
struct Census {
    fused: usize,
    stored: usize,
}

impl Census {
    fn of(graph: &Graph, cx: &Context) -> Self {
        let split = split(graph, cx);
        let matches = Matches::of(split.as_ref().unwrap_or(graph), cx.target);
        let bodies =
            graph.nodes().filter(|(_, node)| node.op.is_control_flow()).flat_map(|(_, node)| node.op.regions());
        let own = Self { fused: matches.plans.len(), stored: matches.stored.len() };
        bodies
            .map(|body| Self::of(body, cx))
            .fold(own, |all, body| Self { fused: all.fused + body.fused, stored: all.stored + body.stored })
    }
}

fn rewritten(graph: &Graph, outputs: Outputs, cx: &Context) -> Option<Graph> {
    let users = Users::of(graph);
    let savers = graph.nodes().filter_map(|(id, node)| Some((id, Saver::of(graph, &users, node, outputs, cx)?)));
    let (savers, derived): (FxHashMap<_, _>, _) = (savers.collect(), Derived::of(graph, &users, outputs, cx));
    let saves_scores =
        |node: &Node| node.op == Op::Barrier && node.operands.iter().any(|&operand| derived.is_scores(operand));
    if savers.is_empty() && !graph.nodes().any(|(_, node)| saves_scores(node)) {
        return None;
    }
    let (mut translated, mut stacks) = (FxHashMap::default(), FxHashMap::default());
    let rewritten = rewrite_graph(graph, |b, node, operands| {
        translated.extend(node.operands.iter().copied().zip(operands.iter().copied()));
        let saver = |value: &Value| savers.get(&graph.producer_id(*value));
        let is_dropped =
            |value: &Value| saver(value).is_some_and(|saver| saver.dropped.contains_key(&graph.result_index(*value)));
        if let Some((first, saver)) = node.results().next().and_then(|first| Some((first, saver(&first)?))) {
            let (results, sources) = saver.saving(b, operands);
            stacks.insert(graph.producer_id(first), sources);
            results
        } else if node.operands.iter().any(is_dropped) {
            reading(b, graph, node, operands, &savers, &stacks)
        } else if saves_scores(node)
            && let Some(results) = barrier(b, graph, node, &derived, &translated)
        {
            results
        } else {
            b.push(node.op.clone(), operands)
        }
    });
    // The first sweep drops the readers' unused operands, and the second the stacks that then have no reader.
    Some(simplify::run(&simplify::run(&rewritten, &cx.trial()), &cx.trial()))
}

/// The values of one graph that only fused attention could give without storing the scores.
struct Derived<'a> {
    graph: &'a Graph,
    kinds: FxHashMap<Value, Kind>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// The result of a matmul of the scores, perhaps divided by their sums.
    Output,
    /// A maximum or a sum of each row, or a function of those. The scores that it is of have this many elements.
    Row(usize),
    Scores(usize),
}

impl<'a> Derived<'a> {
    fn of(graph: &'a Graph, users: &Users, outputs: Outputs, cx: &Context) -> Self {
        let candidates = candidates::find(graph, users, cx.target).into_iter().filter(|candidate| candidate.has_values);
        let mut kinds: FxHashMap<_, _> =
            candidates.map(|own| (own.scores, Kind::Scores(graph.ty(own.scores).count()))).collect();
        for (_, node) in graph.nodes().filter(|(_, node)| node.results().len() == 1) {
            let known =
                node.operands.iter().filter_map(|&operand| Some((*kinds.get(&operand)?, graph.ty(operand).count())));
            let (Some((kind, before)), count) = (known.max(), graph.ty(node.result()).count()) else { continue };
            let kind = match (kind, &node.op) {
                (Kind::Scores(_), Op::Dot(_)) | (Kind::Output, Op::Reshape(_) | Op::Transpose(_) | Op::Convert(_)) => {
                    Kind::Output
                }
                (Kind::Output, Op::Binary(BinaryOp::Div)) => Kind::Output,
                (Kind::Scores(scores), Op::Reduce { .. }) => Kind::Row(scores),
                (Kind::Row(scores), Op::Broadcast { .. }) if count >= scores => Kind::Scores(scores),
                (Kind::Row(_), _) if is_cheap(graph, node) && count == before => kind,
                (Kind::Scores(_), _) if is_cheap(graph, node) => kind,
                _ => continue,
            };
            kinds.entry(node.result()).or_insert(kind);
        }
        kinds.retain(|_, kind| *kind != Kind::Output || outputs == Outputs::Recomputed);
        Self { graph, kinds }
    }

    fn is_scores(&self, value: Value) -> bool {
        matches!(self.kinds.get(&value), Some(Kind::Scores(_)))
    }

    /// How to compute `value` from what `is_saved`, and from little else. That includes whatever lies between a saved
    /// projection and Q, so that the backward pass, which computes Q too, finds the two to be one.
    fn recipe(&self, value: Value, is_saved: impl Fn(Value) -> bool) -> Option<Recipe> {
        Recipe::of(self.graph, value, |value| {
            self.kinds.contains_key(&value)
                || (is_repeatable(self.graph, self.graph.producer(value)) && !is_saved(value))
        })
    }
}

/// A barrier without the operands that follow from scores. Those are computed after it.
fn barrier(
    b: &mut Builder,
    graph: &Graph,
    node: &Node,
    derived: &Derived,
    translated: &FxHashMap<Value, Value>,
) -> Option<Values> {
    let (dropped, kept): (Vec<Value>, Vec<Value>) =
        node.operands.iter().partition(|value| derived.kinds.contains_key(value));
    let saved: FxHashMap<Value, Value> = kept.iter().map(|&value| (strip_reshapes(graph, value), value)).collect();
    let recipes =
        dropped.iter().map(|&value| Some((value, derived.recipe(value, |value| saved.contains_key(&value))?)));
    let recipes: FxHashMap<_, _> = recipes.collect::<Option<_>>()?;
    let added = dropped.iter().flat_map(|value| &recipes[value].leaves).filter(|leaf| !saved.contains_key(leaf));
    let passed = chain!(&kept, added).copied().unique().collect_vec();
    let results = b.push(Op::Barrier, &passed.iter().map(|value| translated[value]).collect_vec());
    let after: FxHashMap<Value, Value> = passed.into_iter().zip(results).collect();
    let leaf = |b: &mut Builder, leaf| b.reshape(after[saved.get(&leaf).unwrap_or(&leaf)], &graph.ty(leaf).dims);
    Some(
        node.operands
            .iter()
            .map(|value| recipes.get(value).map_or_else(|| after[value], |recipe| recipe.build(graph, b, leaf)))
            .collect(),
    )
}

/// A scan that stacks scores for other scans.
struct Saver<'a> {
    scan: Scan<'a>,
    /// By their carries, the stacked values that their readers will compute.
    dropped: FxHashMap<usize, Recipe>,
    /// Where those readers find each leaf of the recipes.
    leaves: Vec<(Value, Place)>,
}

#[derive(Clone, Copy)]
enum Place {
    /// That operand of the loop is the same in every step.
    Invariant(usize),
    /// That operand is scanned.
    Input(usize),
    /// That result is its stack.
    Output(usize),
}

/// For each leaf of a saver, an array of the new graph, and whether that is a stack.
type Sources = Vec<(Value, (Value, bool))>;

impl<'a> Saver<'a> {
    fn of(graph: &'a Graph, users: &Users, node: &'a Node, outputs: Outputs, cx: &Context) -> Option<Self> {
        let Op::Repeat { count, body } = &node.op else { return None };
        let derived = Derived::of(body, &Users::of(body), outputs, cx);
        let fewest = derived
            .kinds
            .values()
            .filter_map(|&kind| if let Kind::Scores(count) = kind { Some(count) } else { None })
            .min()?;
        let scan = Scan::of(graph, *count, body, &node.operands)?;
        let outputs = scan.roles.iter().zip(node.results()).enumerate().filter_map(|(carry, (role, stack))| {
            if let &Role::Output(value) = role { Some((carry, value, stack)) } else { None }
        });
        let is_only_scanned = |stack: Value| {
            users[stack]
                .iter()
                .all(|user| user.is_some_and(|user| is_scanned_by(graph, graph.node(user), *count, stack)))
        };
        // A mask that varies with the layer is saved at the size of the scores.
        let is_mask =
            |value: Value| body.ty(value).count() >= fewest && matches!(body.producer(value).op, Op::Broadcast { .. });
        let (dropped, kept): (Vec<_>, Vec<_>) = outputs.partition(|&(_, value, stack)| {
            // Newer releases of JAX stack even what is the same in every step, and K must be recognisably K.
            (derived.kinds.contains_key(&value) || is_mask(value) || scan.invariant.contains(value))
                && is_only_scanned(stack)
        });
        dropped.iter().find(|&&(_, value, _)| derived.is_scores(value))?;
        let saved: FxHashMap<Value, usize> = kept.into_iter().map(|(carry, value, _)| (value, carry)).collect();
        let recipes = dropped
            .into_iter()
            .map(|(carry, value, _)| Some((carry, derived.recipe(value, |value| saved.contains_key(&value))?)));
        let dropped: FxHashMap<_, _> = recipes.collect::<Option<_>>()?;

        let mut carries = scan.roles.len();
        let place = |leaf: Value| match (body.parameter_position(leaf), saved.get(&leaf)) {
            (Some(position), _) if position >= scan.roles.len() => Place::Invariant(position),
            _ if scan.inputs.contains_key(&leaf)
                && let Some(position) = body.parameter_position(body.producer(leaf).operands[0]) =>
            {
                Place::Input(position)
            }
            (_, Some(&carry)) => Place::Output(carry),
            _ => {
                carries += 1;
                Place::Output(carries - 1)
            }
        };
        let leaves = dropped.values().flat_map(|recipe| &recipe.leaves).copied().sorted().dedup().collect_vec();
        let leaves = leaves.iter().copied().zip(leaves.iter().copied().map(place)).collect();
        Some(Self { scan, dropped, leaves })
    }

    /// The loop, which also stacks the leaves that it did not.
    fn saving(&self, outer: &mut Builder, operands: &[Value]) -> (Values, Sources) {
        let (Scan { count, body, index, .. }, carries) = (&self.scan, self.scan.roles.len());
        let added = self.leaves.iter().filter(|(_, place)| matches!(*place, Place::Output(carry) if carry >= carries));
        let added = added.map(|&(leaf, _)| leaf).collect_vec();
        let empty =
            |&leaf: &Value| outer.filled(Literal::integer(body.ty(leaf).element, 0), &self.scan.stacked_dims(leaf));
        let all =
            chain!(operands[..carries].iter().copied(), added.iter().map(empty), operands[carries..].iter().copied())
                .collect_vec();
        let (mut b, parameters) = Builder::with_parameters(outer.types(&all));
        let arguments = [&parameters[..carries], &parameters[carries + added.len()..]].concat();
        let mut inner: FxHashMap<Value, Value> = body.parameters().iter().copied().zip(arguments.clone()).collect();
        let mut results = b.inline_with(body, &arguments, |b, node, operands| {
            let results = b.push(node.op.clone(), operands);
            inner.extend(node.results().zip(results.iter().copied()));
            results
        });
        for (leaf, &stack) in added.iter().zip(&parameters[carries..]) {
            results.push(scans::update_step(&mut b, stack, inner[index], inner[leaf]));
        }
        let finals = outer.push(Op::Repeat { count: *count as u64, body: b.finish(&results).into() }, &all);
        let source = |place| match place {
            Place::Invariant(position) => (operands[position], false),
            Place::Input(position) => (operands[position], true),
            Place::Output(carry) => (finals[carry], true),
        };
        (finals[..carries].into(), self.leaves.iter().map(|&(leaf, place)| (leaf, source(place))).collect())
    }
}

/// Whether `node` is a scan of `count` steps that reads `stack` one step at a time, and in no other way.
fn is_scanned_by(graph: &Graph, node: &Node, count: u64, stack: Value) -> bool {
    let Op::Repeat { count: own, body } = &node.op else { return false };
    let (Ok(position), true) =
        (node.operands.iter().positions(|&operand| operand == stack).exactly_one(), *own == count)
    else {
        return false;
    };
    let Some(rest) = graph.ty(stack).dims.get(1..) else { return false };
    let is_step = |node: &Node| matches!(&node.op, Op::DynamicSlice(sizes) if sizes[0] == 1 && sizes[1..] == *rest);
    let mut readers = body.nodes().filter(|(_, node)| node.operands.contains(&body.parameters()[position]));
    position >= body.results().len()
        && !body.results().contains(&body.parameters()[position])
        && readers.all(|(_, node)| is_step(node))
}

/// A loop that computes its steps of the dropped stacks.
fn reading(
    outer: &mut Builder,
    graph: &Graph,
    node: &Node,
    operands: &[Value],
    savers: &FxHashMap<NodeId, Saver>,
    stacks: &FxHashMap<NodeId, Sources>,
) -> Values {
    let Op::Repeat { count, body } = &node.op else { unreachable!("only scans read a dropped stack") };
    let (mut b, parameters) = Builder::with_parameters(outer.types(operands));
    let (mut all, mut computed) = (operands.to_vec(), FxHashSet::default());
    let results = b.inline_with(body, &parameters, |b, own, inner| {
        let stack = own.operands.first().and_then(|&first| Some(node.operands[body.parameter_position(first)?]));
        if let Some(stack) = stack
            && let Some((saver, sources)) =
                savers.get(&graph.producer_id(stack)).zip(stacks.get(&graph.producer_id(stack)))
            && let Some(recipe) = saver.dropped.get(&graph.result_index(stack))
        {
            let value = recipe.build(saver.scan.body, b, |b, leaf| {
                let &(_, (source, is_stack)) =
                    sources.iter().find(|(own, _)| *own == leaf).expect("each leaf has a source");
                all.push(source);
                let parameter = b.parameter(outer.ty(source).clone());
                if is_stack {
                    scans::read_step(b, parameter, inner[1], &saver.scan.body.ty(leaf).dims)
                } else {
                    parameter
                }
            });
            computed.insert(strip_reshapes(b, value));
            return smallvec![b.reshape(value, &body.ty(own.result()).dims)];
        }
        // A barrier would hide where the scores come from, and in a loop it has nothing to keep apart.
        match own.op == Op::Barrier && inner.iter().any(|&operand| computed.contains(&strip_reshapes(b, operand))) {
            true => inner.into(),
            false => b.push(own.op.clone(), inner),
        }
    });
    outer.push(Op::Repeat { count: *count, body: b.finish(&results).into() }, &all)
}
