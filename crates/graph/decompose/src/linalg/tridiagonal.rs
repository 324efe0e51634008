//! Tridiagonal systems, in linear work and logarithmic depth.
//!
//! Two neighbouring equations tie one pair of unknowns to the next. Rotating four such equations clears the middle
//! pair from two of them, which leaves a system of the same form and half the size. Since only rotations are used, this
//! is stable for any matrix, where plain cyclic reduction needs a dominant diagonal.

use ferrox_ir::formula::Expr;
use ferrox_ir::{Op, PadAxis};

use super::matrix::{COLUMNS, Matrices, ROWS};
use crate::shorthand::Shorthand;

/// The diagonals are rows.
pub(super) fn solve<'a>(diagonals: [Expr<'a>; 3], sides: Expr<'a>) -> Expr<'a> {
    let size = sides.shape()[ROWS];
    let extend = |array: Expr<'a>| array.padded(ROWS, 0, size.next_power_of_two().max(2) - size);
    let [lower, middle, upper] = diagonals.map(|diagonal| extend(diagonal.transposed()));
    let row = middle.indices(ROWS);
    let diagonals = [row.gt(0).select(lower, 0), row.lt(size).select(middle, 1), row.lt(size - 1).select(upper, 0)];
    let equations = [0, 1].map(|parity| {
        let factors = Expr::joined(&diagonals, COLUMNS).padded(COLUMNS, parity, 1 - parity);
        alternate(Expr::joined(&[factors, extend(sides)], COLUMNS), parity)
    });
    let [first, second] = pairs(equations);
    interleaved(second, first.part(ROWS, 1, first.shape()[ROWS])).part(ROWS, 0, size)
}

/// Each row of an equation holds the factors of a pair, those of the next pair, and the right-hand sides. Gives the
/// first and the second unknown of every pair. The outermost two are not part of the system, and are zero.
fn pairs<'a>(mut equations: [Expr<'a>; 2]) -> [Expr<'a>; 2] {
    let [_, count, width] = equations[0].shape();
    let factor = |equation: Expr<'a>, column: usize| equation.part(COLUMNS, column, column + 1);
    if count == 1 {
        rotate(&mut equations, [0, 1], 1);
        let [upper, lower] = equations;
        let last = lower.part(COLUMNS, 4, width) / factor(lower, 2);
        let first = (upper.part(COLUMNS, 4, width) - factor(upper, 2) * last) / factor(upper, 1);
        return [last.padded(ROWS, 1, 0), first.padded(ROWS, 0, 1)];
    }
    // The columns become the middle pair, the left, the right, and the sides.
    let mut four = [0, 1, 2, 3].map(|index| {
        let equation = alternate(equations[index % 2], index / 2);
        let [near, far, sides] = [(0, 2), (2, 4), (4, width)].map(|(start, end)| equation.part(COLUMNS, start, end));
        let none = near.like(0.0);
        Expr::joined(&if index < 2 { [far, near, none, sides] } else { [near, none, far, sides] }, COLUMNS)
    });
    for (rows, column) in [([0, 1], 0), ([2, 3], 0), ([0, 2], 0), ([1, 3], 1), ([1, 2], 1)] {
        rotate(&mut four, rows, column);
    }
    let outer = pairs([2, 3].map(|index| four[index].part(COLUMNS, 2, width + 2)));
    let rest = |equation: Expr<'a>| {
        (0..4).fold(equation.part(COLUMNS, 6, width + 2), |rest, known| {
            rest - factor(equation, 2 + known) * outer[known % 2].part(ROWS, known / 2, known / 2 + count / 2)
        })
    };
    let second = rest(four[1]) / factor(four[1], 1);
    let first = (rest(four[0]) - factor(four[0], 1) * second) / factor(four[0], 0);
    [interleaved(outer[0], first), interleaved(outer[1], second)]
}

/// Clears `column` from the second of two equations.
fn rotate(equations: &mut [Expr<'_>], [upper, lower]: [usize; 2], column: usize) {
    let (top, bottom) = (equations[upper], equations[lower]);
    let [kept, cleared] = [top, bottom].map(|equation| equation.part(COLUMNS, column, column + 1));
    let size = kept.magnitude().max(cleared.magnitude());
    let (kept, cleared) = (size.ne(0).select(kept / size, 1), size.ne(0).select(cleared / size, 0));
    let length = (kept.squared_abs() + cleared.squared_abs()).sqrt();
    let (cosine, sine) = (kept / length, cleared / length);
    equations[upper] = cosine.conjugate() * top + sine.conjugate() * bottom;
    equations[lower] = cosine * bottom - sine * top;
}

/// Every other row, from `start`.
fn alternate(array: Expr<'_>, start: usize) -> Expr<'_> {
    let rest = array.part(ROWS, start, array.shape()[ROWS]);
    rest.build(|b| b.every(rest.value(), ROWS, 2))
}

/// `even` has one more row than `odd`.
fn interleaved<'a>(even: Expr<'a>, odd: Expr<'a>) -> Expr<'a> {
    let spread = |array: Expr<'a>, margin: i64| {
        let padding = vec![PadAxis::default(), PadAxis { low: margin, high: margin, interior: 1 }, PadAxis::default()];
        array.build(|b| {
            let zero = b.zero(b.element(array.value()));
            b.op(Op::Pad(padding), &[array.value(), zero])
        })
    };
    spread(even, 0) + spread(odd, 1)
}
