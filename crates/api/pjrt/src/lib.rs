//! The PJRT plugin, through which JAX uses Ferrox.
//!
//! PJRT is the C API by which JAX compiles programs, moves arrays and runs executables on a device. This crate is the
//! shared library that JAX loads. It implements that API on top of the crate `ferrox`, and holds no compiler logic of
//! its own. The entry point is [`GetPjrtApi`], which returns the table of functions in `table`; `abi` explains how each
//! is declared.

#![expect(unsafe_code, reason = "implements a C interface")]

mod abi;
mod buffer;
mod callbacks;
mod client;
mod command;
mod description;
mod device;
mod environment;
mod error;
mod event;
mod exchange;
mod executable;
mod execute;
mod exit;
mod ffi;
mod inspection;
mod layouts;
mod named_value;
mod open_devices;
mod options;
mod profiler;
mod scopes;
mod serialize;
mod shardings;
mod store;
mod strided;
mod table;
mod transfer;
mod types;

use std::ffi::c_void;

/// The plugin's table of functions, a `PJRT_Api`.
#[unsafe(no_mangle)]
pub extern "C" fn GetPjrtApi() -> *const c_void {
    (&raw const table::API).cast()
}
