//! Programs' kernels: assembled in parallel, and kept by their text, in memory and on disk.

mod batch;
mod cubins;
mod disk;

use std::collections::{HashMap, HashSet};
use std::mem;
use std::sync::Arc;

use ferrox_program::CompiledKernel;
use ferrox_runtime::{Error, Result};
use itertools::Itertools;
use once_cell::sync::OnceCell;
use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};

use self::batch::{Batch, Source};
use self::disk::Assembler;
use crate::background;
use crate::driver::Version;
use crate::driver::code::Function;
use crate::gpu::Gpu;

/// The cache holds two generations, each of about this much PTX.
const GENERATION_BYTES: usize = 32 << 20;
/// The assembler recurses over large kernels.
const STACK_BYTES: usize = 16 << 20;

pub struct KernelCache {
    /// Not the global pool, so that the compiler never waits behind assembly.
    assemblers: ThreadPool,
    assembler: Assembler,
    generations: Mutex<Generations>,
}

#[derive(Default)]
struct Generations {
    young: HashMap<Arc<str>, Arc<Kernel>>,
    young_bytes: usize,
    old: HashMap<Arc<str>, Arc<Kernel>>,
}

/// A kernel that is loaded, or soon will be.
pub struct Kernel {
    batch: Arc<Batch>,
    index: usize,
    /// A second try if the batch fails, so that an error belongs to the kernel that caused it. A failure is not kept,
    /// since it may be a lack of memory.
    alone: OnceCell<Batch>,
}

impl KernelCache {
    pub fn new(card: &str, driver: Version) -> Result<Self> {
        let builder = ThreadPoolBuilder::new().thread_name(|_| "ferrox-assemble".into()).stack_size(STACK_BYTES);
        let assemblers =
            builder.build().map_err(|error| Error::unavailable(format!("cannot start threads: {error}")))?;
        Ok(Self { assemblers, assembler: Assembler::new(card, driver), generations: Mutex::default() })
    }

    /// Returns at once, and assembles in the background those that are new.
    pub fn request(&self, gpu: &'static Gpu, kernels: &[Arc<CompiledKernel>]) -> Result<Vec<Arc<Kernel>>> {
        let texts = kernels.iter().map(|kernel| {
            kernel
                .ptx
                .as_deref()
                .ok_or_else(|| Error::invalid_argument(format!("kernel {} has no PTX", kernel.ir.name)))
        });
        let texts = texts.collect::<Result<Vec<_>>>()?;
        let mut generations = self.generations.lock();
        let mut seen = HashSet::new();
        let new = kernels.iter().zip(&texts).filter(|(_, ptx)| !generations.renew(ptx) && seen.insert(**ptx));
        let mut new = new.collect_vec();
        if let Some(store) = ferrox_cache::current() {
            let _span = tracing::debug_span!("search for cubins").entered();
            for (_, ptx) in &new {
                if !generations.renew(ptx)
                    && let Some((sources, cubin)) = self.assembler.find(store, ptx)
                {
                    self.start(&mut generations, Batch::assembled(gpu, sources, cubin.into()));
                }
            }
            new.retain(|(_, ptx)| !generations.renew(ptx));
        }
        let new = new.into_iter().map(|(kernel, &ptx)| Source::new(kernel, ptx)).collect();
        for sources in batch::share_out(new, self.assemblers.current_num_threads()) {
            self.start(&mut generations, Batch::new(gpu, sources));
        }
        let kernels = texts.iter().map(|&ptx| generations.young[ptx].clone()).collect();
        if generations.young_bytes > GENERATION_BYTES {
            let Generations { young, old, .. } = mem::take(&mut *generations);
            generations.old = young;
            self.assemblers.spawn(move || drop(old));
        }
        Ok(kernels)
    }

    /// Caches those of the batch's kernels that are new and, if there are any, loads it in the background.
    fn start(&self, generations: &mut Generations, batch: Batch) {
        let batch = Arc::new(batch);
        let new = batch.sources().iter().positions(|source| !generations.renew(&source.ptx)).collect_vec();
        for &index in &new {
            generations.insert(Arc::new(Kernel { batch: batch.clone(), index, alone: OnceCell::new() }));
        }
        if !new.is_empty() {
            self.assemblers.spawn_fifo(background::counted(move || drop(batch.functions())));
        }
    }
}

impl Generations {
    /// Whether the kernel is there, in which case it is now young.
    fn renew(&mut self, ptx: &str) -> bool {
        if let Some(kernel) = self.old.remove(ptx) {
            self.insert(kernel);
        }
        self.young.contains_key(ptx)
    }

    fn insert(&mut self, kernel: Arc<Kernel>) {
        self.young_bytes += kernel.source().ptx.len();
        self.young.insert(kernel.source().ptx.clone(), kernel);
    }
}

impl Kernel {
    /// Waits for the kernel to be loaded, or loads it here if no other thread has begun to.
    pub fn function(&self) -> Result<Function> {
        if let Ok(functions) = self.batch.functions() {
            return Ok(functions[self.index]);
        }
        let load = || {
            let alone = self.batch.only(self.index);
            alone.functions().map(drop).map(|()| alone)
        };
        let functions = self.alone.get_or_try_init(load).and_then(Batch::functions);
        functions.map(|functions| functions[0]).map_err(|error| error.within(format!("kernel {}", self.source().name)))
    }

    fn source(&self) -> &Source {
        &self.batch.sources()[self.index]
    }
}
