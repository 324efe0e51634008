//! Expands eigendecompositions, the Schur form and the SVD. Each matrix is first made safe, so that no iteration meets
//! huge, tiny or non-finite numbers: see [`Moderate`].

use ferrox_ir::formula::Expr;
use ferrox_ir::{BinaryOp, Callee, ElementType, Method, SingularVectors, Solver};

use super::matrix::{COLUMNS, Matrices, ROWS, iterate, repeat};
use super::{jacobi, library, qr};
use crate::Options;

/// How far `V* V` may be from the identity, in roundings for each root of the order. LAPACK leaves one or two.
const ORTHOGONALITY_ROUNDINGS: f64 = 8.0;

/// A matrix divided by a power of two, so that its greatest number is near one; or zero, if it was not finite.
struct Moderate<'a> {
    matrix: Expr<'a>,
    scale: Expr<'a>,
    /// Where this is false, every result is NaN.
    sound: Expr<'a>,
}

impl<'a> Moderate<'a> {
    fn new(matrix: Expr<'a>) -> Self {
        Self::within(matrix, 1.0)
    }

    /// The greatest number is scaled down only as far as `ceiling`, a power of two.
    fn within(matrix: Expr<'a>, ceiling: f64) -> Self {
        let unit = matrix.unit(&[ROWS, COLUMNS]);
        let (scale, sound) = (unit.min((unit / ceiling).max(1.0)), unit.is_finite());
        Self { matrix: sound.select(matrix / scale, 0), scale, sound }
    }

    /// The values at their true size, then the vectors.
    fn results(&self, values: Expr<'a>, vectors: &[Expr<'a>]) -> Vec<Expr<'a>> {
        [values * self.scale].iter().chain(vectors).map(|array| array.or_nan(self.sound)).collect()
    }
}

pub(super) fn eigh<'a>(matrix: Expr<'a>, options: &Options) -> Vec<Expr<'a>> {
    let (row, column) = (matrix.indices(ROWS), matrix.indices(COLUMNS));
    let mut input = Moderate::new(row.gt(column).select(matrix, row.eq(column).select(matrix.re(), 0)));
    let [values, vectors] = match library::choose(Method::Eigh, matrix, options) {
        Some(routine) => {
            let is_checked = options.nvidia_libraries && matrix.shape()[ROWS] > Solver::EIGH_JACOBI_ROWS;
            let solve = if is_checked { checked_eigh } else { library_eigh };
            let [values, vectors, success] = solve(&routine, input.matrix);
            input.sound = input.sound & success;
            [values, vectors]
        }
        None => jacobi::eigh(row.ge(column).select(input.matrix, input.matrix.adjoint())),
    };
    input.results(values, &[vectors]).into_iter().rev().collect()
}

/// The values, the vectors, and whether the method converged.
fn library_eigh<'a>(routine: &Callee, lower: Expr<'a>) -> [Expr<'a>; 3] {
    let mut results = library::call(routine.clone(), &[lower.transposed()]);
    let (vectors, values) = (results.matrix(lower.element().is_complex()), results.row(false));
    [values, vectors, results.success()]
}

