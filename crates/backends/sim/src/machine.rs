//! Runs a launch. Unless its warps are specialised, all of a block's active threads run each statement before the next.

use ferrox_kernel_ir::{Kernel, Statement, TileStatement};

use crate::block::{Block, first_absent};
use crate::cluster::Cluster;
use crate::control::Cursor;
use crate::memory::{Memory, Region};
use crate::tiles::Unfinished;
use crate::{Cause, Fault};

const MAX_SHARED_BYTES: usize = 48 << 10;
const MAX_DYNAMIC_SHARED_BYTES: usize = 227 << 10;

/// `kernel` must have passed [`ferrox_kernel_ir::verify`].
pub(crate) fn run(kernel: &Kernel, blocks: u32, buffers: &[Region<'_>], scalars: &[i64]) -> Result<(), Fault> {
    let outcome = check_launch(kernel, blocks, buffers.len(), scalars.len()).and_then(|()| {
        let mut memory = Memory::new(kernel, buffers);
        let mut members: Vec<_> = (0..kernel.cluster()).map(|_| Block::new(kernel, scalars)).collect();
        let in_segment = kernel.segments.map_or(blocks, |segments| segments.blocks);
        (0..blocks).step_by(members.len()).try_for_each(|first| {
            members.iter_mut().zip(first..).for_each(|(block, index)| block.index = index % in_segment);
            memory.begin_cluster((first / in_segment) as usize);
            match &kernel.specialisation {
                Some(specialisation) => Cluster::new(kernel, specialisation, first, &members, &mut memory).run(),
                None => {
                    in_lockstep(kernel, &members[0], &mut memory).map_err(|f| f.within(format_args!("block {first}")))
                }
            }
        })
    });
    outcome.map_err(|fault| fault.within(format_args!("kernel {}", kernel.name)))
}

fn check_launch(kernel: &Kernel, blocks: u32, buffers: usize, scalars: usize) -> Result<(), Fault> {
    let expected = (kernel.buffers.len(), kernel.scalars as usize);
    let most_shared_bytes = if kernel.resident_blocks.is_some() { MAX_DYNAMIC_SHARED_BYTES } else { MAX_SHARED_BYTES };
    let complaint = if (buffers, scalars) != expected {
        format!("given {buffers} buffers and {scalars} scalars for {} and {}", expected.0, expected.1)
    } else if kernel.shared_bytes() > most_shared_bytes {
        format!("{} bytes of shared memory", kernel.shared_bytes())
    } else if !blocks.is_multiple_of(kernel.cluster()) {
        format!("{blocks} blocks in clusters of {}", kernel.cluster())
    } else {
        return Ok(());
    };
    Err(Fault::new(Cause::Malformed, complaint))
}

fn in_lockstep(kernel: &Kernel, block: &Block, memory: &mut Memory) -> Result<(), Fault> {
    let threads = kernel.threads as usize;
    let (mut cursor, mut unfinished) = (Cursor::new(&kernel.body, 0..threads), Unfinished::default());
    while let Some((statement, active)) = cursor.next(&block.registers) {
        match statement {
            Statement::Barrier | Statement::WarpBarrier if active.len() < threads => {
                let message = format_args!("waits at a barrier that thread {} does not reach", first_absent(0, active));
                return Err(Fault::in_thread(Cause::Divergence, active[0], message));
            }
            Statement::Barrier => memory.barrier(),
            Statement::WarpBarrier => memory.warp_barrier(),
            Statement::Tile(statement)
                if active.len() < threads && !matches!(statement, TileStatement::Copy { .. }) =>
            {
                let message = format_args!("works on tiles without thread {}", first_absent(0, active));
                return Err(Fault::in_thread(Cause::Divergence, active[0], message));
            }
            Statement::Tile(statement) => unfinished.step(statement, &block.registers, memory, active)?,
            _ => block.step(memory, statement, active)?,
        }
    }
    unfinished.end_block()
}
