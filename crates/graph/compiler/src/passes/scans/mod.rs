//! Leaves in a counted loop only what its recurrence needs.
//!
//! A step of a recurrent network has few rows, so each of its matmuls costs a launch and a reading of the weights.
//! Those that do not feed the next step, or do not depend on the last, become one matmul over all the steps.
//!
//! ```text
//! for t: h = tanh(x[t] @ w + h @ u)      =>      xw = x @ w;  for t: h = tanh(xw[t] + h @ u)
//! ```
//!
//! A sum over the steps moves only where its rounding errors stay as small as the loop's: see [`plan`].

pub mod form;
mod memory;
mod plan;
mod split;
mod stacks;
mod support;

use ferrox_ir::{Builder, Dims, Graph, Op, Value, Values, rewrite_graph};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use self::form::{Role, Scan};
use self::plan::{Plan, is_cheap};
use self::stacks::Stacks;
use super::offload::places_arrays;
use crate::Context;

/// A shorter loop has little to gain.
const FEWEST_STEPS: u64 = 4;
/// The ops that may be repeated to spare storing one array.
const MOST_RECOMPUTED: usize = 6;

/// `None` if no loop changes.
pub fn run(graph: &Graph, cx: &Context) -> Option<Graph> {
    let is_loop = |op: &Op| matches!(op, Op::Repeat { .. });
    let others = graph.nodes().filter(|(_, node)| !is_loop(&node.op)).flat_map(|(_, node)| &node.operands);
    let wanted_whole: FxHashSet<Value> = others.chain(graph.results()).copied().collect();
    let mut has_changed = false;
    let graph = rewrite_graph(graph, |b, node, operands| {
        let op =
            node.op.with_bodies(|body| run(body, cx).inspect(|_| has_changed = true).unwrap_or_else(|| body.clone()));
        let shortened = match &op {
            // Arrays that were stacked for a matmul would undo the saving of a loop that offloads.
            Op::Repeat { count, body } if *count >= FEWEST_STEPS && !body.has_effects() && !places_arrays(body) => {
                let is_residual = node.results().map(|result| !wanted_whole.contains(&result)).collect_vec();
                let shortened = shortened(b, *count, body, operands, &is_residual);
                shortened.filter(|_| cx.allows("move work out of a loop", node))
            }
            _ => None,
        };
        if shortened.is_some() {
            cx.remark(node, "rebuilt to hold only what its recurrence needs");
            has_changed = true;
        }
        shortened.unwrap_or_else(|| b.push(op, operands))
    });
    has_changed.then_some(graph)
}

fn shortened(b: &mut Builder, count: u64, body: &Graph, operands: &[Value], is_residual: &[bool]) -> Option<Values> {
    let new = recomputing_inputs(b, body, operands);
    let new = split::matmuls(&Scan::of(b, count, &new, operands)?);
    let mut scan = Scan::of(b, count, &new, operands)?;
    let mut plan = Plan::new(&scan, is_residual);
    // A matmul that one output would take out of the loop stays, if another needs it there.
    let repeated = plan.matmuls_in_loop(&scan);
    if repeated.iter().any(|&matmul| plan.late.contains(matmul)) {
        scan.recurrent.extend(repeated);
        plan = Plan::new(&scan, is_residual);
    }
    // Any rewriting puts the parameters first.
    let is_new = || new != rewrite_graph(body, |b, node, operands| b.push(node.op.clone(), operands));
    (!plan.hoisted.is_empty() || !plan.moved.is_empty() || is_new()).then(|| rebuild(b, &scan, &plan))
}

/// The body, computing for itself its slices of arrays that are cheap functions of others that it is given.
fn recomputing_inputs(outer: &Graph, body: &Graph, operands: &[Value]) -> Graph {
    fn slice(
        b: &mut Builder,
        (outer, given): (&Graph, &FxHashMap<Value, usize>),
        (sizes, starts): (&[usize], &[Value]),
        array: Value,
        ops: &mut usize,
    ) -> Option<Value> {
        let node = outer.producer(array);
        *ops = ops.checked_sub(1).filter(|_| node.op.is_elementwise() && is_cheap(&node.op))?;
        let operand = |&operand: &Value| match (outer.splat(operand), given.get(&operand)) {
            (Some(scalar), _) => Some(b.filled(scalar.clone(), sizes)),
            (_, Some(&position)) => {
                Some(b.op(Op::DynamicSlice(sizes.into()), &[&[b.parameters()[position]], starts].concat()))
            }
            _ => slice(b, (outer, given), (sizes, starts), operand, ops),
        };
        let operands: Values = node.operands.iter().map(operand).collect::<Option<_>>()?;
        Some(b.op(node.op.clone(), &operands))
    }

    let given: FxHashMap<Value, usize> = operands.iter().copied().zip(0..).skip(body.results().len()).collect();
    rewrite_graph(body, |b, node, inner| {
        if let Op::DynamicSlice(sizes) = &node.op
            && let Some(position) = b.parameter_position(inner[0])
            && position >= body.results().len()
            && let Some(value) =
                slice(b, (outer, &given), (sizes, &inner[1..]), operands[position], &mut { MOST_RECOMPUTED })
        {
            return smallvec![value];
        }
        b.push(node.op.clone(), inner)
    })
}

