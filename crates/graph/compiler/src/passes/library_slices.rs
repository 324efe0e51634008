//! Lets a library call read a contiguous slice of an array in place, which saves the kernel that would copy it.
//!
//! The slice becomes an [`Op::Part`], which the buffer plan turns into an offset into the whole array:
//!
//! ```text
//! before:  s: f32[1,512,512] = slice w [2:3, 0:512, 0:512]
//!          y = gemm x, s
//! after:   s: f32[1,512,512] = part w offset=2097152 step=0
//!          y = gemm x, s
//! ```
//!
//! In a scan over layers, the slice moves with each iteration, by the part's `step`. A call's addresses are fixed in
//! its thunk, so the `unroll` pass later unrolls such a loop completely.
//!
//! A decoder's matmuls take their layers of stacked weights as parts too. All layers then share their kernels, and the
//! weights' addresses are known in time for early loads and prefetches.

use cranelift_entity::EntitySet;
use ferrox_fusion::{in_place_targets, is_fusible, streamed_operand, strip_reshapes};
use ferrox_ir::{Graph, Op, Part, Value, Values, rewrite_graph, row_major_strides};
use ferrox_program::ALIGNMENT;
use smallvec::smallvec;

use super::scans::form::Scan;
use super::unroll::may_unroll_in_full;
use crate::Context;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    within(graph, None, cx)
}

/// `scan` is the loop of which `graph` is the body.
fn within(graph: &Graph, scan: Option<&Scan>, cx: &Context) -> Graph {
    let weights = if cx.target.overlaps_kernels() { stacked_weights(graph, scan) } else { EntitySet::new() };
    rewrite_graph(graph, |b, node, operands| {
        if let Some(part) =
            node.results().find(|&value| weights.contains(value)).and_then(|value| part_of(graph, scan, value))
            && cx.allows("read a layer's weights in place", node)
        {
            return smallvec![b.op(Op::Part(Box::new(part)), &operands[..1])];
        }
        let mut operands = Values::from_slice(operands);
        if let Op::Call(callee) = &node.op {
            for (position, (operand, &old)) in operands.iter_mut().zip(&node.operands).enumerate() {
                // An operand that is overwritten needs a buffer of its own.
                if let Some(part) = part_of(graph, scan, old).filter(|_| !callee.overwrites(position))
                    && cx.allows("read a slice in place", node)
                {
                    let whole = b.producer(strip_reshapes(b, *operand)).operands[0];
                    *operand = b.op(Op::Part(Box::new(part)), &[whole]);
                }
            }
        }
        let inner = match &node.op {
            Op::Repeat { count, body } if body.nodes().all(|(_, node)| !node.op.is_control_flow()) => {
                Scan::of(graph, *count, body, &node.operands).filter(|_| may_unroll_in_full(*count, body))
            }
            _ => None,
        };
        b.push(node.op.with_bodies(|body| within(body, inner.as_ref(), cx)), &operands)
    })
}

/// The slices of parameters from which matmuls stream their weights. If a scan gives them, its other inputs too.
fn stacked_weights(graph: &Graph, scan: Option<&Scan>) -> EntitySet<Value> {
    let (mut wanted, mut slices) = (EntitySet::new(), EntitySet::new());
    for (_, node) in graph.nodes().rev() {
        wanted.extend(streamed_operand(graph, node));
        match node.op {
            _ if !node.results().any(|result| wanted.contains(result)) => {}
            Op::Slice(_) | Op::DynamicSlice(_) if graph.parameter_position(node.operands[0]).is_some() => {
                slices.insert(node.result());
            }
            _ if node.op.is_view() || node.op.is_elementwise() || matches!(node.op, Op::Concatenate(_)) => {
                wanted.extend(node.operands.iter().copied())
            }
            _ => {}
        }
    }
    let inputs = scan.into_iter().flat_map(|scan| scan.inputs.keys().copied());
    if inputs.clone().any(|input| slices.contains(input)) {
        slices.extend(inputs);
    }
    // Only a kernel that does not write there can be given a part.
    let whole = graph
        .nodes()
        .flat_map(|(_, node)| if is_fusible(&node.op) { in_place_targets(graph, node) } else { &node.operands });
    whole.chain(graph.results()).for_each(|&value| _ = slices.remove(strip_reshapes(graph, value)));
    slices
}

/// Where `value` lies in an array that is stored anyway, if it is as aligned there as it would be by itself.
fn part_of(graph: &Graph, scan: Option<&Scan>, value: Value) -> Option<Part> {
    let (slice, ty) = (strip_reshapes(graph, value), graph.ty(value));
    let (node, sizes) = (graph.producer(slice), &graph.ty(slice).dims);
    let &whole = node.operands.first()?;
    let (offset, step) = match &node.op {
        Op::Slice(axes) => {
            let (dims, outermost) = (&graph.ty(whole).dims, sizes.iter().position(|&size| size > 1)?);
            let is_contiguous = axes[outermost].stride == 1 && sizes[outermost + 1..] == dims[outermost + 1..];
            let first: usize = axes.iter().zip(row_major_strides(dims)).map(|(axis, stride)| axis.start * stride).sum();
            is_contiguous.then_some((first * ty.element.bytes(), 0))?
        }
        Op::DynamicSlice(_) => match scan.filter(|scan| scan.inputs.contains_key(&slice))? {
            scan if scan.is_reversed => ((scan.count - 1) * ty.bytes(), -(ty.bytes() as isize)),
            _ => (0, ty.bytes() as isize),
        },
        _ => return None,
    };
    let is_stored = !is_fusible(&graph.producer(strip_reshapes(graph, whole)).op);
    let is_aligned = offset.is_multiple_of(ALIGNMENT) && step.unsigned_abs().is_multiple_of(ALIGNMENT);
    (is_stored && is_aligned).then(|| Part { dims: ty.dims.clone(), offset, step })
}
