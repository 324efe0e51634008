//! Expands top-k into a [`selection`] or else into sorts. On a GPU a long row is then first sorted in pieces, and only
//! the best `k` of each piece go on to the next stage.

use ferrox_ir::{Builder, Direction, ElementType, Op, Value, Values};
use smallvec::smallvec;

use crate::shorthand::{Shorthand, scalar_region};
use crate::{Options, selection};

/// A piece this long is still sorted on the chip.
const LEAST_PIECE: usize = 1024;
/// How many times shorter, at least, a stage makes its pieces.
const THINNING: usize = 8;

pub(crate) fn expand(b: &mut Builder, k: usize, operand: Value, options: &Options) -> Values {
    let mut dims = b.dims(operand);
    if let Some(selected) = selection::top_k(b, k, operand, options) {
        return selected;
    } else if options.few_threads {
        let indices = b.iota(ElementType::I32, &dims, dims.len() - 1);
        return best(b, k, [operand, indices])[..].into();
    }
    let (axis, piece) = (dims.len() - 1, (THINNING * k).next_power_of_two().max(LEAST_PIECE));
    let mut arrays = [operand, b.iota(ElementType::I32, &dims, axis)];
    // Every stage keeps equal values in the order of their indices, since the sorts are stable.
    while let pieces @ 2.. = dims[axis] / piece {
        let (length, whole) = (dims[axis], pieces * piece);
        let cut = arrays.map(|array| {
            let array = b.slice_axis(array, axis, 0, whole);
            b.split_axis(array, axis, &[pieces, piece])
        });
        dims[axis] = pieces * k;
        let kept = best(b, k, cut).map(|array| b.reshape(array, &dims));
        arrays = [0, 1].map(|which| {
            let rest = b.slice_axis(arrays[which], axis, whole, length);
            if whole == length { kept[which] } else { b.concatenate(&[kept[which], rest], axis) }
        });
        dims[axis] += length - whole;
    }
    best(b, k, arrays)[..].into()
}

fn best(b: &mut Builder, k: usize, values_and_indices: [Value; 2]) -> [Value; 2] {
    let (element, axis) = (b.element(values_and_indices[0]), b.ty(values_and_indices[0]).rank() - 1);
    let greater = Op::Compare { direction: Direction::Gt, total_order: element.is_float() };
    let elements = [element, element, ElementType::I32, ElementType::I32];
    let comparator = scalar_region(&elements, |b, pairs| smallvec![b.op(greater, &pairs[..2])]);
    let sorted = b.push(Op::Sort { axis, comparator }, &values_and_indices);
    [0, 1].map(|which| b.slice_axis(sorted[which], axis, 0, k))
}
