//! Writes a roll as a view, so that a kernel loads each element once.
//!
//! JAX spells `roll` as a concatenation of two slices, and its gradient as a sum of two padded slices. A GPU kernel
//! loads from both and selects, so a roll along two axes, as in shifted-window attention, takes four loads for each
//! element. A window of the array laid twice end to end takes one load, and a remainder in its index.
//!
//! ```text
//! a: f32[53,96] = slice x [3:56]            d: f32[2,56,96] = broadcast x
//! b: f32[3,96]  = slice x [0:3]      =>     e: f32[112,96]  = reshape d
//! y: f32[56,96] = concatenate a, b          y: f32[56,96]   = slice e [3:59]
//! ```

use ferrox_ir::{BinaryOp, Builder, Dims, Graph, Op, PadAxis, SliceAxis, TensorType, Value, rewrite_graph};
use ferrox_kernel_ir::VECTOR_BYTES;
use itertools::Itertools;
use smallvec::smallvec;

use crate::Context;

/// `source`, with the element at `start` along `axis` moved to the front.
struct Roll {
    source: Value,
    axis: usize,
    start: usize,
}

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !cx.target.has_warps() || !graph.any_node(&|_, node| matches!(node.op, Op::Concatenate(_) | Op::Pad(_))) {
        return graph.clone();
    }
    rewrite_graph(graph, |b, node, operands| {
        let roll = match (&node.op, operands) {
            (&Op::Concatenate(axis), &[front, back]) => Roll::of(b, axis, [front, back]),
            (Op::Binary(BinaryOp::Add), &[first, second]) => {
                Roll::of_pads(b, [first, second]).or_else(|| Roll::of_pads(b, [second, first]))
            }
            _ => None,
        };
        let Some(roll) = roll.filter(|_| cx.allows("write a roll as a view", node)) else {
            return b.push(node.op.with_bodies(|body| run(body, cx)), operands);
        };
        let rolled = roll.as_view(b);
        // Adding the padding turns a negative zero into a positive one.
        smallvec![if let Op::Concatenate(_) = node.op { rolled } else { b.binary_with(BinaryOp::Add, rolled, 0.0) }]
    })
}

impl Roll {
    /// `None` unless the `parts` are the end and the beginning of one array, and each step along `axis` is whole vectors.
    fn of(graph: &Graph, axis: usize, parts: [Value; 2]) -> Option<Self> {
        let source = Some(graph.producer(parts[0])).filter(|node| matches!(node.op, Op::Slice(_)))?.operands[0];
        let (ty, start) = (graph.ty(source), graph.ty(parts[1]).dims[axis]);
        let is_slice = |part: Value, first: usize, limit: usize| {
            let mut axes = ty.dims.iter().map(|&size| SliceAxis::range(0, size)).collect_vec();
            axes[axis] = SliceAxis::range(first, limit);
            graph.operands_of(part, &Op::Slice(axes)).is_some_and(|operands| operands[0] == source)
        };
        let is_roll = is_slice(parts[0], start, ty.dims[axis]) && is_slice(parts[1], 0, start);
        let has_vectors =
            || (ty.dims[axis + 1..].iter().product::<usize>() * ty.element.bytes()).is_multiple_of(VECTOR_BYTES);
        let fits = TensorType::new(ty.element, &[2, ty.count()]).is_within_limits();
        (is_roll && has_vectors() && fits).then_some(Self { source, axis, start })
    }

    /// The same for the terms of a sum, each of which has zeros in place of the other.
    fn of_pads(graph: &Graph, terms: [Value; 2]) -> Option<Self> {
        let pads = terms.map(|term| graph.producer(term));
        let (Op::Pad(front), Op::Pad(back)) = (&pads[0].op, &pads[1].op) else { return None };
        let axis = front.iter().positions(|axis| *axis != PadAxis::default()).exactly_one().ok()?;
        let parts = pads.map(|pad| pad.operands[0]);
        let sizes = parts.map(|part| graph.ty(part).dims[axis] as i64);
        let mut expected = [(); 2].map(|()| vec![PadAxis::default(); front.len()]);
        (expected[0][axis].high, expected[1][axis].low) = (sizes[1], sizes[0]);
        let has_zeros =
            pads.iter().all(|pad| graph.splat(pad.operands[1]).is_some_and(|filler| filler.bits_at(0) == 0));
        // The one format that has no zero encodes something else so.
        let is_sum = has_zeros && graph.ty(parts[0]).element.bytes() > 1;
        (is_sum && [front, back] == expected.each_ref()).then(|| Self::of(graph, axis, parts))?
    }

    fn as_view(&self, b: &mut Builder) -> Value {
        let (&Self { source, axis, start }, dims) = (self, b.dims(self.source));
        let (mut stacked, mut joined) = (dims.clone(), dims.clone());
        stacked.insert(axis, 2);
        joined[axis] *= 2;
        let axes: Dims = (0..stacked.len()).filter(|&other| other != axis).collect();
        let twice = b.broadcast(source, &stacked, &axes);
        let twice = b.reshape(twice, &joined);
        b.slice_axis(twice, axis, start, start + dims[axis])
    }
}
