//! The test executor: the GPU's thunk programs, checked and run on the host.
//!
//! A block's threads run in lockstep, a statement at a time. Whatever the kernel IR leaves undefined is a [`Fault`]:
//! accesses out of bounds, misaligned, uninitialised or racing, stores to read-only memory, divergent barriers and
//! shuffles, bad integer divisions and oversized shifts.
//!
//! Specialised warps run one at a time instead, with all the blocks of their cluster. Two accesses then race unless
//! barrier objects order them in every interleaving, and a deadlock is a fault too.
//!
//! Loading a program verifies each of its kernels, and checks that no early load races with the thunk before it.

mod barriers;
mod block;
mod causality;
mod cluster;
mod control;
mod correlation;
mod early_loads;
mod executor;
mod fault;
mod fragment;
mod gemm;
mod load;
mod machine;
mod matmuls;
mod memory;
mod mma;
mod races;
mod registers;
mod tiles;

use std::cell::Cell;

use ferrox_kernel_ir::{Kernel, verify};

pub use executor::{executor, executor_for};
pub use fault::{Cause, Fault};
use memory::Region;

/// Verifies `kernel`, and runs `blocks` blocks of it. The buffers count as initialised, and as aligned to 16 bytes.
pub fn launch(kernel: &Kernel, blocks: u32, buffers: &mut [&mut [u8]], scalars: &[i64]) -> Result<(), Fault> {
    verify(kernel).map_err(|error| Fault::new(Cause::Malformed, error.to_string()))?;
    let regions: Vec<_> = buffers
        .iter_mut()
        .map(|buffer| Region { bytes: Cell::from_mut(&mut **buffer).as_slice_of_cells(), initialised: None })
        .collect();
    machine::run(kernel, blocks, &regions, scalars)
}
