//! Eigenvalues and eigenvectors of a general matrix, in the stages of LAPACK's `geev`.
//!
//! faer's own does not balance, lets the vectors of a defective matrix overflow, and does not say when it fails to
//! converge. It keeps its Schur form private, so no stage of it after the Hessenberg form can be used alone.

use faer::linalg::matmul::triangular::{BlockStructure, matmul};
use faer::{Accum, Mat, MatRef, Par, c64};

use crate::balance::{Balance, balance};
use crate::scalar::{CEILING, SMALL};
use crate::schur::Schur;
use crate::{Matrix, Scalar, dispatch};

/// The complex eigenvalues and, if asked for, right eigenvectors, whose greatest numbers are near one. Those of a real
/// matrix are packed as in LAPACK. No entry may exceed 2^460. Gives `None` if the QR algorithm does not converge.
pub fn eig(matrix: &Matrix, with_vectors: bool) -> Option<(Vec<f64>, Option<Matrix>)> {
    fn of<T: Scalar>(matrix: &Matrix, with_vectors: bool) -> Option<(Vec<f64>, Option<Matrix>)> {
        let (balanced, balance) = balance(matrix.view::<T>());
        let schur = Schur::new(balanced, with_vectors)?;
        let values = schur.values();
        let vectors = with_vectors.then(|| {
            let wanted = (0..values.len()).filter(|&index| matrix.complex || values[index].im >= 0.0);
            packed(matrix, eigenvectors(schur.triangular(), wanted), &values, &balance)
        });
        Some((values.iter().flat_map(|value| [value.re, value.im]).map(|part| part * balance.unit).collect(), vectors))
    }
    dispatch!(matrix, of(matrix, with_vectors))
}

/// Those of the matrix that `schur` was made of. Only the `wanted` columns mean anything.
fn eigenvectors(mut schur: Schur<c64>, wanted: impl DoubleEndedIterator<Item = usize>) -> Mat<c64> {
    let n = schur.size();
    // A vector needs only the columns up to its own, so from the last to the first each can replace its column.
    for index in wanted.rev() {
        let (before, column) = schur.form_mut().split_at_mut(index * n);
        back_substitute(before.chunks_exact(n), &mut column[..=index]);
    }
    let (mut product, [vectors, basis]) = (Mat::zeros(n, n), schur.views());
    let (whole, upper) = (BlockStructure::Rectangular, BlockStructure::TriangularUpper);
    matmul(product.as_mut(), whole, Accum::Replace, basis, whole, vectors, upper, c64::ONE, Par::Seq);
    product
}

/// Replaces a column of a triangle, down to the diagonal, by the eigenvector of that diagonal entry.
fn back_substitute(columns_before: std::slice::ChunksExact<'_, c64>, vector: &mut [c64]) {
    let value = std::mem::replace(&mut vector[vector.len() - 1], -c64::ONE);
    // A repeated eigenvalue gives a pivot of zero, which is moved by one rounding of that eigenvalue.
    let least = (f64::EPSILON * value.l1_norm()).max(SMALL);
    for (row, column) in columns_before.enumerate().rev() {
        let pivot = column[row] - value;
        let pivot = if pivot.l1_norm() < least { least.into() } else { pivot };
        // Each such pivot makes the vector grow, so it shrinks as a whole before it could overflow.
        if vector[row].l1_norm() > pivot.l1_norm() * CEILING {
            let size = vector[row].l1_norm();
            vector.iter_mut().for_each(|number| *number = *number / size * pivot.l1_norm());
        }
        let unknown = vector[row].quotient(pivot);
        vector[row] = unknown;
        vector[..row].iter_mut().zip(column).for_each(|(number, entry)| *number -= entry * unknown);
    }
    divide_by_greatest(vector);
}

/// The eigenvectors of `matrix`, from those of its balanced form. Of a real matrix's pair of complex eigenvalues, the
/// first has the real part of its vector, and the second has the imaginary part of that same vector.
fn packed(matrix: &Matrix, mut vectors: Mat<c64>, values: &[c64], balance: &Balance) -> Matrix {
    let n = matrix.rows;
    for index in 0..n {
        let vector = vectors.col_as_slice_mut(index);
        vector.iter_mut().zip(&balance.scales).for_each(|(number, scale)| *number *= scale);
        divide_by_greatest(vector);
    }
    let (mut result, vectors): (_, MatRef<'_, c64>) = (matrix.zeros(n, n), vectors.as_ref());
    for (column, value) in values.iter().enumerate() {
        for (row, &place) in balance.order.iter().enumerate() {
            match matrix.complex {
                true => result.view_mut()[(place, column)] = vectors[(row, column)],
                false if value.im < 0.0 => result.numbers[column * n + place] = vectors[(row, column - 1)].im,
                false => result.numbers[column * n + place] = vectors[(row, column)].re,
            }
        }
    }
    result
}

/// This also makes a vector real, if any multiple of it is. The sign of a real one stays.
fn divide_by_greatest(vector: &mut [c64]) {
    let greatest = vector.iter().fold(c64::ZERO, |best, &x| if x.l1_norm() > best.l1_norm() { x } else { best });
    let divisor = if greatest.re < 0.0 { -greatest } else { greatest };
    vector.iter_mut().for_each(|number| *number = number.quotient(divisor));
}
