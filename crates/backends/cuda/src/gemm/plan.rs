//! One product's descriptors, and the algorithm that the library's heuristic picks for it.
//!
//! The library is column-major, so it is asked for the transposed result: the right operand is its A, the left its B.

#![expect(unsafe_code, reason = "calls cuBLASLt")]

use std::ffi::c_void;
use std::{mem, ptr};

use cudarc::cublaslt::sys::{
    cublasComputeType_t::*, cublasLtMatmulDescAttributes_t::*, cublasLtMatmulPreferenceAttributes_t::*,
    cublasLtMatrixLayoutAttribute_t::*, cublasLtReductionScheme_t::*, cudaDataType_t::*, *,
};
use ferrox_ir::{ElementType, Gemm, Precision};
use ferrox_program::ALIGNMENT;
use ferrox_runtime::{Error, ErrorKind, Result};

use super::Addresses;
use super::api::{Api, Functions};
use crate::driver::Handle;
use crate::driver::stream::Stream;
use crate::shutdown;

pub struct Plan {
    api: &'static Api,
    product: Descriptor<cublasLtMatmulDescOpaque_t>,
    /// Of A, B and the result.
    layouts: [Descriptor<cublasLtMatrixLayoutOpaque_t>; 3],
    choice: cublasLtMatmulHeuristicResult_t,
    is_f64: bool,
}

struct Descriptor<T> {
    handle: Handle<T>,
    destroy: unsafe extern "C" fn(*mut T) -> u32,
}

/// A dense, column-major matrix.
struct Matrix {
    element: ElementType,
    rows: usize,
    columns: usize,
}

impl Plan {
    pub fn new(api: &'static Api, gemm: &Gemm, workspace_bytes: usize) -> Result<Self> {
        let functions = &api.functions;
        let matrix = |element, rows, columns, transposed| match transposed {
            false => Matrix { element, rows, columns },
            true => Matrix { element, rows: columns, columns: rows },
        };
        let matrices = [
            matrix(gemm.operands, gemm.n, gemm.k, gemm.transpose_rhs),
            matrix(gemm.operands, gemm.k, gemm.m, gemm.transpose_lhs),
            matrix(gemm.result, gemm.n, gemm.m, false),
        ];
        let product = describe_product(functions, gemm)?;
        let [a, b, d] = matrices.each_ref().map(|matrix| describe_layout(functions, matrix, gemm.batch));
        let layouts = [a?, b?, d?];
        let preference = describe_preference(functions, gemm, &matrices, workspace_bytes)?;

        let [a, b, d] = layouts.each_ref().map(Descriptor::raw);
        // SAFETY: zeros are valid for every field.
        let (mut choice, mut found) = (unsafe { mem::zeroed() }, 0);
        // SAFETY: the descriptors are live, and there is room for the one result that is asked for.
        functions.check(unsafe {
            (functions.heuristic)(api.handle.0, product.raw(), a, b, d, d, preference.raw(), 1, &mut choice, &mut found)
        })?;
        if found == 0 {
            return Err(Error::new(ErrorKind::Unimplemented, "cuBLASLt has no algorithm for it"));
        }
        Ok(Self { api, product, layouts, choice, is_f64: gemm.operands == ElementType::F64 })
    }

    pub fn workspace_bytes(&self) -> usize {
        self.choice.workspaceSize
    }

    pub(super) fn issue(&self, stream: &Stream, [lhs, rhs, result]: Addresses, workspace: u64) -> Result<()> {
        let Api { functions, handle } = self.api;
        let (one, zero) = if self.is_f64 { (erased(&1f64), erased(&0f64)) } else { (erased(&1f32), erased(&0f32)) };
        let [a, b, d] = self.layouts.each_ref().map(Descriptor::raw);
        let (product, algorithm, bytes) = (self.product.raw(), &self.choice.algo, self.workspace_bytes());
        // SAFETY: the descriptors are live, the factors have the product's scale type, and the rest is on the card.
        let multiply = || unsafe {
            let stream = stream.raw();
            (functions.multiply)(
                handle.0, product, one, rhs, a, lhs, b, zero, result, d, result, d, algorithm, workspace, bytes, stream,
            )
        };
        shutdown::guarded(|| functions.check(multiply()))
    }
}

