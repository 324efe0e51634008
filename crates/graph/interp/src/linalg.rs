//! Evaluates linear algebra. Cholesky factors and triangular solves are found by substitution in f64.

use ferrox_ir::{BinaryOp, Builder, Libraries, Literal, Op, TensorType, Transposition, TriangularSolve};
use itertools::Itertools;
use num_complex::{Complex64, c64};

use crate::array::{from_complex, to_complex};
use crate::elementwise::float_binary;
use crate::{EvalError, complex, evaluate};

/// A factorisation is not unique, as with the signs of eigenvectors, so it means what `decompose` makes of it for
/// a GPU.
pub(crate) fn by_expansion(op: &Op, operands: &[Literal], types: &[TensorType]) -> Result<Vec<Literal>, EvalError> {
    let (mut b, parameters) =
        Builder::with_parameters(operands.iter().map(|operand| operand.ty().clone()).collect_vec());
    let results = b.push(op.clone(), &parameters);
    let options = ferrox_decompose::Options { libraries: Libraries::ALL, nvidia_libraries: true, ..Default::default() };
    let graph =
        ferrox_decompose::decompose(&b.finish(&results), &options).map_err(|error| EvalError::Unsupported(error.0))?;
    // The expansion takes and gives each complex number as two real ones.
    let retyped = |arrays: &[Literal], types: &[TensorType]| {
        arrays.iter().zip(types).map(|(array, ty)| array.reinterpreted(ty.clone())).collect_vec()
    };
    Ok(retyped(&evaluate(&graph, &retyped(operands, &graph.types(graph.parameters())))?, types))
}

pub(crate) fn cholesky(lower: bool, operand: &Literal) -> Literal {
    let n = operand.ty().dims[operand.ty().rank() - 1];
    // The upper factor is the transposed lower factor of the transposed matrix.
    let at = |row: usize, column: usize| if lower { row * n + column } else { column * n + row };
    let triangle = (0..n).flat_map(|row| (0..=row).map(move |column| (row, column)));
    let mut values = to_complex(operand);
    for matrix in values.chunks_mut((n * n).max(1)) {
        let mut factor = vec![Complex64::ZERO; n * n];
        for (row, column) in triangle.clone() {
            let known: Complex64 = (0..column).map(|k| factor[at(row, k)] * factor[at(column, k)].conj()).sum();
            let rest = matrix[at(row, column)] - known;
            factor[at(row, column)] =
                if row == column { rest.re.sqrt().into() } else { rest / factor[at(column, column)].re };
        }
        if !(0..n).all(|k| factor[at(k, k)].re > 0.0) {
            triangle.clone().for_each(|(row, column)| factor[at(row, column)] = c64(f64::NAN, f64::NAN));
        }
        matrix.copy_from_slice(&factor);
    }
    from_complex(operand.ty(), values)
}

pub(crate) fn triangular_solve(solve: &TriangularSolve, matrices: &Literal, sides: &Literal) -> Literal {
    let (ty, n) = (sides.ty(), matrices.ty().dims[matrices.ty().rank() - 1]);
    if ty.count() == 0 {
        return sides.clone();
    }
    let (rows, columns) = (ty.dims[ty.rank() - 2], ty.dims[ty.rank() - 1]);
    // x a = b is aᵀ xᵀ = bᵀ.
    let transposed = (solve.transposition != Transposition::None) == solve.left_side;
    let (systems, unknown_step, system_step) = if solve.left_side { (columns, columns, 1) } else { (rows, 1, columns) };
    let order = if solve.lower != transposed { (0..n).collect_vec() } else { (0..n).rev().collect_vec() };
    // Real numbers keep to real arithmetic, in which an infinity does not turn into NaN.
    let arithmetic = |op, x: Complex64, y: Complex64| match ty.element.is_complex() {
        true => complex::binary(op, x, y),
        false => float_binary(op, x.re, y.re).into(),
    };

    let mut values = to_complex(sides);
    for (matrix, x) in to_complex(matrices).chunks(n * n).zip(values.chunks_mut(rows * columns)) {
        let coefficient = |i: usize, j: usize| {
            let value = matrix[if transposed { j * n + i } else { i * n + j }];
            if solve.transposition == Transposition::Adjoint { value.conj() } else { value }
        };
        for (system, (solved, &i)) in (0..systems).cartesian_product(order.iter().enumerate()) {
            let at = |unknown: usize| system * system_step + unknown * unknown_step;
            let known: Complex64 =
                order[..solved].iter().map(|&j| arithmetic(BinaryOp::Mul, coefficient(i, j), x[at(j)])).sum();
            let rest = x[at(i)] - known;
            x[at(i)] = if solve.unit_diagonal { rest } else { arithmetic(BinaryOp::Div, rest, coefficient(i, i)) };
        }
    }
    from_complex(ty, values)
}
