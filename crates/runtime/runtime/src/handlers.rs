//! Runs a program's foreign calls: finds their handlers when it is loaded, and takes them through their stages.

#![expect(unsafe_code, reason = "calls other libraries' handlers")]

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use ferrox_ffi::{self as ffi, Code, Environment, Function, Platform, RunState, Scratch, Site, Stage};
use ferrox_ir::{Callee, Foreign, Space};
use ferrox_program::{Program, SequentialThunk, Slice, Thunk, ThunkInfo, ThunkKind};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::device_time::DeviceType;
use crate::memory::{Bindings, Holder, Memory};
use crate::{Device, Error, ErrorKind, Result, catch_panic};

/// What handlers are told of the execution when they are instantiated, before there is one.
const NO_RUN: ffi::Run = ffi::Run { id: 0, partition: 0, partitions: 1 };

/// The foreign calls of a program on one device. Clones share them.
#[derive(Clone, Default)]
pub struct Handlers(Option<Arc<Sites>>);

struct Sites {
    by_call: FxHashMap<Foreign, Arc<Site>>,
    /// By the thunk's id.
    by_thunk: FxHashMap<usize, Arc<Site>>,
    /// The thunks with stages before each execution, in the program's order.
    staged: Vec<Thunk>,
    device: Device,
}

/// The foreign calls of one execution. It must last until the device has done their work, for it owns their states.
pub(crate) struct Calls {
    /// By the thunk's id.
    states: FxHashMap<usize, RunState>,
    sites: Arc<Sites>,
    run: ffi::Run,
}

