//! The rules for kernels with specialised warps.

use super::{Checked, Verifier, require};
use crate::{Access, Kernel, MOST_BOX_ROWS, ORIGIN_BYTES, Specialisation, TensorMap, Type, WARP};
use crate::{Addend, Array, Storage, TensorCopy, WarpStatement};

/// PTX's limit on both the arrivals and the bytes that an `mbarrier` can expect.
const MOST_EXPECTED: u32 = (1 << 20) - 1;
/// CUDA's portable limit on a cluster.
const MOST_CLUSTER_BLOCKS: u32 = 8;
/// `cuTensorMapEncodeTiled` takes strides below this.
const STRIDE_LIMIT: u64 = 1 << 40;

pub(super) fn check_declarations(kernel: &Kernel, specialisation: &Specialisation) -> Checked {
    let (Specialisation { barriers, cluster, tensor_maps }, threads) = (specialisation, kernel.threads as usize);
    require!(kernel.resident_blocks.is_some(), "it has specialised warps, but no resident blocks");
    require!(kernel.segments.is_none(), "it has both specialised warps and segments");
    require!(threads.is_multiple_of(WARP), "it has specialised warps, but {threads} threads");
    require!(
        (1..=MOST_CLUSTER_BLOCKS).contains(cluster),
        "a cluster has {cluster} blocks, not 1 to {MOST_CLUSTER_BLOCKS}"
    );
    for (index, arrivals) in barriers.iter().enumerate() {
        require!((1..=MOST_EXPECTED).contains(arrivals), "barrier object {index} expects {arrivals} arrivals");
    }
    for (index, map) in tensor_maps.iter().enumerate() {
        check_map(kernel, map).map_err(|reason| format!("tensor map {index} {reason}"))?;
    }
    Ok(())
}

fn check_map(kernel: &Kernel, &TensorMap { buffer, rows, columns, row_bytes, box_rows, .. }: &TensorMap) -> Checked {
    let access = kernel.buffers.get(buffer as usize).map(|buffer| buffer.access);
    require!(access.is_some(), "is of g{buffer}, which does not exist");
    require!(access != Some(Access::ReadWrite), "is of g{buffer}, which is not read-only");
    require!(rows > 0 && columns > 0, "has {rows} rows and {columns} columns");
    let is_stride = row_bytes.is_multiple_of(ORIGIN_BYTES as u64) && row_bytes < STRIDE_LIMIT;
    require!(is_stride, "has rows {row_bytes} bytes apart, not a multiple of {ORIGIN_BYTES} below {STRIDE_LIMIT}");
    let is_box = box_rows.is_multiple_of(8) && (1..=MOST_BOX_ROWS).contains(&(box_rows as usize));
    require!(is_box, "has boxes of {box_rows} rows, not a multiple of 8 up to {MOST_BOX_ROWS}");
    Ok(())
}

impl Verifier<'_> {
    pub(super) fn warp_statement(&self, statement: WarpStatement) -> Checked {
        let Some(Specialisation { barriers, tensor_maps, .. }) = &self.kernel.specialisation else {
            return Err("it needs a kernel with specialised warps".into());
        };
        if !matches!(statement, WarpStatement::Add(_)) {
            self.read_as(&statement.operands(), Type::I32)?;
        }
        if let Some(offset) = statement.barrier().map(|barrier| barrier.offset) {
            require!((offset as usize) < barriers.len(), "barrier object {offset} does not exist");
        }
        match statement {
            WarpStatement::ArriveExpecting(_, bytes) => {
                require!(bytes <= MOST_EXPECTED, "it expects {bytes} bytes, over {MOST_EXPECTED}");
            }
            WarpStatement::CopyTensor(TensorCopy { map, to, .. }) => {
                require!((map as usize) < tensor_maps.len(), "tensor map {map} does not exist");
                self.storage(to)?;
                require!(matches!(to.array, Array::Shared(_)), "{to} is not in shared memory");
            }
            WarpStatement::ChangeTurn { ended, awaited } => {
                for flag in [ended.flag, awaited.flag] {
                    let is_flag = self.storage(flag)? == Storage::I32 && matches!(flag.array, Array::Global(_));
                    require!(is_flag && self.is_writable(flag.array), "{flag} is not an I32 in a writable buffer");
                }
            }
            WarpStatement::Add(Addend { from, to, length, is_first }) => {
                require!([self.storage(from)?, self.storage(to)?] == [Storage::F32; 2], "it does not add F32s");
                let goes_out = matches!((from.array, to.array), (Array::Shared(_), Array::Global(_)));
                require!(goes_out && self.is_writable(to.array), "it does not add shared memory to a writable buffer");
                require!(length > 0 && length.is_multiple_of(4), "it adds {length} elements, not a multiple of 4");
                self.read_as(&[is_first], Type::Pred)?;
            }
            WarpStatement::Arrive(_)
            | WarpStatement::ArriveInCluster(_)
            | WarpStatement::ArriveAfterCopies(_)
            | WarpStatement::Wait(..)
            | WarpStatement::FenceTiles => {}
        }
        Ok(())
    }

    /// For a statement that is, or that is ordered only by, a barrier for the whole block.
    pub(super) fn has_block_barriers(&self) -> Checked {
        require!(self.kernel.specialisation.is_none(), "specialised warps have no barrier for the whole block");
        Ok(())
    }
}
