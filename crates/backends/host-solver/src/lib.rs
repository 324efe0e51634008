//! What a [`Solver`] call computes on the host, for the CPU back end, the simulator and the interpreter.
//!
//! This crate maps each [`Method`] to `ferrox-host-linalg`, which takes long to build and so depends on nothing else
//! of Ferrox.

use ferrox_host_linalg::{self as linalg, Matrix, Triangle};
use ferrox_ir::{Callee, Method, SingularVectors, Solver, Transposition};
use rayon::prelude::*;

/// Right-hand sides that one thread solves for together.
const TASK_SIDES: usize = 128;

/// The numbers of each operand, or of each result.
pub type Arrays = Vec<Vec<f64>>;

/// The results for one problem of the batch. Where the method fails, each is filled with ones, the status included.
pub fn solve(solver: &Solver, operands: Arrays) -> Arrays {
    try_solve(solver, operands).unwrap_or_else(|| {
        let signature = Callee::Solver(*solver).signature().expect("the call has been checked");
        signature.results.iter().map(|ty| vec![1.0; ty.count() / solver.batch]).collect()
    })
}

fn try_solve(&Solver { method, element, rows, columns, .. }: &Solver, mut operands: Arrays) -> Option<Arrays> {
    let shaped = |numbers, rows, columns| Matrix { rows, columns, complex: element.is_complex(), numbers };
    let position = usize::from(matches!(method, Method::TriangularSolve(_)));
    let (mut matrix, success) = (shaped(operands.remove(position), rows, columns), vec![0.0]);
    Some(match method {
        Method::Cholesky => linalg::cholesky(&mut matrix).then_some(vec![matrix.numbers, success])?,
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
                    linalg::solve_triangular(&factor, triangle, &mut sides);
                    numbers.copy_from_slice(&sides.numbers);
                });
            } else {
                linalg::solve_triangular(&factor, triangle, &mut matrix);
            }
            vec![matrix.numbers]
        }
        Method::Lu => {
            let pivots = linalg::lu(&mut matrix).iter().map(|&row| row as f64 + 1.0).collect();
            vec![matrix.numbers, pivots]
        }
        Method::Qr => {
            let scales = linalg::qr(&mut matrix);
            vec![matrix.numbers, scales]
        }
        Method::HouseholderProduct { .. } => vec![linalg::householder_product(&matrix, &operands[0]).numbers],
        Method::Eigh => linalg::eigh(&matrix).map(|(values, vectors)| vec![vectors.numbers, values, success])?,
        Method::Svd(vectors) => {
            let left_columns = match vectors {
                SingularVectors::None => 0,
                SingularVectors::Thin => columns,
                SingularVectors::Full => rows,
            };
            let (values, vectors) = linalg::svd(&matrix, left_columns)?;
            let vectors = vectors.into_iter().flatten().map(|vectors| vectors.numbers);
            [values].into_iter().chain(vectors).chain([success]).collect()
        }
        Method::Eig { vectors } => {
            let (values, vectors) = linalg::eig(&matrix, vectors)?;
            [values].into_iter().chain(vectors.map(|vectors| vectors.numbers)).chain([success]).collect()
        }
        Method::Schur => linalg::schur(&matrix).map(|[form, vectors]| vec![form.numbers, vectors.numbers, success])?,
    })
}
