//! Turns the constants that come from a kernel's shapes into arguments, so that one kernel serves many shapes.
//!
//! A constant is judged by how it is used, never by its value, and each use gets an argument of its own. Otherwise two
//! sizes that happen to be equal would give another kernel.

use cranelift_entity::{EntitySet, PrimaryMap, SecondaryMap};
use rustc_hash::FxHashMap;

use crate::{Address, Array, Binary, Expr, Kernel, Reg, Statement, Type};

/// A kernel that would need more arguments than this keeps its constants, as each adds to the cost of a launch.
const MOST_ARGUMENTS: usize = 192;

struct Lifter<'a> {
    types: &'a PrimaryMap<Reg, Type>,
    constants: SecondaryMap<Reg, Option<u64>>,
    /// The registers that depend on nothing but the thread, the block and constants.
    positions: EntitySet<Reg>,
    renamed: SecondaryMap<Reg, Option<Reg>>,
    registers: PrimaryMap<Reg, Type>,
    kept: FxHashMap<(Type, u64), Reg>,
    /// The definitions of arguments, and of the constants that stay.
    prologue: Vec<Statement>,
    scalars: Vec<i64>,
}

impl Kernel {
    /// Returns an equivalent kernel whose sizes are scalar arguments, and the scalars to launch it with. Those start
    /// with `scalars`, which are this kernel's own.
    ///
    /// Returns `None` if that would take too many arguments, or if the kernel has segments or specialised statements,
    /// such as those for tensor cores.
    pub fn with_sizes_as_arguments(&self, scalars: &[i64]) -> Option<(Self, Vec<i64>)> {
        let (constants, positions, renamed, registers, kept, prologue) = Default::default();
        let (types, scalars) = (&self.registers, scalars.to_vec());
        let mut lifter = Lifter { types, constants, positions, renamed, registers, kept, prologue, scalars };
        let statements = lifter.block(&self.body)?;
        let Lifter { registers, prologue: mut body, scalars, .. } = lifter;
        body.extend(statements);
        let kernel = Self { scalars: scalars.len() as u32, registers, body, ..self.clone() };
        (self.segments.is_none() && self.buffers.len() + scalars.len() <= MOST_ARGUMENTS).then_some((kernel, scalars))
    }
}

