//! [`Buffer`] is an array in a device's memory, together with the event that says when it has been computed.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrox_ir::{Space, TensorType};

use crate::executor::SMALL_COPY_BYTES;
use crate::foreign::ForeignMemory;
use crate::memory::{Holder, Memory};
use crate::{Device, Error, Event, Result, catch_panic, queue, team};

/// A tiny program ends within this time, which is less than it takes to hand a copy to another thread and be woken.
const PATIENCE: Duration = Duration::from_micros(30);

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
        self.wait()?;
        catch_panic(|| self.device().read(&**self.memory(), destination))
    }

    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.bytes()];
        self.read_into(&mut bytes)?;
        Ok(bytes)
    }

    /// Like [`Self::read_into`], but the caller does not wait, since it may hold Python's lock. `destination` is
    /// dropped before the event is ready.
    pub fn download(&self, mut destination: impl AsMut<[u8]> + Send + 'static) -> Event {
        // For a host callback that asks for an array which comes after it, this is an error.
        if self.device().queue().overtakes(self.ready()) || self.is_quick_to_copy() {
            return Event::ready(self.read_into(destination.as_mut()));
        }
        let source = self.clone();
        self.device().copy_when_ready(self.ready(), self.bytes(), move || source.read_into(destination.as_mut()))
    }

    /// A copy in new memory. One to another card goes through the host only if the two are not linked.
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
        let copied = device.queue().submit(ready.poll_issued().is_some(), move || {
            owner.queue().wait_issued(&ready)?;
            owner.copy(&*source, &*destination)?;
            owner.stream().fence()
        });
        Ok(Self::new(device.clone(), self.ty().clone(), memory, copied))
    }

    /// The receiver's queue waits for the copy only when it reaches a job that reads it.
    fn send_to(&self, device: &Device, space: Space) -> Result<Self> {
        // The array may follow a collective that another thread is still submitting. A reader of the copy must not
        // enter the receiver's queue ahead of that, or each would wait for the other.
        drop(team::in_order());
        let memory = device.allocate_unused(space, self.bytes(), &Holder::Copy(self.ty().clone()))?;
        let (source, receiver, destination) = (self.clone(), device.clone(), memory.clone());
        let send = move || source.device().send(&**source.memory(), &receiver, &*destination);
        // A host callback's jobs run at once, so it has no use for an array that is not there yet.
        let sent = if queue::is_in_handler() || self.is_quick_to_copy() {
            Event::ready(self.wait().and_then(|()| catch_panic(send)))
        } else {
            self.device().copy_when_ready(self.ready(), self.bytes(), send)
        };
        device.copies().add(&sent);
        Ok(Self::new(device.clone(), self.ty().clone(), memory, sent))
    }

    /// Polling comes first, because it fails in a forked child, where the work would never be issued.
    fn wait(&self) -> Result<()> {
        let ready = self.ready();
        ready.poll().unwrap_or_else(|| self.device().queue().wait_issued(ready).and_then(|()| ready.wait()))
    }

    /// Whether the array is finished, or very soon is, and another thread would gain nothing by copying it.
    fn is_quick_to_copy(&self) -> bool {
        if self.device().engine().is_none() {
            return self.ready().is_ready();
        }
        let start = Instant::now();
        let mut polls = std::iter::repeat_with(|| self.ready().is_ready());
        self.bytes() <= SMALL_COPY_BYTES && polls.find(|&is_ready| is_ready || start.elapsed() > PATIENCE) == Some(true)
    }

    pub(crate) fn memory(&self) -> &Arc<dyn Memory> {
        &self.0.memory
    }

    /// Whether nothing else, in Ferrox or outside it, could see the array being overwritten.
    pub(crate) fn is_only_handle(&mut self) -> bool {
        Arc::get_mut(&mut self.0).is_some_and(|array| !(&*array.memory as &dyn Any).is::<ForeignMemory>())
    }
}
