//! Cholesky factors and triangular solves, of real or complex matrices.
//!
//! Both come down to lower triangles, `[batch, n, n]`. A block is eliminated one column at a time by elementwise ops,
//! and blocks are joined by matmuls. Shapes are static, so each step masks what it does not reach.

use std::ops::RangeInclusive;

use ferrox_ir::formula::{Expr, formula, formula_list};
use ferrox_ir::{
    BinaryOp, Builder, Direction, ElementType, Method, Op, SliceAxis, Transposition, TriangularSolve, Value,
};

use super::library;
use super::matrix::{COLUMNS, Matrices, ROWS, repeat};
use crate::Options;
use crate::shorthand::{Shorthand, product};

/// Wider blocks make larger matmuls, but more elementwise work.
const MAX_BLOCK: usize = 32;
/// The sizes that a few threads take in one block, by steps that need a multiply-add for each element. Smaller problems
/// are unrolled.
const IN_ONE_BLOCK: RangeInclusive<usize> = 9..=128;
/// A solve needs this many columns to give its threads a dot product each.
const LEAST_COLUMNS_FOR_DOTS: usize = 4;

pub(crate) fn cholesky(b: &mut Builder, lower: bool, operand: Value, options: &Options) -> Value {
    let matrix = matrices(b, operand, !lower);
    let called = formula_list(b, &[matrix], |arrays| {
        let matrix = arrays[0];
        Vec::from_iter(library::choose(Method::Cholesky, matrix, options).map(|routine| {
            let mut results = library::call(routine, &[matrix.transposed()]);
            let factor = results.matrix(matrix.element().is_complex()).or_nan(results.success());
            matrix.indices(ROWS).ge(matrix.indices(COLUMNS)).select(factor, 0)
        }))
    });
    let dims = b.dims(matrix);
    let factor = match called.first() {
        Some(&factor) => factor,
        None if options.few_threads && IN_ONE_BLOCK.contains(&dims[1]) => {
            formula(b, [matrix], |[matrix]| factor_by_columns(matrix))
        }
        None => factor_in_blocks(b, matrix),
    };

    let ([row, column], real) = (coordinates(b, factor), b.real(factor));
    let flat = b.reshape(real, &[dims[0], dims[1] * dims[2]]);
    let along = SliceAxis { stride: dims[2] + 1, ..SliceAxis::range(0, dims[1] * dims[2]) };
    let diagonal = b.op(Op::Slice([SliceAxis::range(0, dims[0]), along][..].into()), &[flat]);
    let sound = b.compare_with(Direction::Gt, diagonal, 0.0);
    let sound = b.reduce(BinaryOp::And, sound, &[1]);
    let (sound, nan) = (b.broadcast(sound, &dims, &[0]), b.like(real, f64::NAN));
    let nan = if real == factor { nan } else { b.binary(BinaryOp::Complex, nan, nan) };
    let factor = formula(b, [sound, row, column, factor, nan], |[sound, row, column, factor, nan]| {
        (sound | row.lt(column)).select(factor, nan)
    });
    restored(b, factor, !lower, operand)
}

