//! Detects the host's processor, and takes a kernel through the stages that compile it for that one.

use cranelift_codegen::isa::{self, OwnedTargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use ferrox_kernel_ir::Kernel;

use crate::error::Error;
use crate::lanes::{self, Vectors};
use crate::machine::MachineCode;
use crate::{portable, x86};

/// The instruction set that kernels are compiled for.
pub struct Processor {
    pub(crate) isa: OwnedTargetIsa,
    /// The size of its vectors, if it is an x86 with wider ones than Cranelift has.
    pub(crate) wide_vectors: Option<usize>,
}

impl Processor {
    pub fn detect() -> Result<Self, Error> {
        let host = cranelift_native::builder().map_err(|cause| Error::Unsupported(cause.into()))?;
        Self::new(host, x86::widest_vectors())
    }

    pub(crate) fn new(isa: isa::Builder, wide_vectors: Option<usize>) -> Result<Self, Error> {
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

    pub(crate) fn generate(&self, kernel: &Kernel) -> Result<MachineCode, Error> {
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
