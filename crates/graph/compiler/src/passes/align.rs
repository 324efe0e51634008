//! Pads the matrices of a large GEMM until each row is a whole number of 16-byte vectors.
//!
//! cuBLASLt's fastest kernels need that alignment, which a vocabulary of 50,257 tokens lacks. The padding is zeros, so
//! it adds nothing to a sum, and the pads and slices usually fuse with their neighbours.
//!
//! ```text
//! before:  y: bf16[1,4096,50257] = gemm x, w
//! after:   p: bf16[1,768,50264]  = pad w
//!          q: bf16[1,4096,50264] = gemm x, p
//!          y: bf16[1,4096,50257] = slice q
//! ```

use ferrox_ir::{Builder, ElementType, Gemm, Graph, Literal, Op, PadAxis, Precision, Value, rewrite_graph};
use ferrox_kernel_ir::VECTOR_BYTES;
use smallvec::smallvec;

use crate::Context;

/// A smaller GEMM would not win back the launches of its copies.
const LEAST_MULTIPLICATIONS: f64 = 2e9;
/// How many multiplications must run faster to pay for copying one byte, on an H200.
const MULTIPLICATIONS_PER_BYTE_16_BIT: f64 = 45.0;
const MULTIPLICATIONS_PER_BYTE_TF32: f64 = 50.0;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !cx.target.has_tensor_cores() || !graph.any_node(&|_, node| node.op.gemm().is_some()) {
        return graph.clone();
    }
    rewrite_graph(graph, |b, node, operands| match aligned(b, &node.op, operands) {
        Some(padded) if cx.allows("pad a matmul", node) => smallvec![padded],
        _ => b.push(node.op.with_bodies(|body| run(body, cx)), operands),
    })
}

fn aligned(b: &mut Builder, op: &Op, operands: &[Value]) -> Option<Value> {
    let gemm = *op.gemm()?;
    let Gemm { batch, m, n, k, transpose_lhs, transpose_rhs, operands: [element, _], result, precision, .. } = gemm;
    let worth_a_byte = match element {
        ElementType::Bf16 | ElementType::F16 => MULTIPLICATIONS_PER_BYTE_16_BIT,
        ElementType::F32 if precision == Precision::Default => MULTIPLICATIONS_PER_BYTE_TF32,
        _ => return None,
    };
    // Which of m, n and k run along the rows and columns of each matrix.
    let axes = [if transpose_lhs { [2, 0] } else { [0, 2] }, if transpose_rhs { [1, 2] } else { [2, 1] }, [0, 1]];
    let sizes = [m, n, k];
    let mut padded = sizes;
    for [_, column] in axes {
        padded[column] = sizes[column].next_multiple_of(VECTOR_BYTES / element.bytes());
    }
    let copied =
        axes.iter().zip([element, element, result]).filter(|(axes, _)| axes.iter().any(|&a| padded[a] > sizes[a]));
    let bytes: usize = copied.map(|(&[row, column], element)| sizes[row] * sizes[column] * element.bytes()).sum();
    let each: f64 = sizes.iter().map(|&size| size as f64).product();
    let fits = padded.iter().all(|&size| size <= i32::MAX as usize);
    if bytes == 0 || !fits || each < worth_a_byte * bytes as f64 || each * (batch as f64) < LEAST_MULTIPLICATIONS {
        return None;
    }

    let zero = b.constant(Literal::scalar(element, 0.0));
    let matrices = [0, 1].map(|side| {
        let [rows, columns] =
            axes[side].map(|axis| PadAxis { high: (padded[axis] - sizes[axis]) as i64, ..PadAxis::default() });
        match rows.high + columns.high {
            0 => operands[side],
            _ => b.op(Op::Pad(vec![PadAxis::default(), rows, columns]), &[operands[side], zero]),
        }
    });
    let [m, n, k] = padded;
    let output = b.op(Gemm { m, n, k, ..gemm }.into(), &matrices);
    Some((0..2).fold(output, |output, axis| b.slice_axis(output, 1 + axis, 0, sizes[axis])))
}
