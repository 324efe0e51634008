//! Variables, branches and loops.

use super::{Builder, Scope, ScopeId, Variable};
use crate::{Binary, Comparison, Expr, Reg, Regs, Statement};

/// The first branch of an `If` whose second is being built.
pub struct Then(Vec<Statement>);

/// Loops and branches that are still open, while statements are added before them.
pub struct Suspended(Vec<Scope>);

impl Builder {
    /// Until [`Builder::resume`], statements go before the loops and branches that were opened since the builder had
    /// this [depth](Builder::depth).
    pub fn suspend(&mut self, depth: usize) -> Suspended {
        Suspended(self.scopes.split_off(depth + 1))
    }

    pub fn resume(&mut self, Suspended(scopes): Suspended) {
        self.scopes.extend(scopes);
    }

    pub fn variable(&mut self, initial: Reg) -> Variable {
        let variable = Variable(self.register(self.ty(initial), self.depth()));
        self.set(variable, initial);
        variable
    }

    pub fn get(&mut self, variable: Variable) -> Reg {
        let snapshot = self.register(self.ty(variable.0), self.depth());
        self.emit(Statement::Let(snapshot, Expr::Copy(variable.0)));
        snapshot
    }

    #[track_caller]
    pub fn set(&mut self, variable: Variable, value: Reg) {
        assert_eq!(self.ty(variable.0), self.ty(value), "the value of a variable");
        self.emit(Statement::Assign(variable.0, value));
    }

    fn open(&mut self, is_branch: bool) {
        self.opened += 1;
        let id = ScopeId { depth: self.scopes.len(), serial: self.opened };
        let floor = if is_branch { id.depth } else { self.scopes[id.depth - 1].floor };
        self.scopes.push(Scope { id, floor, statements: Vec::new() });
    }

    pub fn begin_if(&mut self) {
        self.open(true);
    }

    /// The same, but whatever does not depend on the branch's own registers may be computed, or loaded, ahead of it.
    pub fn begin_hoisting_if(&mut self) {
        self.open(false);
    }

    /// The statements since [`Builder::begin_if`] run only where `condition` holds.
    pub fn end_if(&mut self, condition: Reg) {
        let then = self.close();
        self.emit(Statement::If { condition, then, otherwise: Vec::new() });
    }

    /// Ends the statements since [`Builder::begin_if`], and starts those for the other threads.
    pub fn begin_else(&mut self) -> Then {
        let then = Then(self.close());
        self.open(true);
        then
    }

    pub fn end_else(&mut self, condition: Reg, Then(then): Then) {
        let otherwise = self.close();
        self.emit(Statement::If { condition, then, otherwise });
    }

    pub fn begin_loop(&mut self) {
        self.open(false);
    }

    pub fn break_if(&mut self, condition: Reg) {
        self.emit(Statement::BreakIf(condition));
    }

    pub fn end_loop(&mut self) {
        let body = self.close();
        self.emit(Statement::Loop(body));
    }

    pub fn when(&mut self, condition: Reg, then: impl FnOnce(&mut Self)) {
        if self.constants[condition] == Some(1) {
            return then(self);
        }
        self.begin_if();
        then(self);
        self.end_if(condition);
    }

    /// Runs one of two branches, and returns what that one returned.
    pub fn choose(
        &mut self,
        condition: Reg,
        then: impl FnOnce(&mut Self) -> Regs,
        otherwise: impl FnOnce(&mut Self) -> Regs,
    ) -> Regs {
        let outside = self.depth();
        self.open(true);
        let values = then(self);
        let results: Vec<_> = values.iter().map(|&value| Variable(self.register(self.ty(value), outside))).collect();
        results.iter().zip(values).for_each(|(&result, value)| self.set(result, value));
        let then = self.begin_else();
        let values = otherwise(self);
        results.iter().zip(values).for_each(|(&result, value)| self.set(result, value));
        self.end_else(condition, then);
        results.into_iter().map(|result| self.get(result)).collect()
    }

    /// Runs `body` for each index in `start..end`, by steps of `step`.
    pub fn for_range(&mut self, start: Reg, end: Reg, step: i64, body: impl FnOnce(&mut Self, Reg)) {
        let (counter, index) = self.begin_range(start, end);
        body(self, index);
        self.end_range(counter, step);
    }

    /// The first half of [`Builder::for_range`], for a client that cannot lend the builder to a closure.
    pub fn begin_range(&mut self, start: Reg, end: Reg) -> (Variable, Reg) {
        let counter = self.variable(start);
        self.begin_loop();
        let index = self.get(counter);
        let done = self.compare(Comparison::Le, end, index);
        self.break_if(done);
        (counter, index)
    }

    pub fn end_range(&mut self, counter: Variable, step: i64) {
        let index = self.get(counter);
        let next = self.binary_with(Binary::Add, index, step);
        self.set(counter, next);
        self.end_loop();
    }

    pub(super) fn close(&mut self) -> Vec<Statement> {
        self.scopes.pop().expect("a scope is open").statements
    }
}
