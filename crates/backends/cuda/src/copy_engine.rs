//! Copies to and from the card in streams of their own, which wait for no kernel and no collective.

use std::any::Any;
use std::sync::Arc;

use ferrox_ir::Space;
use ferrox_runtime::Result;
use ferrox_runtime::executor::{CopyEngine, SMALL_COPY_BYTES};
use ferrox_runtime::memory::{Charge, Memory, Region};

use crate::driver::memory;
use crate::driver::stream::Stream;
use crate::gpu::Gpu;
use crate::memory::Block;
use crate::offload::HostBlock;

pub struct CopyStreams {
    pub to_card: Stream,
    from_card: Stream,
    /// For small arrays in any direction, so that a loss does not wait for the chunks of a checkpoint.
    small: Stream,
}

impl CopyStreams {
    pub fn new() -> Result<Self> {
        Ok(Self { to_card: Stream::new()?, from_card: Stream::new()?, small: Stream::new()? })
    }

    fn unless_small<'a>(&'a self, stream: &'a Stream, region: Region) -> &'a Stream {
        if region.bytes() <= SMALL_COPY_BYTES { &self.small } else { stream }
    }
}

impl CopyEngine for &'static Gpu {
    fn is_needed_to_upload(&self, bytes: usize) -> bool {
        !self.context.activate().is_ok_and(|_active| self.transfers.can_enqueue(bytes))
    }

    fn allocate_unused(&self, space: Space, charge: Charge, may_wait: bool) -> Result<Arc<dyn Memory>> {
        let _active = self.context.activate()?;
        Ok(match space {
            Space::Device => Arc::new(Block::unused(self, charge, may_wait)?),
            Space::Host => Arc::new(self.offload.allocate_unused(self, charge, may_wait)?),
        })
    }

    fn upload(&self, source: &[u8], destination: Region) -> Result<()> {
        let _active = self.context.activate()?;
        if let Some(block) = HostBlock::of(destination) {
            return block.write(destination.offset(), source);
        }
        let stream = self.copies.unless_small(&self.copies.to_card, destination);
        // Even after a failure, since the memory is about to be released.
        self.transfers.upload_in_chunks(stream, source, destination.address()).and(stream.catch_up())
    }

    fn download(&self, source: Region, destination: &mut [u8]) -> Result<()> {
        let _active = self.context.activate()?;
        if let Some(block) = HostBlock::of(source) {
            return block.read(source.offset(), destination);
        }
        let stream = self.copies.unless_small(&self.copies.from_card, source);
        self.transfers.download_in_chunks(stream, source.address(), destination)
    }

    fn reaches(&self, source: Region, destination: Region) -> bool {
        card_of(source).and(card_of(destination)).is_some_and(|receiver| receiver.allocator.opens_to(receiver, self))
    }

    fn send(&self, source: Region, destination: Region) -> Result<()> {
        let _active = self.context.activate()?;
        let (receiver, stream) =
            (card_of(destination).unwrap_or(self), self.copies.unless_small(&self.copies.from_card, source));
        let ends = [(source.address(), &*self.context), (destination.address(), &*receiver.context)];
        memory::copy_between(stream, ends, source.bytes()).and(stream.catch_up())
    }
}

/// `None` for memory that is on the host, or that another library has lent.
fn card_of(region: Region) -> Option<&'static Gpu> {
    (region.memory() as &dyn Any).downcast_ref().map(Block::gpu)
}
