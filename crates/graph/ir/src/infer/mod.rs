//! Type inference: checks an op's attributes and operand types, and gives the types of its results.

/// Fails the enclosing rule with a reason unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($reason:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($reason)+));
        }
    };
}

mod elementwise;
mod linalg;
mod movement;
mod numeric;
mod regions;

use itertools::Itertools;
use smallvec::{SmallVec, smallvec};

use crate::{ElementType, Graph, Op, TensorType, Value};

type Types = SmallVec<[TensorType; 1]>;
type Rule<T> = Result<T, String>;

/// An op was given operands or attributes that it does not take.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{op}({operands}): {reason}")]
pub struct TypeError {
    op: &'static str,
    operands: String,
    reason: String,
}

impl TypeError {
    pub(crate) fn new(graph: &Graph, op: &Op, operands: &[Value], reason: String) -> Self {
        Self { op: op.name(), operands: operands.iter().map(|&value| graph.ty(value)).join(", "), reason }
    }
}

pub(crate) fn infer(graph: &Graph, op: &Op, operands: &[Value]) -> Result<Types, TypeError> {
    let types: SmallVec<[&TensorType; 4]> = operands.iter().map(|&value| graph.ty(value)).collect();
    let within_limits = |results: Types| results.iter().find_map(TensorType::excess).map_or(Ok(results), Err);
    results(op, &types).and_then(within_limits).map_err(|reason| TypeError::new(graph, op, operands, reason))
}

fn results(op: &Op, operands: &[&TensorType]) -> Rule<Types> {
    let token = TensorType::scalar(ElementType::Token);
    let takes_tokens = op.is_control_flow()
        || matches!(op, Op::Manual { .. } | Op::Barrier | Op::AfterAll | Op::Send { .. } | Op::Recv { .. });
    ensure!(takes_tokens || operands.iter().all(|ty| ty.element != ElementType::Token), "a token is not an array");
    Ok(match op {
        Op::Parameter(..) => return Err("a parameter cannot be added as an op".into()),
        Op::Constant(literal) => exactly::<0>(operands).map(|_| smallvec![literal.ty().clone()])?,
        Op::Undefined(ty) => exactly::<0>(operands).map(|_| smallvec![ty.clone()])?,
        Op::Iota { ty, axis } => {
            exactly::<0>(operands)?;
            check_axes(&[&[*axis]], ty.rank())?;
            smallvec![ty.clone()]
        }
        Op::Part(part) => {
            let [whole] = exactly::<1>(operands)?;
            let ty = TensorType::new(whole.element, &part.dims);
            ensure!(part.offset + ty.bytes() <= whole.bytes(), "the part ends after the array");
            smallvec![ty]
        }
        Op::Shard(sharding) => {
            let [operand] = exactly::<1>(operands)?;
            check_one_per_axis(sharding.spec.0.len(), operand)?;
            smallvec![operand.clone()]
        }
        Op::Place { .. } => exactly::<1>(operands).map(|[operand]| smallvec![operand.clone()])?,
        Op::Barrier => operands.iter().copied().cloned().collect(),
        Op::AfterAll => {
            ensure!(operands.iter().all(|ty| **ty == token), "it takes only tokens");
            smallvec![token]
        }
        Op::Send { .. } => {
            ensure!(operands.last() == Some(&&token), "the last operand must be a token");
            smallvec![token]
        }
        Op::Recv { types, .. } => {
            ensure!(operands == [&token], "it takes one token");
            types.iter().cloned().chain([token]).collect()
        }
        Op::Attention(op) => {
            ensure!(operands.len() == op.inputs.len(), "it takes {} operands", op.inputs.len());
            op.result_types().collect()
        }
        Op::Grid(grid) => grid.results(operands)?.into(),
        Op::Access(access) => access.result(operands)?.into_iter().collect(),
        Op::Linalg(op) => linalg::results(*op, operands)?,
        Op::Call(callee) => {
            let signature = callee.signature().ok_or_else(|| format!("there is no {callee}"))?;
            ensure!(signature.operands.iter().eq(operands.iter().copied()), "the operands do not fit {callee}");
            signature.results.into()
        }
        Op::TopK(_)
        | Op::Dot(_)
        | Op::RaggedDot(_)
        | Op::Convolution(_)
        | Op::Fft { .. }
        | Op::Dft(_)
        | Op::Cholesky { .. }
        | Op::TriangularSolve(_)
        | Op::RngBits { .. } => numeric::results(op, operands)?,
        _ if op.is_elementwise() => smallvec![elementwise::result(op, operands)?],
        _ if matches!(op, Op::Case(_)) || !op.regions().is_empty() => regions::results(op, operands)?,
        _ => smallvec![movement::result(op, operands)?],
    })
}

fn exactly<'a, const N: usize>(operands: &[&'a TensorType]) -> Rule<[&'a TensorType; N]> {
    operands.try_into().map_err(|_| format!("it takes {N} operands"))
}

/// The lists together must name distinct axes below `rank`.
fn check_axes(lists: &[&[usize]], rank: usize) -> Rule<()> {
    let mut seen = 0u128;
    for &axis in lists.iter().copied().flatten() {
        ensure!(axis < rank.min(crate::MAX_RANK), "axis {axis} is out of range for rank {rank}");
        ensure!(seen >> axis & 1 == 0, "axis {axis} is named twice");
        seen |= 1 << axis;
    }
    Ok(())
}

fn check_one_per_axis(length: usize, ty: &TensorType) -> Rule<()> {
    ensure!(length == ty.rank(), "{length} entries were given for the {} axes of {ty}", ty.rank());
    Ok(())
}
