//! The kernel templates for a stable sort of several arrays. [`sort`] takes their types, a comparator and a target,
//! and gives a [`Sequence`] of launches with the scratch memory that they need.
//!
//! | Method | Modules | When |
//! | --- | --- | --- |
//! | GPU merge sort | `tiling`, `tile`, `merge_pass` | Any comparator |
//! | GPU radix sort | `radix` | The comparator compares one `key`, and this is predicted to be quicker |
//! | CPU radix sort | `cpu_radix`, `cpu_items` | It compares one or more keys, and this is predicted to be quicker |
//! | Merging, a thread to each merge | `sequential` | Otherwise on a CPU, and for keys too wide for shared memory |
//!
//! In the GPU's merge sort one launch sorts tiles in shared memory, and each further launch merges pairs of sorted
//! runs. Threads and blocks find their shares of a merge by searching its merge path. An inconsistent comparator,
//! such as `<` on NaNs, can make those shares overlap. That is always checked, and the elements concerned then stay
//! in the order they had, so that the result is still a permutation.
//!
//! # Extending it
//!
//! A new method is a module that turns a `Problem` into a `Sequence`, and a candidate in [`sort`].
//!
//! A template for another op is a crate like this one, with a function from the op and the target to a `Sequence`.
//! Write its kernels with [`ferrox_kernel_ir::Builder`], inline its regions with [`ferrox_elementwise::apply`], and
//! make its choices through [`Target::chooser`], so that random schedules test them all. Then call it from the
//! compiler's `lower/kernels.rs`.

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

pub struct Sort {
    pub sequence: Sequence,
    /// The predicted time of each launch on a GPU. It is empty for the methods that have no model.
    pub seconds: Vec<f64>,
}

/// Sorts `operands`, which are real and not empty, along `axis`. The comparator takes two elements of each in turn.
pub fn sort(operands: &[TensorType], axis: usize, comparator: &Graph, target: &Target) -> Sort {
    let problem = Problem::new(operands, axis, comparator, target);
    let chooser = target.chooser((operands, axis, comparator));
    let untimed = |sequence| Sort { sequence, seconds: Vec::new() };
    let sort = match &target.processor {
        Processor::Core(core) => Key::in_turn(comparator)
            .and_then(|keys| cpu_radix::sequence(&problem, &keys, core.sort_cycles, &chooser))
            .map(untimed),
        Processor::Multiprocessor(sm) => SortTiling::choose(&problem, &chooser).map(|tiling| {
            let runs = tiling.tiles_per_row(&problem);
            let radix = Key::of(comparator).and_then(|key| Radix::new(&problem, key)).filter(|_| runs > 1);
            let seconds = |radix: &Option<Radix>| match radix {
                Some(radix) => radix.seconds(&sm.sort_times),
                None => merge_pass::seconds(&problem, runs, &sm.sort_times),
            };
            let total = |radix: &Option<Radix>| seconds(radix).into_iter().sum();
            let chosen = chooser.cheapest([None].into_iter().chain(radix.map(Some)), total).flatten();
            let sequence = match &chosen {
                Some(radix) => radix.sequence(operands),
                None => {
                    let merges = merge_pass::launches(&problem, tiling);
                    chain(operands, [tile::launch(&problem, tiling)].into_iter().chain(merges).collect())
                }
            };
            Sort { sequence, seconds: seconds(&chosen) }
        }),
    };
    sort.unwrap_or_else(|| untimed(chain(operands, sequential::launches(&problem))))
}
