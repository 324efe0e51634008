//! cuBLASLt's functions.

#![expect(unsafe_code, reason = "calls cuBLASLt")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;

use cudarc::cublaslt::sys::{self, *};
use ferrox_runtime::{Error, ErrorKind, Result};

use crate::binding::{self, Address, functions};
use crate::driver::Handle;

pub type Status = binding::Status<cublasStatus_t>;

functions! {
    Functions from sys;
    create = cublasLtCreate(*mut cublasLtHandle_t) -> Status;
    status_text = cublasLtGetStatusString(Status) -> *const c_char;
    create_matmul = cublasLtMatmulDescCreate(*mut cublasLtMatmulDesc_t, cublasComputeType_t, cudaDataType) -> Status;
    set_matmul = cublasLtMatmulDescSetAttribute(
        cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t, *const c_void, usize
    ) -> Status;
    destroy_matmul = cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t) -> Status;
    create_layout = cublasLtMatrixLayoutCreate(*mut cublasLtMatrixLayout_t, cudaDataType, u64, u64, i64) -> Status;
    set_layout = cublasLtMatrixLayoutSetAttribute(
        cublasLtMatrixLayout_t, cublasLtMatrixLayoutAttribute_t, *const c_void, usize
    ) -> Status;
    destroy_layout = cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t) -> Status;
    create_preference = cublasLtMatmulPreferenceCreate(*mut cublasLtMatmulPreference_t) -> Status;
    set_preference = cublasLtMatmulPreferenceSetAttribute(
        cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t, *const c_void, usize
    ) -> Status;
    destroy_preference = cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t) -> Status;
    heuristic = cublasLtMatmulAlgoGetHeuristic(
        cublasLtHandle_t, cublasLtMatmulDesc_t,
        cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
        cublasLtMatmulPreference_t, c_int, *mut cublasLtMatmulHeuristicResult_t, *mut c_int
    ) -> Status;
    multiply = cublasLtMatmul(
        cublasLtHandle_t, cublasLtMatmulDesc_t,
        *const c_void, Address, cublasLtMatrixLayout_t, Address, cublasLtMatrixLayout_t,
        *const c_void, Address, cublasLtMatrixLayout_t, Address, cublasLtMatrixLayout_t,
        *const cublasLtMatmulAlgo_t, Address, usize, cudaStream_t
    ) -> Status;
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
    pub fn check(&self, status: Status) -> Result<()> {
        let code = status.0;
        let kind = match code {
            0 => return Ok(()),
            _ if code == cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED as u32 => ErrorKind::OutOfMemory,
            _ if code == cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED as u32 => ErrorKind::Unimplemented,
            _ if code == cublasStatus_t::CUBLAS_STATUS_EXECUTION_FAILED as u32 => ErrorKind::DeviceFault,
            _ => ErrorKind::Internal,
        };
        // SAFETY: the library gives a static string for any status.
        let text = unsafe { CStr::from_ptr((self.status_text)(status)) };
        Err(Error::new(kind, format!("cuBLASLt: {} (status {code})", text.to_string_lossy())))
    }
}
