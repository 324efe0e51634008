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
mod launch;
mod merge;
mod merge_pass;
mod prefix_sum;
mod problem;
mod radix;
mod sequential;
mod tile;
mod tiling;
mod workspace;

use ferrox_device_model::{Processor, Target};
use ferrox_ir::{Graph, TensorType};
use ferrox_kernel_ir::Sequence;

use key::Key;
use launch::chain;
use problem::Problem;
use radix::Radix;
use tiling::SortTiling;

/// Sorts `operands`, which are real and not empty, along `axis`. The comparator takes two elements of each in turn.
pub fn sort(operands: &[TensorType], axis: usize, comparator: &Graph, target: &Target) -> Sequence {
    let problem = Problem::new(operands, axis, comparator, target);
    let chooser = target.chooser((operands, axis, comparator));
    let sequence = match &target.processor {
        Processor::Core(core) => {
            Key::in_turn(comparator).and_then(|keys| cpu_radix::sequence(&problem, &keys, core.sort_cycles, &chooser))
        }
        Processor::Multiprocessor(sm) => SortTiling::choose(&problem, &chooser).map(|tiling| {
            let runs = tiling.tiles_per_row(&problem);
            let radix = Key::of(comparator).and_then(|key| Radix::new(&problem, key)).filter(|_| runs > 1);
            let seconds = |radix: &Option<Radix>| match radix {
                Some(radix) => radix.seconds(&sm.sort_times),
                None => merge_pass::seconds(&problem, runs, &sm.sort_times),
            };
            match chooser.cheapest([None].into_iter().chain(radix.map(Some)), seconds).flatten() {
                Some(radix) => radix.sequence(operands),
                None => {
                    let merges = merge_pass::launches(&problem, tiling);
                    chain(operands, [tile::launch(&problem, tiling)].into_iter().chain(merges).collect())
                }
            }
        }),
    };
    sequence.unwrap_or_else(|| chain(operands, sequential::launches(&problem)))
}
