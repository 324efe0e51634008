//! Splits a loop with guards in two. An inner loop works out whether the next iteration would call the host, and runs
//! it without its guards if not. Any other iteration runs as it was written.
//!
//! ```text
//! while test(x): x = step(x)      =>      while test(x):
//!                                             while test(x) & not calls_host(x): x = silent_step(x)
//!                                             if test(x): x = step(x)
//! ```

use ferrox_device_model::Target;
use ferrox_ir::{
    BinaryOp, Builder, Callee, Direction, ElementType, Graph, Literal, Node, Op, Region, TensorType, UnaryOp,
};
use ferrox_ir::{Value, Values, region};

use super::{are_costly, calls_host, silenced, watch, with_first};
use crate::Context;
use crate::passes::loops::estimate;
use crate::passes::offload;

/// The regions of the new loops. They all have the same parameters.
pub struct Split {
    /// The type of a counter, which is the first carry, if the loop was a counted one.
    counter: Option<ElementType>,
    condition: Region,
    body: Region,
    silent_body: Region,
    /// Gives whether the body would call the host.
    calls_host: Graph,
}

impl Split {
    /// `None` if the loop calls the host outside any guard.
    pub fn of(op: &Op, cx: &Context) -> Option<Self> {
        let (counter, condition, body) = as_while(op);
        // Devices that differ on whether to call the host would run different loops, and their collectives not meet.
        let is_collective = |_: &Graph, node: &Node| matches!(node.op.callee(), Some(Callee::Collective(_)));
        let has_collectives = condition.any_node(&is_collective) || body.any_node(&is_collective);
        let silent_body = silenced(&body);
        if silent_body.has_effects() || condition.has_effects() || has_collectives || offload::places_arrays(&body) {
            return None;
        }
        let calls_host = calls_host(&body, cx);
        Some(Self { counter, condition, body, silent_body: silent_body.into(), calls_host })
    }

    /// Whether the guards test only integers that no float went into, as one that logs every so many steps does. Such
    /// guards are there to be taken.
    pub fn is_periodic(&self) -> bool {
        !self
            .calls_host
            .any_node(&|graph, node| node.operands.iter().any(|&operand| graph.ty(operand).element.is_float()))
    }

    pub fn is_worthwhile(&self, target: &Target) -> bool {
        // A handler may fail on what a guard would have kept from it.
        let has_handlers = self.calls_host.any_node(&|_, node| matches!(node.op.callee(), Some(Callee::Foreign(_))));
        !has_handlers && are_costly(&self.body, estimate::step_by_step(&self.calls_host, target), target)
    }

    /// Takes the old loop's operands, and gives its results. `optimise` is applied to the outer loop's body.
    pub fn push(&self, b: &mut Builder, operands: &[Value], optimise: impl Fn(&Graph) -> Graph) -> Values {
        let start = self.counter.map(|element| b.constant(Literal::integer(element, 0)));
        let operands: Values = start.into_iter().chain(operands.iter().copied()).collect();
        let (types, carries) = (b.types(&operands), self.body.results().len());
        let while_silent = region(types.clone(), |b, state| {
            // The loops that the test runs must not start on a state that the body never gets.
            let goes_on = b.inline(&self.condition, state)[0];
            let has_ended = b.unary(UnaryOp::Not, goes_on);
            let stops = watch(b, &self.body, has_ended, state)[0];
            [b.unary(UnaryOp::Not, stops)][..].into()
        });
        let unchanged = region(types.clone(), |_, state| state[..carries].into());
        let location = b.location();
        let body = region(types, |b, state| {
            b.locate(location);
            let mut next = b.push(Op::While { condition: while_silent, body: self.silent_body.clone() }, state);
            next.extend_from_slice(&state[carries..]);
            let goes_on = b.inline(&self.condition, &next)[0];
            next.insert(0, b.convert(goes_on, ElementType::I32));
            b.push(Op::Case(vec![unchanged, self.body.clone()]), &next)
        });
        b.push(Op::While { condition: self.condition.clone(), body: optimise(&body).into() }, &operands)
            [start.iter().len()..]
            .into()
    }
}

/// A loop's condition and body. A counted loop gets a counter, of the type given, as its first carry.
fn as_while(op: &Op) -> (Option<ElementType>, Region, Region) {
    let (count, body) = match op {
        Op::While { condition, body } => return (None, condition.clone(), body.clone()),
        Op::Repeat { count, body } => (*count, body),
        _ => unreachable!("{} is not a loop", op.name()),
    };
    let element = if count <= i32::MAX as u64 { ElementType::I32 } else { ElementType::U64 };
    let types = with_first(TensorType::scalar(element), body);
    let condition = region(types.clone(), |b, state| {
        let count = b.constant(Literal::integer(element, count.into()));
        [b.compare(Direction::Lt, state[0], count)][..].into()
    });
    let body = region(types, |b, state| {
        let counter = b.binary_with(BinaryOp::Add, state[0], 1.0);
        std::iter::once(counter).chain(b.inline(body, &state[1..])).collect()
    });
    (Some(element), condition, body)
}
