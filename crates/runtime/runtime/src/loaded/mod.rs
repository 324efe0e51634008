//! [`LoadedProgram`] is a program whose kernels and constants are on a device, so that it can be executed many times.

mod job;
mod scratch;

use std::sync::{Arc, Weak};
use std::time::Duration;

use ferrox_ir::Literal;
use ferrox_program::{AllocationKind, Cubin, Program};
use parking_lot::Mutex;

use self::job::Job;
use self::scratch::Scratch;
use crate::executor::{Module, Requests};
use crate::memory::{Holder, Memory};
use crate::prepare::prepare;
use crate::team::Place;
use crate::timeline::SubjectId;
use crate::{Buffer, Device, Error, ErrorKind, Event, HostChannels, Result};

/// Constants up to this size in all are gathered on the host, and go to the device in one transfer.
const GATHERED_CONSTANT_BYTES: usize = 1 << 20;

/// A program on a device. Clones share it, and any thread may execute it.
#[derive(Clone)]
pub struct LoadedProgram(Arc<State>);

struct State {
    device: Device,
    program: Arc<Program>,
    /// What timelines call it.
    id: SubjectId,
    requests: Requests,
    module: Box<dyn Module>,
    sources: Vec<Source>,
    holders: Vec<Holder>,
    scratch: Option<Scratch>,
    result_bytes: usize,
    previous_issue: Mutex<Option<Duration>>,
}

/// Where an allocation's memory comes from.
enum Source {
    Argument {
        donated: bool,
    },
    Fresh,
    Constants(Arc<dyn Memory>),
    /// Executions run one at a time, so those that wait in the queue share an arena.
    Arena(Mutex<Option<Weak<dyn Memory>>>),
}

pub struct Execution {
    pub results: Vec<Buffer>,
    /// The event that each result also has.
    pub done: Event,
}

impl LoadedProgram {
    pub(crate) fn new(device: Device, mut program: Arc<Program>) -> Result<Self> {
        let (wanted, present) = (&program.target, device.target());
        if wanted.architecture != present.architecture {
            let message = format!("{} was compiled for {}, not for {}", program.name, wanted.name, present.name);
            return Err(Error::invalid_argument(message));
        }
        let requests = prepare(&device, &mut program)?;
        let module = device.executor().load(&program, &requests)?;
        let holders = Holder::of_allocations(&program);
        let sources = program.allocations.iter().zip(&holders).map(|(allocation, holder)| {
            Ok(match &allocation.kind {
                &AllocationKind::Parameter { donated } => Source::Argument { donated },
                AllocationKind::Result => Source::Fresh,
                AllocationKind::Constants(literals) => {
                    let fill = |write: &dyn Fn(usize, &[u8]) -> _| upload(allocation.bytes, literals, write);
                    Source::Constants(device.filled((allocation.space, allocation.bytes), holder, fill)?.0)
                }
                AllocationKind::Arena => Source::Arena(Mutex::default()),
            })
        });
        let sources = sources.collect::<Result<_>>()?;
        let result_bytes = program.results.iter().map(|result| result.ty.bytes()).fold(0, usize::saturating_add);
        let (scratch, previous_issue) = (Scratch::of(&device, &program), Mutex::default());
        Ok(Self(Arc::new(State {
            device,
            program,
            id: SubjectId::new(),
            requests,
            module,
            sources,
            holders,
            scratch,
            result_bytes,
            previous_issue,
        })))
    }

    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub fn program(&self) -> &Arc<Program> {
        &self.0.program
    }

    /// The kernels' machine code, on a device whose assembler is slow. Waits for it.
    pub fn cubins(&self) -> Result<Vec<Cubin>> {
        self.0.module.cubins()
    }

    /// Starts an execution, and returns without waiting for it. Only wrong arguments and a lack of memory are
    /// reported here; any other error comes through the results.
    ///
    /// On success `arguments` is left empty, and otherwise untouched. The program overwrites a donated argument if it
    /// is given the only handle to it, and a copy if not: keep a clone of an argument that must survive.
    pub fn execute(&self, arguments: &mut Vec<Buffer>, channels: Option<Arc<dyn HostChannels>>) -> Result<Execution> {
        let State { device, requests, module, previous_issue, .. } = &*self.0;
        self.require_one_device()?;
        let place = if requests.groupings.is_empty() { None } else { Place::alone(device) };
        let job = self.job(arguments, channels, place)?;
        arguments.clear();
        let quick = job.never_waits() && module.is_quick(*previous_issue.lock());
        Ok(self.submit(job, quick))
    }

    pub fn require_one_device(&self) -> Result<()> {
        match self.program().devices() {
            1 => Ok(()),
            devices => Err(Error::invalid_argument(format!(
                "{} is partitioned over {devices} devices, and such a program runs only through JAX",
                self.program().name
            ))),
        }
    }

    /// Does all that can refuse an execution, or keep its caller waiting.
    pub(crate) fn job(
        &self,
        arguments: &mut [Buffer],
        channels: Option<Arc<dyn HostChannels>>,
        place: Option<Place>,
    ) -> Result<Job> {
        self.check(arguments)?;
        self.device().queue().wait_for_room(self.0.result_bytes);
        let bound = Job::bind(&self.0, arguments, channels.clone()).or_else(|error| {
            // A donated array that was being downloaded could not be overwritten, and needed memory for a copy.
            match error.kind() == ErrorKind::OutOfMemory && self.device().copies().drain() {
                true => Job::bind(&self.0, arguments, channels),
                false => Err(error),
            }
        });
        // By now, the results that did fit are idle.
        bound.map(|job| job.at(place)).map_err(|error| self.device().recover(error))
    }

    pub(crate) fn submit(&self, job: Job, quick: bool) -> Execution {
        let State { device, program, .. } = &*self.0;
        let memories: Vec<_> = program.results.iter().map(|result| job.memory(result.allocation)).collect();
        let done = device.queue().submit(quick, move || job.take_part());
        let results = program.results.iter().zip(memories);
        let results =
            results.map(|(result, memory)| Buffer::new(device.clone(), result.ty.clone(), memory, done.clone()));
        Execution { results: results.collect(), done }
    }

    fn check(&self, arguments: &[Buffer]) -> Result<()> {
        let Program { name, parameters, .. } = &**self.program();
        let refuse = |message: String| Err(Error::invalid_argument(message));
        if arguments.len() != parameters.len() {
            return refuse(format!("{name} takes {} arguments, but got {}", parameters.len(), arguments.len()));
        }
        for (index, (argument, ty)) in arguments.iter().zip(parameters).enumerate() {
            if argument.ty() != ty {
                return refuse(format!("argument {index} of {name} must be {ty}, but is {}", argument.ty()));
            }
            if argument.device() != self.device() {
                return refuse(format!("argument {index} of {name} is on another device"));
            }
        }
        Ok(())
    }
}

fn upload(bytes: usize, literals: &[(usize, Literal)], write: &dyn Fn(usize, &[u8]) -> Result<()>) -> Result<()> {
    if bytes > GATHERED_CONSTANT_BYTES {
        return literals.iter().try_for_each(|(offset, literal)| write(*offset, literal.bytes()));
    }
    let mut gathered = vec![0; bytes];
    for (offset, literal) in literals {
        gathered[*offset..][..literal.bytes().len()].copy_from_slice(literal.bytes());
    }
    write(0, &gathered)
}
