//! Eigenvalues and singular values by Jacobi's rotations, for matrices whose greatest number is near one.
//!
//! A sweep is a tournament among the columns: in each round every one is rotated with a partner, all at once.

use ferrox_ir::formula::Expr;
use ferrox_ir::{BinaryOp, ElementType};

use super::matrix::{COLUMNS, Matrices, ROWS, iterate, repeat_beyond};
use crate::shorthand::Shorthand;

/// Convergence is quadratic, and takes about ten.
const MOST_SWEEPS: usize = 40;
/// A round is many ops, so unrolling more of them than this mostly lengthens compilation.
const UNROLLED_ROUNDS: usize = 3;

/// The rising eigenvalues and the eigenvectors of a Hermitian matrix.
pub(super) fn eigh(matrix: Expr<'_>) -> [Expr<'_>; 2] {
    let [matrix, vectors] = sweep(matrix, |matrix| is_coupled(matrix, 0.5), rotate_both_sides);
    let values = diagonal(matrix);
    let order = rising_order(values);
    [values, vectors / vectors.lengths()].map(|array| array.picked(COLUMNS, order))
}

/// The falling singular values of a matrix that is not wide, U times those, and V.
pub(super) fn svd(matrix: Expr<'_>) -> [Expr<'_>; 3] {
    let [columns, vectors] =
        sweep(matrix, |columns| is_coupled(columns.gram(), (columns.shape()[ROWS] as f64).sqrt()), rotate_one_side);
    // Rounding has stretched a column of either by the same factor.
    let [columns, vectors] = [columns, vectors].map(|array| array / vectors.lengths());
    let units = columns.unit(&[ROWS]);
    let values = (columns / units).lengths() * units;
    let order = rising_order(-values);
    [values, columns, vectors].map(|array| array.picked(COLUMNS, order))
}

/// Plays rounds on the matrix and on an identity, until the matrix is not `unfinished`.
fn sweep<'a>(
    matrix: Expr<'a>,
    unfinished: impl for<'b> Fn(Expr<'b>) -> Expr<'b>,
    round: impl for<'b> Fn(Expr<'b>, [Expr<'b>; 2]) -> [Expr<'b>; 2],
) -> [Expr<'a>; 2] {
    let size = matrix.shape()[COLUMNS];
    let state = [matrix, matrix.identity(size, size)];
    if size == 1 {
        return state;
    }
    // Columns meet whose sum is twice the round. The one left over meets the last column, if their number is even.
    let rounds = size - 1 + size % 2;
    iterate(
        state,
        [],
        |sweeps, [matrix, _]| sweeps.lt(MOST_SWEEPS) & unfinished(matrix),
        |_, state, []| {
            repeat_beyond(UNROLLED_ROUNDS, rounds, state, [], |index, state, []| {
                let column = state[0].indices(COLUMNS);
                let partner = (index * 2 + rounds - column) % rounds;
                if size == rounds {
                    return round(partner, state);
                }
                round(column.eq(rounds).select(index, column.ne(index).select(partner, rounds)), state)
            })
        },
    )
}

fn rotate_both_sides<'a>(partner: Expr<'a>, [matrix, vectors]: [Expr<'a>; 2]) -> [Expr<'a>; 2] {
    let (row, column, values) = (matrix.indices(ROWS), matrix.indices(COLUMNS), diagonal(matrix));
    let couplings = row.eq(partner).select(matrix, 0).sum(ROWS).conjugate();
    let rotation = Rotation::new(partner, values, couplings);
    let rotated = rotation.apply(rotation.apply(matrix).adjoint());
    let values = values + (rotation.tangent * couplings).re();
    [row.eq(column).select(values, row.ne(partner).select(rotated, 0)), rotation.apply(vectors)]
}

fn rotate_one_side<'a>(partner: Expr<'a>, state: [Expr<'a>; 2]) -> [Expr<'a>; 2] {
    let couplings = (state[0].conjugate() * state[0].picked(COLUMNS, partner)).sum(ROWS);
    let rotation = Rotation::new(partner, state[0].squared_abs().sum(ROWS), couplings);
    state.map(|array| rotation.apply(array))
}

/// What each column takes from its partner.
struct Rotation<'a> {
    partner: Expr<'a>,
    tangent: Expr<'a>,
    cosine: Expr<'a>,
}

impl<'a> Rotation<'a> {
    /// Clears the `couplings`, `A[i, partner[i]]`, of a Hermitian matrix with that diagonal.
    fn new(partner: Expr<'a>, diagonal: Expr<'a>, couplings: Expr<'a>) -> Self {
        // Both of a pair work from the same numbers, so that together they make a rotation whatever the rounding.
        let column = diagonal.indices(COLUMNS);
        let (first, second) = (column.min(partner), column.max(partner));
        let coupling = couplings.picked(COLUMNS, second);
        let gap = (diagonal.picked(COLUMNS, second) - diagonal.picked(COLUMNS, first)) * 0.5;
        let radius = (gap * gap + coupling.squared_abs()).sqrt();
        let tangent = coupling / (gap + gap.ge(0).select(radius, -radius));
        let is_needed = first.ne(second) & coupling.magnitude().gt(negligible(coupling));
        let tangent = is_needed.select(column.eq(second).select(tangent.conjugate(), -tangent), 0);
        Self { partner, tangent, cosine: gap.like(1.0) / (tangent.squared_abs() + 1).sqrt() }
    }

    fn apply(&self, matrix: Expr<'a>) -> Expr<'a> {
        (matrix + matrix.picked(COLUMNS, self.partner) * self.tangent) * self.cosine
    }
}

/// Whether any element exceeds `roundings` of the geometric mean of the two on its diagonal.
fn is_coupled(matrix: Expr<'_>, roundings: f64) -> Expr<'_> {
    let roots = diagonal(matrix).abs().sqrt();
    let bound = (roots * roots.transposed() * (roundings * matrix.epsilon())).max(2.0 * negligible(matrix));
    let coupled = matrix.indices(ROWS).ne(matrix.indices(COLUMNS)) & matrix.magnitude().gt(bound);
    coupled.reduced(BinaryOp::Or, &[0, ROWS, COLUMNS]).reshaped(&[])
}

/// Too small to matter even as a product of two columns, and large enough to be squared.
fn negligible(array: Expr<'_>) -> f64 {
    (array.epsilon() / 4.0).powi(2)
}

/// The real parts, as a row.
fn diagonal(matrix: Expr<'_>) -> Expr<'_> {
    let [batch, size, _] = matrix.shape();
    let flat = matrix.re().reshaped(&[batch, 1, size * size]);
    flat.build(|b| b.every(flat.value(), COLUMNS, size + 1))
}

/// The columns of a row in sorted order. Counting takes less than a sweep does and, unlike a sort, can be fused.
fn rising_order(values: Expr<'_>) -> Expr<'_> {
    let (column, own) = (values.indices(COLUMNS), values.transposed());
    let precedes = values.lt(own) | values.eq(own) & column.lt(own.indices(ROWS));
    let places = precedes.convert(ElementType::I32).sum(COLUMNS);
    places.eq(column).select(own.indices(ROWS), 0).sum(ROWS)
}
