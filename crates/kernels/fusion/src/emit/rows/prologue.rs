//! Computes a matmul's [`Prologue`] with all the threads of a block.

use ferrox_kernel_ir::Regs;
use itertools::{Itertools, iproduct};

use super::RowKernel;
use crate::access::Within;
use crate::emit::emitter::Emitter;
use crate::emit::memory::{Memory, Place};
use crate::emit::stores::Stores;
use crate::index::Index;
use crate::schedule::Schedule;
use crate::survey::Prologue;

/// Afterwards the emitter loads the prologue's value from shared memory.
pub(in crate::emit) fn emit_prologue(
    e: &mut Emitter,
    prologue: &Prologue,
    schedule: Schedule,
    thread: Index,
    block: Index,
) {
    let (&Prologue { value, columns, ref outputs, ref survey, .. }, ty) = (prologue, e.graph.ty(prologue.value));
    let array = e.b.shared(ferrox_elementwise::storage(ty.element), ty.count() as u32);
    let (results, is_first) = (e.graph.results(), e.holds(Within { index: block, size: 1 }));
    let [slot, lane] = e.unravel(thread, [schedule.slots, schedule.lanes]);
    let mut kernel = RowKernel::new(e, schedule, &[], slot, lane);
    kernel.rows = kernel.rows_of(slot);
    (1..=survey.stages()).for_each(|stage| kernel.stage(survey, stage));
    kernel.over_columns(columns, Regs::new(), |kernel, nothing, chunks| {
        for chunk in chunks {
            let mut elements = |value| {
                let element = |(row, &column)| {
                    kernel.e.provided.row = row;
                    let index = kernel.e.indices.join(kernel.rows[row], columns, column);
                    (index, kernel.e.element(value, index))
                };
                iproduct!(0..schedule.jam, &chunk.columns).map(element).collect_vec()
            };
            let stored = results.iter().enumerate().filter(|(_, result)| outputs.contains(result));
            let (outputs, own) =
                (stored.map(|(position, &result)| (position, elements(result))).collect(), elements(value));
            kernel.e.when(chunk.exists, |e| e.store_to(array, ty.element, own));
            let condition = kernel.e.b.and(is_first, chunk.exists);
            kernel.e.flush(Stores { condition, outputs });
        }
        nothing
    });
    e.b.barrier();
    e.places.insert(value, Place::Memory(Memory { changes: true, ..Memory::dense(array, ty.count()) }));
}
