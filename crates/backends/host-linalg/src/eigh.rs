//! Eigenvalues and eigenvectors of a Hermitian matrix.

use faer::diag::Diag;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::evd::{self, ComputeEigenvectors, SelfAdjointEvdParams};
use faer::{Auto, Par};

use crate::{Matrix, Scalar, dispatch};

/// Divide and conquer leaves blocks of up to this many rows to QR iteration, whose error in faer grows with the rows.
/// It is near LAPACK's 25, and halves the error that faer's 128 gives.
const UNDIVIDED: usize = 32;

/// The rising eigenvalues and the eigenvectors, from the lower triangle of a matrix whose greatest number is near one.
/// Gives `None` if they do not converge.
pub fn eigh(matrix: &Matrix) -> Option<(Vec<f64>, Matrix)> {
    fn of<T: Scalar>(matrix: &Matrix) -> Option<(Vec<f64>, Matrix)> {
        let (n, options) = (matrix.rows, SelfAdjointEvdParams { recursion_threshold: UNDIVIDED, ..Auto::<T>::auto() });
        let (mut values, mut vectors) = (Diag::<T>::zeros(n), matrix.zeros(n, n));
        let needed = evd::self_adjoint_evd_scratch::<T>(n, ComputeEigenvectors::Yes, Par::Seq, options.into());
        let (mut memory, u) = (MemBuffer::new(needed), Some(vectors.view_mut()));
        let stack = MemStack::new(&mut memory);
        evd::self_adjoint_evd(matrix.view(), values.as_mut(), u, Par::Seq, stack, options.into()).ok()?;
        Some((values.column_vector().iter().map(|value| value.re()).collect(), vectors))
    }
    dispatch!(matrix, of(matrix))
}
