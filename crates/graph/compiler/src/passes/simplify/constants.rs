//! Empty arrays and constant folding.

use ferrox_ir::{Builder, Literal, Op, TensorType, Value, Values};
use smallvec::smallvec;

use super::broadcast;

/// Folding reads and writes at most this many elements for a node. The device does larger ones faster than the
/// interpreter, and the user is waiting.
pub const MOST_FOLDED: usize = 256;

/// Leaves empty arrays only as constants, and as operands of control flow, so that no kernel meets one.
pub fn without_empty_arrays(b: &mut Builder, op: &Op, operands: &[Value], results: &[Value]) -> Option<Values> {
    let is_empty = |b: &Builder, value: Value| b.ty(value).count() == 0;
    let zeros = |b: &mut Builder, like: Value| match b.ty(like).clone() {
        ty if ty.count() == 0 => b.constant(Literal::new(ty, Vec::new())),
        ty => b.filled(Literal::integer(ty.element, 0), &ty.dims),
    };
    if results.iter().all(|&result| is_empty(b, result)) {
        return Some(results.iter().map(|&result| zeros(b, result)).collect());
    }
    if matches!(op, Op::RngBits { .. } | Op::Linalg(_)) || !operands.iter().any(|&operand| is_empty(b, operand)) {
        return None;
    }
    let dims = b.dims(results[0]);
    match op {
        Op::Reduce { .. } | Op::ReduceWindow { .. } | Op::Pad(_) => {
            Some(operands[results.len()..].iter().map(|&scalar| broadcast(b, scalar, &dims, &[])).collect())
        }
        Op::SelectAndScatter { .. } => Some(smallvec![broadcast(b, operands[2], &dims, &[])]),
        // An index with no components is empty too, and still places a window.
        Op::Scatter { .. } if !is_empty(b, operands[operands.len() - 1]) => None,
        Op::Gather { .. } if !is_empty(b, operands[0]) => None,
        Op::DynamicUpdateSlice | Op::Scatter { .. } | Op::Update(_) | Op::SegmentedReduce(_) => {
            Some(operands[..results.len()].into())
        }
        Op::Concatenate(_) => {
            let pieces: Values = operands.iter().copied().filter(|&operand| !is_empty(b, operand)).collect();
            Some(super::emit_all(b, op.clone(), &pieces))
        }
        _ => Some(results.iter().map(|&result| zeros(b, result)).collect()),
    }
}

pub fn fold(b: &mut Builder, op: &Op, operands: &[Value], results: &[Value]) -> Option<Values> {
    let literals = match op {
        Op::Constant(literal) if literal.ty().rank() > 0 => vec![literal.splat()?],
        Op::Iota { ty, axis } if ty.dims[*axis] == 1 => vec![Literal::integer(ty.element, 0)],
        Op::Reshape(_) => match &b.producer(operands[0]).op {
            Op::Constant(literal) => vec![literal.reinterpreted(b.ty(results[0]).clone())],
            _ => return None,
        },
        // A broadcast is smaller unfolded.
        Op::Constant(_) | Op::Iota { .. } | Op::Broadcast { .. } | Op::Windows(_) => return None,
        // A library's or a kernel's own algorithm decides these results, or each device has its own.
        Op::Attention(_) | Op::Linalg(_) | Op::Part(_) | Op::Shard(_) => return None,
        Op::Call(_) if op.gemm().is_none() => return None,
        _ => {
            let is_known = |&value: &Value| b.splat(value).is_some() || matches!(b.producer(value).op, Op::Constant(_));
            if !operands.iter().all(is_known)
                || operands.iter().chain(results).any(|&value| b.ty(value).count() > MOST_FOLDED)
            {
                return None;
            }
            if op.is_elementwise()
                && b.ty(operands[0]).rank() > 0
                && b.dims(operands[0]) == b.dims(results[0])
                && operands.iter().all(|&v| b.splat(v).is_some())
            {
                return None;
            }
            let arguments: Vec<_> = operands.iter().map(|&operand| literal_of(b, operand)).collect();
            ferrox_interp::evaluate_op(op, &arguments, &b.types(results)).ok()?
        }
    };
    Some(
        literals
            .into_iter()
            .zip(results)
            .map(|(literal, &result)| constant(b, literal, &b.ty(result).clone()))
            .collect(),
    )
}

/// A constant of `ty`, as a broadcast scalar where it can be.
fn constant(b: &mut Builder, literal: Literal, ty: &TensorType) -> Value {
    match literal.splat() {
        Some(scalar) => b.filled(scalar, &ty.dims),
        None => b.constant(literal),
    }
}

fn literal_of(b: &Builder, value: Value) -> Literal {
    match (&b.producer(value).op, b.splat(value)) {
        (Op::Constant(literal), _) => literal.clone(),
        (_, scalar) => {
            Literal::new(b.ty(value).clone(), scalar.expect("it is known").bytes().repeat(b.ty(value).count()))
        }
    }
}
