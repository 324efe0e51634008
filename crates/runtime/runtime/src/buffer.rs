//! [`Buffer`] is an array in a device's memory, together with the event that says when it has been computed.

use std::any::Any;
use std::sync::Arc;

use ferrox_ir::{Space, TensorType};

use crate::foreign::ForeignMemory;
use crate::memory::{Holder, Memory};
use crate::{Device, Error, Event, Result, catch_panic, team};

/// An array that has been computed, or will be. It never changes while a handle to it exists; clones share it.
#[derive(Clone)]
pub struct Buffer(Arc<Array>);

struct Array {
    device: Device,
    ty: TensorType,
    /// Waiting jobs hold this and not the array, so that they stand in the way of no donation.
    memory: Arc<dyn Memory>,
    ready: Event,
}

impl Buffer {
    pub(crate) fn new(device: Device, ty: TensorType, memory: Arc<dyn Memory>, ready: Event) -> Self {
        Self(Arc::new(Array { device, ty, memory, ready }))
    }

    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub fn ty(&self) -> &TensorType {
        &self.0.ty
    }

    pub fn bytes(&self) -> usize {
        self.0.memory.bytes()
    }

    /// Where the array lies in the device's memory, for as long as this handle lives.
    pub fn address(&self) -> u64 {
        self.0.memory.address()
    }

    /// Ready when the array has been computed. It carries the error, if that or anything it came from failed.
    pub fn ready(&self) -> &Event {
        &self.0.ready
    }

    /// Waits for the array, and copies it to the host.
    pub fn read_into(&self, destination: &mut [u8]) -> Result<()> {
        if destination.len() != self.bytes() {
            return Err(Error::invalid_argument(format!("a {} is not {} bytes", self.ty(), destination.len())));
        }
        self.device().queue().wait_issued(self.ready())?;
        catch_panic(|| self.device().read(&**self.memory(), destination))?;
        // The stream runs on past a collective that was aborted, so only the event knows of that.
        self.ready().wait()
    }

    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.bytes()];
        self.read_into(&mut bytes)?;
        Ok(bytes)
    }

    /// Like [`Self::read_into`], but never waits for a host callback or for work on the CPU: where the array depends
    /// on such work, the copy is made later. `destination` is dropped before the event is ready.
    pub fn download(&self, mut destination: impl AsMut<[u8]> + Send + 'static) -> Event {
        if self.ready().poll_issued().is_some() {
            return Event::ready(self.read_into(destination.as_mut()));
        }
        let source = self.clone();
        self.device().queue().submit(false, move || source.read_into(destination.as_mut()).map(|()| None))
    }

    /// A copy in new memory. One to another device goes through the host.
    pub fn copy_to(&self, device: &Device) -> Result<Self> {
        self.copy_to_space(device, Space::Device)
    }

    /// Like [`Self::copy_to`], to either of the device's memories.
    pub fn copy_to_space(&self, device: &Device, space: Space) -> Result<Self> {
        if device != self.device() {
            return self.send_to(device, space);
        }
        let memory = device.allocate(space, self.bytes(), &Holder::Copy(self.ty().clone()))?;
        let (owner, ready) = (device.clone(), self.ready().clone());
        let (source, destination) = (self.memory().clone(), memory.clone());
        let copied = device.queue().submit(true, move || {
            owner.queue().wait_issued(&ready)?;
            owner.copy(&*source, &*destination)?;
            owner.stream().fence()
        });
        Ok(Self::new(device.clone(), self.ty().clone(), memory, copied))
    }

    /// An array that is not ready yet is sent by its own device, when its turn comes.
    fn send_to(&self, device: &Device, space: Space) -> Result<Self> {
        let queue = self.device().queue();
        if self.ready().is_ready() || queue.is_suspended() {
            return device.upload_to(space, self.ty().clone(), &self.to_vec()?);
        }
        queue.wait_for_room(self.bytes());
        let memory = device.allocate(space, self.bytes(), &Holder::Copy(self.ty().clone()))?;
        let (source, receiver, destination) = (self.clone(), device.clone(), memory.clone());
        let _order = team::in_order();
        let sent = queue.submit(false, move || {
            receiver.write(&source.to_vec()?, &*destination)?;
            receiver.stream().fence()
        });
        Ok(Self::new(device.clone(), self.ty().clone(), memory, sent))
    }

    pub(crate) fn memory(&self) -> &Arc<dyn Memory> {
        &self.0.memory
    }

    /// Whether nothing else, in Ferrox or outside it, could see the array being overwritten.
    pub(crate) fn is_only_handle(&mut self) -> bool {
        Arc::get_mut(&mut self.0).is_some_and(|array| !(&*array.memory as &dyn Any).is::<ForeignMemory>())
    }
}
