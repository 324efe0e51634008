//! Tridiagonal systems, in linear work and logarithmic depth.
//!
//! Plain cyclic reduction comes first. It is cheap, and stable if the diagonal is dominant or the matrix is definite,
//! as most are. If its residual is too large, passes with pivoting follow.
//!
//! In those, two neighbouring equations link one pair of unknowns to the next. Elimination with partial pivoting among
//! four such equations clears the middle pair from two of them, which leaves a system of the same form and half the
//! size.
//!
//! The pivots are only as good as the scaling of the rows. Skeel showed that the best divides each by its entry of
//! `|A| |x|`. The first pass takes all unknowns to be of one size, which is nearly always good enough. If its residual
//! shows otherwise, the next pass scales by the solution that it gave.

use ferrox_ir::formula::Expr;
use ferrox_ir::{BinaryOp, Op, PadAxis};

use super::matrix::{COLUMNS, Matrices, ROWS, iterate};
use crate::shorthand::Shorthand;

/// In trials, systems whose rows and columns were scaled at random over much of the type's range mostly took two.
/// A few took three or four.
const MOST_PASSES: usize = 4;
/// The componentwise backward error that ends the passes, for each halving of the system. In trials, well scaled
/// systems with a dominant diagonal stayed below it.
const ROUNDINGS: f64 = 4.0;

/// The diagonals are rows.
pub(super) fn solve<'a>(diagonals: [Expr<'a>; 3], sides: Expr<'a>) -> Expr<'a> {
    let size = sides.shape()[ROWS];
    let [lower, middle, upper] = diagonals.map(Matrices::transposed);
    let row = middle.indices(ROWS);
    let diagonals = [row.gt(0).select(lower, 0), middle, row.lt(size - 1).select(upper, 0)];
    let [lower, middle, upper] = diagonals.map(Matrices::magnitude);
    let units = lower.max(middle).max(upper).power_of_two();
    let [lower, middle, upper] = diagonals.map(|diagonal| diagonal / units);

    let tolerance = ROUNDINGS * sides.epsilon() * f64::from(size.next_power_of_two().ilog2().max(2));
    // Terms below this may have underflowed. They count as no error, and do not set the scale of a row.
    let floor = sides.least_normal() / sides.epsilon();
    let system = [lower, middle, upper, sides / units];
    let unpivoted = by_cyclic_reduction(system);
    let (residual, sizes) = residuals(system, unpivoted);
    let errors = (residual / (sizes + floor)).reduced(BinaryOp::Max, &[ROWS]);
    let [solution, ..] = iterate(
        [unpivoted, errors.le(tolerance).select(errors, f64::INFINITY), units.like(1.0)],
        system,
        |passes, [_, errors, _]| {
            passes.lt(MOST_PASSES) & errors.gt(tolerance).reduced(BinaryOp::Or, &[0, ROWS, COLUMNS]).reshaped(&[])
        },
        |pass, [best, least_errors, weights], system| {
            let [lower, middle, upper, sides] = system.map(|array| array * weights);
            let solution = eliminate([lower, middle, upper], sides);
            let (residuals, sizes) = residuals(system, solution);
            let errors = (residuals / (sizes + floor)).reduced(BinaryOp::Max, &[ROWS]);
            // Each right-hand side keeps its best solution. One that is not finite has an error of NaN, and is final.
            let is_better = least_errors.gt(tolerance) & (pass.eq(0) | errors.lt(least_errors));
            let errors = is_better.select(errors, least_errors);
            let sizes = errors.gt(tolerance).select(sizes, 0).reduced(BinaryOp::Max, &[COLUMNS]);
            [is_better.select(solution, best), errors, 1.0 / sizes.max(floor).min(1.0 / floor).power_of_two()]
        },
    );
    solution
}