/// Step `index` of `stack`, in the shape `dims`.
pub fn read_step(b: &mut Builder, stack: Value, index: Value, dims: &[usize]) -> Value {
    let (starts, sizes) = step(b, stack, index);
    let slice = b.op(Op::DynamicSlice(sizes), &[&[stack], &starts[..]].concat());
    b.reshape(slice, dims)
}

/// `stack`, with `value` as its step `index`.
pub fn update_step(b: &mut Builder, stack: Value, index: Value, value: Value) -> Value {
    let (starts, sizes) = step(b, stack, index);
    let update = b.reshape(value, &sizes);
    b.op(Op::DynamicUpdateSlice, &[&[stack, update], &starts[..]].concat())
}

fn step(b: &mut Builder, stack: Value, index: Value) -> (Vec<Value>, Dims) {
    let (mut sizes, zero) = (b.dims(stack), b.like(index, 0.0));
    sizes[0] = 1;
    (std::iter::once(index).chain(sizes[1..].iter().map(|_| zero)).collect(), sizes)
}

/// Emits what precedes the loop, the loop, and what follows it. A carry that has moved out is left unchanging.
fn rebuild(outer: &mut Builder, scan: &Scan, plan: &Plan) -> Values {
    let (body, carries) = (scan.body, scan.roles.len());
    let mut stacks = Stacks::new(scan);
    let hoisted = plan.hoisted.iter().map(|&matmul| stacks.of(outer, matmul)).collect_vec();
    let empty = |&value: &Value| {
        let zero = ferrox_ir::Literal::integer(body.ty(value).element, 0);
        outer.filled(zero, &scan.stacked_dims(value))
    };
    let added = plan.added.iter().map(empty).collect_vec();
    let operands = [&scan.operands[..carries], &added, &scan.operands[carries..], &hoisted].concat();

    let (mut b, parameters) = Builder::with_parameters(outer.types(&operands));
    let (targets, rest) = parameters[carries..].split_at(added.len());
    let (invariants, sources) = rest.split_at(rest.len() - hoisted.len());
    let sources: FxHashMap<Value, Value> = plan.hoisted.iter().copied().zip(sources.iter().copied()).collect();
    let arguments = [&parameters[..carries], invariants].concat();
    let mut inner: FxHashMap<Value, Value> = body.parameters().iter().copied().zip(arguments.clone()).collect();
    let mut results = b.inline_with(body, &arguments, |b, node, operands| {
        let results = match node.results().next().and_then(|result| sources.get(&result)) {
            Some(&source) => smallvec![read_step(b, source, inner[&scan.index], &body.ty(node.result()).dims)],
            None => b.push(node.op.clone(), operands),
        };
        inner.extend(node.results().zip(results.iter().copied()));
        results
    });
    plan.moved.iter().for_each(|&carry| results[carry] = parameters[carry]);
    for (value, &target) in plan.added.iter().zip(targets) {
        results.push(update_step(&mut b, target, inner[&scan.index], inner[value]));
    }

    let mut finals = outer.push(Op::Repeat { count: scan.count as u64, body: b.finish(&results).into() }, &operands);
    plan.stored.iter().for_each(|(&value, &carry)| stacks.know(outer, value, finals[carry]));
    for &carry in &plan.moved {
        finals[carry] = match &scan.roles[carry] {
            Role::Output(value) => {
                let stack = stacks.of(outer, *value);
                stacks::reshaped(outer, stack, &body.ty(body.results()[carry]).dims)
            }
            Role::Sum { terms, .. } => stacks.total(outer, scan.operands[carry], terms),
            Role::State => unreachable!("the recurrence stays in the loop"),
        };
    }
    finals.truncate(carries);
    finals
}
