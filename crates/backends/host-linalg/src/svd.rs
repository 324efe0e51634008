//! Singular values and vectors.
//!
//! faer's divide and conquer is several times as fast as its QR iteration, but can be far off where values cluster or
//! vanish. So its result is checked, and QR iteration replaces a wrong one. Values alone cannot be checked, and come
//! from [`dqds`], as they do in LAPACK.

use faer::diag::Diag;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::qr::no_pivoting::factor::recommended_block_size;
use faer::linalg::svd::bidiag::{bidiag_in_place, bidiag_in_place_scratch};
use faer::linalg::svd::{self, ComputeSvdVectors, SvdParams};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Auto, Mat, MatMut, MatRef, Par};

use crate::{Matrix, Scalar, column_mut, dispatch, dqds, householder, scalar};

/// From this size, divide and conquer is tried first. It is faer's own threshold, and with less it fails more often.
const DIVIDED: usize = 128;
/// With this many rows for each column, it pays to take the SVD of R instead. It is the ratio that LAPACK uses.
const TALL: f64 = 11.0 / 6.0;
/// The vectors with which a decomposition is checked.
const PROBES: usize = 4;
/// The error that the check allows, times sqrt(n). Random matrices of 128 to 2,000 rows reach about half of it.
const ROUNDINGS: f64 = 8.0;

/// The falling singular values of a matrix that is not wide and, unless `left_columns` is zero, U and V. Its
/// greatest number must be near one. Gives `None` if they do not converge.
pub fn svd(matrix: &Matrix, left_columns: usize) -> Option<(Vec<f64>, Option<[Matrix; 2]>)> {
    fn of<T: Scalar>(matrix: &Matrix, left_columns: usize) -> Option<(Vec<f64>, Option<[Matrix; 2]>)> {
        let (m, n) = (matrix.rows, matrix.columns);
        let mut vectors = (left_columns > 0).then(|| [matrix.zeros(m, left_columns), matrix.zeros(n, n)]);
        let mut views = vectors.as_mut().map(|[u, v]| [u.view_mut::<T>(), v.view_mut()]);
        if (m as f64) < TALL * n as f64 {
            return Some((squarish(matrix.view(), views)?, vectors));
        }
        // faer would factor a tall matrix too, but its QR drops columns that are small and not yet negligible.
        let mut factors = matrix.view::<T>().to_owned();
        let scales = householder::factor(factors.as_mut());
        let mut triangle = Mat::zeros(n, n);
        triangle.copy_from_triangular_upper(factors.get(..n, ..));
        let corners = views.as_mut().map(|[u, v]| [u.rb_mut().get_mut(..n, ..n), v.rb_mut()]);
        let values = squarish(triangle.as_ref(), corners)?;
        if let Some([mut u, _]) = views {
            u.rb_mut().get_mut(n.., n..).diagonal_mut().fill(scalar(1.0));
            householder::apply(factors.as_ref(), &scales, u);
        }
        Some((values, vectors))
    }
    dispatch!(matrix, of(matrix, left_columns))
}

/// Gives the values, and writes U and V if there is room for them.
fn squarish<T: Scalar>(matrix: MatRef<'_, T>, vectors: Option<[MatMut<'_, T>; 2]>) -> Option<Vec<f64>> {
    let Some([mut u, mut v]) = vectors else { return values_alone(matrix.to_owned()) };
    let n = matrix.ncols();
    let divided = (n >= DIVIDED).then(|| decompose(matrix, u.rb_mut(), v.rb_mut(), DIVIDED)).flatten();
    let sound = divided.filter(|values| is_decomposition(matrix, u.rb().get(.., ..n), values, v.rb()));
    sound.or_else(|| decompose(matrix, u, v, usize::MAX))
}

fn values_alone<T: Scalar>(mut matrix: Mat<T>) -> Option<Vec<f64>> {
    let (m, n) = matrix.shape();
    let [mut left, mut right] = [n, n - 1].map(|count| Mat::zeros(recommended_block_size::<T>(m, n), count));
    let mut memory = MemBuffer::new(bidiag_in_place_scratch::<T>(m, n, Par::Seq, Default::default()));
    let stack = MemStack::new(&mut memory);
    bidiag_in_place(matrix.as_mut(), left.as_mut(), right.as_mut(), Par::Seq, stack, Default::default());
    let size = |row: usize, column: usize| if column < n { matrix[(row, column)].abs() } else { 0.0 };
    dqds::singular_values(&Vec::from_iter((0..n).map(|row| [size(row, row), size(row, row + 1)])))
}

/// faer's SVD, which divides blocks of `recursion_threshold` rows or more and leaves the rest to QR iteration.
fn decompose<T: Scalar>(
    matrix: MatRef<'_, T>,
    mut u: MatMut<'_, T>,
    mut v: MatMut<'_, T>,
    recursion_threshold: usize,
) -> Option<Vec<f64>> {
    let (m, n) = matrix.shape();
    let wanted = if u.ncols() == m { ComputeSvdVectors::Full } else { ComputeSvdVectors::Thin };
    let options = SvdParams { recursion_threshold, qr_ratio_threshold: f64::INFINITY, ..Auto::<T>::auto() };
    let mut memory = MemBuffer::new(svd::svd_scratch::<T>(m, n, wanted, wanted, Par::Seq, options.into()));
    let (mut values, stack) = (Diag::<T>::zeros(n), MemStack::new(&mut memory));
    svd::svd(matrix, values.as_mut(), Some(u.rb_mut()), Some(v.rb_mut()), Par::Seq, stack, options.into()).ok()?;
    // faer's rotations round upwards on average. That stretches each vector by some n roundings, and its value by
    // as much as both its vectors together.
    let mut ceiling = f64::INFINITY;
    let corrected = (0..n).map(|at| {
        let stretch = normalise(u.rb_mut(), at) * normalise(v.rb_mut(), at);
        ceiling = ceiling.min(values[at].re() / stretch);
        ceiling
    });
    Some(corrected.collect())
}

/// Gives the length that a column had.
fn normalise<T: Scalar>(matrix: MatMut<'_, T>, column: usize) -> f64 {
    let length = matrix.rb().col(column).norm_l2();
    column_mut(matrix, column).iter_mut().for_each(|number| *number = number.over(length));
    length
}

/// Whether `matrix` is `U diag(values) V*` with orthonormal columns in U and V, judged by its effect on a few vectors.
fn is_decomposition<T: Scalar>(matrix: MatRef<'_, T>, u: MatRef<'_, T>, values: &[f64], v: MatRef<'_, T>) -> bool {
    let n = values.len();
    // Sines of squares follow no pattern that the errors could share, and are the same on every run.
    let probes = Mat::from_fn(n, PROBES, |row, column| scalar::<T>(((1 + row + n * column) as f64).powi(2).sin()));
    let stretched = Mat::from_fn(n, PROBES, |row, column| probes[(row, column)].times(values[row]));
    let (left, right) = (u * &probes, v * &probes);
    // An error in a single entry shows at the size of one entry of a probe, which is about one.
    let bound = ROUNDINGS * f64::EPSILON * (n as f64).sqrt();
    let errors = [
        (matrix * &right - u * &stretched, values[0]),
        (u.adjoint() * &left - &probes, 1.0),
        (v.adjoint() * &right - &probes, 1.0),
    ];
    errors.iter().all(|(error, size)| error.is_all_finite() && error.norm_max() <= bound * size)
}
