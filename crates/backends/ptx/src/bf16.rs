//! Arithmetic that rounds to bfloat16 in one instruction, from Hopper on.
//!
//! An F32 that is a bfloat16 is also a pair of them, whose low half is zero. Sums, differences and products of such
//! pairs keep that zero, and their high half has the bits that rounding the F32 result would give.

use std::collections::{HashMap, HashSet};

use ferrox_kernel_ir::{Binary, Expr, Reg, Type, Unary};

use crate::operand::{Class, Operand};
use crate::writer::Writer;

#[derive(Default)]
pub(crate) struct Bf16s {
    /// The F32 registers whose value is known to be a bfloat16.
    pub exact: HashSet<Reg>,
    /// For each sum, difference or product of two of those, the instruction and its operands.
    results: HashMap<Reg, (&'static str, [Reg; 2])>,
}

impl Writer<'_> {
    /// Records what is known of `result`. If it rounds such a sum, difference or product to bfloat16, this writes the one
    /// instruction for both steps and returns true.
    pub fn native_bf16(&mut self, result: Reg, expr: Expr) -> bool {
        if !self.isa.is_hopper() || self.ty(result) != Type::F32 || self.uses.is_assigned(result) {
            return false;
        }
        let Bf16s { exact, results } = &mut self.bf16s;
        let is_exact = match expr {
            Expr::Constant(bits) => bits as u16 == 0,
            Expr::Unary(Unary::RoundToBf16, _) => true,
            Expr::Unary(Unary::Neg | Unary::Abs, a) => exact.contains(&a),
            Expr::Select(_, a, b) => exact.contains(&a) && exact.contains(&b),
            _ => false,
        };
        exact.extend(is_exact.then_some(result));
        match expr {
            Expr::Binary(op, a, b) if exact.contains(&a) && exact.contains(&b) => {
                let names = [(Binary::Add, "add"), (Binary::Sub, "sub"), (Binary::Mul, "mul")];
                results
                    .extend(names.into_iter().filter(|named| named.0 == op).map(|(_, name)| (result, (name, [a, b]))));
            }
            Expr::Unary(Unary::RoundToBf16, unrounded) => {
                if let Some(&(name, operands)) = results.get(&unrounded) {
                    let (d, [a, b]) = (self.operand(result), operands.map(|reg| self.in_register(reg)));
                    put!(self, "{name}.rn.bf16x2 {d}, {a}, {b}");
                    return true;
                }
            }
            _ => {}
        }
        false
    }

    fn in_register(&mut self, reg: Reg) -> Operand {
        let operand = self.operand(reg);
        let Operand::Immediate(..) = operand else { return operand };
        let word = self.temporary(Class::B32);
        put!(self, "mov.b32 {word}, {}", operand.bits());
        word
    }
}
