//! One execution of a loaded program, from taking its memory to issuing its work.

use std::sync::mpsc::Sender;
use std::sync::{Arc, Weak};
use std::time::Instant;

use ferrox_program::Allocation;

use super::{Source, State};
use crate::device_time::Interval;
use crate::event::Issued;
use crate::handlers::{Calls, next_run_id};
use crate::memory::{Bindings, Charge, Memory};
use crate::profile::{Profiler, Recording};
use crate::run::Run;
use crate::team::Place;
use crate::timeline::{Subject, TracedRun};
use crate::{Buffer, ErrorKind, Event, HostChannels, Result, catch_panic, ffi, nsight};

/// An execution that has its memory, and waits to be issued.
pub(crate) struct Job {
    loaded: Arc<State>,
    bindings: Bindings,
    _scratch: Option<Arc<Charge>>,
    /// The arguments' events, less those known to have been issued without error.
    inputs: Vec<Event>,
    /// Arguments that lie in the wrong memory, or were donated and could not be consumed, each with its allocation.
    copies: Vec<(Arc<dyn Memory>, usize)>,
    channels: Option<Arc<dyn HostChannels>>,
    place: Option<Place>,
    traces: bool,
    interval: Option<Interval>,
    profiler: Option<Sender<Recording>>,
}

impl Job {
    /// Takes the memory of an execution, or none of it.
    pub(super) fn bind(
        loaded: &Arc<State>,
        arguments: &mut [Buffer],
        channels: Option<Arc<dyn HostChannels>>,
    ) -> Result<Self> {
        let State { device, program, sources, holders, scratch, .. } = &**loaded;
        // From a host handler this execution overtakes others, which may still need its arguments or the arena.
        let in_turn = !device.queue().is_suspended();
        let mut memories = Vec::with_capacity(sources.len());
        let mut copies = Vec::new();
        for (index, source) in sources.iter().enumerate() {
            let Allocation { bytes, space, .. } = program.allocations[index];
            let allocate = || device.allocate(space, bytes, &holders[index]);
            memories.push(match source {
                &Source::Argument { donated }
                    if arguments[index].memory().space() != space
                        || donated && !(in_turn && arguments[index].is_only_handle()) =>
                {
                    copies.push((arguments[index].memory().clone(), index));
                    allocate()?
                }
                Source::Argument { .. } => arguments[index].memory().clone(),
                Source::Constants(memory) => memory.clone(),
                Source::Arena(shared) if in_turn => {
                    let mut shared = shared.lock();
                    let memory = shared.as_ref().and_then(Weak::upgrade).map_or_else(allocate, Ok)?;
                    *shared = Some(Arc::downgrade(&memory));
                    memory
                }
                Source::Fresh | Source::Arena(_) => allocate()?,
            });
        }
        let scratch = scratch.as_ref().map(|scratch| scratch.reserve(device)).transpose()?;
        let inputs = arguments.iter().map(Buffer::ready).filter(|event| !matches!(event.poll_issued(), Some(Ok(()))));
        Ok(Self {
            loaded: loaded.clone(),
            bindings: Bindings(memories),
            _scratch: scratch,
            inputs: inputs.cloned().collect(),
            copies,
            channels,
            place: None,
            traces: device.api_trace().records_gemms(),
            interval: Interval::open(device.executor().device_type()),
            profiler: Profiler::current(),
        })
    }

    pub(super) fn at(self, place: Option<Place>) -> Self {
        Self { place, ..self }
    }

    /// Whether it can be issued without waiting for the host, another job or the device.
    pub(super) fn never_waits(&self) -> bool {
        let is_self_contained = !self.loaded.requests.uses_host && self.place.is_none() && self.inputs.is_empty();
        is_self_contained && !self.loaded.requests.has_transfers && self.may_replay() && self.profiler.is_none()
    }

    pub(super) fn memory(&self, allocation: usize) -> Arc<dyn Memory> {
        self.bindings.0[allocation].clone()
    }

