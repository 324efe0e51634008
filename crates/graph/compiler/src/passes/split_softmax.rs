//! Lets the maximum and the sum of a long softmax or log-sum-exp share one pass over its logits.
//!
//! Where such reductions are cut into pieces, the sum would wait for the maximum of all the pieces and read the logits
//! again. Instead each piece is shifted by its own maximum `p`, and its sum is rescaled afterwards.
//!
//! ```text
//! m = max(x)                         p = max(piece of x)
//! s = sum(exp(x - c))       =>       q = sum(exp(piece of x - p))
//!                                    m = max(p),  s = sum(q * exp(p - c))
//! ```

use ferrox_fusion::strip_reshapes;
use ferrox_ir::{BinaryOp, Builder, ElementType, Graph, Literal, Node, Op, UnaryOp, Value};
use ferrox_ir::{other_axes, rewrite_graph};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::monoids::reduction;
use super::split_reductions;
use crate::Context;

/// Logits that exceed the cache get short pieces, so that the sum finds them where the maximum left them. With this many
/// rows in a piece of a column, `p` and `q` take an eighth as much memory as the logits.
const MOST_COLUMN_PIECE: usize = 16;
/// A piece of a row then stays in the registers of one block.
const MOST_ROW_PIECE: usize = 4096;
/// Pieces of whole vectors are read fastest.
const VECTOR: usize = 8;

/// An array seen as `[major, length, minor]`, whose middle axis is reduced in pieces of `piece` elements.
#[derive(Clone, Copy)]
pub struct Pieces {
    pub shape: [usize; 3],
    pub piece: usize,
}

/// The operands of `sum(exp(logits - broadcast(shift)))`.
#[derive(Clone, Copy)]
pub struct Exponentials {
    pub logits: Value,
    pub shift: Value,
}

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !graph.any_node(&|_, node| node.op == Op::Unary(UnaryOp::Exp)) {
        return graph.clone();
    }
    let (mut maxima, mut sums, mut rebuilt) = (FxHashMap::default(), FxHashMap::default(), FxHashMap::default());
    for (_, sum) in graph.nodes() {
        if let Some((pieces, exponentials, maximum)) = softmax_of(graph, sum, cx)
            && cx.allows("share a pass between a maximum and a sum", sum)
        {
            maxima.insert(maximum, pieces);
            sums.insert(sum.result(), (pieces, exponentials));
        }
    }
    rewrite_graph(graph, |b, node, operands| {
        let result = node.results().next().filter(|result| maxima.contains_key(result) || sums.contains_key(result));
        if !sums.is_empty() {
            rebuilt.extend(node.operands.iter().copied().zip(operands.iter().copied()));
        }
        let Some(result) = result else { return b.push(node.op.with_bodies(|body| run(body, cx)), operands) };
        let totals = match sums.get(&result) {
            Some((pieces, old)) => pieces.sum_of_exponentials(b, rebuilt[&old.logits], rebuilt[&old.shift]),
            None => maxima[&result].maximum(b, operands[0]),
        };
        [b.reshape(totals, &graph.ty(result).dims)][..].into()
    })
}

/// How to cut `sum`, what it sums, and the maximum that its shift follows from; if it ends a softmax that is too long for
/// one kernel.
fn softmax_of(graph: &Graph, sum: &Node, cx: &Context) -> Option<(Pieces, Exponentials, Value)> {
    let Op::Reduce { axes, .. } = &sum.op else { return None };
    let shape = around(&graph.ty(sum.operands[0]).dims, axes)?;
    let exponentials = Exponentials::of(graph, sum, shape)?;
    let maximum = graph.nodes().map(|(_, node)| node).find(|node| {
        let Op::Reduce { axes, .. } = &node.op else { return false };
        let is_alike =
            node.operands[0] == exponentials.logits && around(&graph.ty(node.operands[0]).dims, axes) == Some(shape);
        is_alike && is_whole(graph, node, BinaryOp::Max)
    })?;
    let mut piece = split_reductions::usual_piece(graph, maximum, cx.target)?.next_multiple_of(VECTOR);
    if graph.ty(exponentials.logits).bytes() > cx.target.last_level_cache_bytes {
        piece = piece.min(if shape[2] == 1 { MOST_ROW_PIECE } else { MOST_COLUMN_PIECE });
    } else if !cx.target.launches_are_expensive() {
        // A second pass over the cache costs a CPU less than the pieces' own exponentials.
        return None;
    }
    Some((Pieces { shape, piece }, exponentials, maximum.result()))
}

