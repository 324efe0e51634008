//! Calls other libraries' handlers through XLA's foreign function interface, on which `jax.ffi` is built.
//!
//! A library [registers](register) its handlers by name, for the host or for CUDA. When a program is loaded, each of its
//! foreign calls becomes a [`Site`], which finds its handlers and keeps their state. A handler is given a call frame
//! (`frame`), and a table of functions (`api`) through which it asks for what the runtime has put in an
//! [`Environment`]. This crate knows nothing of thunks or executors.

#![expect(unsafe_code, reason = "calls and implements a C interface")]

mod abi;
mod api;
mod error;
mod frame;
mod future;
mod gate;
mod registry;
mod site;
mod state;
mod untyped;

pub use abi::{Handler, Stage, TypeInfo};
pub use error::{Code, Error, Result};
pub use gate::set_gate;
pub use registry::{Callback, Function, Platform, Stages, Target, find, forget, register, register_type};
pub use site::{Environment, Run, Scratch, Site};
pub use state::RunState;
