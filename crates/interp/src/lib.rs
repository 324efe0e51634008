//! The reference evaluator: the tests' oracle, and constant folding.

use ferrox_ir::{Graph, Literal, Op, TensorType};

/// Why a graph has no value.
#[derive(Clone, Debug, thiserror::Error)]
pub enum EvalError {
    #[error("{0} cannot be evaluated")]
    NoValue(&'static str),
}

/// The results of `graph` for `arguments`.
pub fn evaluate(_graph: &Graph, _arguments: &[Literal]) -> Result<Vec<Literal>, EvalError> {
    Err(EvalError::NoValue("a graph"))
}

/// The results of one well-typed op, whose types are `results`.
pub fn evaluate_op(op: &Op, _operands: &[Literal], _results: &[TensorType]) -> Result<Vec<Literal>, EvalError> {
    Err(EvalError::NoValue(op.name()))
}
