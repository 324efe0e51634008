//! Makes a vmapped `while` test the predicate that it carries, where it would compute the same one again.
//!
//! Equinox writes its loops like this, and so Diffrax, Optimistix and Lineax do. Afterwards the condition tests the
//! very value that freezes the slices, which is the form that `predicate` recognises.
//!
//! ```text
//! p = test(x)                              =>      p = test(x)
//! while any(test(x)):                              while any(p):
//!     y = step(x)                                      ..
//!     x, p = select(p, y, x), p & test(y)
//! ```

use ferrox_ir::{BinaryOp, Builder, Graph, Op, Value, region, rewrite_graph};
use itertools::Itertools;

use super::axes::AxisClasses;
use super::predicate::BatchedTerm;
use crate::Context;
use crate::passes::simplify;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !graph.any_node(&|_, node| matches!(node.op, Op::While { .. })) {
        return graph.clone();
    }
    rewrite_graph(graph, |b, node, operands| {
        let mut op = node.op.with_bodies(|body| run(body, cx));
        if let Op::While { condition, body } = &mut op
            && let Some(term) = BatchedTerm::of(condition).filter(|term| !term.when_done)
            && let Some(carry) = carry_of(b, &term.tests(condition), body, operands, &cx.trial())
            && cx.allows("test a carried predicate", node)
        {
            let types = condition.types(condition.parameters());
            *condition = region(types, |b, state| term.inline_with_tests(b, condition, state, state[carry]));
        }
        b.push(op, operands)
    })
}

/// The carry that equals `tests` of the state, before the first iteration and after each.
fn carry_of(outer: &mut Builder, tests: &Graph, body: &Graph, operands: &[Value], cx: &Context) -> Option<usize> {
    let is_candidate = |&carry: &usize| {
        let (old, new) = (body.parameters()[carry], body.results()[carry]);
        let can_only_fall = body.operands_of(new, &Op::Binary(BinaryOp::And)).is_some_and(|sides| sides.contains(&old));
        can_only_fall && body.ty(old) == tests.ty(tests.results()[0])
    };
    if tests.has_effects() || tests.parameter_position(tests.results()[0]).is_some() {
        return None;
    }
    (0..body.results().len()).filter(is_candidate).find(|&carry| {
        simplify::inline(outer, cx, tests, operands)[0] == operands[carry] && stays(tests, body, carry, cx)
    })
}

/// Whether an iteration keeps the carry equal to the tests. Each test must read one slice of the state. That slice is
/// frozen where the carry is false, so its test stays false. Elsewhere the carry must become the new slice's test.
fn stays(tests: &Graph, body: &Graph, carry: usize, cx: &Context) -> bool {
    let (classes, uses) = (AxisClasses::of(tests, cx), tests.use_counts());
    let (slices, result) = (classes.independent(tests), tests.results()[0]);
    let axes_of = |value| slices.iter().map(|&class| classes.axis(tests, &classes.top, value, class)).collect_vec();
    if slices.len() != tests.ty(result).dims.iter().filter(|&&size| size > 1).count() {
        return false;
    }

    let (mut b, state) = Builder::with_parameters(body.types(body.parameters()));
    let next = b.inline(body, &state);
    let batch = b.ty(state[carry]).dims.iter().copied().filter(|&size| size > 1).collect_vec();
    let active = simplify::emit(&mut b, Op::Reshape(batch.into()), &[state[carry]]);
    let mut stepped = state.clone();
    for read in (0..next.len()).filter(|&read| uses[tests.parameters()[read]] > 0 && next[read] != state[read]) {
        let Some(axes) = axes_of(tests.parameters()[read]).into_iter().collect() else { return false };
        let dims = b.dims(state[read]);
        let is_active = simplify::emit(&mut b, Op::Broadcast { dims, axes }, &[active]);
        match b.operands_of(next[read], &Op::Select) {
            Some(&[predicate, new, old]) if predicate == is_active && old == state[read] => stepped[read] = new,
            _ => return false,
        }
    }
    let new_tests = simplify::inline(&mut b, cx, tests, &stepped)[0];
    b.producer(next[carry]).operands.contains(&new_tests) && new_tests != state[carry]
}