/// The sizes before `axes`, along them and after them, if no other axis of several elements lies between them.
fn around(dims: &[usize], axes: &[usize]) -> Option<[usize; 3]> {
    let (first, last) = axes.iter().copied().filter(|&axis| dims[axis] > 1).minmax().into_option()?;
    let is_run = (first..=last).all(|axis| axes.contains(&axis) || dims[axis] == 1);
    is_run.then(|| [&dims[..first], &dims[first..=last], &dims[last + 1..]].map(|sizes| sizes.iter().product()))
}

/// Whether the node reduces f32 by `op`, from that op's identity.
fn is_whole(graph: &Graph, node: &Node, op: BinaryOp) -> bool {
    reduction(graph, node.result()).is_some_and(|(own, input)| own == op && graph.ty(input).element == ElementType::F32)
}

impl Exponentials {
    /// `None` unless `sum` has that form in f32, with one shift for each result. It reduces the middle axis of `shape`.
    pub fn of(graph: &Graph, sum: &Node, shape: [usize; 3]) -> Option<Self> {
        let producer = |value| graph.producer(strip_reshapes(graph, value));
        let power = producer(sum.operands[0]);
        if !is_whole(graph, sum, BinaryOp::Add) || power.op != Op::Unary(UnaryOp::Exp) {
            return None;
        }
        let difference = Some(producer(power.operands[0])).filter(|node| node.op == Op::Binary(BinaryOp::Sub))?;
        let spread = producer(difference.operands[1]);
        let Op::Broadcast { axes, dims } = &spread.op else { return None };
        let is_for_each_result = axes.is_sorted()
            && around(dims, &other_axes(dims.len(), &[axes])) == Some(shape)
            && graph.ty(spread.operands[0]).count() == shape[0] * shape[2];
        is_for_each_result.then(|| Self { logits: difference.operands[0], shift: spread.operands[0] })
    }
}

impl Pieces {
    /// `input` with its middle axis padded and cut: `[major * pieces, piece, minor]`.
    pub fn cut(self, b: &mut Builder, input: Value, filler: Value) -> Value {
        let ([major, length, minor], count) = (self.shape, self.count());
        let whole = b.reshape(input, &self.shape);
        let padded = b.pad_axis(whole, filler, 1, 0, count * self.piece - length);
        b.reshape(padded, &[major * count, self.piece, minor])
    }

    fn count(self) -> usize {
        self.shape[1].div_ceil(self.piece)
    }

    /// A value for each piece, as `[major, pieces, minor]`.
    fn by_result(self, b: &mut Builder, values: Value) -> Value {
        b.reshape(values, &[self.shape[0], self.count(), self.shape[2]])
    }

    /// The pieces of the logits, and the maximum of each.
    fn with_maxima(self, b: &mut Builder, logits: Value) -> [Value; 2] {
        let least = b.constant(Literal::scalar(ElementType::F32, f64::NEG_INFINITY));
        let logits = self.cut(b, logits, least);
        [logits, b.reduce(BinaryOp::Max, logits, &[1])]
    }

    fn maximum(self, b: &mut Builder, logits: Value) -> Value {
        let [_, maxima] = self.with_maxima(b, logits);
        let maxima = self.by_result(b, maxima);
        b.reduce(BinaryOp::Max, maxima, &[1])
    }

    /// `sum(exp(logits - shift))`, as `[major, minor]`.
    pub fn sum_of_exponentials(self, b: &mut Builder, logits: Value, shift: Value) -> Value {
        let [logits, maxima] = self.with_maxima(b, logits);
        // A finite shift leaves infinities to give what they would have: 0, infinity or NaN.
        let maxima = b.binary_with(BinaryOp::Max, maxima, f32::MIN.into());
        let maxima = b.binary_with(BinaryOp::Min, maxima, f32::MAX.into());
        let powers = shifted_exp(b, logits, maxima);
        let sums = b.reduce(BinaryOp::Add, powers, &[1]);
        let [sums, maxima] = [sums, maxima].map(|values| self.by_result(b, values));
        let weights = shifted_exp(b, maxima, shift);
        let terms = b.mul(sums, weights);
        b.reduce(BinaryOp::Add, terms, &[1])
    }
}

/// `values` have three axes, and `shift` is the same along the middle one.
fn shifted_exp(b: &mut Builder, values: Value, shift: Value) -> Value {
    let dims = b.dims(values);
    let shift = b.reshape(shift, &[dims[0], dims[2]]);
    let shift = b.broadcast(shift, &dims, &[0, 2]);
    let difference = b.binary(BinaryOp::Sub, values, shift);
    b.unary(UnaryOp::Exp, difference)
}
