//! Stores the operands of a large matmul in the form that is fastest to read.
//!
//! The TMA copies matrices whose rows are a whole number of 16-byte vectors, which a vocabulary of 50,257 tokens lacks,
//! and only 16-bit operands may have K as their major axis. Threads can read any layout, but more slowly. So an operand
//! that many tiles read is stored again, behind a barrier that keeps the copy from fusing into the matmul:
//!
//! ```text
//! before:  y = dot x, w: f32[1,4096,4096]
//! after:   t = barrier (transpose w)
//!          y = dot x, (transpose t)
//! ```
//!
//! So is an operand of any generated matmul whose minor axis is neither K nor its lines, as in `ikc,jkc->ijc`, or is
//! shorter than a vector, since each of its elements would cost a load and perhaps a cache line of its own. The copy is a
//! tiled transpose, or the epilogue of the matmul before.
//!
//! cuBLASLt's fastest kernels need the same alignment, and of their results too. The padding is zeros, so it adds
//! nothing to a sum, and the pads and slices usually fuse with their neighbours.
//!
//! ```text
//! before:  y: bf16[1,4096,50257] = gemm x, w
//! after:   p: bf16[1,768,50264]  = pad w
//!          q: bf16[1,4096,50264] = gemm x, p
//!          y: bf16[1,4096,50257] = slice q
//! ```

use ferrox_device_model::Target;
use ferrox_fusion::{Copied, Group, is_pipelined, is_symmetric, plan};
use ferrox_ir::{
    Builder, ElementType, Gemm, Graph, Literal, Node, Op, PadAxis, Precision, Ragged, Value, Values, rewrite_graph,
};
use ferrox_kernel_ir::VECTOR_BYTES;
use ferrox_tile::gemm::SourceKind;
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::select_matmul::shows_windows;
use crate::Context;

/// If the other side has no more lines than this, one tile spans them, and so an operand is read only once.
const MOST_LINES_FOR_ONE_READ: usize = 256;
/// A raw read must be predicted to win by this factor, since only a plain copy can be chained or joined to another matmul.
const RAW_MARGIN: f64 = 1.06;
/// A scattered operand with this many elements takes an H100 longer to read than to copy, launch included.
const LEAST_SCATTERED_ELEMENTS: usize = 1 << 18;
/// A smaller GEMM would not win back the launches of its copies.
const LEAST_MULTIPLICATIONS: f64 = 2e9;
/// How many multiplications must run faster to pay for copying one byte, on an H200.
const MULTIPLICATIONS_PER_BYTE_16_BIT: f64 = 45.0;
const MULTIPLICATIONS_PER_BYTE_TF32: f64 = 50.0;

/// For each operand that is to be stored again, whether K is then its minor axis.
type Layouts = [Option<bool>; 2];
/// For each array that is stored again, the barrier behind it.
type Copies = FxHashMap<Value, Value>;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !cx.target.has_tensor_cores() || !graph.any_node(&|_, node| node.op.gemm().is_some() || node.op.is_matmul()) {
        return graph.clone();
    }
    let mut copies = Copies::default();
    rewrite_graph(graph, |b, node, operands| {
        let layouts = if node.op.is_matmul() { better_layouts(b, graph, node, operands, cx.target) } else { [None; 2] };
        let layouts = layouts.map(|layout| layout.filter(|_| cx.allows("store an operand again", node)));
        let operands =
            with_layouts(b, &mut copies, operands, layouts, node.op.is_matmul() && is_symmetric(graph, node.result()));
        match aligned(b, &node.op, &operands) {
            Some(padded) if cx.allows("pad a matmul", node) => smallvec![padded],
            _ => b.push(node.op.with_bodies(|body| run(body, cx)), &operands),
        }
    })
}

/// `operands`, of which each that has a layout is stored again.
fn with_layouts(
    b: &mut Builder,
    copies: &mut Copies,
    operands: &[Value],
    layouts: Layouts,
    is_symmetric: bool,
) -> Values {
    let mut operands = Values::from_slice(operands);
    for (side, k_is_minor) in (0..2).filter_map(|side| Some((side, layouts[side]?))) {
        operands[side] = match side == 1 && is_symmetric {
            true => b.transpose(operands[0], &[0, 2, 1]),
            false => stored(b, copies, operands[side], k_is_minor == (side == 1)),
        };
    }
    operands
}

