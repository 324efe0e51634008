//! A card, with everything that its programs share.

use std::sync::Arc;

use ferrox_device_model::Target;
use ferrox_ir::Library;
use ferrox_runtime::Result;
use once_cell::sync::OnceCell;

use crate::background::spawn;
use crate::builtins::Builtins;
use crate::collectives::Lane;
use crate::completion::Completions;
use crate::convolution::ConvolutionLibrary;
use crate::copy_engine::CopyStreams;
use crate::driver::stream::Stream;
use crate::driver::{self, Card, Version};
use crate::fft::FftLibrary;
use crate::gemm::GemmLibrary;
use crate::kernels::KernelCache;
use crate::memory::Allocator;
use crate::offload::Offload;
use crate::solver::SolverLibrary;
use crate::tracer::Log;
use crate::transfer::Transfers;
use crate::workspace::SharedWorkspace;
use crate::{Context, libraries, shutdown};

/// It is never dropped, so memory and events refer to it without counting.
pub struct Gpu {
    pub driver: Version,
    pub target: Target,
    /// Programs, and every release of memory, are ordered by this one stream.
    pub stream: Stream,
    pub copies: CopyStreams,
    pub allocator: Allocator,
    pub transfers: Transfers,
    pub offload: Offload,
    pub completions: Completions,
    pub kernels: KernelCache,
    pub gemms: GemmLibrary,
    pub convolutions: ConvolutionLibrary,
    pub ffts: FftLibrary,
    pub solvers: SolverLibrary,
    pub workspace: SharedWorkspace,
    pub lane: OnceCell<Lane>,
    pub log: OnceCell<Log>,
    builtins: OnceCell<Builtins>,
    /// Last, so that it outlives the rest if starting fails.
    pub context: Arc<Context>,
}

impl Gpu {
    pub fn start(ordinal: usize) -> Result<&'static Self> {
        let driver = driver::start()?;
        let gemm_library = libraries::find_cublas_lt(driver);
        let (convolutions, ffts, solvers) =
            (ConvolutionLibrary::find(), FftLibrary::find(driver), SolverLibrary::find(driver));
        let paths = [
            (Library::Gemm, gemm_library.clone()),
            (Library::Convolution, convolutions.path()),
            (Library::Fft, ffts.path()),
            (Library::Solver, solvers.path()),
        ];
        let libraries = paths.into_iter().filter_map(|(library, path)| path.and(Some(library)));
        let target = Card::get(ordinal)?.target(libraries.collect())?;
        let context = Context::create(ordinal)?;
        let _active = context.activate()?;
        let gpu: &'static Self = Box::leak(Box::new(Self {
            driver,
            stream: Stream::new()?,
            copies: CopyStreams::new()?,
            allocator: Allocator::new(context.card(), &target.name)?,
            transfers: Transfers::new(context.clone()),
            offload: Offload::default(),
            completions: Completions::start()?,
            kernels: KernelCache::new(&target.name, driver)?,
            target,
            gemms: GemmLibrary::new(gemm_library)?,
            convolutions,
            ffts,
            solvers,
            workspace: SharedWorkspace::default(),
            lane: OnceCell::new(),
            log: OnceCell::new(),
            builtins: OnceCell::new(),
            context: context.clone(),
        }));
        shutdown::install();
        // Each of these is slow the first time. A failure here recurs when the thing is needed.
        spawn("ferrox-warm", || drop(gpu.warm_memory()))?;
        spawn("ferrox-warm", || drop(gpu.builtins()))?;
        gpu.gemms.warm(gpu)?;
        Ok(gpu)
    }

    pub fn builtins(&self) -> Result<&Builtins> {
        self.builtins.get_or_try_init(|| Builtins::load(self))
    }

    /// `None` until there has been a collective with another card.
    pub fn used_lane(&self) -> Option<&Lane> {
        self.lane.get()
    }

    fn warm_memory(&self) -> Result<()> {
        let _active = self.context.activate()?;
        self.allocator.warm(self)?;
        self.transfers.warm()
    }
}
