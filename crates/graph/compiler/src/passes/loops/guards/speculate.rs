//! Runs a loop with guards as one kernel, in which each slice takes the silent branches and notes whether it should
//! have. If any should not have, the results are dropped and the loop runs as it was written.
//!
//! ```text
//! y = loop(x)      =>      y, has_called = slices { watched loop(x) }
//!                          if any(has_called): y = loop(x)
//! ```
//!
//! A loop that is no kernel can do the same in a CUDA graph, which stops at the first iteration that meets a loud branch.
//!
//! A vmapped `while` tests the guards of the slices that are done, too, for as long as any other runs. So a slice with
//! guards runs one more iteration once it is done, and stands for all those.

use cranelift_entity::SecondaryMap;
use ferrox_device_model::Target;
use ferrox_fusion::strip_reshapes;
use ferrox_ir::{
    BinaryOp, Builder, Callee, Direction, ElementType, Graph, Literal, Node, NodeId, Op, Region, Slicing, Value, Values,
};
use ferrox_ir::{TensorType, region, rewrite, rewrite_graph};
use itertools::Itertools;

use super::{is_loud, silenced, watched, with_first};
use crate::passes::loops::predicate::BatchedTerm;
use crate::passes::monoids::reduction;

/// A kernel may take this share of its rival's time. It is lost if a guard does call the host, and nothing says how
/// often one will.
const MOST_AT_STAKE: f64 = 0.25;

/// A `while` that takes this many iterations counts as a call to the host. It may be one that only another slice's call
/// would have ended, or one that no slice would have run on its last state. At a microsecond each, they take a second.
const MOST_ITERATIONS: f64 = (1 << 20) as f64;

/// The most memory that a CUDA graph may take for a copy of its loop's initial state.
const MOST_COPIED_BYTES: usize = 64 << 20;

/// How long a kernel may take for a loop that takes `rival` seconds as it was written. The loop's initial state must
/// outlive the kernel, so the kernel works on a copy.
pub fn time_allowed(rival: f64, outer: &Graph, op: &Op, operands: &[Value], target: &Target) -> f64 {
    MOST_AT_STAKE * rival - 2.0 * copied_bytes(outer, op, operands) as f64 / target.bandwidth
}

fn copied_bytes(outer: &Graph, op: &Op, operands: &[Value]) -> usize {
    let carries = &operands[..op.regions().last().expect("a loop has a body").results().len()];
    carries.iter().filter(|&&carry| outer.splat(carry).is_none()).map(|&carry| outer.ty(carry).bytes()).sum()
}

/// Whether a loop whose guards check values should first run without them, with a kernel for each step.
pub fn suits_graph(outer: &Graph, op: &Op, operands: &[Value], target: &Target) -> bool {
    // A handler may fail on what a guard would have kept from it.
    let is_foreign = |_: &Graph, node: &Node| matches!(node.op.callee(), Some(Callee::Foreign(_)));
    let has_handlers = op.regions().iter().any(|region| silenced(region).any_node(&is_foreign));
    target.has_streams() && !has_handlers && copied_bytes(outer, op, operands) <= MOST_COPIED_BYTES
}

/// The results of a loop that runs without its guards, and again with them if it met a loud branch.
pub fn in_graph(b: &mut Builder, op: Op, operands: &[Value]) -> Values {
    let lone = region(b.types(operands), |inner, state| {
        inner.locate(b.location());
        inner.push(op.clone(), state)
    });
    // An inner kernel that should have called the host needs no fallback of its own.
    let lone = rewrite(&lone, &mut |b, op, operands| {
        let Op::Case(branches) = op else { return None };
        let any = b.operands_of(operands[0], &Op::Convert(ElementType::I32))?[0];
        let flags = if matches!(b.producer(any).op, Op::Reduce { .. }) { b.producer(any).operands[0] } else { any };
        let is_fallback = matches!(b.producer(strip_reshapes(b, flags)).op, Op::Slices { .. })
            && matches!(&branches[..], [kept, again] if !kept.has_effects() && again.has_effects());
        is_fallback.then(|| b.push(Op::Case(vec![branches[0].clone(), stub(&branches[0])]), operands))
    });
    let mut results = b.inline(&watched(&lone), operands);
    results.rotate_left(1);
    unless_called(b, &results, op, operands)
}

/// The graph with each loud branch reduced to a sign that it is one. What it sends the host no longer ties the slices
/// together then.
pub fn with_stubs(graph: &Graph) -> Graph {
    rewrite_graph(graph, |b, node, operands| match &node.op {
        Op::Case(branches) if let Some(silent) = branches.iter().find(|branch| !is_loud(branch)) => {
            let branch = |branch: &Region| if is_loud(branch) { stub(silent) } else { with_stubs(branch).into() };
            b.push(Op::Case(branches.iter().map(branch).collect()), operands)
        }
        op => b.push(op.with_bodies(with_stubs), operands),
    })
}

