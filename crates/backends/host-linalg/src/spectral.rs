//! Eigenvalues and singular values. Each function takes a finite matrix, and gives `None` if it does not converge.

use faer::diag::{Diag, DiagMut};
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::evd::{self, ComputeEigenvectors};
use faer::linalg::svd::{self, ComputeSvdVectors};
use faer::{Par, c64};

use crate::{Matrix, Scalar, dispatch};

/// The rising eigenvalues and the eigenvectors, from the lower triangle.
pub fn eigh(matrix: &Matrix) -> Option<(Vec<f64>, Matrix)> {
    fn of<T: Scalar>(matrix: &Matrix) -> Option<(Vec<f64>, Matrix)> {
        let n = matrix.rows;
        let (mut values, mut vectors) = (Diag::<T>::zeros(n), matrix.zeros(n, n));
        let needed = evd::self_adjoint_evd_scratch::<T>(n, ComputeEigenvectors::Yes, Par::Seq, Default::default());
        let (mut memory, u) = (MemBuffer::new(needed), Some(vectors.view_mut()));
        let stack = MemStack::new(&mut memory);
        evd::self_adjoint_evd(matrix.view(), values.as_mut(), u, Par::Seq, stack, Default::default()).ok()?;
        Some((real_parts(&values), vectors))
    }
    dispatch!(matrix, of(matrix))
}

/// The falling singular values of a matrix that is not wide and, unless `left_columns` is zero, U and V.
pub fn svd(matrix: &Matrix, left_columns: usize) -> Option<(Vec<f64>, Option<[Matrix; 2]>)> {
    fn of<T: Scalar>(matrix: &Matrix, left_columns: usize) -> Option<(Vec<f64>, Option<[Matrix; 2]>)> {
        let (m, n) = (matrix.rows, matrix.columns);
        let wanted = match left_columns {
            0 => ComputeSvdVectors::No,
            _ if left_columns == m => ComputeSvdVectors::Full,
            _ => ComputeSvdVectors::Thin,
        };
        let mut values = Diag::<T>::zeros(n);
        let mut vectors = (left_columns > 0).then(|| [matrix.zeros(m, left_columns), matrix.zeros(n, n)]);
        let (u, v) = vectors.as_mut().map(|[u, v]| (u.view_mut(), v.view_mut())).unzip();
        let mut memory = MemBuffer::new(svd::svd_scratch::<T>(m, n, wanted, wanted, Par::Seq, Default::default()));
        let stack = MemStack::new(&mut memory);
        svd::svd(matrix.view(), values.as_mut(), u, v, Par::Seq, stack, Default::default()).ok()?;
        Some((real_parts(&values), vectors))
    }
    dispatch!(matrix, of(matrix, left_columns))
}

/// The complex eigenvalues and, if asked for, right eigenvectors. Those of a real matrix are packed as in LAPACK.
pub fn eig(matrix: &Matrix, with_vectors: bool) -> Option<(Vec<f64>, Option<Matrix>)> {
    fn memory<T: Scalar>(n: usize, with_vectors: bool) -> MemBuffer {
        let right = if with_vectors { ComputeEigenvectors::Yes } else { ComputeEigenvectors::No };
        MemBuffer::new(evd::evd_scratch::<T>(n, ComputeEigenvectors::No, right, Par::Seq, Default::default()))
    }
    let n = matrix.rows;
    let mut vectors = with_vectors.then(|| matrix.zeros(n, n));
    let mut memory = dispatch!(matrix, memory(n, with_vectors));
    let stack = MemStack::new(&mut memory);
    let mut values = vec![0.0; 2 * n];
    if matrix.complex {
        let s = DiagMut::from_slice_mut(bytemuck::cast_slice_mut::<f64, c64>(&mut values));
        let u = vectors.as_mut().map(Matrix::view_mut);
        evd::evd_cplx(matrix.view(), s, None, u, Par::Seq, stack, Default::default()).ok()?;
    } else {
        let ([mut re, mut im], u) = ([n; 2].map(Diag::<f64>::zeros), vectors.as_mut().map(Matrix::view_mut));
        evd::evd_real(matrix.view(), re.as_mut(), im.as_mut(), None, u, Par::Seq, stack, Default::default()).ok()?;
        values = (0..n).flat_map(|index| [re[index], im[index]]).collect();
    }
    Some((values, vectors))
}

fn real_parts<T: Scalar>(values: &Diag<T>) -> Vec<f64> {
    values.column_vector().iter().map(|value| value.re()).collect()
}
