//! Keeps a loop on the device for as long as it does not call the host.
//!
//! A *guard* is a conditional that calls the host in some of its branches only, such as Equinox's `error_if` or a
//! progress bar. Those branches are *loud*, and the others *silent*. The host has to test each guard, so it would drive
//! the whole loop, and nothing would fuse across one.
//!
//! | Module | Its job |
//! | --- | --- |
//! | this one | A graph without its loud branches, and one that tells whether it would have taken any |
//! | `speculate` | Runs the whole loop as one kernel or one CUDA graph, and again as it was written if that met a loud branch |
//! | `ahead` | Tests before each iteration whether it would take a loud branch |

pub mod ahead;
pub mod speculate;

use ferrox_device_model::Target;
use ferrox_ir::{BinaryOp, Builder, Direction, ElementType, Graph, Literal, Op, TensorType, UnaryOp, Value, Values};
use ferrox_ir::{region, rewrite};
use itertools::Itertools;

use super::estimate;
use crate::Context;
use crate::passes::simplify;

/// The body is compiled twice, which is worth it only for at least this share of an iteration's time.
const LEAST_GAIN: f64 = 0.1;

/// Whether a loop's body gains enough by running without its guards, if it then needs `extra_seconds` for other work.
pub fn are_costly(body: &Graph, extra_seconds: f64, target: &Target) -> bool {
    let [loud, silent] = [body, &silenced(body)].map(|graph| estimate::step_by_step(graph, target));
    loud - silent - extra_seconds > LEAST_GAIN * silent
}

/// Whether the graph calls the host outside any guard.
fn is_loud(graph: &Graph) -> bool {
    graph.has_effects() && silenced(graph).has_effects()
}

/// A loop whose body is not loud, as it runs if no guard calls the host.
pub fn without(op: &Op) -> Op {
    op.with_bodies(silenced)
}

/// Takes the arguments of a graph that is not loud, and gives whether it would call the host.
pub fn calls_host(graph: &Graph, cx: &Context) -> Graph {
    let first = region(graph.types(graph.parameters()), |b, state| b.inline(&watched(graph), state)[..1].into());
    simplify::run(&first, &cx.trial())
}

/// A graph that is not loud, without its calls to the host. Its first result is whether it would have made one. The
/// others mean nothing if so.
fn watched(graph: &Graph) -> Graph {
    let (mut b, parameters) = Builder::with_parameters(graph.types(graph.parameters()));
    let not_yet = b.constant(Literal::integer(ElementType::Bool, 0));
    let results = watch(&mut b, graph, not_yet, &parameters);
    b.finish(&results)
}

fn with_first(first: TensorType, graph: &Graph) -> Vec<TensorType> {
    std::iter::once(first).chain(graph.types(graph.parameters())).collect()
}

/// The graph as it runs if no guard calls the host. It still has effects if it calls the host outside any guard.
fn silenced(graph: &Graph) -> Graph {
    rewrite(graph, &mut |b, op, operands| {
        let Op::Case(branches) = op else { return None };
        let silent = branches.iter().filter(|branch| !branch.has_effects()).collect_vec();
        Some(match silent[..] {
            [] => return None,
            [only] => b.inline(only, &operands[1..]),
            [first, ..] => {
                let branches = branches.iter().map(|branch| if branch.has_effects() { first } else { branch });
                b.push(Op::Case(branches.cloned().collect()), operands)
            }
        })
    })
}

/// Inlines what [`watched`] gives. Its loops stop once it `has_called`, since a guard may be what kept them finite.
fn watch(b: &mut Builder, graph: &Graph, mut has_called: Value, arguments: &[Value]) -> Values {
    let flagged = |graph: &Graph| with_first(TensorType::scalar(ElementType::Bool), graph);
    let inner = |graph: &Graph| region(flagged(graph), |b, flag_and| watch(b, graph, flag_and[0], &flag_and[1..]));
    let mut results = b.inline_with(graph, arguments, |b, node, operands| {
        let flag_and_operands = [&[has_called], operands].concat();
        let results = match &node.op {
            Op::Repeat { count, body } => b.push(Op::Repeat { count: *count, body: inner(body) }, &flag_and_operands),
            Op::While { condition, body } => {
                // The condition may hold a guard too, so it is tested once more on the last state.
                let goes_on = |b: &mut Builder, state: &[Value]| watch(b, condition, state[0], &state[1..]);
                let watched_condition = region(flagged(condition), |b, state| {
                    let tested = goes_on(b, state);
                    let is_silent = b.unary(UnaryOp::Not, tested[0]);
                    [b.and(tested[1], is_silent)][..].into()
                });
                let op = Op::While { condition: watched_condition, body: inner(body) };
                let mut results = b.push(op, &flag_and_operands);
                let state = [&results[..], &flag_and_operands[results.len()..]].concat();
                results[0] = goes_on(b, &state)[0];
                results
            }
            Op::Case(branches) => {
                let loud = branches.iter().map(|branch| is_loud(branch)).collect_vec();
                let silent = loud.iter().positions(|is_loud| !is_loud).collect_vec();
                // An index that is out of range selects the last branch.
                let index = b.bitcast(operands[0], ElementType::U32);
                let index = b.binary_with(BinaryOp::Min, index, (branches.len() - 1) as f64);
                let has_called = loud.iter().positions(|&is_loud| is_loud).fold(has_called, |has_called, at| {
                    let is_taken = b.compare_with(Direction::Eq, index, at as f64);
                    b.or(has_called, is_taken)
                });
                if let [only] = silent[..] {
                    watch(b, &branches[only], has_called, &operands[1..])
                } else {
                    let branch = |at: usize| inner(&branches[if loud[at] { silent[0] } else { at }]);
                    let operands = [&[operands[0], has_called], &operands[1..]].concat();
                    b.push(Op::Case((0..branches.len()).map(branch).collect()), &operands)
                }
            }
            Op::Slices { slicing, body } if body.any_node(&|_, node| matches!(node.op, Op::While { .. })) => {
                let mut slicing = slicing.clone();
                slicing.operand_axes.insert(0, vec![None; slicing.counts.len()]);
                let body = region(flagged(body), |b, flag_and| watch(b, body, flag_and[0], &flag_and[1..])[1..].into());
                return b.push(Op::Slices { slicing, body }, &flag_and_operands);
            }
            op => return b.push(op.clone(), operands),
        };
        if node.op.has_effects() {
            has_called = results[0];
        }
        results[1..].into()
    });
    results.insert(0, has_called);
    results
}
