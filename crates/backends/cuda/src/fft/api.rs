//! cuFFT's functions.

use std::ffi::{c_int, c_longlong};

use cudarc::cufft::sys::cufftResult_t::{self, *};
use cudarc::cufft::sys::{self, cudaStream_t, cufftHandle, cufftType};
use ferrox_runtime::ErrorKind;

use crate::binding::{self, Address, Failures, functions};

/// The directions of a complex transform. They are macros in `cufft.h`, so `cudarc` lacks them.
pub const CUFFT_FORWARD: c_int = -1;
pub const CUFFT_INVERSE: c_int = 1;

type Status = binding::Status<cufftResult_t>;

functions! {
    Functions from sys;
    create = cufftCreate(*mut cufftHandle) -> Status;
    destroy = cufftDestroy(cufftHandle) -> Status;
    set_auto_allocation = cufftSetAutoAllocation(cufftHandle, c_int) -> Status;
    set_stream = cufftSetStream(cufftHandle, cudaStream_t) -> Status;
    set_work_area = cufftSetWorkArea(cufftHandle, Address) -> Status;
    make_plan = cufftMakePlanMany64(
        cufftHandle, c_int, *mut c_longlong,
        *mut c_longlong, c_longlong, c_longlong,
        *mut c_longlong, c_longlong, c_longlong,
        cufftType, c_longlong, *mut usize
    ) -> Status;
    c2c = cufftExecC2C(cufftHandle, Address, Address, c_int) -> Status;
    z2z = cufftExecZ2Z(cufftHandle, Address, Address, c_int) -> Status;
    r2c = cufftExecR2C(cufftHandle, Address, Address) -> Status;
    d2z = cufftExecD2Z(cufftHandle, Address, Address) -> Status;
    c2r = cufftExecC2R(cufftHandle, Address, Address) -> Status;
    z2d = cufftExecZ2D(cufftHandle, Address, Address) -> Status;
}

impl Failures for cufftResult_t {
    const KNOWN: &[(u32, ErrorKind, &str)] = &[
        (CUFFT_ALLOC_FAILED as u32, ErrorKind::OutOfMemory, "out of memory"),
        (CUFFT_EXEC_FAILED as u32, ErrorKind::DeviceFault, "a kernel failed"),
        (CUFFT_INVALID_SIZE as u32, ErrorKind::Unimplemented, "this size is not supported"),
        (CUFFT_NOT_IMPLEMENTED as u32, ErrorKind::Unimplemented, "this size is not supported"),
        (CUFFT_NOT_SUPPORTED as u32, ErrorKind::Unimplemented, "this size is not supported"),
        (CUFFT_MISSING_DEPENDENCY as u32, ErrorKind::Unavailable, "a library that cuFFT needs is missing"),
    ];
}
