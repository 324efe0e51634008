//! Finds data races: two threads access one element, at least one writes it, and no barrier lies between the accesses.
//!
//! Barriers order only the threads of one block, so any such pair of accesses from different blocks is a race. A warp
//! barrier orders only those of one warp.

use std::cell::Cell;
use std::fmt;

use ferrox_kernel_ir::WARP;

const THREAD_BITS: u32 = 11;
/// Stands for a thread where several have read an element.
const SEVERAL: u64 = (1 << THREAD_BITS) - 1;
/// With a warp's number added, stands for several threads of that warp.
const WITHIN_WARP: u64 = 1 << (THREAD_BITS - 1);
/// Stands for every thread that makes an atomic update, since those do not race with one another.
const ATOMIC: u64 = SEVERAL - 1;

/// Counts phases: the stretches of a launch, block after block, between one barrier and the next.
#[derive(Clone, Copy, Default)]
pub(crate) struct Clock {
    block_start: u64,
    /// The phase that began at the last barrier of the whole block.
    last_barrier: u64,
    now: u64,
}

/// The accesses to an element that a later one could race with: each a phase and a thread, or zero for none.
/// Among specialised warps they are the marks of [`crate::causality`] instead.
#[derive(Clone, Default)]
pub(crate) struct History {
    pub write: Cell<u64>,
    pub read: Cell<u64>,
}

/// The earlier access in a race.
pub(crate) struct Conflict {
    verb: &'static str,
    /// Nothing, for a thread of another block.
    thread: Option<u64>,
}

impl Clock {
    pub fn begin_block(&mut self) {
        self.barrier();
        self.block_start = self.now;
    }

    pub fn barrier(&mut self) {
        self.warp_barrier();
        self.last_barrier = self.now;
    }

    pub fn warp_barrier(&mut self) {
        self.now += 1 << THREAD_BITS;
    }

    fn check(self, earlier: u64, verb: &'static str, thread: usize) -> Result<(), Conflict> {
        if (1..self.block_start).contains(&earlier) {
            Err(Conflict { verb, thread: None })
        } else if earlier < self.last_barrier
            || earlier & SEVERAL == thread as u64
            || earlier < self.now && is_in_warp_of(earlier & SEVERAL, thread)
        {
            Ok(())
        } else {
            Err(Conflict { verb, thread: Some(earlier & SEVERAL) })
        }
    }
}

/// Whether all the threads that `others` stands for share a warp with `thread`.
fn is_in_warp_of(others: u64, thread: usize) -> bool {
    let warp = others.checked_sub(WITHIN_WARP).unwrap_or(others / WARP as u64);
    warp == (thread / WARP) as u64 && (thread as u64) < WITHIN_WARP
}

impl History {
    pub fn is_written(&self) -> bool {
        self.write.get() != 0
    }

    #[inline]
    pub fn read(&self, clock: Clock, thread: usize) -> Result<(), Conflict> {
        match clock.check(self.read.get(), "read", thread) {
            Ok(()) => self.read.set(clock.now + thread as u64),
            Err(Conflict { thread: Some(others), .. }) if is_in_warp_of(others, thread) => {
                self.read.set(clock.now + WITHIN_WARP + (thread / WARP) as u64)
            }
            Err(Conflict { thread: Some(_), .. }) => self.read.set(clock.now + SEVERAL),
            // An earlier block's read already races with every write to come.
            Err(Conflict { thread: None, .. }) => {}
        }
        clock.check(self.write.get(), "wrote", thread)
    }

    #[inline]
    pub fn write(&self, clock: Clock, thread: usize) -> Result<(), Conflict> {
        clock.check(self.write.replace(clock.now + thread as u64), "wrote", thread)?;
        clock.check(self.read.get(), "read", thread)
    }

    pub fn combine(&self, clock: Clock) -> Result<(), Conflict> {
        // An earlier block's atomic update already races with every other access to come.
        match self.write.get() & SEVERAL == ATOMIC && self.write.get() < clock.block_start {
            true => Ok(()),
            false => self.write(clock, ATOMIC as usize),
        }
    }
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.thread {
            None => write!(f, "which another block {}", self.verb),
            Some(ATOMIC) => write!(f, "which had an atomic update with no barrier since"),
            Some(WITHIN_WARP..) => write!(f, "which other threads {} with no barrier since", self.verb),
            Some(thread) => write!(f, "which thread {thread} {} with no barrier since", self.verb),
        }
    }
}
