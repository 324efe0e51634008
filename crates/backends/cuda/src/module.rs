//! A program on the card.

use std::env;
use std::sync::Arc;
use std::time::Duration;

use ferrox_ir::Callee;
use ferrox_program::{Cubin, Launch, Program, Slice, Thunk};
use ferrox_runtime::Result;
use ferrox_runtime::executor::{Module, Requests};
use ferrox_runtime::memory::Bindings;
use ferrox_runtime::profile::Recorder;
use ferrox_runtime::timeline::SubjectId;
use parking_lot::Mutex;

use crate::calls::addresses;
use crate::code::Code;
use crate::driver::code::Arguments;
use crate::gpu::Gpu;
use crate::graph::Graphs;
use crate::recorder::{GpuRecorder, TimedGraphs};
use crate::tracer::{GraphStamps, Log};

/// Issuing takes longer than this only where it fills the driver's queue, or waits for the card.
const QUICK: Duration = Duration::from_millis(1);

pub struct GpuModule {
    /// Absent under `FERROX_GRAPHS=0`. Before `code`, since graphs refer to its kernels.
    graphs: Option<Mutex<Graphs>>,
    timed: Mutex<Option<TimedGraphs>>,
    /// The graphs with a timeline's stamps in them.
    traced: Mutex<Graphs>,
    code: Code,
    branches: bool,
    /// If not, a loop or branch may be left to the host.
    captures_all_calls: bool,
}

impl GpuModule {
    pub fn load(gpu: &'static Gpu, program: &Arc<Program>, requests: &Requests) -> Result<Self> {
        let code = Code::request(gpu, program, requests)?;
        let captures_all_calls = requests.callees.iter().all(Callee::can_be_captured);
        let graphs = env::var_os("FERROX_GRAPHS").is_none_or(|setting| setting != "0").then(Mutex::default);
        Ok(Self {
            graphs,
            timed: Mutex::default(),
            traced: Mutex::default(),
            code,
            branches: requests.branches,
            captures_all_calls,
        })
    }
}

impl Module for GpuModule {
    fn is_quick(&self, previous: Option<Duration>) -> bool {
        let on_card = |graphs: &Mutex<Graphs>| graphs.try_lock().is_some_and(|graphs| graphs.branch_on_card());
        let never_waits = || !self.branches || self.captures_all_calls && self.graphs.as_ref().is_some_and(on_card);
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

    fn call(&self, callee: &Callee, operands: &[Slice], results: &[Slice], bindings: &Bindings) -> Result<()> {
        let _active = self.code.gpu.context.activate()?;
        self.code.calls.run(callee, &addresses(operands.iter().chain(results), bindings))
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

    fn replay_traced(&self, thunks: &[Thunk], bindings: &Bindings, program: SubjectId) -> Result<usize> {
        if self.graphs.is_none() {
            return Ok(0);
        }
        let (_active, mut graphs) = (self.code.gpu.context.activate()?, self.traced.lock());
        graphs.build_timed(&self.code, bindings, &GraphStamps { log: Log::of(self.code.gpu)?, program });
        graphs.replay(&self.code, thunks, bindings)
    }
}

impl Drop for GpuModule {
    fn drop(&mut self) {
        let _active = self.code.gpu.context.activate();
        self.graphs = None;
        *self.timed.get_mut() = None;
        *self.traced.get_mut() = Graphs::default();
    }
}
