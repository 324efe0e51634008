//! What the kernels need to know of masks, computed on the device by ordinary ops.
//!
//! A mask may come from indices, from lengths or from an argument, and the layers of a model share the work.

use ferrox_ir::{Attention, BinaryOp, Builder, Direction, ElementType, Literal, UnaryOp};

use super::axes::{Array, Axis, Order, sizes};
use super::scalars::only_shifts_scores;
use super::site::Site;

/// Up to this length, finding the tiles to skip takes longer than computing them.
const LONGEST_UNSKIPPED: usize = 256;

/// A mask as words of 32 columns, and its last two axes.
pub fn packed(b: &mut Builder, mask: &Array, batch: &[Axis], [rows, columns]: [Axis; 2]) -> (Array, [Axis; 2]) {
    let words = Axis { size: columns.size.next_multiple_of(Attention::PADDING) / 32, ..columns };
    let (spread, holds) =
        (mask.spread(b, &[batch, &[rows, columns]].concat()), b.constant(Literal::integer(ElementType::Bool, 1)));
    let padded = b.pad_axis(spread, holds, batch.len() + 1, 0, 32 * words.size - columns.size);
    let order: Order = batch.iter().copied().chain([rows, words]).collect();
    let dims = [&sizes(&order)[..], &[32]].concat();
    let (truths, places) = (b.reshape(padded, &dims), b.iota(ElementType::U32, &dims, order.len()));
    let ones = b.convert(truths, ElementType::U32);
    let bits = b.binary(BinaryOp::ShiftLeft, ones, places);
    (Array { value: b.reduce(BinaryOp::Or, bits, &[order.len()]), order }, [rows, words])
}

/// For each span of queries and of keys, which are the last two axes, whether the softmax can be above zero there.
///
/// It cannot where, at a score of zero, a logit is further below the best of its row than any two scores are apart.
/// So in a row that is masked throughout every key counts, as it does without fusion.
pub fn live_spans(b: &mut Builder, site: &Site, op: &Attention, terms: &[Array]) -> Option<Array> {
    let (uses, parameters) = (op.logits.use_counts(), &op.logits.parameters()[2..]);
    let used = || terms.iter().zip(parameters).filter(|(_, parameter)| uses[**parameter] > 0).map(|(term, _)| term);
    let batch: Order = site.batch.iter().copied().filter(|&axis| used().any(|term| term.has(axis))).collect();
    // A bias that differs in every head would be read again for what is seldom a gain.
    let is_cheap = batch.len() < site.batch.len() || used().all(|term| b.element(term.value) == ElementType::Bool);
    if !used().any(|term| term.has(site.key))
        || !is_cheap
        || op.queries.max(op.keys) <= LONGEST_UNSKIPPED
        || !only_shifts_scores(&op.logits)
    {
        return None;
    }
    let axes = [&batch[..], &[site.query, site.key]].concat();
    let (dims, rank) = (sizes(&axes), batch.len());
    let mut arguments = vec![b.filled(Literal::scalar(ElementType::F32, 0.0), &dims); 2];
    for (term, &parameter) in terms.iter().zip(parameters) {
        let unused = Literal::integer(b.element(term.value), 0);
        arguments.push(if uses[parameter] > 0 { term.spread(b, &axes) } else { b.filled(unused, &dims) });
    }
    let logits = b.map(&op.logits, &arguments)[0];
    let best = b.reduce(BinaryOp::Max, logits, &[rank + 1]);
    let gap = if op.element == ElementType::F16 { 6e4 } else { 1e8 };
    let floor = b.binary_with(BinaryOp::Sub, best, gap / op.scale.0);
    let floor = b.broadcast(floor, &dims, &Vec::from_iter(0..=rank));
    let (is_dead, never) =
        (b.compare(Direction::Lt, logits, floor), b.constant(Literal::integer(ElementType::Bool, 0)));

    let (mut live, mut order, mut split) = (b.unary(UnaryOp::Not, is_dead), batch.clone(), sizes(&batch));
    for (position, axis) in (rank..).zip([site.query, site.key]) {
        let spans = axis.size.div_ceil(Attention::SPAN);
        live = b.pad_axis(live, never, position, 0, spans * Attention::SPAN - axis.size);
        order.push(Axis { size: spans, ..axis });
        split.extend([spans, Attention::SPAN]);
    }
    let tiles = b.reshape(live, &split);
    Some(Array { value: b.reduce(BinaryOp::Or, tiles, &[rank + 1, rank + 3]), order })
}

/// For each span of rows, the start and the end of its live spans of columns; and the axis of the rows.
pub fn bounds(b: &mut Builder, live: &Array, rows_are_keys: bool) -> ([Array; 2], Axis) {
    let mut order = live.order.clone();
    let axis = order.len() - 1 - usize::from(rows_are_keys);
    let (columns, dims) = (order.remove(axis), b.dims(live.value));
    let starts = b.iota(ElementType::I32, &dims, axis);
    let ends = b.binary_with(BinaryOp::Add, starts, 1.0);
    let bounds = [(BinaryOp::Min, starts, columns.size), (BinaryOp::Max, ends, 0)].map(|(widest, own, otherwise)| {
        let otherwise = b.like(own, otherwise as f64);
        let candidates = b.select(live.value, own, otherwise);
        Array { value: b.reduce(widest, candidates, &[axis]), order: order.clone() }
    });
    (bounds, order[order.len() - 1])
}
