//! Defines the traits that a back end implements to give the runtime memory, a stream and loaded code.

use std::sync::Arc;
use std::time::Duration;

use ferrox_device_model::Target;
use ferrox_ir::{Callee, Space};
use ferrox_program::{Cubin, Launch, Program, Slice, Thunk, ThunkKind};

use crate::communicator::{Communicator, Group, Underway};
use crate::device_time::DeviceType;
pub use crate::handlers::Handlers;
use crate::memory::{Account, Bindings, Charge, Memory, Region};
pub use crate::overlap::Joins;
pub use crate::prepare::Requests;
use crate::profile::{HostRecorder, Recorder};
use crate::timeline::{HostTracer, SubjectId, Tracer};
use crate::{Error, Result};

/// One device: its memory, its compute stream and the code loaded on it.
pub trait Executor: Send + Sync {
    fn ordinal(&self) -> usize;

    fn target(&self) -> &Target;

    fn device_type(&self) -> DeviceType;

    fn account(&self) -> &Arc<Account>;

    /// Memory of the size of `charge`, which may be zero. Work issued from now on may use it.
    ///
    /// Idle memory is given back first, if the device would otherwise hold more than its limit.
    fn allocate(&self, charge: Charge) -> Result<Arc<dyn Memory>>;

    /// The account of the host memory that arrays are offloaded to, unless that is the device's own.
    fn host_account(&self) -> Option<&Arc<Account>>;

    /// Like [`Self::allocate`], for a charge to [that account](Self::host_account).
    fn allocate_on_host(&self, charge: Charge) -> Result<Arc<dyn Memory>>;

    /// The most memory that a thunk's library takes by itself while it runs on `threads`. The runtime charges that to
    /// the account before an execution starts.
    fn scratch_bytes(&self, _thunk: &ThunkKind, _threads: usize) -> usize {
        0
    }

    /// After such a charge, gives idle memory back if the device would otherwise hold more than its limit.
    fn make_room(&self) {}

    /// Gives idle memory back to the system.
    fn release_memory(&self) -> Result<()>;

    /// Starts to load a program that has passed the prepare stage. It may return before the code is ready.
    fn load(&self, program: &Arc<Program>, requests: &Requests) -> Result<Box<dyn Module>>;

    /// Takes machine code for some of a program's kernels, so that loading the program need not assemble them.
    fn adopt(&self, _program: &Program, _cubin: &Cubin) {}

    fn stream(&self) -> &dyn Stream;

    /// `None` if the stream does its work as it is issued, so that its own copies wait for nothing.
    fn copy_engine(&self) -> Option<&dyn CopyEngine> {
        None
    }

    /// Makes the device current for another library's `work`, and gives that the `CUstream` if there is one.
    fn lend_stream(&self, work: &dyn Fn(Option<usize>) -> Result<()>) -> Result<()> {
        work(None)
    }

    /// Starts a timeline. The default uses the host's clock.
    fn tracer(&self) -> Result<Box<dyn Tracer>> {
        Ok(Box::new(HostTracer::start()))
    }

    /// This device's end of a group that spans cards or processes.
    fn connect(&self, _group: Group) -> Result<Arc<dyn Communicator>> {
        let name = &self.target().name;
        Err(Error::unavailable(format!(
            "a collective across processes needs GPUs and NCCL, but this is a {name} device"
        )))
    }
}

/// Gives the time that some work took on the device, once that work is done.
pub type Stopwatch = Box<dyn FnOnce() -> Result<Duration> + Send>;

/// Work is done in the order in which it is issued: at once on the host, later on a GPU.
///
/// The runtime passes regions of this executor's memory only, of matching sizes, and never empty. It orders
/// conflicting accesses itself, but may transfer other regions from several threads at once.
pub trait Stream: Send + Sync {
    /// Returns when `source` is no longer needed.
    fn upload(&self, source: &[u8], destination: Region) -> Result<()>;

    /// Returns when `destination` is filled.
    fn download(&self, source: Region, destination: &mut [u8]) -> Result<()>;

    fn copy(&self, source: Region, destination: Region) -> Result<()>;

