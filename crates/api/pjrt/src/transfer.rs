//! Implements PJRT's copies from the host to a buffer, and back.

use std::slice;

use ferrox::unstable::{self, ForeignAddress};
use ferrox::{Backend, Shape};

use crate::abi::{Address, Out};
use crate::buffer::Buffer;
use crate::client::Client;
use crate::device::{Device, Memory, MemoryKind};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::layouts::Layout;
use crate::strided::Strided;
use crate::types;

/// `PJRT_HostBufferSemantics_kImmutableZeroCopy`: the array stays as it is until the caller is told that it is free.
const IMMUTABLE_ZERO_COPY: i32 = 2;
/// XLA shares only arrays that are aligned so. Programs change others after giving them to JAX, and work.
const SHARED_ALIGNMENT: usize = 64;
/// A smaller array is copied in about the time that lending it takes, and can then be donated.
const LEAST_SHARED_BYTES: usize = 64 << 10;

/// The CPU may use the array where it lies, if the caller allows that. Otherwise it is copied before this returns.
/// Elements narrower than a byte take one each, as in NumPy.
#[expect(clippy::too_many_arguments, reason = "the C struct has these fields")]
pub fn from_host(
    client: &Client,
    first: Address<u8>,
    element: i32,
    dims: &[i64],
    strides: &[isize],
    semantics: i32,
    device: Option<&Device>,
    memory: Option<&Memory>,
    layout: Option<&Layout>,
    done_with_host: Out<Box<Event>>,
    buffer: Out<Box<Buffer>>,
) -> Result<()> {
    let shape = types::shape(element, dims)?;
    let memory = match (memory, device) {
        (Some(memory), _) => &memory.shared(),
        (None, Some(device)) => device.memory(MemoryKind::Device),
        (None, None) => client.default_device().memory(MemoryKind::Device),
    };
    let layout = Layout::read(layout, &shape)?;
    let strides = match strides.len() {
        0 => dense_strides(&shape, &Default::default()),
        rank if rank == dims.len() => strides.into(),
        rank => return Err(Error::invalid(format!("a {shape} cannot have {rank} strides"))),
    };
    let (shown, shape) = (&shape, unstable::stored_shape(&shape, &layout));
    let array = if shape.bytes() == 0 {
        memory.store()?.upload_bytes(&shape, &[])?
    } else {
        let strided = walk(shown, &strides, &layout)?;
        if first.0.is_null() {
            return Err(Error::invalid(format!("the data of a {shape} is null")));
        }
        let is_worth_sharing = shape.bytes() >= LEAST_SHARED_BYTES && first.0.addr().is_multiple_of(SHARED_ALIGNMENT);
        let is_on_cpu = memory.kind == MemoryKind::Device && memory.store()?.backend() == Backend::Cpu;
        if semantics == IMMUTABLE_ZERO_COPY && is_worth_sharing && is_on_cpu && strided.is_dense() {
            // SAFETY: under these semantics the caller keeps the array alive and unchanged until the event is ready.
            let address = unsafe { ForeignAddress::new(first.0.expose_provenance() as u64) };
            if let Some((array, returned)) = unstable::borrow(memory.store()?, &shape, address)? {
                done_with_host.set(Event::of(returned));
                buffer.set(Buffer::with_layout(array, memory, layout));
                return Ok(());
            }
        }
        // SAFETY: the extent runs from the lowest element of the caller's array to the highest.
        let source = unsafe { slice::from_raw_parts(first.0.offset(strided.extent.start), strided.extent.len()) };
        memory.store()?.upload_bytes(&shape, &strided.gather(source)?)?
    };
    done_with_host.set(Event::done());
    buffer.set(Buffer::with_layout(array, memory, layout));
    Ok(())
}

/// The caller's memory, which it keeps alive until the copy's event is ready.
struct Destination {
    start: Address<u8>,
    bytes: usize,
}

impl AsMut<[u8]> for Destination {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the caller lent these bytes for the copy, and this is dropped before it is told that the copy is over.
        unsafe { slice::from_raw_parts_mut(self.start.0.cast_mut(), self.bytes) }
    }
}

pub fn to_host(
    buffer: &Buffer,
    layout: Option<&Layout>,
    start: Address<u8>,
    capacity: &mut usize,
    event: Out<Option<Box<Event>>>,
) -> Result<()> {
    let (shape, bytes) = (&buffer.shape, buffer.shape.bytes());
    if start.0.is_null() {
        *capacity = bytes;
        event.set(None);
        return Ok(());
    }
    if *capacity < bytes {
        return Err(Error::invalid(format!("a {shape} does not fit in {capacity} bytes")));
    }
    let (array, mut destination) = (buffer.array()?, Destination { start, bytes });
    let wanted = if layout.is_some() { Layout::read(layout, shape)? } else { buffer.layout.clone() };
    event.set(Some(if wanted == buffer.layout || bytes == 0 {
        Event::of(unstable::download(&array, destination))
    } else {
        array.read_bytes(destination.as_mut())?;
        let strided = walk(shape, &dense_strides(shape, &buffer.layout), &wanted)?;
        let transposed = strided.gather(destination.as_mut())?.into_owned();
        destination.as_mut().copy_from_slice(&transposed);
        Event::done()
    }));
    Ok(())
}

/// The axes of `shape` from the outermost to the innermost.
fn axes(shape: &Shape, layout: &unstable::Layout) -> impl DoubleEndedIterator<Item = usize> {
    (0..shape.dims().len()).map(|position| layout.permutation().map_or(position, |axes| axes[position]))
}

/// In bytes, for each axis.
fn dense_strides(shape: &Shape, layout: &unstable::Layout) -> Vec<isize> {
    let (mut strides, mut stride) = (vec![0; shape.dims().len()], shape.element().bytes());
    for axis in axes(shape, layout).rev() {
        strides[axis] = stride as isize;
        stride = stride.saturating_mul(shape.dims()[axis]);
    }
    strides
}

/// Visits the elements of an array that has `strides`, in the order in which `layout` stores them.
fn walk(shape: &Shape, strides: &[isize], layout: &unstable::Layout) -> Result<Strided> {
    Strided::new(shape.element().bytes(), axes(shape, layout).map(|axis| (shape.dims()[axis], strides[axis])))
}

pub fn copy_to_memory(buffer: &Buffer, memory: &Memory, copy: Out<Box<Buffer>>) -> Result<()> {
    copy.set(Buffer::with_layout(buffer.array()?.copy_to(memory.store()?)?, &memory.shared(), buffer.layout.clone()));
    Ok(())
}

pub fn copy_to_device(buffer: &Buffer, device: &Device, copy: Out<Box<Buffer>>) -> Result<()> {
    copy_to_memory(buffer, device.memory(MemoryKind::Device), copy)
}
