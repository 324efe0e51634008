//! The small reflectors that chase a bulge, in which the QR algorithm spends most of its time.

use std::ops::Range;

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
        let pairs = xs[rows.clone()].iter_mut().zip(&mut ys[rows.clone()]);
        match self.third {
            Some(third) => pairs.zip(&mut zs[rows]).for_each(|((x, y), z)| {
                let weight = scale * (*x + second * *y + third * *z);
                (*x, *y, *z) = (*x - weight, *y - second.conj() * weight, *z - third.conj() * weight);
            }),
            None => pairs.for_each(|(x, y)| {
                let weight = scale * (*x + second * *y);
                (*x, *y) = (*x - weight, *y - second.conj() * weight);
            }),
        }
    }
}
