//! Kernel IR to vectorised machine code for the host.
//!
//! A block has one thread, or 16, 32 or 64 that run in lockstep in the lanes of vectors. That number is the kernel's,
//! not the processor's, so a kernel gives the same bits on all of them.
//!
//! `lanes` vectorises a kernel into the SSA form of `ir`. Then `x86` turns that into AVX2 or AVX-512, or `portable` has
//! Cranelift compile it for any other processor. `code` puts the result in executable memory.

mod arithmetic;
mod builder;
mod code;
mod convert;
mod error;
mod ir;
mod lanes;
mod machine;
mod portable;
mod processor;
mod prune;
#[cfg(test)]
mod tests;
mod x86;

pub use code::{Code, Entry};
pub use error::Error;
pub use processor::Processor;
