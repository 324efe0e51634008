//! Imports jaxlib's calls of cuSOLVER and cuSPARSE, which an artifact that was exported for `cuda` holds, as the IR's
//! own factorisations. So such a program runs on every device, without jaxlib.
//!
//! These are the calls that JAX promises to keep. Their layouts do not change what they mean, and are ignored.

use ferrox_ir::{BinaryOp, Dims, Linalg, Literal, Op, SingularVectors, UnaryOp, Value, Values};
use smallvec::smallvec;

use super::custom_call::setting;
use super::emitter::Emitter;
use crate::error::{Result, ensure, invalid};
use crate::tree::Attribute;

impl Emitter<'_> {
    /// `None` if `target` is not one of these calls.
    pub(super) fn cusolver_call(&mut self, target: &str) -> Result<Option<Values>> {
        let mut results = match target {
            "cusolver_geqrf_ffi" => self.apply(Op::Linalg(Linalg::Qr))?,
            "cusolver_orgqr_ffi" => self.apply(Op::Linalg(Linalg::HouseholderProduct))?,
            "cusparse_gtsv2_ffi" => self.apply(Op::Linalg(Linalg::TridiagonalSolve))?,
            "cu_lu_pivots_to_permutation" => {
                let size = self.result(0)?.dims.last().copied().unwrap_or(0);
                self.apply(Op::Linalg(Linalg::Permutation { size }))?
            }
            "cusolver_potrf_ffi" => self.apply(Op::Cholesky { lower: self.option("lower")? })?,
            "cusolver_getrf_ffi" => {
                let factors = self.apply(Op::Linalg(Linalg::Lu))?;
                // cuSOLVER counts rows from one.
                smallvec![factors[0], self.builder.binary_with(BinaryOp::Add, factors[1], 1.0)]
            }
            "cusolver_syevd_ffi" => {
                let [matrix] = self.exactly()?;
                let matrix = if self.option("lower")? { matrix } else { self.adjoint(matrix)? };
                self.push(Op::Linalg(Linalg::Eigh), &[matrix])?
            }
            "cusolver_gesvd_ffi" | "cusolver_gesvdj_ffi" => self.singular_values(target == "cusolver_gesvdj_ffi")?,
            _ => return Ok(None),
        };
        // What is left is a status, and any vectors that were not asked for. The IR's ops report a failure with NaNs,
        // which is what JAX makes of a bad status.
        for index in results.len()..self.declared.len() {
            let ty = self.result(index)?;
            results.push(self.builder.filled(Literal::integer(ty.element, 0), &ty.dims));
        }
        Ok(Some(results))
    }

    /// The overwritten operand, the values, and then the vectors of both sides.
    fn singular_values(&mut self, is_jacobi: bool) -> Result<Values> {
        let [matrix] = self.exactly()?;
        let vectors = match (self.option("compute_uv")?, self.option("full_matrices")?) {
            (false, _) => SingularVectors::None,
            (true, false) => SingularVectors::Thin,
            (true, true) => SingularVectors::Full,
        };
        let mut results = self.apply(Op::Linalg(Linalg::Svd(vectors)))?;
        if vectors != SingularVectors::None {
            if is_jacobi {
                results[2] = self.adjoint(results[2])?;
            } else if self.option("transposed")? {
                results.swap(1, 2);
            }
        }
        results.insert(0, matrix);
        Ok(results)
    }

    fn adjoint(&mut self, matrices: Value) -> Result<Value> {
        let rank = self.builder.ty(matrices).rank();
        ensure!(rank >= 2, "it takes matrices");
        let permutation: Dims = (0..rank - 2).chain([rank - 1, rank - 2]).collect();
        let b = &mut *self.builder;
        let transposed = b.transpose(matrices, &permutation);
        if !b.element(transposed).is_complex() {
            return Ok(transposed);
        }
        let [real, imaginary] = [UnaryOp::Real, UnaryOp::Imag].map(|part| b.unary(part, transposed));
        let negated = b.unary(UnaryOp::Neg, imaginary);
        Ok(b.binary(BinaryOp::Complex, real, negated))
    }

    fn option(&self, name: &str) -> Result<bool> {
        let value = setting(self.op, name).and_then(Attribute::as_integer);
        Ok(value.ok_or_else(|| invalid!("it has no option {name}"))? != 0)
    }
}