impl Lifter<'_> {
    fn block(&mut self, statements: &[Statement]) -> Option<Vec<Statement>> {
        let mut out = Vec::with_capacity(statements.len());
        for statement in statements {
            let lifted = match *statement {
                Statement::Let(result, Expr::Constant(bits)) => {
                    self.constants[result] = Some(bits);
                    self.positions.insert(result);
                    continue;
                }
                Statement::Let(result, expr) => {
                    let is_position = expr.operands().iter().all(|&operand| self.positions.contains(operand));
                    self.positions.extend(is_position.then_some(result));
                    let expr = self.expr(expr, is_position, &mut out)?;
                    Statement::Let(self.keep(result), expr)
                }
                Statement::Assign(variable, value) => Statement::Assign(self.keep(variable), self.keep(value)),
                Statement::Load(ref results, address) => {
                    let address = self.address(address, &mut out);
                    Statement::Load(results.iter().map(|&result| self.keep(result)).collect(), address)
                }
                Statement::Store(address, ref values) => {
                    let address = self.address(address, &mut out);
                    Statement::Store(address, values.iter().map(|&value| self.keep(value)).collect())
                }
                Statement::Atomic(op, address, value) => {
                    Statement::Atomic(op, self.address(address, &mut out), self.keep(value))
                }
                Statement::Shuffle { result, value, mask } => {
                    Statement::Shuffle { result: self.keep(result), value: self.keep(value), mask }
                }
                Statement::Barrier | Statement::WarpBarrier => statement.clone(),
                Statement::If { condition, ref then, ref otherwise } => Statement::If {
                    condition: self.keep(condition),
                    then: self.block(then)?,
                    otherwise: self.block(otherwise)?,
                },
                Statement::Loop(ref body) => Statement::Loop(self.block(body)?),
                Statement::BreakIf(condition) => Statement::BreakIf(self.keep(condition)),
                _ => return None,
            };
            out.push(lifted);
        }
        Some(out)
    }

    fn expr(&mut self, expr: Expr, is_position: bool, out: &mut Vec<Statement>) -> Option<Expr> {
        Some(match expr {
            Expr::Constant(_) | Expr::Thread | Expr::Block | Expr::Scalar(_) => expr,
            Expr::Binary(op @ (Binary::DivUnsigned | Binary::RemUnsigned), a, b)
                if let (Type::I32, Some(divisor @ 2..)) = (self.types[b], self.constants[b]) =>
            {
                let dividend = self.keep(a);
                let quotient = self.quotient(dividend, divisor, out);
                if op == Binary::DivUnsigned {
                    return Some(quotient);
                }
                let (quotient, divisor) = (self.define(Type::I32, quotient, out), self.lift(b));
                let multiple = self.define(Type::I32, Expr::Binary(Binary::Mul, quotient, divisor), out);
                Expr::Binary(Binary::Sub, dividend, multiple)
            }
            Expr::Binary(op, a, b) if takes_sizes(op, self.types[a], is_position) => {
                Expr::Binary(op, self.lift(a), self.lift(b))
            }
            Expr::Compare(how, a, b) if !self.types[a].is_float() => Expr::Compare(how, self.lift(a), self.lift(b)),
            Expr::Binary(op, a, b) => Expr::Binary(op, self.keep(a), self.keep(b)),
            Expr::Compare(how, a, b) => Expr::Compare(how, self.keep(a), self.keep(b)),
            Expr::Copy(a) => Expr::Copy(self.keep(a)),
            Expr::Unary(op, a) => Expr::Unary(op, self.keep(a)),
            // A step of a polynomial adds a constant; a step of a division by a size does not.
            Expr::Fma(a, b, c) if self.constants[c].is_none() => Expr::Fma(self.lift(a), self.lift(b), self.keep(c)),
            Expr::Fma(a, b, c) => Expr::Fma(self.keep(a), self.keep(b), self.keep(c)),
            Expr::Select(condition, a, b) => Expr::Select(self.keep(condition), self.keep(a), self.keep(b)),
            Expr::Convert { value, signed } => Expr::Convert { value: self.lift(value), signed },
            Expr::Bitcast(a) => Expr::Bitcast(self.keep(a)),
            _ => return None,
        })
    }

    fn quotient(&mut self, dividend: Reg, divisor: u64, out: &mut Vec<Statement>) -> Expr {
        let multiplier = self.argument(Type::I64, multiplier(divisor));
        let wide = self.define(Type::I64, Expr::Convert { value: dividend, signed: false }, out);
        let high = self.define(Type::I64, Expr::Binary(Binary::MulHighUnsigned, wide, multiplier), out);
        Expr::Convert { value: high, signed: false }
    }

    fn address(&mut self, address: Address, out: &mut Vec<Statement>) -> Address {
        let (ty, index) = (self.types[address.index], self.keep(address.index));
        if address.offset == 0 || matches!(address.array, Array::Shared(_)) {
            return Address { index, ..address };
        }
        let offset = self.argument(ty, i64::from(address.offset) as u64);
        Address { index: self.define(ty, Expr::Binary(Binary::Add, index, offset), out), offset: 0, ..address }
    }

    /// Translates `reg` where a constant may be a size: a constant becomes an argument.
    fn lift(&mut self, reg: Reg) -> Reg {
        match self.constants[reg] {
            Some(bits) if self.types[reg] != Type::Pred => self.argument(self.types[reg], bits),
            _ => self.keep(reg),
        }
    }

    /// Translates `reg` where a constant stays one. Registers are numbered as they are met, so that equal kernels
    /// compare equal.
    fn keep(&mut self, reg: Reg) -> Reg {
        let ty = self.types[reg];
        let Some(bits) = self.constants[reg] else {
            return *self.renamed[reg].get_or_insert_with(|| self.registers.push(ty));
        };
        *self.kept.entry((ty, bits)).or_insert_with(|| {
            let constant = self.registers.push(ty);
            self.prologue.push(Statement::Let(constant, Expr::Constant(bits)));
            constant
        })
    }

    fn argument(&mut self, ty: Type, bits: u64) -> Reg {
        let mut prologue = std::mem::take(&mut self.prologue);
        let mut reg = self.define(Type::I64, Expr::Scalar(self.scalars.len() as u32), &mut prologue);
        if ty.bits() == 32 {
            reg = self.define(Type::I32, Expr::Convert { value: reg, signed: false }, &mut prologue);
        }
        if ty.is_float() {
            reg = self.define(ty, Expr::Bitcast(reg), &mut prologue);
        }
        self.prologue = prologue;
        self.scalars.push(bits as i64);
        reg
    }

    fn define(&mut self, ty: Type, expr: Expr, out: &mut Vec<Statement>) -> Reg {
        let reg = self.registers.push(ty);
        out.push(Statement::Let(reg, expr));
        reg
    }
}

/// 2⁶⁴ / `divisor`, rounded up. The high half of its product with any dividend of 32 bits is their quotient.
fn multiplier(divisor: u64) -> u64 {
    u64::MAX / divisor + 1
}

/// Whether a constant operand of `op` may well come from a shape.
fn takes_sizes(op: Binary, ty: Type, is_position: bool) -> bool {
    match op {
        // As in a mean.
        Binary::Mul | Binary::Div | Binary::DivApprox if ty.is_float() => true,
        _ if ty.is_float() => false,
        Binary::Add | Binary::Sub | Binary::Mul | Binary::Min | Binary::Max | Binary::MinUnsigned => true,
        // Division by a power of two. On data, these are the rounds of a hash or the fields of a float.
        Binary::And | Binary::ShiftRightUnsigned => is_position,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_multiplier_divides_exactly() {
        let edges = [2, 3, 7, 24, 641, 1 << 16, (1 << 31) - 1, 1 << 31, u32::MAX - 1, u32::MAX].map(u64::from);
        for divisor in edges {
            let last_multiple = u64::from(u32::MAX) / divisor * divisor;
            for dividend in edges.into_iter().chain([0, 1, last_multiple - 1, last_multiple]) {
                let product = u128::from(dividend) * u128::from(super::multiplier(divisor));
                assert_eq!((product >> 64) as u64, dividend / divisor);
            }
        }
    }
}
