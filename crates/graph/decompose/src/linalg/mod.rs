//! Expands linear algebra on real or complex matrices. Small problems become core ops, and the rest become calls to the
//! solver library.

mod jacobi;
mod library;
mod lu;
mod matrix;
mod qr;
mod spectral;
mod triangular;
mod tridiagonal;

use ferrox_ir::formula::formula_list;
use ferrox_ir::{Builder, Linalg, Op, Value, Values};

pub(crate) use self::triangular::{cholesky, triangular_solve};
use crate::Options;
use crate::shorthand::product;

pub(crate) fn expand(b: &mut Builder, op: Linalg, operands: &[Value], options: &Options) -> Values {
    let (mut scratch, parameters) = Builder::with_parameters(b.types(operands));
    let results = scratch.push(Op::Linalg(op), &parameters);

    let rank = operands.iter().map(|&operand| b.ty(operand).rank()).max().unwrap_or_default();
    let batch_axes = rank - if matches!(op, Linalg::Permutation { .. }) { 1 } else { 2 };
    let batches = operands.iter().map(|&operand| {
        let dims = b.dims(operand);
        let (&columns, rest) = dims.split_last().expect("every operand has an axis");
        b.reshape(operand, &[product(&rest[..batch_axes]), product(&rest[batch_axes..]), columns])
    });
    let batches: Values = batches.collect();
    let arrays = formula_list(b, &batches, |arrays| match op {
        Linalg::Lu => lu::factor(arrays[0], options).into(),
        Linalg::Permutation { size } => vec![lu::permutation(arrays[0], size)],
        Linalg::Qr => qr::factor(arrays[0], options).into(),
        Linalg::HouseholderProduct => vec![qr::householder_product(arrays[0], arrays[1], options)],
        Linalg::Eigh => spectral::eigh(arrays[0], options),
        Linalg::Svd(vectors) => spectral::svd(arrays[0], vectors, options),
        Linalg::Eig { left, right } => spectral::eig(arrays[0], left, right, options),
        Linalg::Schur => spectral::schur(arrays[0], options),
        Linalg::TridiagonalSolve => vec![tridiagonal::solve([arrays[0], arrays[1], arrays[2]], arrays[3])],
    });
    arrays.iter().zip(results).map(|(&array, result)| b.reshape(array, &scratch.dims(result))).collect()
}
