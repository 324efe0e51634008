//! Splits a matmul with loop-invariant weights in two where only one part belongs to the recurrence, so that the other
//! can leave the loop. For example, `concatenate(x, h) @ w` becomes `x @ w[:n] + h @ w[n:]`.

use std::ops::Range;

use cranelift_entity::EntitySet;
use ferrox_ir::{Builder, Dot, ElementType, Graph, Node, Op, SliceAxis, Value, other_axes, rewrite_graph};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::form::Scan;
use super::memory::spare_bytes;
use super::plan::{early_values, is_skinny};

/// The columns of a matmul that one slice is now taken from.
struct Narrowed {
    weights: usize,
    weights_axis: usize,
    result_axis: usize,
    columns: Range<usize>,
}

pub fn matmuls(scan: &Scan) -> Graph {
    let (early, narrowed) = (early_values(scan, |_| true), narrowed_slices(scan));
    rewrite_graph(scan.body, |b, node, operands| {
        let replacement = match &node.op {
            Op::Slice(axes) => narrowed.get(&node.result()).map(|narrowed| narrowed.slice(b, operands[0], axes)),
            // A matmul that is narrowed stays one matmul until then.
            Op::Dot(_) if narrowed.keys().any(|&slice| scan.body.producer(slice).operands[0] == node.result()) => None,
            Op::Dot(dot) => by_pieces(b, scan, &early, node, dot, operands),
            _ => None,
        };
        replacement.map_or_else(|| b.push(node.op.clone(), operands), |value| smallvec![value])
    })
}

/// `concatenate([x, h]) @ w` as `x @ w[:n] + h @ w[n:]`, where `x` is known before the loop.
fn by_pieces(
    b: &mut Builder,
    scan: &Scan,
    early: &EntitySet<Value>,
    node: &Node,
    dot: &Dot,
    operands: &[Value],
) -> Option<Value> {
    let weights = scan.weights(node)?;
    let contracting = [&dot.lhs_contracting, &dot.rhs_contracting];
    let joined = |graph: &Graph, rows: Value| match graph.producer(rows) {
        Node { op: Op::Convert(_), operands, .. } => graph.producer(operands[0]).clone(),
        node => node.clone(),
    };
    let (old, new) = (joined(scan.body, node.operands[1 - weights]), joined(b, operands[1 - weights]));
    let Op::Concatenate(axis) = old.op else { return None };
    let weights_axis = contracting[weights][contracting[1 - weights].iter().position(|&other| other == axis)?];
    // The parts are added before the result is rounded.
    let wide = if dot.result.is_float() && dot.result.bits() < 32 { ElementType::F32 } else { dot.result };
    let bytes = scan.stacked_bytes(node.result()).saturating_mul(wide.bytes()) / dot.result.bytes();
    let is_mixed = !old.operands.iter().map(|&piece| early.contains(piece)).all_equal();
    if !is_mixed || !wide.is_float() || !is_skinny(scan, node, dot) || bytes > spare_bytes(scan) {
        return None;
    }

    let parts = [true, false].map(|is_early| {
        let (mut rows, mut matrices, mut start) = (Vec::new(), Vec::new(), 0);
        for (&old, &piece) in old.operands.iter().zip(&new.operands) {
            let limit = start + b.ty(piece).dims[axis];
            if early.contains(old) == is_early {
                rows.push(b.convert(piece, b.element(operands[1 - weights])));
                matrices.push(b.slice_axis(operands[weights], weights_axis, start, limit));
            }
            start = limit;
        }
        let mut operands = [b.concatenate(&matrices, weights_axis), b.concatenate(&rows, axis)];
        operands.rotate_left(weights);
        b.op(Op::Dot(Box::new(Dot { result: wide, ..dot.clone() })), &operands)
    });
    let sum = b.add(parts[0], parts[1]);
    Some(b.convert(sum, dot.result))
}

/// The slices of matmuls that are used only through slices. Those that the recurrence needs share one narrower
/// matmul, and the others another.
fn narrowed_slices(scan: &Scan) -> FxHashMap<Value, Narrowed> {
    let (body, uses) = (scan.body, scan.body.use_counts());
    let slices = body.nodes().filter_map(|(_, node)| match &node.op {
        Op::Slice(axes) => Some((node.operands[0], (node.result(), axes))),
        _ => None,
    });
    let mut narrowed = FxHashMap::default();
    for (matmul, slices) in slices.into_group_map() {
        let node = body.producer(matmul);
        let (Op::Dot(dot), Some(weights)) = (&node.op, scan.weights(node)) else { continue };
        if uses[matmul] as usize != slices.len() {
            continue;
        }
        let (batch, contracting) =
            [(&dot.lhs_batch, &dot.lhs_contracting), (&dot.rhs_batch, &dot.rhs_contracting)][weights];
        let free = other_axes(body.ty(node.operands[weights]).rank(), &[batch, contracting]);
        let dims = &body.ty(matmul).dims;
        let first = if weights == 0 { batch.len() } else { dims.len() - free.len() };
        let is_movable =
            is_skinny(scan, node, dot) && scan.stacked_bytes(node.operands[1 - weights]) <= spare_bytes(scan);
        let part = |slice: Value| usize::from(is_movable && scan.recurrent.contains(slice));
        for (&weights_axis, result_axis) in free.iter().zip(first..) {
            let hulls = [0, 1].map(|wanted| {
                let axes = slices.iter().filter(|(slice, _)| part(*slice) == wanted).map(|(_, axes)| axes[result_axis]);
                axes.map(|axis| axis.start..axis.limit).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
            });
            let widths = hulls.iter().flatten().map(Range::len).collect_vec();
            if widths.iter().sum::<usize>() <= dims[result_axis] && widths[0] < dims[result_axis] {
                for &(slice, _) in &slices {
                    let columns = hulls[part(slice)].clone().expect("the slice is in it");
                    narrowed.insert(slice, Narrowed { weights, weights_axis, result_axis, columns });
                }
                break;
            }
        }
    }
    narrowed
}

impl Narrowed {
    fn slice(&self, b: &mut Builder, matmul: Value, axes: &[SliceAxis]) -> Value {
        let (Node { op, mut operands, .. }, Range { start, end }) = (b.producer(matmul).clone(), self.columns.clone());
        operands[self.weights] = b.slice_axis(operands[self.weights], self.weights_axis, start, end);
        let (matmul, mut axes) = (b.op(op, &operands), axes.to_vec());
        axes[self.result_axis].start -= start;
        axes[self.result_axis].limit -= start;
        b.op(Op::Slice(axes), &[matmul])
    }
}