/// A number for an execution, which no other in the process has.
pub(crate) fn next_run_id() -> i64 {
    static NEXT: AtomicI64 = AtomicI64::new(NO_RUN.id + 1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Handlers {
    /// Instantiates the calls of a program that has been checked, and marks in it those that a graph can hold.
    pub(crate) fn load(device: &Device, program: &mut Arc<Program>) -> Result<Self> {
        let mut has_calls = false;
        program.root.for_all(&mut |thunk| has_calls |= matches!(thunk.kind.callee(), Some(Callee::Foreign(_))));
        if !has_calls {
            return Ok(Self(None));
        }
        let (by_call, by_thunk, staged) = Default::default();
        let mut sites = Sites { by_call, by_thunk, staged, device: device.clone() };
        sites.add(&mut Arc::make_mut(program).root, &mut FxHashMap::default())?;
        Ok(Self(Some(Arc::new(sites))))
    }

    /// Runs the stages that precede an execution. `None` if the program has no foreign call.
    pub(crate) fn start(&self, bindings: &Bindings, run: impl FnOnce() -> ffi::Run) -> Result<Option<Calls>> {
        let Some(sites) = &self.0 else { return Ok(None) };
        let states = sites.staged.iter().map(|thunk| (thunk.info.id, RunState::default())).collect();
        let calls = Calls { states, sites: sites.clone(), run: run() };
        for stage in [Stage::Prepare, Stage::Initialize] {
            sites.staged.iter().try_for_each(|thunk| calls.stage(stage, thunk, bindings))?;
        }
        Ok(Some(calls))
    }

    /// Has a call's handler issue its work to a stream that is being captured. The graph will use the memory that
    /// `allocate` gives at each launch, however soon the handler frees it.
    ///
    /// # Safety
    /// `addresses` must hold the types of the call's signature, on the card that `stream` belongs to.
    pub unsafe fn capture(
        &self,
        call: &Foreign,
        addresses: &[u64],
        stream: usize,
        allocate: &(dyn Fn(usize) -> Result<Arc<dyn Memory>> + Sync),
    ) -> Result<()> {
        let found = self.0.as_ref().and_then(|sites| Some((&sites.device, sites.by_call.get(call)?)));
        let (device, site) = found.ok_or_else(|| Error::internal(format!("{:?} was not loaded", call.name)))?;
        let (allocate, ordinal) = (&|bytes| scratch(|| allocate(bytes)), device.ordinal());
        let environment = Environment { stream: Some(stream), ordinal, run: None, allocate };
        // SAFETY: the caller's promise.
        let capture = || unsafe { site.call(Stage::Execute, addresses, &RunState::default(), environment) };
        device.queue().suspend(|| capture().map_err(from_handler))
    }
}

impl Sites {
    /// `made` has the site of each call as the program gave it, whatever that said of capturing.
    fn add(&mut self, sequence: &mut SequentialThunk, made: &mut FxHashMap<Foreign, Arc<Site>>) -> Result<()> {
        for thunk in &mut sequence.thunks {
            if let ThunkKind::Call { callee: Callee::Foreign(call), .. } = &mut thunk.kind {
                let site = match made.get(call) {
                    Some(site) => site.clone(),
                    None => self.instantiate(call).map_err(|error| error.within(subject(call, &thunk.info)))?,
                };
                made.insert(call.clone(), site.clone());
                call.can_be_captured = site.can_be_captured();
                self.by_call.insert(call.clone(), site.clone());
                if site.has(Stage::Prepare) || site.has(Stage::Initialize) {
                    self.staged.push(thunk.clone());
                }
                self.by_thunk.insert(thunk.info.id, site);
            }
            thunk.children_mut().into_iter().try_for_each(|child| self.add(child, made))?;
        }
        Ok(())
    }

    fn instantiate(&self, call: &Foreign) -> Result<Arc<Site>> {
        let site = Site::new(call, self.find(call)?).map_err(from_handler)?;
        // SAFETY: this stage takes no addresses.
        unsafe { self.call(&site, Stage::Instantiate, &[], &RunState::default(), NO_RUN) }?;
        Ok(Arc::new(site))
    }

    /// The simulator runs programs for a GPU in the host's memory. So a handler for CUDA would be given addresses that no
    /// card has, and an untyped one for the host, which checks nothing, might be given a call that was meant for CUDA.
    fn find(&self, call: &Foreign) -> Result<Arc<ffi::Target>> {
        let is_gpu = self.device.executor().device_type() == DeviceType::Gpu;
        let target = ffi::find(if is_gpu { Platform::Cuda } else { Platform::Host }, call).map_err(from_handler)?;
        if !is_gpu && !self.device.target().is_host() && matches!(target.function, Function::Untyped(_)) {
            return Err(Error::new(ErrorKind::Unimplemented, "the simulator runs no handler of api_version=0"));
        }
        Ok(target)
    }

    /// # Safety
    /// As for [`Site::call`].
    unsafe fn call(&self, site: &Site, stage: Stage, addresses: &[u64], state: &RunState, run: ffi::Run) -> Result<()> {
        if !site.has(stage) {
            return Ok(());
        }
        let (device, ordinal) = (&self.device, self.device.ordinal());
        // A handler's own thread must not wait for the queue, which waits for it.
        let allocate =
            &|bytes| scratch(|| device.queue().suspend(|| device.allocate(Space::Device, bytes, &Holder::Workspace)));
        device.executor().lend_stream(&|stream| {
            let stream = stream.filter(|_| matches!(stage, Stage::Initialize | Stage::Execute));
            // SAFETY: the caller's promise.
            unsafe { site.call(stage, addresses, state, Environment { stream, ordinal, run: Some(run), allocate }) }
                .map_err(from_handler)
        })
    }
}

impl Calls {
    /// Whether a handler may have made a state, which the work that it has issued may use.
    pub fn have_states(&self) -> bool {
        !self.states.is_empty() || self.sites.by_call.values().any(|site| site.has(Stage::Instantiate))
    }

    pub fn execute(&self, thunk: &Thunk, results: &[Slice], bindings: &Bindings) -> Result<()> {
        self.stage(Stage::Execute, thunk, bindings)?;
        results.iter().for_each(|&result| self.sites.device.stream().written(bindings.region(result)));
        Ok(())
    }

    fn stage(&self, stage: Stage, thunk: &Thunk, bindings: &Bindings) -> Result<()> {
        let (ThunkKind::Call { callee: Callee::Foreign(call), operands, results }, Some(site)) =
            (&thunk.kind, self.sites.by_thunk.get(&thunk.info.id))
        else {
            return Err(Error::internal(format!("thunk {} is no foreign call", thunk.info.id)));
        };
        let addresses: SmallVec<[u64; 8]> =
            operands.iter().chain(results).map(|&slice| bindings.region(slice).address()).collect();
        let none = RunState::default();
        let state = self.states.get(&thunk.info.id).unwrap_or(&none);
        // SAFETY: the program has been checked, so its slices hold the types of the signature.
        let run = || unsafe { self.sites.call(site, stage, &addresses, state, self.run) };
        // A handler may be Python, and run programs of its own.
        self.sites.device.queue().suspend(run).map_err(|error| error.within(subject(call, &thunk.info)))
    }
}

fn subject(call: &Foreign, info: &ThunkInfo) -> String {
    let place = info.location.as_ref().map(|location| format!(" at {location}")).unwrap_or_default();
    format!("the custom call {:?}{place}", call.name)
}

/// No panic may unwind into a handler.
fn scratch(allocate: impl FnOnce() -> Result<Arc<dyn Memory>>) -> ffi::Result<Scratch> {
    let memory = catch_panic(allocate).map_err(|error| ffi::Error::new(Code::RESOURCE_EXHAUSTED, error.message()))?;
    Ok(Scratch { address: memory.address(), owner: memory })
}

fn from_handler(error: ffi::Error) -> Error {
    let kind = match error.code {
        Code::INVALID_ARGUMENT => ErrorKind::InvalidArgument,
        Code::RESOURCE_EXHAUSTED => ErrorKind::OutOfMemory,
        Code::FAILED_PRECONDITION | Code::NOT_FOUND => ErrorKind::Unavailable,
        Code::UNIMPLEMENTED => ErrorKind::Unimplemented,
        Code::INTERNAL => ErrorKind::DeviceFault,
        _ => ErrorKind::Callback,
    };
    Error::new(kind, error.to_string())
}
