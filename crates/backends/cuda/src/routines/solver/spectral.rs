//! Eigenvalues and singular values. Each method overwrites its matrices.

use std::ffi::{c_int, c_schar};

use ferrox_ir::SingularVectors;
use ferrox_runtime::Result;

use super::{Array, Job, LOWER, call, call_with_workspace, data_type};

/// The two values of `cusolverEigMode_t`.
const NO_VECTORS: c_int = 0;
const VECTORS: c_int = 1;
/// The most numbers for one call on a batch, which keeps its workspace small.
const BATCH_NUMBERS: usize = 1 << 24;
/// Jacobi's method is used up to these many rows, as in JAX's own CUDA back end.
const EIGH_JACOBI_ROWS: c_int = 32;
const SVD_JACOBI_ROWS: c_int = 1024;

impl Job<'_> {
    pub(super) fn eigh(&self, matrices: Array, values: Array, status: Array) -> Result<()> {
        if self.rows <= EIGH_JACOBI_ROWS {
            return self.eigh_by_jacobi(matrices, values, status);
        }
        let (n, ty, real) = (i64::from(self.rows), data_type(self.element), data_type(self.element.real()));
        let fit_together = BATCH_NUMBERS / (n * n) as usize > 1;
        if self.is_many() && fit_together && self.library().has("cusolverDnXsyevBatched") {
            // SAFETY: the types are the function's, and the arrays fit these sizes.
            return self.in_runs([matrices, values, status], BATCH_NUMBERS, |[a, w, status], count| unsafe {
                let count = i64::from(count);
                call_with_workspace!(
                    self,
                    "cusolverDnXsyevBatched",
                    (VECTORS, LOWER, n, ty, a, n, real, w, ty),
                    status,
                    count
                )
            });
        }
        // SAFETY: as above.
        self.each([matrices, values, status], |[a, w, status]| unsafe {
            call_with_workspace!(self, "cusolverDnXsyevd", (VECTORS, LOWER, n, ty, a, n, real, w, ty), status)
        })
    }

    fn eigh_by_jacobi(&self, matrices: Array, values: Array, status: Array) -> Result<()> {
        let (library, solver, options) = (self.library(), self.handles.solver.0, self.handles.eigh_options.0);
        let name = self.typed("cusolverDn", if self.element.is_complex() { "heevjBatched" } else { "syevjBatched" });
        let (query, n) = (format!("{name}_bufferSize"), self.rows);
        // SAFETY: the types are the functions', the arrays fit these sizes, and the workspace is as asked for.
        self.in_runs([matrices, values, status], BATCH_NUMBERS, |[a, w, status], batch| unsafe {
            let (work, count) = self
                .workspace(|count| call!(library, query, solver, VECTORS, LOWER, n, a, n, w, count, options, batch))?;
            call!(library, name, solver, VECTORS, LOWER, n, a, n, w, work.address(), count, status, options, batch)
        })
    }

    pub(super) fn svd(&self, vectors: SingularVectors, matrices: Array, results: &[Array]) -> Result<()> {
        let (values, status) = (results[0], results[results.len() - 1]);
        let by_jacobi = self.rows <= SVD_JACOBI_ROWS;
        let method = if by_jacobi { Self::svd_by_jacobi } else { Self::svd_by_bidiagonal };
        if let &[_, left, right, _] = results {
            return self.each([matrices, values, left, right, status], |addresses| method(self, vectors, addresses));
        }
        // Jacobi's method wants room for vectors even when it gives none.
        let bytes = if by_jacobi { matrices.bytes / self.batch } else { 0 };
        let (u, v) = (self.scratch(bytes)?, self.scratch(bytes)?);
        self.each([matrices, values, status], |[a, s, status]| {
            method(self, vectors, [a, s, u.address(), v.address(), status])
        })
    }

    fn svd_by_jacobi(&self, vectors: SingularVectors, [a, s, u, v, status]: [u64; 5]) -> Result<()> {
        let (library, solver, options) = (self.library(), self.handles.solver.0, self.handles.svd_options.0);
        let (name, query) = (self.typed("cusolverDn", "gesvdj"), self.typed("cusolverDn", "gesvdj_bufferSize"));
        let [mode, thin] = [SingularVectors::None, SingularVectors::Full].map(|other| c_int::from(vectors != other));
        let (m, n) = (self.rows, self.columns);
        // SAFETY: the types are the functions', the arrays fit these sizes, and the workspace is as asked for.
        unsafe {
            let (workspace, count) = self.workspace(|count| {
                call!(library, query, solver, mode, thin, m, n, a, m, s, u, m, v, n, count, options)
            })?;
            let work = workspace.address();
            call!(library, name, solver, mode, thin, m, n, a, m, s, u, m, v, n, work, count, status, options)
        }
    }

    fn svd_by_bidiagonal(&self, vectors: SingularVectors, [a, s, u, v, status]: [u64; 5]) -> Result<()> {
        let (ty, real) = (data_type(self.element), data_type(self.element.real()));
        let (m, n) = (i64::from(self.rows), i64::from(self.columns));
        let job = match vectors {
            SingularVectors::None => b'N',
            SingularVectors::Thin => b'S',
            SingularVectors::Full => b'A',
        } as c_schar;
        let adjoint = self.scratch((n * n) as usize * self.element.bytes())?;
        let (vh, one, zero) = (adjoint.address(), self.number(1.0), self.number(0.0));
        // SAFETY: the types are the functions', and the arrays fit these sizes.
        unsafe {
            call_with_workspace!(
                self,
                "cusolverDnXgesvd",
                (job, job, m, n, ty, a, m, real, s, ty, u, m, ty, vh, n, ty),
                status
            )?;
            if vectors == SingularVectors::None {
                return Ok(());
            }
            let (name, blas, n, conjugate) = (self.typed("cublas", "geam"), self.handles.blas.0, self.columns, 2);
            let (one, zero) = (&raw const one, &raw const zero);
            call!(self.library(), name, blas, conjugate, conjugate, n, n, one, vh, n, zero, vh, n, v, n)
        }
    }

    pub(super) fn eig(&self, matrices: Array, results: &[Array]) -> Result<()> {
        let (n, ty, none) = (i64::from(self.rows), data_type(self.element), Array { address: 0, bytes: 0 });
        let complex = data_type(self.element.complex().unwrap_or(self.element));
        let (mode, vectors) = if let &[_, vectors, _] = results { (VECTORS, vectors) } else { (NO_VECTORS, none) };
        // SAFETY: the types are the function's, and the arrays fit these sizes.
        self.each([matrices, results[0], vectors, results[results.len() - 1]], |[a, w, v, status]| unsafe {
            call_with_workspace!(
                self,
                "cusolverDnXgeev",
                (NO_VECTORS, mode, n, ty, a, n, complex, w, ty, 0u64, n, ty, v, n, ty),
                status
            )
        })
    }
}