fn describe_product(functions: &Functions, gemm: &Gemm) -> Result<Descriptor<cublasLtMatmulDescOpaque_t>> {
    let (compute, scale) = match (gemm.operands, gemm.precision) {
        (ElementType::F64, _) => (CUBLAS_COMPUTE_64F, CUDA_R_64F),
        (ElementType::F32, Precision::Default) => (CUBLAS_COMPUTE_32F_FAST_TF32, CUDA_R_32F),
        _ => (CUBLAS_COMPUTE_32F, CUDA_R_32F),
    };
    // SAFETY: the library writes one handle.
    let create = |handle| functions.check(unsafe { (functions.create_product)(handle, compute, scale) });
    let product = Descriptor { handle: Handle::from_call(create)?, destroy: functions.destroy_product };
    // The operation is 0 for "as it lies" and 1 for "transposed".
    product.set(functions, functions.set_product, CUBLASLT_MATMUL_DESC_TRANSA, i32::from(gemm.transpose_rhs))?;
    product.set(functions, functions.set_product, CUBLASLT_MATMUL_DESC_TRANSB, i32::from(gemm.transpose_lhs))?;
    Ok(product)
}

fn describe_layout(
    functions: &Functions,
    &Matrix { element, rows, columns }: &Matrix,
    batch: usize,
) -> Result<Descriptor<cublasLtMatrixLayoutOpaque_t>> {
    let unsupported = |what: String| Error::new(ErrorKind::Unimplemented, format!("cuBLASLt cannot take {what}"));
    let ty = match element {
        ElementType::Bf16 => CUDA_R_16BF,
        ElementType::F16 => CUDA_R_16F,
        ElementType::F32 => CUDA_R_32F,
        ElementType::F64 => CUDA_R_64F,
        other => return Err(unsupported(other.to_string())),
    };
    let batch = i32::try_from(batch).map_err(|_| unsupported(format!("a batch of {batch}")))?;
    let (rows, columns) = (rows as u64, columns as u64);
    // SAFETY: the library writes one handle.
    let create = |handle| functions.check(unsafe { (functions.create_layout)(handle, ty, rows, columns, rows as i64) });
    let layout = Descriptor { handle: Handle::from_call(create)?, destroy: functions.destroy_layout };
    if batch > 1 {
        layout.set(functions, functions.set_layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch)?;
        layout.set(functions, functions.set_layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, rows * columns)?;
    }
    Ok(layout)
}

fn describe_preference(
    functions: &Functions,
    gemm: &Gemm,
    [a, b, d]: &[Matrix; 3],
    workspace_bytes: usize,
) -> Result<Descriptor<cublasLtMatmulPreferenceOpaque_t>> {
    // SAFETY: the library writes one handle.
    let create = |handle| functions.check(unsafe { (functions.create_preference)(handle) });
    let preference = Descriptor { handle: Handle::from_call(create)?, destroy: functions.destroy_preference };
    let set = functions.set_preference;
    preference.set(functions, set, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes as u64)?;
    // The other schemes add the parts of a split sum in the result's type, or as they arrive.
    let scheme = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
    preference.set(functions, set, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme)?;
    for (attribute, matrix) in [
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, d),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, d),
    ] {
        let stride = if gemm.batch > 1 { matrix.rows * matrix.columns * matrix.element.bytes() } else { 0 };
        preference.set(functions, set, attribute, 1u32 << (stride | ALIGNMENT).trailing_zeros())?;
    }
    Ok(preference)
}

impl<T> Descriptor<T> {
    fn raw(&self) -> *mut T {
        self.handle.0
    }

    fn set<Attribute, Value>(
        &self,
        functions: &Functions,
        set: unsafe extern "C" fn(*mut T, Attribute, *const c_void, usize) -> u32,
        attribute: Attribute,
        value: Value,
    ) -> Result<()> {
        // SAFETY: the descriptor is live, and the library checks the value's size before it reads it.
        functions.check(unsafe { set(self.raw(), attribute, erased(&value), size_of::<Value>()) })
    }
}

impl<T> Drop for Descriptor<T> {
    fn drop(&mut self) {
        // SAFETY: the descriptor is live, and work in flight does not use it.
        drop(shutdown::guarded(|| Ok(unsafe { (self.destroy)(self.raw()) })));
    }
}

fn erased<T>(value: &T) -> *const c_void {
    ptr::from_ref(value).cast()
}
