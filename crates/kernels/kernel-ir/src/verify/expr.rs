//! The types that each expression takes and gives.

use smallvec::SmallVec;

use super::{Checked, Verifier, require};
use crate::Type::{self, F32, I32, I64, Pred};
use crate::{Binary, Comparison, Expr, MmaInput, Unary};

impl Verifier<'_> {
    pub(super) fn expr(&self, expr: Expr, result: Type) -> Checked {
        let operands: SmallVec<[Type; 3]> =
            expr.operands().iter().map(|&reg| self.read(reg)).collect::<Checked<_>>()?;
        require!(is_well_typed(expr, &operands, result), "it cannot take {operands:?} to {result:?}");
        match expr {
            Expr::Constant(bits) => require!(bits <= u64::MAX >> (64 - result.bits()), "{bits:#x} is too wide"),
            Expr::Scalar(index) => require!(index < self.kernel.scalars, "scalar {index} does not exist"),
            _ => {}
        }
        Ok(())
    }
}

fn is_well_typed(expr: Expr, operands: &[Type], result: Type) -> bool {
    match expr {
        Expr::Constant(_) => true,
        Expr::Thread | Expr::Block => result == I32,
        Expr::Scalar(_) => result == I64,
        Expr::Copy(_) => operands == [result],
        Expr::Unary(op, _) => unary_result(op, operands[0]) == Some(result),
        Expr::Binary(op, ..) => binary_takes(op, result) && operands == [result, op.second_operand(result)],
        Expr::Compare(comparison, ..) => {
            let is_unsigned = matches!(comparison, Comparison::LtUnsigned | Comparison::LeUnsigned);
            let is_ordered = operands[0].is_integer() || operands[0].is_float() && !is_unsigned;
            is_ordered && operands[0] == operands[1] && result == Pred
        }
        Expr::Fma(..) => result.is_float() && operands == [result; 3],
        Expr::Select(..) => operands == [Pred, result, result],
        Expr::Convert { .. } => operands[0] != result && operands[0] != Pred && result != Pred,
        Expr::Bitcast(_) => operands[0] != result && operands[0].bits() == result.bits(),
        Expr::Fragment(MmaInput::F16, ..) => operands == [I32; 2] && result == I32,
        Expr::Fragment(MmaInput::Tf32 | MmaInput::Bf16, ..) => operands == [F32; 2] && result == I32,
        Expr::Fragment(..) => false,
    }
}

fn unary_result(op: Unary, operand: Type) -> Option<Type> {
    use Unary::*;
    let is_taken = match op {
        Neg | Abs => operand != Pred,
        Not => !operand.is_float(),
        Sqrt | Floor | Ceil | Trunc | RoundEven => operand.is_float(),
        Popcount | LeadingZeros => operand.is_integer(),
        RoundToBf16 | EncodeF16 | EncodeE4m3 | EncodeE5m2 => operand == F32,
        Exp2Approx | Log2Approx | RsqrtApprox | RecipApprox | TanhApprox => operand == F32,
        DecodeF16 | E4m3ToF16 => operand == I32,
    };
    is_taken.then(|| op.result(operand))
}

fn binary_takes(op: Binary, ty: Type) -> bool {
    use Binary::*;
    match op {
        Add | Sub | Mul | Div | Min | Max => ty != Pred,
        DivUnsigned | Rem | RemUnsigned | MulHighUnsigned | MinUnsigned | MaxUnsigned => ty.is_integer(),
        ShiftLeft | ShiftRight | ShiftRightUnsigned => ty.is_integer(),
        And | Or | Xor => !ty.is_float(),
        CopySign => ty.is_float(),
        DivApprox => ty == F32,
    }
}
