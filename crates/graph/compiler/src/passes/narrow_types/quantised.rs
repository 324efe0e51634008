//! Multiplies quantised operands as they are stored, and dequantises the result.
//!
//! A scale can move past the sum if it is the same along the K dimension. The dequantised operands are then never
//! rounded to their own type, as in XLA's rewriting of fp8 matmuls.

use ferrox_device_model::Target;
use ferrox_fusion::suits_registers;
use ferrox_ir::ElementType::{Bf16, F8E4M3Fn, F8E5M2, F16, F32, I8, I32};
use ferrox_ir::{BinaryOp, Builder, Dims, Dot, ElementType, Op, Precision, Value};

use super::Matmul;

/// How many ops are followed from an operand. It bounds the recursion, and is ample for Flax and Qwix.
const MOST_OPS: usize = 12;

/// An array of a narrow type, which gives an operand once it is converted and scaled.
struct Quantised {
    narrow: Value,
    /// An f32 array of the same shape, which is only ever sliced.
    scale: Option<Value>,
    /// The axes along which the scale may differ.
    varying: Dims,
}

pub fn multiply(b: &mut Builder, matmul: &Matmul, target: &Target) -> Option<Value> {
    let (dot, operands) = (matmul.dot, matmul.operands());
    // A direct kernel already reads its operands in their narrow types, and would gain nothing.
    let is_large = !suits_registers(matmul.sizes, Bf16.bytes());
    if !(dot.result.is_integer() || (is_large && [Bf16, F16, F32].contains(&dot.result))) {
        return None;
    }
    let factors = [quantised(b, operands[0], MOST_OPS)?, quantised(b, operands[1], MOST_OPS)?];
    let varies_along_k =
        |side: usize| factors[side].varying.iter().any(|axis| matmul.factors[side].contracting.contains(axis));
    // The tensor cores take no integers narrower than a byte.
    let as_bytes = |value| if b.element(value).bits() < 8 { b.convert(value, I8) } else { value };
    let narrow = factors.each_ref().map(|factor| factor.narrow).map(as_bytes);
    if narrow == operands || (0..2).any(varies_along_k) {
        return None;
    }

    let elements = narrow.map(|value| b.element(value));
    let (result, precision) = if elements.iter().all(|element| element.is_integer()) {
        if !sums_in_s32(matmul, elements, operands.map(|operand| b.element(operand)), target) {
            return None;
        }
        (I32, dot.precision)
    } else {
        let has_scalar_scales = factors.iter().all(|factor| factor.varying.is_empty());
        (F32, float8_precision(dot, elements, b.element(operands[0]), has_scalar_scales, target)?)
    };
    let product = b.op(Op::Dot(Box::new(Dot { precision, result, ..dot.clone() })), &narrow);
    let dims = b.dims(product);
    let scales: Vec<_> = (0..2).filter_map(|side| scale_of_result(b, matmul, side, &factors[side], &dims)).collect();
    let scaled = scales.into_iter().reduce(|first, second| b.mul(first, second)).map_or(product, |scale| {
        let product = b.convert(product, F32);
        b.mul(product, scale)
    });
    Some(b.convert(scaled, dot.result))
}

/// Whether a matmul of these `narrow` integers, which the program has converted to `wide` types, can sum in s32.
fn sums_in_s32(matmul: &Matmul, narrow: [ElementType; 2], wide: [ElementType; 2], target: &Target) -> bool {
    let greatest = narrow.map(|element| element.integer_range()).map(|(least, greatest)| greatest.max(-least));
    let never_overflows = greatest[0] * greatest[1] * matmul.sizes[3] as i128 <= i32::MAX.into();
    match matmul.dot.result {
        // A result of up to 32 bits wraps as the s32 sum does.
        result if result.is_integer() => {
            wide.iter().all(|element| element.is_integer()) && (result.bits() <= 32 || never_overflows)
        }
        _ => never_overflows && target.has_tensor_cores(),
    }
}

/// The precision with which fp8 tensor cores may replace a matmul of `wide` operands, if they may.
///
/// They keep fewer bits of a sum than the 16-bit ones do. XLA accepts that where the scales are scalars, with fast
/// accumulation at the default precision. Other scales it leaves to the wide matmul. That rounds each operand to 8 or 11
/// bits, which loses more than the careful accumulation does, unless the matmul is in full f32.
fn float8_precision(
    dot: &Dot,
    narrow: [ElementType; 2],
    wide: ElementType,
    has_scalar_scales: bool,
    target: &Target,
) -> Option<Precision> {
    let is_supported = narrow.iter().all(|element| element.is_float()) && narrow.contains(&F8E4M3Fn);
    match (has_scalar_scales, dot.precision) {
        _ if !is_supported || !dot.result.is_float() || !target.has_float8_tensor_cores() => None,
        (true, Precision::Default) => Some(Precision::Default),
        (true, _) | (false, Precision::Default) => Some(Precision::Highest),
        (false, _) => (wide != F32).then_some(Precision::Highest),
    }
}

