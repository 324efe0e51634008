//! Chains the passes of a sort, which move the arrays back and forth between scratch memory and the outputs.

use std::sync::Arc;

use ferrox_ir::TensorType;
use ferrox_kernel_ir::{Kernel, Sequence, Slot, Step};

/// A launch whose buffers are a source for each operand, and then a destination for each.
pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub blocks: usize,
    pub scalars: Vec<i64>,
}

/// Where the arrays are after `done` of `count` passes: by turns in scratch memory and the outputs, ending in those.
pub fn slots(operands: &[TensorType], done: usize, count: usize) -> impl Iterator<Item = Slot> + Clone + use<> {
    let slot = match done {
        0 => Slot::Input,
        _ if (count - done).is_multiple_of(2) => Slot::Output,
        _ => Slot::Scratch,
    };
    (0..operands.len()).map(slot)
}

pub fn chain(operands: &[TensorType], launches: Vec<Launch>) -> Sequence {
    let count = launches.len();
    let slots_after = |done| slots(operands, done, count);
    let steps = launches.into_iter().enumerate().map(|(done, Launch { kernel, blocks, scalars })| Step {
        kernel,
        blocks: blocks.try_into().unwrap_or(u32::MAX),
        buffers: slots_after(done).chain(slots_after(done + 1)).collect(),
        scalars,
    });
    let scratch_bytes = if count > 1 { operands.iter().map(TensorType::bytes).collect() } else { Vec::new() };
    Sequence { steps: steps.collect(), scratch_bytes }
}
