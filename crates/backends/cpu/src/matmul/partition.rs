//! Cuts a matmul into blocks, and shares them among threads.
//!
//! The cuts along the K dimension follow from the shape alone, and no other cut changes the order of a sum. So the bits
//! do not depend on the number of threads.

use std::ops::Range;

use rayon::prelude::*;

use super::block::Block;
use super::microkernels::{DOT_ROWS, MOST_LANES, ROWS};
use super::problem::Matmul;
use super::vector::Element;
use super::walk::{Matrix, Walk};

/// Fewer multiplications than this take less time than waking a thread.
pub const TASK_WORK: usize = 1 << 21;
/// Reading an element of an operand takes about as long as this many multiplications.
const READING_WORK: usize = 12;
/// The longest K of a slab (BLIS's `KC`): in general, for dot products, and where the right operand is only streamed.
const MOST_SLAB_K: usize = 384;
const MOST_DOT_K: usize = 4096;
const MOST_STREAMED_K: usize = 16;
/// A right operand is streamed only if it has more columns than this.
const UNSTREAMED_COLUMNS: usize = 64;
/// The size of a packed slab, with 512-bit vectors and without. Processors with wider vectors have larger caches.
const WIDE_SLAB_BYTES: usize = 512 << 10;
const NARROW_SLAB_BYTES: usize = 256 << 10;
/// Enough rows that packing a slab costs little beside them.
const MOST_ROWS: usize = 128 * ROWS;
const MOST_COLUMNS: usize = 1024;
/// A matmul with few results splits its K dimension into at most this many pieces, with this many partial sums in all.
const MOST_PIECES: usize = 32;
const MOST_PARTIAL_SUMS: usize = 1 << 19;
const LEAST_PIECE_K: usize = 2048;
/// A thread's slab of the right operand and its rows of the left one, packed, fit in this.
const PACKED_BYTES: usize = 1 << 20;

/// The number of problems, and the distance between them in the left operand, the right one and the result.
#[derive(Clone, Copy)]
pub struct Batch(pub usize, pub [usize; 3]);

impl<L: Element<Accumulator = E::Accumulator>, E: Element, R: Element<Accumulator = E::Accumulator>> Matmul<L, E, R> {
    /// # Safety
    ///
    /// The sizes agree and none is zero. Each matrix of the batch lies within its array, the result's elements are
    /// distinct and no one else uses them, and the processor can run the microkernels.
    pub unsafe fn compute(self, batch @ Batch(count, [lhs, rhs, result]): Batch, may_split_k: bool) {
        // SAFETY: the caller's promises are passed on.
        unsafe {
            match self.is_better_transposed() {
                true => self.transposed().as_it_lies(Batch(count, [rhs, lhs, result]), may_split_k),
                false => self.as_it_lies(batch, may_split_k),
            }
        }
    }

    unsafe fn as_it_lies(&self, batch @ Batch(count, _): Batch, may_split_k: bool) {
        let [m, n, k] = self.sizes();
        // With few results, threads share out the K dimension.
        let pieces = (k / LEAST_PIECE_K)
            .min(MOST_PARTIAL_SUMS / (count * m * n))
            .min(work(count, [m, n, k]) / TASK_WORK)
            .min(MOST_PIECES);
        // SAFETY: the caller's promises are passed on.
        unsafe {
            if may_split_k && pieces > 1 {
                self.in_pieces(batch, 1 << pieces.ilog2())
            } else {
                self.in_blocks(batch, 1)
            }
        }
    }

    /// Vectors lie along the result's rows, which should fill them. And a small operand is the cheaper to transpose.
    fn is_better_transposed(&self) -> bool {
        let [m, n, k] = self.sizes();
        let spares_packing =
            E::IS_ACCUMULATOR && !self.rhs.is_row_major() && m.is_multiple_of(16) && n >= 4 * m && k >= 8 * m;
        (n <= DOT_ROWS && m > n) || spares_packing
    }

    fn problem(&self, index: usize, Batch(_, [lhs, rhs, result]): Batch) -> Self {
        let (lhs, rhs) = (self.lhs.moved(index * lhs), self.rhs.moved(index * rhs));
        Self { lhs, rhs, result: self.result.moved(index * result), ..*self }
    }

    unsafe fn in_pieces(&self, batch @ Batch(count, [lhs_stride, rhs_stride, _]): Batch, pieces: usize) {
        let [m, n, k] = self.sizes();
        let mut sums = vec![E::Accumulator::default(); count * pieces * m * n];
        let (all, &Self { lhs, rhs, lhs_microkernels, microkernels, .. }) = (sums.as_mut_ptr_range(), self);
        let result = Matrix { start: all.start, end: all.end, rows: Walk::line(m, n), columns: Walk::line(n, 1) };
        let partial = Matmul { lhs, rhs, result, accumulates: false, lhs_microkernels, microkernels };
        // SAFETY: the caller vouches for the operands, and `sums` has a matrix for each piece of each problem.
        unsafe { partial.in_blocks(Batch(count, [lhs_stride, rhs_stride, pieces * m * n]), pieces) };
        for (index, sums) in sums.chunks_mut(pieces * m * n).enumerate() {
            let (total, others) = sums.split_at_mut(m * n);
            for other in others.chunks(m * n) {
                total.iter_mut().zip(other).for_each(|(total, &sum)| *total = *total + sum);
            }
            // SAFETY: the caller vouches for the result.
            unsafe {
                self.problem(index, batch).deliver(
                    &Block { rows: 0..m, columns: 0..n, k_range: 0..k, step: k },
                    total,
                    n,
                )
            };
        }
    }