    /// A copy to or from the host's memory, which follows the work issued so far and may run beside later work.
    fn transfer(&self, source: Region, destination: Region) -> Result<Option<Box<dyn Underway>>> {
        self.copy(source, destination).map(|()| None)
    }

    /// Says that what `memory` holds will not be read again.
    fn discard(&self, _memory: &dyn Memory) {}

    /// Says that another library has filled `region`.
    fn written(&self, _region: Region) {}

    /// Marks the end of the work issued so far, or gives `None` if work is done as it is issued.
    fn fence(&self) -> Result<Option<Arc<dyn Fence>>>;

    /// Times the work that `issue` issues.
    fn time(&self, issue: &mut dyn FnMut() -> Result<()>) -> Result<Stopwatch>;
}

/// A copy of this size takes about as long as it does to wake a thread.
pub const SMALL_COPY_BYTES: usize = 256 << 10;

/// Copies that run beside the stream and wait for none of its work. Each returns when it is done.
///
/// A source must hold a finished array, and a destination must come from [`Self::allocate_unused`].
pub trait CopyEngine: Send + Sync {
    /// False if [`Stream::upload`] would take so many bytes without waiting. That spares a tiny call a wait for the
    /// bus.
    fn is_needed_to_upload(&self, bytes: usize) -> bool;

    /// Memory that no work in the stream will touch. Unless that is forbidden, it waits for a block that is still in
    /// use once the caller is far ahead of the stream.
    fn allocate_unused(&self, space: Space, charge: Charge, may_wait: bool) -> Result<Arc<dyn Memory>>;

    fn upload(&self, source: &[u8], destination: Region) -> Result<()>;

    fn download(&self, source: Region, destination: &mut [u8]) -> Result<()>;

    /// Whether it can [send](Self::send) from this device's memory to another's, without the host.
    fn reaches(&self, source: Region, destination: Region) -> bool;

    fn send(&self, source: Region, destination: Region) -> Result<()>;
}

pub type Callback = Box<dyn FnOnce(Result<()>) + Send>;

/// A point in a stream.
pub trait Fence: Send + Sync {
    /// The outcome of the work before this point, if that work is over.
    fn poll(&self) -> Option<Result<()>>;

    fn wait(&self) -> Result<()>;

    fn on_done(self: Arc<Self>, callback: Callback);
}

/// A program's code on a device. Its methods issue work to the executor's stream.
pub trait Module: Send + Sync {
    /// Whether an execution can be issued so soon that the caller should do it, and not the stream's thread.
    /// `previous` is the time that issuing the last one took.
    fn is_quick(&self, previous: Option<Duration>) -> bool;

    /// The initialize stage, before each execution: waits for code that is still loading, and builds what is due.
    fn initialize(&self, _bindings: &Bindings) -> Result<()> {
        Ok(())
    }

    fn launch(&self, launch: &Launch, bindings: &Bindings) -> Result<()>;

    /// The slices hold the types of the callee's signature. The runtime itself does collectives, transfers, the device
    /// index, foreign calls, and what a GPU leaves to the host.
    fn call(&self, callee: &Callee, operands: &[Slice], results: &[Slice], bindings: &Bindings) -> Result<()>;

    /// Starts to time the thunks of an execution that has been initialised. The default uses the host's clock.
    fn recorder(&self, _bindings: &Bindings) -> Result<Box<dyn Recorder + '_>> {
        Ok(Box::new(HostRecorder::default()))
    }

    /// Waits for the kernels to be assembled, and gives their machine code if it is worth saving.
    fn cubins(&self) -> Result<Vec<Cubin>> {
        Ok(Vec::new())
    }

    /// Issues any number of the first of `thunks` in one step, and says how many that was.
    fn replay(&self, _thunks: &[Thunk], _bindings: &Bindings) -> Result<usize> {
        Ok(0)
    }

    /// As [`Self::replay`], while the executor's [tracer](Executor::tracer) lives. `program` is the same in every call.
    fn replay_traced(&self, _thunks: &[Thunk], _bindings: &Bindings, _program: SubjectId) -> Result<usize> {
        Ok(0)
    }
}
