//! QR factors in LAPACK's form, where each reflector is `I - scale v v*` and R has a real diagonal.
//!
//! faer's own has other reflectors, and moves them when a matrix lacks rank.

use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::solve_unit_lower_triangular_in_place_with_conj;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, Conj, Mat, MatMut, MatRef, Par};

use crate::{Matrix, Scalar, dispatch, scalar};

/// Reflectors that are applied together.
const BLOCK: usize = 32;

/// Replaces the matrix by R with the reflectors below it, and gives their scales.
pub fn qr(matrix: &mut Matrix) -> Vec<f64> {
    fn of<T: Scalar>(matrix: &mut Matrix) -> Vec<f64> {
        bytemuck::cast_slice(&factor(matrix.view_mut::<T>(), BLOCK)).to_vec()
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

fn factor<T: Scalar>(mut matrix: MatMut<'_, T>, block: usize) -> Vec<T> {
    let (count, mut scales) = (matrix.nrows().min(matrix.ncols()), Vec::new());
    for start in (0..count).step_by(block) {
        let (mut panel, rest) = matrix.rb_mut().get_mut(start.., start..).split_at_col_mut(block.min(count - start));
        scales.extend(if block == 1 { vec![reflector(panel.rb_mut())] } else { factor(panel.rb_mut(), 1) });
        reflect(panel.rb(), &scales[start..], true, rest);
    }
    scales
}

/// Replaces a column by its length and the reflector that leaves only that, and gives the scale.
fn reflector<T: Scalar>(mut column: MatMut<'_, T>) -> T {
    let (head, tail) = (column[(0, 0)], column.rb().get(1.., ..).norm_l2());
    if tail == 0.0 && head.im() == 0.0 {
        return scalar(0.0);
    }
    let length = -head.abs().hypot(tail).copysign(head.re());
    let shrink = |number: &mut T| {
        bytemuck::cast_slice_mut(std::slice::from_mut(number)).iter_mut().for_each(|part: &mut f64| *part /= length)
    };
    column.rb_mut().col_mut(0).iter_mut().for_each(shrink);
    let scale = scalar::<T>(1.0) - column[(0, 0)];
    column.rb_mut().col_mut(0).iter_mut().for_each(|number| *number = -*number / scale);
    column[(0, 0)] = scalar(length);
    scale
}

/// Multiplies `target` by the product of the reflectors, which is `I - V T V*`, or by its adjoint.
fn reflect<T: Scalar>(reflectors: MatRef<'_, T>, scales: &[T], adjoint: bool, target: MatMut<'_, T>) {
    let (count, one) = (scales.len(), scalar::<T>(1.0));
    let v = Mat::from_fn(reflectors.nrows(), count, |row, column| match row.cmp(&column) {
        std::cmp::Ordering::Less => scalar(0.0),
        std::cmp::Ordering::Equal => one,
        std::cmp::Ordering::Greater => reflectors[(row, column)],
    });
    let mut scaled = v.clone();
    for (index, &scale) in scales.iter().enumerate() {
        let scale = if adjoint { scale } else { scale.conj() };
        scaled.col_as_slice_mut(index).iter_mut().for_each(|number| *number = scale * *number);
    }
    let mut weights = Mat::<T>::zeros(count, target.ncols());
    matmul(weights.as_mut(), Accum::Replace, scaled.adjoint(), target.rb(), one, Par::Seq);
    if count > 1 {
        // Each reflector meets the target as those before it have left it, which is a triangular system.
        let mut gram = Mat::<T>::zeros(count, count);
        matmul(gram.as_mut(), Accum::Replace, scaled.adjoint(), v.as_ref(), one, Par::Seq);
        let (mut triangle, mut sides) = (gram.as_ref(), weights.as_mut());
        if !adjoint {
            (triangle, sides) = (triangle.reverse_rows_and_cols(), sides.reverse_rows_mut());
        }
        solve_unit_lower_triangular_in_place_with_conj(triangle, Conj::No, sides, Par::Seq);
    }
    matmul(target, Accum::Add, v.as_ref(), weights.as_ref(), -one, Par::Seq);
}
