//! Allocates host memory to serve as a device's memory, and keeps freed blocks for reuse.

#![expect(unsafe_code, reason = "allocates raw memory")]

use std::alloc::{Layout, alloc, dealloc};
use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use ferrox_ir::Space;
use ferrox_program::ALIGNMENT;
use parking_lot::Mutex;

use super::bulk;
use crate::memory::{Account, Charge, FreeList, Memory, Region};
use crate::{Error, ErrorKind, Result};

/// Keeps idle blocks, since the system's allocator would unmap large ones and fault them in again on every call.
pub(super) struct Heap {
    space: Space,
    idle: Mutex<FreeList>,
}

struct HostMemory<S> {
    heap: Arc<Heap>,
    address: u64,
    layout: Layout,
    charge: Charge,
    shadow: S,
}

/// A slice of an allocation, valid during the call that it is passed to. Nothing else writes it meanwhile, but several
/// slices of one launch may overlap.
pub struct HostSlice<'a, S> {
    /// The slice's first byte; never null.
    pub pointer: *mut u8,
    pub bytes: usize,
    /// That of the whole allocation.
    pub shadow: &'a S,
    /// Where the slice starts in the allocation.
    pub offset: usize,
}

/// What a back end knows about each allocation's bytes, told of all that happens to them outside its own launches and
/// GEMMs. `()` keeps nothing.
pub trait Shadow: Send + Sync + 'static {
    /// For a new allocation, which is uninitialised.
    fn new(bytes: usize) -> Self;

    /// The host has written `range`.
    fn written(&self, _range: Range<usize>) {}

    /// `range` now holds what `source`, which may be `self`, has from `source_offset` on.
    fn copied(&self, _range: Range<usize>, _source: &Self, _source_offset: usize) {}

    /// The host is about to read `range`.
    fn check_read(&self, _range: Range<usize>) -> Result<()> {
        Ok(())
    }

    /// The allocation is uninitialised again.
    fn discarded(&self) {}
}

impl Shadow for () {
    fn new(_bytes: usize) {}
}

impl Heap {
    pub fn new(space: Space) -> Arc<Self> {
        Arc::new(Self { space, idle: Mutex::default() })
    }

    pub fn allocate<S: Shadow>(self: &Arc<Self>, charge: Charge) -> Result<Arc<dyn Memory>> {
        let refused = || Error::new(ErrorKind::OutOfMemory, "the system refused");
        let layout = Layout::from_size_align(charge.bytes().max(1), ALIGNMENT).map_err(|_| refused())?.pad_to_align();
        let fresh = || {
            // SAFETY: the layout's size is not zero.
            let pointer = unsafe { alloc(layout) };
            (!pointer.is_null()).then(|| {
                bulk::prefer_huge_pages(pointer, layout.size());
                pointer.expose_provenance() as u64
            })
        };
        let reused = self.idle.lock().take(layout.size());
        if reused.is_none() {
            self.release_if_excessive(charge.account());
        }
        let address = reused.or_else(fresh).or_else(|| {
            self.release();
            fresh()
        });
        let (address, shadow) = (address.ok_or_else(refused)?, S::new(charge.bytes()));
        Ok(Arc::new(HostMemory { heap: self.clone(), address, layout, charge, shadow }))
    }

    /// The plans that FFTs keep between calls are idle memory too.
    pub fn release_if_excessive(&self, account: &Account) {
        let (bytes, is_stale) = {
            let idle = self.idle.lock();
            (idle.bytes(), idle.is_stale(account))
        };
        if bytes + ferrox_host_fft::kept_plan_bytes() > account.room() {
            self.release();
        } else if is_stale {
            self.release_blocks();
        }
    }

    pub fn release(&self) {
        ferrox_host_fft::forget_plans();
        self.release_blocks();
        bulk::trim_allocator();
    }

    fn release_blocks(&self) {
        let blocks = self.idle.lock().drain();
        for (address, bytes) in blocks {
            // SAFETY: `allocate` made the block with this layout, and nothing uses an idle one.
            unsafe { dealloc(pointer_to(address), Layout::from_size_align_unchecked(bytes, ALIGNMENT)) };
        }
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        self.release_blocks();
    }
}

impl<S: Shadow> Memory for HostMemory<S> {
    fn address(&self) -> u64 {
        self.address
    }

    fn bytes(&self) -> usize {
        self.charge.bytes()
    }

    fn space(&self) -> Space {
        self.heap.space
    }
}

impl<S> Drop for HostMemory<S> {
    fn drop(&mut self) {
        self.heap.idle.lock().put(self.address, self.layout.size());
    }
}

impl<S> Clone for HostSlice<'_, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S> Copy for HostSlice<'_, S> {}

impl<'a, S: Shadow> HostSlice<'a, S> {
    /// The slice's bytes within its allocation.
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.bytes
    }

    pub(super) fn of(region: Region<'a>) -> Self {
        let memory: &dyn Any = region.memory();
        let own = memory.downcast_ref::<HostMemory<S>>().map(|memory| &memory.shadow);
        let shadow = own.or((&() as &dyn Any).downcast_ref()).expect("foreign memory needs a back end without shadows");
        let pointer = pointer_to(region.address());
        Self { pointer, bytes: region.bytes(), shadow, offset: region.offset() }
    }

    pub(super) fn write(self, source: &[u8]) {
        assert_eq!(source.len(), self.bytes);
        // SAFETY: the slice lies in a live allocation, which the runtime lets nothing else use while it is written.
        unsafe { bulk::copy(source.as_ptr(), self.pointer, self.bytes) };
        self.shadow.written(self.range());
    }

    pub(super) fn read(self, destination: &mut [u8]) -> Result<()> {
        assert_eq!(destination.len(), self.bytes);
        self.shadow.check_read(self.range())?;
        // SAFETY: the slice lies in a live allocation, which the runtime lets nothing write while it is read.
        unsafe { bulk::copy(self.pointer, destination.as_mut_ptr(), self.bytes) };
        Ok(())
    }

    /// The bytes of a routine's operand.
    pub(super) fn contents(self) -> Result<&'a [u8]> {
        self.shadow.check_read(self.range())?;
        // SAFETY: as for `read`.
        Ok(unsafe { slice::from_raw_parts(self.pointer, self.bytes) })
    }

    /// The bytes of a routine's result, all of which the caller writes.
    ///
    /// # Safety
    /// Nothing else may refer to them meanwhile.
    pub(super) unsafe fn room(self) -> &'a mut [u8] {
        self.shadow.written(self.range());
        // SAFETY: the slice lies in a live allocation, and the caller promises the rest.
        unsafe { slice::from_raw_parts_mut(self.pointer, self.bytes) }
    }

    pub(super) fn copy_from(self, source: Self) {
        assert_eq!(source.bytes, self.bytes);
        let are_apart = source.pointer.addr().abs_diff(self.pointer.addr()) >= self.bytes;
        let copy = if are_apart { bulk::copy } else { ptr::copy };
        // SAFETY: as for `read` and `write`.
        unsafe { copy(source.pointer, self.pointer, self.bytes) };
        self.shadow.copied(self.range(), source.shadow, source.offset);
    }
}

fn pointer_to(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}