    /// The result of each piece of the K dimension lies after that of the one before.
    unsafe fn in_blocks(&self, batch @ Batch(count, _): Batch, pieces: usize) {
        let ([m, n, k], width, work) = (self.sizes(), self.microkernels.width, work(count, self.sizes()));
        // A few rows only stream the right operand, which memory delivers fastest a few whole rows at a time.
        let is_streamed = m <= 2 * ROWS && n > UNSTREAMED_COLUMNS && self.rhs.is_row_major();
        let piece_k = k.div_ceil(pieces);
        let most_k = match is_streamed {
            _ if self.uses_dot_products() => MOST_DOT_K,
            true => MOST_STREAMED_K,
            false => MOST_SLAB_K,
        };
        let step = piece_k.div_ceil(piece_k.div_ceil(most_k)).next_multiple_of(MOST_LANES);
        let slab_bytes = if self.microkernels.lanes * size_of::<E::Accumulator>() == 64 {
            WIDE_SLAB_BYTES
        } else {
            NARROW_SLAB_BYTES
        };
        let widest = match m <= 2 * ROWS && !self.rhs.is_row_major() {
            _ if self.uses_dot_products() => MOST_COLUMNS,
            true => width,
            false => (slab_bytes / size_of::<E::Accumulator>() / step).min(MOST_COLUMNS) / width * width,
        };

        let grid = Grid { problems: count * pieces, sizes: [m, n], units: [ROWS, width], widest, work };
        grid.for_each(|index, rows, columns| {
            let (index, piece) = split(index, pieces);
            let mut matmul = self.problem(index, batch);
            matmul.result = matmul.result.moved(piece * m * n);
            // SAFETY: the caller vouches for the matrices, and each task has a block of its own.
            unsafe {
                matmul.compute_block(&Block { rows, columns, k_range: share(piece, pieces, k, MOST_LANES), step })
            }
        })
    }
}

/// The results of some matmuls of one shape, to be cut into blocks.
pub struct Grid {
    pub problems: usize,
    /// M and N, and what the blocks' edges along each are multiples of.
    pub sizes: [usize; 2],
    pub units: [usize; 2],
    /// The most columns of a block, which is a multiple of their unit.
    pub widest: usize,
    /// That of all the problems.
    pub work: usize,
}

impl Grid {
    /// Calls `compute` with the problem, the rows and the columns of each block, on as many threads as pay.
    pub fn for_each(&self, compute: impl Fn(usize, Range<usize>, Range<usize>) + Sync) {
        let &Self { problems, sizes: [m, n], units: [height, width], widest, work } = self;
        let [tiles, panels] = [m.div_ceil(height), n.div_ceil(width)];
        let [mut down, mut across] = [m.div_ceil(MOST_ROWS), n.div_ceil(widest)];
        let threads = if work < 2 * TASK_WORK { 1 } else { rayon::current_num_threads() };
        // Smaller blocks pack more often, so only a long matmul has spare ones to even out the threads.
        let wanted = (work / TASK_WORK).min(threads).max((work / (16 * TASK_WORK)).min(4 * threads));
        while threads > 1 && problems * down * across < wanted {
            match [2 * down <= tiles, 2 * across <= panels] {
                [true, can_narrow] if !can_narrow || m / down > n / across => down *= 2,
                [_, true] => across *= 2,
                _ => break,
            }
        }
        let tasks = problems * down * across;
        let task = |index: usize| {
            let (index, column) = split(index, across);
            let (index, row) = split(index, down);
            compute(index, share(row, down, m, height), share(column, across, n, width))
        };
        match threads {
            1 => (0..tasks).for_each(task),
            _ => in_parallel(tasks, (TASK_WORK / 2 / (work / tasks).max(1)).max(1), &task),
        }
    }
}

/// The quotient and the remainder. Dividing takes a tenth of a small matmul's time, so it is spared where it can be.
fn split(index: usize, count: usize) -> (usize, usize) {
    if count == 1 { (index, 0) } else { (index / count, index % count) }
}

/// The time of `count` matmuls of that M, N and K, in multiplications.
pub fn work(count: usize, [m, n, k]: [usize; 3]) -> usize {
    (count * (m + READING_WORK) * (n + READING_WORK)).saturating_mul(k)
}

/// The most memory that matmuls take for themselves, if each of their `results` is a sum of `k` terms.
pub fn scratch_bytes(results: usize, k: usize, threads: usize) -> usize {
    // A matrix times a vector has the most reading for each multiplication.
    let work = results.saturating_mul(k).saturating_mul(1 + READING_WORK);
    let threads = threads.min(work.div_ceil(TASK_WORK));
    let pieces = (k / LEAST_PIECE_K).min(MOST_PIECES);
    let partial_sums = if pieces > 1 { MOST_PARTIAL_SUMS.min(results * pieces) } else { 0 };
    let sums = results.min(threads * MOST_ROWS * MOST_COLUMNS) + partial_sums;
    threads * PACKED_BYTES + sums * size_of::<f64>()
}

/// Not generic, so that rayon's machinery is compiled once.
pub fn in_parallel(tasks: usize, fewest: usize, task: &(dyn Fn(usize) + Sync)) {
    (0..tasks).into_par_iter().with_min_len(fewest).with_max_len(fewest).for_each(task);
}

/// One of `parts` nearly equal parts of `0..size`, which start at multiples of `unit`.
fn share(part: usize, parts: usize, size: usize, unit: usize) -> Range<usize> {
    let start = |part: usize| size.div_ceil(unit) * part / parts * unit;
    if parts == 1 { 0..size } else { start(part)..start(part + 1).min(size) }
}
