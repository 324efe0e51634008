//! One thread's block of a matmul, computed as in BLIS.
//!
//! A *slab* is the part of the right operand for the block's columns and a stretch of the K dimension. It is packed to
//! stay in the second-level cache, and register tiles of the result pass over it. The left operand is read in place,
//! unless it must be widened or is transposed.

use std::cell::RefCell;
use std::ops::Range;
use std::slice;

use super::microkernels::{DOT_ROWS, Dots, MOST_LANES, MicroTile, Packing, Piece, ROWS};
use super::problem::Matmul;
use super::vector::Element;
use super::walk::{Matrix, Run};

/// How many rows of the left operand are packed at a time.
const PACKED_ROWS: usize = 8 * ROWS;
/// A right operand this small stays in the first-level cache as it lies.
const UNPACKED_BYTES: usize = 16 << 10;

pub struct Block {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub k_range: Range<usize>,
    /// The length of a slab along K.
    pub step: usize,
}

/// What a thread keeps between blocks: a few megabytes at most.
#[derive(Default)]
struct Scratch {
    lhs: Floats,
    rhs: Floats,
    accumulators: Floats,
    lists: Lists,
    lhs_rows: Vec<isize>,
    lhs_runs: Vec<Run>,
    result_rows: Vec<isize>,
}

#[derive(Default)]
struct Lists {
    lines: Vec<isize>,
    runs: Vec<Run>,
    pieces: Vec<Piece>,
}

#[derive(Default)]
struct Floats(Vec<CacheLine>);

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// Where the tiles find an operand: each panel of its lines starts `apart` from the last, and has `step` from one
/// index of K to the next.
struct Panels<T> {
    start: *const T,
    apart: usize,
    step: isize,
}

impl<T> Panels<T> {
    fn in_bytes(self) -> Panels<u8> {
        let bytes = size_of::<T>();
        Panels { start: self.start.cast(), apart: self.apart * bytes, step: self.step * bytes as isize }
    }
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

impl Block {
    fn slabs(&self) -> impl Iterator<Item = Range<usize>> {
        let from = |start: usize| (start < self.k_range.end).then(|| start..self.k_range.end.min(start + self.step));
        std::iter::successors(from(self.k_range.start), move |slab| from(slab.end))
    }
}

impl Floats {
    fn reserve<T>(&mut self, count: usize) -> *mut T {
        let lines = (count * size_of::<T>()).div_ceil(size_of::<CacheLine>());
        if self.0.len() < lines {
            self.0.resize(lines, CacheLine([0; 64]));
        }
        self.0.as_mut_ptr().cast()
    }
}

impl Lists {
    /// Cuts the runs into pieces, each within one panel of `width` lines.
    fn cut(&mut self, width: usize, apart: usize) {
        self.pieces.clear();
        let (mut panel, mut filled) = (0, 0);
        for &Run { mut offset, length: mut left } in &self.runs {
            while left > 0 {
                let length = left.min(width - filled);
                self.pieces.push(Piece { run: Run { offset, length }, place: panel + filled });
                (offset, left, filled) = (offset + length as isize, left - length, filled + length);
                if filled == width {
                    (panel, filled) = (panel + apart, 0);
                }
            }
        }
    }
}

impl<L: Element<Accumulator = E::Accumulator>, E: Element, R: Element<Accumulator = E::Accumulator>> Matmul<L, E, R> {
    /// # Safety
    ///
    /// As for [`Matmul::compute`], and no other thread uses this block of the result.
    pub(super) unsafe fn compute_block(&self, block: &Block) {
        let (result, lanes) = (&self.result, self.microkernels.lanes);
        // The two ways add to a result in different orders, so then the choice must not depend on the blocks.
        let columns = if self.accumulates { result.columns.count() } else { block.columns.len() };
        let is_direct = R::IS_ACCUMULATOR && result.columns.stride() == Some(1) && columns & (lanes - 1) == 0;
        SCRATCH.with_borrow_mut(|scratch| {
            // SAFETY: the caller vouches for the matrices. Either place for the accumulators has rows of whole vectors.
            unsafe {
                if is_direct {
                    result.rows.offsets(block.rows.clone(), &mut scratch.result_rows);
                    return self.sum(block, result.start.add(block.columns.start).cast(), self.accumulates, scratch);
                }
                let stride = block.columns.len().next_multiple_of(MOST_LANES);
                let accumulators = scratch.accumulators.reserve(block.rows.len() * stride);
                scratch.result_rows.clear();
                scratch.result_rows.extend((0..block.rows.len()).map(|row| (row * stride) as isize));
                self.sum(block, accumulators, false, scratch);
                let accumulators = slice::from_raw_parts_mut(accumulators, block.rows.len() * stride);
                self.deliver_with(block, accumulators, stride, &mut scratch.lists);
            }
        })
    }

    /// Writes a block of the result, from rows of accumulators that are `stride` apart.
    ///
    /// # Safety
    ///
    /// As for [`Matmul::compute_block`].
    pub(super) unsafe fn deliver(&self, block: &Block, accumulators: &mut [E::Accumulator], stride: usize) {
        // SAFETY: the caller's promises are passed on.
        SCRATCH.with_borrow_mut(|scratch| unsafe { self.deliver_with(block, accumulators, stride, &mut scratch.lists) })
    }

