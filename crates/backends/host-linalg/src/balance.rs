//! Balancing, after Parlett and Reinsch: an exact similarity that makes a matrix's norm small.
//!
//! The QR algorithm errs by a few roundings of that norm, which could otherwise swamp the eigenvalues.

use std::ops::Range;

use faer::{Col, ColRef, Mat, MatRef};

use crate::scalar::{CEILING, SMALL, power_of_two};
use crate::{Scalar, scalar};

/// A row and its column are rescaled only if that shrinks the sum of their lengths by this factor, as in LAPACK.
const WORTHWHILE: f64 = 0.95;
/// No scale or entry grows beyond this, and no scale shrinks beyond its reciprocal.
const REACH: f64 = 1.0 / SMALL;

/// Entry `(i, j)` of the balanced matrix is entry `(order[i], order[j])` of the original, times
/// `scales[j] / scales[i] / unit`. Scales and unit are powers of two.
pub struct Balance {
    pub order: Vec<usize>,
    pub scales: Vec<f64>,
    pub unit: f64,
}

/// The greatest entry of the result is near [`CEILING`], and that of the original must not be far above it.
pub fn balance<T: Scalar>(original: MatRef<'_, T>) -> (Mat<T>, Balance) {
    permute_and(original, equalise)
}

/// Like [`balance`], but all scales are one, so that the similarity is unitary. Any finite matrix will do.
pub fn permute<T: Scalar>(original: MatRef<'_, T>) -> (Mat<T>, Balance) {
    permute_and(original, |matrix, _| vec![1.0; matrix.nrows()])
}

fn permute_and<T: Scalar>(
    original: MatRef<'_, T>,
    scale: fn(&mut Mat<T>, Range<usize>) -> Vec<f64>,
) -> (Mat<T>, Balance) {
    let n = original.nrows();
    let (order, core) = isolate(original);
    let mut matrix = Mat::from_fn(n, n, |row, column| original[(order[row], order[column])]);
    let scales = scale(&mut matrix, core);
    let unit = power_of_two(matrix.norm_max() / CEILING);
    (0..n).for_each(|column| matrix.col_as_slice_mut(column).iter_mut().for_each(|x| *x = x.over(unit)));
    (matrix, Balance { order, scales, unit })
}

/// An order in which the matrix is upper triangular but for one block on its diagonal, and the rows of that block.
fn isolate<T: Scalar>(matrix: MatRef<'_, T>) -> (Vec<usize>, Range<usize>) {
    let (mut order, mut core) = (Vec::from_iter(0..matrix.nrows()), 0..matrix.nrows());
    let is_alone = |line: ColRef<'_, T>, index: usize, others: &[usize]| {
        others.iter().all(|&other| other == index || line[other] == scalar(0.0))
    };
    let rows = matrix.transpose();
    while let Some(at) = core.clone().rfind(|&at| is_alone(rows.col(order[at]), order[at], &order[core.clone()])) {
        core.end -= 1;
        order.swap(at, core.end);
    }
    while let Some(at) = core.clone().find(|&at| is_alone(matrix.col(order[at]), order[at], &order[core.clone()])) {
        order.swap(at, core.start);
        core.start += 1;
    }
    (order, core)
}

/// Scales each row of the `core` block to about the length of its column. The diagonal counts towards both, as in
/// LAPACK, which keeps a nearly triangular matrix from being scaled so far that its eigenvectors suffer.
fn equalise<T: Scalar>(matrix: &mut Mat<T>, core: Range<usize>) -> Vec<f64> {
    let (mut scales, mut row_copy) = (vec![1f64; matrix.nrows()], Col::<T>::zeros(core.len()));
    let mut is_settled = false;
    while !std::mem::replace(&mut is_settled, true) {
        for at in core.clone() {
            row_copy.copy_from(matrix.get(at, core.clone()).transpose());
            let (row, column) = (length(row_copy.as_ref()), length(matrix.get(core.clone(), at)));
            if row == 0.0 || column == 0.0 {
                continue;
            }
            let nearest = row.sqrt() / column.sqrt() * std::f64::consts::SQRT_2;
            let factor = power_of_two(nearest.clamp(SMALL / scales[at].min(1.0), REACH / scales[at].max(1.0)));
            // The entries outside the block do not count towards the lengths, and so may grow.
            let fits = || (matrix.col(at).norm_max() * factor).max(matrix.row(at).norm_max() / factor) < REACH;
            if column * factor + row / factor < WORTHWHILE * (column + row) && fits() {
                let diagonal = matrix[(at, at)];
                matrix.row_mut(at).iter_mut().for_each(|number| *number = number.over(factor));
                matrix.col_mut(at).iter_mut().for_each(|number| *number = number.times(factor));
                (matrix[(at, at)], scales[at], is_settled) = (diagonal, scales[at] * factor, false);
            }
        }
    }
    scales
}

/// The numbers must be contiguous, or faer squares them as they are. Even then, it squares subnormal ones to zero.
fn length<T: Scalar>(line: ColRef<'_, T>) -> f64 {
    let length = line.norm_l2();
    if length < f64::MIN_POSITIVE { line.norm_max() } else { length }
}
