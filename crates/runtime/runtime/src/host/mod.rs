//! Implements the executor for the CPU back end and the simulator, which both compute in host memory.

mod backend;
mod bulk;
mod capacity;
mod memory;
mod routines;
mod scratch;

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrox_device_model::Target;
use ferrox_ir::{Callee, Space};
use ferrox_program::{Launch, Program, SequentialThunk, Slice, ThunkKind};
use smallvec::SmallVec;

pub use self::backend::HostBackend;
use self::memory::Heap;
pub use self::memory::{HostSlice, Shadow};
pub(crate) use self::routines::solve_for_gpu;
use crate::device_time::DeviceType;
use crate::executor::{Executor, Fence, Module, Requests, Stopwatch, Stream};
use crate::memory::{Account, Bindings, Charge, Memory, Region};
use crate::{Device, Error, Result};

/// Work shorter than this is not worth waking a thread for.
const QUICK: Duration = Duration::from_micros(100);

/// A device that runs programs for `target` on `backend`.
pub fn device(backend: impl HostBackend, target: Target, ordinal: usize) -> Result<Device> {
    let account = Account::new(&target.name, capacity::capacity());
    let pinned = (!target.is_host()).then(|| (pinned_account(), Heap::new(Space::Host)));
    Device::new(HostExecutor {
        backend: Arc::new(backend),
        target,
        ordinal,
        account,
        heap: Heap::new(Space::Device),
        pinned,
    })
}

/// A new account for the host memory that a GPU offloads arrays to.
pub fn pinned_account() -> Arc<Account> {
    Account::new("the host", capacity::capacity())
}

struct HostExecutor<B> {
    backend: Arc<B>,
    target: Target,
    ordinal: usize,
    account: Arc<Account>,
    heap: Arc<Heap>,
    /// A simulated GPU counts its pinned memory apart from its own.
    pinned: Option<(Arc<Account>, Arc<Heap>)>,
}

impl<B: HostBackend> Executor for HostExecutor<B> {
    fn ordinal(&self) -> usize {
        self.ordinal
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn device_type(&self) -> DeviceType {
        DeviceType::Cpu
    }

    fn account(&self) -> &Arc<Account> {
        &self.account
    }

    fn allocate(&self, charge: Charge) -> Result<Arc<dyn Memory>> {
        self.heap.allocate::<B::Shadow>(charge)
    }

    fn host_account(&self) -> Option<&Arc<Account>> {
        self.pinned.as_ref().map(|(account, _)| account)
    }

    fn allocate_on_host(&self, charge: Charge) -> Result<Arc<dyn Memory>> {
        self.pinned.as_ref().map_or(&self.heap, |(_, heap)| heap).allocate::<B::Shadow>(charge)
    }

    fn scratch_bytes(&self, thunk: &ThunkKind, threads: usize) -> usize {
        scratch::bytes(&*self.backend, thunk, threads)
    }

    fn make_room(&self) {
        self.heap.release_if_excessive(&self.account);
    }

    fn release_memory(&self) -> Result<()> {
        self.pinned.iter().for_each(|(_, heap)| heap.release());
        self.heap.release();
        Ok(())
    }

    fn load(&self, program: &Arc<Program>, requests: &Requests) -> Result<Box<dyn Module>> {
        let kernels = self.backend.load(program)?;
        // The predictions are for the target, and a simulator is far slower.
        let predicted = predicted_seconds(&program.root, &self.target).filter(|_| self.target.is_host());
        let seems_quick = predicted.is_some_and(|seconds| seconds < QUICK.as_secs_f64());
        Ok(Box::new(HostModule { backend: self.backend.clone(), kernels, branches: requests.branches, seems_quick }))
    }

    fn stream(&self) -> &dyn Stream {
        self
    }
}

impl<B: HostBackend> Stream for HostExecutor<B> {
    fn upload(&self, source: &[u8], destination: Region) -> Result<()> {
        HostSlice::<B::Shadow>::of(destination).write(source);
        Ok(())
    }

    fn download(&self, source: Region, destination: &mut [u8]) -> Result<()> {
        HostSlice::<B::Shadow>::of(source).read(destination)
    }

    fn copy(&self, source: Region, destination: Region) -> Result<()> {
        HostSlice::<B::Shadow>::of(destination).copy_from(HostSlice::of(source));
        Ok(())
    }

    fn discard(&self, memory: &dyn Memory) {
        HostSlice::<B::Shadow>::of(Region::whole(memory)).shadow.discarded();
    }

    fn written(&self, region: Region) {
        let slice = HostSlice::<B::Shadow>::of(region);
        slice.shadow.written(slice.range());
    }

    fn fence(&self) -> Result<Option<Arc<dyn Fence>>> {
        Ok(None)
    }

    fn time(&self, issue: &mut dyn FnMut() -> Result<()>) -> Result<Stopwatch> {
        let start = Instant::now();
        issue()?;
        let elapsed = start.elapsed();
        Ok(Box::new(move || Ok(elapsed)))
    }
}

struct HostModule<B: HostBackend> {
    backend: Arc<B>,
    kernels: B::Kernels,
    /// If so, one execution's time says nothing about the next.
    branches: bool,
    /// Decides until an execution has been timed.
    seems_quick: bool,
}

/// `None` if any thunk's time is hard to tell.
fn predicted_seconds(sequence: &SequentialThunk, target: &Target) -> Option<f64> {
    let times = sequence.thunks.iter().map(|thunk| match &thunk.kind {
        ThunkKind::Kernel(_) => thunk.info.predicted_seconds,
        ThunkKind::Call { callee: Callee::Gemm(gemm), .. } => Some(gemm.multiply_adds() / target.clock_hz),
        ThunkKind::Copy { source, .. } => Some(2.0 * source.bytes as f64 / target.bandwidth),
        ThunkKind::Sequential(body) => predicted_seconds(body, target),
        ThunkKind::Repeat { count, body } => Some(*count as f64 * predicted_seconds(body, target)?),
        _ => None,
    });
    times.sum()
}

impl<B: HostBackend> Module for HostModule<B> {
    fn is_quick(&self, previous: Option<Duration>) -> bool {
        !self.branches && previous.map_or(self.seems_quick, |time| time < QUICK)
    }

    fn launch(&self, launch: &Launch, bindings: &Bindings) -> Result<()> {
        self.backend.launch(&self.kernels, launch, &host_slices(&launch.buffers, bindings))
    }

    fn call(&self, callee: &Callee, operands: &[Slice], results: &[Slice], bindings: &Bindings) -> Result<()> {
        let [operands, results] = [operands, results].map(|slices| host_slices(slices, bindings));
        match callee {
            Callee::Gemm(gemm) => self.backend.gemm(gemm, &operands, results[0]),
            Callee::Convolution(correlation) => self.backend.convolution(correlation, &operands, &results),
            Callee::Solver(solver) => routines::solver(solver, &operands, &results),
            Callee::Fft(fft) => routines::fft(fft, &operands, &results),
            Callee::Collective(_) | Callee::Transfer(_) | Callee::DeviceIndex | Callee::Foreign(_) => {
                Err(Error::internal(format!("no back end runs the {callee}")))
            }
        }
    }
}

fn host_slices<'a, S: Shadow>(slices: &[Slice], bindings: &'a Bindings) -> SmallVec<[HostSlice<'a, S>; 8]> {
    slices.iter().map(|&slice| HostSlice::of(bindings.region(slice))).collect()
}
