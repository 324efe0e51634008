//! A program's library calls: their plans, and which library runs each callee.

use ferrox_ir::{Callee, Gemm};
use ferrox_program::Slice;
use ferrox_runtime::executor::Requests;
use ferrox_runtime::memory::Bindings;
use ferrox_runtime::{Error, Result};
use smallvec::SmallVec;

use crate::background::spawn;
use crate::convolution::Convolutions;
use crate::driver::graph::Graph;
use crate::fft::Transforms;
use crate::foreign::ForeignCalls;
use crate::gemm::Plan;
use crate::gpu::Gpu;
use crate::plans::HeldPlans;

/// Where a call's operands are on the card, and then its results.
pub type Addresses = SmallVec<[u64; 4]>;

pub fn addresses<'a>(slices: impl IntoIterator<Item = &'a Slice>, bindings: &Bindings) -> Addresses {
    slices.into_iter().map(|&slice| bindings.region(slice).address()).collect()
}

pub struct Calls {
    gpu: &'static Gpu,
    gemms: HeldPlans<Gemm, Plan>,
    convolutions: Convolutions,
    transforms: Transforms,
    foreign: ForeignCalls,
}

impl Calls {
    /// Starts to load the libraries and to make the plans, and does not wait.
    pub fn request(gpu: &'static Gpu, requests: &Requests) -> Result<Self> {
        let (mut gemms, mut convolutions, mut ffts, mut has_solvers) = (Vec::new(), Vec::new(), Vec::new(), false);
        for callee in requests.callees.iter().filter(|callee| callee.library().is_some()).cloned() {
            match callee {
                Callee::Gemm(gemm) => gemms.push(gemm),
                Callee::Convolution(correlation) => convolutions.push(correlation),
                Callee::Fft(fft) => ffts.push(fft),
                _ => has_solvers = true,
            }
        }
        let (convolutions, transforms) = (Convolutions::request(gpu, convolutions)?, Transforms::request(gpu, ffts)?);
        let foreign = ForeignCalls::new(requests.handlers.clone());
        let calls = Self { gpu, gemms: HeldPlans::new(gemms.iter().copied()), convolutions, transforms, foreign };
        if !gemms.is_empty() {
            spawn("ferrox-plan", move || gemms.iter().for_each(|gemm| drop(gpu.gemms.plan(gpu, gemm))))?;
        }
        if has_solvers {
            spawn("ferrox-plan", move || gpu.solvers.warm(gpu))?;
        }
        Ok(calls)
    }

    /// Waits for the plans of the calls that can be captured, and loads their kernels while the program's own are being
    /// assembled. A library loads a kernel when it is first issued, so each is issued to a graph that never runs.
    ///
    /// Only an execution may do that. A capture makes `torch.cuda.synchronize()` fail, so none may be under way while
    /// the user has no work in flight.
    pub fn wait(&self) -> Result<()> {
        let _active = self.gpu.context.activate()?;
        self.gemms.keys().try_for_each(|gemm| self.gemm_plan(gemm).map(|plan| self.gpu.gemms.preload(plan)))?;
        self.convolutions.preload();
        self.convolutions.workspace().and(self.transforms.workspace()).map(drop)
    }

    /// Issues the call to the compute stream. The context must be active, here and in [`Self::capture`].
    pub fn run(&self, callee: &Callee, addresses: &[u64]) -> Result<()> {
        let gpu = self.gpu;
        match callee {
            Callee::Gemm(gemm) => gpu.gemms.run(gpu, self.gemm_plan(gemm)?, exactly(addresses)?),
            Callee::Convolution(correlation) => self.convolutions.run(correlation, exactly(addresses)?),
            Callee::Fft(fft) => self.transforms.run(fft, exactly(addresses)?),
            Callee::Solver(solver) => gpu.solvers.run(gpu, solver, addresses),
            _ => Err(Error::internal(format!("no shared library runs the {callee}"))),
        }
    }

    /// A graph that makes the call, which must be one that [can be captured](Callee::can_be_captured).
    pub fn capture(&self, callee: &Callee, addresses: &[u64]) -> Result<Graph> {
        match callee {
            Callee::Gemm(gemm) => self.gpu.gemms.capture(self.gpu, self.gemm_plan(gemm)?, exactly(addresses)?),
            Callee::Convolution(correlation) => self.convolutions.capture(correlation, exactly(addresses)?),
            Callee::Fft(fft) => self.transforms.capture(fft, exactly(addresses)?),
            Callee::Foreign(call) => self.foreign.capture(self.gpu, call, addresses),
            _ => Err(Error::internal(format!("the {callee} cannot be part of a graph"))),
        }
    }

    fn gemm_plan(&self, gemm: &Gemm) -> Result<&Plan> {
        self.gemms.get(gemm, || self.gpu.gemms.plan(self.gpu, gemm))
    }
}

fn exactly<const N: usize>(addresses: &[u64]) -> Result<[u64; N]> {
    addresses.try_into().map_err(|_| Error::internal(format!("a call of {N} buffers was given {}", addresses.len())))
}
