//! The error function and its complement, which exact GELU is made of.

use ferrox_kernel_ir::Unary;

use super::division::reciprocal;
use super::exponential::{coarse_tanh, exp, exp2};
use super::polynomial::{ATANH_ERF, ERF, LOG2_ERFC, LOG2_ROOT_ERFC, SCALED_ERFC, horner};
use crate::term::Term;

pub fn erf(x: Term) -> Term {
    let near_zero = x.abs().fma(ERF.at(x * x), x.abs());
    let logarithm = LOG2_ERFC.at(x.abs() - 1.0);
    let complement = if x.has_special_functions() { logarithm.unary(Unary::Exp2Approx) } else { exp2(logarithm) };
    let far = (x.like(1.0) - complement).unless(x.abs().ge(x.by_type(3.92, 5.93)), 1.0);
    far.unless(x.abs().lt(1.0), near_zero).copy_sign(x)
}

/// `erf` and `tanh` have the same shape, so a short polynomial takes one to the other.
pub fn coarse_erf(x: Term) -> Term {
    coarse_tanh(x * horner(ATANH_ERF, (x * x).min(3.5 * 3.5)))
}

pub fn erfc(x: Term) -> Term {
    // Beyond this size the result rounds to zero.
    let size = x.abs().min(x.by_type(10.1, 27.3));
    let t = size * reciprocal(size + 3.0);
    let excess = SCALED_ERFC.at(t.fma(2.0, -1.0)) * t;
    // `(1 + excess) / (1 + 2 size)`, with a correction that rounds neither of the two sums.
    let inverse = reciprocal(size.fma(2.0, 1.0));
    let estimate = excess.fma(inverse, inverse);
    let scaled = ((estimate * -2.0).fma(size, 1.0) - estimate + excess).fma(inverse, estimate);
    // `exp` would magnify the rounding error of the square.
    let square = size * size;
    let tail = (-size).fma(size, square).fma(scaled, scaled) * exp(-square);
    tail.unless(x.lt(0.0), x.like(2.0) - tail)
}

/// Squaring yields the subnormals that the special function unit would flush.
pub fn coarse_erfc(x: Term) -> Term {
    // The polynomial goes on falling past its range, and here the result rounds to zero.
    let size = x.abs().min(10.25);
    let root = (size * horner(LOG2_ROOT_ERFC, size)).unary(Unary::Exp2Approx);
    (root * root).unless(x.lt(0.0), (-root).fma(root, 2.0))
}
