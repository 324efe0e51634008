//! Implements PJRT's buffers: device arrays that the caller can also delete, donate to an execution, or borrow.

use std::sync::Arc;

use ferrox::unstable::{self, Layout};
use ferrox::{Backend, Shape};
use parking_lot::Mutex;

use crate::abi::{Address, List, Out, Unused};
use crate::device::{Device, Memory, MemoryKind};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::{exchange, table, types};

pub struct Buffer {
    pub shape: Shape,
    pub memory: Arc<Memory>,
    /// The array below is row-major, and has the axes of `shape` in this order.
    pub layout: Layout,
    /// Empty once the buffer has been deleted or donated.
    pub array: Mutex<Option<ferrox::Buffer>>,
    /// A handle for each external reference. It keeps the memory alive, and makes a donation work on a copy.
    loans: Mutex<Vec<ferrox::Buffer>>,
}

impl Buffer {
    pub fn new(array: ferrox::Buffer, memory: &Arc<Memory>) -> Box<Self> {
        Self::with_layout(array, memory, Layout::default())
    }

    pub fn with_layout(array: ferrox::Buffer, memory: &Arc<Memory>, layout: Layout) -> Box<Self> {
        let (shape, memory) = (unstable::shown_shape(&array.shape(), &layout), memory.clone());
        Box::new(Self { shape, memory, layout, array: Mutex::new(Some(array)), loans: Mutex::default() })
    }

    pub fn array(&self) -> Result<ferrox::Buffer> {
        let array = self.array.lock().clone();
        array.ok_or_else(|| Error::invalid(format!("this {} buffer has been deleted or donated", self.shape)))
    }
}

pub fn element_type(buffer: &Buffer, element: Out<i32>) -> Result<()> {
    element.set(types::number(buffer.shape.element())?);
    Ok(())
}

pub fn dims(buffer: &Buffer, dims: Out<List<usize>>) -> Result<()> {
    dims.lend(buffer.shape.dims());
    Ok(())
}

pub fn dynamic_dims(_buffer: Unused, axes: Out<List<usize>>) -> Result<()> {
    axes.lend(&[]);
    Ok(())
}

pub fn size(buffer: &Buffer, bytes: Out<usize>) -> Result<()> {
    bytes.set(buffer.shape.bytes());
    Ok(())
}

pub fn device(buffer: &Buffer, device: Out<Address<Device>>) -> Result<()> {
    device.set(buffer.memory.device);
    Ok(())
}

pub fn memory(buffer: &Buffer, memory: Out<Address<Memory>>) -> Result<()> {
    memory.set(Address::of(&*buffer.memory));
    Ok(())
}

pub fn destroy(buffer: Option<Box<Buffer>>) -> Result<()> {
    table::destroy(buffer)?;
    exchange::run_deleters();
    Ok(())
}

pub fn delete(buffer: &Buffer) -> Result<()> {
    *buffer.array.lock() = None;
    exchange::run_deleters();
    Ok(())
}

pub fn is_deleted(buffer: &Buffer, is_deleted: Out<bool>) -> Result<()> {
    is_deleted.set(buffer.array.lock().is_none());
    Ok(())
}

/// If so, the caller reads the array in place. The simulator's own memory says no, so that its reads are checked as a
/// GPU's copies.
pub fn is_on_cpu(buffer: &Buffer, is_on_cpu: Out<bool>) -> Result<()> {
    is_on_cpu.set(buffer.memory.kind == MemoryKind::Host || buffer.memory.store()?.backend() == Backend::Cpu);
    Ok(())
}

pub fn ready(buffer: &Buffer, event: Out<Box<Event>>) -> Result<()> {
    event.set(buffer.array().map_or_else(Event::failed, |array| Event::of(array.ready())));
    Ok(())
}

pub fn address(buffer: &Buffer, address: Out<u64>) -> Result<()> {
    let array = buffer.array().or_else(|deleted| buffer.loans.lock().last().cloned().ok_or(deleted))?;
    address.set(unstable::address(&array));
    exchange::offer_loan(array);
    Ok(())
}

pub fn lend(buffer: &Buffer) -> Result<()> {
    let array = buffer.array()?;
    buffer.loans.lock().push(array);
    Ok(())
}

pub fn take_back(buffer: &Buffer) -> Result<()> {
    let loan = buffer.loans.lock().pop();
    loan.map(drop).ok_or_else(|| Error::invalid("this buffer has no external reference"))
}
