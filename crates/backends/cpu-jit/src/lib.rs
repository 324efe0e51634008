//! Kernel IR to vectorised machine code for the host.
//!
//! A block has one thread, or 16, 32 or 64 that run in lockstep in the lanes of vectors. That number is the kernel's,
//! not the processor's, so a kernel gives the same bits on all of them.

mod arithmetic;
mod builder;
mod code;
mod convert;
mod ir;
mod lanes;
mod portable;
mod prune;
#[cfg(test)]
mod tests;
mod x86;

use std::fmt::Display;

use cranelift_codegen::isa::{self, OwnedTargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use ferrox_kernel_ir::Kernel;

pub use code::{Code, Entry};

/// Of code and of scratch memory: the size of the widest vector.
const ALIGNMENT: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A kernel that is not for a CPU, or a processor that is too old.
    #[error("{0}")]
    Unsupported(String),
    #[error("no memory for code: {0}")]
    OutOfMemory(String),
    #[error("code generation failed: {0}")]
    Internal(String),
}

/// What the processor's vectors can do.
#[derive(Clone, Copy)]
struct Vectors {
    bytes: usize,
    /// Whether they can be gathered, and loaded and stored under a mask.
    has_masks: bool,
}

/// The instruction set that kernels are compiled for.
pub struct Processor {
    isa: OwnedTargetIsa,
    /// The size of its vectors, if it is an x86 with wider ones than Cranelift has.
    wide_vectors: Option<usize>,
}

/// A function that may lie at any aligned address.
struct Machine {
    bytes: Vec<u8>,
    scratch_bytes: usize,
}

impl Processor {
    pub fn detect() -> Result<Self, Error> {
        let host = cranelift_native::builder().map_err(|cause| Error::Unsupported(cause.into()))?;
        Self::new(host, x86::widest_vectors())
    }

    fn new(isa: isa::Builder, wide_vectors: Option<usize>) -> Result<Self, Error> {
        let mut flags = settings::builder();
        let choices = [
            ("opt_level", "speed"),
            ("enable_verifier", if cfg!(debug_assertions) { "true" } else { "false" }),
            ("unwind_info", "false"),
            // Spills can make a frame larger than the stack's guard page.
            ("enable_probestack", "true"),
            ("probestack_strategy", "inline"),
        ];
        choices.into_iter().try_for_each(|(name, value)| flags.set(name, value)).map_err(Error::internal)?;
        Ok(Self { isa: isa.finish(settings::Flags::new(flags)).map_err(Error::internal)?, wide_vectors })
    }

    fn generate(&self, kernel: &Kernel) -> Result<Machine, Error> {
        let _span = tracing::debug_span!("generate machine code").entered();
        if cfg!(debug_assertions) {
            ferrox_kernel_ir::verify(kernel).map_err(|error| Error::Internal(error.to_string()))?;
        }
        // Some processors slow their clock for a millisecond after AVX-512, which a short-running kernel never earns back.
        let wide_vectors = self.wide_vectors.map(|bytes| if kernel.is_short_running { bytes.min(32) } else { bytes });
        let (bytes, has_masks) = (wide_vectors.unwrap_or(portable::VECTOR_BYTES), wide_vectors.is_some());
        let function = lanes::vectorise(kernel, Vectors { bytes, has_masks })?;
        if wide_vectors.is_some() { x86::generate(&function) } else { portable::generate(&function, &*self.isa) }
    }
}

impl Error {
    fn needs_gpu(kernel: &Kernel, what: impl Display) -> Self {
        Self::Unsupported(format!("kernel {}: {what} needs a GPU", kernel.name))
    }

    fn internal(cause: impl std::fmt::Debug) -> Self {
        Self::Internal(format!("{cause:?}"))
    }
}
