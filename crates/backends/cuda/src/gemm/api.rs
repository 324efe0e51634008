//! cuBLASLt's functions, loaded from a chosen file: `cudarc` would search for one by its own rules.

#![expect(unsafe_code, reason = "calls cuBLASLt")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;

use cudarc::cublaslt::sys::*;
use cudarc::driver::sys::CUstream;
use ferrox_runtime::{Error, ErrorKind, Result};

use crate::driver::Handle;
use crate::libraries::functions;

functions! {
    create = cublasLtCreate(*mut cublasLtHandle_t) -> u32;
    status_text = cublasLtGetStatusString(u32) -> *const c_char;
    create_product = cublasLtMatmulDescCreate(*mut cublasLtMatmulDesc_t, cublasComputeType_t, cudaDataType) -> u32;
    set_product = cublasLtMatmulDescSetAttribute(
        cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t, *const c_void, usize
    ) -> u32;
    destroy_product = cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t) -> u32;
    create_layout = cublasLtMatrixLayoutCreate(*mut cublasLtMatrixLayout_t, cudaDataType, u64, u64, i64) -> u32;
    set_layout = cublasLtMatrixLayoutSetAttribute(
        cublasLtMatrixLayout_t, cublasLtMatrixLayoutAttribute_t, *const c_void, usize
    ) -> u32;
    destroy_layout = cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t) -> u32;
    create_preference = cublasLtMatmulPreferenceCreate(*mut cublasLtMatmulPreference_t) -> u32;
    set_preference = cublasLtMatmulPreferenceSetAttribute(
        cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t, *const c_void, usize
    ) -> u32;
    destroy_preference = cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t) -> u32;
    heuristic = cublasLtMatmulAlgoGetHeuristic(
        cublasLtHandle_t, cublasLtMatmulDesc_t,
        cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
        cublasLtMatmulPreference_t, c_int, *mut cublasLtMatmulHeuristicResult_t, *mut c_int
    ) -> u32;
    multiply = cublasLtMatmul(
        cublasLtHandle_t, cublasLtMatmulDesc_t,
        *const c_void, u64, cublasLtMatrixLayout_t, u64, cublasLtMatrixLayout_t,
        *const c_void, u64, cublasLtMatrixLayout_t, u64, cublasLtMatrixLayout_t,
        *const cublasLtMatmulAlgo_t, u64, usize, CUstream
    ) -> u32;
}

/// The library, with a handle for the context that was current when it was loaded.
pub struct Api {
    pub functions: Functions,
    pub handle: Handle<cublasLtContext>,
}

impl Api {
    pub fn load(path: &Path) -> Result<Self> {
        let functions = Functions::load(path)?;
        // SAFETY: the library writes one handle.
        let handle = Handle::from_call(|handle| functions.check(unsafe { (functions.create)(handle) }))?;
        Ok(Self { functions, handle })
    }
}

impl Functions {
    pub fn check(&self, status: u32) -> Result<()> {
        let kind = match status {
            0 => return Ok(()),
            _ if status == cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED as u32 => ErrorKind::OutOfMemory,
            _ if status == cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED as u32 => ErrorKind::Unimplemented,
            _ if status == cublasStatus_t::CUBLAS_STATUS_EXECUTION_FAILED as u32 => ErrorKind::DeviceFault,
            _ => ErrorKind::Internal,
        };
        // SAFETY: the library gives a static string for any status.
        let text = unsafe { CStr::from_ptr((self.status_text)(status)) };
        Err(Error::new(kind, format!("cuBLASLt: {} (status {status})", text.to_string_lossy())))
    }
}
