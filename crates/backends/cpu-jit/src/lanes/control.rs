//! Statements, variables and masks.

use ferrox_kernel_ir::{Comparison, Reg, Statement, Type};
use itertools::{Itertools, izip};
use smallvec::smallvec;

use super::{Held, Lanes, Mask};
use crate::builder::Loop;
use crate::error::Error;
use crate::ir::{Op, Value, Values};

/// The innermost loop, with the variables that it assigns.
pub(super) struct OpenLoop {
    built: Loop,
    variables: Vec<Reg>,
    diverges: bool,
}

impl Lanes<'_> {
    /// If `statements` are a loop's body, `open_loop` is that loop.
    pub(super) fn statements(
        &mut self,
        statements: &[Statement],
        mut open_loop: Option<&mut OpenLoop>,
    ) -> Result<(), Error> {
        for statement in statements {
            match *statement {
                Statement::Let(result, expr) => {
                    self.reaches[result] = self.reach_of(expr);
                    self.held[result] = Some(self.expr(result, expr)?);
                }
                Statement::Assign(variable, value) => self.assign(variable, value),
                Statement::Load(ref results, address) => {
                    for (position, &result) in results.iter().enumerate() {
                        self.held[result] = Some(self.load(address, position));
                    }
                }
                Statement::Store(address, ref values) => {
                    values.iter().enumerate().for_each(|(position, &value)| self.store(address, position, value))
                }
                Statement::Shuffle { result, value, mask } if mask < self.kernel.threads => {
                    self.held[result] = Some(self.shuffle(value, mask as usize))
                }
                Statement::Barrier | Statement::WarpBarrier | Statement::Prefetch(_) => {}
                Statement::If { condition, ref then, ref otherwise } => self.branch(condition, then, otherwise)?,
                Statement::Loop(ref body) => self.repeat(body)?,
                Statement::BreakIf(condition) => {
                    self.break_if(condition, open_loop.as_deref_mut().expect("a break is directly in a loop"))
                }
                Statement::Atomic(..) => return Err(Error::needs_gpu(self.kernel, "an atomic")),
                Statement::Mma(_) | Statement::Tile(_) | Statement::Warp(_) => {
                    return Err(Error::needs_gpu(self.kernel, "a tensor-core matmul"));
                }
                Statement::Ballot { .. } | Statement::Shuffle { .. } | Statement::ShuffleFrom { .. } => {
                    return Err(Error::needs_gpu(self.kernel, "an exchange within a warp"));
                }
            }
        }
        Ok(())
    }

    fn assign(&mut self, variable: Reg, value: Reg) {
        let (ty, mut new) = (self.ty(variable), self.in_form_of(variable, value));
        if self.mask.as_ref().is_some_and(|mask| self.uniformity.outlives(variable, mask.depth)) {
            let (mask, old) = (self.mask_for(ty).expect("there is a mask"), self.state(&[variable]));
            new = izip!(mask, new, old).map(|(mask, new, old)| self.b.select(mask, new, old)).collect();
        }
        self.restore(&[variable], &new);
    }

    /// A variable has one form throughout: lanes, or else a vector for a float and a scalar for anything else.
    fn in_form_of(&mut self, variable: Reg, value: Reg) -> Values {
        let ty = self.ty(variable);
        match (self.uniformity.varies(variable), ty.is_float()) {
            (true, _) => self.parts(value, ty),
            (false, true) => self.parts(value, ty)[..1].into(),
            (false, false) => smallvec![self.first(value)],
        }
    }

    fn value_count(&self, variable: Reg) -> usize {
        if self.uniformity.varies(variable) { self.part_count(self.ty(variable)) } else { 1 }
    }

    /// What the variables hold. One that has not been assigned yet holds zeros.
    fn state(&mut self, variables: &[Reg]) -> Vec<Value> {
        let mut values = Vec::new();
        for &variable in variables {
            if self.held[variable].is_some() {
                values.extend(self.in_form_of(variable, variable));
                continue;
            }
            let (ty, count) = (self.ty(variable), self.value_count(variable));
            let zero = self.b.scalar(ty, 0);
            let zero = if self.uniformity.varies(variable) || ty.is_float() { self.b.splat(zero) } else { zero };
            values.extend(std::iter::repeat_n(zero, count));
        }
        values
    }

    fn restore(&mut self, variables: &[Reg], mut state: &[Value]) {
        for &variable in variables {
            let values = state.split_off(..self.value_count(variable)).expect("the state has every variable");
            let varies = self.uniformity.varies(variable);
            self.held[variable] = Some(if varies { Held::varying(values.into()) } else { Held::Uniform(values[0]) });
        }
    }

    fn nested(&mut self, statements: &[Statement], open_loop: Option<&mut OpenLoop>) -> Result<(), Error> {
        self.depth += 1;
        self.statements(statements, open_loop)?;
        self.depth -= 1;
        Ok(())
    }

    fn branch(&mut self, condition: Reg, then: &[Statement], otherwise: &[Statement]) -> Result<(), Error> {
        if let Some(condition) = self.shared_scalar(condition) {
            return self.one_of(condition, then, otherwise);
        }
        let (holds, outside) = (self.parts(condition, Type::I32), self.mask.clone());
        for (arm, is_inverted) in [(then, false), (otherwise, true)].into_iter().filter(|(arm, _)| !arm.is_empty()) {
            let parts = self.running_where(&holds, is_inverted);
            let any = self.any(&parts);
            self.mask = Some(Mask { parts, depth: self.depth + 1 });
            self.one_of(any, arm, &[])?;
            self.mask = outside.clone();
        }
        Ok(())
    }

    fn one_of(&mut self, condition: Value, then: &[Statement], otherwise: &[Statement]) -> Result<(), Error> {
        let variables = assigned(&[then, otherwise]);
        let (before, mut fork) = (self.state(&variables), self.b.begin_if(condition));
        self.nested(then, None)?;
        let after = self.state(&variables);
        self.b.begin_else(&mut fork, after, false);
        self.restore(&variables, &before);
        self.nested(otherwise, None)?;
        let after = self.state(&variables);
        let joined = self.b.end_if(fork, after);
        self.restore(&variables, &joined);
        Ok(())
    }

    fn repeat(&mut self, body: &[Statement]) -> Result<(), Error> {
        let (variables, diverges, outside) = (assigned(&[body]), self.uniformity.diverges(body), self.mask.clone());
        let mut initial = self.state(&variables);
        let count = initial.len();
        if diverges {
            initial.extend(self.running(Type::I32));
        }
        let (built, carried) = self.b.begin_loop(initial);
        self.restore(&variables, &carried);
        if diverges {
            self.mask = Some(Mask { parts: carried[count..].into(), depth: self.depth + 1 });
        }
        let mut open_loop = OpenLoop { built, variables, diverges };
        self.nested(body, Some(&mut open_loop))?;
        let mut next = self.state(&open_loop.variables);
        if diverges {
            next.extend(self.running(Type::I32));
        }
        let results = self.b.end_loop(open_loop.built, next);
        self.restore(&open_loop.variables, &results);
        self.mask = outside;
        Ok(())
    }

    fn break_if(&mut self, condition: Reg, open_loop: &mut OpenLoop) {
        let ends = if open_loop.diverges {
            let holds = self.parts(condition, Type::I32);
            let parts = self.running_where(&holds, true);
            let any = self.any(&parts);
            self.mask = Some(Mask { parts, depth: self.depth });
            self.b.not(any)
        } else {
            self.first(condition)
        };
        let state = self.state(&open_loop.variables);
        self.b.break_if(&mut open_loop.built, ends, state);
    }

    /// The mask in lanes as wide as `ty`'s, even if all threads are running.
    pub(super) fn running(&mut self, ty: Type) -> Values {
        self.mask_for(ty).unwrap_or_else(|| Values::from_elem(self.b.pattern(ty, |_| u64::MAX), self.part_count(ty)))
    }

    fn running_where(&mut self, predicate: &[Value], is_inverted: bool) -> Values {
        let running = self.running(Type::I32);
        let both = |(running, &holds)| {
            let holds = if is_inverted { self.b.not(holds) } else { holds };
            self.b.op(Op::And, Type::I32, &[holds, running])
        };
        running.into_iter().zip(predicate).map(both).collect()
    }

    fn any(&mut self, predicate: &[Value]) -> Value {
        let union = predicate.iter().copied().reduce(|x, y| self.b.op(Op::Or, Type::I32, &[x, y]));
        let (bits, zero) = (self.b.bits(union.expect("there is a part")), self.b.scalar(Type::I32, 0));
        self.b.compare(Comparison::Ne, Type::I32, bits, zero)
    }
}

fn assigned(blocks: &[&[Statement]]) -> Vec<Reg> {
    let of = |statement: &Statement| match statement {
        Statement::Assign(variable, _) => vec![*variable],
        Statement::If { then, otherwise, .. } => assigned(&[then, otherwise]),
        Statement::Loop(body) => assigned(&[body]),
        _ => Vec::new(),
    };
    blocks.iter().copied().flatten().flat_map(of).sorted_unstable().dedup().collect()
}
