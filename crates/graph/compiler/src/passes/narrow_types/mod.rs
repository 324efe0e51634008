//! Gives matmuls the narrowest operands that the program allows, so that they reach the fastest tensor cores.
//!
//! - [`quantised`] takes the conversions and scales off operands of 8 bits, and applies the scales to the result.
//! - [`split`] writes an f32 matmul whose algorithm has several passes as one matmul in bf16 or TF32.
//! - An integer that a mask has cut down to a byte is converted to a float as a byte, which takes fewer instructions.
//!   A table of evenly spaced shifts, which unpacks such integers, is computed and not loaded.
//!
//! ```text
//! before:  x: bf16[m,k] = multiply (convert a: f8e4m3fn), (broadcast s)
//!          w: bf16[k,n] = multiply (convert b: f8e4m3fn), (broadcast t)
//!          y: bf16[m,n] = dot x, w
//! after:   p: f32[m,n]  = dot a, b
//!          y: bf16[m,n] = convert (multiply p, (multiply (broadcast s), (broadcast t)))
//! ```

mod quantised;
mod split;

use ferrox_fusion::strip_reshapes;
use ferrox_ir::{BinaryOp, Builder, Dot, ElementType, Graph, Literal, Op, Value, rewrite_graph};
use smallvec::smallvec;

use crate::Context;
use crate::factor::Factor;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    let is_candidate = |op: &Op| matches!(op, Op::Dot(_) | Op::Convert(ElementType::Bf16));
    if !graph.any_node(&|_, node| is_candidate(&node.op)) {
        return graph.clone();
    }
    rewrite_graph(graph, |b, node, operands| {
        if let Op::Dot(dot) = &node.op {
            let factors = Factor::both(b, dot, operands);
            let matmul = Matmul { dot, sizes: Factor::sizes(b, factors.each_ref()), factors };
            if let Some(narrow) = quantised::multiply(b, &matmul, cx.target)
                && cx.allows("multiply quantised operands", node)
            {
                return smallvec![narrow];
            }
            if let Some(split) = split::multiply(b, &matmul, cx.target)
                && cx.allows("split a matmul's operands", node)
            {
                return smallvec![split];
            }
        }
        if node.op == Op::Convert(ElementType::Bf16)
            && is_masked_to_a_byte(b, operands[0])
            && cx.allows("convert a masked integer as a byte", node)
        {
            let byte = b.convert(operands[0], ElementType::U8);
            return smallvec![b.convert(byte, ElementType::Bf16)];
        }
        if matches!(node.op, Op::Binary(BinaryOp::ShiftRightLogical | BinaryOp::ShiftRightArithmetic))
            && let Some(counts) = as_range(b, operands[1])
            && cx.allows("compute a table of shifts", node)
        {
            return b.push(node.op.clone(), &[operands[0], counts]);
        }
        b.push(node.op.with_bodies(|body| run(body, cx)), operands)
    })
}

/// Whether `value` has 32 bits or more, of which only the low eight can be set. Packed int4 weights are unpacked so.
/// Converting such a type to bf16 must otherwise take care not to round twice.
fn is_masked_to_a_byte(b: &Builder, value: Value) -> bool {
    let node = b.producer(strip_reshapes(b, value));
    let is_mask = |&operand: &Value| b.splat(operand).is_some_and(|mask| (0..=0xff).contains(&mask.integer_at(0)));
    b.element(value).bits() >= 32 && node.op == Op::Binary(BinaryOp::And) && node.operands.iter().any(is_mask)
}

/// A broadcast of a constant such as `[0, 4, 8, 12]`, as a multiple of an iota. A kernel would load the one from
/// memory, but knows the other where its index is a constant.
fn as_range(b: &mut Builder, value: Value) -> Option<Value> {
    let node = b.producer(value);
    let Op::Broadcast { dims, axes } = node.op.clone() else { return None };
    let (Op::Constant(table), &[axis]) = (&b.producer(node.operands[0]).op, &axes[..]) else { return None };
    let step = (dims[axis] > 1).then(|| table.integer_at(1))?;
    (0..dims[axis]).all(|at| table.integer_at(at) == at as i128 * step).then_some(())?;
    let iota = b.iota(b.element(value), &dims, axis);
    let step = b.filled(Literal::integer(b.element(value), step), &dims);
    Some(b.mul(iota, step))
}

/// A dot with its operands.
struct Matmul<'a> {
    dot: &'a Dot,
    factors: [Factor; 2],
    /// The batch, M, N and K.
    sizes: [usize; 4],
}

impl Matmul<'_> {
    fn operands(&self) -> [Value; 2] {
        self.factors.each_ref().map(|factor| factor.value)
    }
}
