//! Eigenvalues and singular values. Each method overwrites its matrices.

use std::ffi::c_schar;

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_C;
use cudarc::cusolver::sys::cusolverEigMode_t;
use ferrox_ir::{SingularVectors, Solver};
use ferrox_runtime::Result;

use super::cublas::Number;
use super::{Array, Cusolver, Job, LOWER, call_with_workspace, data_type};
use crate::driver::memory::copy;

const NO_VECTORS: cusolverEigMode_t = cusolverEigMode_t::CUSOLVER_EIG_MODE_NOVECTOR;
const VECTORS: cusolverEigMode_t = cusolverEigMode_t::CUSOLVER_EIG_MODE_VECTOR;
/// The most numbers for one call on a batch, which keeps its workspace small.
const BATCH_NUMBERS: usize = 1 << 24;
/// From this many columns, singular vectors come sooner from the polar decomposition than from QR iteration. On an H100
/// they take 4.4 ms here against 7.2, and a matrix that is nearly singular pays for both.
const LEAST_POLAR_COLUMNS: i32 = 128;

impl Job<'_> {
    pub(super) fn eigh(&self, matrices: Array, values: Array, status: Array) -> Result<()> {
        if self.rows as usize <= Solver::EIGH_JACOBI_ROWS {
            return self.eigh_by_jacobi(matrices, values, status);
        }
        let (n, ty, real) = (i64::from(self.rows), data_type(self.element), data_type(self.element.real()));
        let fit_together = BATCH_NUMBERS / (n * n) as usize > 1;
        let cusolver = &self.library.cusolver;
        if self.is_many()
            && fit_together
            && let Ok(syev) = cusolver.syev_batched.get()
        {
            let query = cusolver.syev_batched_size.get()?;
            // SAFETY: the handles are live, and the arrays fit these sizes.
            return self.in_runs([matrices, values, status], BATCH_NUMBERS, |[a, w, status], count| unsafe {
                let count = i64::from(count);
                call_with_workspace!(self, syev, query, (VECTORS, LOWER, n, ty, a, n, real, w, ty), status, count)
            });
        }
        let (syevd, query) = (cusolver.syevd, cusolver.syevd_size);
        // SAFETY: as above.
        self.each([matrices, values, status], |[a, w, status]| unsafe {
            call_with_workspace!(self, syevd, query, (VECTORS, LOWER, n, ty, a, n, real, w, ty), status)
        })
    }

    fn eigh_by_jacobi(&self, matrices: Array, values: Array, status: Array) -> Result<()> {
        let (cusolver, solver, options) = (&self.library.cusolver, self.library.solver.0, self.library.eigh_options.0);
        let (syevj, query) = (cusolver.syevj_batched.of(self.element), cusolver.syevj_batched_size.of(self.element));
        let n = self.rows;
        // SAFETY: the handles are live, the arrays fit these sizes, and the workspace is as asked for.
        self.in_runs([matrices, values, status], BATCH_NUMBERS, |[a, w, status], batch| unsafe {
            let (work, count) = self
                .workspace(|count| query.checked(|f| f(solver, VECTORS, LOWER, n, a, n, w, count, options, batch)))?;
            syevj.checked(|f| f(solver, VECTORS, LOWER, n, a, n, w, work.address(), count, status, options, batch))
        })
    }

    /// By the polar decomposition or by QR iteration. The library's Jacobi method, `gesvdj`, leaves residuals of 20 to
    /// 300 times LAPACK's.
    pub(super) fn svd(&self, vectors: SingularVectors, matrices: Array, results: &[Array]) -> Result<()> {
        let none = Array { address: 0, bytes: 0 };
        let (left, right) = if let &[_, left, right, _] = results { (left, right) } else { (none, none) };
        let arrays = [matrices, results[0], left, right, results[results.len() - 1]];
        let is_large = self.columns >= LEAST_POLAR_COLUMNS && vectors != SingularVectors::None;
        self.each(arrays, |addresses| match is_large && self.polar_svd(vectors, addresses)? {
            true => Ok(()),
            false => self.one_svd(vectors, addresses),
        })
    }

    /// Leaves the matrix as it is. False if the library had to perturb it, as it does one that is nearly singular.
    fn polar_svd(&self, vectors: SingularVectors, [a, s, u, v, status]: [u64; 5]) -> Result<bool> {
        let (ty, real, cusolver) = (data_type(self.element), data_type(self.element.real()), &self.library.cusolver);
        let (m, n, is_thin) =
            (i64::from(self.rows), i64::from(self.columns), (vectors == SingularVectors::Thin).into());
        let (bytes, mut perturbation) = ((m * n) as usize * self.element.bytes(), 0.0);
        let overwritten = self.scratch(bytes)?;
        copy(&self.gpu.stream, a, overwritten.address(), bytes)?;
        // SAFETY: the handles are live, the arrays fit these sizes, and the library writes one number on the host.
        unsafe {
            call_with_workspace!(
                self,
                cusolver.gesvdp,
                cusolver.gesvdp_size,
                (VECTORS, is_thin, m, n, ty, overwritten.address(), m, real, s, ty, u, m, ty, v, n, ty),
                status;
                &raw mut perturbation
            )?;
        }
        self.gpu.stream.synchronize()?;
        Ok(perturbation == 0.0)
    }

    fn one_svd(&self, vectors: SingularVectors, [a, s, u, v, status]: [u64; 5]) -> Result<()> {
        let Cusolver { cusolver, cublas, blas, .. } = self.library;
        let (ty, real) = (data_type(self.element), data_type(self.element.real()));
        let (m, n) = (i64::from(self.rows), i64::from(self.columns));
        let job = match vectors {
            SingularVectors::None => b'N',
            SingularVectors::Thin => b'S',
            SingularVectors::Full => b'A',
        } as c_schar;
        let adjoint = self.scratch((n * n) as usize * self.element.bytes())?;
        let (vh, one, zero) = (adjoint.address(), Number::new(self.element, 1.0), Number::new(self.element, 0.0));
        // SAFETY: the handles are live, and the arrays fit these sizes.
        unsafe {
            call_with_workspace!(
                self,
                cusolver.gesvd,
                cusolver.gesvd_size,
                (job, job, m, n, ty, a, m, real, s, ty, u, m, ty, vh, n, ty),
                status
            )?;
            if vectors == SingularVectors::None {
                return Ok(());
            }
            let (geam, n) = (cublas.geam.of(self.element), self.columns);
            geam.checked(|f| f(blas.0, CUBLAS_OP_C, CUBLAS_OP_C, n, n, &one, vh, n, &zero, vh, n, v, n))
        }
    }

    pub(super) fn eig(&self, matrices: Array, results: &[Array]) -> Result<()> {
        let (n, ty, none) = (i64::from(self.rows), data_type(self.element), Array { address: 0, bytes: 0 });
        let (geev, query) = (self.library.cusolver.geev.get()?, self.library.cusolver.geev_size.get()?);
        let complex = data_type(self.element.complex().unwrap_or(self.element));
        let (mode, vectors) = if let &[_, vectors, _] = results { (VECTORS, vectors) } else { (NO_VECTORS, none) };
        // SAFETY: the handles are live, and the arrays fit these sizes.
        self.each([matrices, results[0], vectors, results[results.len() - 1]], |[a, w, v, status]| unsafe {
            call_with_workspace!(
                self,
                geev,
                query,
                (NO_VECTORS, mode, n, ty, a, n, complex, w, ty, 0, n, ty, v, n, ty),
                status
            )
        })
    }
}
