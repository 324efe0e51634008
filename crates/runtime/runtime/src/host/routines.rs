//! Runs the library calls for factorisations and Fourier transforms in host memory. A factorisation is computed in
//! double precision, and rounded once.
//!
//! Threads share out independent problems, so the bits do not depend on how many there are.

#![expect(unsafe_code, reason = "writes to raw slices")]

use bytemuck::{cast_slice, cast_slice_mut};
use ferrox_host_fft::Transform;
use ferrox_ir::{Callee, ElementType, Fft, FftKind, Solver};
use ferrox_program::Slice;
use rayon::prelude::*;

use super::memory::{HostSlice, Shadow};
use crate::executor::Stream;
use crate::memory::Bindings;
use crate::{Error, Result};

/// Fewer numbers than this take less time than waking a thread.
const TASK_NUMBERS: usize = 1 << 12;

pub fn transform(fft: &Fft) -> Transform<'_> {
    Transform {
        lengths: &fft.lengths,
        real: matches!(fft.kind, FftKind::RealForward | FftKind::RealInverse),
        inverse: matches!(fft.kind, FftKind::Inverse | FftKind::RealInverse),
    }
}

pub fn fft<S: Shadow>(fft: &Fft, operands: &[HostSlice<S>], results: &[HostSlice<S>]) -> Result<()> {
    // SAFETY: no result of a routine overlaps another of its slices.
    let (input, output) = (operands[0].contents()?, unsafe { results[0].room() });
    match fft.real {
        ElementType::F32 => transform(fft).of_f32(cast_slice(input), cast_slice_mut(output)),
        _ => transform(fft).of_f64(cast_slice(input), cast_slice_mut(output)),
    }
    Ok(())
}

pub fn solver<S: Shadow>(solver: &Solver, operands: &[HostSlice<S>], results: &[HostSlice<S>]) -> Result<()> {
    let operands = operands.iter().map(|operand| operand.contents()).collect::<Result<Vec<_>>>()?;
    // SAFETY: no result of a routine overlaps another of its slices.
    solve_batch(solver, &operands, results.iter().map(|result| unsafe { result.room() }).collect())
}

/// Copies a factorisation's operands to the host, which means waiting for them, and its results back.
pub fn solve_for_gpu(
    stream: &dyn Stream,
    solver: &Solver,
    operands: &[Slice],
    results: &[Slice],
    bindings: &Bindings,
) -> Result<()> {
    // In words, so that they are aligned for any number.
    let room = |slice: &Slice| vec![0u64; slice.bytes.div_ceil(size_of::<u64>())];
    let mut words: Vec<_> = operands.iter().chain(results).map(room).collect();
    let slices = operands.iter().chain(results);
    let mut arrays: Vec<&mut [u8]> =
        words.iter_mut().zip(slices).map(|(words, slice)| &mut cast_slice_mut(words)[..slice.bytes]).collect();
    let (inputs, outputs) = arrays.split_at_mut(operands.len());
    operands.iter().zip(&mut *inputs).try_for_each(|(&slice, bytes)| stream.download(bindings.region(slice), bytes))?;
    let inputs: Vec<_> = inputs.iter().map(|bytes| &**bytes).collect();
    solve_batch(solver, &inputs, outputs.iter_mut().map(|bytes| &mut **bytes).collect())?;
    results.iter().zip(outputs).try_for_each(|(&slice, bytes)| stream.upload(bytes, bindings.region(slice)))
}

fn solve_batch(solver: &Solver, operands: &[&[u8]], results: Vec<&mut [u8]>) -> Result<()> {
    let (callee, batch) = (Callee::Solver(*solver), solver.batch);
    let signature = callee.signature().ok_or_else(|| Error::invalid_argument(format!("there is no {callee}")))?;
    let mut parts: Vec<_> = results.into_iter().map(|bytes| bytes.chunks_mut(bytes.len() / batch)).collect();
    let problems: Vec<Vec<_>> = (0..batch).map(|_| parts.iter_mut().flat_map(Iterator::next).collect()).collect();
    let fewest = TASK_NUMBERS.div_ceil(signature.operands[0].count() / batch);
    problems.into_par_iter().enumerate().with_min_len(fewest).for_each(|(problem, results)| {
        let operands = operands.iter().zip(&signature.operands).map(|(bytes, ty)| {
            let stride = bytes.len() / batch;
            widened(&bytes[problem * stride..][..stride], ty.element)
        });
        let arrays = ferrox_host_solver::solve(solver, operands.collect());
        for ((numbers, bytes), ty) in arrays.iter().zip(results).zip(&signature.results) {
            narrow(numbers, bytes, ty.element);
        }
    });
    Ok(())
}

fn widened(bytes: &[u8], element: ElementType) -> Vec<f64> {
    match element {
        ElementType::F32 => cast_slice::<_, f32>(bytes).iter().map(|&number| number.into()).collect(),
        _ => cast_slice(bytes).to_vec(),
    }
}

fn narrow(numbers: &[f64], bytes: &mut [u8], element: ElementType) {
    match element {
        ElementType::I32 => cast_slice_mut(bytes).iter_mut().zip(numbers).for_each(|(to, &from)| *to = from as i32),
        ElementType::F32 => cast_slice_mut(bytes).iter_mut().zip(numbers).for_each(|(to, &from)| *to = from as f32),
        _ => cast_slice_mut(bytes).copy_from_slice(numbers),
    }
}
