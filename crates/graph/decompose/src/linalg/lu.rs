//! Computes the LU factorisation by Gaussian elimination with partial pivoting, and turns its pivots into a
//! permutation.

use ferrox_ir::formula::{Expr, formula};
use ferrox_ir::{BinaryOp, ElementType, Method, Op};
use smallvec::smallvec;

use super::library;
use super::matrix::{COLUMNS, Matrices, ROWS, iterate, repeat};
use crate::Options;
use crate::shorthand::scalar_region;

/// Up to this many exchanges are unrolled.
const UNROLLED: usize = 8;

/// Both factors in one matrix, and a row of pivots.
pub(super) fn factor<'a>(matrix: Expr<'a>, options: &Options) -> [Expr<'a>; 2] {
    let Some(routine) = library::choose(Method::Lu, matrix, options) else {
        return repeat(rank(matrix), [matrix, no_pivots(matrix)], [], |step, state, []| eliminate(step, state));
    };
    let mut results = library::call(routine, &[matrix.transposed()]);
    let factors = [results.matrix(matrix.element().is_complex()), results.row(false) - 1];
    if options.nvidia_libraries { checked(matrix, factors) } else { factors }
}

fn rank(matrix: Expr<'_>) -> usize {
    matrix.shape()[ROWS].min(matrix.shape()[COLUMNS])
}

fn no_pivots(matrix: Expr<'_>) -> Expr<'_> {
    matrix.filled(ElementType::I32, 1, rank(matrix), 0.0)
}

/// NVIDIA's libraries multiply by the reciprocal of a pivot, which overflows for a tiny one, as a singular matrix may
/// well have. A finite matrix whose factors are not finite is factored again by generated steps, which divide. For any
/// other matrix that loop runs no step.
fn checked<'a>(matrix: Expr<'a>, [factors, pivots]: [Expr<'a>; 2]) -> [Expr<'a>; 2] {
    let is_finite = |array: Expr<'a>| array.magnitude().is_finite().reduced(BinaryOp::And, &[ROWS, COLUMNS]);
    let has_failed = is_finite(matrix) & !is_finite(factors);
    let steps = has_failed.reduced(BinaryOp::Or, &[0]).reshaped(&[]).convert(ElementType::I32) * rank(matrix);
    let [again, other_pivots, _] = iterate(
        [matrix, no_pivots(matrix), steps],
        [],
        |step, [.., steps]| step.lt(steps),
        |step, [matrix, pivots, steps], []| {
            let [matrix, pivots] = eliminate(step, [matrix, pivots]);
            [matrix, pivots, steps]
        },
    );
    [has_failed.select(again, factors), has_failed.select(other_pivots, pivots)]
}

fn eliminate<'a>(step: Expr<'a>, [matrix, pivots]: [Expr<'a>; 2]) -> [Expr<'a>; 2] {
    let (row, column, candidates) = (matrix.indices(ROWS), matrix.indices(COLUMNS), matrix.at(COLUMNS, step));
    let size = candidates.im().map_or(candidates.re().abs(), |im| candidates.re().abs() + im.abs());
    let chosen = row.ge(step).select(size, -1.0).greatest_at(ROWS);
    let (leading, displaced) = (matrix.picked(ROWS, chosen), matrix.at(ROWS, step));
    let exchanged = row.eq(step).select(leading, row.eq(chosen).select(displaced, matrix));
    // A singular matrix has finite factors.
    let pivot = leading.at(COLUMNS, step);
    let below = row.eq(chosen).select(displaced.at(COLUMNS, step), candidates);
    let multipliers = below / pivot.ne(0).select(pivot, 1);
    let eliminated = column.eq(step).select(multipliers, exchanged - multipliers * leading);
    let matrix = (row.gt(step) & column.ge(step)).select(eliminated, exchanged);
    [matrix, pivots.indices(COLUMNS).eq(step).select(chosen, pivots)]
}

/// Each position finds its row alone, by undoing the exchanges from the last to the first.
pub(super) fn permutation(pivots: Expr<'_>, size: usize) -> Expr<'_> {
    fn undo<'a>(position: Expr<'a>, step: Expr<'a>, pivot: Expr<'a>) -> Expr<'a> {
        position.eq(step).select(pivot, position.eq(pivot).select(step, position))
    }
    let [batch, _, count] = pivots.shape();
    let positions = pivots.filled(ElementType::I32, 1, size, 0.0) + pivots.counting(COLUMNS, size);
    if count <= UNROLLED {
        return (0..count).rev().fold(positions, |positions, step| {
            undo(positions, positions.like(step as f64), pivots.part(COLUMNS, step, step + 1))
        });
    }
    let pivots = pivots.build(|b| b.op(Op::Reverse(smallvec![COLUMNS]), &[pivots.value()])).transposed();
    let zeros = pivots.filled(ElementType::I32, count, size, 0.0);
    let steps = zeros + (count - 1) - pivots.indices(ROWS);
    let [steps, pivots] = [steps, zeros + pivots].map(|array| array.reshaped(&[batch * count, size]));
    let (positions, starts) = (positions.reshaped(&[batch, size]), (zeros.indices(0) * count).reshaped(&[batch]));
    // A reduction needs as many accumulators as it has inputs, so the second is passed through unused.
    let body = scalar_region(&[ElementType::I32; 4], |b, values| {
        smallvec![formula(b, [values[0], values[2], values[3]], |[at, step, pivot]| undo(at, step, pivot)), values[1]]
    });
    let operands = [positions, positions, steps, pivots, starts, starts + count].map(Expr::value);
    positions.build(|b| b.push(Op::SegmentedReduce(body), &operands)[0])
}
