//! Expressions, in the cheapest form that their operands allow.

use ferrox_kernel_ir::{Binary, Expr, Reg, Type, Unary};
use smallvec::{SmallVec, smallvec};

use super::{Held, Lanes};
use crate::builder::Builder;
use crate::error::Error;
use crate::ir::{Op, Value, Values, signed};

impl Lanes<'_> {
    pub(super) fn expr(&mut self, result: Reg, expr: Expr) -> Result<Held, Error> {
        let (ty, operands) = (self.ty(result), expr.operands());
        let is_predicate = self.kernel.registers[result] == Type::Pred;
        let usual_step = self.usual_step(expr);
        let values = match expr {
            Expr::Constant(bits) => {
                return Ok(Held::Uniform(self.b.scalar(ty, if is_predicate { bits.wrapping_neg() } else { bits })));
            }
            Expr::Thread => {
                let first = self.b.scalar(ty, 0);
                return Ok(if self.kernel.threads == 1 {
                    Held::Uniform(first)
                } else {
                    Held::Linear { first, step: 1 }
                });
            }
            Expr::Block => return Ok(Held::Uniform(self.block)),
            Expr::Scalar(index) => {
                return Ok(Held::Uniform(self.arguments[self.kernel.buffers.len() + index as usize]));
            }
            Expr::Copy(reg) | Expr::Bitcast(reg) => return Ok(self.get(reg).clone()),
            Expr::Fragment(..) => return Err(Error::needs_gpu(self.kernel, "a fragment")),
            Expr::Binary(op, x, y) if let Some(linear) = self.linear(op, x, y, usual_step) => return Ok(linear),
            Expr::Binary(op @ (Binary::Div | Binary::DivUnsigned | Binary::Rem | Binary::RemUnsigned), x, y)
                if !ty.is_float() && self.constant(y).is_none() =>
            {
                return Ok(self.divide(op, x, y));
            }
            Expr::Convert { value, signed } => Some(self.convert(value, ty, signed)),
            Expr::Compare(comparison, x, _) => {
                let ty = self.ty(x);
                self.map(&operands, ty, ty.is_float(), |b, x| Some(b.compare(comparison, ty, x[0], x[1])))
            }
            _ => {
                let ty = if is_predicate { self.predicate_lanes(&operands) } else { ty };
                let needs_vectors = match expr {
                    Expr::Select(..) => false,
                    Expr::Unary(Unary::EncodeF16, _) => true,
                    _ => ty.is_float(),
                };
                self.map(&operands, ty, needs_vectors, |b, x| match expr {
                    Expr::Unary(op, _) => b.unary(op, ty, x[0]),
                    Expr::Binary(op, ..) => b.binary(op, ty, x[0], x[1]),
                    Expr::Select(..) => Some(b.select(x[0], x[1], x[2])),
                    _ => Some(b.op(Op::Fma, ty, x)),
                })
            }
        };
        let parts = values.ok_or_else(|| Error::needs_gpu(self.kernel, format_args!("{expr:?}")))?;
        Ok(if self.are_uniform(&operands) { Held::Uniform(parts[0]) } else { Held::Lanes { parts, usual_step } })
    }

    fn are_uniform(&self, regs: &[Reg]) -> bool {
        regs.iter().all(|&reg| matches!(self.get(reg), Held::Uniform(_)))
    }

    fn in_scalar(&self, reg: Reg) -> Option<Value> {
        if let &Held::Uniform(value) = self.get(reg) { Some(value).filter(|&v| !self.b.is_vector(v)) } else { None }
    }

    pub(super) fn constant(&self, reg: Reg) -> Option<i64> {
        Some(signed(self.b.known(self.in_scalar(reg)?, self.ty(reg))?, self.ty(reg)))
    }

    /// Predicates that all come from wide lanes stay in them.
    fn predicate_lanes(&self, operands: &[Reg]) -> Type {
        let is_wide = |&reg: &Reg| match self.get(reg) {
            Held::Lanes { parts, .. } => parts.len() == self.part_count(Type::I64),
            _ => false,
        };
        if operands.iter().all(is_wide) { Type::I64 } else { Type::I32 }
    }

    /// Applies `op` to the operands' scalars if it can, and otherwise to each of their vectors, in lanes of `ty`.
    fn map(
        &mut self,
        operands: &[Reg],
        ty: Type,
        needs_vectors: bool,
        op: impl Fn(&mut Builder, &[Value]) -> Option<Value>,
    ) -> Option<Values> {
        let scalars: Option<Values> = operands.iter().map(|&reg| self.in_scalar(reg)).collect();
        if let Some(scalars) = scalars.filter(|_| !needs_vectors) {
            return Some(smallvec![op(&mut self.b, &scalars)?]);
        }
        let count = if self.are_uniform(operands) { 1 } else { self.part_count(ty) };
        let all: SmallVec<[_; 3]> = operands.iter().map(|&reg| self.parts(reg, ty)).collect();
        (0..count).map(|part| op(&mut self.b, &all.iter().map(|parts| parts[part]).collect::<Values>())).collect()
    }

    /// Guesses by how much an index grows from one thread to the next. The guess is tested at run time, so a wrong one
    /// costs only time.
    fn usual_step(&self, expr: Expr) -> Option<i64> {
        let step = |reg| self.get(reg).usual_step();
        if expr.operands().into_iter().all(|reg| step(reg) == Some(0)) {
            return Some(0);
        }
        let (op, x, y) = match expr {
            Expr::Binary(op, x, y) if !self.ty(x).is_float() => (op, x, y),
            Expr::Convert { value, .. } if !self.ty(value).is_float() => return step(value),
            _ => return None,
        };
        let (rise, constant) = (step(x)?, || self.constant(y));
        // Whether most blocks lie within one multiple of the divisor.
        let is_long = |divisor: i64| divisor / i64::from(self.kernel.threads) > rise.saturating_abs();
        match op {
            Binary::Add => Some(rise.wrapping_add(step(y)?)),
            Binary::Sub => Some(rise.wrapping_sub(step(y)?)),
            Binary::Mul => Some(rise.wrapping_mul(constant()?)),
            Binary::ShiftLeft => Some(rise.wrapping_shl(constant()? as u32)),
            Binary::Min | Binary::Max | Binary::MinUnsigned => (step(y)? == 0).then_some(rise),
            Binary::DivUnsigned => is_long(constant()?).then_some(0),
            Binary::ShiftRightUnsigned => is_long(1i64.wrapping_shl(constant()? as u32)).then_some(0),
            Binary::RemUnsigned | Binary::And => is_long(constant()?).then_some(rise),
            _ => None,
        }
    }

    /// The result as a [`Held::Linear`] with that `step`, if it is one.
    fn linear(&mut self, op: Binary, x: Reg, y: Reg, step: Option<i64>) -> Option<Held> {
        let is_even = |reg| !matches!(self.get(reg), Held::Lanes { .. });
        let keeps_evenness = matches!(op, Binary::Add | Binary::Sub)
            || matches!(op, Binary::Mul | Binary::ShiftLeft) && self.constant(y).is_some();
        let ty = self.ty(x);
        if !keeps_evenness || ty.is_float() || !is_even(x) || !is_even(y) || self.are_uniform(&[x, y]) {
            return None;
        }
        let [x, y] = [x, y].map(|reg| self.first(reg));
        Some(Held::Linear { first: self.b.binary(op, ty, x, y)?, step: step? })
    }

    /// The first thread's value.
    pub(super) fn first(&mut self, reg: Reg) -> Value {
        let value = match *self.get(reg) {
            Held::Uniform(value) | Held::Linear { first: value, .. } => value,
            Held::Lanes { ref parts, .. } => parts[0],
        };
        self.b.first(value, self.ty(reg))
    }

    fn divide(&mut self, op: Binary, x: Reg, y: Reg) -> Held {
        let ty = self.ty(x);
        if let Some((x, y)) = self.shared_scalar(x).zip(self.shared_scalar(y)) {
            return Held::Uniform(self.b.binary(op, ty, x, y).expect("every processor divides"));
        }
        let operands = [x, y].map(|reg| (ty, self.parts(reg, ty)));
        Held::varying(self.lane_by_lane(&operands, ty, |b, scalars| b.binary(op, ty, scalars[0], scalars[1])))
    }

    fn convert(&mut self, reg: Reg, to: Type, signed: bool) -> Values {
        let from = self.ty(reg);
        if let Some(scalar) = self.in_scalar(reg).filter(|_| !from.is_float() && !to.is_float()) {
            return smallvec![self.b.op(Op::Resize { signed }, to, &[scalar])];
        }
        let (parts, is_uniform) = (self.parts(reg, from), self.are_uniform(&[reg]));
        self.b.convert(if is_uniform { &parts[..1] } else { &parts }, from, to, signed)
    }

    /// Gives each thread the value of the one whose index differs from its own by `mask`.
    pub(super) fn shuffle(&mut self, reg: Reg, mask: usize) -> Held {
        if self.are_uniform(&[reg]) {
            return self.get(reg).clone();
        }
        let ty = self.ty(reg);
        let (parts, lanes) = (self.parts(reg, ty), self.lanes_in_part(ty));
        let part = |position: usize| match (parts[position ^ (mask / lanes)], mask % lanes * ty.bits() as usize / 32) {
            (source, 0) => source,
            (source, words) => self.b.permute(source, |word| word ^ words),
        };
        Held::varying((0..parts.len()).map(part).collect())
    }
}
