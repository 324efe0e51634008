//! Factorisations and transforms in host memory. A factorisation is computed in double precision, and rounded once.
//!
//! Threads share out independent problems, so the bits do not depend on how many there are.

#![expect(unsafe_code, reason = "writes to raw slices")]

use bytemuck::{cast_slice, cast_slice_mut};
use ferrox_host_fft::Transform;
use ferrox_host_linalg::{self as numerics, Matrix, Triangle};
use ferrox_ir::{Callee, ElementType, Fft, FftKind, Method, SingularVectors, Solver, Transposition};
use rayon::prelude::*;

use super::memory::{HostSlice, Shadow};
use crate::{Error, Result};

/// Fewer numbers than this take less time than waking a thread.
const TASK_NUMBERS: usize = 1 << 12;
/// Right-hand sides that one thread solves for together.
const TASK_SIDES: usize = 128;

/// The numbers of each operand, or of each result.
type Arrays = Vec<Vec<f64>>;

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

/// Where a problem fails, each of its results is filled with ones.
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
        let failed = || signature.results.iter().map(|ty| vec![1.0; ty.count() / batch]).collect();
        let arrays = solve(solver, operands.collect()).unwrap_or_else(failed);
        for ((numbers, bytes), ty) in arrays.iter().zip(results).zip(&signature.results) {
            narrow(numbers, bytes, ty.element);
        }
    });
    Ok(())
}

fn solve(&Solver { method, element, rows, columns, .. }: &Solver, mut operands: Arrays) -> Option<Arrays> {
    let shaped = |numbers, rows, columns| Matrix { rows, columns, complex: element.is_complex(), numbers };
    let position = usize::from(matches!(method, Method::TriangularSolve(_)));
    let (mut matrix, success) = (shaped(operands.remove(position), rows, columns), vec![0.0]);
    Some(match method {
        Method::Cholesky => numerics::cholesky(&mut matrix).then_some(vec![matrix.numbers, success])?,
        Method::TriangularSolve(solve) => {
            let size = if solve.left_side { rows } else { columns };
            let triangle = Triangle {
                left_side: solve.left_side,
                lower: solve.lower,
                unit_diagonal: solve.unit_diagonal,
                transposed: solve.transposition != Transposition::None,
                conjugated: solve.transposition == Transposition::Adjoint,
            };
            let factor = shaped(operands.remove(0), size, size);
            if solve.left_side && columns > TASK_SIDES {
                let column = matrix.numbers.len() / columns;
                matrix.numbers.par_chunks_mut(TASK_SIDES * column).for_each(|numbers| {
                    let mut sides = shaped(numbers.to_vec(), rows, numbers.len() / column);
                    numerics::solve_triangular(&factor, triangle, &mut sides);
                    numbers.copy_from_slice(&sides.numbers);
                });
            } else {
                numerics::solve_triangular(&factor, triangle, &mut matrix);
            }
            vec![matrix.numbers]
        }
        Method::Lu => {
            let pivots = numerics::lu(&mut matrix).iter().map(|&row| row as f64 + 1.0).collect();
            vec![matrix.numbers, pivots]
        }
        Method::Qr => {
            let scales = numerics::qr(&mut matrix);
            vec![matrix.numbers, scales]
        }
        Method::HouseholderProduct { .. } => vec![numerics::householder_product(&matrix, &operands[0]).numbers],
        Method::Eigh => numerics::eigh(&matrix).map(|(values, vectors)| vec![vectors.numbers, values, success])?,
        Method::Svd(vectors) => {
            let left_columns = match vectors {
                SingularVectors::None => 0,
                SingularVectors::Thin => columns,
                SingularVectors::Full => rows,
            };
            let (values, vectors) = numerics::svd(&matrix, left_columns)?;
            let vectors = vectors.into_iter().flatten().map(|vectors| vectors.numbers);
            [values].into_iter().chain(vectors).chain([success]).collect()
        }
        Method::Eig { vectors } => {
            let (values, vectors) = numerics::eig(&matrix, vectors)?;
            [values].into_iter().chain(vectors.map(|vectors| vectors.numbers)).chain([success]).collect()
        }
    })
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
