//! Finds the 8-bit integer operands that the CPU's library can read as they are stored.
//!
//! ```text
//! before:  v: bf16[4096,4096] = convert w: s8[4096,4096]
//!          y: bf16[64,4096]   = dot x, v
//! after:   g: f32[1,64,4096]  = gemm (convert x to f32), w
//!          y: bf16[64,4096]   = convert g
//! ```

use ferrox_ir::ElementType::{Bf16, F16, F32, I8, I32, U8};
use ferrox_ir::{Builder, Dot, Gemm, Op, Value};

use super::{Factor, as_matrices};

/// Whether both operands are bytes, and the result an integer that s32 sums determine.
pub(super) fn are_integers(b: &Builder, factors: [&Factor; 2], dot: &Dot) -> bool {
    let holds_bytes = |factor: &Factor| {
        let (given, stored) = (b.element(factor.value), b.element(source(b, factor)));
        // A conversion to a type at least as wide as the result changes none of the bits that the result has.
        matches!(stored, I8 | U8) && (given == stored || given.is_integer() && given.bits() >= dot.result.bits())
    };
    dot.result.is_integer() && dot.result.bits() <= 32 && factors.into_iter().all(holds_bytes)
}

/// The side of the larger operand, if it is s8 and multiplied as floats of at most 32 bits, which hold it exactly.
fn weights(b: &Builder, factors: [&Factor; 2], dot: &Dot) -> Option<usize> {
    let side = usize::from(b.ty(factors[1].value).count() >= b.ty(factors[0].value).count());
    let types = [b.element(factors[0].value), b.element(factors[1].value), dot.result];
    let suits = types.iter().all(|element| matches!(element, Bf16 | F16 | F32));
    (suits && b.element(source(b, factors[side])) == I8).then_some(side)
}

/// Whether [`library`] applies.
pub(super) fn are_read(b: &Builder, factors: [&Factor; 2], dot: &Dot) -> bool {
    are_integers(b, factors, dot) || weights(b, factors, dot).is_some()
}

/// The dot's result, in s32 or f32.
pub(super) fn library(b: &mut Builder, mut factors: [Factor; 2], dot: &Dot, wanted_minor_axis: Option<usize>) -> Value {
    let weights = weights(b, factors.each_ref(), dot);
    for (side, factor) in factors.iter_mut().enumerate() {
        factor.value = if weights == Some(1 - side) { b.convert(factor.value, F32) } else { source(b, factor) };
    }
    as_matrices(b, factors, wanted_minor_axis, |b, matrices, transposed| {
        let (types, result) = (matrices.map(|matrix| b.ty(matrix)), if weights.is_some() { F32 } else { I32 });
        b.op(Gemm::of(types, transposed, dot.precision, result).into(), &matrices)
    })
}

/// The bytes that the factor is converted from, if it is, and otherwise the factor.
fn source(b: &Builder, factor: &Factor) -> Value {
    let node = b.producer(factor.value);
    let is_widened = matches!(node.op, Op::Convert(element) if element.bits() > 8);
    if is_widened && matches!(b.element(node.operands[0]), I8 | U8) { node.operands[0] } else { factor.value }
}
