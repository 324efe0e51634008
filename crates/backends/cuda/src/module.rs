//! A program on the card.

use std::env;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ferrox_ir::Routine;
use ferrox_program::{Cubin, Gemm, Launch, Program, Slice, Thunk};
use ferrox_runtime::Result;
use ferrox_runtime::executor::{Joins, Module, Requests};
use ferrox_runtime::memory::Bindings;
use ferrox_runtime::profile::Recorder;
use parking_lot::Mutex;

use crate::convolution::Convolutions;
use crate::driver::code::{Arguments, Grid};
use crate::executor::{Gpu, spawn};
use crate::gemm::Plan;
use crate::graph::Graphs;
use crate::kernels::Kernel;
use crate::plans::HeldPlans;
use crate::recorder::{GpuRecorder, TimedGraphs};

/// Issuing takes longer than this only where it fills the driver's queue, or waits for the card.
const QUICK: Duration = Duration::from_millis(1);

pub struct GpuModule {
    /// Absent under `FERROX_GRAPHS=0`. Before `code`, since graphs refer to its kernels.
    graphs: Option<Mutex<Graphs>>,
    timed: Mutex<Option<TimedGraphs>>,
    code: Code,
    branches: bool,
    /// If so, a loop or branch may be left to the host.
    calls_routines: bool,
}

/// What a program's thunks run, directly or in a graph.
pub struct Code {
    pub gpu: &'static Gpu,
    pub program: Arc<Program>,
    pub convolutions: Convolutions,
    pub joins: Joins,
    kernels: Vec<Arc<Kernel>>,
    plans: HeldPlans<Gemm, Plan>,
    loaded: OnceLock<()>,
}

impl GpuModule {
    /// Starts to assemble the kernels and to plan the products, and waits for neither.
    pub fn load(gpu: &'static Gpu, program: &Arc<Program>, requests: &Requests) -> Result<Self> {
        let convolutions = Convolutions::request(gpu, &requests.routines)?;
        let kernels = gpu.kernels.request(gpu, &program.kernels)?;
        if !requests.gemms.is_empty() {
            let gemms = requests.gemms.clone();
            spawn("ferrox-plan", move || gemms.iter().for_each(|gemm| drop(gpu.gemms.plan(gpu, gemm))))?;
        }
        let mut routines = requests.routines.clone();
        routines.retain(|routine| !matches!(routine, Routine::Convolution(_)));
        let calls_routines = !routines.is_empty();
        if calls_routines {
            spawn("ferrox-plan", move || routines.iter().for_each(|routine| gpu.routines.warm(gpu, routine)))?;
        }
        let plans = HeldPlans::new(requests.gemms.iter().copied());
        let (program, joins) = (program.clone(), requests.joins.clone());
        let code = Code { gpu, program, convolutions, joins, kernels, plans, loaded: OnceLock::new() };
        let graphs = env::var_os("FERROX_GRAPHS").is_none_or(|setting| setting != "0").then(Mutex::default);
        Ok(Self { graphs, timed: Mutex::default(), code, branches: requests.branches, calls_routines })
    }
}

impl Module for GpuModule {
    fn is_quick(&self, previous: Option<Duration>) -> bool {
        let on_card = |graphs: &Mutex<Graphs>| graphs.try_lock().is_some_and(|graphs| graphs.branch_on_card());
        let never_waits = || !self.branches || !self.calls_routines && self.graphs.as_ref().is_some_and(on_card);
        previous.is_some_and(|time| time < QUICK) && never_waits()
    }

    fn initialize(&self, bindings: &Bindings) -> Result<()> {
        self.code.wait()?;
        self.graphs.iter().try_for_each(|graphs| graphs.lock().build_due(&self.code, bindings))
    }

    fn launch(&self, launch: &Launch, bindings: &Bindings) -> Result<()> {
        let gpu = self.code.gpu;
        let buffers = launch.buffers.iter().map(|&slice| bindings.region(slice).address());
        let arguments: Arguments = buffers.chain(launch.scalars.iter().map(|&scalar| scalar as u64)).collect();
        let _active = gpu.context.activate()?;
        self.code.grid(launch)?.launch(&gpu.stream, &arguments)
    }

    fn gemm(&self, gemm: &Gemm, slices: [Slice; 3], bindings: &Bindings) -> Result<()> {
        let gpu = self.code.gpu;
        let _active = gpu.context.activate()?;
        gpu.gemms.run(gpu, self.code.plan(gemm)?, slices.map(|slice| bindings.region(slice).address()))
    }

    fn routine(&self, routine: &Routine, operands: &[Slice], results: &[Slice], bindings: &Bindings) -> Result<()> {
        let gpu = self.code.gpu;
        let [operands, results] = [operands, results]
            .map(|slices| slices.iter().map(|&slice| bindings.region(slice).address()).collect::<Vec<_>>());
        let _active = gpu.context.activate()?;
        match routine {
            Routine::Convolution(correlation) => {
                self.code.convolutions.run(correlation, [operands[0], operands[1], results[0]])
            }
            _ => gpu.routines.run(gpu, routine, &operands, &results),
        }
    }

    fn recorder(&self, bindings: &Bindings) -> Result<Box<dyn Recorder + '_>> {
        Ok(Box::new(GpuRecorder::start(&self.code, &self.timed, bindings)?))
    }

    fn cubins(&self) -> Result<Vec<Cubin>> {
        self.code.gpu.kernels.cubins(self.code.gpu, &self.code.kernels)
    }

    fn replay(&self, thunks: &[Thunk], bindings: &Bindings) -> Result<usize> {
        self.graphs.as_ref().map_or(Ok(0), |graphs| graphs.lock().replay(&self.code, thunks, bindings))
    }
}

impl Drop for GpuModule {
    fn drop(&mut self) {
        let _active = self.code.gpu.context.activate();
        self.graphs = None;
        *self.timed.get_mut() = None;
    }
}

impl Code {
    pub fn grid(&self, launch: &Launch) -> Result<Grid> {
        let function = self.kernels[launch.kernel].function()?;
        Ok(Grid { function, blocks: launch.blocks, threads: self.program.kernels[launch.kernel].ir.threads })
    }

    pub fn plan(&self, gemm: &Gemm) -> Result<&Plan> {
        self.plans.get(gemm, || self.gpu.gemms.plan(self.gpu, gemm))
    }

    /// Loads in flight take room in the first-level cache. Left to itself the driver gives that room to shared memory,
    /// for blocks that a small launch does not have, and a stream of weights then runs at half the speed.
    fn keep_caches(&self) -> Result<()> {
        const SHARED_PERCENT: i32 = 25;
        const MOST_SHARED_BYTES: usize = 32 << 10;

        let blocks = self.program.most_blocks();
        let _active = self.gpu.context.activate()?;
        for ((kernel, compiled), blocks) in self.kernels.iter().zip(&self.program.kernels).zip(blocks) {
            // The driver keeps 1 KiB for each block.
            let each = compiled.ir.shared_bytes() + 1024;
            if (blocks as usize).div_ceil(self.gpu.target.processors) * each <= MOST_SHARED_BYTES {
                kernel.function()?.prefer_shared_memory(SHARED_PERCENT)?;
            }
        }
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        if self.loaded.get().is_none() {
            let _span = tracing::debug_span!("wait for code").entered();
            self.kernels.iter().try_for_each(|kernel| kernel.function().map(drop))?;
            self.keep_caches()?;
            self.plans.keys().try_for_each(|gemm| self.plan(gemm).map(drop))?;
            self.convolutions.workspace()?;
            self.loaded.get_or_init(|| ());
        }
        Ok(())
    }
}
