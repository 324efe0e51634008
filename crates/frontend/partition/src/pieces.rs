//! Between an array and its equal pieces, which collectives take along a first axis.

use ferrox_ir::{Builder, Dims, Value};

/// `count` must divide the size of `axis`.
pub fn pieces_along(b: &mut Builder, value: Value, axis: usize, count: usize) -> Value {
    let mut dims = b.dims(value);
    dims[axis] /= count;
    dims.insert(axis, count);
    let split = b.reshape(value, &dims);
    b.transpose(split, &[axis].into_iter().chain((0..dims.len()).filter(|&other| other != axis)).collect::<Dims>())
}

/// Joins the pieces along `axis` of each.
pub fn joined_along(b: &mut Builder, pieces: Value, axis: usize) -> Value {
    let mut dims = b.dims(pieces);
    let arranged = b.transpose(pieces, &(1..=axis).chain([0]).chain(axis + 1..dims.len()).collect::<Dims>());
    let count = dims.remove(0);
    dims[axis] *= count;
    b.reshape(arranged, &dims)
}
