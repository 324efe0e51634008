//! Profiled executions, which replay graphs of their own.

use std::cell::RefCell;

use ferrox_program::Thunk;
use ferrox_runtime::Result;
use ferrox_runtime::memory::Bindings;
use ferrox_runtime::profile::{Recorder, Timer, Timings};
use parking_lot::Mutex;

use crate::clock::Clock;
use crate::code::Code;
use crate::graph::Graphs;

/// A program's graphs with the clock's kernels in them.
pub struct TimedGraphs {
    /// Before the clock, since they refer to its kernels.
    graphs: Graphs,
    clock: Clock,
}

/// Takes the graphs from `home` for one execution, and puts them back if that succeeds.
pub struct GpuRecorder<'a> {
    code: &'a Code,
    home: &'a Mutex<Option<TimedGraphs>>,
    timed: RefCell<TimedGraphs>,
}

impl<'a> GpuRecorder<'a> {
    pub fn start(code: &'a Code, home: &'a Mutex<Option<TimedGraphs>>, bindings: &Bindings) -> Result<Self> {
        let _active = code.gpu.context.activate()?;
        let kept = home.lock().take();
        let mut timed = match kept {
            Some(timed) => timed,
            None => TimedGraphs { graphs: Graphs::default(), clock: Clock::new(code.gpu, &code.program)? },
        };
        timed.graphs.build_timed(code, bindings, &timed.clock);
        timed.clock.reset()?;
        Ok(Self { code, home, timed: RefCell::new(timed) })
    }
}

impl Timer for GpuRecorder<'_> {
    fn time(&self, thunk: &Thunk, issue: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let _active = self.code.gpu.context.activate()?;
        self.timed.borrow().clock.time_in_stream(thunk, issue)
    }

    fn replay(&self, thunks: &[Thunk], bindings: &Bindings) -> Result<usize> {
        self.timed.borrow_mut().graphs.replay(self.code, thunks, bindings)
    }
}

impl Recorder for GpuRecorder<'_> {
    fn finish(self: Box<Self>) -> Result<Timings> {
        let _active = self.code.gpu.context.activate()?;
        let mut timed = self.timed.into_inner();
        let timings = timed.clock.read()?;
        *self.home.lock() = Some(timed);
        Ok(timings)
    }
}