/// cuSOLVER's reduction to tridiagonal form does not rescale a column whose squares underflow, as those of a constant
/// or steeply graded matrix come to do. Its vectors are then not orthogonal, or NaN. Such a matrix is solved again with
/// noise at the level of rounding, which keeps every column large enough.
fn checked_eigh<'a>(routine: &Callee, lower: Expr<'a>) -> [Expr<'a>; 3] {
    let (size, element) = (lower.shape()[ROWS], lower.element());
    let (no, yes) = (lower.filled(ElementType::Bool, 1, 1, 0.0), lower.filled(ElementType::Bool, 1, 1, 1.0));
    let state = [lower.filled(element.real(), 1, size, 0.0), lower.filled(element, size, size, 0.0), no, yes];
    let [values, vectors, success, _] = iterate(
        state,
        [lower],
        |attempt, [.., is_faulty]| attempt.lt(2) & is_faulty.reduced(BinaryOp::Or, &[0]).reshaped(&[]),
        |attempt, [.., was_faulty], [lower]| {
            let is_retry = attempt.reshaped(&[1, 1, 1]).gt(0) & was_faulty;
            let [values, vectors, success] = library_eigh(routine, is_retry.select(lower + noise(lower), lower));
            let gram = vectors.gram();
            let bound = ORTHOGONALITY_ROUNDINGS * (size as f64).sqrt() * lower.epsilon();
            let is_close = (gram - gram.identity(size, size)).squared_abs().le(bound * bound);
            [values, vectors, success, !(success & is_close.reduced(BinaryOp::And, &[ROWS, COLUMNS]))]
        },
    );
    [values, vectors, success]
}

/// Fixed pseudo-random real numbers of about two roundings of each element, and of no less than a rounding of the
/// whole matrix, whose greatest number is near one.
fn noise(matrix: Expr<'_>) -> Expr<'_> {
    /// The greatest prime whose square fits an s32.
    const PRIME: usize = 46_337;
    let (row, column, size) = (matrix.indices(ROWS) % PRIME, matrix.indices(COLUMNS) % PRIME, matrix.shape()[ROWS]);
    let mixed = (0..3).fold(row * 211 + column, |seed, _| ((seed % PRIME) * (seed % PRIME) + column) % PRIME);
    let uniform = mixed.convert(matrix.element().real()) / PRIME - 0.5;
    uniform * (matrix.magnitude() * 4 + 1.0 / size as f64) * matrix.epsilon()
}

pub(super) fn svd<'a>(matrix: Expr<'a>, wanted: SingularVectors, options: &Options) -> Vec<Expr<'a>> {
    let [_, rows, columns] = matrix.shape();
    if rows.min(columns) == 0 {
        let values = matrix.filled(matrix.element().real(), 1, 0, 0.0);
        return vec![values, matrix.identity(rows, rows), matrix.identity(columns, columns)];
    }
    if rows < columns {
        let mut results = svd(matrix.transposed(), wanted, options);
        results[1..].reverse();
        results[1..].iter_mut().for_each(|vectors| *vectors = vectors.transposed());
        return results;
    }
    let (mut input, with_vectors) = (Moderate::new(matrix), wanted != SingularVectors::None);
    let (values, vectors) = match library::choose(Method::Svd(wanted), matrix, options) {
        Some(routine) => {
            let mut results = library::call(routine, &[input.matrix.transposed()]);
            let (values, complex) = (results.row(false), matrix.element().is_complex());
            let vectors = with_vectors.then(|| [results.matrix(complex), results.matrix(complex).adjoint()]);
            input.sound = input.sound & results.success();
            (values, vectors)
        }
        None => {
            let [values, scaled, right] = jacobi::svd(input.matrix);
            let count = if wanted == SingularVectors::Full { rows } else { columns };
            (values, with_vectors.then(|| [orthonormal(scaled, count, options), right.adjoint()]))
        }
    };
    input.results(values, vectors.as_slice().as_flattened())
}

/// The directions of orthogonal columns of falling lengths, some perhaps zero, completed to `count` of them.
fn orthonormal<'a>(columns: Expr<'a>, count: usize, options: &Options) -> Expr<'a> {
    let [reflectors, scales] = qr::factor(columns, options);
    let reflectors = reflectors.padded(COLUMNS, 0, count - columns.shape()[COLUMNS]);
    let basis = qr::householder_product(reflectors, scales, options);
    let diagonal = basis.indices(ROWS).eq(basis.indices(COLUMNS)).select(reflectors.re(), 0).sum(ROWS);
    diagonal.lt(0).select(-basis, basis)
}

