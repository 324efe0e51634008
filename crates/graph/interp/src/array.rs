//! Helpers that iterate over the indices of row-major arrays, and turn indices into offsets.

use ferrox_ir::{Dims, Literal, PadAxis, TensorType, WindowAxis, row_major_strides};
use num_complex::Complex64;

use crate::number::{Bits, Number};

/// Visits every index of `dims` in row-major order.
pub(crate) fn for_each_index(dims: &[usize], mut visit: impl FnMut(&[usize])) {
    let mut index = Dims::from_elem(0, dims.len());
    for _ in 0..dims.iter().product() {
        visit(&index);
        for (coordinate, &size) in index.iter_mut().zip(dims).rev() {
            *coordinate += 1;
            if *coordinate < size {
                break;
            }
            *coordinate = 0;
        }
    }
}

/// The array that holds `element(index)` at each index.
pub(crate) fn tabulate(ty: &TensorType, mut element: impl FnMut(&[usize]) -> Bits) -> Literal {
    let (mut bytes, size) = (Vec::with_capacity(ty.bytes()), ty.element.bytes());
    for_each_index(&ty.dims, |index| bytes.extend_from_slice(&element(index).to_le_bytes()[..size]));
    Literal::new(ty.clone(), bytes)
}

/// The offset of the index whose coordinates are `coordinate(axis)`, if it has them all.
pub(crate) fn try_offset(dims: &[usize], mut coordinate: impl FnMut(usize) -> Option<usize>) -> Option<usize> {
    dims.iter().enumerate().try_fold(0, |offset, (axis, size)| Some(offset * size + coordinate(axis)?))
}

pub(crate) fn offset(dims: &[usize], mut coordinate: impl FnMut(usize) -> usize) -> usize {
    dims.iter().enumerate().fold(0, |offset, (axis, size)| offset * size + coordinate(axis))
}

/// The offsets of the elements that differ from the first only along `axes`, the last of which varies fastest.
pub(crate) fn offsets_along(ty: &TensorType, axes: &[usize]) -> Vec<usize> {
    let (strides, mut offsets) = (row_major_strides(&ty.dims), Vec::new());
    for_each_index(&ty.sizes_of(axes), |index| {
        offsets.push(index.iter().zip(axes).map(|(i, &a)| i * strides[a]).sum())
    });
    offsets
}

/// Which of `size` elements lies at `place` after padding, if any does.
pub(crate) fn unpadded(padding: &PadAxis, size: usize, place: usize) -> Option<usize> {
    let (dilated, step) = (usize::try_from(place as i128 - i128::from(padding.low)).ok()?, padding.interior + 1);
    (dilated % step == 0 && dilated / step < size).then_some(dilated / step)
}

/// Which of `size` elements lies under a window's `tap` when the window is at `position`, if any does.
pub(crate) fn under_window(window: &WindowAxis, size: usize, position: usize, tap: usize) -> Option<usize> {
    unpadded(&window.padding, size, position * window.stride + tap * window.dilation)
}

pub(crate) fn all_bits(literal: &Literal) -> Vec<Bits> {
    (0..literal.ty().count()).map(|offset| literal.bits_at(offset)).collect()
}

pub(crate) fn to_complex(literal: &Literal) -> Vec<Complex64> {
    (0..literal.ty().count()).map(|offset| Number::at(literal, offset).complex()).collect()
}

/// A real type takes the real parts.
pub(crate) fn from_complex(ty: &TensorType, values: impl IntoIterator<Item = Complex64>) -> Literal {
    Literal::from_bits(ty.clone(), values.into_iter().map(|value| Number::Complex(value).encode(ty.element)))
}
