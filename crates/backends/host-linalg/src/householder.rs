//! QR factors in LAPACK's form, where each reflector is `I - scale v v*` and R has a real diagonal.
//!
//! faer's own has other reflectors, and moves them when a matrix lacks rank.

use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::solve_unit_lower_triangular_in_place_with_conj;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, ColRef, Conj, Mat, MatMut, MatRef, Par};

use crate::scalar::SMALL;
use crate::{Matrix, Scalar, column_mut, dispatch, scalar};

/// Reflectors that are applied together.
const BLOCK: usize = 32;
/// A block is factored in blocks that are this many times narrower. Of 2, 4 and 32, it is the fastest on tall matrices.
const NARROWING: usize = 4;

/// Replaces the matrix by R with the reflectors below it, and gives their scales.
pub fn qr(matrix: &mut Matrix) -> Vec<f64> {
    fn of<T: Scalar>(matrix: &mut Matrix) -> Vec<f64> {
        bytemuck::cast_slice(&factor(matrix.view_mut::<T>())).to_vec()
    }
    dispatch!(matrix, of(matrix))
}

/// The first columns of the product of the reflectors.
pub fn householder_product(reflectors: &Matrix, scales: &[f64]) -> Matrix {
    fn of<T: Scalar>(reflectors: &Matrix, scales: &[f64]) -> Matrix {
        let mut result = reflectors.zeros(reflectors.rows, reflectors.columns);
        let mut product = result.view_mut::<T>();
        product.rb_mut().diagonal_mut().fill(scalar(1.0));
        for (index, scales) in bytemuck::cast_slice(scales).chunks(BLOCK).enumerate().rev() {
            let start = index * BLOCK;
            reflect(reflectors.view().get(start.., start..), scales, false, product.rb_mut().get_mut(start.., start..));
        }
        result
    }
    dispatch!(reflectors, of(reflectors, scales))
}

/// Like [`qr`].
pub(crate) fn factor<T: Scalar>(matrix: MatMut<'_, T>) -> Vec<T> {
    factor_in_blocks(matrix, BLOCK)
}

/// Multiplies `target` by the product of the reflectors.
pub(crate) fn apply<T: Scalar>(reflectors: MatRef<'_, T>, scales: &[T], mut target: MatMut<'_, T>) {
    for (index, scales) in scales.chunks(BLOCK).enumerate().rev() {
        let start = index * BLOCK;
        reflect(reflectors.get(start.., start..), scales, false, target.rb_mut().get_mut(start.., ..));
    }
}

fn factor_in_blocks<T: Scalar>(mut matrix: MatMut<'_, T>, block: usize) -> Vec<T> {
    let (count, mut scales) = (matrix.nrows().min(matrix.ncols()), Vec::new());
    for start in (0..count).step_by(block) {
        let (mut panel, rest) = matrix.rb_mut().get_mut(start.., start..).split_at_col_mut(block.min(count - start));
        match panel.ncols() {
            1 => scales.push(reflector(column_mut(panel.rb_mut(), 0))),
            _ => scales.extend(factor_in_blocks(panel.rb_mut(), block.div_ceil(NARROWING))),
        }
        reflect(panel.rb(), &scales[start..], true, rest);
    }
    scales
}

/// Replaces a column by its length and the reflector that leaves only that, and gives the scale.
pub(crate) fn reflector<T: Scalar>(column: &mut [T]) -> T {
    let (head, tail) = (column[0], ColRef::from_slice(&column[1..]).norm_l2());
    let length = -head.abs().hypot(tail).copysign(head.re());
    // The columns of a matrix that lacks rank decay into subnormal numbers. A length among those has too few bits to
    // make the reflector orthogonal.
    if length.abs() < SMALL && column.iter().any(|&number| number != scalar(0.0)) {
        column.iter_mut().for_each(|number| *number = number.over(SMALL));
        let scale = reflector(column);
        column[0] = column[0].times(SMALL);
        return scale;
    }
    if tail == 0.0 && head.im() == 0.0 {
        return scalar(0.0);
    }
    let scale = scalar::<T>(1.0) - head.over(length);
    let factor = -scale.recip();
    column[1..].iter_mut().for_each(|number| *number = number.over(length) * factor);
    column[0] = scalar(length);
    scale
}

/// Multiplies `target` by the product of the reflectors, which is `I - V T V*`, or by its adjoint.
fn reflect<T: Scalar>(reflectors: MatRef<'_, T>, scales: &[T], adjoint: bool, target: MatMut<'_, T>) {
    if target.ncols() == 0 {
        return;
    }
    let (count, one) = (scales.len(), scalar::<T>(1.0));
    let top = Mat::from_fn(count, count, |row, column| match row.cmp(&column) {
        std::cmp::Ordering::Less => scalar(0.0),
        std::cmp::Ordering::Equal => one,
        std::cmp::Ordering::Greater => reflectors[(row, column)],
    });
    let v = [top.as_ref(), reflectors.get(count.., ..count)];
    // V* times a matrix that is split like V, with each row multiplied by its reflector's scale.
    let projected = |parts: [MatRef<'_, T>; 2]| {
        let mut product = Mat::<T>::zeros(count, parts[0].ncols());
        for (v, part) in v.into_iter().zip(parts) {
            matmul(product.as_mut(), Accum::Add, v.adjoint(), part, one, Par::Seq);
        }
        for column in 0..product.ncols() {
            for (number, &scale) in product.col_as_slice_mut(column).iter_mut().zip(scales) {
                *number *= if adjoint { scale.conj() } else { scale };
            }
        }
        product
    };
    let (upper, lower) = target.split_at_row_mut(count);
    let mut weights = projected([upper.rb(), lower.rb()]);
    if count > 1 {
        // Each reflector meets the target as those before it have left it, which is a triangular system.
        let gram = projected(v);
        let (mut triangle, mut sides) = (gram.as_ref(), weights.as_mut());
        if !adjoint {
            (triangle, sides) = (triangle.reverse_rows_and_cols(), sides.reverse_rows_mut());
        }
        solve_unit_lower_triangular_in_place_with_conj(triangle, Conj::No, sides, Par::Seq);
    }
    for (v, part) in v.into_iter().zip([upper, lower]) {
        matmul(part, Accum::Add, v, weights.as_ref(), -one, Par::Seq);
    }
}
