//! Triangular and orthogonal factors. Each method works in place.

use std::ffi::c_int;

use cudarc::cublas::sys::{cublasDiagType_t::*, cublasFillMode_t::*, cublasOperation_t::*, cublasSideMode_t::*};
use ferrox_ir::{Transposition, TriangularSolve};
use ferrox_runtime::Result;

use super::cublas::Number;
use super::{Array, Cusolver, Job, LOWER, MOST_NUMBERS, call_with_workspace, data_type};

impl Job<'_> {
    pub(super) fn cholesky(&self, matrices: Array, status: Array) -> Result<()> {
        let Cusolver { cusolver, solver, .. } = self.library;
        let (n, ty) = (self.rows, data_type(self.element));
        if self.is_many() {
            let (potrf, (pointers, _block)) = (cusolver.potrf_batched.of(self.element), self.pointers(matrices)?);
            // SAFETY: the handle is live, and the arrays fit these sizes.
            return self.in_runs([pointers, status], MOST_NUMBERS, |[a, status], count| unsafe {
                potrf.checked(|f| f(solver.0, LOWER, n, a, n, status, count))
            });
        }
        let n = i64::from(n);
        // SAFETY: as above.
        self.each([matrices, status], |[a, status]| unsafe {
            call_with_workspace!(self, cusolver.potrf, cusolver.potrf_size, (LOWER, n, ty, a, n, ty), status)
        })
    }

    pub(super) fn triangular_solve(&self, solve: TriangularSolve, triangles: Array, sides: Array) -> Result<()> {
        let Cusolver { cublas, blas, .. } = self.library;
        let (m, n, one) = (self.rows, self.columns, Number::new(self.element, 1.0));
        let (side, size) = if solve.left_side { (CUBLAS_SIDE_LEFT, m) } else { (CUBLAS_SIDE_RIGHT, n) };
        let fill = if solve.lower { CUBLAS_FILL_MODE_LOWER } else { CUBLAS_FILL_MODE_UPPER };
        let unit = if solve.unit_diagonal { CUBLAS_DIAG_UNIT } else { CUBLAS_DIAG_NON_UNIT };
        let op = match solve.transposition {
            Transposition::None => CUBLAS_OP_N,
            Transposition::Transpose => CUBLAS_OP_T,
            Transposition::Adjoint => CUBLAS_OP_C,
        };
        if self.is_many() {
            let trsm = cublas.trsm_batched.of(self.element);
            let [(triangles, _first), (sides, _second)] = [self.pointers(triangles)?, self.pointers(sides)?];
            // SAFETY: the handle is live, and the arrays fit these sizes.
            return self.in_runs([triangles, sides], MOST_NUMBERS, |[a, b], count| unsafe {
                trsm.checked(|f| f(blas.0, side, fill, op, unit, m, n, &one, a, size, b, m, count))
            });
        }
        // One vector is solved for far sooner by its own function, for which `x a = b` is `aᵀ xᵀ = bᵀ`.
        let of_vector = match (solve.left_side, op) {
            (true, _) => (n == 1).then_some(op),
            (false, CUBLAS_OP_N) => (m == 1).then_some(CUBLAS_OP_T),
            (false, _) => (m == 1 && (op == CUBLAS_OP_T || !self.element.is_complex())).then_some(CUBLAS_OP_N),
        };
        if let Some(op) = of_vector {
            // SAFETY: as above.
            return self.each([triangles, sides], |[a, x]| unsafe {
                cublas.trsv.of(self.element).checked(|f| f(blas.0, fill, op, unit, size, a, size, x, 1))
            });
        }
        // SAFETY: as above.
        self.each([triangles, sides], |[a, b]| unsafe {
            cublas.trsm.of(self.element).checked(|f| f(blas.0, side, fill, op, unit, m, n, &one, a, size, b, m))
        })
    }

    pub(super) fn lu(&self, matrices: Array, pivots: Array) -> Result<()> {
        let Cusolver { cusolver, cublas, solver, blas, .. } = self.library;
        let (m, n) = (self.rows, self.columns);
        // It tells only of a singular matrix, which has factors too.
        let status = self.scratch(self.batch * size_of::<c_int>())?;
        if self.is_many() && m == n {
            let (getrf, (pointers, _block)) = (cublas.getrf_batched.of(self.element), self.pointers(matrices)?);
            // SAFETY: the handle is live, and the arrays fit these sizes.
            return self.in_runs([pointers, pivots], MOST_NUMBERS, |[a, pivots], count| unsafe {
                getrf.checked(|f| f(blas.0, n, a, n, pivots, status.address(), count))
            });
        }
        let (getrf, query) = (cusolver.getrf.of(self.element), cusolver.getrf_size.of(self.element));
        // SAFETY: as above, with the workspace that the library asks for.
        unsafe {
            let (workspace, _) =
                self.workspace(|count| query.checked(|f| f(solver.0, m, n, matrices.address, m, count)))?;
            self.each([matrices, pivots], |[a, pivots]| {
                getrf.checked(|f| f(solver.0, m, n, a, m, workspace.address(), pivots, status.address()))
            })
        }
    }

    pub(super) fn qr(&self, matrices: Array, scales: Array) -> Result<()> {
        let (geqrf, query) = (self.library.cusolver.geqrf, self.library.cusolver.geqrf_size);
        let (m, n, ty) = (i64::from(self.rows), i64::from(self.columns), data_type(self.element));
        let status = self.scratch(size_of::<c_int>())?;
        // SAFETY: the handles are live, and the arrays fit these sizes.
        self.each([matrices, scales], |[a, scales]| unsafe {
            call_with_workspace!(self, geqrf, query, (m, n, ty, a, m, ty, scales, ty), status.address())
        })
    }

    pub(super) fn householder_product(&self, matrices: Array, scales: Array, reflectors: usize) -> Result<()> {
        let Cusolver { cusolver, solver, .. } = self.library;
        let (m, n, k) = (self.rows, self.columns, reflectors as c_int);
        let (orgqr, query) = (cusolver.orgqr.of(self.element), cusolver.orgqr_size.of(self.element));
        let status = self.scratch(size_of::<c_int>())?;
        // SAFETY: the handle is live, the arrays fit these sizes, and the workspace is as asked for.
        unsafe {
            let (workspace, count) = self.workspace(|count| {
                query.checked(|f| f(solver.0, m, n, k, matrices.address, m, scales.address, count))
            })?;
            self.each([matrices, scales], |[a, scales]| {
                orgqr.checked(|f| f(solver.0, m, n, k, a, m, scales, workspace.address(), count, status.address()))
            })
        }
    }
}
