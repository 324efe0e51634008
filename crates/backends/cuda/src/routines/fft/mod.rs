//! Fourier transforms through cuFFT.

#![expect(unsafe_code, reason = "calls cuFFT")]

mod api;

use std::ffi::c_int;
use std::path::Path;
use std::ptr;

use cudarc::cufft::sys::{cufftHandle, cufftType};
use ferrox_ir::{ElementType, Fft, FftKind};
use ferrox_runtime::Result;
use rustc_hash::FxHashMap;

use self::api::{CUFFT_FORWARD, CUFFT_INVERSE, Functions};
use super::Array;
use crate::driver::log_failure;
use crate::driver::memory::copy;
use crate::gpu::Gpu;
use crate::memory::Block;

/// Each holds its tables in the card's memory.
const CACHED_PLANS: usize = 128;

pub struct Cufft {
    functions: Functions,
    plans: FxHashMap<Fft, Plan>,
}

#[derive(Clone, Copy)]
struct Plan {
    handle: cufftHandle,
    workspace_bytes: usize,
}

impl Cufft {
    pub fn load(_gpu: &Gpu, path: &Path) -> Result<Self> {
        Ok(Self { functions: Functions::load(path)?, plans: FxHashMap::default() })
    }

    pub fn warm(&mut self, gpu: &Gpu, fft: &Fft) -> Result<()> {
        self.plan(gpu, fft).map(drop)
    }

    pub fn run(&mut self, gpu: &'static Gpu, fft: &Fft, operand: Array, result: Array) -> Result<()> {
        let Plan { handle, workspace_bytes } = self.plan(gpu, fft)?;
        let (functions, workspace) = (&self.functions, Block::new(gpu, workspace_bytes)?);
        let (complex, real_forward, real_inverse) = match fft.real {
            ElementType::F32 => (functions.c2c, functions.r2c, functions.c2r),
            _ => (functions.z2z, functions.d2z, functions.z2d),
        };
        let (input, output) = (operand.address, result.address);
        // SAFETY: the plan is live, the arrays fit it, and blocks are reused only by later work.
        unsafe {
            functions.set_work_area.checked(|f| f(handle, workspace.address()))?;
            match fft.kind {
                FftKind::Forward => complex.checked(|f| f(handle, input, output, CUFFT_FORWARD)),
                FftKind::Inverse => complex.checked(|f| f(handle, input, output, CUFFT_INVERSE)),
                FftKind::RealForward => real_forward.checked(|f| f(handle, input, output)),
                FftKind::RealInverse => {
                    let overwritten = Block::new(gpu, operand.bytes)?;
                    copy(&gpu.stream, input, overwritten.address(), operand.bytes)?;
                    real_inverse.checked(|f| f(handle, overwritten.address(), output))
                }
            }
        }
    }

    fn plan(&mut self, gpu: &Gpu, fft: &Fft) -> Result<Plan> {
        if let Some(&plan) = self.plans.get(fft) {
            return Ok(plan);
        }
        let _span = tracing::debug_span!("plan a transform").entered();
        let functions = &self.functions;
        if self.plans.len() >= CACHED_PLANS {
            gpu.stream.synchronize()?;
            // SAFETY: the plans are live, and no work uses them.
            let destroy = |(_, plan): (Fft, Plan)| unsafe { functions.destroy.checked(|f| f(plan.handle)) };
            self.plans.drain().map(destroy).for_each(log_failure);
        }
        let mut lengths: Vec<i64> = fft.lengths.iter().map(|&length| length as i64).collect();
        let (rank, lengths, dense) = (lengths.len() as c_int, lengths.as_mut_ptr(), ptr::null_mut::<i64>());
        let (mut plan, kind, batch) = (Plan { handle: 0, workspace_bytes: 0 }, transform(fft), fft.batch as i64);
        // SAFETY: the library writes one handle and one size, and reads `rank` lengths.
        unsafe {
            functions.create.checked(|f| f(&raw mut plan.handle))?;
            let (handle, bytes) = (plan.handle, &raw mut plan.workspace_bytes);
            let make = || {
                functions.set_auto_allocation.checked(|f| f(handle, 0))?;
                functions
                    .make_plan
                    .checked(|f| f(handle, rank, lengths, dense, 1, 0, dense, 1, 0, kind, batch, bytes))?;
                functions.set_stream.checked(|f| f(handle, gpu.stream.raw().cast()))
            };
            make().inspect_err(|_| drop(functions.destroy.checked(|f| f(handle))))?;
        }
        self.plans.insert(fft.clone(), plan);
        Ok(plan)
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
