//! Records the time that each thunk of an execution takes. `ferrox-profile` makes reports of the recordings.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Instant;

use ferrox_device_model::Target;
use ferrox_program::{Program, Thunk, ThunkKind};
use rustc_hash::FxHashMap;

use crate::Result;
use crate::device_time::DeviceType;
use crate::memory::Bindings;

/// Every call of a thunk counts towards its total, but only this many keep their place in time.
pub const SPANS_PER_THUNK: usize = 32;

thread_local! {
    static INNERMOST: RefCell<Option<Sender<Recording>>> = const { RefCell::new(None) };
}

/// One execution, step by step.
pub struct Recording {
    pub program: Arc<Program>,
    pub device: Target,
    pub device_type: DeviceType,
    pub timings: Timings,
}

/// By the id of each timed thunk that ran.
pub type Timings = FxHashMap<usize, Timing>;

#[derive(Clone, Debug, Default)]
pub struct Timing {
    pub calls: u64,
    pub seconds: f64,
    /// The first calls.
    pub spans: Vec<Span>,
}

/// One call, on a clock that runs only while a timed thunk does.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub start: f64,
    pub seconds: f64,
}

/// Times the thunks of one execution, and stands in for its module's replay.
pub trait Timer {
    /// Times the work that `issue` issues for `thunk`.
    fn time(&self, thunk: &Thunk, issue: &mut dyn FnMut() -> Result<()>) -> Result<()>;

    /// As [`Module::replay`](crate::executor::Module::replay), with every step timed.
    fn replay(&self, _thunks: &[Thunk], _bindings: &Bindings) -> Result<usize> {
        Ok(0)
    }

    /// Whether it can time a call that runs beside the stream. If not, the stream waits for each such call at once.
    fn allows_overlap(&self) -> bool {
        false
    }
}

/// A timer that keeps the sums of a profile.
pub trait Recorder: Timer {
    /// Waits for the work.
    fn finish(self: Box<Self>) -> Result<Timings>;
}

/// Whether a thunk is one step of work on the device, and not control flow or a call to the host.
pub fn is_timed(thunk: &Thunk) -> bool {
    thunk.children().is_empty() && !matches!(thunk.kind, ThunkKind::HostSend { .. } | ThunkKind::HostRecv { .. })
}

/// While this is a thread's innermost profiler, the executions that the thread submits are recorded.
#[must_use]
pub struct Profiler {
    recordings: Receiver<Recording>,
    scope: Scope,
}

struct Scope {
    outer: Option<Sender<Recording>>,
    thread_bound: PhantomData<*const ()>,
}

impl Profiler {
    pub fn start() -> Self {
        let (sender, recordings) = mpsc::channel();
        Self { recordings, scope: Scope { outer: INNERMOST.replace(Some(sender)), thread_bound: PhantomData } }
    }

    /// Waits for the executions, and gives those that succeeded.
    pub fn finish(self) -> Vec<Recording> {
        drop(self.scope);
        self.recordings.iter().collect()
    }

    pub(crate) fn current() -> Option<Sender<Recording>> {
        INNERMOST.try_with(|sender| sender.borrow().clone()).ok()?
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        // The thread may be ending.
        let _ = INNERMOST.try_with(|sender| sender.replace(self.outer.take()));
    }
}

/// For a back end whose work is done when it has been issued.
#[derive(Default)]
pub(crate) struct HostRecorder(RefCell<(f64, Timings)>);

impl Timer for HostRecorder {
    fn time(&self, thunk: &Thunk, issue: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let start = Instant::now();
        issue()?;
        let seconds = start.elapsed().as_secs_f64();
        let (clock, timings) = &mut *self.0.borrow_mut();
        let timing = timings.entry(thunk.info.id).or_default();
        if timing.spans.len() < SPANS_PER_THUNK {
            timing.spans.push(Span { start: *clock, seconds });
        }
        timing.calls += 1;
        timing.seconds += seconds;
        *clock += seconds;
        Ok(())
    }
}

impl Recorder for HostRecorder {
    fn finish(self: Box<Self>) -> Result<Timings> {
        Ok(self.0.into_inner().1)
    }
}
