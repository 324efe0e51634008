//! Arithmetic on lists of sizes and of axes.

use itertools::Itertools;

use crate::Dims;

/// The distance, in elements, between neighbours along each axis.
pub fn row_major_strides(dims: &[usize]) -> Dims {
    let mut strides: Dims = smallvec::smallvec![1; dims.len()];
    for axis in (1..dims.len()).rev() {
        strides[axis - 1] = strides[axis] * dims[axis];
    }
    strides
}

/// The axes below `rank` that none of `taken` lists, in order.
pub fn other_axes(rank: usize, taken: &[&[usize]]) -> Dims {
    (0..rank).filter(|axis| !taken.iter().any(|list| list.contains(axis))).collect()
}

/// The order that undoes a transpose by `permutation`. Of any list of axes, it gives their positions from the least up.
pub fn inverse_permutation(permutation: &[usize]) -> Dims {
    (0..permutation.len()).sorted_by_key(|&axis| permutation[axis]).collect()
}
