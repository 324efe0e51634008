//! One GEMM's descriptors, and the algorithm that the library's heuristic picks for it.
//!
//! The library is column-major, so it is asked for the transposed result: the right operand is its A, the left its B.

#![expect(unsafe_code, reason = "calls cuBLASLt")]

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublaslt::sys::{
    cublasComputeType_t::*, cublasLtMatmulDescAttributes_t::*, cublasLtMatmulPreferenceAttributes_t::*,
    cublasLtMatrixLayoutAttribute_t::*, cublasLtReductionScheme_t::*, cudaDataType_t::*, *,
};
use ferrox_ir::{ElementType, Gemm, Precision};
use ferrox_program::ALIGNMENT;
use ferrox_runtime::{Error, ErrorKind, Result};

use super::Addresses;
use super::api::{Api, Functions, Status};
use crate::binding::Function;
use crate::driver::Handle;
use crate::driver::stream::Stream;
use crate::shutdown;

pub struct Plan {
    api: &'static Api,
    matmul: Descriptor<cublasLtMatmulDescOpaque_t>,
    /// Of A, B and the result.
    layouts: [Descriptor<cublasLtMatrixLayoutOpaque_t>; 3],
    algorithm: cublasLtMatmulAlgo_t,
    workspace_bytes: usize,
    is_f64: bool,
}

struct Descriptor<T> {
    handle: Handle<T>,
    destroy: Function<unsafe extern "C" fn(*mut T) -> Status>,
}

/// A dense, column-major matrix.
struct Matrix {
    element: ElementType,
    rows: usize,
    columns: usize,
}

impl Plan {
    pub fn new(api: &'static Api, gemm: &Gemm, workspace_bytes: usize) -> Result<Self> {
        if gemm.ragged.is_some() {
            return Err(Error::new(ErrorKind::Unimplemented, "cuBLASLt cannot take a ragged matmul"));
        }
        let functions = &api.functions;
        let matrix = |element, rows, columns, transposed| match transposed {
            false => Matrix { element, rows, columns },
            true => Matrix { element, rows: columns, columns: rows },
        };
        let matrices = [
            matrix(gemm.operands[1], gemm.n, gemm.k, gemm.transpose_rhs),
            matrix(gemm.operands[0], gemm.k, gemm.m, gemm.transpose_lhs),
            matrix(gemm.result, gemm.n, gemm.m, false),
        ];
        let matmul = describe_matmul(functions, gemm)?;
        let [a, b, d] = matrices.each_ref().map(|matrix| describe_layout(functions, matrix, gemm.batch));
        let layouts = [a?, b?, d?];
        let preference = describe_preference(functions, gemm, &matrices, workspace_bytes)?;

        let [a, b, d] = layouts.each_ref().map(Descriptor::raw);
        // The whole is never read, since it holds a status, which may be one that `cudarc`'s enum lacks.
        let mut choice = MaybeUninit::zeroed();
        let (choice, mut found) = (choice.as_mut_ptr(), 0);
        // SAFETY: the descriptors are live, and there is room for the one result that is asked for.
        functions.check(unsafe {
            (functions.heuristic)(api.handle.0, matmul.raw(), a, b, d, d, preference.raw(), 1, choice, &mut found)
        })?;
        if found == 0 {
            return Err(Error::new(ErrorKind::Unimplemented, "cuBLASLt has no algorithm for it"));
        }
        // SAFETY: these fields are initialised, and any bits are valid for them.
        let (algorithm, workspace_bytes) = unsafe { ((*choice).algo, (*choice).workspaceSize) };
        Ok(Self { api, matmul, layouts, algorithm, workspace_bytes, is_f64: gemm.result == ElementType::F64 })
    }

    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    pub(super) fn issue(&self, stream: &Stream, [lhs, rhs, result]: Addresses, workspace: u64) -> Result<()> {
        let Api { functions, handle } = self.api;
        let (one, zero) = if self.is_f64 { (erased(&1f64), erased(&0f64)) } else { (erased(&1f32), erased(&0f32)) };
        let [a, b, d] = self.layouts.each_ref().map(Descriptor::raw);
        let (matmul, algorithm, bytes) = (self.matmul.raw(), &self.algorithm, self.workspace_bytes());
        // SAFETY: the descriptors are live, the factors have the matmul's scale type, and the rest is on the card.
        let multiply = || unsafe {
            let stream = stream.raw().cast();
            (functions.multiply)(
                handle.0, matmul, one, rhs, a, lhs, b, zero, result, d, result, d, algorithm, workspace, bytes, stream,
            )
        };
        shutdown::guarded(|| functions.check(multiply()))
    }
}

fn describe_matmul(functions: &Functions, gemm: &Gemm) -> Result<Descriptor<cublasLtMatmulDescOpaque_t>> {
    let (compute, scale) = match (gemm.operands[0], gemm.precision) {
        (ElementType::F64, _) => (CUBLAS_COMPUTE_64F, CUDA_R_64F),
        (ElementType::F32, Precision::Default) => (CUBLAS_COMPUTE_32F_FAST_TF32, CUDA_R_32F),
        _ => (CUBLAS_COMPUTE_32F, CUDA_R_32F),
    };
    // SAFETY: the library writes one handle.
    let create = |handle| functions.check(unsafe { (functions.create_matmul)(handle, compute, scale) });
    let matmul = Descriptor { handle: Handle::from_call(create)?, destroy: functions.destroy_matmul };
    let operation = |transposed| if transposed { CUBLAS_OP_T } else { CUBLAS_OP_N };
    matmul.set(functions, functions.set_matmul, CUBLASLT_MATMUL_DESC_TRANSA, operation(gemm.transpose_rhs))?;
    matmul.set(functions, functions.set_matmul, CUBLASLT_MATMUL_DESC_TRANSB, operation(gemm.transpose_lhs))?;
    Ok(matmul)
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
        set: Function<unsafe extern "C" fn(*mut T, Attribute, *const c_void, usize) -> Status>,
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