    unsafe fn deliver_with(
        &self,
        block: &Block,
        accumulators: &mut [E::Accumulator],
        stride: usize,
        lists: &mut Lists,
    ) {
        self.result.rows.offsets(block.rows.clone(), &mut lists.lines);
        self.result.columns.runs(block.columns.clone(), &mut lists.runs);
        for (&row, mut accumulators) in lists.lines.iter().zip(accumulators.chunks_mut(stride)) {
            for run in &lists.runs {
                // SAFETY: the run is in the caller's block.
                let place =
                    unsafe { slice::from_raw_parts_mut(self.result.start.offset(row + run.offset), run.length) };
                let own;
                (own, accumulators) = accumulators.split_at_mut(run.length);
                if self.accumulates {
                    own.iter_mut().zip(&*place).for_each(|(sum, before)| *sum = before.widen() + *sum);
                }
                // A transposed result comes an element at a time, and a known length spares the call.
                if run.length == 1 { R::narrow(&own[..1], &mut place[..1]) } else { R::narrow(own, place) }
            }
        }
    }

    /// Leaves the accumulators at `scratch.result_rows` from `accumulators`.
    unsafe fn sum(&self, block: &Block, accumulators: *mut E::Accumulator, accumulates: bool, scratch: &mut Scratch) {
        if self.uses_dot_products() {
            // SAFETY: the caller's promises are passed on.
            return unsafe { self.sum_dots(block, accumulators, accumulates, scratch) };
        }
        let (lhs, microkernels) = (&self.lhs, self.microkernels);
        let [vectors, widest] = [block.columns.len() + microkernels.lanes - 1, microkernels.width]
            .map(|lanes| lanes >> microkernels.lanes.ilog2());
        let is_packed = !(L::IS_ACCUMULATOR && lhs.is_row_major());
        lhs.rows.offsets(block.rows.clone(), &mut scratch.lhs_rows);
        for k_range in block.slabs() {
            let (rhs, multiply) = match self.unpacked_slab(block, k_range.clone()) {
                Some(slab) => (slab.in_bytes(), microkernels.multiply_unpacked),
                // SAFETY: the caller vouches for the matrices, and the slab is within them.
                None => (unsafe { self.pack_slab(block, k_range.clone(), scratch) }.in_bytes(), microkernels.multiply),
            };
            let whole = [Run { offset: 0, length: k_range.len() }];
            lhs.columns.runs(k_range.clone(), &mut scratch.lhs_runs);
            for first in (0..block.rows.len()).step_by(PACKED_ROWS) {
                let rows = first..block.rows.len().min(first + PACKED_ROWS);
                // SAFETY: as above.
                let packed = is_packed.then(|| unsafe { self.pack_lhs(block, rows.clone(), k_range.clone(), scratch) });
                for (panel, top) in rows.clone().step_by(ROWS).enumerate() {
                    let height = ROWS.min(rows.end - top);
                    let lines: [_; ROWS] = std::array::from_fn(|line| line.min(height - 1));
                    let mut tile = MicroTile {
                        rows: height,
                        vectors: 0,
                        lhs: lines.map(|line| match &packed {
                            Some(Panels { start, apart, step: 1 }) => start.wrapping_add((panel * ROWS + line) * apart),
                            Some(Panels { start, apart, .. }) => start.wrapping_add(panel * apart + line),
                            None => lhs.start.wrapping_offset(scratch.lhs_rows[top + line]).cast_const().cast(),
                        }),
                        runs: if is_packed { &whole } else { &scratch.lhs_runs },
                        lhs_step: packed.as_ref().map_or(1, |packed| packed.step),
                        rhs: rhs.start,
                        rhs_step: rhs.step,
                        result: lines.map(|line| accumulators.wrapping_offset(scratch.result_rows[top + line])),
                        accumulates: accumulates || k_range.start > block.k_range.start,
                    };
                    let mut left = vectors;
                    while left > 0 {
                        tile.vectors = widest.min(left);
                        // SAFETY: the tile is within the block, and its operands are in the matrices or packed.
                        unsafe { multiply(&tile) };
                        (left, tile.rhs) = (left - tile.vectors, tile.rhs.wrapping_add(rhs.apart));
                        tile.result = tile.result.map(|row| row.wrapping_add(microkernels.width));
                    }
                }
            }
        }
    }

