//! Takes apart a softmax over scores that are concatenated with something: a column of sinks, or the scores against
//! other keys, such as those of a prefix.
//!
//! ```text
//! e = exp(concatenate(s, sinks) - m)      =>      e = exp(s - m)
//! l = sum(e)                                      l = sum(e) + sum(exp(sinks - m))
//! ```
//!
//! Each matmul then has a softmax of its own, whose shift and denominator also depend on the other pieces.

use std::ops::Range;

use ferrox_ir::factors::Factor;
use ferrox_ir::{
    BinaryOp, Builder, Dot, ElementType, Graph, Literal, Monoid, Node, Op, PadAxis, SliceAxis, Value, rewrite_graph,
};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

/// How many ops a piece is followed back through, beyond those that depend on the concatenation. That finds the padding
/// of the cotangents, which is as the gradient of a slice leaves it.
const DEEPEST_OPERAND: usize = 8;

/// Where a value that follows from a concatenation is cut.
#[derive(Clone, PartialEq)]
struct Joint {
    axis: usize,
    pieces: Vec<Range<usize>>,
}

#[derive(Default)]
struct Splitter {
    /// Of the new graph's values.
    joints: FxHashMap<Value, Joint>,
    pieces: FxHashMap<(Value, usize, Range<usize>), Value>,
}

/// `None` unless an elementwise function of one of `scores` is concatenated or padded.
pub fn split(graph: &Graph, scores: &[Value]) -> Option<Graph> {
    let (mut logits, mut concatenations) = (FxHashSet::from_iter(scores.iter().copied()), FxHashSet::default());
    for (_, node) in graph.nodes().filter(|(_, node)| node.results().len() == 1) {
        match node.op {
            _ if !node.operands.iter().any(|operand| logits.contains(operand)) => {}
            Op::Concatenate(_) | Op::Pad(_) => _ = concatenations.insert(node.result()),
            Op::Reshape(_) | Op::Transpose(_) => _ = logits.insert(node.result()),
            _ => logits.extend(node.op.is_elementwise().then(|| node.result())),
        }
    }
    let mut splitter = Splitter::default();
    (!concatenations.is_empty()).then(|| {
        rewrite_graph(graph, |b, node, operands| {
            let results = b.push(node.op.clone(), operands);
            let &[result] = &results[..] else { return results };
            if concatenations.contains(&node.result()) {
                splitter.joints.extend(Joint::of(b, result).map(|joint| (result, joint)));
            }
            smallvec![splitter.visit(b, result).unwrap_or(result)]
        })
    })
}

impl Joint {
    fn of(graph: &Graph, value: Value) -> Option<Self> {
        let (node, dims) = (graph.producer(value), &graph.ty(value).dims);
        match &node.op {
            &Op::Concatenate(axis) => Some(Self { axis, pieces: extents(graph, &node.operands, axis) }),
            Op::Pad(padding) => {
                let axis = padding.iter().position(|own| *own != PadAxis::default())?;
                let inside = padded_extent(padding, axis, dims[axis])?;
                let pieces = [0..inside.start, inside.clone(), inside.end..dims[axis]];
                Some(Self { axis, pieces: pieces.into_iter().filter(|piece| !piece.is_empty()).collect() })
            }
            _ => None,
        }
    }
}

impl Splitter {
    /// Notes where `value` is cut, or gives it from pieces if it reads a whole joined axis or one piece of that.
    fn visit(&mut self, b: &mut Builder, value: Value) -> Option<Value> {
        let mut node = b.producer(value).clone();
        // The gradient of a pad is a pad by as much less.
        if let Op::Pad(padding) = &node.op
            && padding.iter().all(|own| own.low <= 0 && own.high <= 0 && own.interior == 0)
        {
            let range = |(own, size): (&PadAxis, usize)| SliceAxis::range(-own.low as usize, -own.low as usize + size);
            node.op = Op::Slice(padding.iter().zip(b.dims(value)).map(range).collect());
            node.operands.truncate(1);
        }
        let joined =
            node.operands.iter().enumerate().find_map(|(side, operand)| Some((side, self.joints.get(operand)?)));
        let (side, Joint { axis, pieces }) = joined.map(|(side, joint)| (side, joint.clone()))?;
        let factor = whole_factor(b, &node, side, axis);
        let in_result = factor.as_ref().and_then(|factor| factor.axis_in(node.operands.len()));
        let mut piecewise = |b: &mut Builder, op: &Op| {
            let factor = factor.as_ref()?;
            Some(pieces.iter().map(|range| self.applied(b, op, &node, factor, range, DEEPEST_OPERAND)).collect_vec())
        };
        match (&node.op, in_result) {
            (Op::Slice(slice), None) => {
                let SliceAxis { start, limit, stride } = slice[axis];
                let range = pieces.iter().find(|range| range.start <= start && limit <= range.end)?;
                let mut slice = slice.clone();
                slice[axis] = SliceAxis { start: start - range.start, limit: limit - range.start, stride };
                let piece = self.piece(b, node.operands[0], axis, range, DEEPEST_OPERAND);
                Some(b.op(Op::Slice(slice), &[piece]))
            }
            (Op::Reduce { body, .. }, None) => {
                let monoid = Monoid::of(body).filter(|monoid| b.splat(node.operands[1]) == Some(&monoid.identity()))?;
                piecewise(b, &node.op)?.into_iter().reduce(|all, own| b.binary(monoid.op, all, own))
            }
            (Op::Dot(dot), None) if dot.result.is_float() && dot.result.bits() <= 32 => {
                let wide = Op::Dot(Box::new(Dot { result: ElementType::F32, ..*dot.clone() }));
                let sum = piecewise(b, &wide)?.into_iter().reduce(|all, own| b.binary(BinaryOp::Add, all, own))?;
                Some(b.convert(sum, dot.result))
            }
            (Op::Dot(_), Some(along)) => piecewise(b, &node.op).map(|parts| b.concatenate(&parts, along)),
            (op, Some(axis)) if is_piecewise(op) => {
                self.joints.insert(value, Joint { axis, pieces });
                None
            }
            _ => None,
        }
    }

