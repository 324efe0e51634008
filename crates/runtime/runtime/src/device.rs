//! [`Device`] is the handle through which callers upload arrays and load programs. It pairs a back end's executor with
//! the queue that orders its work.

use std::sync::Arc;

use ferrox_device_model::Target;
use ferrox_ir::{Space, TensorType};
use ferrox_program::{Cubin, Program};
use parking_lot::Mutex;

use crate::copies::Copies;
use crate::device_time::DeviceType;
use crate::executor::{Executor, Stream};
use crate::memory::{Account, Charge, Holder, Memory};
use crate::queue::{self, Queue};
use crate::timeline::Draft;
use crate::trace::ApiTrace;
use crate::{Buffer, Error, ErrorKind, LoadedProgram, MemoryStats, Result, catch_panic};

/// An executor with its queue and API trace. Clones share them, and any thread may use them.
#[derive(Clone)]
pub struct Device(Arc<State>);

struct State {
    executor: Box<dyn Executor>,
    queue: Queue,
    copies: Copies,
    trace: ApiTrace,
    /// The timeline that is being recorded.
    draft: Mutex<Option<Arc<Draft>>>,
}

impl Device {
    pub fn new(executor: impl Executor + 'static) -> Result<Self> {
        let queue = Queue::new(executor.device_type() == DeviceType::Cpu)?;
        let executor = Box::new(executor);
        let (copies, trace, draft) = Default::default();
        Ok(Self(Arc::new(State { executor, queue, copies, trace, draft })))
    }

    pub fn ordinal(&self) -> usize {
        self.executor().ordinal()
    }

    pub fn target(&self) -> &Target {
        self.executor().target()
    }

    pub fn memory_stats(&self) -> MemoryStats {
        self.account().stats()
    }

    /// Waits for the work submitted so far, which may hold memory, and gives all that is idle back to the system.
    pub fn release_memory(&self) -> Result<()> {
        self.drain();
        self.executor().release_memory()
    }

    /// Calls are recorded as they are issued, so [synchronize](Self::synchronize) before extracting them.
    pub fn api_trace(&self) -> &ApiTrace {
        &self.0.trace
    }

    /// Waits for all the work submitted so far.
    pub fn synchronize(&self) -> Result<()> {
        self.copies().drain();
        let device = self.clone();
        self.queue().submit(true, move || device.stream().fence()).wait()
    }

    /// Copies an array to the device. `bytes` is not needed after the call.
    pub fn upload(&self, ty: TensorType, bytes: &[u8]) -> Result<Buffer> {
        self.upload_to(Space::Device, ty, bytes)
    }

    /// Like [`Self::upload`], to either of the device's memories.
    pub fn upload_to(&self, space: Space, ty: TensorType, bytes: &[u8]) -> Result<Buffer> {
        if !ty.is_within_limits() || bytes.len() != ty.bytes() {
            return Err(Error::invalid_argument(format!("{} bytes do not make a {ty}", bytes.len())));
        }
        let (memory, ready) =
            self.filled((space, bytes.len()), &Holder::Upload(ty.clone()), |write| write(0, bytes))?;
        Ok(Buffer::new(self.clone(), ty, memory, ready))
    }

    /// Checks a program and starts to load it. A failure to load its code may surface only when it is executed.
    pub fn load(&self, program: Arc<Program>) -> Result<LoadedProgram> {
        catch_panic(|| LoadedProgram::new(self.clone(), program))
    }

    /// Offers what [`LoadedProgram::cubins`] gave for `program`, before that is loaded.
    pub fn adopt(&self, program: &Program, cubins: &[Cubin]) {
        cubins.iter().for_each(|cubin| self.executor().adopt(program, cubin));
    }

    pub fn account(&self) -> &Arc<Account> {
        self.executor().account()
    }

    /// Where the device has one memory, that serves for both spaces.
    pub(crate) fn allocate(&self, space: Space, bytes: usize, holder: &Holder) -> Result<Arc<dyn Memory>> {
        let executor = self.executor();
        match executor.host_account().filter(|_| space == Space::Host) {
            Some(account) => self.admit(account, bytes, holder, |charge| executor.allocate_on_host(charge)),
            None => self.admit(self.account(), bytes, holder, |charge| executor.allocate(charge)),
        }
    }

    /// Memory that a [copy](crate::copies) may fill at once, whatever the stream is doing.
    pub(crate) fn allocate_unused(&self, space: Space, bytes: usize, holder: &Holder) -> Result<Arc<dyn Memory>> {
        let Some(engine) = self.engine() else { return self.allocate(space, bytes, holder) };
        let account = self.executor().host_account().filter(|_| space == Space::Host).unwrap_or(self.account());
        self.admit(account, bytes, holder, |charge| engine.allocate_unused(space, charge, queue::may_wait()))
    }

    /// Counts memory that a library will take by itself.
    pub(crate) fn reserve(&self, bytes: usize, holder: &Holder) -> Result<Charge> {
        let charge = self.admit(self.account(), bytes, holder, Ok)?;
        self.executor().make_room();
        Ok(charge)
    }

    /// Charges `account` and calls `take` for the memory. It makes a second attempt if waiting may help.
    pub(crate) fn admit<T>(
        &self,
        account: &Arc<Account>,
        bytes: usize,
        holder: &Holder,
        take: impl Fn(Charge) -> Result<T>,
    ) -> Result<T> {
        let attempt = || account.admit(bytes, holder.clone(), &take);
        let memory = attempt().or_else(|error| {
            // A caller that runs ahead has dropped arrays which waiting jobs and copies still hold.
            if error.kind() != ErrorKind::OutOfMemory || bytes > account.limit() {
                return Err(error);
            }
            self.drain();
            attempt()
        });
        memory.map_err(|error| self.recover(account.explain(error, bytes, holder)))
    }

    /// After a lack of memory, whatever is idle goes back to the system, where the next request may find it.
    pub(crate) fn recover(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::OutOfMemory {
            let _ = self.executor().release_memory();
        }
        error
    }

    /// Waits until the jobs and copies submitted so far hold no memory, unless one of them may wait for this thread.
    pub(crate) fn drain(&self) {
        self.queue().drain();
        self.copies().drain();
    }

    pub(crate) fn copies(&self) -> &Copies {
        &self.0.copies
    }

    pub(crate) fn draft(&self) -> &Mutex<Option<Arc<Draft>>> {
        &self.0.draft
    }

    pub(crate) fn executor(&self) -> &dyn Executor {
        &*self.0.executor
    }

    pub(crate) fn stream(&self) -> &dyn Stream {
        self.executor().stream()
    }

    pub(crate) fn queue(&self) -> &Queue {
        &self.0.queue
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
