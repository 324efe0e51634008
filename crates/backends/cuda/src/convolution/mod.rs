//! Convolutions through cuDNN, which is loaded when a program first has one.

mod api;
mod plan;

use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use ferrox_ir::Correlation;
use ferrox_runtime::{Error, Result};
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use self::api::Api;
use self::plan::Plan;
use crate::background::{counted, spawn};
use crate::driver::graph::Graph;
use crate::driver::stream::Stream;
use crate::gemm::{Addresses, UNUSED_ADDRESSES};
use crate::gpu::Gpu;
use crate::plans::{HeldPlans, PlanCache};
use crate::workspace::HeldWorkspace;
use crate::{libraries, shutdown};

const CACHED_PLANS: usize = 1024;
const PLANNING_THREADS: usize = 6;

pub struct ConvolutionLibrary {
    path: Option<PathBuf>,
    api: OnceCell<Api>,
    plans: PlanCache<Correlation, Plan>,
}

/// A program's convolutions.
pub struct Convolutions {
    gpu: &'static Gpu,
    plans: HeldPlans<Correlation, Plan>,
    workspace: HeldWorkspace,
}

impl ConvolutionLibrary {
    /// Looks for the file, and does not load it.
    pub fn find() -> Self {
        let path = libraries::find(&["libcudnn.so.9".into()]);
        Self { path, api: OnceCell::new(), plans: PlanCache::new(CACHED_PLANS) }
    }

    pub fn path(&self) -> Option<PathBuf> {
        self.path.clone()
    }

    /// Finds the plan, or waits for the thread that is making it.
    fn plan(&'static self, gpu: &Gpu, correlation: &Correlation) -> Result<Arc<Plan>> {
        let plan = self.plans.get(correlation, || self.make_plan(gpu, correlation));
        plan.map_err(|error| error.within(format_args!("the {correlation}")))
    }

    fn make_plan(&'static self, gpu: &Gpu, correlation: &Correlation) -> Result<Plan> {
        let _active = gpu.context.activate()?;
        let api = self.api(gpu)?;
        let _span = tracing::debug_span!("plan a convolution", %correlation).entered();
        let stream = Stream::new()?;
        shutdown::guarded(|| api.with_session(&stream, |session| Plan::new(api, session, correlation)))
    }

    fn api(&self, gpu: &Gpu) -> Result<&Api> {
        let missing = "cuDNN 9 was not found: install nvidia-cudnn-cu13, or list its directory in FERROX_LIBRARY_PATH";
        let path = self.path.as_ref().ok_or_else(|| Error::unavailable(missing))?;
        let load = || tracing::debug_span!("load cuDNN").in_scope(|| shutdown::guarded(|| Api::load(path, gpu.driver)));
        self.api.get_or_try_init(load)
    }
}

impl Convolutions {
    /// Starts to plan them, and does not wait.
    pub fn request(gpu: &'static Gpu, correlations: Vec<Correlation>) -> Result<Self> {
        let plans = HeldPlans::new(correlations.iter().cloned());
        let (threads, queue) = (correlations.len().min(PLANNING_THREADS), Arc::new(Mutex::new(correlations)));
        for _ in 0..threads {
            let queue = queue.clone();
            let pending = std::iter::from_fn(move || queue.lock().pop());
            spawn("ferrox-plan", move || {
                pending.for_each(|correlation| drop(gpu.convolutions.plan(gpu, &correlation)))
            })?;
        }
        Ok(Self { gpu, plans, workspace: HeldWorkspace::default() })
    }

    /// The context must be active, here and in [`Self::capture`].
    pub fn run(&self, correlation: &Correlation, addresses: Addresses) -> Result<()> {
        self.plan(correlation)?.issue(&self.gpu.stream, addresses, self.workspace()?)
    }

    pub fn capture(&self, correlation: &Correlation, addresses: Addresses) -> Result<Graph> {
        let (plan, workspace) = (self.plan(correlation)?, self.workspace()?);
        Graph::capture(&mut Stream::new()?, |stream| plan.issue(stream, addresses, workspace))
    }

    /// Has the library load the plans' kernels. See [`Calls::wait`](crate::calls::Calls::wait).
    pub fn preload(&self) {
        let preload = |correlation| {
            let (_active, plan) = (self.gpu.context.activate()?, self.plan(correlation)?);
            let (addresses, workspace) = UNUSED_ADDRESSES;
            Graph::capture(&mut Stream::new()?, |stream| plan.issue(stream, addresses, workspace))
        };
        let queue = Mutex::new(self.plans.keys());
        let work = || std::iter::from_fn(|| queue.lock().next()).for_each(|correlation| drop(preload(correlation)));
        thread::scope(|scope| {
            for _ in 0..self.plans.keys().take(PLANNING_THREADS).count() {
                let _ = thread::Builder::new().name("ferrox-plan".into()).spawn_scoped(scope, counted(work));
            }
        });
    }

    /// Waits for all the plans, and gives the address of a workspace that suits them.
    pub fn workspace(&self) -> Result<u64> {
        let needs = self.plans.keys().map(|correlation| self.plan(correlation).map(Plan::workspace_bytes));
        self.workspace.address(self.gpu, "cuDNN", needs)
    }

    fn plan(&self, correlation: &Correlation) -> Result<&Plan> {
        self.plans.get(correlation, || self.gpu.convolutions.plan(self.gpu, correlation))
    }
}
