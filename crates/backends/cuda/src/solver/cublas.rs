//! The functions of cuBLAS that the factorisations use. They are found through cuSOLVER, which depends on it.

use std::ffi::c_int;

use cudarc::cublas::sys::cublasStatus_t::{self, *};
use cudarc::cublas::sys::{
    self, cublasDiagType_t as Diagonal, cublasFillMode_t as Fill, cublasHandle_t as Handle,
    cublasOperation_t as Operation, cublasSideMode_t as Side, cudaStream_t,
};
use ferrox_ir::ElementType;
use ferrox_runtime::ErrorKind;

use crate::binding::{self, Address, Failures, PassedAs, functions};

type Status = binding::Status<cublasStatus_t>;

/// A real number in the host's memory, with the size and alignment to be read as any element type.
#[repr(C, align(16))]
pub struct Number(u128);

// SAFETY: both are pointers.
unsafe impl<T> PassedAs<*const T> for &Number {}

functions! {
    Functions from sys;
    create = cublasCreate_v2(*mut Handle) -> Status;
    set_stream = cublasSetStream_v2(Handle, cudaStream_t) -> Status;
    trsm: PerElement =
        cublasStrsm_v2 | cublasDtrsm_v2 | cublasCtrsm_v2 | cublasZtrsm_v2
        (Handle, Side, Fill, Operation, Diagonal, c_int, c_int, &Number, Address, c_int, Address, c_int) -> Status;
    trsv: PerElement =
        cublasStrsv_v2 | cublasDtrsv_v2 | cublasCtrsv_v2 | cublasZtrsv_v2
        (Handle, Fill, Operation, Diagonal, c_int, Address, c_int, Address, c_int) -> Status;
    trsm_batched: PerElement =
        cublasStrsmBatched | cublasDtrsmBatched | cublasCtrsmBatched | cublasZtrsmBatched
        (
            Handle, Side, Fill, Operation, Diagonal, c_int, c_int, &Number, Address, c_int, Address, c_int, c_int
        ) -> Status;
    getrf_batched: PerElement =
        cublasSgetrfBatched | cublasDgetrfBatched | cublasCgetrfBatched | cublasZgetrfBatched
        (Handle, c_int, Address, c_int, Address, Address, c_int) -> Status;
    geam: PerElement =
        cublasSgeam | cublasDgeam | cublasCgeam | cublasZgeam
        (
            Handle, Operation, Operation, c_int, c_int, &Number, Address, c_int, &Number, Address, c_int, Address, c_int
        ) -> Status;
}

impl Number {
    pub fn new(element: ElementType, real: f32) -> Self {
        Self(if element.real() == ElementType::F32 { real.to_bits().into() } else { f64::from(real).to_bits().into() })
    }
}

impl Failures for cublasStatus_t {
    const KNOWN: &[(u32, ErrorKind, &str)] = &[
        (CUBLAS_STATUS_ALLOC_FAILED as u32, ErrorKind::OutOfMemory, "out of memory"),
        (CUBLAS_STATUS_EXECUTION_FAILED as u32, ErrorKind::DeviceFault, "a kernel failed"),
        (CUBLAS_STATUS_INVALID_VALUE as u32, ErrorKind::Unimplemented, "this size is not supported"),
        (CUBLAS_STATUS_NOT_SUPPORTED as u32, ErrorKind::Unimplemented, "this size is not supported"),
        (
            CUBLAS_STATUS_ARCH_MISMATCH as u32,
            ErrorKind::Unavailable,
            "this release of the library does not support the card",
        ),
    ];
}
