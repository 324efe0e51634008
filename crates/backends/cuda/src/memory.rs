//! Device memory: the driver's stream-ordered pool, behind a free list.
//!
//! A block is dropped once its last use is in the compute stream, so later work in that stream may have it at once.

use std::sync::Arc;

use ferrox_program::ALIGNMENT;
use ferrox_runtime::memory::{Account, Charge, FreeList, Holder, Memory};
use ferrox_runtime::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use crate::driver::Card;
use crate::driver::memory::{Pool, free_bytes};
use crate::gpu::Gpu;

/// Requests this large are first compared with what is free: the pool would spend seconds taking all of that, and
/// starve other processes, before it refused.
const CHECKED_BYTES: usize = 1 << 30;

/// The pool maps this much at a time.
const POOL_GRAIN: usize = 32 << 20;

pub struct Allocator {
    pub account: Arc<Account>,
    pool: Pool,
    idle: Mutex<FreeList>,
}

pub struct Block {
    gpu: &'static Gpu,
    address: u64,
    charge: Charge,
}

impl Allocator {
    pub fn new(card: Card, name: &str) -> Result<Self> {
        Ok(Self { account: Account::new(name, card.memory_bytes()?), pool: Pool::new(card)?, idle: Mutex::default() })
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
        let mut blocks = self.idle.lock().drain();
        blocks.try_for_each(|(address, _)| self.pool.free(address, &gpu.stream))
    }

    fn allocate(&self, gpu: &Gpu, bytes: usize) -> Result<u64> {
        if let Some(address) = self.idle.lock().take(bytes) {
            return Ok(address);
        }
        let _active = gpu.context.activate()?;
        if self.idle.lock().is_stale(&self.account) {
            self.return_to_pool(gpu)?;
        }
        if self.would_pass_limit(bytes)? {
            self.release(gpu)?;
        }
        match self.allocate_from_pool(gpu, bytes) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.release(gpu)?;
                // The pool keeps what it mapped on the way to a failure.
                self.allocate_from_pool(gpu, bytes).or_else(|error| self.pool.trim().and(Err(error)))
            }
            outcome => outcome,
        }
    }

    /// Whether the pool could hold more than the limit after mapping `bytes`, and has something to give back.
    fn would_pass_limit(&self, bytes: usize) -> Result<bool> {
        let (limit, room) = (self.account.limit(), self.account.room());
        let excess = (self.pool.mapped_bytes()? + bytes).saturating_sub(limit);
        Ok(excess > POOL_GRAIN || excess > 0 && self.idle.lock().bytes() > room)
    }

    fn allocate_from_pool(&self, gpu: &Gpu, bytes: usize) -> Result<u64> {
        if bytes >= CHECKED_BYTES {
            let free = free_bytes()?;
            if bytes > free {
                let message = format!("{free} of the card's {} bytes are free", self.account.capacity());
                return Err(Error::new(ErrorKind::OutOfMemory, message));
            }
        }
        self.pool.allocate(bytes, &gpu.stream)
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

    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.gpu.allocator.idle.lock().put(self.address, rounded(&self.charge));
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
