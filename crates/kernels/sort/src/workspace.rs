//! A block's shared memory. Keys stay in the slots they were loaded to, and only an order of the slots is sorted.

use ferrox_elementwise::storage;
use ferrox_kernel_ir::{Array, Binary, Builder, Comparison, Reg, Regs, Storage, Type, WARP};

use crate::merge::{Merge, Run};
use crate::problem::{Buffers, Problem, divide, load, load_each, store, store_each};
use crate::tiling::SortTiling;

pub struct Workspace {
    keys: Vec<Array>,
    /// Two orders of the slots, one after the other, so that a merge can read one and write the other.
    pub order: Array,
    /// For each thread, where in the left run its share of a merge began.
    starts: Array,
    /// For each warp, whether it saw an inconsistency.
    faults: Array,
    threads: usize,
}

/// One element that a thread writes out: the offsets to copy it from and to, and whether there is one at all.
pub struct Transfer {
    pub source: Reg,
    pub destination: Reg,
    pub exists: Reg,
}

impl Workspace {
    pub fn new(b: &mut Builder, problem: &Problem, threads: usize, slots: usize) -> Self {
        Self {
            keys: problem.key_elements().map(|key| b.shared(storage(key), slots as u32)).collect(),
            order: b.shared(Storage::U16, 2 * slots as u32),
            starts: b.shared(Storage::I32, threads as u32),
            faults: b.shared(Storage::I32, (threads / WARP) as u32),
            threads,
        }
    }

    /// Copies keys to slots from offsets, both given in `places`, and waits for the block.
    pub fn fill(&self, b: &mut Builder, buffers: &Buffers, places: &[(Reg, Reg)]) {
        let keys: Vec<_> = places.iter().map(|&(_, offset)| load_each(b, &buffers.keys, offset)).collect();
        places.iter().zip(keys).for_each(|(&(slot, _), keys)| store_each(b, &self.keys, slot, &keys));
        b.barrier();
    }

    /// `slot`, and then its keys.
    pub fn fetch(&self, b: &mut Builder, slot: Reg) -> Regs {
        [slot].into_iter().chain(load_each(b, &self.keys, slot)).collect()
    }

    /// Does this thread's `share` of a merge of neighbouring runs, into the order that begins at `order_start`, and
    /// waits for the block. Returns whether the share failed to end where the next thread's began.
    pub fn merge(&self, b: &mut Builder, merge: &Merge, share: Run, last: Reg, order_start: Reg) -> Reg {
        let before = b.sub(share.start, merge.left.start);
        let from_left = merge.split(b, before);
        let from_right = b.sub(before, from_left);
        let from = [b.add(merge.left.start, from_left), b.add(merge.right.start, from_right)];
        let reached = merge.run(b, from, last, share, |b, position, slot| {
            let index = b.add(order_start, position);
            store(b, self.order, index, slot);
        });
        let thread = b.thread();
        store(b, self.starts, thread, from[0]);
        b.barrier();
        let next_thread = b.binary_with(Binary::Add, thread, 1);
        let next_thread = b.binary_with(Binary::And, next_thread, self.threads as i64 - 1);
        let next_start = load(b, self.starts, next_thread);
        let is_followed = b.compare(Comparison::Lt, share.end, merge.right.end);
        let differs = b.compare(Comparison::Ne, reached, next_start);
        b.and(is_followed, differs)
    }

    /// If any of a `group` of neighbouring threads `failed`, each puts its `share` of the slots back in their first
    /// order. Waits for the block.
    pub fn repair(&self, b: &mut Builder, failed: Reg, group: usize, share: Run, order_start: Reg) {
        let mut faults = any_in_warp(b, failed, group.min(WARP));
        if group > WARP {
            let thread = b.thread();
            let (warp, lane) = divide(b, thread, WARP);
            let is_first = b.compare_with(Comparison::Eq, lane, 0);
            b.when(is_first, |b| store(b, self.faults, warp, faults));
            b.barrier();
            for distance in 1..group / WARP {
                let other = b.binary_with(Binary::Xor, warp, distance as i64);
                let other = load(b, self.faults, other);
                faults = b.or(faults, other);
            }
        }
        let is_sound = b.compare_with(Comparison::Eq, faults, 0);
        let end = b.select(is_sound, share.start, share.end);
        b.for_range(share.start, end, 1, |b, slot| {
            let index = b.add(order_start, slot);
            store(b, self.order, index, slot);
        });
        b.barrier();
    }
}

/// An I32 that is 1 if `condition` holds for any of a `group` of neighbouring threads of one warp, and else 0.
pub fn any_in_warp(b: &mut Builder, condition: Reg, group: usize) -> Reg {
    let [no, yes] = [0, 1].map(|value| b.int(Type::I32, value));
    (0..group.ilog2()).fold(b.select(condition, yes, no), |any, bit| {
        let other = b.shuffle_xor(any, 1 << bit);
        b.or(any, other)
    })
}

/// Copies, for every operand, what `transfer` gives for each of the thread's [striped](SortTiling::striped) numbers.
pub fn write_out(
    b: &mut Builder,
    buffers: &Buffers,
    tiling: SortTiling,
    transfer: impl Fn(&mut Builder, Reg) -> Transfer,
) {
    // Loads are batched to overlap their latencies. Larger batches would take registers, and so cost occupancy.
    const LARGEST_BATCH: usize = 5;
    let batch = tiling.items.div_ceil(tiling.items.div_ceil(LARGEST_BATCH));
    let (numbers, end) = (tiling.striped(b), b.int(Type::I32, tiling.slots() as i64));
    b.for_range(numbers[0], end, (batch * tiling.threads) as i64, |b, first| {
        let transfer_of = |item: usize| {
            // The last batch is filled up with repeats.
            let number = b.binary_with(Binary::Add, first, (item * tiling.threads) as i64);
            let number = b.min(number, numbers[tiling.items - 1]);
            transfer(b, number)
        };
        let transfers: Vec<_> = (0..batch).map(transfer_of).collect();
        for (&source, &destination) in buffers.sources.iter().zip(&buffers.destinations) {
            let values: Vec<_> = transfers.iter().map(|transfer| load(b, source, transfer.source)).collect();
            for (transfer, value) in transfers.iter().zip(values) {
                b.when(transfer.exists, |b| store(b, destination, transfer.destination, value));
            }
        }
    });
}
