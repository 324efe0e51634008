//! Memory pools, pinned memory and copies.
//!
//! Device addresses are plain numbers: a wrong one is a fault on the card, and cannot harm the host's memory.

use std::ffi::c_void;
use std::{ptr, slice};

use cudarc::driver::sys::{self, CUmemPool_attribute, CUmemPoolHandle_st};
use ferrox_runtime::Result;

use super::context::Context;
use super::stream::{Event, Stream};
use super::{Card, Handle, cuda, log_failure};

/// The card whose memory holds an address, whoever allocated that.
pub fn card_of(address: u64) -> Result<usize> {
    super::start()?;
    let (attribute, mut ordinal) = (sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 0i32);
    // SAFETY: this attribute is an int, and the driver checks the address.
    unsafe { cuda!(cuPointerGetAttribute((&raw mut ordinal).cast(), attribute, address)) }?;
    Ok(ordinal as usize)
}

/// A stream-ordered pool of Ferrox's own, which keeps what is freed until it is trimmed.
pub struct Pool(Handle<CUmemPoolHandle_st>);

impl Pool {
    pub fn new(card: Card) -> Result<Self> {
        let properties = sys::CUmemPoolProps {
            allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            location: card.location(),
            win32SecurityAttributes: ptr::null_mut(),
            maxSize: 0,
            usage: 0,
            reserved: [0; _],
        };
        // SAFETY: the driver reads the properties and writes one handle.
        let pool = Self(Handle::from_call(|handle| unsafe { cuda!(cuMemPoolCreate(handle, &properties)) })?);
        let (attribute, mut threshold) = (CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
        // SAFETY: this attribute is a u64.
        unsafe { cuda!(cuMemPoolSetAttribute(pool.0.0, attribute, (&raw mut threshold).cast())) }?;
        Ok(pool)
    }

    pub fn allocate(&self, bytes: usize, stream: &Stream) -> Result<u64> {
        let mut address = 0;
        // SAFETY: both handles are live, and the driver writes one address.
        unsafe { cuda!(cuMemAllocFromPoolAsync(&mut address, bytes, self.0.0, stream.raw())) }?;
        Ok(address)
    }

    pub fn free(&self, address: u64, stream: &Stream) -> Result<()> {
        // SAFETY: the handle is live, and the driver checks the address.
        unsafe { cuda!(cuMemFreeAsync(address, stream.raw())) }
    }

    /// What the pool holds of the card's memory, whether or not it has handed that out.
    pub fn mapped_bytes(&self) -> Result<usize> {
        let (attribute, mut bytes) = (CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, 0u64);
        // SAFETY: this attribute is a u64.
        unsafe { cuda!(cuMemPoolGetAttribute(self.0.0, attribute, (&raw mut bytes).cast())) }?;
        Ok(bytes as usize)
    }

    /// Lets another card read and write all that the pool has, or will have.
    pub fn open_to(&self, peer: Card) -> Result<()> {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: peer.location(), flags };
        // SAFETY: the handle is live, and the driver reads one description.
        unsafe { cuda!(cuMemPoolSetAccess(self.0.0, &access, 1)) }
    }

    pub fn trim(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { cuda!(cuMemPoolTrimTo(self.0.0, 0)) }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and the driver defers this while allocations remain.
        log_failure(unsafe { cuda!(cuMemPoolDestroy(self.0.0)) });
    }
}

/// The card's memory that no process and no pool holds.
pub fn free_bytes() -> Result<usize> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: the driver writes two sizes.
    unsafe { cuda!(cuMemGetInfo_v2(&mut free, &mut total)) }?;
    Ok(free)
}

pub fn copy(stream: &Stream, source: u64, destination: u64, bytes: usize) -> Result<()> {
    // SAFETY: the handle is live, and both addresses are the card's.
    unsafe { cuda!(cuMemcpyDtoDAsync_v2(destination, source, bytes, stream.raw())) }
}

/// A copy between two cards, each given with its context.
pub fn copy_between(stream: &Stream, [source, destination]: [(u64, &Context); 2], bytes: usize) -> Result<()> {
    let (from, to) = (source.1.handle(), destination.1.handle());
    // SAFETY: the handles are live, and both addresses are on cards.
    unsafe { cuda!(cuMemcpyPeerAsync(destination.0, to, source.0, from, bytes, stream.raw())) }
}

/// A copy of which either side may be [`Pinned`].
pub fn copy_across(stream: &Stream, source: u64, destination: u64, bytes: usize) -> Result<()> {
    // SAFETY: the handle is live, and the driver tells from each address which memory it lies in.
    unsafe { cuda!(cuMemcpyAsync(destination, source, bytes, stream.raw())) }
}

pub fn clear(stream: &Stream, destination: u64, bytes: usize) -> Result<()> {
    // SAFETY: the handle is live, and the address is the card's.
    unsafe { cuda!(cuMemsetD8Async(destination, 0, bytes, stream.raw())) }
}

/// Page-locked host memory, which the card reads and writes directly.
pub struct Pinned {
    pointer: Handle<c_void>,
    bytes: usize,
    /// The end of the last copy that uses the memory.
    copied: Event,
}

impl Pinned {
    pub fn new(bytes: usize) -> Result<Self> {
        let copied = Event::new()?;
        // SAFETY: the driver writes one pointer.
        let pointer = Handle::from_call(|pointer| unsafe { cuda!(cuMemHostAlloc(pointer, bytes, 0)) })?;
        Ok(Self { pointer, bytes, copied })
    }

    /// Where both the host and the card find the memory.
    pub fn address(&self) -> u64 {
        self.pointer.0.expose_provenance() as u64
    }

    /// Says that the work issued to `stream` so far may use the memory.
    pub fn lend_to(&mut self, stream: &Stream) -> Result<()> {
        stream.record(&self.copied)
    }

    pub fn is_idle(&self) -> bool {
        self.copied.poll().is_some()
    }

    /// Waits for the last copy, and gives the memory.
    pub fn contents(&mut self) -> Result<&mut [u8]> {
        self.copied.wait()?;
        // SAFETY: the driver mapped this many bytes, and no copy uses them or can start while they are borrowed.
        Ok(unsafe { slice::from_raw_parts_mut(self.pointer.0.cast(), self.bytes) })
    }

    pub fn start_upload(&mut self, stream: &Stream, destination: u64, bytes: usize) -> Result<()> {
        assert!(bytes <= self.bytes);
        // SAFETY: the bytes lie in this memory, which is not touched or freed until the event below.
        unsafe { cuda!(cuMemcpyHtoDAsync_v2(destination, self.pointer.0, bytes, stream.raw())) }?;
        stream.record(&self.copied)
    }

    pub fn start_download(&mut self, stream: &Stream, source: u64, bytes: usize) -> Result<()> {
        assert!(bytes <= self.bytes);
        // SAFETY: as for an upload.
        unsafe { cuda!(cuMemcpyDtoHAsync_v2(self.pointer.0, source, bytes, stream.raw())) }?;
        stream.record(&self.copied)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `cuMemHostAlloc`, and is freed only after its last copy.
        log_failure(self.copied.wait().and_then(|()| unsafe { cuda!(cuMemFreeHost(self.pointer.0)) }));
    }
}
