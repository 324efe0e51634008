//! Defines allocations of device memory and the regions of them that thunks use. The submodules count and reuse them.

mod account;
mod free_list;
mod holder;

use std::any::Any;
use std::sync::Arc;

use ferrox_ir::Space;
use ferrox_program::Slice;

pub use self::account::{Account, Charge, MemoryStats};
pub use self::free_list::FreeList;
pub use self::holder::Holder;

/// One allocation, which is freed when dropped. That may happen as soon as its last use has been issued.
pub trait Memory: Any + Send + Sync {
    fn address(&self) -> u64;

    fn bytes(&self) -> usize;

    fn space(&self) -> Space {
        Space::Device
    }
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
