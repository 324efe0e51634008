//! Counted loops that pass registers from each iteration to the next.

use ferrox_kernel_ir::{Reg, Regs};
use itertools::Itertools;

use super::emitter::Emitter;
use crate::index::Index;

/// For an [`Emitter`], and for whatever holds one and needs its own state in a loop's body.
pub(super) trait Loops<'a> {
    fn emitter(&mut self) -> &mut Emitter<'a>;

    /// Calls `body` for each of `trips` trips: directly if there is one, and otherwise in a loop.
    fn repeat(&mut self, trips: usize, initial: Regs, body: impl FnOnce(&mut Self, Regs, Index) -> Regs) -> Regs {
        if trips == 1 {
            return body(self, initial, Index::constant(0));
        }
        let (start, end) = (self.emitter().integer(0), self.emitter().integer(trips));
        self.carrying_loop(start, end, trips, initial, body)
    }

    /// A loop over `start..end`, within `0..extent`, that passes values from each iteration to the next.
    fn carrying_loop(
        &mut self,
        start: Reg,
        end: Reg,
        extent: usize,
        initial: Regs,
        body: impl FnOnce(&mut Self, Regs, Index) -> Regs,
    ) -> Regs {
        let variables = initial.into_iter().map(|value| self.emitter().b.variable(value)).collect_vec();
        let (counter, position) = self.emitter().b.begin_range(start, end);
        let position = self.emitter().bind(position, extent);
        let carried = variables.iter().map(|&variable| self.emitter().b.get(variable)).collect();
        let next = body(self, carried, position);
        variables.iter().zip(next).for_each(|(&variable, value)| self.emitter().b.set(variable, value));
        self.emitter().b.end_range(counter, 1);
        variables.into_iter().map(|variable| self.emitter().b.get(variable)).collect()
    }
}

impl<'a> Loops<'a> for Emitter<'a> {
    fn emitter(&mut self) -> &mut Self {
        self
    }
}
