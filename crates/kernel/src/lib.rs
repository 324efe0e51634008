//! The kernel IR: threads, registers, shared memory, shuffles and barriers.
//!
//! A [`Kernel`] is the program of one thread, in structured control flow. The PTX emitter, the CPU's code generator
//! and the simulator all consume it, and give the same bits except for the ops named `Approx` and NaN payloads.

mod builder;
mod ir;
mod print;
mod prune;
mod sequence;

pub use builder::{Builder, Variable};
pub use ir::*;
pub use sequence::{Sequence, Slot, Step};
