//! Triangular factors, and solves with them.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::linalg::matmul::{matmul, matmul_with_conj};
use faer::linalg::triangular_solve::{
    solve_lower_triangular_in_place_with_conj, solve_unit_lower_triangular_in_place_with_conj,
};
use faer::perm::swap_rows_idx;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, Conj, MatMut, MatRef, Par};

use crate::{Matrix, Scalar, column_mut, dispatch, scalar};

/// The sizes of diagonal entries that faer may solve with. It multiplies a row by the reciprocal of its diagonal entry,
/// which within these bounds overflows or underflows only at the very ends of the range.
const MODERATE: std::ops::Range<f64> = 1e-20..1e20;
/// The most rows whose Cholesky factor faer computes as one block.
const CHOLESKY_BLOCK: usize = 64;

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
        factor_definite(matrix.view_mut::<T>())
    }
    dispatch!(matrix, of(matrix))
}

/// faer leaves rounding errors in the imaginary parts of the diagonal, and solves with them between its blocks. Beside
/// a small pivot they matter. So it is given one block at a time, whose diagonal is made real before and after.
fn factor_definite<T: Scalar>(mut matrix: MatMut<'_, T>) -> bool {
    let n = matrix.nrows();
    if n <= CHOLESKY_BLOCK {
        let make_real = |mut block: MatMut<'_, T>| (0..n).for_each(|at| block[(at, at)] = scalar(block[(at, at)].re()));
        let mut memory = MemBuffer::new(cholesky_in_place_scratch::<T>(n, Par::Seq, Default::default()));
        let stack = MemStack::new(&mut memory);
        make_real(matrix.rb_mut());
        let outcome = cholesky_in_place(matrix.rb_mut(), Default::default(), Par::Seq, stack, Default::default());
        make_real(matrix);
        return outcome.is_ok();
    }
    let (mut first, _, mut below, mut rest) = matrix.split_at_mut(n / 2, n / 2);
    if !factor_definite(first.rb_mut()) {
        return false;
    }
    substitute(first.rb(), Conj::Yes, below.rb_mut().transpose_mut());
    let (whole, lower, below) = (BlockStructure::Rectangular, BlockStructure::TriangularLower, below.rb());
    triangular::matmul(rest.rb_mut(), lower, Accum::Add, below, whole, below.adjoint(), whole, scalar(-1.0), Par::Seq);
    factor_definite(rest)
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
            substitute(a, conjugated, b);
        }
    }
    dispatch!(matrix, of(matrix, triangle, sides))
}

/// Halves a lower triangle until each part is one that faer can solve with, or a single number to divide by.
fn substitute<T: Scalar>(triangle: MatRef<'_, T>, conjugated: Conj, sides: MatMut<'_, T>) {
    let half = triangle.nrows() / 2;
    if triangle.diagonal().column_vector().iter().all(|number| MODERATE.contains(&number.l1_norm())) {
        solve_lower_triangular_in_place_with_conj(triangle, conjugated, sides, Par::Seq);
    } else if half == 0 {
        let pivot = if conjugated == Conj::Yes { triangle[(0, 0)].conj() } else { triangle[(0, 0)] };
        sides.row_mut(0).iter_mut().for_each(|number| *number = number.quotient(pivot));
    } else {
        let (first, _, below, second) = triangle.split_at(half, half);
        let (mut known, mut rest) = sides.split_at_row_mut(half);
        substitute(first, conjugated, known.rb_mut());
        matmul_with_conj(rest.rb_mut(), Accum::Add, below, conjugated, known.rb(), Conj::No, scalar(-1.0), Par::Seq);
        substitute(second, conjugated, rest);
    }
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
            column_mut(matrix, 0)[1..].iter_mut().for_each(|number| *number = number.quotient(pivot));
        }
        return vec![best];
    }
    let exchange = |mut matrix: MatMut<'_, T>, pivots: &[usize]| {
        for column in 0..matrix.ncols() {
            let column = column_mut(matrix.rb_mut(), column);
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