fn stub(silent: &Graph) -> Region {
    region(silent.types(silent.parameters()), |b, arguments| {
        let message = [b.constant(Literal::integer(ElementType::I32, 0)), b.op(Op::AfterAll, &[])];
        b.push(Op::Send { channel: 0 }, &message);
        b.inline(&silenced(silent), arguments)
    })
}

/// Each `any(tests)` whose only use is to send a guard into its loud branch. A slice may take it over its own tests.
pub fn batched_tests(graph: &Graph, uses: &SecondaryMap<Value, u32>) -> Vec<NodeId> {
    let guards = graph.nodes().filter_map(|(_, node)| match &node.op {
        Op::Case(branches) if branches.len() == 2 && is_loud(&branches[1]) => Some(node.operands[0]),
        _ => None,
    });
    let test = |index: Value| {
        let any = graph.operands_of(index, &Op::Convert(ElementType::I32))?[0];
        let is_any = graph.ty(any).element == ElementType::Bool && reduction(graph, any)?.0 == BinaryOp::Or;
        (is_any && uses[index] + uses[any] == 2).then(|| graph.producer_id(any))
    };
    guards.filter_map(test).collect()
}

/// A slice's vmapped `while` that goes on until an iteration has found it done, and so has left its state as it was.
pub fn with_idle_iteration(b: &mut Builder, condition: &Graph, body: &Graph, operands: &[Value]) -> Values {
    let term = BatchedTerm::of(condition).expect("the loop was vmapped");
    let (tests, ty) = (term.tests(condition), condition.ty(term.tests));
    let types = with_first(ty.clone(), body);
    let condition = region(types.clone(), |b, state| term.inline_with_tests(b, condition, &state[1..], state[0]));
    let body =
        region(types, |b, state| [&*tests, body].into_iter().flat_map(|part| b.inline(part, &state[1..])).collect());
    let not_done = b.filled(Literal::integer(ElementType::Bool, (!term.when_done).into()), &ty.dims);
    b.push(Op::While { condition, body }, &[&[not_done], operands].concat())[1..].into()
}

/// The graph with a guard in each `while`, which fires after [`MOST_ITERATIONS`].
fn bounded(graph: &Graph) -> Graph {
    rewrite_graph(graph, |b, node, operands| {
        let op = node.op.with_bodies(bounded);
        let Op::While { condition, body } = &op else { return b.push(op, operands) };
        let (types, nothing) =
            (with_first(TensorType::scalar(ElementType::I32), body), region([], |_, _| Values::new()));
        let condition = region(types.clone(), |b, state| b.inline(condition, &state[1..]));
        let body = region(types, |b, state| {
            let is_late = b.compare_with(Direction::Ge, state[0], MOST_ITERATIONS);
            let index = b.convert(is_late, ElementType::I32);
            b.push(Op::Case(vec![nothing.clone(), stub(&nothing)]), &[index]);
            std::iter::once(b.binary_with(BinaryOp::Add, state[0], 1.0)).chain(b.inline(body, &state[1..])).collect()
        });
        let zero = b.constant(Literal::integer(ElementType::I32, 0));
        b.push(Op::While { condition, body }, &[&[zero], operands].concat())[1..].into()
    })
}

/// A slice's graph without its guards, and with a last result that says whether the slice would have called the host.
pub fn watched_slice(slice: &Graph, slicing: &mut Slicing) -> Graph {
    let rank = slicing.counts.len();
    slicing.result_axes.push((0..rank).map(Some).collect());
    let (mut b, parameters) = Builder::with_parameters(slice.types(slice.parameters()));
    let mut results = b.inline(&watched(&bounded(slice)), &parameters);
    let has_called = results.remove(0);
    results.push(b.reshape(has_called, &vec![1; rank]));
    b.finish(&results)
}

/// The kernel's results, or those of `as_written` on the loop's `operands` if the kernel's last says that any slice
/// would have called the host.
pub fn unless_called(b: &mut Builder, of_kernel: &[Value], as_written: Op, operands: &[Value]) -> Values {
    let (&has_called, results) = of_kernel.split_last().expect("the kernel watches its guards");
    let axes = (0..b.ty(has_called).rank()).collect_vec();
    let any = b.reduce(BinaryOp::Or, has_called, &axes);
    let (index, arguments) = (b.convert(any, ElementType::I32), [results, operands].concat());
    let (types, location) = (b.types(&arguments), b.location());
    let kept = region(types.clone(), |_, arguments| arguments[..results.len()].into());
    let again = region(types, |b, arguments| {
        b.locate(location);
        b.push(as_written, &arguments[results.len()..])
    });
    b.push(Op::Case(vec![kept, again]), &[&[index], &arguments[..]].concat())
}
