//! The kernel templates for fused attention on tensor cores, in the manner of FlashAttention. [`attention`] takes an
//! [`Attention`] op, which the compiler's `attention` pass has made, and gives one launch: the forward kernel, that for
//! dQ, or that for dK and dV.
//!
//! All three have one shape. The *rows* are the queries and the *columns* the keys, or the reverse for dK and dV. A
//! block keeps some rows in shared memory, and takes the columns a tile at a time, through a pipeline of asynchronous
//! copies. A first matmul of the two gives a tile of scores. The op's regions, such as masks and biases, are evaluated
//! on those in registers. A second matmul, of the result and the columns, adds to accumulators that stay in registers
//! to the end. Each accumulator belongs to one thread, so nothing is atomic, and the price is that dQ and dK both
//! compute the scores. The tiles, their layouts and the pipeline are those of [`ferrox_tile`].
//!
//! | To change | Edit |
//! | --- | --- |
//! | The online softmax, or the formulas of the gradients | `forward.rs`, `backward.rs` |
//! | How masks and biases are read and applied | `scores.rs` |
//! | Which tiles are in shared memory, and the matmuls that read them | `operands.rs` |
//! | Which block takes which rows, and how outputs are stored | `block.rs` |
//! | What must fit in registers and shared memory | `tiling.rs` |
//! | The tile sizes, and their order of preference | [`ferrox_device_model::Multiprocessor::attention_blocks`] |

mod backward;
mod block;
mod forward;
mod operands;
mod scores;
mod tiling;

use ferrox_device_model::Target;
use ferrox_ir::Attention;
use ferrox_kernel_ir::{Sequence, Slot, Step};

use block::Block;
use tiling::AttentionTiling;

/// Whether [`attention`] has a kernel for `op`, whose inputs need not be listed yet.
pub fn attention_fits(op: &Attention, target: &Target) -> bool {
    AttentionTiling::choose(op, target).is_some()
}

/// `None` unless the op [fits](attention_fits).
pub fn attention(op: &Attention, target: &Target) -> Option<Sequence> {
    let tiling = AttentionTiling::choose(op, target)?;
    let mut block = Block::new(op, tiling, target);
    if op.is_forward() {
        forward::emit(&mut block);
    } else {
        backward::emit(&mut block);
    }
    let step = Step {
        kernel: block.b.finish().into(),
        blocks: (op.batch.iter().product::<usize>() * op.rows_and_columns()[0].div_ceil(tiling.rows())) as u32,
        buffers: (0..op.inputs.len())
            .map(Slot::Input)
            .chain((0..op.result_types().count()).map(Slot::Output))
            .collect(),
        scalars: Vec::new(),
    };
    Some(Sequence { steps: vec![step], scratch_bytes: Vec::new() })
}
