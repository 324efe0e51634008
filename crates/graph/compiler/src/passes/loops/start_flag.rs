//! Splits a `while` at the iteration after which no slice is at its start any more.
//!
//! A solver that reuses the last stage of a step as the first of the next must know whether there was a last step.
//! Diffrax asks that of the whole batch at once, which ties the slices together. But once no slice has the flag, none
//! gets it again, so the rest of the loop has independent slices.
//!
//! ```text
//! while test: step(any(first))      =>      while test & any(first): step(any(first))
//!                                           while test: step(false)
//! ```

use ferrox_ir::{BinaryOp, Builder, ElementType, Graph, Op, TensorType, region};

use super::assume::{Assumptions, are_equal};
use crate::Context;
use crate::passes::monoids::reduction;

/// The two loops, which have the carries of the one that they replace.
pub fn split(op: &Op, cx: &Context) -> Option<[Op; 2]> {
    let Op::While { condition, body } = op else { return None };
    // Both loops would test the condition for the iteration between them.
    if condition.has_effects() {
        return None;
    }
    let mut flags = body.nodes().flat_map(|(_, node)| node.results()).filter_map(|any| {
        let (_, flags) = reduction(body, any)
            .filter(|&(op, _)| op == BinaryOp::Or && *body.ty(any) == TensorType::scalar(ElementType::Bool))?;
        body.parameter_position(flags).filter(|&carry| carry < body.results().len())
    });
    let flag = flags.find(|&flag| stays_clear(body, flag, cx))?;

    let types = body.types(body.parameters());
    let while_starting = region(types.clone(), |b, state| {
        let goes_on = b.inline(condition, state)[0];
        let axes: Vec<_> = (0..b.ty(state[flag]).rank()).collect();
        let is_starting = b.reduce(BinaryOp::Or, state[flag], &axes);
        [b.and(goes_on, is_starting)][..].into()
    });
    let rest = region(types, |b, state| {
        let mut next = Assumptions::of(b, state[flag], false).inline(b, body, state);
        next[flag] = state[flag];
        next
    });
    let rest = crate::passes::simplify::run(&rest, &cx.trial()).into();
    Some([
        Op::While { condition: while_starting, body: body.clone() },
        Op::While { condition: condition.clone(), body: rest },
    ])
}

/// Whether the carry is false everywhere after an iteration, if it was before.
fn stays_clear(body: &Graph, flag: usize, cx: &Context) -> bool {
    let (mut b, state) = Builder::with_parameters(body.types(body.parameters()));
    let clear = Assumptions::of(&b, state[flag], false);
    let pair = [clear.inline(&mut b, body, &state)[flag], clear.resolve(&mut b, state[flag])];
    are_equal(b, &[pair], cx)
}
