//! The dot algorithms that approach f32's precision with several passes on the tensor cores.
//!
//! Each operand is the sum of two or three parts of a narrow type, and each pass multiplies one part of each. The passes
//! are joined along the K dimension, so that one matmul adds them all up in its accumulator:
//!
//! ```text
//! x · w  ≈  [x_low  x_high  x_high] · [w_high  w_low  w_high]ᵀ
//! ```

use ferrox_device_model::Target;
use ferrox_ir::{BinaryOp, Builder, Dot, ElementType, Op, Precision, TensorType, UnaryOp, Value};

use super::Matmul;

/// The multiply-adds of a multiprocessor in a cycle, without tensor cores. It follows from cuBLASLt's time for 4096³ on an
/// H100, which is 2.67 ms.
const F32_RATE: f64 = 98.0;
/// The saving in arithmetic must be this many times the predicted cost of the splitting. It is a margin for matmuls that
/// are too small to reach the tensor cores' rate.
const MARGIN: f64 = 1.5;
/// Each operand takes a kernel to split it.
const LAUNCHES: f64 = 2.0;

/// The parts that each pass multiplies, where 0 is the high part. The smallest products come first, so that they are
/// added while the accumulator is small. An algorithm with fewer passes takes the last of these.
const PASSES: [[usize; 2]; 9] = [[2, 2], [2, 1], [1, 2], [2, 0], [0, 2], [1, 1], [1, 0], [0, 1], [0, 0]];

pub fn multiply(b: &mut Builder, matmul: &Matmul, target: &Target) -> Option<Value> {
    // TF32 is f32 at the default precision.
    let (element, mantissa_bits, part_count, pass_count) = match matmul.dot.precision {
        Precision::Bf16x3 => (ElementType::Bf16, 7, 2, 3),
        Precision::Bf16x6 => (ElementType::Bf16, 7, 3, 6),
        Precision::Bf16x9 => (ElementType::Bf16, 7, 3, 9),
        Precision::Tf32x3 => (ElementType::F32, 10, 2, 3),
        Precision::Default | Precision::Highest => return None,
    };
    let axes = [*matmul.factors[0].contracting.first()?, *matmul.factors[1].contracting.first()?];
    let can_be_split = |&operand: &Value| {
        let joined = TensorType::new(element, &[pass_count, b.ty(operand).count()]);
        b.element(operand) == ElementType::F32 && joined.is_within_limits()
    };
    if !matmul.operands().iter().all(can_be_split)
        || matmul.dot.result == ElementType::F64
        || !is_faster(b, matmul, element, pass_count, target)
    {
        return None;
    }
    let operands = [0, 1].map(|side| {
        let Parts { finite, high } = parts(b, matmul.operands()[side], mantissa_bits, part_count);
        let part = |pass: &[usize; 2]| b.convert(if *pass == [0, 0] { high } else { finite[pass[side]] }, element);
        let pieces: Vec<_> = PASSES[PASSES.len() - pass_count..].iter().map(part).collect();
        b.concatenate(&pieces, axes[side])
    });
    Some(b.op(Op::Dot(Box::new(Dot { precision: Precision::Default, ..matmul.dot.clone() })), &operands))
}

fn is_faster(b: &Builder, matmul: &Matmul, element: ElementType, passes: usize, target: &Target) -> bool {
    let Some(tensor_rate) = target.tensor_core_rate(element.bytes()) else { return false };
    let (work, f32_rate) = (
        matmul.sizes.iter().map(|&size| size as f64).product::<f64>(),
        F32_RATE * target.processors as f64 * target.clock_hz,
    );
    let saved_seconds = work * (1.0 / f32_rate - passes as f64 / tensor_rate);
    // For each pass, an element is read and one of its parts is written.
    let elements: f64 = matmul.operands().iter().map(|&operand| b.ty(operand).count() as f64).sum();
    let bytes = elements * (passes * (4 + element.bytes())) as f64;
    let cost = bytes / target.streaming_bandwidth() + LAUNCHES * target.launch_seconds;
    target.has_full_rate_tensor_cores() && saved_seconds > MARGIN * cost
}

struct Parts {
    /// From the highest to the lowest. They are all zero for an infinity or a NaN.
    finite: Vec<Value>,
    /// The highest again, with its infinities and NaNs. Only the last pass takes this one: in another, an infinity could
    /// meet a low part of zero, and make a NaN that the f32 matmul does not.
    high: Value,
}

/// All but the last part are cut by truncation. That never overflows, and it gives all the parts one sign, so the passes
/// of a product that overflows do so to the same infinity.
fn parts(b: &mut Builder, whole: Value, mantissa_bits: u32, count: usize) -> Parts {
    let (is_finite, zero) = (b.unary(UnaryOp::IsFinite, whole), b.like(whole, 0.0));
    let (mut rest, mut finite) = (b.select(is_finite, whole, zero), Vec::new());
    for _ in 1..count {
        let bits = b.bitcast(rest, ElementType::U32);
        let kept = b.binary_with(BinaryOp::And, bits, (u32::MAX << (23 - mantissa_bits)).into());
        let part = b.bitcast(kept, ElementType::F32);
        rest = b.binary(BinaryOp::Sub, rest, part);
        finite.push(part);
    }
    // The last part is rounded to nearest, which must not carry the sum for the greatest f32 up to infinity.
    let greatest = 2f64.powi(127 - mantissa_bits as i32) * (1.0 - 0.5f64.powi(mantissa_bits as i32 + 1));
    rest = b.binary_with(BinaryOp::Min, rest, greatest);
    finite.push(b.binary_with(BinaryOp::Max, rest, -greatest));
    Parts { high: b.select(is_finite, finite[0], whole), finite }
}
