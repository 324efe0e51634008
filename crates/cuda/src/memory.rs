//! Device memory: the driver's stream-ordered pool, behind a free list.
//!
//! A block is dropped once its last use is in the compute stream, so later work in that stream may have it at once.

use ferrox_program::ALIGNMENT;
use ferrox_runtime::memory::{Charge, FreeList, Memory};
use ferrox_runtime::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use crate::driver::Card;
use crate::driver::memory::{Pool, free_bytes};
use crate::executor::Gpu;

/// Requests this large are first compared with what is free: the pool would spend seconds taking all of that, and
/// starve other processes, before it refused.
const CHECKED_BYTES: usize = 1 << 30;

pub struct Allocator {
    pool: Pool,
    idle: Mutex<FreeList>,
    capacity: usize,
}

pub struct Block {
    gpu: &'static Gpu,
    address: u64,
    bytes: usize,
}

/// A block that the runtime asked for.
pub struct Buffer {
    block: Block,
    charge: Charge,
}

impl Allocator {
    pub fn new(card: Card) -> Result<Self> {
        Ok(Self { pool: Pool::new(card)?, idle: Mutex::default(), capacity: card.memory_bytes()? })
    }

    pub fn capacity(&self) -> usize {
        self.capacity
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

    fn allocate(&self, gpu: &Gpu, bytes: usize, peak: usize) -> Result<u64> {
        if let Some(address) = self.idle.lock().take(bytes) {
            return Ok(address);
        }
        let _active = gpu.context.activate()?;
        if self.idle.lock().is_stale(peak) {
            self.return_to_pool(gpu)?;
        }
        match self.allocate_from_pool(gpu, bytes) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && bytes <= self.capacity => {
                self.release(gpu)?;
                // The pool keeps what it mapped on the way to a failure.
                self.allocate_from_pool(gpu, bytes).or_else(|error| self.pool.trim().and(Err(error)))
            }
            outcome => outcome,
        }
    }

    fn allocate_from_pool(&self, gpu: &Gpu, bytes: usize) -> Result<u64> {
        if bytes >= CHECKED_BYTES {
            let free = free_bytes()?;
            if bytes > free {
                let message = format!("{free} of the card's {} bytes are free", self.capacity);
                return Err(Error::new(ErrorKind::OutOfMemory, message));
            }
        }
        self.pool.allocate(bytes, &gpu.stream)
    }
}

impl Block {
    /// Memory for the executor's own use.
    pub fn new(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        Self::with_peak(gpu, bytes, usize::MAX)
    }

    fn with_peak(gpu: &'static Gpu, bytes: usize, peak: usize) -> Result<Self> {
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        Ok(Self { gpu, address: gpu.allocator.allocate(gpu, bytes, peak)?, bytes })
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.gpu.allocator.idle.lock().put(self.address, self.bytes);
    }
}

impl Buffer {
    pub fn new(gpu: &'static Gpu, charge: Charge) -> Result<Self> {
        Ok(Self { block: Block::with_peak(gpu, charge.bytes(), charge.peak())?, charge })
    }
}

impl Memory for Buffer {
    fn address(&self) -> u64 {
        self.block.address
    }

    fn bytes(&self) -> usize {
        self.charge.bytes()
    }
}