    /// `op`, on that range of `factor` of each operand of `node`.
    fn applied(
        &mut self,
        b: &mut Builder,
        op: &Op,
        node: &Node,
        factor: &Factor,
        range: &Range<usize>,
        depth: usize,
    ) -> Value {
        let operand = |(position, &operand): (usize, &Value)| {
            factor.axis_in(position).map_or(operand, |axis| self.piece(b, operand, axis, range, depth))
        };
        let (operands, mut op) = (node.operands.iter().enumerate().map(operand).collect_vec(), op.clone());
        if let (Op::Reshape(dims), Some(axis)) = (&mut op, factor.axis_in(1)) {
            dims[axis] = range.len();
        }
        b.op(op, &operands)
    }

    /// A slice of `value`, computed from the slices of its operands where that leaves the whole unused.
    fn piece(&mut self, b: &mut Builder, value: Value, axis: usize, range: &Range<usize>, depth: usize) -> Value {
        if let Some(&piece) = self.pieces.get(&(value, axis, range.clone())) {
            return piece;
        }
        let (node, mut dims) = (b.producer(value).clone(), b.dims(value));
        let depth = if self.joints.contains_key(&value) { DEEPEST_OPERAND } else { depth.saturating_sub(1) };
        let within = |outer: &Range<usize>| {
            (outer.start <= range.start && range.end <= outer.end)
                .then(|| range.start - outer.start..range.end - outer.start)
        };
        let piece = match &node.op {
            _ if range.len() == dims[axis] => Some(value),
            &Op::Concatenate(along) if along == axis => {
                let mut parts = node.operands.iter().zip(extents(b, &node.operands, axis));
                let found = parts.find_map(|(&operand, extent)| Some((operand, within(&extent)?)));
                found.map(|(operand, range)| b.slice_axis(operand, axis, range.start, range.end))
            }
            Op::Pad(padding) if let Some(extent) = padded_extent(padding, axis, dims[axis]) => {
                dims[axis] = range.len();
                let is_filler = range.end <= extent.start || extent.end <= range.start;
                let inside = within(&extent).map(|range| b.slice_axis(node.operands[0], axis, range.start, range.end));
                inside.or_else(|| is_filler.then(|| b.broadcast(node.operands[1], &dims, &[])))
            }
            // The gradients of two slices are each padded with zeros, and added.
            Op::Binary(BinaryOp::Add) if depth > 0 => {
                let [lhs, rhs] = [0, 1].map(|side| self.piece(b, node.operands[side], axis, range, depth));
                let is_padding = |b: &Builder, side: usize, piece| {
                    matches!(b.producer(node.operands[side]).op, Op::Pad(_))
                        && b.splat(piece) == Some(&Literal::integer(b.element(piece), 0))
                };
                Some(if is_padding(b, 0, lhs) {
                    rhs
                } else if is_padding(b, 1, rhs) {
                    lhs
                } else {
                    b.add(lhs, rhs)
                })
            }
            op if depth > 0 && (is_piecewise(op) || matches!(op, Op::Dot(_))) => {
                whole_factor(b, &node, node.operands.len(), axis)
                    .map(|factor| self.applied(b, op, &node, &factor, range, depth))
            }
            _ => None,
        };
        let piece = piece.unwrap_or_else(|| b.slice_axis(value, axis, range.start, range.end));
        *self.pieces.entry((value, axis, range.clone())).or_insert(piece)
    }
}

fn is_piecewise(op: &Op) -> bool {
    (op.is_elementwise() && !matches!(op, Op::Bitcast(_))) || matches!(op, Op::Transpose(_) | Op::Reshape(_))
}

/// The factor of `node` that is all of that axis of the array at `position`, and all of each other axis that it has.
fn whole_factor(graph: &Graph, node: &Node, position: usize, axis: usize) -> Option<Factor> {
    let arrays = node.operands.iter().copied().chain(node.results()).collect_vec();
    let is_whole =
        |factor: &Factor| factor.axes.iter().all(|&(array, axis)| graph.ty(arrays[array]).dims[axis] == factor.size);
    Factor::all_of(graph, node).into_iter().find(|factor| factor.axis_in(position) == Some(axis)).filter(is_whole)
}

/// Where each operand of a concatenation lies.
fn extents(graph: &Graph, operands: &[Value], axis: usize) -> Vec<Range<usize>> {
    let extent =
        |end: &mut usize, &operand: &Value| Some(std::mem::replace(end, *end + graph.ty(operand).dims[axis])..*end);
    operands.iter().scan(0, extent).collect()
}

/// Where the operand of a pad lies along `axis`, if nothing else is padded.
fn padded_extent(padding: &[PadAxis], axis: usize, size: usize) -> Option<Range<usize>> {
    let is_alone = padding.iter().enumerate().all(|(other, own)| other == axis || *own == PadAxis::default());
    let PadAxis { low, high, interior: 0 } = padding[axis] else { return None };
    Some(usize::try_from(low).ok()?..size - usize::try_from(high).ok()?).filter(|_| is_alone)
}
