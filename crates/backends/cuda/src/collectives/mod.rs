//! Collectives between cards and between processes, through NCCL.

mod api;
mod lane;

use std::sync::Arc;

use ferrox_ir::{Collective, Exchange};
use ferrox_runtime::communicator::{Communicator, Group, Underway};
use ferrox_runtime::memory::Region;
use ferrox_runtime::{Error, Result};
use parking_lot::Mutex;

pub use self::api::find as find_nccl;
use self::api::{Handle, Nccl};
pub use self::lane::Lane;
use crate::driver::memory;
use crate::driver::stream::Stream;
use crate::gpu::Gpu;
use crate::stream::Beside;

/// One card's end of a group. Clones share it.
#[derive(Clone)]
pub struct Link {
    gpu: &'static Gpu,
    lane: &'static Lane,
    group: Arc<Group>,
    /// Empty once aborted.
    handle: Arc<Mutex<Option<Handle>>>,
}

impl Link {
    pub fn connect(gpu: &'static Gpu, group: Group) -> Result<Self> {
        let _span = tracing::debug_span!("connect").entered();
        let _active = gpu.context.activate()?;
        let start = || {
            let nccl = Nccl::get()?;
            let id = group.broadcast(|| Ok(nccl.unique_id()?.into()))?;
            let id = id.try_into().map_err(|_| Error::internal("a communicator's id has the wrong size"))?;
            Ok((Lane::of(gpu)?, nccl.connect(id, group.rank(), group.size())?))
        };
        let (lane, handle) = start().map_err(|error| group.leave(&error))?;
        let handle = Arc::new(Mutex::new(Some(handle)));
        let link = Self { gpu, lane, group: Arc::new(group), handle };
        lane.add(link.clone());
        link.wait_until_ready().inspect_err(|error| lane.stop(error))?;
        Ok(link)
    }

    fn with_handle<T>(&self, call: impl FnOnce(&mut Handle) -> Result<T>) -> Result<T> {
        self.handle.lock().as_mut().map_or_else(|| Err(Error::unavailable("the communicator was aborted")), call)
    }

    fn wait_until_ready(&self) -> Result<()> {
        self.group.wait_for(|| Ok(self.with_handle(Handle::is_ready)?.then_some(())))
    }

    fn issue(&self, collective: &Collective, operands: &[Region], results: &[Region], stream: &Stream) -> Result<()> {
        if matches!(&collective.exchange, Exchange::Fetch(sources) if sources[self.group.rank()].is_none()) {
            results.iter().try_for_each(|result| memory::clear(stream, result.address(), result.bytes()))?;
        }
        let [operands, results] =
            [operands, results].map(|regions| regions.iter().map(|region| region.address()).collect::<Vec<_>>());
        self.with_handle(|handle| handle.issue(collective, &operands, &results, stream))
            .map_err(|error| self.group.fail(&error))?;
        self.wait_until_ready()
    }

    fn close(&self) -> Result<()> {
        let _active = self.gpu.context.activate()?;
        let handle = self.handle.lock().take();
        handle.map_or(Ok(()), Handle::abort)
    }
}

impl Communicator for Link {
    fn exchange(
        &self,
        collective: &Collective,
        operands: &[Region],
        results: &[Region],
    ) -> Result<Option<Box<dyn Underway>>> {
        let _active = self.gpu.context.activate()?;
        let done = self.lane.run(self, |stream| self.issue(collective, operands, results, stream))?;
        Ok(Some(Box::new(Beside { gpu: self.gpu, done })))
    }

    fn abort(&self, cause: &Error) {
        self.lane.stop(&self.group.leave(cause));
    }
}