pub(super) fn eig<'a>(matrix: Expr<'a>, left: bool, right: bool, options: &Options) -> Vec<Expr<'a>> {
    // Balancing needs the small numbers too, so a matrix shrinks no further than it does in LAPACK's `geev`.
    let mut input = Moderate::within(matrix, matrix.epsilon() / matrix.least_normal().sqrt());
    let mut solve = |matrix: Expr<'a>, vectors: bool| {
        let routine = library::choose(Method::Eig { vectors }, matrix, options).expect("limits are checked first");
        let mut results = library::call(routine, &[matrix.transposed()]);
        let values = results.row(true);
        let vectors = vectors.then(|| normalised(unpacked(results.matrix(matrix.element().is_complex()), values)));
        input.sound = input.sound & results.success();
        (values, vectors)
    };
    // cuSOLVER has no left eigenvectors. They are the right ones of the adjoint, in an order of its own.
    let moderate = input.matrix;
    let of_adjoint = left.then(|| solve(moderate.adjoint(), true));
    let (values, vectors) = match of_adjoint {
        Some((values, vectors)) if !right => (values.conjugate(), Vec::from_iter(vectors)),
        _ => {
            let (values, vectors) = solve(moderate, right);
            let matched =
                of_adjoint.and_then(|(others, left)| Some(left?.picked(COLUMNS, matching(values, others.conjugate()))));
            (values, matched.into_iter().chain(vectors).collect())
        }
    };
    input.results(values, &vectors)
}

pub(super) fn schur<'a>(matrix: Expr<'a>, options: &Options) -> Vec<Expr<'a>> {
    // The host scales a matrix itself, and in double precision, so that its small numbers survive.
    let (is_finite, complex) = (matrix.unit(&[ROWS, COLUMNS]).is_finite(), matrix.element().is_complex());
    let routine = library::choose(Method::Schur, matrix, options).expect("limits are checked first");
    let mut results = library::call(routine, &[is_finite.select(matrix, 0).transposed()]);
    let arrays = [results.matrix(complex), results.matrix(complex)];
    let sound = is_finite & results.success();
    arrays.map(|array| array.or_nan(sound)).into()
}

/// Complex eigenvectors, from those of [`Method::Eig`].
fn unpacked<'a>(vectors: Expr<'a>, values: Expr<'a>) -> Expr<'a> {
    let Some(im) = values.im().filter(|_| !vectors.element().is_complex()) else { return vectors };
    let size = vectors.shape()[COLUMNS];
    let padded = vectors.padded(COLUMNS, 1, 1);
    let (before, after) = (padded.part(COLUMNS, 0, size), padded.part(COLUMNS, 2, size + 2));
    im.lt(0).select(before, vectors).complex(im.lt(0).select(-vectors, im.gt(0).select(after, 0)))
}

/// Columns of length one whose greatest number is real, as LAPACK gives them.
fn normalised(vectors: Expr<'_>) -> Expr<'_> {
    let vectors = vectors / vectors.magnitude().reduced(BinaryOp::Max, &[ROWS]);
    let is_greatest = vectors.indices(ROWS).eq(vectors.squared_abs().greatest_at(ROWS));
    let turned = vectors * is_greatest.select(vectors, 0).sum(ROWS).conjugate();
    is_greatest.select(turned.re(), turned) / turned.lengths()
}

/// For each of `values` in turn, the nearest of `others` that is not yet taken.
fn matching<'a>(values: Expr<'a>, others: Expr<'a>) -> Expr<'a> {
    let size = values.shape()[COLUMNS];
    let state = [ElementType::I32, ElementType::Bool].map(|element| values.filled(element, 1, size, 0.0));
    repeat(size, state, [values, others], |step, [order, taken], [values, others]| {
        let nearness = -(others - values.at(COLUMNS, step)).magnitude();
        let (column, nearest) =
            (order.indices(COLUMNS), (!taken).select(nearness, -f64::INFINITY).greatest_at(COLUMNS));
        [column.eq(step).select(nearest, order), taken | column.eq(nearest)]
    })[0]
}
