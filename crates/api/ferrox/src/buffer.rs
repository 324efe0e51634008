//! [`Buffer`], the public handle to an array on a device, and the ways to wait for it and read it.

use std::fmt;

use crate::error::guarded;
use crate::{Device, Element, Error, ErrorKind, Event, Result, Shape};

/// An array on a device, which has been computed or will be. It never changes; clones share it.
#[derive(Clone)]
pub struct Buffer(pub(crate) ferrox_runtime::Buffer);

impl Buffer {
    /// The array's element type and dimensions.
    pub fn shape(&self) -> Shape {
        Shape(self.0.ty().clone())
    }

    /// Ready when the array has been computed. It carries the error, if that or anything it came from failed.
    pub fn ready(&self) -> Event {
        Event(self.0.ready().clone())
    }

    /// Waits for the array, and returns its elements in row-major order.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let ty = self.0.ty();
        if ty.element != T::TYPE {
            return Err(Error::invalid(format!("a {ty} cannot be read as {}", T::TYPE)));
        }
        let mut elements = Vec::new();
        elements
            .try_reserve_exact(ty.count())
            .map_err(|_| Error::new(ErrorKind::OutOfMemory, format!("the host has no room for a {ty}")))?;
        elements.resize(ty.count(), T::zeroed());
        self.read_bytes(bytemuck::cast_slice_mut(&mut elements))?;
        Ok(elements)
    }

    /// Waits for the array, and copies it into `destination`, which must be [`Shape::bytes`] long.
    pub fn read_bytes(&self, destination: &mut [u8]) -> Result<()> {
        guarded(|| self.0.read_into(destination))
    }

    /// A copy of the array, in new memory on `device`.
    pub fn copy_to(&self, device: &Device) -> Result<Self> {
        guarded(|| self.0.copy_to_space(&device.inner, device.space)).map(Self)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({})", self.0.ty())
    }
}
