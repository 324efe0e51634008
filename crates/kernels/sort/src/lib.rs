//! A stable sort of several arrays: by [radix] if the comparator compares a [key] and that is quicker, and otherwise
//! by merging. The CPU has [a radix sort of its own](cpu_radix), which takes several keys.
//!
//! On a GPU one launch sorts [tiles](tile) in shared memory, and each further launch [merges](merge_pass) pairs of sorted
//! runs. Threads and blocks find their shares of a merge by [searching its path](merge). An inconsistent comparator,
//! such as `<` on NaNs, can make those shares overlap. That is always checked, and the elements concerned then stay
//! in the order they had, so that the result is still a permutation.

mod cpu_items;
mod cpu_radix;
mod key;
mod merge;
mod merge_pass;
mod prefix_sum;
mod problem;
mod radix;
mod sequential;
mod tile;
mod workspace;

use std::sync::Arc;

use ferrox_device_model::Target;
use ferrox_ir::{Graph, TensorType};
use ferrox_kernel_ir::{Kernel, Sequence, Slot, Step};

use key::Key;
use problem::Problem;
use radix::Radix;
use tile::SortTiling;

/// Sorts `operands`, which are real and not empty, along `axis`. The comparator takes two elements of each in turn.
pub fn sort(operands: &[TensorType], axis: usize, comparator: &Graph, target: &Target) -> Sequence {
    let problem = Problem::new(operands, axis, comparator, target);
    if !target.is_gpu()
        && let Some(sequence) = Key::in_turn(comparator).and_then(|keys| cpu_radix::sequence(&problem, &keys))
    {
        return sequence;
    }
    let launches = match SortTiling::choose(&problem).filter(|_| target.is_gpu()) {
        Some(tiling) => {
            let radix = Key::of(comparator).and_then(|key| Radix::new(&problem, key));
            if let Some(radix) = radix.filter(|radix| radix.beats_merging(tiling.tiles_per_row(&problem))) {
                return radix.sequence(operands);
            }
            [tile::launch(&problem, tiling)].into_iter().chain(merge_pass::launches(&problem, tiling)).collect()
        }
        None => sequential::launches(&problem),
    };
    chain(operands, launches)
}

/// A launch whose buffers are a source for each operand, and then a destination for each.
struct Launch {
    kernel: Arc<Kernel>,
    blocks: usize,
    scalars: Vec<i64>,
}

/// Where the arrays are after `done` of `count` passes: by turns in scratch memory and the outputs, ending in those.
fn slots(operands: &[TensorType], done: usize, count: usize) -> impl Iterator<Item = Slot> + Clone + use<> {
    let slot = match done {
        0 => Slot::Input,
        _ if (count - done).is_multiple_of(2) => Slot::Output,
        _ => Slot::Scratch,
    };
    (0..operands.len()).map(slot)
}

fn chain(operands: &[TensorType], launches: Vec<Launch>) -> Sequence {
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
