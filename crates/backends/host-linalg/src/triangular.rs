//! Triangular factors, and solves with them.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::{
    solve_lower_triangular_in_place_with_conj, solve_unit_lower_triangular_in_place_with_conj,
};
use faer::perm::swap_rows_idx;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, Conj, MatMut, Par};

use crate::{Matrix, Scalar, dispatch, scalar};

/// How a solve reads its matrix.
#[derive(Clone, Copy, Debug)]
pub struct Triangle {
    pub left_side: bool,
    pub lower: bool,
    pub unit_diagonal: bool,
    pub transposed: bool,
    pub conjugated: bool,
}

/// Replaces the lower triangle by its factor, and says whether the matrix is positive definite.
pub fn cholesky(matrix: &mut Matrix) -> bool {
    fn of<T: Scalar>(matrix: &mut Matrix) -> bool {
        let mut memory = MemBuffer::new(cholesky_in_place_scratch::<T>(matrix.rows, Par::Seq, Default::default()));
        let (stack, mut matrix) = (MemStack::new(&mut memory), matrix.view_mut::<T>());
        // LAPACK takes the diagonal to be real, but faer reads all of it.
        (0..matrix.nrows()).for_each(|at| matrix[(at, at)] = scalar(matrix[(at, at)].re()));
        cholesky_in_place(matrix, Default::default(), Par::Seq, stack, Default::default()).is_ok()
    }
    dispatch!(matrix, of(matrix))
}

/// Replaces `sides` by the solutions.
pub fn solve_triangular(matrix: &Matrix, triangle: Triangle, sides: &mut Matrix) {
    fn of<T: Scalar>(matrix: &Matrix, triangle: Triangle, sides: &mut Matrix) {
        // x a = b is aᵀ xᵀ = bᵀ, and an upper triangle is a lower one with both axes reversed.
        let transposed = triangle.transposed == triangle.left_side;
        let mut a = if transposed { matrix.view::<T>().transpose() } else { matrix.view() };
        let mut b = if triangle.left_side { sides.view_mut::<T>() } else { sides.view_mut().transpose_mut() };
        if triangle.lower == transposed {
            (a, b) = (a.reverse_rows_and_cols(), b.reverse_rows_mut());
        }
        let conjugated = if triangle.conjugated { Conj::Yes } else { Conj::No };
        if triangle.unit_diagonal {
            solve_unit_lower_triangular_in_place_with_conj(a, conjugated, b, Par::Seq);
        } else {
            solve_lower_triangular_in_place_with_conj(a, conjugated, b, Par::Seq);
        }
    }
    dispatch!(matrix, of(matrix, triangle, sides))
}

/// Replaces the matrix by both its factors, and gives the row that each step exchanged.
///
/// faer's own divides by a pivot of zero, where a singular matrix must have finite factors.
pub fn lu(matrix: &mut Matrix) -> Vec<usize> {
    fn of<T: Scalar>(matrix: &mut Matrix) -> Vec<usize> {
        eliminate(matrix.view_mut::<T>())
    }
    dispatch!(matrix, of(matrix))
}

/// Halving the columns leaves nearly all the work to products.
fn eliminate<T: Scalar>(mut matrix: MatMut<'_, T>) -> Vec<usize> {
    let rows = matrix.nrows();
    let half = rows.min(matrix.ncols()) / 2;
    if half == 0 {
        let size = |row: usize| matrix[(row, 0)].l1_norm();
        let best = (1..rows).fold(0, |best, row| if size(row) > size(best) { row } else { best });
        swap_rows_idx(matrix.rb_mut(), 0, best);
        let pivot = matrix[(0, 0)];
        if pivot != scalar(0.0) {
            // Scaled, so that a complex division neither overflows nor underflows.
            let scale = pivot.l1_norm();
            let parts = |number: &mut T| {
                bytemuck::cast_slice_mut(std::slice::from_mut(number)).iter_mut().for_each(|x: &mut f64| *x /= scale)
            };
            let mut unit = pivot;
            parts(&mut unit);
            for number in matrix.col_mut(0).iter_mut().skip(1) {
                parts(number);
                *number /= unit;
            }
        }
        return vec![best];
    }
    let exchange = |matrix: MatMut<'_, T>, pivots: &[usize]| {
        for column in matrix.col_iter_mut() {
            let column = column.try_as_col_major_mut().expect("columns are contiguous").as_slice_mut();
            pivots.iter().enumerate().for_each(|(row, &pivot)| column.swap(row, pivot));
        }
    };
    let (mut left, mut right) = matrix.split_at_col_mut(half);
    let mut pivots = eliminate(left.rb_mut());
    exchange(right.rb_mut(), &pivots);
    let ((triangle, below), (mut beside, mut rest)) = (left.split_at_row_mut(half), right.split_at_row_mut(half));
    solve_unit_lower_triangular_in_place_with_conj(triangle.rb(), Conj::No, beside.rb_mut(), Par::Seq);
    matmul(rest.rb_mut(), Accum::Add, below.rb(), beside.rb(), scalar(-1.0), Par::Seq);
    let later = eliminate(rest);
    exchange(below, &later);
    pivots.extend(later.iter().map(|pivot| pivot + half));
    pivots
}
