//! How a GPU's merge sort deals rows to blocks and threads.

use ferrox_device_model::{Capability, Chooser};
use ferrox_kernel_ir::{Binary, Builder, Reg, Storage, Type, VECTOR_BYTES};

use crate::merge::Run;
use crate::problem::Problem;

/// What a kernel may have, less what the small arrays need.
const SHARED_BYTES: usize = Capability::MOST_STATIC_SHARED_BYTES - (2 << 10);
/// The threads of a block that sorts one tile, in order of preference.
const BLOCK_SIZES: [usize; 3] = [256, 128, 64];
/// Those of a block that sorts several short rows.
const SHORT_ROWS_BLOCK: usize = 128;

#[derive(Clone, Copy)]
pub struct SortTiling {
    /// In a block; a power of two, and at least two warps.
    pub threads: usize,
    /// The threads that share a tile; a power of two. Where a row has several tiles, a whole block.
    pub group: usize,
    /// For each thread. It is odd, which spreads the threads' shares over the banks of shared memory.
    pub items: usize,
}

impl SortTiling {
    /// A smaller block is taken if fewer items than this would fit for each thread.
    const LEAST_ITEMS: usize = 3;
    /// Each thread begins with an insertion sort, which suits about this many items.
    const USUAL_ITEMS: usize = 9;
    /// It gets up to this many if that saves a launch.
    const MOST_ITEMS: usize = 13;

    /// None if too few keys fit in shared memory.
    pub fn choose(problem: &Problem, chooser: &Chooser) -> Option<Self> {
        let capacity = capacity(problem);
        let threads =
            chooser.first(BLOCK_SIZES.into_iter().filter(|threads| Self::LEAST_ITEMS * threads <= capacity))?;
        let most_items = ((capacity / threads - 1) | 1).min(Self::MOST_ITEMS);
        let most_items = chooser.usually(most_items, (Self::LEAST_ITEMS..most_items).step_by(2));
        let groups = |items: usize| problem.length.div_ceil(items).next_power_of_two();
        let usual_group = groups(most_items.min(Self::USUAL_ITEMS));
        // All that would be needed to sort a row as one tile.
        let row_threads = if usual_group <= threads { usual_group } else { groups(most_items) };
        let group = row_threads.min(threads);
        Some(Self {
            threads: group.max(threads.min(SHORT_ROWS_BLOCK)),
            group,
            items: problem.length.div_ceil(row_threads) | 1,
        })
    }

    pub fn tile_length(self) -> usize {
        self.group * self.items
    }

    pub fn tiles_per_row(self, problem: &Problem) -> usize {
        problem.length.div_ceil(self.tile_length())
    }

    pub fn slots(self) -> usize {
        self.threads * self.items
    }

    pub fn tiles_per_block(self) -> usize {
        self.threads / self.group
    }

    /// The numbers below [`SortTiling::slots`] that fall to this thread when neighbours take neighbours.
    pub fn striped(self, b: &mut Builder) -> Vec<Reg> {
        let thread = b.thread();
        (0..self.items).map(|item| b.binary_with(Binary::Add, thread, (item * self.threads) as i64)).collect()
    }

    /// The neighbouring slots below `limit` whose order this thread writes.
    pub fn share(self, b: &mut Builder, limit: Reg) -> Run {
        let (thread, items) = (b.thread(), b.int(Type::I32, self.items as i64));
        let start = b.mul(thread, items);
        Run::within(b, start, items, limit)
    }
}

/// How many elements fit in a block's [workspace](crate::workspace), each with its keys and its places in two orders.
fn capacity(problem: &Problem) -> usize {
    let alignment = VECTOR_BYTES * problem.key_elements().len();
    let key_bytes: usize = problem.key_elements().map(|key| key.bytes()).sum();
    SHARED_BYTES.saturating_sub(alignment) / (key_bytes + 2 * Storage::U16.bytes())
}
