//! Splits a reduction with too few results to fill the device into partial results and a second reduction.
//!
//! The split depends only on shapes and the target, so the order of a sum is the same on every run.
//!
//! ```text
//! y = reduce x: f32[1048576]      =>      p = reduce reshape(x): f32[512,2048], along axis 1
//!                                         y = reduce p: f32[512]
//! ```

use ferrox_device_model::Target;
use ferrox_fusion::REPLICATED;
use ferrox_ir::{BinaryOp, Builder, Dims, Graph, Node, Op, Region, Value, Values, other_axes, rewrite_graph};

use crate::Context;

/// Bounds the search for a piece's length, which would otherwise take as long as the reduction.
const FARTHEST_DIVISOR: usize = 1 << 20;
/// What a GPU's block takes of a row that is too short to give it more. On an H100, conjugate gradients on 150,000 and
/// 420,000 unknowns take 32% and 7% longer with four times as much.
const SHORTEST_PIECE: usize = 512;

/// A reduction as the choice of a split sees it.
struct Shape {
    kept: usize,
    extent: usize,
    keeps_minor_axis: bool,
    reduces_leading_axes: bool,
    /// Whether its input multiplies two broadcasts, as a small matmul does, and so is far larger than what it reads.
    is_matmul: bool,
}

impl Shape {
    fn of(graph: &Graph, axes: &[usize], input: Value) -> Self {
        let (ty, node) = (graph.ty(input), graph.producer(input));
        let kept: usize = ty.sizes_of(&other_axes(ty.rank(), &[axes])).iter().product();
        let is_broadcast = |&factor| matches!(graph.producer(factor).op, Op::Broadcast { .. });
        Self {
            kept,
            extent: ty.count() / kept,
            keeps_minor_axis: ty.dims.iter().rposition(|&size| size > 1).is_some_and(|axis| !axes.contains(&axis)),
            reduces_leading_axes: axes.iter().copied().eq(0..axes.len()),
            is_matmul: node.op == Op::Binary(BinaryOp::Mul) && node.operands.iter().all(is_broadcast),
        }
    }
}

/// About how many elements each partial result should cover, if the reduction should be split at all.
type Policy<'a> = &'a dyn Fn(&Shape) -> Option<usize>;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    split(graph, cx, &|shape| piece_length(shape, cx.target))
}

/// About how long the pieces would be, if [`run`] would split the node.
pub fn usual_piece(graph: &Graph, node: &Node, target: &Target) -> Option<usize> {
    let Op::Reduce { axes, .. } = &node.op else { return None };
    piece_length(&Shape::of(graph, axes, node.operands[0]), target)
}

/// For a slice that runs on `threads`, each of which computes a result of a reduction alone. On a GPU
/// they all share one that has few results.
pub fn within_block(graph: &Graph, threads: usize, cx: &Context) -> Graph {
    split(graph, cx, &|&Shape { kept, extent, .. }| {
        let pieces = (threads / kept).min(2 * extent.isqrt());
        let is_shared = kept <= REPLICATED && cx.target.has_warps();
        (extent > 32 && pieces > 1 && !is_shared).then(|| extent.div_ceil(pieces))
    })
}

fn split(graph: &Graph, cx: &Context, policy: Policy) -> Graph {
    rewrite_graph(graph, |b, node, operands| match &node.op {
        Op::Reduce { axes, body } => {
            reduce(b, axes, body, operands, &|shape| policy(shape).filter(|_| cx.allows("split a reduction", node)))
        }
        op => b.push(op.with_bodies(|body| split(body, cx, policy)), operands),
    })
}

fn reduce(b: &mut Builder, axes: &[usize], body: &Region, operands: &[Value], policy: Policy) -> Values {
    let (inputs, initial) = operands.split_at(operands.len() / 2);
    let ty = b.ty(inputs[0]).clone();
    let kept_axes = other_axes(ty.rank(), &[axes]);
    let kept_dims = ty.sizes_of(&kept_axes);
    let shape = Shape::of(b, axes, inputs[0]);
    let Shape { kept, extent, keeps_minor_axis, .. } = shape;
    let Some(wanted) = policy(&shape) else {
        return b.push(Op::Reduce { axes: axes.into(), body: body.clone() }, operands);
    };
    // Pieces that divide the extent need no padding, and those of whole vectors are read fastest.
    let [below, above] = [wanted.div_ceil(2), wanted].map(|distance| distance.min(FARTHEST_DIVISOR));
    let near =
        ((wanted - below).max(2)..=wanted + above).filter(|length| extent.is_multiple_of(*length) && *length < extent);
    // A kernel could not tell the rows of a square piece from its column sums, and so could not sum them as it goes.
    let is_square = |length: usize| keeps_minor_axis && length == kept;
    let length = near
        .min_by_key(|&length| (length % 8 != 0, is_square(length), length.abs_diff(wanted)))
        .unwrap_or(wanted.next_multiple_of(8));
    let pieces = extent.div_ceil(length);

    let (order, flat, axis, split) = match keeps_minor_axis {
        true => ([axes, &kept_axes].concat(), [extent, kept], 0, [pieces, length, kept]),
        false => ([&kept_axes, axes].concat(), [kept, extent], 1, [kept, pieces, length]),
    };
    let arrange = |(&input, &initial)| {
        let ordered = b.transpose(input, &order);
        let matrix = b.reshape(ordered, &flat);
        let padded = b.pad_axis(matrix, initial, axis, 0, pieces * length - extent);
        b.reshape(padded, &split)
    };
    let arranged: Values = inputs.iter().zip(initial).map(arrange).collect();
    let partial =
        b.push(Op::Reduce { axes: Dims::from_slice(&[axis + 1]), body: body.clone() }, &[&arranged, initial].concat());
    let totals = reduce(b, &[axis], body, &[&partial, initial].concat(), policy);
    totals.into_iter().map(|total| b.reshape(total, &kept_dims)).collect()
}

fn piece_length(shape: &Shape, target: &Target) -> Option<usize> {
    let &Shape { kept, extent, keeps_minor_axis, reduces_leading_axes, is_matmul } = shape;
    let (total, blocks) = (kept * extent, 4 * target.processors);
    match (target.has_warps(), keeps_minor_axis) {
        // A piece is a block's run of rows. Short sums also keep rounding errors small.
        (false, true) => {
            let has_long_rows = reduces_leading_axes && !is_matmul && kept >= 32 && extent >= 64 && total >= 1 << 15;
            (extent > 1024 || has_long_rows).then_some((extent / target.processors).clamp(16, 128))
        }
        // Each lane of a vector has a sum of its own, so only too few rows or very long ones need pieces.
        (false, false) => (extent > if kept < target.processors { 1 << 14 } else { 1 << 16 }).then_some(4096),
        (true, true) => {
            let is_starved = extent >= 8 * kept && total >= 1 << 18;
            // A piece of a large matrix is a block's run of rows, which the kernel that makes them can sum as it goes.
            let is_large = total >= 6 << 20 && extent >= 4 * blocks && reduces_leading_axes;
            (extent > 2 * blocks && (is_starved || is_large)).then_some((extent / blocks).max(16))
        }
        (true, false) => {
            let longest = if kept <= 8 { 1 << 14 } else { 1 << 16 };
            (extent > longest && kept < 2 * target.processors)
                .then_some((total / (2 * blocks)).max(SHORTEST_PIECE).min(extent / 2))
        }
    }
}
