//! The kernel IR: threads, registers, shared memory, shuffles and barriers.
//!
//! A [`Kernel`] is the program of one thread, in structured control flow. The PTX emitter, the CPU's code generator
//! and the simulator all consume it, and give the same bits except for the ops named `Approx` and NaN payloads.
//!
//! Make one with a [`Builder`], check it with [`verify()`], and print it with `{}`.

mod builder;
mod early;
mod encoding;
mod ir;
mod lift;
mod print;
mod prune;
mod sequence;
mod specialisation;
mod tiles;
mod verify;

pub use builder::{Builder, Variable};
pub use early::EarlyLoad;
pub use ir::*;
pub use sequence::{Sequence, Slot, Step};
pub use specialisation::*;
pub use tiles::*;
pub use verify::{VerifyError, verify};

/// The threads that a shuffle, a ballot or an [`Mma`] joins.
pub const WARP: usize = 32;
/// The widest load or store, and the alignment of every array.
pub const VECTOR_BYTES: usize = 16;
