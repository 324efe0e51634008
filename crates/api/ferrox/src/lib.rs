//! A GPU compiler and runtime for StableHLO.
//!
//! This crate is Ferrox's public Rust API, and it joins the others: it reads a program (`ferrox-stablehlo`), partitions
//! and compiles it (`ferrox-partition`, `ferrox-compiler`), and runs it (`ferrox-runtime`) on the CUDA, CPU or
//! simulator back end. The PJRT plugin for JAX and the command line are built on it.
//!
//! A [`Client`] opens [`Device`]s. A device compiles programs into [`Executable`]s and holds arrays in [`Buffer`]s.
//! Execution is asynchronous: it returns buffers at once, and an error that comes later reaches whoever reads them.
//! An executable can be [saved](Executable::save) and [loaded](Device::load), or [built for](compile_for) an absent GPU.
//! Every handle is cheap to clone, and any thread may use it.
//!
//! ```
#![doc = include_str!("../examples/axpy.rs")]
//! ```
//!
//! Variables of the environment, such as `FERROX_DEVICE` and `FERROX_MEMORY_LIMIT`, are listed in `docs/settings.md`.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod api_trace;
mod buffer;
mod cache;
mod client;
mod device;
mod device_time;
mod dump;
mod error;
mod event;
mod executable;
mod saved;
mod settings;
mod shape;
#[doc(hidden)]
pub mod unstable;

pub use api_trace::GemmCall;
pub use buffer::Buffer;
pub use client::{Backend, Client};
pub use device::{Device, MemoryStats};
pub use device_time::{DeviceTime, DeviceType, device_time};
pub use error::{Error, ErrorKind, Result};
pub use event::Event;
pub use executable::Executable;
pub use ferrox_ir::ElementType;
pub use saved::compile_for;
pub use shape::{Element, Shape};
