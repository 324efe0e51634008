//! The program's list of kernels: each one that is launched, once for each set of buffers that it may read early.

use std::sync::Arc;

use ferrox_device_model::{Architecture, Target};
use ferrox_kernel_ir::{Access, Kernel};
use ferrox_program::CompiledKernel;
use itertools::Itertools;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

/// Reading less than this early gains nothing.
const LEAST_EARLY_BYTES: usize = 1 << 10;

/// The size of a launch's buffer, and whether it is [`Access::EarlyRead`].
pub struct Argument {
    pub bytes: usize,
    pub may_load_early: bool,
}

pub struct Variants<'a> {
    kernels: &'a [Arc<Kernel>],
    target: &'a Target,
    indices: FxHashMap<(usize, Vec<usize>), usize>,
}

impl<'a> Variants<'a> {
    pub fn new(kernels: &'a [Arc<Kernel>], target: &'a Target) -> Self {
        Self { kernels, target, indices: FxHashMap::default() }
    }

    /// The index in the program of the variant of `kernel` for `arguments`.
    pub fn index(&mut self, kernel: usize, arguments: &[Argument], repeats: bool) -> usize {
        let largest = arguments.iter().map(|argument| argument.bytes).max().unwrap_or(0);
        // Outside a loop, only a kernel's weights are worth the assembly of one more variant.
        let least = if repeats { LEAST_EARLY_BYTES } else { largest.max(LEAST_EARLY_BYTES) };
        // Segments share their code, so what holds for the buffers of one would have to hold for all.
        let Kernel { starts_early, segments, .. } = *self.kernels[kernel];
        let overlaps = self.target.overlaps_kernels() && starts_early && segments.is_none();
        let early =
            arguments.iter().positions(|argument| overlaps && argument.may_load_early && argument.bytes >= least);
        let next = self.indices.len();
        *self.indices.entry((kernel, early.collect())).or_insert(next)
    }

    pub fn compile(self) -> Vec<Arc<CompiledKernel>> {
        let _span = tracing::debug_span!("emit PTX").entered();
        let variants = self.indices.into_iter().sorted_by_key(|&(_, index)| index).collect_vec();
        let compile = |((kernel, early), _): ((usize, Vec<usize>), usize)| {
            let mut ir = Kernel::clone(&self.kernels[kernel]);
            early.into_iter().for_each(|buffer| ir.buffers[buffer].access = Access::EarlyRead);
            let ptx = match self.target.architecture {
                Architecture::Gpu(capability) => Some(ferrox_ptx::emit(&ir, capability.major, capability.minor)),
                Architecture::Cpu => None,
            };
            Arc::new(CompiledKernel { ir, ptx })
        };
        variants.into_par_iter().map(compile).collect()
    }
}
