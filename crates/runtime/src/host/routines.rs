//! Factorisations and transforms in host memory. All are computed in double precision, and rounded once.
//!
//! Threads share out the batch and never one problem, so the bits do not depend on how many there are.

use ferrox_ir::{ElementType, Fft, FftKind, Method, Routine, SingularVectors, Solver, TensorType, Transposition};
use ferrox_numerics::{self as numerics, Matrix, Triangle};
use rayon::prelude::*;

use super::{HostSlice, Shadow};
use crate::{Error, Result};

/// Fewer numbers than this take less time than waking a thread.
const TASK_NUMBERS: usize = 1 << 13;

/// The numbers of each operand, or of each result.
type Arrays = Vec<Vec<f64>>;

pub fn solver<S: Shadow>(solver: &Solver, operands: &[HostSlice<S>], results: &[HostSlice<S>]) -> Result<()> {
    run(&Routine::Solver(*solver), operands, results, 1, &|operands| solve(solver, operands))
}

pub fn fft<S: Shadow>(fft: &Fft, operands: &[HostSlice<S>], results: &[HostSlice<S>]) -> Result<()> {
    let together = TASK_NUMBERS.div_ceil(fft.lengths.iter().product());
    run(&Routine::Fft(fft.clone()), operands, results, together, &|mut operands| {
        let (numbers, lengths) = (operands.remove(0), &fft.lengths);
        Some(vec![match fft.kind {
            FftKind::Forward | FftKind::Inverse => numerics::fft(numbers, lengths, fft.kind == FftKind::Inverse),
            FftKind::RealForward => numerics::real_fft(&numbers, lengths),
            FftKind::RealInverse => numerics::inverse_real_fft(numbers, lengths),
        }])
    })
}

/// Gives `work` the problems of the batch, `together` at a time. Where it fails, every result is filled with ones.
fn run<S: Shadow>(
    routine: &Routine,
    operands: &[HostSlice<S>],
    results: &[HostSlice<S>],
    together: usize,
    work: &(dyn Fn(Arrays) -> Option<Arrays> + Sync),
) -> Result<()> {
    let signature = routine.signature().ok_or_else(|| Error::invalid_argument(format!("there is no {routine}")))?;
    let arrays = operands.iter().zip(&signature.operands).map(|(slice, ty)| {
        let mut bytes = vec![0; slice.bytes];
        slice.read(&mut bytes).map(|()| (bytes, ty))
    });
    let arrays = arrays.collect::<Result<Vec<_>>>()?;
    let (batch, size) = (signature.operands[0].dims[0], |ty: &TensorType| ty.count() / ty.dims[0]);
    let compute = |task: usize| {
        let count = together.min(batch - task * together);
        let part = |(bytes, ty): &(Vec<u8>, &TensorType)| {
            let stride = ty.bytes() / batch;
            widened(&bytes[task * together * stride..][..count * stride], ty.element)
        };
        let failed = || signature.results.iter().map(|ty| vec![1.0; count * size(ty)]).collect();
        let results = work(arrays.iter().map(part).collect()).unwrap_or_else(failed);
        results.iter().zip(&signature.results).map(|(numbers, ty)| narrowed(numbers, ty.element)).collect()
    };
    let fewest = TASK_NUMBERS.div_ceil(together * size(&signature.operands[0]));
    let tasks: Vec<Vec<_>> = (0..batch.div_ceil(together)).into_par_iter().with_min_len(fewest).map(compute).collect();
    for (index, result) in results.iter().enumerate() {
        result.write(&tasks.iter().map(|task| &task[index][..]).collect::<Vec<_>>().concat());
    }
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
            numerics::solve_triangular(&shaped(operands.remove(0), size, size), triangle, &mut matrix);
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
        ElementType::F32 => bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes).into()).collect(),
        _ => bytes.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes)).collect(),
    }
}

fn narrowed(numbers: &[f64], element: ElementType) -> Vec<u8> {
    match element {
        ElementType::I32 => numbers.iter().flat_map(|&number| (number as i32).to_le_bytes()).collect(),
        ElementType::F32 => numbers.iter().flat_map(|&number| (number as f32).to_le_bytes()).collect(),
        _ => numbers.iter().flat_map(|number| number.to_le_bytes()).collect(),
    }
}
