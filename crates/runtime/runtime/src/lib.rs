//! Executors, streams and the stages of thunks.
//!
//! Callers use a [`Device`], its [`Buffer`]s and the [`LoadedProgram`]s that run on them. A back end implements the
//! traits in [`executor`] or, if it computes in host memory, the smaller one in [`host`].

mod buffer;
pub mod cluster;
pub mod communicator;
mod device;
pub mod device_time;
mod error;
mod event;
pub mod executor;
mod float_mode;
mod foreign;
pub mod fork;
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
pub mod trace;

pub use buffer::Buffer;
pub use device::Device;
pub use error::{Error, ErrorKind, Result, catch_panic};
pub use event::Event;
pub use foreign::ForeignAddress;
pub use loaded::{Execution, LoadedProgram};
pub use memory::MemoryStats;
pub use run::HostChannels;
pub use team::{Call, Member, Team};
