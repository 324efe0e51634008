//! Upper bounds on the memory that library calls take for themselves on the host, which count against the limit.
//!
//! `tests/scratch.rs` in the CPU back end holds them to what the calls really allocate.

use ferrox_ir::{Callee, Method, Signature, Solver, TensorType};
use ferrox_program::ThunkKind;

use super::backend::HostBackend;
use super::routines;

/// A factorisation holds its operands and results in f64. The workspace of an eigensolver or an SVD is at most this many
/// more copies of the matrix and of a square of its shorter side, and that of any other method one copy. These and the
/// next two were measured with a counting allocator, on matrices from 9x9 to 3000x200, and rounded up.
const SOLVER_MATRIX_COPIES: usize = 2;
const SOLVER_SQUARE_COPIES: usize = 8;
/// A blocked factorisation also keeps panels of at most this many rows and columns.
const SOLVER_PANEL: usize = 128;
/// The matmuls within a factorisation pack their operands into a buffer that each thread keeps, once the matrix has
/// more than this many rows and columns.
const PACKING_BYTES: usize = 2 << 20;
const UNPACKED_SIDE: usize = 8;
/// Devices on the host exchange copies of their operands, and reduce them into totals that may be wider.
const COLLECTIVE_COPIES: usize = 3;

/// What a thunk takes while it runs on `threads`, besides its operands and results.
pub(super) fn bytes(backend: &impl HostBackend, thunk: &ThunkKind, threads: usize) -> usize {
    let Some(callee) = thunk.callee() else { return 0 };
    let Some(signature) = callee.signature() else { return 0 };
    match callee {
        Callee::Gemm(gemm) => backend.matmul_scratch_bytes(signature.results[0].count(), gemm.k, threads),
        Callee::Fft(fft) => routines::transform(fft).scratch_bytes(fft.batch, fft.real.bytes(), threads),
        Callee::Solver(solver) => of_solver(solver, &signature, threads),
        Callee::Convolution(correlation) => {
            let ([_, kernel, output], results) = (correlation.dims(), signature.results[0].count());
            let multiplications = output.iter().chain(&kernel[1..]).copied().fold(1, usize::saturating_mul);
            backend.matmul_scratch_bytes(results, multiplications / results, threads)
        }
        Callee::Collective(_) => COLLECTIVE_COPIES * signature.operands.iter().map(TensorType::bytes).sum::<usize>(),
        Callee::Transfer(_) | Callee::DeviceIndex | Callee::Foreign(_) => 0,
    }
}

fn of_solver(solver: &Solver, signature: &Signature, threads: usize) -> usize {
    let &Solver { method, element, batch, rows, columns } = solver;
    let arrays: usize = signature.operands.iter().chain(&signature.results).map(|ty| ty.count() / batch).sum();
    let (side, parts) = (rows.min(columns), 1 + usize::from(element.is_complex()));
    let copies = match method {
        Method::Eigh | Method::Svd(_) | Method::Eig { .. } | Method::Schur => {
            SOLVER_MATRIX_COPIES * rows * columns + SOLVER_SQUARE_COPIES * side * side
        }
        _ => rows * columns,
    };
    let workspace = copies + (rows + columns) * side.min(SOLVER_PANEL);
    // Each thread works on one matrix of the batch at a time, but all share out the right-hand sides of a solve.
    let (matrices, is_shared) = (batch.min(threads), matches!(method, Method::TriangularSolve(_)));
    let packing = if side > UNPACKED_SIDE { PACKING_BYTES * if is_shared { threads } else { matrices } } else { 0 };
    (arrays + parts * workspace).saturating_mul(size_of::<f64>() * matrices).saturating_add(packing)
}