    unsafe fn sum_dots(
        &self,
        block: &Block,
        accumulators: *mut E::Accumulator,
        accumulates: bool,
        scratch: &mut Scratch,
    ) {
        let rows = block.rows.len();
        let lines: [_; DOT_ROWS] = std::array::from_fn(|line| line.min(rows - 1));
        self.lhs.rows.offsets(block.rows.clone(), &mut scratch.lhs_rows);
        self.rhs.columns.offsets(block.columns.clone(), &mut scratch.lists.lines);
        for k_range in block.slabs() {
            let apart = k_range.len().next_multiple_of(MOST_LANES);
            let dense = scratch.lhs.reserve::<E::Accumulator>(rows * apart);
            self.lhs.columns.runs(k_range.clone(), &mut scratch.lhs_runs);
            self.rhs.rows.runs(k_range.clone(), &mut scratch.lists.runs);
            let dots = Dots {
                rows,
                lhs: lines.map(|line| dense.wrapping_add(line * apart).cast_const()),
                rhs: self.rhs.start,
                lines: &scratch.lists.lines,
                runs: &scratch.lists.runs,
                result: lines.map(|line| accumulators.wrapping_offset(scratch.result_rows[line])),
                accumulates: accumulates || k_range.start > block.k_range.start,
            };
            // SAFETY: the caller vouches for the matrices, and the slab is within them. Each dense row holds it.
            unsafe {
                for (line, &row) in scratch.lhs_rows.iter().enumerate() {
                    let mut to = dense.add(line * apart);
                    for run in &scratch.lhs_runs {
                        let from = slice::from_raw_parts(self.lhs.start.offset(row + run.offset), run.length);
                        from.iter().enumerate().for_each(|(index, element)| *to.add(index) = element.widen());
                        to = to.add(run.length);
                    }
                }
                (self.microkernels.dot)(&dots);
            }
        }
    }

    /// The slab where it lies, if packing would not pay.
    fn unpacked_slab(&self, block: &Block, k_range: Range<usize>) -> Option<Panels<E>> {
        let (rhs, step) = (&self.rhs, self.rhs.rows.stride()?);
        let is_small = k_range.len() * step.unsigned_abs() * size_of::<E>() <= UNPACKED_BYTES;
        let has_vectors = rhs.columns.stride() == Some(1) && block.columns.len() & (self.microkernels.lanes - 1) == 0;
        let start = rhs.start.wrapping_offset(k_range.start as isize * step + block.columns.start as isize);
        let slab = Panels { start: start.cast_const(), apart: self.microkernels.width, step };
        (has_vectors && (is_small || block.rows.len() <= 2 * ROWS)).then_some(slab)
    }

    unsafe fn pack_slab(&self, block: &Block, k_range: Range<usize>, scratch: &mut Scratch) -> Panels<E::Accumulator> {
        let (rhs, columns, lists) = (&self.rhs, block.columns.clone(), &mut scratch.lists);
        let (lanes, width) = (self.microkernels.lanes, self.microkernels.width);
        let stride = width.min(columns.len().next_multiple_of(lanes));
        let apart = k_range.len() * stride + if rhs.is_row_major() { lanes } else { lanes * stride + lanes };
        let start = scratch.rhs.reserve(columns.len().div_ceil(width) * apart);
        // SAFETY: the caller vouches for the matrix, and each panel has the margin that its microkernel needs.
        unsafe {
            if rhs.is_row_major() {
                rhs.rows.offsets(k_range, &mut lists.lines);
                rhs.columns.runs(columns, &mut lists.runs);
                lists.cut(width, apart);
                (self.microkernels.copy)(&packing(rhs, &lists.lines, start, stride), &lists.pieces);
            } else {
                rhs.columns.offsets(columns, &mut lists.lines);
                rhs.rows.runs(k_range, &mut lists.runs);
                for (panel, lines) in lists.lines.chunks(width).enumerate() {
                    (self.microkernels.transpose)(&packing(rhs, lines, start.add(panel * apart), stride), &lists.runs);
                }
            }
        }
        Panels { start, apart, step: stride as isize }
    }

    /// Gives panels of one row if the operand is row-major, and otherwise of a tile's rows.
    unsafe fn pack_lhs(
        &self,
        block: &Block,
        rows: Range<usize>,
        k_range: Range<usize>,
        scratch: &mut Scratch,
    ) -> Panels<E::Accumulator> {
        let (lhs, lists) = (&self.lhs, &mut scratch.lists);
        let step = if lhs.is_row_major() { 1 } else { ROWS };
        let apart = (step * k_range.len()).next_multiple_of(MOST_LANES) + MOST_LANES;
        let start = scratch.lhs.reserve(rows.len().div_ceil(step) * apart);
        let (lines, stride) = if lhs.is_row_major() {
            lists.runs.clone_from(&scratch.lhs_runs);
            lists.cut(k_range.len(), 0);
            (&scratch.lhs_rows[rows], apart)
        } else {
            lhs.rows.runs(block.rows.start + rows.start..block.rows.start + rows.end, &mut lists.runs);
            lhs.columns.offsets(k_range, &mut lists.lines);
            lists.cut(ROWS, apart);
            (&lists.lines[..], ROWS)
        };
        // SAFETY: the caller vouches for the matrix, and each panel has a vector's margin.
        unsafe { (self.lhs_microkernels.copy)(&packing(lhs, lines, start, stride), &lists.pieces) };
        Panels { start, apart, step: step as isize }
    }
}

fn packing<'a, E: Element>(
    of: &Matrix<E>,
    lines: &'a [isize],
    to: *mut E::Accumulator,
    stride: usize,
) -> Packing<'a, E> {
    Packing { source: of.start, end: of.end, lines, destination: to, stride }
}
