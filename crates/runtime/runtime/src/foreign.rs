//! Wraps memory that another library owns as a buffer, without a copy.

#![expect(unsafe_code, reason = "trusts another library's address")]

use std::sync::Arc;

use ferrox_ir::{Space, TensorType};
use ferrox_program::ALIGNMENT;

use crate::memory::{Holder, Memory};
use crate::{Buffer, Device, Error, Event, Result};

type Release = Box<dyn FnOnce() + Send + Sync>;

/// All that kernels assume of a buffer. Only a GPU's libraries want more.
const HOST_ALIGNMENT: usize = 16;

/// Memory that is lent to a device. Ferrox never writes it, not even when its array is donated.
pub struct ForeignMemory {
    device: Device,
    address: u64,
    bytes: usize,
    release: Option<Release>,
}

impl Device {
    /// An array that lies at `address`, or a copy of it if that is not aligned as kernels expect.
    ///
    /// Unless this fails, `release` is called, on any thread, once the device has finished with the memory.
    pub fn view(&self, ty: TensorType, address: ForeignAddress, release: Release) -> Result<Buffer> {
        let ForeignAddress(address) = address;
        check_place(&ty, address)?;
        let mut memory = ForeignMemory { device: self.clone(), address, bytes: ty.bytes(), release: None };
        let alignment = if self.target().is_host() { HOST_ALIGNMENT } else { ALIGNMENT };
        let is_usable = address != 0 && address.is_multiple_of(alignment as u64);
        if is_usable {
            // The owner may only have made the stream wait for its writes, and a download does not follow the stream.
            let written = Event::issued(Ok(self.stream().fence()?));
            memory.release = Some(release);
            return Ok(Buffer::new(self.clone(), ty, Arc::new(memory), written));
        }
        let copy = Buffer::new(self.clone(), ty, Arc::new(memory), Event::ready(Ok(()))).copy_to(self)?;
        copy.ready().wait()?;
        release();
        Ok(copy)
    }

    /// A copy, in the device's pinned memory, of an array that lies at `address` in the host's.
    pub fn pinned_copy(&self, ty: TensorType, ForeignAddress(address): ForeignAddress) -> Result<Buffer> {
        check_place(&ty, address)?;
        let start = std::ptr::with_exposed_provenance(address as usize);
        // SAFETY: whoever made the address promised that the whole array lies there.
        let bytes = if ty.bytes() == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, ty.bytes()) } };
        self.upload_to(Space::Host, ty, bytes)
    }

    /// A [view](Self::view) that stands in for an upload, and so counts as memory in use. The event is ready once the
    /// device has finished with it.
    pub fn borrow(&self, ty: TensorType, address: ForeignAddress) -> Result<(Buffer, Event)> {
        let (account, holder, returned) = (self.account(), Holder::Upload(ty.clone()), Event::pending());
        let charge = self.admit(account, ty.bytes(), &holder, Ok)?;
        let event = returned.clone();
        let release = move || {
            drop(charge);
            event.set_issued(Ok(None));
        };
        Ok((self.view(ty, address, Box::new(release))?, returned))
    }
}

fn check_place(ty: &TensorType, address: u64) -> Result<()> {
    let is_possible = ty.is_within_limits() && (address != 0 || ty.bytes() == 0);
    if is_possible { Ok(()) } else { Err(Error::invalid_argument(format!("a {ty} cannot lie at {address:#x}"))) }
}

/// An address that [`Device::view`] may read.
pub struct ForeignAddress(u64);

impl ForeignAddress {
    /// # Safety
    /// The whole array must lie there, on the device that will view it, and stay unchanged until it is released.
    pub unsafe fn new(address: u64) -> Self {
        Self(address)
    }
}

impl Memory for ForeignMemory {
    fn address(&self) -> u64 {
        self.address
    }

    fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for ForeignMemory {
    fn drop(&mut self) {
        let Some(release) = self.release.take() else { return };
        // The last use has been issued, but the owner knows nothing of the stream in which it waits.
        match self.device.stream().fence() {
            Ok(Some(fence)) => fence.on_done(Box::new(|_| release())),
            Ok(None) | Err(_) => release(),
        }
    }
}
