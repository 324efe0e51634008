//! Attention and its gradients on tensor cores.
//!
//! All three kernels have one shape. A [block] keeps some rows in shared memory, and takes the columns a tile at a
//! time, through a [pipeline] of asynchronous copies. It multiplies the two into scores, [evaluates](scores) the
//! op's regions on them in registers, and multiplies the result with the columns again, into sums that stay in
//! registers to the end. Each sum belongs to one thread, so nothing is atomic, and the price is that dQ and dK both
//! compute the scores.

mod backward;
mod block;
mod forward;
mod pipeline;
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
