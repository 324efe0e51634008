//! cuFFT's plan for one transform.

use std::ffi::c_int;
use std::ptr;

use cudarc::cufft::sys::{cufftHandle, cufftType};
use ferrox_ir::{ElementType, Fft, FftKind};
use ferrox_runtime::Result;
use parking_lot::Mutex;

use super::api::{CUFFT_FORWARD, CUFFT_INVERSE, Functions};
use crate::driver::log_failure;
use crate::driver::memory::copy;
use crate::driver::stream::Stream;
use crate::gpu::Gpu;
use crate::shutdown;

/// Of the workspace that follows a copy of the operand.
const WORKSPACE_ALIGNMENT: usize = 256;

pub struct Plan {
    gpu: &'static Gpu,
    functions: &'static Functions,
    fft: Fft,
    /// Issuing sets its stream and its workspace.
    handle: Mutex<cufftHandle>,
    library_bytes: usize,
}

impl Plan {
    /// The context must be active.
    pub fn new(gpu: &'static Gpu, functions: &'static Functions, fft: &Fft) -> Result<Self> {
        let mut lengths: Vec<i64> = fft.lengths.iter().map(|&length| length as i64).collect();
        let (rank, lengths, dense) = (lengths.len() as c_int, lengths.as_mut_ptr(), ptr::null_mut::<i64>());
        let (mut handle, kind, batch) = (0, transform(fft), fft.batch as i64);
        // SAFETY: the library writes one handle and one size, and reads `rank` lengths.
        unsafe {
            functions.create.checked(|f| f(&raw mut handle))?;
            let mut plan = Self { gpu, functions, fft: fft.clone(), handle: Mutex::new(handle), library_bytes: 0 };
            let bytes = &raw mut plan.library_bytes;
            functions.set_auto_allocation.checked(|f| f(handle, 0))?;
            functions.make_plan.checked(|f| f(handle, rank, lengths, dense, 1, 0, dense, 1, 0, kind, batch, bytes))?;
            Ok(plan)
        }
    }

    pub fn workspace_bytes(&self) -> usize {
        self.copied_bytes().next_multiple_of(WORKSPACE_ALIGNMENT) + self.library_bytes
    }

    /// The inverse of a real transform overwrites its operand, so it is given a copy at the start of the workspace.
    fn copied_bytes(&self) -> usize {
        let Fft { kind: FftKind::RealInverse, real, batch, lengths } = &self.fft else { return 0 };
        let (last, others) = lengths.split_last().expect("a transform has an axis");
        batch * others.iter().product::<usize>() * (last / 2 + 1) * 2 * real.bytes()
    }

    pub fn issue(&self, stream: &Stream, [input, output]: [u64; 2], workspace: u64) -> Result<()> {
        let (functions, handle) = (self.functions, self.handle.lock());
        let (complex, real_forward, real_inverse) = match self.fft.real {
            ElementType::F32 => (functions.c2c, functions.r2c, functions.c2r),
            _ => (functions.z2z, functions.d2z, functions.z2d),
        };
        let work_area = workspace + (self.workspace_bytes() - self.library_bytes) as u64;
        // SAFETY: the plan is live, and the arrays and the workspace fit it.
        shutdown::guarded(|| unsafe {
            functions.set_stream.checked(|f| f(*handle, stream.raw().cast()))?;
            functions.set_work_area.checked(|f| f(*handle, work_area))?;
            match self.fft.kind {
                FftKind::Forward => complex.checked(|f| f(*handle, input, output, CUFFT_FORWARD)),
                FftKind::Inverse => complex.checked(|f| f(*handle, input, output, CUFFT_INVERSE)),
                FftKind::RealForward => real_forward.checked(|f| f(*handle, input, output)),
                FftKind::RealInverse => {
                    copy(stream, input, workspace, self.copied_bytes())?;
                    real_inverse.checked(|f| f(*handle, workspace, output))
                }
            }
        })
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        log_failure(shutdown::guarded(|| {
            let _active = self.gpu.context.activate()?;
            // A transform in flight reads the plan's tables.
            self.gpu.stream.synchronize()?;
            // SAFETY: the plan is live, and no work uses it.
            unsafe { self.functions.destroy.checked(|f| f(*self.handle.get_mut())) }
        }));
    }
}

fn transform(fft: &Fft) -> cufftType {
    match (fft.kind, fft.real == ElementType::F32) {
        (FftKind::Forward | FftKind::Inverse, true) => cufftType::CUFFT_C2C,
        (FftKind::Forward | FftKind::Inverse, false) => cufftType::CUFFT_Z2Z,
        (FftKind::RealForward, true) => cufftType::CUFFT_R2C,
        (FftKind::RealForward, false) => cufftType::CUFFT_D2Z,
        (FftKind::RealInverse, true) => cufftType::CUFFT_C2R,
        (FftKind::RealInverse, false) => cufftType::CUFFT_Z2D,
    }
}
