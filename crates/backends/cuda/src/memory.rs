//! Device memory: the driver's stream-ordered pool, behind a free list.
//!
//! A block is dropped once its last use is in the compute stream, so later work in that stream may have it at once. A
//! copy in another stream may not. So the search for its block records a **mark** in the compute stream, and the blocks
//! that were idle then are unused once the stream has passed the mark.

use std::sync::Arc;

use ferrox_program::ALIGNMENT;
use ferrox_runtime::memory::{Account, Charge, FreeList, Holder, Memory};
use ferrox_runtime::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::driver::Card;
use crate::driver::memory::{Pool, free_bytes};
use crate::driver::stream::{Event, Stream};
use crate::gpu::Gpu;

/// Requests this large are first compared with what is free: the pool would spend seconds taking all of that, and
/// starve other processes, before it refused.
const CHECKED_BYTES: usize = 1 << 30;

/// The pool maps this much at a time.
const POOL_GRAIN: usize = 32 << 20;

/// How far uploads of one size may run ahead of the work that reads them, before each waits for an old block. A loop
/// that feeds batches needs four of them to keep the card busy, since a block is marked only at the upload after its
/// release.
const AHEAD_BLOCKS: usize = 4;
const AHEAD_BYTES: usize = 64 << 20;

pub struct Allocator {
    pub account: Arc<Account>,
    pool: Pool,
    idle: Mutex<IdleBlocks>,
    /// How many marks there have been. It is held from giving blocks a mark until that is recorded.
    marks: Mutex<u64>,
    /// By the ordinal of each card that has asked, whether that can reach the pool.
    peers: Mutex<FxHashMap<usize, bool>>,
}

#[derive(Default)]
struct IdleBlocks {
    list: FreeList,
    /// By address, for those that have a mark.
    marks: FxHashMap<u64, Arc<Mark>>,
}

struct Mark {
    number: u64,
    event: Event,
}

impl IdleBlocks {
    fn take(&mut self, bytes: usize) -> Option<u64> {
        self.list.take(bytes).inspect(|address| _ = self.marks.remove(address))
    }

    /// A block whose mark is no later than `passed`.
    fn take_unused(&mut self, bytes: usize, passed: &Mark) -> Option<u64> {
        let is_unused = |address| self.marks.get(&address).is_some_and(|mark| mark.number <= passed.number);
        self.list.take_first(bytes, is_unused).inspect(|address| _ = self.marks.remove(address))
    }
}

pub struct Block {
    gpu: &'static Gpu,
    address: u64,
    charge: Charge,
}

impl Allocator {
    pub fn new(card: Card, name: &str) -> Result<Self> {
        let (idle, marks, peers) = Default::default();
        Ok(Self { account: Account::new(name, card.memory_bytes()?), pool: Pool::new(card)?, idle, marks, peers })
    }

    /// Whether `peer` can copy to this card directly. The first call gives it access, if the two are linked.
    pub fn opens_to(&self, gpu: &Gpu, peer: &Gpu) -> bool {
        let open = || {
            let (_active, peer) = (gpu.context.activate()?, peer.context.card());
            Ok(peer.can_access(gpu.context.card())? && self.pool.open_to(peer).is_ok())
        };
        let ordinal = peer.context.ordinal();
        ordinal == gpu.context.ordinal()
            || *self.peers.lock().entry(ordinal).or_insert_with(|| open() == Ok::<_, Error>(true))
    }

    /// Has the pool map its first few megabytes.
    pub fn warm(&self, gpu: &Gpu) -> Result<()> {
        self.pool.free(self.pool.allocate(ALIGNMENT, &gpu.stream)?, &gpu.stream)
    }

    /// Gives all idle memory back to the driver, which means waiting for the work that last used it.
    pub fn release(&self, gpu: &Gpu) -> Result<()> {
        let _active = gpu.context.activate()?;
        self.return_to_pool(gpu)?;
        gpu.stream.synchronize()?;
        self.pool.trim()
    }

    fn return_to_pool(&self, gpu: &Gpu) -> Result<()> {
        let mut blocks = std::mem::take(&mut *self.idle.lock()).list.drain();
        blocks.try_for_each(|(address, _)| self.pool.free(address, &gpu.stream))
    }

    fn allocate(&self, gpu: &Gpu, bytes: usize) -> Result<u64> {
        let reused = self.idle.lock().take(bytes);
        reused.map_or_else(|| gpu.context.activate().and_then(|_active| self.grow(gpu, bytes, &gpu.stream)), Ok)
    }

