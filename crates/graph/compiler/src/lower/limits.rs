//! Checks that a card can launch each of a program's kernels. The driver would only call an argument invalid.

use ferrox_device_model::{Architecture, Capability};
use ferrox_kernel_ir::Kernel;
use ferrox_program::Program;

use crate::CompileError;

pub fn check(program: &Program) -> Result<(), CompileError> {
    let Architecture::Gpu(capability) = program.target.architecture else { return Ok(()) };
    let blocks = program.most_blocks();
    program.kernels.iter().zip(blocks).try_for_each(|(kernel, blocks)| check_launch(&kernel.ir, blocks, capability))
}

fn check_launch(kernel: &Kernel, blocks: u32, capability: Capability) -> Result<(), CompileError> {
    let most_shared_bytes = match kernel.resident_blocks {
        Some(residents) => capability.shared_bytes_per_block(residents as usize),
        None => Capability::MOST_STATIC_SHARED_BYTES,
    };
    let needs = [
        ("threads in a block", kernel.threads as usize, Capability::MOST_THREADS as usize),
        ("blocks", blocks as usize, Capability::MOST_BLOCKS as usize),
        ("arguments", kernel.buffers.len() + kernel.scalars as usize, Capability::MOST_ARGUMENTS),
        ("bytes of shared memory", kernel.shared_bytes(), most_shared_bytes),
    ];
    let Some((what, needed, most)) = needs.into_iter().find(|(_, needed, most)| needed > most) else { return Ok(()) };
    let name = &kernel.name;
    Err(CompileError::Unsupported(format!("the kernel {name} needs {needed} {what}, and {capability} allows {most}")))
}
