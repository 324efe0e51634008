//! Finds the matrices of a GEMM in its arrays: one batch of them, or if it is ragged, one matmul for each group.

use std::slice;

use ferrox_ir::{Gemm, Ragged};
use ferrox_runtime::host::HostSlice;
use ferrox_runtime::{Error, Result};

use super::partition::{Batch, TASK_WORK, in_parallel, work};
use super::walk::{Matrix, Walk};
use super::{are_usable, dense};

/// Computes a batch of matmuls, from its left operand, its right one and its result.
///
/// It is called only with matrices that are aligned, lie within their arrays and have sizes that agree and are not
/// zero. Nothing else uses the result's elements meanwhile.
pub type Multiply<'a, L, E, R> = &'a (dyn Fn(Matrix<L>, Matrix<E>, Matrix<R>, Batch) + Sync);

/// The slices hold the types of the GEMM's signature, whose elements have the sizes of `L`, `E` and `R`. All zero bits
/// must be the number zero in `R`.
pub fn multiply_all<L: Copy, E: Copy, R: Copy>(
    gemm: &Gemm,
    operands: &[HostSlice<()>],
    result: HostSlice<()>,
    multiply: Multiply<L, E, R>,
) -> Result<()> {
    let invalid = |fault| Error::invalid_argument(format!("gemm {gemm}: {fault}"));
    if !are_usable(&[operands[0], operands[1], result], [size_of::<L>(), size_of::<E>(), size_of::<R>()]) {
        return Err(invalid("the arrays are misaligned, or overlap"));
    }
    let Gemm { batch, m, n, k, .. } = *gemm;
    let lhs = if gemm.transpose_lhs { dense(operands[0], k, m).transposed() } else { dense(operands[0], m, k) };
    let rhs = if gemm.transpose_rhs { dense(operands[1], n, k).transposed() } else { dense(operands[1], k, n) };
    let result = dense::<R>(result, m, n);
    let Some(ragged) = gemm.ragged else {
        multiply(lhs, rhs, result, Batch(batch, [m * k, k * n, m * n]));
        return Ok(());
    };

    // SAFETY: the runtime passes slices that are valid.
    let bytes = unsafe { slice::from_raw_parts(operands[2].pointer, operands[2].bytes) };
    let offsets: Vec<_> = bytes.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes) as usize).collect();
    let length = if ragged == Ragged::Rows { m } else { k };
    if offsets.len() != batch + 1 || offsets[0] != 0 || !offsets.is_sorted() || offsets[batch] > length {
        return Err(invalid("its offsets do not cut the ragged dimension into groups"));
    }
    // SAFETY: the callers below give rows that are in the result, and that no other task has.
    let clear = |first: Matrix<R>, rows: usize| unsafe { first.start.write_bytes(0, rows * n) };
    let one = Batch(1, [0; 3]);
    let group = |index: usize| {
        let (start, count) = (offsets[index], offsets[index + 1] - offsets[index]);
        match ragged {
            Ragged::Rows if count == 0 => {}
            Ragged::Rows => {
                multiply(rows(lhs, start, count), rhs.moved(index * k * n), rows(result, start, count), one)
            }
            Ragged::Contraction if count == 0 => clear(result.moved(index * m * n), m),
            Ragged::Contraction => {
                let lhs = rows(lhs.transposed(), start, count).transposed();
                multiply(lhs, rows(rhs, start, count), result.moved(index * m * n), one)
            }
        }
    };
    if ragged == Ragged::Rows {
        clear(result.moved(offsets[batch] * n), m - offsets[batch]);
    }
    // Threads share out the groups, and then the blocks of any group that is large enough.
    let average = offsets[batch].div_ceil(batch);
    match work(1, if ragged == Ragged::Rows { [average, n, k] } else { [m, n, average] }) {
        each if each.saturating_mul(batch) < 2 * TASK_WORK => (0..batch).for_each(group),
        _ => in_parallel(batch, 1, &group),
    }
    Ok(())
}

/// `count` rows from `start`, of a matrix whose rows are evenly spaced.
fn rows<E>(matrix: Matrix<E>, start: usize, count: usize) -> Matrix<E> {
    let stride = matrix.rows.spacing();
    Matrix { rows: Walk::line(count, stride), ..matrix.moved(start * stride) }
}
