//! What elementwise ops cost.

use ferrox_ir::{BinaryOp, ElementType, Op, UnaryOp};

use crate::Target;

impl Target {
    /// An estimate of the time to apply `op` to one `element`, in units of an f32 addition.
    pub fn op_cost(&self, op: &Op, element: ElementType) -> f64 {
        use {BinaryOp::*, UnaryOp::*};
        let instructions = match op {
            Op::Unary(Rsqrt | Exp2) => 4.0,
            Op::Unary(Exp | Sqrt) => 8.0,
            Op::Unary(Logistic | Tanh | Log | Log2 | Expm1) => 18.0,
            Op::Unary(Log1p | Erf | Cbrt | Sin | Cos | Tan) => 28.0,
            Op::Binary(Pow | Atan2) => 70.0,
            Op::Binary(Div) if element.is_float() => 8.0,
            Op::Binary(Div | Rem) => 24.0,
            _ => 1.0,
        };
        match element.bits() {
            64 if instructions > 1.0 => instructions * 6.0,
            64 => 2.0,
            32 => instructions,
            // A narrow result is rounded or wrapped.
            _ => instructions + 1.0,
        }
    }
}
