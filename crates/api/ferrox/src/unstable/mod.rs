//! What Ferrox's own PJRT plugin and command line need beyond the public API. Any release may change it.

mod analysis;
mod cluster;
mod team;

use ferrox_ir::{Literal, TensorType};
use ferrox_program::AllocationKind;
use ferrox_runtime as runtime;

pub use self::analysis::{Costs, Footprint, SourceCosts};
pub use self::cluster::Cluster;
pub use self::team::{Call, Team, for_one_device, partitioning};
pub use crate::api_trace::OpenTrace;
pub use crate::client::{DeviceChoice, first_device, open_client};
use crate::device::canonical;
pub use crate::device_time::start as start_device_time;
pub use crate::error::catch_panic;
use crate::error::guarded;
pub use crate::executable::{ORIGIN, build, read, with_large_stack};
pub use crate::saved::{BUILD, compile_for_target, load_or_retarget, named_target, stablehlo_of};
pub use crate::settings::compiler_options;
use crate::{Buffer, Event, Executable, Result};
pub use ferrox_cuda::{add_library_directories, finish_preparation};
pub use ferrox_device_model::Architecture;
pub use ferrox_ir::{Format, Formats, Layout, MAX_RANK, MeshAxis, PartitionSpec, Partitioning, Space};
pub use ferrox_profile::{Profile, xspace};
pub use ferrox_runtime::ForeignAddress;
pub use ferrox_runtime::cluster::Store;
pub use ferrox_runtime::communicator::Connector;
pub use ferrox_runtime::device_time::Scope as TimeScope;
pub use ferrox_runtime::executor::Joins;
pub use ferrox_runtime::ffi;
pub use ferrox_runtime::fork::is_child as is_forked_child;
pub use ferrox_runtime::profile::Profiler;
pub use ferrox_runtime::timeline::{Timeline, Tracing};
pub use ferrox_stablehlo::VERSION as STABLEHLO_VERSION;

/// The caller's end of a program's `send` and `recv` ops. An error is its message.
pub trait HostChannels: Send + Sync + 'static {
    fn send(&self, channel: i64, bytes: Vec<u8>) -> std::result::Result<(), String>;

    fn receive(&self, channel: i64, bytes: usize) -> std::result::Result<Vec<u8>, String>;
}

struct Adapter<C>(C);

impl<C: HostChannels> runtime::HostChannels for Adapter<C> {
    fn send(&self, channel: i64, value: Literal) -> runtime::Result<()> {
        self.0.send(channel, value.bytes().to_vec()).map_err(callback_failure)
    }

    fn receive(&self, channel: i64, ty: &TensorType) -> runtime::Result<Vec<u8>> {
        let bytes = self.0.receive(channel, ty.bytes()).map_err(callback_failure)?;
        Ok(canonical(ty.element, bytes.into()).into_owned())
    }
}

fn callback_failure(message: String) -> runtime::Error {
    runtime::Error::new(runtime::ErrorKind::Callback, message)
}

/// How the program wants its arguments and results stored.
pub fn formats(executable: &Executable) -> &Formats {
    &executable.0.loaded.program().formats
}

/// The row-major array that has the same bytes as `shape` in `layout`. Buffers and programs know only that.
pub fn stored_shape(shape: &crate::Shape, layout: &Layout) -> crate::Shape {
    crate::Shape(layout.stored(&shape.0))
}

/// Undoes [`stored_shape`].
pub fn shown_shape(stored: &crate::Shape, layout: &Layout) -> crate::Shape {
    crate::Shape(layout.shown(&stored.0))
}

/// A handle to the same device, through which arrays are uploaded or copied to that memory.
pub fn in_space(device: &crate::Device, space: Space) -> crate::Device {
    crate::Device { space: if device.backend == crate::Backend::Cpu { Space::Device } else { space }, ..device.clone() }
}

/// Starts to record all that a device does.
pub fn start_tracing(device: &crate::Device) -> Result<Tracing> {
    guarded(|| Tracing::start(&device.inner))
}

/// Waits for the device, and gives what it did.
pub fn finish_tracing(tracing: Tracing) -> Result<Timeline> {
    guarded(|| tracing.finish())
}

/// Whether the program marks a parameter as donated.
pub fn is_donated(executable: &Executable, parameter: usize) -> bool {
    matches!(executable.0.loaded.program().allocations[parameter].kind, AllocationKind::Parameter { donated: true })
}

/// Like [`Device::compile`](crate::Device::compile). `origin` names the program's file in messages and locations.
pub fn compile(device: &crate::Device, program: &[u8], origin: &str) -> Result<Executable> {
    Executable::compile(device, program, origin)
}

/// What the compiler knows of a device.
pub fn target(device: &crate::Device) -> &ferrox_device_model::Target {
    device.inner.target()
}

/// CUDA's number for the card that a device is on.
pub fn card(device: &crate::Device) -> Option<usize> {
    (device.backend == crate::Backend::Cuda).then(|| device.inner.ordinal())
}

/// The program's name, allocations and thunks, as text.
pub fn listing(executable: &Executable) -> String {
    format!("{}\n{}", executable.name(), executable.0.loaded.program())
}

/// The StableHLO that was compiled.
pub fn source(executable: &Executable) -> &[u8] {
    &executable.0.source
}

/// Where the array lies in its device's memory, for as long as a handle to it lives.
pub fn address(buffer: &Buffer) -> u64 {
    buffer.0.address()
}

/// Starts a copy to the host. `destination` is dropped before the event is ready.
pub fn download(buffer: &Buffer, destination: impl AsMut<[u8]> + Send + 'static) -> Event {
    Event(buffer.0.download(destination))
}

/// An array in another library's memory. Unless this fails, `release` is called when that is no longer needed. Memory
/// that is meant to be pinned is copied.
pub fn view(
    device: &crate::Device,
    shape: &crate::Shape,
    address: ForeignAddress,
    release: impl FnOnce() + Send + Sync + 'static,
) -> Result<Buffer> {
    if device.space == Space::Host {
        return guarded(|| device.inner.pinned_copy(shape.0.clone(), address)).map(Buffer).inspect(|_| release());
    }
    guarded(|| device.inner.view(shape.0.clone(), address, Box::new(release))).map(Buffer)
}

/// An array that the caller lends to a CPU until the event is ready. `None` if its elements are narrower than a byte,
/// for their spare bits may need clearing.
pub fn borrow(
    device: &crate::Device,
    shape: &crate::Shape,
    address: ForeignAddress,
) -> Result<Option<(Buffer, Event)>> {
    let borrowed = (shape.0.element.bits() >= 8).then(|| guarded(|| device.inner.borrow(shape.0.clone(), address)));
    Ok(borrowed.transpose()?.map(|(buffer, returned)| (Buffer(buffer), Event(returned))))
}

/// Waits for the work of every library on a CUDA card.
pub fn synchronize_card(ordinal: usize) -> Result<()> {
    guarded(|| ferrox_cuda::Context::create(ordinal)?.synchronize())
}

/// The CUDA card whose memory holds an address.
pub fn card_of(address: u64) -> Result<usize> {
    guarded(|| ferrox_cuda::card_of(address))
}