/// Follows `value` back to its narrow source, and applies the views on the way to that.
fn quantised(b: &mut Builder, value: Value, ops_left: usize) -> Option<Quantised> {
    let (element, node) = (b.element(value), b.producer(value).clone());
    if matches!(element, F8E4M3Fn | F8E5M2) || (element.is_integer() && element.bits() <= 8) {
        return Some(Quantised { narrow: value, scale: None, varying: Dims::new() });
    }
    let ops_left = ops_left.checked_sub(1)?;
    match &node.op {
        Op::Convert(_) if can_be_skipped(b.element(node.operands[0]), element) => {
            quantised(b, node.operands[0], ops_left)
        }
        &Op::Binary(op @ (BinaryOp::Mul | BinaryOp::Div)) if element.is_float() => {
            let is_scale = |&side: &usize| varying_axes(b, node.operands[side]).len() < b.ty(value).rank();
            let side = [1, 0].into_iter().take(if op == BinaryOp::Mul { 2 } else { 1 }).find(is_scale)?;
            let Quantised { narrow, scale, mut varying } = quantised(b, node.operands[1 - side], ops_left)?;
            varying.extend(varying_axes(b, node.operands[side]));
            let factor = b.convert(node.operands[side], F32);
            let scale = scale.unwrap_or_else(|| b.like(factor, 1.0));
            Some(Quantised { narrow, scale: Some(b.binary(op, scale, factor)), varying })
        }
        Op::Transpose(_) | Op::Reshape(_) | Op::Slice(_) | Op::Reverse(_) => {
            let Quantised { narrow, scale, varying } = quantised(b, node.operands[0], ops_left)?;
            let varying = varying_after(&node.op, &b.dims(narrow), &varying);
            let mut view = |value| b.op(node.op.clone(), &[value]);
            Some(Quantised { narrow: view(narrow), scale: scale.map(view), varying })
        }
        _ => None,
    }
}

/// Whether a conversion keeps every value of a narrow type, or at most rounds a scaled one to bf16.
fn can_be_skipped(from: ElementType, to: ElementType) -> bool {
    match (from, to) {
        (F8E4M3Fn | F8E5M2, Bf16 | F16 | F32) | (Bf16 | F16 | F32, Bf16 | F32) => true,
        (_, Bf16 | F16 | F32) => from.is_integer(),
        _ if from.is_integer() && to.is_integer() => {
            to.integer_range().0 <= from.integer_range().0 && from.integer_range().1 <= to.integer_range().1
        }
        _ => false,
    }
}

/// The axes along which `value` may differ.
fn varying_axes(b: &Builder, value: Value) -> Dims {
    let node = b.producer(value);
    match &node.op {
        Op::Broadcast { axes, .. } => axes.clone(),
        Op::Reshape(_) | Op::Transpose(_) if matches!(b.producer(node.operands[0]).op, Op::Broadcast { .. }) => {
            varying_after(&node.op, &b.ty(node.operands[0]).dims, &varying_axes(b, node.operands[0]))
        }
        _ => (0..b.ty(value).rank()).collect(),
    }
}

/// The axes along which a view may differ, of an array of `dims` that differs only along `varying`.
fn varying_after(view: &Op, dims: &[usize], varying: &[usize]) -> Dims {
    match view {
        Op::Transpose(permutation) => (0..dims.len()).filter(|&axis| varying.contains(&permutation[axis])).collect(),
        Op::Reshape(reshaped) => {
            // Two axes are independent if a step along one spans a whole number of the other.
            let span = |dims: &[usize], axis: usize| dims[axis..].iter().product::<usize>();
            let are_independent = |old: usize, new: usize| {
                span(reshaped, new + 1).is_multiple_of(span(dims, old))
                    || span(dims, old + 1).is_multiple_of(span(reshaped, new))
            };
            let varies = |&new: &usize| reshaped[new] > 1 && varying.iter().any(|&old| !are_independent(old, new));
            (0..reshaped.len()).filter(varies).collect()
        }
        _ => varying.into(),
    }
}

/// An operand's scale, along the axes of the result, which has `dims`.
fn scale_of_result(b: &mut Builder, matmul: &Matmul, side: usize, factor: &Quantised, dims: &[usize]) -> Option<Value> {
    let (mut scale, batch) = (factor.scale?, &matmul.factors[side].batch);
    let free_start = batch.len() + side * matmul.factors[0].free.len();
    let places: Vec<_> = batch.iter().zip(0..).chain(matmul.factors[side].free.iter().zip(free_start..)).collect();
    let mut kept = Dims::new();
    for axis in 0..b.ty(scale).rank() {
        match places.iter().find(|&&(&source, _)| source == axis && factor.varying.contains(&axis)) {
            Some(&(_, place)) => kept.push(place),
            None => scale = b.slice_axis(scale, axis, 0, 1),
        }
    }
    let scale = b.reshape(scale, &kept.iter().map(|&place| dims[place]).collect::<Dims>());
    Some(b.broadcast(scale, dims, &kept))
}
