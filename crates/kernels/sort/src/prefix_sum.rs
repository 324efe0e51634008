//! Prefix sums over the threads of a block.

use ferrox_kernel_ir::{Binary, Builder, Comparison, Reg, Storage, Type, WARP};

use crate::problem::{divide, load, store};

/// The sum of an I32 over the threads before this one, and over all `threads`, which are a power of two of warps.
pub fn prefix_sum(b: &mut Builder, value: Reg, threads: usize) -> (Reg, Reg) {
    let thread = b.thread();
    let (warp, lane) = divide(b, thread, WARP);
    let (mut before, mut total) = (b.int(Type::I32, 0), value);
    for step in 0..WARP.ilog2() {
        let other = b.shuffle_xor(total, 1 << step);
        let side = b.binary_with(Binary::And, lane, 1 << step);
        let (is_lower, sum) = (b.compare_with(Comparison::Eq, side, 0), b.add(before, other));
        before = b.select(is_lower, before, sum);
        total = b.add(total, other);
    }

    let warps = threads / WARP;
    let totals = b.shared(Storage::I32, warps as u32);
    let is_first = b.compare_with(Comparison::Eq, lane, 0);
    b.when(is_first, |b| store(b, totals, warp, total));
    b.barrier();
    let (_, source) = divide(b, lane, warps);
    let mut total = load(b, totals, source);
    let (zero, is_earlier) = (b.int(Type::I32, 0), b.compare(Comparison::Lt, source, warp));
    let mut earlier = b.select(is_earlier, total, zero);
    for step in 0..warps.ilog2() {
        [earlier, total] = [earlier, total].map(|sum| {
            let other = b.shuffle_xor(sum, 1 << step);
            b.add(sum, other)
        });
    }
    (b.add(before, earlier), total)
}