/// Each step takes a multiple of one column from every later column, whole. So a thread that
/// holds a column needs one multiply-add for each element. What is above the diagonal never reaches what is below, and
/// each column is divided by the root of its pivot at the end.
fn factor_by_columns(matrix: Expr<'_>) -> Expr<'_> {
    let no_pivots = matrix.filled(matrix.element().real(), 1, matrix.shape()[COLUMNS], 0.0);
    let [columns, pivots] = repeat(matrix.shape()[COLUMNS], [matrix, no_pivots], [], |step, [matrix, pivots], []| {
        let (column, index) = (matrix.at(COLUMNS, step), matrix.indices(COLUMNS));
        let pivot = column.at(ROWS, step).re();
        let reduced = matrix - column * (column.adjoint() / pivot);
        [index.gt(step).select(reduced, matrix), index.eq(step).select(pivot, pivots)]
    });
    let (row, column, roots) = (matrix.indices(ROWS), matrix.indices(COLUMNS), pivots.sqrt());
    row.gt(column)
        .select(columns * (roots.like(1.0) / roots), row.eq(column).select(roots.convert(matrix.element()), 0))
}

fn factor_in_blocks(b: &mut Builder, matrix: Value) -> Value {
    let n = b.dims(matrix)[1];
    let block = block_size(n);
    let padded = padded_triangle(b, matrix, block, false);
    let (size, empty) = (b.dims(padded)[1], b.like(padded, 0.0));
    let factor = b.counted_loop((size, block), empty, [padded], |b, start, factor, [matrix]| {
        let mut panel = b.slice_from(matrix, 2, start, block);
        if block == size {
            return factor_panel(b, panel, start);
        }
        let rows = b.slice_from(factor, 1, start, block);
        let rows = b.conjugate(rows);
        let known = b.contract((factor, 2), (rows, 2), 1);
        panel = b.sub(panel, known);
        panel = factor_panel(b, panel, start);
        b.update_from(factor, panel, 2, start)
    });
    let factor = b.slice_axis(factor, 1, 0, n);
    b.slice_axis(factor, 2, 0, n)
}

/// Factors some columns, from which those before have been subtracted. The first has its diagonal in row `start`.
fn factor_panel(b: &mut Builder, panel: Value, start: Value) -> Value {
    let dims = b.dims(panel);
    let panel = b.counted_loop((dims[2], 1), panel, [start], |b, step, panel, [start]| {
        let (column, pivot_row) = (b.slice_from(panel, 2, step, 1), b.add(start, step));
        let pivot = b.slice_from(column, 1, pivot_row, 1);
        let pivot = b.real(pivot);
        let root = formula(b, [pivot], |[pivot]| pivot.sqrt());
        let divisor = stretched(b, root, column);
        let column = b.scale(BinaryOp::Div, column, divisor);
        let across = b.slice_from(column, 1, start, dims[2]);
        let across = b.transpose(across, &[0, 2, 1]);
        let across = b.conjugate(across);

        let ([row, index], root) = (coordinates(b, panel), b.convert(root, b.element(panel)));
        let inputs = [row, index, pivot_row, step, panel, column, across, root].map(|array| stretched(b, array, panel));
        formula(b, inputs, |[row, index, pivot_row, step, old, column, across, root]| {
            let finished = index.eq(step).select(row.eq(pivot_row).select(root, column), old);
            index.gt(step).select(old - column * across, finished)
        })
    });
    let ([row, column], start) = (coordinates(b, panel), stretched(b, start, panel));
    formula(b, [row, column, start, panel], |[row, column, start, value]| row.ge(start + column).select(value, 0))
}

pub(crate) fn triangular_solve(
    b: &mut Builder,
    solve: &TriangularSolve,
    matrix: Value,
    sides: Value,
    options: &Options,
) -> Value {
    // The library reads each matrix as its transpose, which turns the side and the triangle about.
    let turned =
        Method::TriangularSolve(TriangularSolve { left_side: !solve.left_side, lower: !solve.lower, ..*solve });
    let operands = [matrix, sides].map(|operand| matrices(b, operand, false));
    let called = formula_list(b, &operands, |arrays| {
        let routine = library::choose(turned, arrays[1].transposed(), options);
        Vec::from_iter(routine.map(|routine| library::call(routine, arrays).columns(arrays[0].element().is_complex())))
    });
    if let Some(&solution) = called.first() {
        return restored(b, solution, false, sides);
    }

    // x a = b is aᵀ xᵀ = bᵀ, and an upper triangle is a lower one with both axes reversed.
    let transposed = (solve.transposition != Transposition::None) == solve.left_side;
    let lowered = |b: &mut Builder, array: Value, axes: &[usize]| {
        if solve.lower == transposed { b.op(Op::Reverse(axes.into()), &[array]) } else { array }
    };
    let (mut matrix, right) = (matrices(b, matrix, transposed), matrices(b, sides, !solve.left_side));
    if solve.transposition == Transposition::Adjoint {
        matrix = b.conjugate(matrix);
    }
    let (matrix, right) = (lowered(b, matrix, &[1, 2]), lowered(b, right, &[1]));
    let solution = match b.dims(matrix)[1] {
        n if options.few_threads && IN_ONE_BLOCK.contains(&n) => match b.dims(right)[2] {
            LEAST_COLUMNS_FOR_DOTS.. => substitute_by_dots(b, matrix, right, solve.unit_diagonal),
            _ => substitute(b, matrix, right, solve.unit_diagonal),
        },
        ..=MAX_BLOCK => substitute(b, matrix, right, solve.unit_diagonal),
        _ => solve_in_blocks(b, matrix, right, solve.unit_diagonal),
    };
    let solution = lowered(b, solution, &[1]);
    restored(b, solution, !solve.left_side, sides)
}

fn substitute(b: &mut Builder, matrix: Value, sides: Value, unit_diagonal: bool) -> Value {
    b.counted_loop((b.dims(matrix)[1], 1), sides, [matrix], |b, step, rest, [matrix]| {
        let (column, mut solved) = (b.slice_from(matrix, 2, step, 1), b.slice_from(rest, 1, step, 1));
        if !unit_diagonal {
            let pivot = b.slice_from(column, 1, step, 1);
            let pivot = stretched(b, pivot, solved);
            solved = b.div(solved, pivot);
        }
        let inputs = [coordinates(b, rest)[0], step, rest, column, solved].map(|array| stretched(b, array, rest));
        formula(b, inputs, |[row, step, old, column, solved]| {
            row.gt(step).select(old - column * solved, row.eq(step).select(solved, old))
        })
    })
}

fn substitute_by_dots(b: &mut Builder, matrix: Value, sides: Value, unit_diagonal: bool) -> Value {
    let unknown = b.like(sides, 0.0);
    b.counted_loop((b.dims(matrix)[1], 1), unknown, [matrix, sides], |b, step, known, arrays| {
        let [row, side] = arrays.map(|array| b.slice_from(array, 1, step, 1));
        let inputs = [coordinates(b, row)[1], stretched(b, step, row), row];
        let before = formula(b, inputs, |[column, step, row]| column.lt(step).select(row, 0));
        let explained = b.contract((before, 2), (known, 1), 1);
        let mut solved = b.sub(side, explained);
        if !unit_diagonal {
            let pivot = b.slice_from(row, 2, step, 1);
            let pivot = stretched(b, pivot, solved);
            solved = b.div(solved, pivot);
        }
        b.update_from(known, solved, 1, step)
    })
}

/// Substitutes within each diagonal block. A matmul with its inverse takes fewer steps, but is not backward stable.
fn solve_in_blocks(b: &mut Builder, matrix: Value, sides: Value, unit_diagonal: bool) -> Value {
    let n = b.dims(matrix)[1];
    let (block, zero) = (block_size(n), b.zero(b.element(sides)));
    let (matrix, size) = (padded_triangle(b, matrix, block, unit_diagonal), n.next_multiple_of(block));
    let sides = b.pad_axis(sides, zero, 1, 0, size - n);
    let unknown = b.like(sides, 0.0);
    let solution = b.counted_loop((size, block), unknown, [matrix, sides], |b, start, x, arrays| {
        let [rows, sides] = arrays.map(|array| b.slice_from(array, 1, start, block));
        let known = b.contract((rows, 2), (x, 1), 1);
        let (diagonal, rest) = (b.slice_from(rows, 2, start, block), b.sub(sides, known));
        let solved = substitute(b, diagonal, rest, unit_diagonal);
        b.update_from(x, solved, 1, start)
    });
    b.slice_axis(solution, 1, 0, n)
}

/// Blocks of about one size need the least padding.
fn block_size(n: usize) -> usize {
    n.div_ceil(n.div_ceil(MAX_BLOCK))
}

/// The lower triangle, continued by an identity to a whole number of blocks.
fn padded_triangle(b: &mut Builder, matrix: Value, block: usize, unit_diagonal: bool) -> Value {
    let (n, zero) = (b.dims(matrix)[1], b.zero(b.element(matrix)));
    let padded =
        [1, 2].iter().fold(matrix, |matrix, &axis| b.pad_axis(matrix, zero, axis, 0, n.next_multiple_of(block) - n));
    let [row, column] = coordinates(b, padded);
    formula(b, [row, column, padded], |[row, column, value]| {
        let is_one = row.eq(column) & row.ge(if unit_diagonal { 0 } else { n });
        is_one.select(value.like(1.0), row.ge(column).select(value, 0))
    })
}

/// `operand` with one batch axis, and in at least single precision.
fn matrices(b: &mut Builder, operand: Value, transposed: bool) -> Value {
    let dims = b.dims(operand);
    let (batch, matrix) = dims.split_at(dims.len() - 2);
    let mut operand = b.reshape(operand, &[product(batch), matrix[0], matrix[1]]);
    if b.element(operand).bits() < 32 {
        operand = b.convert(operand, ElementType::F32);
    }
    if transposed { b.transpose(operand, &[0, 2, 1]) } else { operand }
}

/// Undoes [`matrices`] of `model`.
fn restored(b: &mut Builder, result: Value, transposed: bool, model: Value) -> Value {
    let result = if transposed { b.transpose(result, &[0, 2, 1]) } else { result };
    let result = b.convert(result, b.element(model));
    b.reshape(result, &b.dims(model))
}

/// Each element's row and column.
fn coordinates(b: &mut Builder, matrices: Value) -> [Value; 2] {
    [1, 2].map(|axis| b.iota(ElementType::I32, &b.dims(matrices), axis))
}

/// A scalar, row or column repeated to the shape of `model`.
fn stretched(b: &mut Builder, operand: Value, model: Value) -> Value {
    b.broadcast(operand, &b.dims(model), &[0, 1, 2][..b.ty(operand).rank()])
}
