//! Fourier transforms through cuFFT.

#![expect(unsafe_code, reason = "calls cuFFT")]

use std::ffi::c_int;
use std::path::Path;
use std::ptr;

use ferrox_ir::{ElementType, Fft, FftKind};
use ferrox_runtime::{ErrorKind, Result};
use rustc_hash::FxHashMap;

use super::Array;
use super::shared_object::{SharedObject, call};
use crate::driver::log_failure;
use crate::driver::memory::copy;
use crate::executor::Gpu;
use crate::memory::Block;

/// Each holds its tables in the card's memory.
const CACHED_PLANS: usize = 128;

pub struct Cufft {
    library: SharedObject,
    plans: FxHashMap<Fft, Plan>,
}

#[derive(Clone, Copy)]
struct Plan {
    handle: c_int,
    workspace_bytes: usize,
}

impl Cufft {
    pub fn load(_gpu: &Gpu, path: &Path) -> Result<Self> {
        let describe = |_: &str, status| match status {
            2 => (ErrorKind::OutOfMemory, "out of memory"),
            6 => (ErrorKind::DeviceFault, "a kernel failed"),
            8 | 14 | 16 => (ErrorKind::Unimplemented, "this size is not supported"),
            17 => (ErrorKind::Unavailable, "a library that cuFFT needs is missing"),
            _ => (ErrorKind::Internal, "the call failed"),
        };
        Ok(Self { library: SharedObject::load(path, describe)?, plans: FxHashMap::default() })
    }

    pub fn warm(&mut self, gpu: &Gpu, fft: &Fft) -> Result<()> {
        self.plan(gpu, fft).map(drop)
    }

    pub fn run(&mut self, gpu: &'static Gpu, fft: &Fft, operand: Array, result: Array) -> Result<()> {
        let Plan { handle, workspace_bytes } = self.plan(gpu, fft)?;
        let (library, name) = (&self.library, format!("cufftExec{}", transform(fft).0));
        let workspace = Block::new(gpu, workspace_bytes)?;
        // SAFETY: the types are cuFFT's, the arrays fit the plan, and blocks are reused only by later work.
        unsafe {
            call!(library, "cufftSetWorkArea", handle, workspace.address())?;
            match fft.kind {
                FftKind::Forward => call!(library, name, handle, operand.address, result.address, -1),
                FftKind::Inverse => call!(library, name, handle, operand.address, result.address, 1),
                FftKind::RealForward => call!(library, name, handle, operand.address, result.address),
                FftKind::RealInverse => {
                    let overwritten = Block::new(gpu, operand.bytes)?;
                    copy(&gpu.stream, operand.address, overwritten.address(), operand.bytes)?;
                    call!(library, name, handle, overwritten.address(), result.address)
                }
            }
        }
    }

    fn plan(&mut self, gpu: &Gpu, fft: &Fft) -> Result<Plan> {
        if let Some(&plan) = self.plans.get(fft) {
            return Ok(plan);
        }
        let _span = tracing::debug_span!("plan a transform").entered();
        let library = &self.library;
        if self.plans.len() >= CACHED_PLANS {
            gpu.stream.synchronize()?;
            // SAFETY: the plans are live, and no work uses them.
            let destroy = |(_, plan): (Fft, Plan)| unsafe { call!(library, "cufftDestroy", plan.handle) };
            self.plans.drain().map(destroy).for_each(log_failure);
        }
        let mut lengths: Vec<i64> = fft.lengths.iter().map(|&length| length as i64).collect();
        let (rank, lengths, dense) = (lengths.len() as c_int, lengths.as_mut_ptr(), ptr::null_mut::<i64>());
        let (mut plan, kind, batch) = (Plan { handle: 0, workspace_bytes: 0 }, transform(fft).1, fft.batch as i64);
        // SAFETY: the types are cuFFT's. It writes one handle and one size, and reads `rank` lengths.
        unsafe {
            call!(library, "cufftCreate", &raw mut plan.handle)?;
            let (handle, bytes) = (plan.handle, &raw mut plan.workspace_bytes);
            let make = || {
                call!(library, "cufftSetAutoAllocation", handle, 0)?;
                let name = "cufftMakePlanMany64";
                call!(library, name, handle, rank, lengths, dense, 1i64, 0i64, dense, 1i64, 0i64, kind, batch, bytes)?;
                call!(library, "cufftSetStream", handle, gpu.stream.raw())
            };
            make().inspect_err(|_| drop(call!(library, "cufftDestroy", handle)))?;
        }
        self.plans.insert(fft.clone(), plan);
        Ok(plan)
    }
}

/// The name and the number of a `cufftType`.
fn transform(fft: &Fft) -> (&'static str, c_int) {
    match (fft.kind, fft.real == ElementType::F32) {
        (FftKind::Forward | FftKind::Inverse, true) => ("C2C", 0x29),
        (FftKind::Forward | FftKind::Inverse, false) => ("Z2Z", 0x69),
        (FftKind::RealForward, true) => ("R2C", 0x2a),
        (FftKind::RealForward, false) => ("D2Z", 0x6a),
        (FftKind::RealInverse, true) => ("C2R", 0x2c),
        (FftKind::RealInverse, false) => ("Z2D", 0x6c),
    }
}
