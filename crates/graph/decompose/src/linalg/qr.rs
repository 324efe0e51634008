//! Computes the QR factorisation by Householder reflections, in LAPACK's form: each reflector is `I - scale v v*`, and
//! R has a real diagonal.

use ferrox_ir::formula::Expr;
use ferrox_ir::{BinaryOp, Method};

use super::library;
use super::matrix::{COLUMNS, Matrices, ROWS, repeat};
use crate::Options;

/// R with the reflectors below it, and a row of their scales.
pub(super) fn factor<'a>(matrix: Expr<'a>, options: &Options) -> [Expr<'a>; 2] {
    let element = matrix.element();
    if let Some(routine) = library::choose(Method::Qr, matrix, options) {
        let mut results = library::call(routine, &[matrix.transposed()]);
        return [results.matrix(element.is_complex()), results.row(element.is_complex())];
    }
    let rank = matrix.shape()[ROWS].min(matrix.shape()[COLUMNS]);
    repeat(rank, [matrix, matrix.filled(element, 1, rank, 0.0)], [], |step, [matrix, scales], []| {
        let (row, column, whole) = (matrix.indices(ROWS), matrix.indices(COLUMNS), matrix.at(COLUMNS, step));
        // The columns of a matrix that lacks rank decay into subnormal numbers. A length among those has too few bits
        // to make the reflector orthogonal, so that is made from a moderate copy.
        let active = row.ge(step).select(whole, 0);
        let (size, tail_size) = (active.unit(&[ROWS]), row.gt(step).select(whole.magnitude(), 0));
        let (moderate, has_tail) = (active / size, tail_size.reduced(BinaryOp::Max, &[ROWS]).ne(0));
        let head = moderate.at(ROWS, step);
        let is_needed = head.im().map_or(has_tail, |im| has_tail | im.ne(0));
        let length = moderate.lengths();
        let length = head.re().ge(0).select(-length, length);
        let scale = is_needed.select(-(head / length) + 1, 0);
        let reflector = row.eq(step).select(whole.like(1.0), is_needed.select(moderate / (head - length), 0));

        let cleared = row.eq(step).select(length * size, reflector);
        let finished = (is_needed & row.ge(step)).select(cleared, whole);
        let reflected = row.ge(step).select(reflect(reflector, scale.conjugate(), matrix), matrix);
        let matrix = column.gt(step).select(reflected, column.eq(step).select(finished, matrix));
        [matrix, scales.indices(COLUMNS).eq(step).select(scale, scales)]
    })
}

/// The first columns of the product of the reflectors.
pub(super) fn householder_product<'a>(reflectors: Expr<'a>, scales: Expr<'a>, options: &Options) -> Expr<'a> {
    let ([_, rows, columns], count) = (reflectors.shape(), scales.shape()[COLUMNS]);
    if let Some(routine) = library::choose(Method::HouseholderProduct { reflectors: count }, reflectors, options) {
        return library::call(routine, &[reflectors.transposed(), scales]).matrix(scales.element().is_complex());
    }
    let identity = reflectors.identity(rows, columns);
    repeat(count, [identity], [reflectors, scales], |done, [product], [reflectors, scales]| {
        let (row, step) = (product.indices(ROWS), done.like((count - 1) as f64) - done);
        let reflector = row.gt(step).select(reflectors.at(COLUMNS, step), row.eq(step).convert(product.element()));
        [reflect(reflector, scales.at(COLUMNS, step), product)]
    })[0]
}

fn reflect<'a>(reflector: Expr<'a>, scale: Expr<'a>, matrix: Expr<'a>) -> Expr<'a> {
    matrix - reflector * (scale * (reflector.conjugate() * matrix).sum(ROWS))
}
