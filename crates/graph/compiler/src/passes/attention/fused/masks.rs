//! Packs masks into bits, on the device and by ordinary ops.
//!
//! A mask may come from indices, from lengths or from an argument, and the layers of a model share the work.

use ferrox_ir::{Attention, BinaryOp, Builder, ElementType, Literal};

use super::super::axes::{Array, Axis, Order, sizes};

/// A mask as words of 32 columns, and its last two axes.
pub fn packed(b: &mut Builder, mask: &Array, batch: &[Axis], [rows, columns]: [Axis; 2]) -> (Array, [Axis; 2]) {
    let words = Axis { size: columns.size.next_multiple_of(Attention::PADDING) / 32, ..columns };
    let (spread, holds) =
        (mask.spread(b, &[batch, &[rows, columns]].concat()), b.constant(Literal::integer(ElementType::Bool, 1)));
    let padded = b.pad_axis(spread, holds, batch.len() + 1, 0, 32 * words.size - columns.size);
    let order: Order = batch.iter().copied().chain([rows, words]).collect();
    let dims = [&sizes(&order)[..], &[32]].concat();
    let (booleans, places) = (b.reshape(padded, &dims), b.iota(ElementType::U32, &dims, order.len()));
    let ones = b.convert(booleans, ElementType::U32);
    let bits = b.binary(BinaryOp::ShiftLeft, ones, places);
    (Array { value: b.reduce(BinaryOp::Or, bits, &[order.len()]), order }, [rows, words])
}
