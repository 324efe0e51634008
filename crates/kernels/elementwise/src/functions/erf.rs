//! The error function.

use ferrox_kernel_ir::Unary;

use super::exponential::exp2;
use super::polynomial::{ERF, LOG2_ERFC};
use crate::term::Term;

pub fn erf(x: Term) -> Term {
    let near_zero = x.abs().fma(ERF.at(x * x), x.abs());
    let logarithm = LOG2_ERFC.at(x.abs() - 1.0);
    let complement = if x.has_special_functions() { logarithm.unary(Unary::Exp2Approx) } else { exp2(logarithm) };
    let far = (x.like(1.0) - complement).unless(x.abs().ge(x.by_type(3.92, 5.93)), 1.0);
    far.unless(x.abs().lt(1.0), near_zero).copy_sign(x)
}