    /// A block that no work in the compute stream will touch. The context must be active.
    fn allocate_unused(&self, gpu: &Gpu, bytes: usize, may_wait: bool) -> Result<u64> {
        loop {
            let marks = self.mark_idle_blocks(gpu, bytes)?;
            let is_far_ahead = marks.len() >= AHEAD_BLOCKS && marks.len() * bytes >= AHEAD_BYTES;
            let oldest = match marks.iter().min_by_key(|mark| mark.number) {
                Some(oldest) if oldest.event.poll().is_some() || gpu.stream.is_idle()? => oldest,
                Some(oldest) if may_wait && (is_far_ahead || self.would_pass_limit(bytes)?) => oldest,
                _ => break,
            };
            oldest.event.wait()?;
            // Another thread may have taken them meanwhile.
            if let Some(address) = self.idle.lock().take_unused(bytes, oldest) {
                return Ok(address);
            }
        }
        let address = self.grow(gpu, bytes, &gpu.copies.to_card)?;
        gpu.copies.to_card.catch_up().map(|()| address)
    }

    /// Gives a mark to each idle block of this size that has none, and returns the mark of each.
    fn mark_idle_blocks(&self, gpu: &Gpu, bytes: usize) -> Result<Vec<Arc<Mark>>> {
        let mut count = self.marks.lock();
        *count += 1;
        let new = Arc::new(Mark { number: *count, event: Event::new()? });
        let marks: Vec<_> = {
            let IdleBlocks { list, marks } = &mut *self.idle.lock();
            list.addresses(bytes).map(|address| marks.entry(address).or_insert_with(|| new.clone()).clone()).collect()
        };
        if Arc::strong_count(&new) > 1 {
            // An event that was never recorded counts as passed.
            gpu.stream.record(&new.event).inspect_err(|_| self.idle.lock().marks.clear())?;
        }
        Ok(marks)
    }

    /// A block from the pool, for work that is issued to `stream` from now on.
    fn grow(&self, gpu: &Gpu, bytes: usize, stream: &Stream) -> Result<u64> {
        if self.idle.lock().list.is_stale(&self.account) {
            self.return_to_pool(gpu)?;
        }
        if self.would_pass_limit(bytes)? {
            self.release(gpu)?;
        }
        match self.allocate_from_pool(bytes, stream) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.release(gpu)?;
                // The pool keeps what it mapped on the way to a failure.
                self.allocate_from_pool(bytes, stream).or_else(|error| self.pool.trim().and(Err(error)))
            }
            outcome => outcome,
        }
    }

    /// Whether the pool could hold more than the limit after mapping `bytes`, and has something to give back.
    fn would_pass_limit(&self, bytes: usize) -> Result<bool> {
        let (limit, room) = (self.account.limit(), self.account.room());
        let excess = (self.pool.mapped_bytes()? + bytes).saturating_sub(limit);
        Ok(excess > POOL_GRAIN || excess > 0 && self.idle.lock().list.bytes() > room)
    }

    fn allocate_from_pool(&self, bytes: usize, stream: &Stream) -> Result<u64> {
        if bytes >= CHECKED_BYTES {
            let free = free_bytes()?;
            if bytes > free {
                let message = format!("{free} of the card's {} bytes are free", self.account.capacity());
                return Err(Error::new(ErrorKind::OutOfMemory, message));
            }
        }
        self.pool.allocate(bytes, stream)
    }
}

impl Block {
    /// Memory for the executor's own use.
    pub fn new(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        let account = &gpu.allocator.account;
        let block = account.admit(bytes, Holder::Workspace, |charge| Self::charged(gpu, charge));
        block.map_err(|error| account.explain(error, bytes, &Holder::Workspace))
    }

    pub fn charged(gpu: &'static Gpu, charge: Charge) -> Result<Self> {
        Ok(Self { gpu, address: gpu.allocator.allocate(gpu, rounded(&charge))?, charge })
    }

    /// Memory that a copy in any stream may fill at once. The context must be active.
    pub fn unused(gpu: &'static Gpu, charge: Charge, may_wait: bool) -> Result<Self> {
        Ok(Self { gpu, address: gpu.allocator.allocate_unused(gpu, rounded(&charge), may_wait)?, charge })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.gpu.allocator.idle.lock().list.put(self.address, rounded(&self.charge));
    }
}

impl Memory for Block {
    fn address(&self) -> u64 {
        self.address
    }

    fn bytes(&self) -> usize {
        self.charge.bytes()
    }
}

fn rounded(charge: &Charge) -> usize {
    charge.bytes().max(1).next_multiple_of(ALIGNMENT)
}
