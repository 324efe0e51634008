//! Fourier transforms through cuFFT, which is loaded when a program first has one.

#![expect(unsafe_code, reason = "calls cuFFT")]

mod api;
mod plan;

use std::path::PathBuf;
use std::sync::Arc;

use ferrox_ir::Fft;
use ferrox_runtime::Result;

use self::api::Functions;
use self::plan::Plan;
use crate::background::spawn;
use crate::driver::Version;
use crate::driver::graph::Graph;
use crate::driver::stream::Stream;
use crate::gpu::Gpu;
use crate::libraries::OnDemand;
use crate::plans::{HeldPlans, PlanCache};
use crate::shutdown;
use crate::workspace::HeldWorkspace;

/// Each holds its tables in the card's memory.
const CACHED_PLANS: usize = 128;

pub struct FftLibrary {
    functions: OnDemand<Functions>,
    plans: PlanCache<Fft, Plan>,
}

/// A program's transforms.
pub struct Transforms {
    gpu: &'static Gpu,
    plans: HeldPlans<Fft, Plan>,
    workspace: HeldWorkspace,
}

impl FftLibrary {
    /// Looks for the file, and does not load it.
    pub fn find(driver: Version) -> Self {
        Self { functions: OnDemand::find("cufft", driver), plans: PlanCache::new(CACHED_PLANS) }
    }

    pub fn path(&self) -> Option<PathBuf> {
        self.functions.path.clone()
    }

    /// Finds the plan, or waits for the thread that is making it.
    fn plan(&'static self, gpu: &'static Gpu, fft: &Fft) -> Result<Arc<Plan>> {
        self.plans.get(fft, || {
            let _active = gpu.context.activate()?;
            let functions = self.functions.get(Functions::load)?;
            let _span = tracing::debug_span!("plan a transform").entered();
            shutdown::guarded(|| Plan::new(gpu, functions, fft))
        })
    }
}

impl Transforms {
    /// Starts to plan them, and does not wait.
    pub fn request(gpu: &'static Gpu, ffts: Vec<Fft>) -> Result<Self> {
        let plans = HeldPlans::new(ffts.iter().cloned());
        if !ffts.is_empty() {
            spawn("ferrox-plan", move || ffts.iter().for_each(|fft| drop(gpu.ffts.plan(gpu, fft))))?;
        }
        Ok(Self { gpu, plans, workspace: HeldWorkspace::default() })
    }

    /// The context must be active, here and in [`Self::capture`].
    pub fn run(&self, fft: &Fft, addresses: [u64; 2]) -> Result<()> {
        self.plan(fft)?.issue(&self.gpu.stream, addresses, self.workspace()?)
    }

    pub fn capture(&self, fft: &Fft, addresses: [u64; 2]) -> Result<Graph> {
        let (plan, workspace) = (self.plan(fft)?, self.workspace()?);
        Graph::capture(&mut Stream::new()?, |stream| plan.issue(stream, addresses, workspace))
    }

    /// Waits for all the plans, and gives the address of a workspace that suits them.
    pub fn workspace(&self) -> Result<u64> {
        self.workspace.address(
            self.gpu,
            "cuFFT",
            self.plans.keys().map(|fft| self.plan(fft).map(Plan::workspace_bytes)),
        )
    }

    fn plan(&self, fft: &Fft) -> Result<&Plan> {
        self.plans.get(fft, || self.gpu.ffts.plan(self.gpu, fft))
    }
}
