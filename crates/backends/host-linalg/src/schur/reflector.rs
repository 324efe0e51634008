//! The small reflectors that chase a bulge, in which the QR algorithm spends most of its time.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use faer::traits::SimdArch;
use faer::traits::pulp::{Simd, WithSimd};

use crate::{Scalar, householder};

/// A Householder reflector of two or three rows from `start`.
pub struct Reflector<T> {
    start: usize,
    scale: T,
    /// The entries of its vector after the first, which is one.
    second: T,
    third: Option<T>,
}

impl<T: Scalar> Reflector<T> {
    /// The one that clears all of `column` but its first entry, and what that becomes.
    pub fn new(start: usize, column: &mut [T]) -> (Self, T) {
        let scale = householder::reflector(column);
        (Self { start, scale, second: column[1], third: column.get(2).copied() }, column[0])
    }

    /// Multiplies columns of `n` numbers by the adjoint, from the left.
    pub fn reflect_rows(&self, columns: &mut [T], n: usize) {
        let (start, scale, second) = (self.start, self.scale.conj(), self.second);
        for column in columns.chunks_exact_mut(n) {
            match (&mut column[start..], self.third) {
                ([x, y, z, ..], Some(third)) => {
                    let weight = scale * (*x + second.conj() * *y + third.conj() * *z);
                    (*x, *y, *z) = (*x - weight, *y - second * weight, *z - third * weight);
                }
                (rest, _) => {
                    let weight = scale * (rest[0] + second.conj() * rest[1]);
                    (rest[0], rest[1]) = (rest[0] - weight, rest[1] - second * weight);
                }
            }
        }
    }

    /// Multiplies some `rows` of a matrix of `n` rows, from the right.
    pub fn reflect_columns(&self, matrix: &mut [T], n: usize, rows: Range<usize>) {
        let (scale, second) = (self.scale, self.second);
        let (xs, rest) = matrix[self.start * n..].split_at_mut(n);
        let (ys, zs) = rest.split_at_mut(n);
        let (xs, ys) = (&mut xs[rows.clone()], &mut ys[rows.clone()]);
        if let Some(third) = self.third {
            return T::Arch::default().dispatch(ThreeColumns {
                scale,
                second,
                third,
                columns: [xs, ys, &mut zs[rows]],
            });
        }
        for (x, y) in xs.iter_mut().zip(ys) {
            let weight = scale * (*x + second * *y);
            (*x, *y) = (*x - weight, *y - second.conj() * weight);
        }
    }
}

/// A reflection from the right, in the processor's vector instructions. At this crate's level, rustc finds none.
struct ThreeColumns<'a, T> {
    scale: T,
    second: T,
    third: T,
    columns: [&'a mut [T]; 3],
}

impl<T: Scalar> WithSimd for ThreeColumns<'_, T> {
    type Output = ();

    // Only what is inlined here may use those instructions, so there are no closures.
    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { scale, second, third, columns: [xs, ys, zs] } = self;
        let lanes = size_of::<T::Lanes<S>>() / size_of::<T>();
        let whole = xs.len() / lanes * lanes;
        let (seconds, thirds) = (T::splat(simd, second), T::splat(simd, third));
        let to_x = T::splat(simd, -scale);
        let to_y = T::splat(simd, -scale * second.conj());
        let to_z = T::splat(simd, -scale * third.conj());
        let pairs = cast_slice_mut(&mut xs[..whole]).iter_mut().zip(cast_slice_mut(&mut ys[..whole]));
        for ((x, y), z) in pairs.zip(cast_slice_mut(&mut zs[..whole])) {
            let sum = T::multiply_add(simd, thirds, *z, T::multiply_add(simd, seconds, *y, *x));
            *x = T::multiply_add(simd, to_x, sum, *x);
            *y = T::multiply_add(simd, to_y, sum, *y);
            *z = T::multiply_add(simd, to_z, sum, *z);
        }
        for at in whole..xs.len() {
            let weight = scale * (xs[at] + second * ys[at] + third * zs[at]);
            xs[at] -= weight;
            ys[at] -= second.conj() * weight;
            zs[at] -= third.conj() * weight;
        }
    }
}
