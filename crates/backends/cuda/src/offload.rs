//! Arrays in the host's pinned memory, and the streams that copy them while the card computes.

use std::any::Any;
use std::sync::Arc;

use ferrox_ir::Space;
use ferrox_runtime::communicator::Underway;
use ferrox_runtime::memory::{Account, Charge, FreeList, Memory, Region};
use ferrox_runtime::{ErrorKind, Result, host};
use once_cell::sync::OnceCell;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::driver::log_failure;
use crate::driver::memory::{self, Pinned};
use crate::driver::stream::{Event, Stream};
use crate::gpu::Gpu;
use crate::stream::Beside;
use crate::tracer::timed_in;
use crate::transfer::copy_on_host;

/// The driver pins whole pages.
const PAGE_BYTES: usize = 4096;

pub struct Offload {
    pub account: Arc<Account>,
    /// To pin memory is far slower than to copy it, and to free it waits for the card, so dropped blocks are kept.
    idle: Mutex<IdleBlocks>,
    /// To the card and to the host. The bus carries both at once.
    streams: OnceCell<[Stream; 2]>,
}

#[derive(Default)]
struct IdleBlocks {
    addresses: FreeList,
    blocks: FxHashMap<u64, Pinned>,
}

/// Like a block on the card, it is dropped once the compute stream has been made to wait for its last use.
pub struct HostBlock {
    gpu: &'static Gpu,
    address: u64,
    /// Taken only on drop.
    pinned: Mutex<Option<Pinned>>,
    charge: Charge,
}

impl Default for Offload {
    fn default() -> Self {
        Self { account: host::pinned_account(), idle: Mutex::default(), streams: OnceCell::new() }
    }
}

impl Offload {
    /// A block for work that is issued to the compute stream from now on.
    pub fn allocate(&self, gpu: &'static Gpu, charge: Charge) -> Result<HostBlock> {
        self.allocate_among(gpu, charge, |_| true)
    }

    /// A block that no work in the compute stream will touch.
    pub fn allocate_unused(&self, gpu: &'static Gpu, charge: Charge, may_wait: bool) -> Result<HostBlock> {
        let block = self.allocate_among(gpu, charge, |pinned| may_wait || pinned.is_idle())?;
        block.write(0, &[]).map(|()| block)
    }

    fn allocate_among(&self, gpu: &'static Gpu, charge: Charge, suits: impl Fn(&Pinned) -> bool) -> Result<HostBlock> {
        let _active = gpu.context.activate()?;
        let bytes = rounded(&charge);
        let (reused, is_excessive) = {
            let IdleBlocks { addresses, blocks } = &mut *self.idle.lock();
            let reused = addresses.take_first(bytes, |address| suits(&blocks[&address]));
            let reused = reused.and_then(|address| blocks.remove(&address));
            (reused, addresses.is_stale(&self.account) || addresses.bytes() > self.account.room())
        };
        let fresh = || {
            if is_excessive {
                self.release();
            }
            Pinned::new(bytes).or_else(|error| {
                self.release();
                if error.kind() == ErrorKind::OutOfMemory { Pinned::new(bytes) } else { Err(error) }
            })
        };
        let pinned = reused.map_or_else(fresh, Ok)?;
        Ok(HostBlock { gpu, address: pinned.address(), pinned: Mutex::new(Some(pinned)), charge })
    }

    /// Frees the idle blocks, once the card has finished with them. The context must be active.
    pub fn release(&self) {
        let idle = std::mem::take(&mut *self.idle.lock());
        drop(idle);
    }

    /// Starts a copy behind the compute stream's work so far.
    pub fn transfer(&self, gpu: &'static Gpu, source: Region, destination: Region) -> Result<Box<dyn Underway>> {
        let _active = gpu.context.activate()?;
        let [to_card, to_host] =
            self.streams.get_or_try_init(|| Stream::new().and_then(|a| Ok([a, Stream::new()?])))?;
        let stream = if destination.memory().space() == Space::Device { to_card } else { to_host };
        let (ready, done) = (Event::new()?, Event::new()?);
        gpu.stream.record(&ready)?;
        stream.wait(&ready)?;
        timed_in(gpu, stream, || memory::copy_across(stream, source.address(), destination.address(), source.bytes()))?;
        stream.record(&done)?;
        Ok(Box::new(Beside { gpu, done }))
    }
}

/// The context must be active for both copies.
impl HostBlock {
    pub fn of(region: Region<'_>) -> Option<&Self> {
        (region.memory() as &dyn Any).downcast_ref()
    }

    /// Fills a part of a block that the card has not been given since it was allocated.
    pub fn write(&self, offset: usize, source: &[u8]) -> Result<()> {
        let mut pinned = self.pinned.lock();
        pinned.iter_mut().try_for_each(|pinned| {
            pinned.contents().map(|bytes| copy_on_host(source, &mut bytes[offset..][..source.len()]))
        })
    }

    /// Copies a part of a block that the card has finished writing.
    pub fn read(&self, offset: usize, destination: &mut [u8]) -> Result<()> {
        let mut pinned = self.pinned.lock();
        pinned.iter_mut().try_for_each(|pinned| {
            pinned.contents().map(|bytes| copy_on_host(&bytes[offset..][..destination.len()], destination))
        })
    }
}

impl Memory for HostBlock {
    fn address(&self) -> u64 {
        self.address
    }

    fn bytes(&self) -> usize {
        self.charge.bytes()
    }

    fn space(&self) -> Space {
        Space::Host
    }
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        let Some(mut pinned) = self.pinned.get_mut().take() else { return };
        log_failure(self.gpu.context.activate().and_then(|_active| pinned.lend_to(&self.gpu.stream)));
        let mut idle = self.gpu.offload.idle.lock();
        idle.addresses.put(self.address, rounded(&self.charge));
        idle.blocks.insert(self.address, pinned);
    }
}

fn rounded(charge: &Charge) -> usize {
    charge.bytes().max(1).next_multiple_of(PAGE_BYTES)
}
