//! Which registers may be read and written at each point of a kernel.

use cranelift_entity::SecondaryMap;

use super::{Checked, require};
use crate::Reg;

#[derive(Clone, Copy, Default, PartialEq)]
enum Kind {
    #[default]
    Unwritten,
    Value,
    Variable,
}

#[derive(Clone, Copy, Default)]
struct State {
    kind: Kind,
    is_in_scope: bool,
}

pub(super) struct Scopes {
    states: SecondaryMap<Reg, State>,
    /// The registers that are in scope, those of the innermost block last.
    visible: Vec<Reg>,
}

/// Where a block's registers start in [`Scopes::visible`].
pub(super) struct Scope(usize);

impl Scopes {
    pub fn new(registers: usize) -> Self {
        Self { states: SecondaryMap::with_capacity(registers), visible: Vec::new() }
    }

    pub fn open(&self) -> Scope {
        Scope(self.visible.len())
    }

    /// Returns the variables among the registers that go out of scope.
    pub fn close(&mut self, Scope(start): Scope) -> Vec<Reg> {
        let mut ended = self.visible.split_off(start);
        ended.iter().for_each(|&reg| self.states[reg].is_in_scope = false);
        ended.retain(|&reg| self.states[reg].kind == Kind::Variable);
        ended
    }

    /// Brings back into scope the variables that both branches of an `If` assigned.
    pub fn join(&mut self, [then, mut otherwise]: [Vec<Reg>; 2]) {
        otherwise.sort_unstable();
        let in_both = then.into_iter().filter(|variable| otherwise.binary_search(variable).is_ok());
        in_both.for_each(|variable| self.enter(variable, Kind::Variable));
    }

    pub fn read(&self, reg: Reg) -> Checked {
        require!(self.states[reg].kind != Kind::Unwritten, "{reg} is read before it is written");
        require!(self.states[reg].is_in_scope, "{reg} is read outside the loop or branch that wrote it");
        Ok(())
    }

    pub fn define(&mut self, value: Reg) -> Checked {
        require!(self.states[value].kind == Kind::Unwritten, "{value} is defined twice");
        self.enter(value, Kind::Value);
        Ok(())
    }

    pub fn assign(&mut self, variable: Reg) -> Checked {
        require!(self.states[variable].kind != Kind::Value, "{variable} is assigned, but is not a variable");
        if !self.states[variable].is_in_scope {
            self.enter(variable, Kind::Variable);
        }
        Ok(())
    }

    fn enter(&mut self, reg: Reg, kind: Kind) {
        self.states[reg] = State { kind, is_in_scope: true };
        self.visible.push(reg);
    }
}
