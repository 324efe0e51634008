//! The CPU executor: native code from the kernel IR, and threads.
//!
//! A block of a kernel for the CPU is some microseconds of work for one core, and rayon shares the blocks out.

#![expect(unsafe_code, reason = "runs generated code, and multiplies raw slices with vector instructions")]

mod matmul;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use ferrox_cpu_jit::{Code, Processor};
use ferrox_device_model::Target;
use ferrox_ir::{Correlation, Gemm};
use ferrox_program::{Launch, Program};
use ferrox_runtime::host::{self, HostBackend, HostSlice};
use ferrox_runtime::{Device, Error, ErrorKind, Result};
use rayon::prelude::*;
use smallvec::SmallVec;

/// A device that runs programs on this machine's processors.
pub fn executor(ordinal: usize) -> Result<Device> {
    let processor = Processor::detect().map_err(|cause| Error::unavailable(format!("the CPU back end: {cause}")))?;
    host::device(Cpu { processor }, Target::cpu(), ordinal)
}

struct Cpu {
    processor: Processor,
}

impl HostBackend for Cpu {
    type Kernels = Code;
    type Shadow = ();

    fn load(&self, program: &Arc<Program>) -> Result<Code> {
        let kernels: Vec<_> = program.kernels.iter().map(|kernel| &kernel.ir).collect();
        Code::compile(&self.processor, &kernels).map_err(|error| {
            let kind = match error {
                ferrox_cpu_jit::Error::Unsupported(_) => ErrorKind::InvalidArgument,
                ferrox_cpu_jit::Error::OutOfMemory(_) => ErrorKind::OutOfMemory,
                ferrox_cpu_jit::Error::Internal(_) => ErrorKind::Internal,
            };
            Error::new(kind, error.to_string())
        })
    }

    fn launch(&self, code: &Code, launch: &Launch, buffers: &[HostSlice<()>]) -> Result<()> {
        let addresses = buffers.iter().map(|buffer| buffer.pointer.expose_provenance() as u64);
        let arguments: SmallVec<[_; 16]> =
            addresses.chain(launch.scalars.iter().map(|&scalar| scalar as u64)).collect();
        let entry = code.entry(launch.kernel);
        // SAFETY: the runtime has checked the number of arguments, and keeps the slices valid during the call. The
        // compiler's kernels stay inside their slices and do not race, which is what the simulator tests.
        let run = |block| unsafe { entry.run(&arguments, block) };
        // Work that is quick enough to stay on its caller's thread is not worth waking the pool for.
        match launch.blocks > 1 && rayon::current_thread_index().is_some() {
            true => (0..launch.blocks).into_par_iter().for_each(run),
            false => (0..launch.blocks).for_each(run),
        }
        Ok(())
    }

    fn gemm(&self, gemm: &Gemm, operands: &[HostSlice<()>], result: HostSlice<()>) -> Result<()> {
        matmul::multiply(gemm, operands, result)
    }

    fn matmul_scratch_bytes(&self, results: usize, k: usize, threads: usize) -> usize {
        matmul::scratch_bytes(results, k, threads)
    }

    fn convolution(&self, spec: &Correlation, operands: &[HostSlice<()>], results: &[HostSlice<()>]) -> Result<()> {
        matmul::convolve(spec, operands, results)
    }
}
