//! The compute stream, as the runtime sees it.

use std::sync::Arc;

use ferrox_runtime::Result;
use ferrox_runtime::communicator::Underway;
use ferrox_runtime::executor::{Fence, Stopwatch, Stream};
use ferrox_runtime::memory::Region;

use crate::completion::EventFence;
use crate::driver::memory;
use crate::driver::stream::Event;
use crate::gpu::Gpu;
use crate::offload::HostBlock;

/// Work in another of the card's streams.
pub struct Beside {
    pub gpu: &'static Gpu,
    pub done: Event,
}

impl Stream for &'static Gpu {
    fn upload(&self, source: &[u8], destination: Region) -> Result<()> {
        let _active = self.context.activate()?;
        match HostBlock::of(destination) {
            Some(block) => block.write(destination.offset(), source),
            None => self.transfers.upload(&self.stream, source, destination.address()),
        }
    }

    fn download(&self, source: Region, destination: &mut [u8]) -> Result<()> {
        let _active = self.context.activate()?;
        match HostBlock::of(source) {
            Some(block) => self.stream.synchronize().and_then(|()| block.read(source.offset(), destination)),
            None => self.transfers.download(&self.stream, source.address(), destination),
        }
    }

    fn copy(&self, source: Region, destination: Region) -> Result<()> {
        let _active = self.context.activate()?;
        let is_on_card = HostBlock::of(source).or(HostBlock::of(destination)).is_none();
        let copy = if is_on_card { memory::copy } else { memory::copy_across };
        copy(&self.stream, source.address(), destination.address(), source.bytes())
    }

    fn transfer(&self, source: Region, destination: Region) -> Result<Option<Box<dyn Underway>>> {
        self.offload.transfer(self, source, destination).map(Some)
    }

    fn fence(&self) -> Result<Option<Arc<dyn Fence>>> {
        Ok(Some(Arc::new(EventFence::record(self)?)))
    }

    fn time(&self, issue: &mut dyn FnMut() -> Result<()>) -> Result<Stopwatch> {
        let gpu: &'static Gpu = self;
        // Each mark activates by itself, because `issue` may call foreign code.
        let mark = || {
            let _active = gpu.context.activate()?;
            let event = Event::with_timing()?;
            gpu.stream.record(&event).map(|()| event)
        };
        let start = mark()?;
        issue()?;
        let end = mark()?;
        Ok(Box::new(move || {
            let _active = gpu.context.activate()?;
            end.since(&start)
        }))
    }
}

impl Underway for Beside {
    fn join(self: Box<Self>) -> Result<()> {
        let Self { gpu, done } = *self;
        let _active = gpu.context.activate()?;
        let joined = gpu.stream.wait(&done);
        drop(done);
        joined
    }
}
