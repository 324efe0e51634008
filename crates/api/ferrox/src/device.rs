//! [`Device`], the public handle to a GPU, the CPU or the simulator, with its memory statistics.

use std::borrow::Cow;
use std::fmt;

use ferrox_ir::{ElementType, Space};

use crate::error::guarded;
use crate::executable::ORIGIN;
use crate::unstable::for_one_device;
use crate::{Backend, Buffer, Element, Executable, Result, Shape};

/// A GPU, the host's processors, or the simulator. It does its work in the order in which that was asked for.
#[derive(Clone, PartialEq)]
pub struct Device {
    pub(crate) inner: ferrox_runtime::Device,
    pub(crate) backend: Backend,
    /// Where the arrays go that are uploaded or copied through this handle.
    pub(crate) space: Space,
}

/// How much of a device's memory Ferrox uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// What arrays, constants and unfinished executions hold now.
    pub bytes_in_use: usize,
    /// The most that has been in use.
    pub peak_bytes_in_use: usize,
    /// The most that may be in use: `FERROX_MEMORY_LIMIT`, or else the device's whole memory.
    pub bytes_limit: Option<usize>,
}

impl Device {
    /// The driver's name for a GPU; otherwise `cpu` or `sim`.
    pub fn name(&self) -> &str {
        match self.backend {
            Backend::Cuda => &self.inner.target().name,
            other => other.name(),
        }
    }

    /// What runs this device's programs.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// The memory in use, and its peak.
    pub fn memory_stats(&self) -> MemoryStats {
        let ferrox_runtime::MemoryStats { bytes_in_use, peak_bytes_in_use, bytes_limit, .. } =
            self.inner.memory_stats();
        MemoryStats { bytes_in_use, peak_bytes_in_use, bytes_limit: Some(bytes_limit) }
    }

    /// Waits for the work that has been started, and gives the memory that no array holds back to the system.
    pub fn release_memory(&self) -> Result<()> {
        guarded(|| self.inner.release_memory())
    }

    /// Compiles a StableHLO program, given as text or as portable bytecode. A saved program stands for its source.
    ///
    /// A program that is partitioned over several devices is refused.
    pub fn compile(&self, program: impl AsRef<[u8]>) -> Result<Executable> {
        Executable::compile(self, program.as_ref(), ORIGIN).and_then(for_one_device)
    }

    /// Copies an array to the device. `elements` are in row-major order.
    pub fn upload<T: Element>(&self, dims: &[usize], elements: &[T]) -> Result<Buffer> {
        self.upload_bytes(&Shape::new(T::TYPE, dims)?, bytemuck::cast_slice(elements))
    }

    /// Copies an array of any element type to the device. `bytes` must be [`Shape::bytes`] long.
    pub fn upload_bytes(&self, shape: &Shape, bytes: &[u8]) -> Result<Buffer> {
        guarded(|| self.inner.upload_to(self.space, shape.0.clone(), &canonical(shape.element(), bytes.into())))
            .map(Buffer)
    }
}

/// Kernels count on the spare bits of an element narrower than a byte being zero.
pub(crate) fn canonical(element: ElementType, mut bytes: Cow<[u8]>) -> Cow<[u8]> {
    let bits = element.bits();
    if bits < 8 && bytes.iter().fold(0, |all, byte| all | byte) >> bits != 0 {
        for byte in bytes.to_mut() {
            *byte = if element == ElementType::Bool { u8::from(*byte != 0) } else { *byte & ((1 << bits) - 1) };
        }
    }
    bytes
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.name())
    }
}
