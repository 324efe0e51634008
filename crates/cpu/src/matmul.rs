//! Library matrix products, by the `gemm` crate.
//!
//! Threads share out the result's elements and never a sum, so the bits do not depend on how many there are.

use std::slice;

use ferrox_ir::ElementType;
use ferrox_program::Gemm;
use ferrox_runtime::host::HostSlice;
use ferrox_runtime::{Error, ErrorKind, Result};
use gemm::Parallelism;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;

/// Fewer multiplications than this take less time than waking a thread.
const TASK_MULTIPLICATIONS: usize = 1 << 20;

pub(crate) fn multiply(gemm: &Gemm, slices: [HostSlice<()>; 3]) -> Result<()> {
    match (gemm.operands, gemm.result) {
        (ElementType::F32, ElementType::F32) => view(gemm, slices, |a, b, c| batched::<f32>(gemm, a, b, c)),
        (ElementType::F64, ElementType::F64) => view(gemm, slices, |a, b, c| batched::<f64>(gemm, a, b, c)),
        (ElementType::Bf16, ElementType::F32) => view(gemm, slices, |a, b, c| widened::<bf16>(gemm, a, b, c))?,
        (ElementType::F16, ElementType::F32) => view(gemm, slices, |a, b, c| widened::<f16>(gemm, a, b, c))?,
        (ElementType::Bf16, ElementType::Bf16) => view(gemm, slices, |a, b, c| narrowed::<bf16>(gemm, a, b, c))?,
        (ElementType::F16, ElementType::F16) => view(gemm, slices, |a, b, c| narrowed::<f16>(gemm, a, b, c))?,
        _ => Err(Error::invalid_argument(format!("gemm {gemm}: no library has these types"))),
    }
}

/// Lends `work` the operands and the result as slices of floats.
fn view<A, C, R>(gemm: &Gemm, slices: [HostSlice<()>; 3], work: impl FnOnce(&[A], &[A], &mut [C]) -> R) -> Result<R> {
    let (Gemm { batch, m, n, k, .. }, [lhs, rhs, result]) = (*gemm, slices);
    let (lhs, rhs, result) = (lhs.pointer.cast::<A>(), rhs.pointer.cast::<A>(), result.pointer.cast::<C>());
    let [.., written] = slices.map(|slice| slice.pointer.addr()..slice.pointer.addr() + slice.bytes);
    let is_apart = |s: &HostSlice<()>| s.pointer.addr() >= written.end || s.pointer.addr() + s.bytes <= written.start;
    if !(lhs.is_aligned() && rhs.is_aligned() && result.is_aligned() && slices[..2].iter().all(is_apart)) {
        return Err(Error::invalid_argument(format!("gemm {gemm}: the arrays are misaligned, or overlap")));
    }
    // SAFETY: the runtime passes slices that are valid, and large enough for `gemm`. They are aligned, the result
    // overlaps neither operand, and any bits make a float.
    Ok(unsafe {
        let (lhs, rhs) = (slice::from_raw_parts(lhs, batch * m * k), slice::from_raw_parts(rhs, batch * k * n));
        work(lhs, rhs, slice::from_raw_parts_mut(result, batch * m * n))
    })
}

fn narrowed<H>(gemm: &Gemm, lhs: &[H], rhs: &[H], result: &mut [H]) -> Result<()>
where
    [H]: HalfFloatSliceExt,
{
    let mut sums = scratch(result.len())?;
    widened(gemm, lhs, rhs, &mut sums)?;
    result.convert_from_f32_slice(&sums);
    Ok(())
}

fn widened<H>(gemm: &Gemm, lhs: &[H], rhs: &[H], result: &mut [f32]) -> Result<()>
where
    [H]: HalfFloatSliceExt,
{
    let (mut wide_lhs, mut wide_rhs) = (scratch(lhs.len())?, scratch(rhs.len())?);
    lhs.convert_to_f32_slice(&mut wide_lhs);
    rhs.convert_to_f32_slice(&mut wide_rhs);
    batched(gemm, &wide_lhs, &wide_rhs, result);
    Ok(())
}

fn scratch(length: usize) -> Result<Vec<f32>> {
    let mut floats = Vec::new();
    floats.try_reserve_exact(length).map_err(|_| {
        Error::new(ErrorKind::OutOfMemory, format!("out of memory on cpu: a matrix product needs {length} more floats"))
    })?;
    floats.resize(length, 0.0);
    Ok(floats)
}

fn batched<T: From<f32> + Send + Sync + 'static>(gemm: &Gemm, lhs: &[T], rhs: &[T], result: &mut [T]) {
    let Gemm { batch, m, n, k, .. } = *gemm;
    let one = |index: usize, result: &mut [T], parallelism| {
        single(gemm, &lhs[index * m * k..][..m * k], &rhs[index * k * n..][..k * n], result, parallelism)
    };
    let per_task = TASK_MULTIPLICATIONS.div_ceil(m * n * k);
    if batch >= 2 * per_task && (per_task > 1 || batch >= rayon::current_num_threads()) {
        let results = result.par_chunks_exact_mut(m * n).with_min_len(per_task);
        results.enumerate().for_each(|(index, result)| one(index, result, Parallelism::None));
    } else {
        let parallelism = if per_task > 1 { Parallelism::None } else { Parallelism::Rayon(0) };
        result.chunks_exact_mut(m * n).enumerate().for_each(|(index, result)| one(index, result, parallelism));
    }
}

fn single<T: From<f32> + 'static>(gemm: &Gemm, lhs: &[T], rhs: &[T], result: &mut [T], parallelism: Parallelism) {
    let Gemm { m, n, k, .. } = *gemm;
    let (lhs_column, lhs_row) = if gemm.transpose_lhs { (m as isize, 1) } else { (1, k as isize) };
    let (rhs_column, rhs_row) = if gemm.transpose_rhs { (k as isize, 1) } else { (1, n as isize) };
    let (lhs, rhs, result) = (lhs[..m * k].as_ptr(), rhs[..k * n].as_ptr(), result[..m * n].as_mut_ptr());
    let (zero, one) = (T::from(0.0), T::from(1.0));
    // SAFETY: the strides describe dense matrices, which the slices have just been found to hold.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            m, n, k,
            result, 1, n as isize, false,
            lhs, lhs_column, lhs_row,
            rhs, rhs_column, rhs_row,
            zero, one, false, false, false, parallelism,
        )
    };
}
