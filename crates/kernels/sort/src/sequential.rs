//! A bottom-up merge sort in which one thread does each merge: for any comparator on a CPU, and for keys too wide for
//! shared memory.

use std::sync::Arc;

use ferrox_kernel_ir::{Binary, Builder, Kernel, Reg};

use crate::launch::Launch;
use crate::merge::{Merge, Run};
use crate::problem::{Problem, load_each, store_each};

/// Enough to be worth handing to another thread.
const ELEMENTS_PER_BLOCK: usize = 4096;

pub(crate) fn launches(problem: &Problem) -> Vec<Launch> {
    let kernel = Arc::new(kernel(problem));
    let launch = |level| {
        let width = 1usize << level;
        let merges_per_row = problem.length.div_ceil(2 * width);
        let merges_per_block = ELEMENTS_PER_BLOCK.div_ceil(problem.length.min(2 * width));
        Launch {
            kernel: kernel.clone(),
            blocks: (problem.rows * merges_per_row).div_ceil(merges_per_block),
            scalars: vec![width as i64, merges_per_row as i64, merges_per_block as i64],
        }
    };
    (0..problem.length.next_power_of_two().ilog2().max(1)).map(launch).collect()
}

fn kernel(problem: &Problem) -> Kernel {
    let (mut builder, buffers) = problem.begin_kernel("sort", 1);
    let b = &mut builder;
    let [block, width, merges_per_row, merges_per_block] =
        [b.block(), b.scalar(), b.scalar(), b.scalar()].map(|value| b.convert(value, problem.index, true));
    let first = b.mul(block, merges_per_block);
    let total = b.binary_with(Binary::Mul, merges_per_row, problem.rows as i64);
    let merges = Run::within(b, first, merges_per_block, total);
    b.for_range(merges.start, merges.end, 1, |b, merge| {
        let [row, pair] = [Binary::DivUnsigned, Binary::RemUnsigned].map(|op| b.binary(op, merge, merges_per_row));
        let [length, last] = [0, 1].map(|less| b.int(problem.index, problem.length as i64 - less));
        let both_widths = b.add(width, width);
        let start = b.mul(pair, both_widths);
        let left = Run::within(b, start, width, length);
        let right = Run::within(b, left.end, width, length);
        let fetch = |b: &mut Builder, position: Reg| {
            let offset = problem.offset(b, row, position);
            [offset].into_iter().chain(load_each(b, &buffers.keys, offset)).collect()
        };
        let copy = |b: &mut Builder, position, source| {
            let (values, destination) = (load_each(b, &buffers.sources, source), problem.offset(b, row, position));
            store_each(b, &buffers.destinations, destination, &values);
        };
        let output = Run { start: left.start, end: right.end };
        Merge { problem, left, right, fetch: &fetch }.run(b, [left.start, right.start], last, output, copy);
    });
    builder.finish()
}
