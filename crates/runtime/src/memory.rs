//! Device memory, and the account of it.

use std::any::Any;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ferrox_program::Slice;
use rustc_hash::FxHashMap;

/// One allocation, which is freed when dropped. That may happen as soon as its last use has been issued.
pub trait Memory: Any + Send + Sync {
    fn address(&self) -> u64;

    fn bytes(&self) -> usize;
}

/// A part of an allocation.
#[derive(Clone, Copy)]
pub struct Region<'a> {
    memory: &'a dyn Memory,
    offset: usize,
    bytes: usize,
}

impl<'a> Region<'a> {
    pub(crate) fn new(memory: &'a dyn Memory, offset: usize, bytes: usize) -> Self {
        assert!(offset <= memory.bytes() && bytes <= memory.bytes() - offset, "a region lies outside its allocation");
        Self { memory, offset, bytes }
    }

    pub(crate) fn whole(memory: &'a dyn Memory) -> Self {
        Self { memory, offset: 0, bytes: memory.bytes() }
    }

    pub fn memory(&self) -> &'a dyn Memory {
        self.memory
    }

    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn address(&self) -> u64 {
        self.memory.address() + self.offset as u64
    }
}

/// The memory behind each of a program's allocations, for one execution.
pub struct Bindings(pub(crate) Vec<Arc<dyn Memory>>);

impl Bindings {
    pub fn address(&self, allocation: usize) -> u64 {
        self.0[allocation].address()
    }

    pub fn region(&self, slice: Slice) -> Region<'_> {
        Region::new(&*self.0[slice.allocation], slice.offset, slice.bytes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryStats {
    pub bytes_in_use: usize,
    pub peak_bytes_in_use: usize,
    /// The device's whole memory, where that is known.
    pub bytes_limit: Option<usize>,
}

#[derive(Default)]
pub(crate) struct Account {
    in_use: AtomicUsize,
    peak: AtomicUsize,
}

impl Account {
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        self.in_use.fetch_add(bytes, Relaxed);
        Charge { account: self.clone(), bytes }
    }

    /// Apart from `charge`, so that a refused request leaves no mark.
    pub fn update_peak(&self) {
        self.peak.fetch_max(self.in_use.load(Relaxed), Relaxed);
    }

    pub fn stats(&self, bytes_limit: Option<usize>) -> MemoryStats {
        MemoryStats { bytes_in_use: self.in_use.load(Relaxed), peak_bytes_in_use: self.peak.load(Relaxed), bytes_limit }
    }
}

/// Bytes that count as in use until this is dropped. Each allocation keeps its own.
pub struct Charge {
    account: Arc<Account>,
    bytes: usize,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The most that the device has had in use.
    pub fn peak(&self) -> usize {
        self.account.peak.load(Relaxed)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.in_use.fetch_sub(self.bytes, Relaxed);
    }
}

/// Idle blocks by size. The lowest address goes first, so that a program sees the same addresses from call to call in
/// whatever order its results were dropped.
#[derive(Default)]
pub struct FreeList {
    blocks: FxHashMap<usize, BinaryHeap<Reverse<u64>>>,
    bytes: usize,
}

impl FreeList {
    pub fn take(&mut self, bytes: usize) -> Option<u64> {
        let Reverse(address) = self.blocks.get_mut(&bytes)?.pop()?;
        self.bytes -= bytes;
        Some(address)
    }

    pub fn put(&mut self, address: u64, bytes: usize) {
        self.blocks.entry(bytes).or_default().push(Reverse(address));
        self.bytes += bytes;
    }

    /// Whether so much lies idle, for a device whose use has reached `peak`, that its sizes must have gone out of use.
    pub fn is_stale(&self, peak: usize) -> bool {
        self.bytes > peak.max(64 << 20)
    }

    /// Empties the list, and gives each block's address and size.
    pub fn drain(&mut self) -> impl Iterator<Item = (u64, usize)> + use<> {
        let blocks = std::mem::take(self).blocks.into_iter();
        blocks.flat_map(|(bytes, addresses)| addresses.into_iter().map(move |Reverse(address)| (address, bytes)))
    }
}
