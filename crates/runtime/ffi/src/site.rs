//! A foreign call of a loaded program, and what the runtime lends its handlers.

use std::any::Any;
use std::ffi::CStr;
use std::ptr;
use std::sync::Arc;

use ferrox_ir::{Convention, Foreign};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::abi::{CAN_BE_CAPTURED, Stage};
use crate::frame::{self, Template};
use crate::state::Slot;
use crate::{Code, Error, Function, Result, RunState, Stages, Target, gate, untyped};

/// What a handler can ask for during one call.
#[derive(Clone, Copy)]
pub struct Environment<'a> {
    /// A `CUstream`, or `None` on the host.
    pub stream: Option<usize>,
    pub ordinal: usize,
    /// `None` while a graph is captured, since that will serve many executions.
    pub run: Option<Run>,
    /// Gives that many bytes of the device's memory, for work that is issued from now on.
    pub allocate: &'a (dyn Fn(usize) -> Result<Scratch> + Sync),
}

/// One execution of a program, as one of its devices sees it.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    /// The same on all its devices in this process.
    pub id: i64,
    pub partition: usize,
    pub partitions: usize,
}

/// Device memory, which is released when `owner` is dropped.
pub struct Scratch {
    pub address: u64,
    pub owner: Arc<dyn Any + Send + Sync>,
}

pub struct Site {
    /// First, since its deleter may need all the rest.
    pub(crate) instantiated: Slot,
    /// What handlers have allocated and not yet freed, by the address that they were given.
    pub(crate) scratch: Mutex<FxHashMap<u64, Scratch>>,
    call: Foreign,
    /// For each declared operand and result, whether it has memory.
    is_stored: Vec<bool>,
    template: Template,
    traits: u32,
    target: Arc<Target>,
}

/// What a frame's context points to.
pub struct Context<'a> {
    pub site: &'a Site,
    pub state: &'a RunState,
    pub environment: Environment<'a>,
}

impl Context<'_> {
    pub fn run(&self) -> Result<Run> {
        self.environment.run.ok_or_else(|| Error::unready("a handler that asks about its execution cannot be captured"))
    }
}

impl Site {
    /// `target` is what [`find`](crate::find) gave for the call. Its instantiate stage is yet to be run.
    pub fn new(call: &Foreign, target: Arc<Target>) -> Result<Self> {
        let own_traits = match target.function {
            // SAFETY: it was registered as typed.
            Function::Typed(stages) => unsafe { frame::traits(stages.execute) }?,
            Function::Untyped(_) | Function::Callback(_) => 0,
        };
        let template = match &call.convention {
            Convention::Typed(attributes) => Template::new(&call.declared, attributes)?,
            Convention::Untyped { .. } => Template::new(&call.declared, &Default::default())?,
        };
        let arrays = call.declared.operands.iter().chain(&call.declared.results);
        let is_stored = arrays.map(|ty| call.stored(ty).is_some()).collect();
        let (instantiated, scratch, traits) = (Slot::default(), Mutex::default(), target.traits | own_traits);
        Ok(Self { instantiated, scratch, call: call.clone(), is_stored, template, traits, target })
    }

    /// Whether there is a handler for the stage.
    pub fn has(&self, stage: Stage) -> bool {
        match self.target.function {
            Function::Typed(stages) => stages.at(stage).is_some(),
            Function::Untyped(_) | Function::Callback(_) => stage == Stage::Execute,
        }
    }

    /// A graph outlives the execution that it was captured in, and so cannot hold what uses a [`RunState`].
    pub fn can_be_captured(&self) -> bool {
        self.traits & CAN_BE_CAPTURED != 0 && !self.has(Stage::Prepare) && !self.has(Stage::Initialize)
    }

    /// Calls the stage's handler, if there is one.
    ///
    /// # Safety
    /// `addresses` must hold the types of the callee's signature, on the device of `environment`, which must be of the
    /// target's platform. To instantiate, it is empty.
    pub unsafe fn call(
        &self,
        stage: Stage,
        addresses: &[u64],
        state: &RunState,
        environment: Environment,
    ) -> Result<()> {
        let mut given = addresses.iter().copied();
        let address = |&is_stored: &bool| if is_stored { given.next().unwrap_or(0) } else { 0 };
        let addresses: SmallVec<[u64; 8]> = self.is_stored.iter().map(address).collect();
        let stream = environment.stream.map(ptr::with_exposed_provenance_mut);
        match self.target.function {
            Function::Typed(stages) => stages.at(stage).map_or(Ok(()), |handler| {
                // SAFETY: the caller's promise.
                unsafe { self.template.call(handler, stage, &addresses, &Context { site: self, state, environment }) }
            }),
            _ if stage != Stage::Execute => Ok(()),
            Function::Untyped(function) => {
                // SAFETY: the caller's promise.
                gate::enter(|| unsafe { untyped::call(function, &self.call, &addresses, stream) })
            }
            Function::Callback(callback) => gate::enter(|| {
                // SAFETY: the caller's promise, and the one that `Callback` states.
                let message = unsafe {
                    let message = callback(stream.unwrap_or_default(), environment.ordinal as i32, addresses.as_ptr());
                    (!message.is_null()).then(|| CStr::from_ptr(message))
                };
                message.map_or(Ok(()), |message| Err(Error::new(Code::UNKNOWN, message.to_bytes())))
            }),
        }
    }
}

impl Stages {
    fn at(&self, stage: Stage) -> Option<crate::Handler> {
        match stage {
            Stage::Instantiate => self.instantiate,
            Stage::Prepare => self.prepare,
            Stage::Initialize => self.initialize,
            Stage::Execute => Some(self.execute),
        }
    }
}
