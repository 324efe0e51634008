//! Evaluates iota, and the ops that move elements without computing any.

use ferrox_ir::{Dims, Indexing, Literal, Op, TensorType, inverse_permutation, other_axes};
use itertools::Itertools;

use crate::array::{for_each_index, offset, tabulate, try_offset, unpadded};
use crate::number::Number;

pub(crate) fn evaluate(op: &Op, operands: &[Literal], result: &TensorType) -> Literal {
    if let Op::Iota { axis, .. } = op {
        return tabulate(result, |index| Number::Integer(index[*axis] as i128).encode(result.element));
    }
    let (operand, dims) = (&operands[0], &operands[0].ty().dims[..]);
    match op {
        Op::Reshape(_) => operand.reinterpreted(result.clone()),
        Op::Broadcast { axes, .. } => view(operand, result, |i, axis| if dims[axis] == 1 { 0 } else { i[axes[axis]] }),
        Op::Transpose(permutation) => {
            let inverse = inverse_permutation(permutation);
            view(operand, result, |i, axis| i[inverse[axis]])
        }
        Op::Slice(slice) => view(operand, result, |i, axis| slice[axis].start + i[axis] * slice[axis].stride),
        Op::Reverse(axes) => {
            view(operand, result, |i, axis| if axes.contains(&axis) { dims[axis] - 1 - i[axis] } else { i[axis] })
        }
        Op::Windows(window) => view(operand, result, |i, axis| {
            i[axis] * window[axis].stride + i[dims.len() + axis] * window[axis].dilation
        }),
        Op::Pad(padding) => tabulate(result, |i| {
            let source = try_offset(dims, |axis| unpadded(&padding[axis], dims[axis], i[axis]));
            source.map_or_else(|| operands[1].bits_at(0), |source| operand.bits_at(source))
        }),
        Op::Concatenate(axis) => concatenate(*axis, operands, result),
        Op::DynamicSlice(sizes) => {
            let starts = clamped_starts(&operands[1..], dims, sizes);
            view(operand, result, |i, axis| starts[axis] + i[axis])
        }
        Op::DynamicUpdateSlice => dynamic_update_slice(operand, &operands[1], &operands[2..]),
        Op::Gather { indexing, sizes } => {
            let windows = IndexedWindows::new(indexing, &operands[1], dims.len(), result.rank());
            view(operand, result, |i, axis| {
                let last_start = dims[axis] - sizes[axis].max(1);
                windows.start(i, axis).clamp(0, last_start as i128) as usize + windows.within(i, axis)
            })
        }
        _ => unreachable!("{} does not move elements", op.name()),
    }
}

/// `source(index, axis)` gives each coordinate in the operand of the result's element at `index`.
fn view(operand: &Literal, result: &TensorType, source: impl Fn(&[usize], usize) -> usize) -> Literal {
    if operand.ty().count() == 0 {
        return tabulate(result, |_| 0);
    }
    tabulate(result, |index| operand.bits_at(offset(&operand.ty().dims, |axis| source(index, axis))))
}

fn concatenate(axis: usize, operands: &[Literal], result: &TensorType) -> Literal {
    let rows: usize = result.dims[..axis].iter().product();
    let mut bytes = Vec::with_capacity(result.bytes());
    for (row, operand) in (0..rows).cartesian_product(operands) {
        let length = operand.bytes().len() / rows;
        bytes.extend_from_slice(&operand.bytes()[row * length..][..length]);
    }
    Literal::new(result.clone(), bytes)
}

fn clamped_starts(starts: &[Literal], dims: &[usize], sizes: &[usize]) -> Dims {
    (0..dims.len())
        .map(|axis| starts[axis].integer_at(0).clamp(0, (dims[axis] - sizes[axis]) as i128) as usize)
        .collect()
}

fn dynamic_update_slice(operand: &Literal, update: &Literal, starts: &[Literal]) -> Literal {
    let (ty, sizes, size) = (operand.ty(), &update.ty().dims, operand.ty().element.bytes());
    let starts = clamped_starts(starts, &ty.dims, sizes);
    let mut bytes = operand.bytes().to_vec();
    for_each_index(sizes, |i| {
        let (to, from) = (offset(&ty.dims, |axis| starts[axis] + i[axis]), offset(sizes, |axis| i[axis]));
        bytes[to * size..][..size].copy_from_slice(&update.bytes()[from * size..][..size]);
    });
    Literal::new(ty.clone(), bytes)
}

/// Where, along each axis of the operand, an element of a gather's result or a scatter's updates belongs.
pub(crate) struct IndexedWindows<'a> {
    indexing: &'a Indexing,
    indices: &'a Literal,
    /// The axes of the windows' array that run over the indices.
    index_axes: Dims,
    /// The axes of the operand that a window runs along.
    kept_axes: Dims,
}

impl<'a> IndexedWindows<'a> {
    pub fn new(indexing: &'a Indexing, indices: &'a Literal, operand_rank: usize, windows_rank: usize) -> Self {
        let index_axes = other_axes(windows_rank, &[&indexing.window_axes]);
        let kept_axes = other_axes(operand_rank, &[&indexing.collapsed_axes, &indexing.operand_batch_axes]);
        Self { indexing, indices, index_axes, kept_axes }
    }

    /// The start, unclamped, of the window that holds `index`.
    pub fn start(&self, index: &[usize], axis: usize) -> i128 {
        let vector_axis = self.indexing.index_vector_axis;
        let coordinate = |of_indices: usize| index[self.index_axes[of_indices - usize::from(of_indices > vector_axis)]];
        if let Some(component) = self.indexing.indexed_axes.iter().position(|&indexed| indexed == axis) {
            let place = offset(&self.indices.ty().dims, |a| if a == vector_axis { component } else { coordinate(a) });
            return self.indices.integer_at(place);
        }
        let batch = self.indexing.operand_batch_axes.iter().position(|&batch| batch == axis);
        batch.map_or(0, |batch| coordinate(self.indexing.index_batch_axes[batch]) as i128)
    }

    /// The axis of the windows' array that runs along the operand's `axis`, if one does.
    pub fn window_axis(&self, axis: usize) -> Option<usize> {
        self.kept_axes.iter().position(|&kept| kept == axis).map(|kept| self.indexing.window_axes[kept])
    }

    /// How far `index` is from the start of its window.
    pub fn within(&self, index: &[usize], axis: usize) -> usize {
        self.window_axis(axis).map_or(0, |axis| index[axis])
    }
}

pub(crate) fn part(part: &ferrox_ir::Part, iteration: u64, whole: &Literal, ty: &TensorType) -> Literal {
    let start = part.offset.wrapping_add_signed(part.step * iteration as isize);
    Literal::new(ty.clone(), whole.bytes()[start..][..ty.bytes()].to_vec())
}