/// Where the TMA and `wgmma` exist, one TF32 operand may stay transposed, if reading it raw costs less than its copy.
/// `operands` are the matmul's in `b`, where each choice is built in order to be priced.
fn better_layouts(b: &mut Builder, graph: &Graph, matmul: &Node, operands: &[Value], target: &Target) -> Layouts {
    let layouts = [0, 1].map(|side| better_layout(graph, matmul, side));
    let can_read_raw = target.has_asynchronous_tensor_cores()
        && matches!(matmul.op, Op::Dot(_))
        && graph.ty(matmul.operands[0]).element == ElementType::F32
        && !is_symmetric(graph, matmul.result());
    let is_strided = |side| matches!(Copied::of_operand(graph, matmul, side).kind, SourceKind::Strided(_));
    let largest = (0..2)
        .filter(|&side| layouts[side].is_some() && is_strided(side))
        .max_by_key(|&side| b.ty(operands[side]).count());
    let Some(side) = largest.filter(|_| can_read_raw) else { return layouts };
    let mut raw = layouts;
    raw[side] = None;
    let copying = target.launch_seconds + 2.0 * b.ty(operands[side]).bytes() as f64 / target.streaming_bandwidth();
    let [raw_seconds, copied_seconds] = [raw, layouts].map(|layouts| {
        let operands = with_layouts(b, &mut Copies::default(), operands, layouts, false);
        let outputs = &b.push(matmul.op.clone(), &operands);
        let is_input = &|value| value != outputs[0] && !b.producer(value).op.is_view();
        plan(Group { graph: b, outputs, is_input }, target).map_or(f64::INFINITY, |plan| plan.estimate.seconds)
    });
    if raw_seconds * RAW_MARGIN <= copied_seconds + copying { raw } else { layouts }
}

/// If one side's operand should be stored again, whether K should then be its minor axis.
fn better_layout(graph: &Graph, matmul: &Node, side: usize) -> Option<bool> {
    if shows_windows(graph, matmul.operands[side]) {
        return None;
    }
    let (Copied { kind, k_is_minor, is_scattered, .. }, result) =
        (Copied::of_operand(graph, matmul, side), graph.ty(matmul.result()));
    let may_transpose = graph.ty(matmul.operands[side]).element.bytes() == 2;
    let (wanted, readers) = match matmul.op {
        // A group may start anywhere, so the ragged dimension must be the major axis.
        Op::RaggedDot(dot) if dot.ragged == Ragged::Contraction => {
            (may_transpose.then_some(false)?, result.dims[2 - side])
        }
        Op::RaggedDot(_) if side == 0 => (true, result.dims[2]),
        Op::RaggedDot(_) => (k_is_minor || !may_transpose, result.dims[1] / graph.ty(matmul.operands[1]).dims[0]),
        _ => (k_is_minor || !may_transpose, result.dims[2 - side]),
    };
    let is_ready = matches!(kind, SourceKind::Strided(_)) && k_is_minor == wanted;
    let is_read_often = is_pipelined(graph, matmul) && readers > MOST_LINES_FOR_ONE_READ;
    let is_large = graph.ty(matmul.operands[side]).count() >= LEAST_SCATTERED_ELEMENTS;
    (!is_ready && is_read_often || is_scattered && is_large).then_some(wanted)
}

/// `matrices`, as a view of a stored array with aligned rows. That array has the last two axes swapped if `transposes`.
fn stored(b: &mut Builder, copies: &mut Copies, matrices: Value, transposes: bool) -> Value {
    let order = if transposes { [0, 2, 1] } else { [0, 1, 2] };
    // Composing the transposes shows that a matmul and its gradient want the same copy.
    let arranged = match b.producer(matrices).clone() {
        Node { op: Op::Transpose(first), operands, .. } => b.transpose(operands[0], &order.map(|axis| first[axis])),
        _ => b.transpose(matrices, &order),
    };
    let zero = b.constant(Literal::scalar(b.element(matrices), 0.0));
    let (columns, run) = (b.ty(arranged).dims[2], VECTOR_BYTES / b.element(matrices).bytes());
    let padded = b.pad_axis(arranged, zero, 2, 0, columns.next_multiple_of(run) - columns);
    let kept = *copies.entry(padded).or_insert_with(|| b.op(Op::Barrier, &[padded]));
    let unpadded = b.slice_axis(kept, 2, 0, columns);
    b.transpose(unpadded, &order)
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
