//! GEMMs through cuBLASLt.

mod api;
mod plan;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use ferrox_ir::{ElementType, Gemm, Precision};
use ferrox_runtime::{Error, Result};
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use self::api::Api;
pub use self::plan::Plan;
use crate::background::spawn;
use crate::driver::graph::Graph;
use crate::driver::stream::Stream;
use crate::gpu::Gpu;
use crate::memory::Block;
use crate::plans::PlanCache;
use crate::shutdown;

/// What NVIDIA recommends for Hopper. GEMMs run one at a time, so one workspace serves them all.
const WORKSPACE_BYTES: usize = 32 << 20;
const CACHED_PLANS: usize = 4096;

/// The left operand, the right one and the result.
pub type Addresses = [u64; 3];

/// The arrays and the workspace of a graph that never runs.
pub const UNUSED_ADDRESSES: (Addresses, u64) = ([1 << 40, 2 << 40, 3 << 40], 4 << 40);

pub struct GemmLibrary {
    path: Option<PathBuf>,
    api: OnceCell<Api>,
    plans: PlanCache<Gemm, Plan>,
    workspace: OnceLock<Block>,
    capturing: Mutex<Stream>,
}

impl GemmLibrary {
    pub fn new(path: Option<PathBuf>) -> Result<Self> {
        let capturing = Mutex::new(Stream::new()?);
        Ok(Self {
            path,
            api: OnceCell::new(),
            plans: PlanCache::new(CACHED_PLANS),
            workspace: OnceLock::new(),
            capturing,
        })
    }

    /// Starts to load the library, which takes tens of milliseconds, and its tables, which it reads for its first plan.
    pub fn warm(&'static self, gpu: &'static Gpu) -> Result<()> {
        let gemm = Gemm {
            batch: 1,
            m: 512,
            n: 512,
            k: 512,
            transpose_lhs: false,
            transpose_rhs: false,
            operands: [ElementType::F32; 2],
            result: ElementType::F32,
            precision: Precision::Default,
            ragged: None,
        };
        spawn("ferrox-warm", move || drop(self.plan(gpu, &gemm).inspect(|_| shutdown::install())))
    }

    /// Finds the plan, or waits for the thread that is making it.
    pub fn plan(&'static self, gpu: &Gpu, gemm: &Gemm) -> Result<Arc<Plan>> {
        self.plans
            .get(gemm, || self.make_plan(gpu, gemm))
            .map_err(|error| error.within(format_args!("the product {gemm}")))
    }

    pub fn run(&self, gpu: &'static Gpu, plan: &Plan, addresses: Addresses) -> Result<()> {
        plan.issue(&gpu.stream, addresses, self.workspace(gpu, plan)?)
    }

    pub fn capture(&self, gpu: &'static Gpu, plan: &Plan, addresses: Addresses) -> Result<Graph> {
        self.capture_at(plan, addresses, self.workspace(gpu, plan)?)
    }

    /// Has the library load the plan's kernel. See [`Calls::wait`](crate::calls::Calls::wait).
    pub fn preload(&self, plan: &Plan) {
        let (addresses, workspace) = UNUSED_ADDRESSES;
        let _ = self.capture_at(plan, addresses, workspace);
    }

    fn capture_at(&self, plan: &Plan, addresses: Addresses, workspace: u64) -> Result<Graph> {
        Graph::capture(&mut self.capturing.lock(), |stream| plan.issue(stream, addresses, workspace))
    }

    fn make_plan(&'static self, gpu: &Gpu, gemm: &Gemm) -> Result<Plan> {
        let _active = gpu.context.activate()?;
        let api = self.api()?;
        let _span = tracing::debug_span!("plan a GEMM", %gemm).entered();
        // Before Ampere there is no TF32 to ask for.
        let precision = if gpu.target.has_tensor_cores() { gemm.precision } else { Precision::Highest };
        shutdown::guarded(|| Plan::new(api, &Gemm { precision, ..*gemm }, WORKSPACE_BYTES))
    }

    fn api(&self) -> Result<&Api> {
        let missing = "cuBLASLt was not found: install nvidia-cublas, or list its directory in FERROX_LIBRARY_PATH";
        let path = self.path.as_ref().ok_or_else(|| Error::unavailable(missing))?;
        let load = || tracing::debug_span!("load cuBLASLt").in_scope(|| shutdown::guarded(|| Api::load(path)));
        self.api.get_or_try_init(load)
    }

    fn workspace(&self, gpu: &'static Gpu, plan: &Plan) -> Result<u64> {
        if plan.workspace_bytes() > 0 && self.workspace.get().is_none() {
            let block = Block::new(gpu, WORKSPACE_BYTES).map_err(|error| error.within("cuBLASLt's workspace"))?;
            self.workspace.get_or_init(|| block);
        }
        Ok(self.workspace.get().map_or(0, Block::address))
    }
}
