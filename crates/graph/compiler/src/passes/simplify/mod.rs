//! Replaces ops by simpler ones, and so brings the graph to the normal form that the other passes match against.
//!
//! JAX emits many broadcasts, reshapes and constants that cancel. The rules are applied as each node is rebuilt, to
//! operands that are already simple, so one sweep is enough. No rule changes a result, except that constants are
//! folded with correctly rounded maths functions.
//!
//! ```text
//! t = transpose x           =>      y = exp x
//! e = exp t
//! y = transpose e
//! ```

mod arithmetic;
mod constants;
mod control;
mod movement;
mod one_hot;

use cranelift_entity::SecondaryMap;
use ferrox_ir::{Builder, Graph, Node, Op, Value, Values, rewrite_graph};

use crate::Context;

pub(super) type Uses = SecondaryMap<Value, u32>;

/// A rewrite of one op that is not control flow.
struct Rule {
    name: &'static str,
    /// Whether kernels can only be generated for the form that it leaves.
    is_required: bool,
    apply: Apply,
}

/// Takes an op with its operands and results, and gives what replaces the results.
type Apply = fn(&mut Builder, &Op, &[Value], &[Value]) -> Option<Values>;

const fn optional(name: &'static str, apply: Apply) -> Rule {
    Rule { name, is_required: false, apply }
}

const fn required(name: &'static str, apply: Apply) -> Rule {
    Rule { name, is_required: true, apply }
}

/// The first rule that applies is taken.
const RULES: &[Rule] = &[
    required("drop empty arrays", constants::without_empty_arrays),
    optional("fold constants", constants::fold),
    required("normalise a reduction", arithmetic::reduction),
    optional("sum a one-hot axis", |b, op, operands, results| one(one_hot::sum(b, op, operands, results[0]))),
    optional("simplify arithmetic", |b, op, operands, results| {
        one(arithmetic::elementwise(b, op, operands, results[0]))
    }),
    optional("absorb a transpose", |b, op, operands, _| one(arithmetic::gemm(b, op, operands))),
    required("split a long concatenation", |b, op, operands, _| one(movement::concatenation_tree(b, op, operands))),
    required("normalise a broadcast", |b, op, operands, _| one(movement::normal_broadcast(b, op, operands))),
    optional("compose views", |b, op, operands, results| one(movement::simplify(b, op, operands, results[0]))),
];

fn one(result: Option<Value>) -> Option<Values> {
    result.map(|value| Values::from_slice(&[value]))
}

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    let uses = graph.use_counts();
    rewrite_graph(graph, |b, node, operands| translate(b, cx, &uses, node, operands))
}

/// Like [`Builder::inline`], and simplifies each node.
pub(super) fn inline(b: &mut Builder, cx: &Context, graph: &Graph, arguments: &[Value]) -> Values {
    let uses = graph.use_counts();
    b.inline_with(graph, arguments, |b, node, operands| translate(b, cx, &uses, node, operands))
}

fn translate(b: &mut Builder, cx: &Context, uses: &Uses, node: &Node, operands: &[Value]) -> Values {
    let used = || node.results().map(|result| uses[result] > 0).collect::<Vec<_>>();
    match &node.op {
        op if op.is_loop() && cx.allows("simplify a loop", node) => control::simplify_loop(b, cx, op, operands, used()),
        Op::Case(branches) if cx.allows("simplify a conditional", node) => {
            control::simplify_case(b, cx, branches, operands, &used())
        }
        // Its kernel has been shown to fit as it is.
        Op::Slices { .. } => b.push(node.op.clone(), operands),
        op if op.is_control_flow() => b.push(op.with_bodies(|body| run(body, cx)), operands),
        op => {
            let mut op = op.clone();
            op.regions_mut().into_iter().for_each(|region| *region = run(region, cx).into());
            emit_by(b, op, operands, |rule| rule.is_required || cx.allows(rule.name, node))
        }
    }
}

/// Adds the simplest equivalent of a node whose operands are already simplified. Rules build their replacements with
/// this, so a rule and all that follows from it count as one rewrite.
fn emit_all(b: &mut Builder, op: Op, operands: &[Value]) -> Values {
    emit_by(b, op, operands, |_| true)
}

/// Adds a node, or what the first rule that applies and `is_taken` makes of it.
fn emit_by(b: &mut Builder, op: Op, operands: &[Value], is_taken: impl Fn(&Rule) -> bool) -> Values {
    // What the rules replace is dropped when the graph is finished.
    let results = b.push(op.clone(), operands);
    if op.has_effects() || matches!(op, Op::Barrier | Op::AfterAll) {
        return results;
    }
    let replacement =
        |rule: &Rule| (rule.apply)(b, &op, operands, &results).filter(|new| *new == results || is_taken(rule));
    RULES.iter().find_map(replacement).unwrap_or(results)
}

pub(super) fn emit(b: &mut Builder, op: Op, operands: &[Value]) -> Value {
    emit_all(b, op, operands)[0]
}

fn reshape(b: &mut Builder, operand: Value, dims: &[usize]) -> Value {
    if b.ty(operand).dims[..] == *dims { operand } else { emit(b, Op::Reshape(dims.into()), &[operand]) }
}

fn broadcast(b: &mut Builder, operand: Value, dims: &[usize], axes: &[usize]) -> Value {
    emit(b, Op::Broadcast { dims: dims.into(), axes: axes.into() }, &[operand])
}
