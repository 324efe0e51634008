//! Identities of elementwise ops and reductions.

use ferrox_ir::{
    BinaryOp, Builder, Dims, Direction, ElementType, Gemm, Literal, Monoid, Node, NonFinite, Op, UnaryOp, Value,
    Values, inverse_permutation, other_axes,
};

use smallvec::smallvec;

use super::{broadcast, emit, emit_all, reshape};

pub fn elementwise(b: &mut Builder, op: &Op, operands: &[Value], result: Value) -> Option<Value> {
    if !op.is_elementwise() || b.ty(operands[0]).dims != b.ty(result).dims {
        return None;
    }
    identity(b, op, operands)
        .or_else(|| before_broadcast(b, op, operands))
        .or_else(|| before_transpose(b, op, operands))
}

fn identity(b: &mut Builder, op: &Op, operands: &[Value]) -> Option<Value> {
    let (first, element) = (operands[0], b.element(operands[0]));
    let inner = b.producer(first);
    match (op, operands) {
        (Op::Convert(to) | Op::Bitcast(to), _) if *to == element => Some(first),
        (Op::Convert(_), _)
            if matches!(inner.op, Op::Convert(_)) && holds_exactly(element, b.element(inner.operands[0])) =>
        {
            let source = inner.operands[0];
            Some(emit(b, op.clone(), &[source]))
        }
        (&Op::Convert(to), _) if holds_exactly(element, to) => before_widening(b, first, to),
        (Op::Bitcast(to), _) if matches!(inner.op, Op::Bitcast(_)) && b.element(inner.operands[0]) == *to => {
            Some(inner.operands[0])
        }
        // `jax.checkpoint` marks what it saves in this way. Every op here rounds to its own type anyway.
        (&Op::ReducePrecision { exponent_bits, mantissa_bits }, _) => {
            let format = element.float_format()?;
            (exponent_bits >= format.exponent_bits && mantissa_bits >= format.mantissa_bits).then_some(first)
        }
        (Op::Unary(UnaryOp::Neg | UnaryOp::Not), _) if inner.op == *op => Some(inner.operands[0]),
        (Op::Select, &[_, on_true, on_false]) if on_true == on_false => Some(on_true),
        (Op::Select, &[_, on_true, on_false]) => {
            b.splat(first).map(|truth| if truth.bits_at(0) != 0 { on_true } else { on_false })
        }
        // JAX turns a predicate into a predicate by comparing it with false.
        (Op::Compare { direction: Direction::Ne, .. }, &[_, rhs]) if element == ElementType::Bool => {
            b.splat(rhs).filter(|truth| truth.bits_at(0) == 0).map(|_| first)
        }
        (Op::Binary(op), &[lhs, rhs]) if !element.is_complex() => binary_identity(b, *op, lhs, rhs),
        _ => None,
    }
}

/// If `value` is a view of an array that was converted from `element`, the same view of the original.
fn before_widening(b: &mut Builder, value: Value, element: ElementType) -> Option<Value> {
    let (op, source) = (b.producer(value).op.clone(), *b.producer(value).operands.first()?);
    match op {
        Op::Convert(_) => (b.element(source) == element).then_some(source),
        Op::Reshape(_) | Op::Transpose(_) | Op::Slice(_) => {
            let original = before_widening(b, source, element)?;
            Some(emit(b, op, &[original]))
        }
        _ => None,
    }
}

fn binary_identity(b: &mut Builder, op: BinaryOp, lhs: Value, rhs: Value) -> Option<Value> {
    use BinaryOp::*;
    let element = b.element(lhs);
    let is = |value: Value, literal: Literal| b.splat(value) == Some(&literal);
    let number = |value: f64| Literal::scalar(element, value);
    match op {
        And | Or | Max | Min if lhs == rhs => Some(lhs),
        // Adding +0 would turn a float's -0 into +0.
        Add if element.is_float() => {
            [(lhs, rhs), (rhs, lhs)].into_iter().find(|pair| is(pair.1, number(-0.0))).map(|pair| pair.0)
        }
        And | Mul if !element.is_float() && (is(lhs, number(0.0)) || is(rhs, number(0.0))) => Some(b.like(lhs, 0.0)),
        Or if element == ElementType::Bool && (is(lhs, number(1.0)) || is(rhs, number(1.0))) => Some(b.like(lhs, 1.0)),
        Sub | ShiftLeft | ShiftRightArithmetic | ShiftRightLogical => is(rhs, number(0.0)).then_some(lhs),
        Div | Pow => is(rhs, number(1.0)).then_some(lhs),
        _ => {
            let identity = Monoid::new(op, element)?.identity();
            if is(rhs, identity.clone()) { Some(lhs) } else { is(lhs, identity).then_some(rhs) }
        }
    }
}

/// Whether every value of the type `narrow` is one of `wide`, both being floats or both integers.
fn holds_exactly(wide: ElementType, narrow: ElementType) -> bool {
    match (wide.float_format(), narrow.float_format()) {
        (Some(w), Some(n)) => {
            w.non_finite == NonFinite::Ieee
                && n.non_finite == NonFinite::Ieee
                && w.exponent_bits >= n.exponent_bits
                && w.mantissa_bits >= n.mantissa_bits
        }
        _ if wide.is_integer() && (narrow.is_integer() || narrow == ElementType::Bool) => {
            wide.integer_range().0 <= narrow.integer_range().0 && wide.integer_range().1 >= narrow.integer_range().1
        }
        _ => false,
    }
}

