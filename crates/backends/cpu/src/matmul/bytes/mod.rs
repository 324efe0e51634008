//! Matmuls of 8-bit integers into 32-bit sums, which wrap. Such sums are the same in any order.

mod block;
mod instructions;

use std::cell::RefCell;
use std::ops::Range;

use ferrox_ir::{ElementType, Gemm};
use ferrox_runtime::Result;
use ferrox_runtime::host::HostSlice;

use self::block::{Block, Lines, MOST_COLUMNS, SCRATCH_WORDS, TALLEST_TILE, WIDEST_TILE};
pub use self::instructions::{Kernel, kernels};
use super::groups::multiply_all;
use super::partition::{Batch, Grid, work};
use super::walk::Matrix;

/// One instruction does this many multiplications in the time of one of f32.
const SPEED_UP: usize = 4;
/// Up to this many rows, writing the result transposed costs less than transposing the right operand. With 4096 x 4096
/// on an AMD EPYC, it gained at 8 rows and lost at 64, where the rows of the result evict one another from the cache.
const MOST_EXCHANGED_ROWS: usize = 12;

thread_local!(static SCRATCH: RefCell<Vec<u32>> = RefCell::default());

/// The slices hold the types of the GEMM's signature: each operand is s8 or u8, and the result s32.
pub fn multiply(gemm: &Gemm, operands: &[HostSlice<()>], result: HostSlice<()>, kernel: Kernel) -> Result<()> {
    multiply_all::<u8, u8, u32>(gemm, operands, result, &|lhs, rhs, mut result, Batch(count, strides)| {
        let [m, n, k] = [lhs.rows.count(), rhs.columns.count(), lhs.columns.count()];
        let mut sides = [(lhs, 0), (rhs.transposed(), 1)];
        // Packing transposes a right operand that lies along K. With few rows, the result is the cheaper to transpose.
        if rhs.rows.spacing() == 1 && m <= MOST_EXCHANGED_ROWS && m < n.min(k / 4) {
            sides.reverse();
            result = result.transposed();
        }
        let (sizes, result_strides) =
            (sides.map(|(matrix, _)| matrix.rows.count()), [result.rows.spacing(), result.columns.spacing()]);
        let (units, work) = ([TALLEST_TILE, WIDEST_TILE], work(count, [m, n, k]) / SPEED_UP);
        Grid { problems: count, sizes, units, widest: MOST_COLUMNS, work }.for_each(|index, rows, columns| {
            let corner = index * strides[2] + rows.start * result_strides[0] + columns.start * result_strides[1];
            let [lhs, rhs] = [(sides[0], rows), (sides[1], columns)].map(|((matrix, side), range)| {
                lines(matrix.moved(index * strides[side]), range, gemm.operands[side] == ElementType::I8)
            });
            let block = Block { lhs, rhs, k, result: result.moved(corner).start, result_strides };
            SCRATCH.with_borrow_mut(|scratch| {
                scratch.resize(SCRATCH_WORDS, 0);
                // SAFETY: `multiply_all` vouches for the matrices, and each task has a block of its own. Only kernels
                // that the processor can run are ever handed out.
                unsafe { kernel(&block, scratch) }
            })
        })
    })
}

fn lines(matrix: Matrix<u8>, rows: Range<usize>, are_signed: bool) -> Lines {
    let (apart, step) = (matrix.rows.spacing(), matrix.columns.spacing());
    Lines { start: matrix.moved(rows.start * apart).start, count: rows.len(), apart, step, are_signed }
}
