//! Recognises a vmapped `while`: it goes on while any of a batch of tests holds, and freezes the slices whose test
//! has failed. Each slice can then stop by itself.
//!
//! The condition may also hold terms that all slices share, such as a limit on the steps. The carries that such a term
//! needs are not frozen, which does no harm if nothing reads them after the loop.

use ferrox_ir::{BinaryOp, Builder, Graph, NodeId, Op, Region, UnaryOp, Value, Values, region};
use itertools::Itertools;

use super::assume::{Assumptions, are_equal};
use super::guards;
use crate::Context;
use crate::passes::monoids::reduction;

/// A term of a condition that holds while some slice is not done: `any(tests)` or `not all(done)`.
pub struct BatchedTerm {
    /// The result of the reduction.
    pub reduced: Value,
    /// What it reduces.
    pub tests: Value,
    /// The element of `tests` for a slice that is done.
    pub when_done: bool,
}

impl BatchedTerm {
    /// The first such term among those that must all hold, if nothing else reads it.
    pub fn of(condition: &Graph) -> Option<Self> {
        let (uses, mut pending) = (condition.use_counts(), vec![condition.results()[0]]);
        while let Some(term) = pending.pop() {
            let node = condition.producer(term);
            let (reduced, op, when_done) = match node.op {
                _ if uses[term] > 1 => continue,
                Op::Binary(BinaryOp::And) => {
                    pending.extend(node.operands.iter().rev());
                    continue;
                }
                Op::Unary(UnaryOp::Not) => (node.operands[0], BinaryOp::And, true),
                _ => (term, BinaryOp::Or, false),
            };
            if let Some((_, tests)) = reduction(condition, reduced).filter(|found| found.0 == op && uses[reduced] == 1)
            {
                return Some(Self { reduced, tests, when_done });
            }
        }
        None
    }

    /// Inlines the condition, with other `tests` in the place of its own.
    pub fn inline_with_tests(&self, b: &mut Builder, condition: &Graph, state: &[Value], tests: Value) -> Values {
        b.inline_with(condition, state, |b, node, operands| match node.results().any(|result| result == self.reduced) {
            true => b.push(node.op.clone(), &[tests, operands[1]]),
            false => b.push(node.op.clone(), operands),
        })
    }

    /// The graph that computes the tests from the loop's state.
    pub fn tests(&self, condition: &Graph) -> Region {
        region(condition.types(condition.parameters()), |b, state| {
            let mut tests = condition.parameter_position(self.tests).map(|position| state[position]);
            b.inline_with(condition, state, |b, node, operands| {
                let results = b.push(node.op.clone(), operands);
                if node.results().any(|result| result == self.tests) {
                    tests = Some(results[condition.result_index(self.tests)]);
                }
                results
            });
            tests.into_iter().collect()
        })
    }
}

/// The reduction over the tests in the loop's condition, if the loop has that form. `is_used` says which of its results
/// are read.
pub fn batched_test(condition: &Graph, body: &Graph, is_used: &[bool], cx: &Context) -> Option<NodeId> {
    let term = BatchedTerm::of(condition).filter(|_| !condition.has_effects())?;
    let tests = term.tests(condition);
    let (mut b, state) = Builder::with_parameters(body.types(body.parameters()));
    let own_tests = b.inline(&tests, &state)[0];
    let done = Assumptions::of(&b, own_tests, term.when_done);
    let next = done.inline(&mut b, body, &state);
    // A slice that is done tests its guards only once more, so what they read must stay too.
    let guards = body.has_effects().then(|| guards::calls_host(body, cx));
    let readers = [&*tests].into_iter().chain(&guards).map(|reader| (reader, reader.use_counts())).collect_vec();
    let is_read = |carry: usize| readers.iter().any(|(reader, uses)| uses[reader.parameters()[carry]] > 0);
    let must_stay = (0..next.len()).filter(|&carry| is_used[carry] || is_read(carry));
    let pairs: Vec<_> = must_stay.map(|carry| [next[carry], done.resolve(&mut b, state[carry])]).collect();
    are_equal(b, &pairs, cx).then(|| condition.producer_id(term.reduced))
}

/// The body without the choices that its condition has already made.
pub fn assuming(condition: &Graph, body: &Graph) -> Region {
    region(body.types(body.parameters()), |b, state| {
        let holds = b.inline(condition, state)[0];
        Assumptions::of(b, holds, true).inline(b, body, state)
    })
}
