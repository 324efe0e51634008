//! The compute stream, as the runtime sees it.

use std::sync::Arc;

use ferrox_runtime::Result;
use ferrox_runtime::executor::{Fence, Stopwatch, Stream};
use ferrox_runtime::memory::Region;

use crate::completion::EventFence;
use crate::driver::memory;
use crate::driver::stream::Event;
use crate::gpu::Gpu;

impl Stream for &'static Gpu {
    fn upload(&self, source: &[u8], destination: Region) -> Result<()> {
        let _active = self.context.activate()?;
        self.transfers.upload(&self.stream, source, destination.address())
    }

    fn download(&self, source: Region, destination: &mut [u8]) -> Result<()> {
        let _active = self.context.activate()?;
        self.transfers.download(&self.stream, source.address(), destination)
    }

    fn copy(&self, source: Region, destination: Region) -> Result<()> {
        let _active = self.context.activate()?;
        memory::copy(&self.stream, source.address(), destination.address(), source.bytes())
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
