//! Defines the small trait that a back end implements if it computes in host memory, as the CPU and the simulator do.

use std::sync::Arc;

use ferrox_ir::{Correlation, Gemm};
use ferrox_program::{Launch, Program};

use super::memory::{HostSlice, Shadow};
use crate::{Error, Result};

/// What the CPU back end and the simulator supply. Launches and GEMMs are done when they return, and a panic in one
/// becomes its execution's error. One runs at a time on each device.
pub trait HostBackend: Send + Sync + 'static {
    /// A program's kernels, ready to launch.
    type Kernels: Send + Sync + 'static;
    type Shadow: Shadow;

    fn load(&self, program: &Arc<Program>) -> Result<Self::Kernels>;

    /// `buffers` stands for `launch.buffers`, whose number, like that of the scalars, is the kernel's.
    fn launch(&self, kernels: &Self::Kernels, launch: &Launch, buffers: &[HostSlice<Self::Shadow>]) -> Result<()>;

    /// The slices hold the types of its signature.
    fn gemm(&self, gemm: &Gemm, operands: &[HostSlice<Self::Shadow>], result: HostSlice<Self::Shadow>) -> Result<()>;

    /// The most memory that a GEMM or a convolution takes for itself on `threads`, if each of its `results` is a sum of
    /// `k` terms.
    fn matmul_scratch_bytes(&self, _results: usize, _k: usize, _threads: usize) -> usize {
        0
    }

    /// The slices hold the types of its signature. Only called if the target lists the library.
    fn convolution(
        &self,
        correlation: &Correlation,
        _operands: &[HostSlice<Self::Shadow>],
        _results: &[HostSlice<Self::Shadow>],
    ) -> Result<()> {
        Err(Error::unavailable(format!("this back end has no library for the {correlation}")))
    }
}
