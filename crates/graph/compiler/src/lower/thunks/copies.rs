//! Emits the copies that start a loop or end a region. Inside a loop, one kernel makes several small ones.
//!
//! A solver carries a dozen counters and flags, and a launch for each would take longer than the step itself.

use ferrox_ir::Space;
use ferrox_kernel_ir::{Access, Address, Binary, Builder, Comparison, Kernel, Storage, WARP};
use ferrox_program::{Launch, ThunkInfo, ThunkKind};
use itertools::Itertools;

use super::Region;
use crate::lower::buffers::BufferId;
use crate::lower::moves::{self, Move};

/// A thread holds 16 bytes of each copy, so this many take 96 registers.
const MOST_COPIES: usize = 24;
/// As many threads as an H100 holds at once. A copy with more vectors than that takes longer than its launch.
const MOST_VECTORS: usize = 1 << 18;
const MOST_THREADS: usize = 256;

/// How the threads share the bytes of one copy. Each takes one vector.
#[derive(Clone, Copy)]
struct Vectors {
    storage: Storage,
    width: usize,
    count: usize,
}

impl Vectors {
    fn of(bytes: usize) -> Self {
        let (storage, width) = match bytes.trailing_zeros() {
            0 => (Storage::U8, 1),
            1 => (Storage::U16, 1),
            zeros => (Storage::I32, 1 << (zeros.min(4) - 2)),
        };
        Self { storage, width, count: bytes / (storage.bytes() * width) }
    }
}

impl Region<'_, '_> {
    /// Has the effect of making all the `moves` at once. No two have the same destination.
    pub(super) fn copy_all(&mut self, mut moves: Vec<Move>) {
        moves.retain(|(source, destination)| source != destination);
        let buffers = &self.lowering.buffers;
        let is_on_device =
            |&(source, destination): &Move| [source, destination].map(|id| buffers.space(id)) == [Space::Device; 2];
        let joins = self.lowering.joins_copies && self.lowering.loops > 0 && moves.iter().all(is_on_device);
        // Only copies of one size can depend on each other, so these two kinds may pass each other.
        let is_small =
            |&(source, _): &Move| joins && (1..=MOST_VECTORS).contains(&Vectors::of(buffers.bytes(source)).count);
        let (small, others): (Vec<_>, Vec<_>) = moves.into_iter().partition(is_small);
        for (source, destination) in moves::sequence(others, &mut self.lowering.buffers) {
            self.copy(source, destination);
        }
        if small.len() <= MOST_COPIES {
            return self.copy_at_once(&small);
        }
        let mut group: Vec<Move> = Vec::new();
        for (source, destination) in moves::sequence(small, &mut self.lowering.buffers) {
            if group.len() == MOST_COPIES || group.iter().any(|&(_, written)| written == source) {
                self.copy_at_once(&std::mem::take(&mut group));
            }
            group.push((source, destination));
        }
        self.copy_at_once(&group);
    }

    /// Reads every source before it writes any destination.
    fn copy_at_once(&mut self, moves: &[Move]) {
        if moves.len() < 2 {
            return moves.iter().for_each(|&(source, destination)| self.copy(source, destination));
        }
        let written = moves.iter().map(|&(_, destination)| destination).collect_vec();
        let buffers = &mut self.lowering.buffers;
        let copies = moves.iter().map(|(source, _)| (Vectors::of(buffers.bytes(*source)), written.contains(source)));
        let (kernel, blocks) = kernel(&copies.collect_vec());
        let buffers = moves.iter().flat_map(|&pair| <[BufferId; 2]>::from(pair)).map(|id| buffers.slice(id)).collect();
        let launch = Launch { kernel: self.lowering.variants.add(kernel), blocks, buffers, scalars: Vec::new() };
        let info = ThunkInfo { id: self.next_id(), annotation: "copies".into(), ..ThunkInfo::default() };
        self.push(info, ThunkKind::Kernel(launch));
        self.just_written = Some(written);
    }
}

/// The kernel and its blocks. It takes the source and the destination of each copy, which comes with whether its source
/// is the destination of another. The same thread then takes the same bytes of both.
fn kernel(copies: &[(Vectors, bool)]) -> (Kernel, u32) {
    let most = copies.iter().map(|(vectors, _)| vectors.count).max().unwrap_or(1);
    let threads = most.next_multiple_of(WARP).min(MOST_THREADS);
    let mut b = Builder::new("copies_kernel", threads as u32, false);
    let (block, thread) = (b.block(), b.thread());
    let first = b.binary_with(Binary::Mul, block, threads as i64);
    let own = b.add(first, thread);

    let load = |&(Vectors { storage, width, count }, is_overwritten): &(Vectors, bool)| {
        let source = b.buffer(storage, if is_overwritten { Access::ReadWrite } else { Access::Read });
        let destination = b.buffer(storage, Access::ReadWrite);
        let index = b.binary_with(Binary::Mul, own, width as i64);
        let is_inside = b.compare_with(Comparison::Lt, own, count as i64);
        let values = b.choose(
            is_inside,
            |b| b.load(Address { array: source, index, offset: 0 }, width),
            |b| std::iter::repeat_n(b.int(storage.register(), 0), width).collect(),
        );
        (is_inside, Address { array: destination, index, offset: 0 }, values)
    };
    for (is_inside, address, values) in copies.iter().map(load).collect_vec() {
        b.when(is_inside, |b| b.store(address, &values));
    }
    (b.finish(), most.div_ceil(threads) as u32)
}
