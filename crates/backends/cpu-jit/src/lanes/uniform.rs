//! Finds the registers in which a block's threads may differ.

use cranelift_entity::{EntitySet, SecondaryMap};
use ferrox_kernel_ir::{Expr, Kernel, Reg, Statement};

pub struct Uniformity {
    varying: EntitySet<Reg>,
    /// How many loops and branches are around the outermost mention of each register.
    outermost_depths: SecondaryMap<Reg, usize>,
    has_changed: bool,
}

impl Uniformity {
    pub fn of(kernel: &Kernel) -> Self {
        let outermost_depths = SecondaryMap::with_default(usize::MAX);
        let mut found = Self { varying: EntitySet::new(), outermost_depths, has_changed: kernel.threads > 1 };
        found.find_outermost_depths(&kernel.body, 0);
        while std::mem::take(&mut found.has_changed) {
            found.spread(&kernel.body, 0, 0);
        }
        found
    }

    pub fn varies(&self, reg: Reg) -> bool {
        self.varying.contains(reg)
    }

    /// Whether threads may leave the loop with this body at different times.
    pub fn diverges(&self, body: &[Statement]) -> bool {
        body.iter().any(|statement| matches!(statement, Statement::BreakIf(condition) if self.varies(*condition)))
    }

    /// Whether threads that skip the code at `depth` can see the variable.
    pub fn outlives(&self, variable: Reg, depth: usize) -> bool {
        self.outermost_depths[variable] < depth
    }

    fn find_outermost_depths(&mut self, statements: &[Statement], depth: usize) {
        for statement in statements {
            match statement {
                Statement::Assign(reg, _) | Statement::Let(_, Expr::Copy(reg)) => {
                    self.outermost_depths[*reg] = self.outermost_depths[*reg].min(depth)
                }
                Statement::If { then, otherwise, .. } => {
                    [then, otherwise].into_iter().for_each(|arm| self.find_outermost_depths(arm, depth + 1))
                }
                Statement::Loop(body) => self.find_outermost_depths(body, depth + 1),
                _ => {}
            }
        }
    }

    /// `divergent` is the depth of the innermost code that only some threads may run, or 0.
    fn spread(&mut self, statements: &[Statement], depth: usize, divergent: usize) {
        let inside = |diverges: bool| if diverges { depth + 1 } else { divergent };
        for statement in statements {
            match statement {
                Statement::Let(result, expr) => {
                    self.mark(*result, *expr == Expr::Thread || expr.operands().iter().any(|&reg| self.varies(reg)))
                }
                Statement::Assign(variable, value) => {
                    self.mark(*variable, self.varies(*value) || self.outlives(*variable, divergent))
                }
                Statement::Load(results, address) => {
                    results.iter().for_each(|&result| self.mark(result, self.varies(address.index)))
                }
                Statement::Shuffle { result, value, .. } => self.mark(*result, self.varies(*value)),
                Statement::If { condition, then, otherwise } => {
                    let divergent = inside(self.varies(*condition));
                    [then, otherwise].into_iter().for_each(|arm| self.spread(arm, depth + 1, divergent));
                }
                Statement::Loop(body) => self.spread(body, depth + 1, inside(self.diverges(body))),
                _ => {}
            }
        }
    }

    fn mark(&mut self, reg: Reg, varies: bool) {
        self.has_changed |= varies && self.varying.insert(reg);
    }
}
