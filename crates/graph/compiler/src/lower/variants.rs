//! The program's list of kernels: each one that is launched, once for each set of buffers that it may read early,
//! and again if it also prefetches for later kernels.

use std::sync::Arc;

use ferrox_device_model::{Architecture, Target};
use ferrox_fusion::MOST_BUFFERS;
use ferrox_kernel_ir::{Access, Buffer, Kernel, Storage};
use ferrox_program::{CompiledKernel, SequentialThunk, ThunkKind};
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
    kernels: Vec<Arc<Kernel>>,
    target: &'a Target,
    all: Vec<Variant>,
    indices: FxHashMap<Variant, usize>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Variant {
    kernel: usize,
    early: Vec<usize>,
    evicts_streamed: bool,
    prefetches: bool,
}

impl<'a> Variants<'a> {
    pub fn new(kernels: Vec<Arc<Kernel>>, target: &'a Target) -> Self {
        Self { kernels, target, all: Vec::new(), indices: FxHashMap::default() }
    }

    /// The index in the program of the variant of `kernel` for `arguments`.
    pub fn index(&mut self, kernel: usize, arguments: &[Argument], repeats: bool) -> usize {
        let largest = arguments.iter().map(|argument| argument.bytes).max().unwrap_or(0);
        // Outside a loop, only a kernel's weights are worth the assembly of one more variant.
        let least = if repeats || !self.kernels[kernel].streamed.is_empty() {
            LEAST_EARLY_BYTES
        } else {
            largest.max(LEAST_EARLY_BYTES)
        };
        // Segments share their code, so what holds for the buffers of one would have to hold for all.
        let Kernel { starts_early, segments, ref reread, .. } = *self.kernels[kernel];
        let overlaps = self.target.overlaps_kernels() && starts_early && segments.is_none();
        let early =
            arguments.iter().positions(|argument| overlaps && argument.may_load_early && argument.bytes >= least);
        let early = early.filter(|&buffer| !reread.contains(&(buffer as u32))).collect();
        self.intern(Variant { kernel, early, evicts_streamed: false, prefetches: false })
    }

    /// The index in the program of a kernel that no node of the graph stands for. It reads nothing early.
    pub fn add(&mut self, kernel: Kernel) -> usize {
        let known = self.kernels.iter().position(|other| **other == kernel);
        let kernel = known.unwrap_or_else(|| {
            self.kernels.push(kernel.into());
            self.kernels.len() - 1
        });
        self.index(kernel, &[], true)
    }

    /// The kernel of which this is a variant.
    pub fn kernel(&self, index: usize) -> &Kernel {
        &self.kernels[self.all[index].kernel]
    }

    /// The buffers that a variant streams.
    pub fn streamed(&self, index: usize) -> impl Iterator<Item = usize> {
        self.kernels[self.all[index].kernel].streamed.iter().map(|&buffer| buffer as usize)
    }

    /// Those of them that are there before its predecessor starts.
    pub fn weights(&self, index: usize) -> impl Iterator<Item = usize> {
        self.streamed(index).filter(move |buffer| self.all[index].early.contains(buffer))
    }

    pub fn can_prefetch(&self, index: usize) -> bool {
        let kernel = &self.kernels[self.all[index].kernel];
        let is_plain = kernel.segments.is_none() && kernel.specialisation.is_none();
        kernel.starts_early && is_plain && kernel.streamed.is_empty() && kernel.buffers.len() < MOST_BUFFERS
    }

    /// The same variant, with [`Kernel::evicts_streamed`].
    pub fn evicting(&mut self, index: usize) -> usize {
        self.intern(Variant { evicts_streamed: true, ..self.all[index].clone() })
    }

    /// The same variant, with [`Kernel::prefetches`].
    pub fn prefetching(&mut self, index: usize) -> usize {
        self.intern(Variant { prefetches: true, ..self.all[index].clone() })
    }

    fn intern(&mut self, variant: Variant) -> usize {
        *self.indices.entry(variant).or_insert_with_key(|variant| {
            self.all.push(variant.clone());
            self.all.len() - 1
        })
    }

    /// The variants that `root` launches, which are numbered anew.
    pub fn compile(self, root: &mut SequentialThunk) -> Vec<Arc<CompiledKernel>> {
        let _span = tracing::debug_span!("emit PTX").entered();
        let mut numbers = FxHashMap::default();
        renumber(root, &mut numbers);
        let variants = numbers.into_iter().sorted_by_key(|&(_, number)| number).map(|(index, _)| &self.all[index]);
        let variants = variants.collect_vec();
        let compile = |Variant { kernel, early, evicts_streamed, prefetches }: &Variant| {
            let mut ir = Kernel::clone(&self.kernels[*kernel]);
            early.iter().for_each(|&buffer| ir.buffers[buffer].access = Access::EarlyRead);
            ir.evicts_streamed = *evicts_streamed;
            if *prefetches {
                ir.buffers.extend([Buffer { storage: Storage::U8, access: Access::Read }; Kernel::PREFETCHED_RANGES]);
                (ir.scalars, ir.prefetches) = (ir.scalars + Kernel::PREFETCHED_RANGES as u32, true);
            }
            let ptx = match self.target.architecture {
                Architecture::Gpu(capability) => Some(ferrox_ptx::emit(&ir, capability.major, capability.minor)),
                Architecture::Cpu => None,
            };
            Arc::new(CompiledKernel { ir, ptx })
        };
        variants.into_par_iter().map(compile).collect()
    }
}

fn renumber(sequence: &mut SequentialThunk, numbers: &mut FxHashMap<usize, usize>) {
    for thunk in &mut sequence.thunks {
        if let ThunkKind::Kernel(launch) = &mut thunk.kind {
            let next = numbers.len();
            launch.kernel = *numbers.entry(launch.kernel).or_insert(next);
        }
        thunk.children_mut().into_iter().for_each(|child| renumber(child, numbers));
    }
}
