//! cuSOLVER's functions. Each `_size` function gives the size of the workspace for the one that it is named after.

use std::ffi::{c_int, c_schar, c_void};

use cudarc::cusolver::sys::cusolverStatus_t::{self, *};
use cudarc::cusolver::sys::{
    self, cublasFillMode_t as Fill, cudaDataType as DataType, cudaStream_t, cusolverDnHandle_t as Handle,
    cusolverDnParams_t as Params, cusolverEigMode_t as EigMode, syevjInfo_t,
};
use ferrox_runtime::ErrorKind;

use crate::binding::{self, Address, Failures, functions};

type Status = binding::Status<cusolverStatus_t>;

functions! {
    Functions from sys;
    create = cusolverDnCreate(*mut Handle) -> Status;
    create_params = cusolverDnCreateParams(*mut Params) -> Status;
    create_syevj_info = cusolverDnCreateSyevjInfo(*mut syevjInfo_t) -> Status;
    set_stream = cusolverDnSetStream(Handle, cudaStream_t) -> Status;

    // The functions with 32-bit sizes.
    potrf_batched: PerElement =
        cusolverDnSpotrfBatched | cusolverDnDpotrfBatched | cusolverDnCpotrfBatched | cusolverDnZpotrfBatched
        (Handle, Fill, c_int, Address, c_int, Address, c_int) -> Status;
    getrf: PerElement =
        cusolverDnSgetrf | cusolverDnDgetrf | cusolverDnCgetrf | cusolverDnZgetrf
        (Handle, c_int, c_int, Address, c_int, Address, Address, Address) -> Status;
    getrf_size: PerElement =
        cusolverDnSgetrf_bufferSize | cusolverDnDgetrf_bufferSize
        | cusolverDnCgetrf_bufferSize | cusolverDnZgetrf_bufferSize
        (Handle, c_int, c_int, Address, c_int, *mut c_int) -> Status;
    orgqr: PerElement =
        cusolverDnSorgqr | cusolverDnDorgqr | cusolverDnCungqr | cusolverDnZungqr
        (Handle, c_int, c_int, c_int, Address, c_int, Address, Address, c_int, Address) -> Status;
    orgqr_size: PerElement =
        cusolverDnSorgqr_bufferSize | cusolverDnDorgqr_bufferSize
        | cusolverDnCungqr_bufferSize | cusolverDnZungqr_bufferSize
        (Handle, c_int, c_int, c_int, Address, c_int, Address, *mut c_int) -> Status;
    syevj_batched: PerElement =
        cusolverDnSsyevjBatched | cusolverDnDsyevjBatched | cusolverDnCheevjBatched | cusolverDnZheevjBatched
        (Handle, EigMode, Fill, c_int, Address, c_int, Address, Address, c_int, Address, syevjInfo_t, c_int) -> Status;
    syevj_batched_size: PerElement =
        cusolverDnSsyevjBatched_bufferSize | cusolverDnDsyevjBatched_bufferSize
        | cusolverDnCheevjBatched_bufferSize | cusolverDnZheevjBatched_bufferSize
        (Handle, EigMode, Fill, c_int, Address, c_int, Address, *mut c_int, syevjInfo_t, c_int) -> Status;

    // The functions with 64-bit sizes, which take a workspace on the card and another on the host.
    potrf = cusolverDnXpotrf(
        Handle, Params, Fill, i64, DataType, Address, i64, DataType,
        Address, usize, *mut c_void, usize, Address
    ) -> Status;
    potrf_size = cusolverDnXpotrf_bufferSize(
        Handle, Params, Fill, i64, DataType, Address, i64, DataType,
        *mut usize, *mut usize
    ) -> Status;
    geqrf = cusolverDnXgeqrf(
        Handle, Params, i64, i64, DataType, Address, i64, DataType, Address, DataType,
        Address, usize, *mut c_void, usize, Address
    ) -> Status;
    geqrf_size = cusolverDnXgeqrf_bufferSize(
        Handle, Params, i64, i64, DataType, Address, i64, DataType, Address, DataType,
        *mut usize, *mut usize
    ) -> Status;
    syevd = cusolverDnXsyevd(
        Handle, Params, EigMode, Fill, i64, DataType, Address, i64, DataType, Address, DataType,
        Address, usize, *mut c_void, usize, Address
    ) -> Status;
    syevd_size = cusolverDnXsyevd_bufferSize(
        Handle, Params, EigMode, Fill, i64, DataType, Address, i64, DataType, Address, DataType,
        *mut usize, *mut usize
    ) -> Status;
    gesvd = cusolverDnXgesvd(
        Handle, Params, c_schar, c_schar, i64, i64, DataType, Address, i64, DataType, Address, DataType, Address, i64,
        DataType, Address, i64, DataType,
        Address, usize, *mut c_void, usize, Address
    ) -> Status;
    gesvd_size = cusolverDnXgesvd_bufferSize(
        Handle, Params, c_schar, c_schar, i64, i64, DataType, Address, i64, DataType, Address, DataType, Address, i64,
        DataType, Address, i64, DataType,
        *mut usize, *mut usize
    ) -> Status;
    gesvdp = cusolverDnXgesvdp(
        Handle, Params, EigMode, c_int, i64, i64, DataType, Address, i64, DataType, Address, DataType, Address, i64,
        DataType, Address, i64, DataType,
        Address, usize, *mut c_void, usize, Address, *mut f64
    ) -> Status;
    gesvdp_size = cusolverDnXgesvdp_bufferSize(
        Handle, Params, EigMode, c_int, i64, i64, DataType, Address, i64, DataType, Address, DataType, Address, i64,
        DataType, Address, i64, DataType,
        *mut usize, *mut usize
    ) -> Status;
    syev_batched: Optional = cusolverDnXsyevBatched(
        Handle, Params, EigMode, Fill, i64, DataType, Address, i64, DataType, Address, DataType,
        Address, usize, *mut c_void, usize, Address, i64
    ) -> Status;
    syev_batched_size: Optional = cusolverDnXsyevBatched_bufferSize(
        Handle, Params, EigMode, Fill, i64, DataType, Address, i64, DataType, Address, DataType,
        *mut usize, *mut usize, i64
    ) -> Status;
    geev: Optional = cusolverDnXgeev(
        Handle, Params, EigMode, EigMode, i64, DataType, Address, i64, DataType, Address, DataType, Address, i64,
        DataType, Address, i64, DataType,
        Address, usize, *mut c_void, usize, Address
    ) -> Status;
    geev_size: Optional = cusolverDnXgeev_bufferSize(
        Handle, Params, EigMode, EigMode, i64, DataType, Address, i64, DataType, Address, DataType, Address, i64,
        DataType, Address, i64, DataType,
        *mut usize, *mut usize
    ) -> Status;
}

impl Failures for cusolverStatus_t {
    const KNOWN: &[(u32, ErrorKind, &str)] = &[
        (CUSOLVER_STATUS_ALLOC_FAILED as u32, ErrorKind::OutOfMemory, "out of memory"),
        (CUSOLVER_STATUS_EXECUTION_FAILED as u32, ErrorKind::DeviceFault, "a kernel failed"),
        (CUSOLVER_STATUS_INVALID_VALUE as u32, ErrorKind::Unimplemented, "this size is not supported"),
        (CUSOLVER_STATUS_NOT_SUPPORTED as u32, ErrorKind::Unimplemented, "this size is not supported"),
        (
            CUSOLVER_STATUS_ARCH_MISMATCH as u32,
            ErrorKind::Unavailable,
            "this release of the library does not support the card",
        ),
    ];
}
