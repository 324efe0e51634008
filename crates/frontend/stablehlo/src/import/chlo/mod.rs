//! Expands the ops of CHLO, StableHLO's dialect of higher-level functions, into ops of the IR. Only text and
//! composites hold them, because jaxlib expands them itself before it writes bytecode.

mod bits;
mod elementary;
mod idioms;
mod polynomials;
mod special;

use ferrox_ir::formula::{Expr, formula};
use ferrox_ir::{Dims, ElementType, Literal, NonFinite, Op, UnaryOp, Value, Values};

use super::elementwise::binary;
use super::emitter::{Emitter, one};
use crate::error::{Result, ensure};

#[derive(Clone, Copy)]
enum Function {
    Unary(fn(Expr) -> Expr),
    Binary(for<'b> fn(Expr<'b>, Expr<'b>) -> Expr<'b>),
}

/// What a function takes, and how.
#[derive(Clone, Copy)]
enum Domain {
    /// Floats; narrow ones are computed in f32.
    Real,
    /// Those, and complex numbers.
    Inexact,
    /// As they are, the types that pass this test.
    Only(fn(ElementType) -> bool),
}

fn function(name: &str) -> Option<(Function, Domain)> {
    use Domain::*;
    use Function::*;
    let is_number = |element: ElementType| element.is_integer() || element.real().is_float();
    let is_ieee =
        |element: ElementType| element.float_format().is_some_and(|format| format.non_finite == NonFinite::Ieee);
    Some(match name {
        "acos" => (Unary(elementary::acos), Inexact),
        "acosh" => (Unary(elementary::acosh), Inexact),
        "asin" => (Unary(elementary::asin), Inexact),
        "asinh" => (Unary(elementary::asinh), Inexact),
        "atan" => (Unary(elementary::atan), Inexact),
        "atanh" => (Unary(elementary::atanh), Inexact),
        "bessel_i1e" => (Unary(special::bessel_i1e), Real),
        "conj" => (Unary(elementary::conj), Only(is_number)),
        "cosh" => (Unary(elementary::cosh), Inexact),
        "digamma" => (Unary(special::digamma), Real),
        "erf_inv" => (Unary(special::erf_inv), Real),
        "is_inf" => (Unary(|x| x.abs().eq(f64::INFINITY)), Real),
        "is_neg_inf" => (Unary(|x| x.eq(f64::NEG_INFINITY)), Real),
        "is_pos_inf" => (Unary(|x| x.eq(f64::INFINITY)), Real),
        "lgamma" => (Unary(special::lgamma), Real),
        "mulhi" => (Binary(bits::mulhi), Only(ElementType::is_integer)),
        "next_after" => (Binary(bits::next_after), Only(is_ieee)),
        "polygamma" => (Binary(special::polygamma), Real),
        "sinh" => (Unary(elementary::sinh), Inexact),
        "square" => (Unary(elementary::square), Only(is_number)),
        "zeta" => (Binary(special::zeta), Real),
        _ => return None,
    })
}

impl Emitter<'_> {
    pub(super) fn chlo(&mut self) -> Result<Option<Values>> {
        let (name, operands) = match self.op.name.strip_prefix("broadcast_") {
            Some(name) => (name, self.broadcast_operands()?),
            None => (self.op.name, self.operands.into()),
        };
        let op = match name {
            "constant" => return self.constant().map(one),
            "constant_like" => return self.constant_like().map(one),
            "compare" => self.comparison()?,
            "erf" => Op::Unary(UnaryOp::Erf),
            "erfc" => Op::Unary(UnaryOp::Erfc),
            "select" => Op::Select,
            "tan" => Op::Unary(UnaryOp::Tan),
            "top_k" => Op::TopK(self.op.size("k")?),
            _ => match (binary(name), function(name)) {
                (Some(op), _) => Op::Binary(op),
                (_, Some((function, domain))) => return self.expand(function, domain, &operands).map(one),
                _ => return Ok(None),
            },
        };
        self.push(op, &operands).map(Some)
    }

    /// The function of that name, if it takes these operands.
    pub(super) fn chlo_function(&mut self, name: &str) -> Option<Values> {
        let (function, domain) = function(name)?;
        self.expand(function, domain, self.operands).ok().and_then(one)
    }

    fn constant_like(&mut self) -> Result<Value> {
        let ty = self.result(0)?;
        let scalar = self.op.required("value", |value| match value.as_integer() {
            Some(value) => (!ty.element.real().is_float()).then(|| Literal::integer(ty.element, value.into())),
            None => Some(Literal::scalar(ty.element, value.as_float()?)),
        })?;
        Ok(self.builder.filled(scalar, &ty.dims))
    }

    /// Gives every operand the result's shape. Unless an attribute places its axes, they are the last.
    fn broadcast_operands(&mut self) -> Result<Values> {
        let (operands, dims, given) = (self.operands, &self.result(0)?.dims, self.op.sizes("broadcast_dimensions")?);
        let broadcast = |&operand: &Value| {
            let rank = self.builder.ty(operand).rank();
            let last: Dims = (dims.len().saturating_sub(rank)..dims.len()).collect();
            let axes = if rank == given.len() && rank < dims.len() { given.clone() } else { last };
            self.value(Op::Broadcast { dims: dims.clone(), axes }, &[operand])
        };
        operands.iter().map(broadcast).collect()
    }

    fn expand(&mut self, function: Function, domain: Domain, operands: &[Value]) -> Result<Value> {
        let count = if let Function::Unary(_) = function { 1 } else { 2 };
        ensure!(operands.len() == count, "it takes {count} operands, not {}", operands.len());
        ensure!(self.builder.ty(operands[0]) == self.builder.ty(operands[count - 1]), "the operands differ in type");
        let element = self.builder.element(operands[0]);
        let (is_defined, wide) = match domain {
            Domain::Real => (element.is_float(), element.max(ElementType::F32)),
            Domain::Inexact => (element.real().is_float(), element.max(ElementType::F32)),
            Domain::Only(test) => (test(element), element),
        };
        ensure!(is_defined, "it is not defined on {element}");

        Ok(formula(self.builder, [operands[0], operands[count - 1]], |[x, y]| {
            let result = match function {
                Function::Unary(function) => function(x.convert(wide)),
                Function::Binary(function) => function(x.convert(wide), y.convert(wide)),
            };
            if result.element() == wide { result.convert(element) } else { result }
        }))
    }
}
