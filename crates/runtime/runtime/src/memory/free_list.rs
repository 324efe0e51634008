//! Keeps freed blocks of memory by size, so that later allocations can reuse them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

use super::Account;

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

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether more lies idle than was ever in use at once, so that its sizes must have gone out of use.
    pub fn is_stale(&self, account: &Account) -> bool {
        self.bytes > account.stats().peak_bytes_in_use.max(64 << 20)
    }

    /// Empties the list, and gives each block's address and size.
    pub fn drain(&mut self) -> impl Iterator<Item = (u64, usize)> + use<> {
        let blocks = std::mem::take(self).blocks.into_iter();
        blocks.flat_map(|(bytes, addresses)| addresses.into_iter().map(move |Reverse(address)| (address, bytes)))
    }
}
