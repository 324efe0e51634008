//! Executes the compiled programs of `ferrox-program`, on any back end.
//!
//! This crate sits between the public API in `ferrox` and the CUDA, CPU and simulator back ends, and does what they
//! have in common. It accounts for device memory, queues asynchronous executions, issues their thunks to a stream, and
//! coordinates the devices of a partitioned program.
//!
//! Callers use a [`Device`], its [`Buffer`]s and the [`LoadedProgram`]s that run on them. A back end implements the
//! traits in [`executor`] or, if it computes in host memory, the smaller one in [`host`].

mod buffer;
pub mod cluster;
pub mod communicator;
mod copies;
mod device;
pub mod device_time;
mod error;
mod event;
pub mod executor;
mod float_mode;
mod foreign;
pub mod fork;
mod handlers;
pub mod host;
mod loaded;
pub mod memory;
pub mod nsight;
mod overlap;
mod prepare;
pub mod profile;
mod queue;
mod run;
mod team;
pub mod timeline;
pub mod trace;

pub use buffer::Buffer;
pub use device::Device;
pub use error::{Error, ErrorKind, Result, catch_panic};
pub use event::Event;
pub use ferrox_ffi as ffi;
pub use foreign::ForeignAddress;
pub use loaded::{Execution, LoadedProgram};
pub use memory::MemoryStats;
pub use run::HostChannels;
pub use team::{Call, Member, Team};
