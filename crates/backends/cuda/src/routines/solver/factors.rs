//! Triangular and orthogonal factors. Each method works in place.

use std::ffi::c_int;

use ferrox_ir::{Transposition, TriangularSolve};
use ferrox_runtime::Result;

use super::{Array, Job, LOWER, MOST_NUMBERS, call, call_with_workspace, data_type};

impl Job<'_> {
    pub(super) fn cholesky(&self, matrices: Array, status: Array) -> Result<()> {
        let (n, ty) = (self.rows, data_type(self.element));
        if self.is_many() {
            let (name, (pointers, _block)) = (self.typed("cusolverDn", "potrfBatched"), self.pointers(matrices)?);
            // SAFETY: the types are the function's, and the arrays fit these sizes.
            return self.in_runs([pointers, status], MOST_NUMBERS, |[a, status], count| unsafe {
                call!(self.library(), name, self.handles.solver.0, LOWER, n, a, n, status, count)
            });
        }
        let n = i64::from(n);
        // SAFETY: as above.
        self.each([matrices, status], |[a, status]| unsafe {
            call_with_workspace!(self, "cusolverDnXpotrf", (LOWER, n, ty, a, n, ty), status)
        })
    }

    pub(super) fn triangular_solve(&self, solve: TriangularSolve, triangles: Array, sides: Array) -> Result<()> {
        let (library, blas, m, n) = (self.library(), self.handles.blas.0, self.rows, self.columns);
        let [side, fill, unit] = [!solve.left_side, !solve.lower, solve.unit_diagonal].map(c_int::from);
        let op: c_int = match solve.transposition {
            Transposition::None => 0,
            Transposition::Transpose => 1,
            Transposition::Adjoint => 2,
        };
        let (size, one) = (if solve.left_side { m } else { n }, self.number(1.0));
        if self.is_many() {
            let name = self.typed("cublas", "trsmBatched");
            let [(triangles, _first), (sides, _second)] = [self.pointers(triangles)?, self.pointers(sides)?];
            // SAFETY: the types are the function's, and the arrays fit these sizes.
            return self.in_runs([triangles, sides], MOST_NUMBERS, |[a, b], count| unsafe {
                call!(library, name, blas, side, fill, op, unit, m, n, &raw const one, a, size, b, m, count)
            });
        }
        let name = self.typed("cublas", "trsm_v2");
        // SAFETY: as above.
        self.each([triangles, sides], |[a, b]| unsafe {
            call!(library, name, blas, side, fill, op, unit, m, n, &raw const one, a, size, b, m)
        })
    }

    pub(super) fn lu(&self, matrices: Array, pivots: Array) -> Result<()> {
        let (library, solver, m, n) = (self.library(), self.handles.solver.0, self.rows, self.columns);
        // It tells only of a singular matrix, which has factors too.
        let status = self.scratch(self.batch * size_of::<c_int>())?;
        if self.is_many() && m == n {
            let (name, (pointers, _block)) = (self.typed("cublas", "getrfBatched"), self.pointers(matrices)?);
            // SAFETY: the types are the function's, and the arrays fit these sizes.
            return self.in_runs([pointers, pivots], MOST_NUMBERS, |[a, pivots], count| unsafe {
                call!(library, name, self.handles.blas.0, n, a, n, pivots, status.address(), count)
            });
        }
        let (name, query) = (self.typed("cusolverDn", "getrf"), self.typed("cusolverDn", "getrf_bufferSize"));
        // SAFETY: as above, with the workspace that the library asks for.
        unsafe {
            let (workspace, _) =
                self.workspace(|count| call!(library, query, solver, m, n, matrices.address, m, count))?;
            self.each([matrices, pivots], |[a, pivots]| {
                call!(library, name, solver, m, n, a, m, workspace.address(), pivots, status.address())
            })
        }
    }

    pub(super) fn qr(&self, matrices: Array, scales: Array) -> Result<()> {
        let (m, n, ty) = (i64::from(self.rows), i64::from(self.columns), data_type(self.element));
        let status = self.scratch(size_of::<c_int>())?;
        // SAFETY: the types are the function's, and the arrays fit these sizes.
        self.each([matrices, scales], |[a, scales]| unsafe {
            call_with_workspace!(self, "cusolverDnXgeqrf", (m, n, ty, a, m, ty, scales, ty), status.address())
        })
    }

    pub(super) fn householder_product(&self, matrices: Array, scales: Array, reflectors: usize) -> Result<()> {
        let (library, solver) = (self.library(), self.handles.solver.0);
        let (m, n, k) = (self.rows, self.columns, reflectors as c_int);
        let name = self.typed("cusolverDn", if self.element.is_complex() { "ungqr" } else { "orgqr" });
        let (query, status) = (format!("{name}_bufferSize"), self.scratch(size_of::<c_int>())?);
        // SAFETY: the types are the functions', the arrays fit these sizes, and the workspace is as asked for.
        unsafe {
            let (workspace, count) = self.workspace(|count| {
                call!(library, query, solver, m, n, k, matrices.address, m, scales.address, count)
            })?;
            self.each([matrices, scales], |[a, scales]| {
                call!(library, name, solver, m, n, k, a, m, scales, workspace.address(), count, status.address())
            })
        }
    }
}
