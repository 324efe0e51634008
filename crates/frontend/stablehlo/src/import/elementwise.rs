//! Imports constants and elementwise operations.

use ferrox_ir::{BinaryOp, Direction, Op, UnaryOp, Value, Values};

use super::emitter::{Emitter, one};
use crate::error::Result;
use crate::tree::Attribute;

const DIRECTIONS: &[(&str, Direction)] = {
    use Direction::*;
    &[("EQ", Eq), ("NE", Ne), ("LT", Lt), ("LE", Le), ("GT", Gt), ("GE", Ge)]
};

impl Emitter<'_> {
    pub(super) fn elementwise(&mut self) -> Result<Option<Values>> {
        let op = match self.op.name {
            "constant" => return self.constant().map(one),
            "compare" => self.comparison()?,
            "fma" => Op::Fma,
            "convert" => return self.convert(self.exactly::<1>()?[0], self.result(0)?.element).map(one),
            "bitcast_convert" => Op::Bitcast(self.result(0)?.element),
            "reduce_precision" => {
                let bits = |name| self.op.size(name).map(|bits| bits.min(64) as u32);
                Op::ReducePrecision { exponent_bits: bits("exponent_bits")?, mantissa_bits: bits("mantissa_bits")? }
            }
            "select" => {
                let [condition, on_true, on_false] = self.exactly()?;
                let condition = self.spread(condition, on_true)?;
                return self.value(Op::Select, &[condition, on_true, on_false]).map(one);
            }
            "clamp" => {
                let [low, operand, high] = self.exactly()?;
                let (low, high) = (self.spread(low, operand)?, self.spread(high, operand)?);
                let raised = self.value(Op::Binary(BinaryOp::Max), &[operand, low])?;
                return self.value(Op::Binary(BinaryOp::Min), &[raised, high]).map(one);
            }
            name => match binary(name).map(Op::Binary).or_else(|| unary(name).map(Op::Unary)) {
                Some(op) => op,
                None => return Ok(None),
            },
        };
        self.apply(op).map(Some)
    }

    pub(super) fn constant(&mut self) -> Result<Value> {
        self.exactly::<0>()?;
        let dense =
            self.op.required("value", |value| if let Attribute::Dense(dense) = value { Some(dense) } else { None })?;
        Ok(match dense.literal.ty().rank() {
            0 => self.builder.filled(dense.literal.clone(), &dense.ty.dims),
            _ => self.builder.constant(dense.literal.clone()),
        })
    }

    pub(super) fn comparison(&self) -> Result<Op> {
        let total_order = self.op.attribute("compare_type").and_then(Attribute::as_str) == Some("TOTALORDER")
            && self.builder.element(self.exactly::<2>()?[0]).is_float();
        Ok(Op::Compare { direction: self.op.case("comparison_direction", DIRECTIONS)?, total_order })
    }
}

fn unary(name: &str) -> Option<UnaryOp> {
    use UnaryOp::*;
    Some(match name {
        "abs" => Abs,
        "cbrt" => Cbrt,
        "ceil" => Ceil,
        "cosine" => Cos,
        "count_leading_zeros" => CountLeadingZeros,
        "exp2" => Exp2,
        "exponential" => Exp,
        "exponential_minus_one" => Expm1,
        "floor" => Floor,
        "imag" => Imag,
        "is_finite" => IsFinite,
        "log" => Log,
        "log2" => Log2,
        "log_plus_one" => Log1p,
        "logistic" => Logistic,
        "negate" => Neg,
        "not" => Not,
        "popcnt" => Popcount,
        "real" => Real,
        "round_nearest_afz" => RoundAway,
        "round_nearest_even" => RoundEven,
        "rsqrt" => Rsqrt,
        "sign" => Sign,
        "sine" => Sin,
        "sqrt" => Sqrt,
        "tan" => Tan,
        "tanh" => Tanh,
        _ => return None,
    })
}

pub(super) fn binary(name: &str) -> Option<BinaryOp> {
    use BinaryOp::*;
    Some(match name {
        "add" => Add,
        "and" => And,
        "atan2" => Atan2,
        "complex" => Complex,
        "divide" => Div,
        "maximum" => Max,
        "minimum" => Min,
        "multiply" => Mul,
        "or" => Or,
        "power" => Pow,
        "remainder" => Rem,
        "shift_left" => ShiftLeft,
        "shift_right_arithmetic" => ShiftRightArithmetic,
        "shift_right_logical" => ShiftRightLogical,
        "subtract" => Sub,
        "xor" => Xor,
        _ => return None,
    })
}