/// Computes on the smaller arrays when all operands are broadcast along some axis.
fn before_broadcast(b: &mut Builder, op: &Op, operands: &[Value]) -> Option<Value> {
    let dims = b.dims(operands[0]);
    let mut sources = Vec::new();
    for &operand in operands {
        let node = b.producer(operand);
        let Op::Broadcast { axes, .. } = &node.op else { return None };
        sources.push((node.operands[0], axes.clone()));
    }
    let varying: Dims = (0..dims.len()).filter(|axis| sources.iter().any(|(_, axes)| axes.contains(axis))).collect();
    let small_dims: Dims = varying.iter().map(|&axis| dims[axis]).collect();
    if !varying.is_empty() && small_dims.iter().product::<usize>() == dims.iter().product() {
        return None;
    }
    let small = sources.into_iter().map(|(source, axes)| {
        let axes: Dims = axes.iter().map(|axis| varying.partition_point(|other| other < axis)).collect();
        broadcast(b, source, &small_dims, &axes)
    });
    let small: Values = small.collect();
    let result = emit(b, op.clone(), &small);
    Some(broadcast(b, result, &dims, &varying))
}

/// Computes in the order of memory when all operands are transposed alike or broadcast, so that transposes meet and
/// cancel, or reach a matmul or a reduction, which can take either order.
fn before_transpose(b: &mut Builder, op: &Op, operands: &[Value]) -> Option<Value> {
    let mut permutation = None;
    for node in operands.iter().map(|&operand| b.producer(operand)) {
        match &node.op {
            Op::Broadcast { .. } => {}
            // A matmul can write its result in the order that the transpose asks for.
            Op::Transpose(_) if matches!(b.producer(node.operands[0]).op, Op::Dot(_)) => return None,
            Op::Transpose(order) if *permutation.get_or_insert(order) == order => {}
            _ => return None,
        }
    }
    let permutation = permutation?.clone();
    let inverse = inverse_permutation(&permutation);
    let untransposed: Values =
        operands.iter().map(|&operand| emit(b, Op::Transpose(inverse.clone()), &[operand])).collect();
    // A transpose that moves no element stays as it is, if the rewrite that drops it was left out.
    if operands
        .iter()
        .zip(&untransposed)
        .any(|(old, new)| old == new && matches!(b.producer(*old).op, Op::Transpose(_)))
    {
        return None;
    }
    let result = emit(b, op.clone(), &untransposed);
    Some(emit(b, Op::Transpose(permutation), &[result]))
}

/// Lets a library matmul read a transposed operand as it lies.
pub fn gemm(b: &mut Builder, op: &Op, operands: &[Value]) -> Option<Value> {
    let gemm = *op.gemm()?;
    let (mut operands, mut transposed) = (Values::from(operands), [gemm.transpose_lhs, gemm.transpose_rhs]);
    let (side, source) = (0..2).find_map(|side| Some((side, b.untransposed(operands[side])?)))?;
    let dims = b.dims(operands[side]);
    (operands[side], transposed[side]) = (reshape(b, source, &[dims[0], dims[2], dims[1]]), !transposed[side]);
    Some(emit(b, Gemm { transpose_lhs: transposed[0], transpose_rhs: transposed[1], ..gemm }.into(), &operands))
}

/// Leaves a monoid's reduction with sorted axes, more than one element to combine, and the identity to start from.
pub fn reduction(b: &mut Builder, op: &Op, operands: &[Value], results: &[Value]) -> Option<Values> {
    let (axes, body) = match op {
        Op::Sort { axis, .. } => return (b.ty(operands[0]).dims[*axis] == 1).then(|| operands.into()),
        Op::Reduce { axes, body } => (axes, body),
        _ => return None,
    };
    if !axes.is_sorted() {
        let mut axes = axes.clone();
        axes.sort_unstable();
        return Some(emit_all(b, Op::Reduce { axes, body: body.clone() }, operands));
    }
    let (monoid, dims) = (Monoid::of(body)?, b.dims(results[0]));
    if let Node { op: Op::Transpose(order), operands: source, .. } = b.producer(operands[0]).clone()
        && !matches!(b.producer(source[0]).op, Op::Dot(_))
    {
        let kept: Dims = other_axes(order.len(), &[axes]).iter().map(|&axis| order[axis]).collect();
        let op = Op::Reduce { axes: axes.iter().map(|&axis| order[axis]).collect(), body: body.clone() };
        let reduced = emit(b, op, &[source[0], operands[1]]);
        let rest = kept.iter().map(|axis| kept.iter().filter(|other| *other < axis).count()).collect();
        return Some(emit_all(b, Op::Transpose(rest), &[reduced]));
    }
    let (is_trivial, starts_from_identity) =
        (b.ty(operands[0]).count() == b.ty(results[0]).count(), b.splat(operands[1]) == Some(&monoid.identity()));
    let repeated = b.splat(operands[0]).filter(|_| matches!(monoid.op, BinaryOp::And | BinaryOp::Or)).cloned();
    let reduced = match (is_trivial, starts_from_identity) {
        (true, _) => reshape(b, operands[0], &dims),
        _ if let Some(scalar) = repeated => b.filled(scalar, &dims),
        (false, true) => return None,
        (false, false) => b.reduce(monoid.op, operands[0], axes),
    };
    let initial = broadcast(b, operands[1], &dims, &[]);
    Some(smallvec![if starts_from_identity { reduced } else { emit(b, Op::Binary(monoid.op), &[initial, reduced]) }])
}
