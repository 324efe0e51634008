//! The kernel template for fused attention on tensor cores, in the manner of FlashAttention. [`attention`] takes an
//! [`Attention`] op, which the compiler's `attention` pass has made with a tiling from [`tiling`], and gives its launches.
//!
//! Every kernel has one shape. A block keeps a tile of rows in shared memory, and the live tiles of columns pass through
//! a ring of stages. A first matmul of the two gives a tile of scores, on which the op's regions, such as masks and
//! biases, are evaluated in registers. Further matmuls add to accumulators that stay in registers to the end. The
//! warpgroups meet only at the ring, so that one computes exponentials while the tensor cores work for another.
//!
//! | To change | Edit |
//! | --- | --- |
//! | The online softmax, or the formulas of the gradients | `forward.rs`, `backward.rs` |
//! | How the kernel for dK and dV gives dQ too | `across.rs` |
//! | How masks and biases are read and applied | `scores.rs` |
//! | Which tiles of columns are visited | `live.rs` |
//! | Which tiles are in shared memory, who copies them, and the matmuls that read them | `pipeline.rs` |
//! | Which block takes which work, and how its arrays are addressed | `block.rs`, `outputs.rs` |
//! | The sizes of tiles, and what must fit in registers and shared memory | `tiling.rs`, `footprint.rs` |

mod across;
mod backward;
mod block;
mod footprint;
mod forward;
mod live;
mod outputs;
mod pipeline;
mod scores;
mod tiling;

use ferrox_device_model::Target;
use ferrox_ir::Attention;
use ferrox_kernel_ir::{Sequence, Slot, Step};

use block::Block;
pub use tiling::tiling;

pub fn attention(op: &Attention, target: &Target) -> Sequence {
    let mut block = Block::new(op, target);
    if op.is_forward() {
        forward::emit(&mut block);
    } else {
        backward::emit(&mut block);
    }
    let mut sequence = across::clearing_flags(op);
    let (inputs, outputs) = ((0..op.inputs.len()).map(Slot::Input), (0..op.result_types().count()).map(Slot::Output));
    sequence.steps.push(Step {
        kernel: block.b.finish().into(),
        blocks: tiling::blocks(op) as u32,
        buffers: inputs.chain(outputs).chain((0..sequence.scratch_bytes.len()).map(Slot::Scratch)).collect(),
        scalars: Vec::new(),
    });
    sequence
}
