//! Keeps freed blocks of memory by size, so that later allocations can reuse them.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::Account;

/// Idle blocks by size. The lowest address goes first, so that a program sees the same addresses from call to call in
/// whatever order its results were dropped.
#[derive(Default)]
pub struct FreeList {
    blocks: FxHashMap<usize, BTreeSet<u64>>,
    bytes: usize,
}

impl FreeList {
    pub fn take(&mut self, bytes: usize) -> Option<u64> {
        self.blocks.get_mut(&bytes)?.pop_first().inspect(|_| self.bytes -= bytes)
    }

    pub fn take_first(&mut self, bytes: usize, mut suits: impl FnMut(u64) -> bool) -> Option<u64> {
        let address = self.blocks.get_mut(&bytes)?.extract_if(.., |&address| suits(address)).next();
        address.inspect(|_| self.bytes -= bytes)
    }

    pub fn addresses(&self, bytes: usize) -> impl Iterator<Item = u64> {
        self.blocks.get(&bytes).into_iter().flatten().copied()
    }

    pub fn put(&mut self, address: u64, bytes: usize) {
        self.blocks.entry(bytes).or_default().insert(address);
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
        blocks.flat_map(|(bytes, addresses)| addresses.into_iter().map(move |address| (address, bytes)))
    }
}