    /// The host cannot count the GEMMs that run behind a branch taken on the device.
    fn may_replay(&self) -> bool {
        !(self.traces && self.loaded.requests.branches_to_gemm)
    }

    /// Connects before anything else can fail, so that the other devices hear of any failure.
    pub(super) fn take_part(mut self) -> Issued {
        if self.place.is_none() {
            return self.issue();
        }
        let issued = catch_panic(|| {
            let State { device, requests, .. } = &*self.loaded;
            self.place.iter_mut().try_for_each(|place| place.connect(device, &requests.groupings))?;
            self.issue()
        });
        issued.inspect_err(|cause| self.place.iter().for_each(|place| place.abort(cause)))
    }

    fn issue(&mut self) -> Issued {
        let interval = self.interval.take();
        let State { device, requests, module, previous_issue, .. } = &*self.loaded;
        self.inputs.iter().try_for_each(|input| device.queue().wait_issued(input))?;
        // The driver and its libraries take memory of their own, for which idle blocks may have left no room.
        module.initialize(&self.bindings).or_else(|error| match device.recover(error) {
            error if error.kind() == ErrorKind::OutOfMemory => module.initialize(&self.bindings),
            error => Err(error),
        })?;
        self.place.iter().filter(|_| !requests.groupings.is_empty()).try_for_each(Place::wait_for_initialisation)?;
        let start = Instant::now();
        let alone = || ffi::Run { id: next_run_id(), partition: 0, partitions: 1 };
        let calls = requests.handlers.start(&self.bindings, || self.place.as_ref().map_or_else(alone, Place::run))?;
        let timed = match interval {
            Some(interval) => Some((interval, device.stream().time(&mut || self.run(calls.as_ref()))?)),
            None => self.run(calls.as_ref()).map(|()| None)?,
        };
        *previous_issue.lock() = Some(start.elapsed());
        let fence = device.stream().fence()?;
        if let Some((interval, stopwatch)) = timed {
            Event::issued(Ok(fence.clone())).on_ready(move |_| interval.close(stopwatch));
        }
        if let Some(calls) = calls.filter(Calls::have_states) {
            Event::issued(Ok(fence.clone())).on_ready(move |_| drop(calls));
        }
        Ok(fence)
    }

    fn run(&self, calls: Option<&Calls>) -> Result<()> {
        let State { device, program, id, requests, module, sources, .. } = &*self.loaded;
        let _range = nsight::range(|| program.name.clone());
        let bindings = &self.bindings;
        self.copies.iter().try_for_each(|(source, allocation)| device.copy(&**source, &*bindings.0[*allocation]))?;
        for (source, memory) in sources.iter().zip(&bindings.0) {
            if let Source::Arena(_) = source {
                device.stream().discard(&**memory);
            }
        }
        let (channels, traces, may_replay) = (self.channels.as_deref(), self.traces, self.may_replay());
        let (place, joins) = (self.place.as_ref(), &requests.joins);
        let module = &**module;
        let run = Run { device, module, bindings, channels, calls, place, joins, timer: None, traces, may_replay };
        let Some(profiler) = &self.profiler else {
            let draft = device.draft().lock().clone();
            let Some(draft) = draft else { return run.sequence(&program.root.thunks) };
            let traced = TracedRun { draft: &draft, module, program: *id };
            let run = Run { timer: Some(&traced), ..run };
            return draft.whole(*id, Subject::Program(program.clone()), &mut || run.sequence(&program.root.thunks));
        };
        let recorder = module.recorder(bindings)?;
        Run { timer: Some(&*recorder), ..run }.sequence(&program.root.thunks)?;
        let (timings, device_type) = (recorder.finish()?, device.executor().device_type());
        // The profiler may have been dropped meanwhile.
        let _ = profiler.send(Recording {
            program: program.clone(),
            device: device.target().clone(),
            device_type,
            timings,
        });
        Ok(())
    }
}