/// Eliminates the odd unknowns from the even equations, solves those, and substitutes.
fn by_cyclic_reduction<'a>(system: [Expr<'a>; 4]) -> Expr<'a> {
    let size = system[3].shape()[ROWS];
    if size == 1 {
        return system[3] / system[1];
    }
    let ([lower, middle, upper, sides], evens) = (system.map(|array| alternate(array, 0)), size.div_ceil(2));
    let odd = [0, 2, 3].map(|part| alternate(system[part], 1) / alternate(system[1], 1));
    let [before, after] = [1, 0].map(|low| odd.map(|array| array.padded(ROWS, low, 1).part(ROWS, 0, evens)));
    let even = by_cyclic_reduction([
        -lower * before[0],
        middle - lower * before[1] - upper * after[0],
        -upper * after[1],
        sides - lower * before[2] - upper * after[2],
    ]);
    let beside = |first: usize| even.padded(ROWS, 0, 1).part(ROWS, first, first + size / 2);
    interleaved(even, odd[2] - odd[0] * beside(0) - odd[1] * beside(1))
}

/// The magnitudes of `b - A x`, and `|A| |x| + |b|`.
fn residuals<'a>([lower, middle, upper, sides]: [Expr<'a>; 4], solution: Expr<'a>) -> (Expr<'a>, Expr<'a>) {
    let (size, padded) = (solution.shape()[ROWS], solution.padded(ROWS, 1, 1));
    let terms = [lower * padded.part(ROWS, 0, size), middle * solution, upper * padded.part(ROWS, 2, size + 2)];
    let residuals = terms.into_iter().fold(sides, |rest, term| rest - term);
    (residuals.magnitude(), terms.into_iter().fold(sides.magnitude(), |sum, term| sum + term.magnitude()))
}

/// The diagonals are columns, with zeros where they lie outside the matrix.
fn eliminate<'a>(diagonals: [Expr<'a>; 3], sides: Expr<'a>) -> Expr<'a> {
    let size = sides.shape()[ROWS];
    let extend = |array: Expr<'a>| array.padded(ROWS, 0, size.next_power_of_two().max(2) - size);
    let [lower, middle, upper] = diagonals.map(extend);
    let diagonals = [lower, middle.indices(ROWS).lt(size).select(middle, 1), upper];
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
    if count == 1 {
        clear(&mut equations, 1);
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
    clear(&mut four, 0);
    clear(&mut four[1..], 1);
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

fn factor(equation: Expr<'_>, column: usize) -> Expr<'_> {
    equation.part(COLUMNS, column, column + 1)
}

/// Brings the equation with the greatest factor in `column` to the front, and clears that column from the others.
fn clear(equations: &mut [Expr<'_>], column: usize) {
    let (pivot, others) = equations.split_first_mut().expect("there are equations");
    for other in others.iter_mut() {
        let is_greater = factor(*other, column).magnitude().gt(factor(*pivot, column).magnitude());
        (*pivot, *other) = (is_greater.select(*other, *pivot), is_greater.select(*pivot, *other));
    }
    for other in others {
        *other = *other - factor(*other, column) / factor(*pivot, column) * *pivot;
    }
}

/// Every other row, from `start`.
fn alternate(array: Expr<'_>, start: usize) -> Expr<'_> {
    let rest = array.part(ROWS, start, array.shape()[ROWS]);
    rest.build(|b| b.every(rest.value(), ROWS, 2))
}

/// `even` has as many rows as `odd`, or one more.
fn interleaved<'a>(even: Expr<'a>, odd: Expr<'a>) -> Expr<'a> {
    let size = (even.shape()[ROWS] + odd.shape()[ROWS]) as i64;
    let spread = |array: Expr<'a>, low: i64| {
        let high = size - low - (2 * array.shape()[ROWS] as i64 - 1);
        let padding = vec![PadAxis::default(), PadAxis { low, high, interior: 1 }, PadAxis::default()];
        array.build(|b| {
            let zero = b.zero(b.element(array.value()));
            b.op(Op::Pad(padding), &[array.value(), zero])
        })
    };
    spread(even, 0) + spread(odd, 1)
}
