//! Builds the nodes of one operation. Unlike the builder's shorthands, nothing here panics on ill-typed operands.

use ferrox_ir::{Builder, ElementType, Op, TensorType, Value, Values};

use crate::error::{Result, invalid, unsupported};
use crate::tree::Operation;

/// Imports an operation, if it is one of this family's.
type Family<'e> = fn(&mut Emitter<'e>) -> Result<Option<Values>>;

pub struct Emitter<'e> {
    pub builder: &'e mut Builder,
    pub op: &'e Operation<'e>,
    pub operands: &'e [Value],
    /// The types that the program gives the results.
    pub declared: &'e [TensorType],
}

impl<'e> Emitter<'e> {
    /// Imports an operation that has no use for regions or functions.
    pub fn emit(mut self) -> Result<Values> {
        let families: &[Family<'e>] = match self.op.dialect {
            "stablehlo" => &[Self::elementwise, Self::movement, Self::numeric, Self::normalisation, Self::runtime],
            "chlo" => &[Self::chlo],
            _ => &[],
        };
        let results = families.iter().find_map(|family| family(&mut self).transpose());
        results.unwrap_or_else(|| Err(unsupported!("the operation is not supported")))
    }

    pub fn exactly<const N: usize>(&self) -> Result<[Value; N]> {
        self.operands.try_into().map_err(|_| invalid!("it takes {N} operands, not {}", self.operands.len()))
    }

    /// The declared type of a result that must be an array.
    pub fn result(&self, index: usize) -> Result<&'e TensorType> {
        let ty = self.declared.get(index).filter(|ty| ty.element != ElementType::Token);
        ty.ok_or_else(|| invalid!("result {index} must be an array"))
    }

    /// Applies `op` to the operation's own operands.
    pub fn apply(&mut self, op: Op) -> Result<Values> {
        self.push(op, self.operands)
    }

    pub fn push(&mut self, op: Op, operands: &[Value]) -> Result<Values> {
        Ok(self.builder.try_push(op, operands)?)
    }

    /// Like [`Emitter::push`], for an op with one result.
    pub fn value(&mut self, op: Op, operands: &[Value]) -> Result<Value> {
        Ok(self.push(op, operands)?[0])
    }

    pub fn convert(&mut self, value: Value, element: ElementType) -> Result<Value> {
        if self.builder.element(value) == element { Ok(value) } else { self.value(Op::Convert(element), &[value]) }
    }

    /// Broadcasts `value` to the shape of `model`, if it is a scalar.
    pub fn spread(&mut self, value: Value, model: Value) -> Result<Value> {
        if self.builder.ty(value).rank() > 0 || self.builder.ty(model).rank() == 0 {
            return Ok(value);
        }
        self.value(Op::Broadcast { dims: self.builder.dims(model), axes: Default::default() }, &[value])
    }
}

/// The results of an operation that has one.
pub fn one(value: Value) -> Option<Values> {
    Some(smallvec::smallvec![value])
}
