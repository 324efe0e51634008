//! Square and cube roots.

use ferrox_kernel_ir::{Binary, Unary};

use super::division::reciprocal;
use crate::term::{Term, power_of_two};

/// `root(x)`, for a `root` of degree `degree` that fails on subnormals, or whose residual would underflow near them.
fn scaled<'a>(x: Term<'a>, degree: i64, root: impl FnOnce(Term<'a>) -> Term<'a>) -> Term<'a> {
    let shift = x.by_type(60, 120);
    let is_tiny = x.lt(x.least_normal() * power_of_two(shift / 2));
    let result = root(x.unless(is_tiny, x * power_of_two(shift)));
    result.unless(is_tiny, result * power_of_two(-shift / degree))
}

/// Whether `x` is a zero or positive infinity.
fn is_own_root(x: Term) -> Term {
    (x + x.abs()).eq(x)
}

/// On the GPU an IEEE square root is long and takes a slow path on zeros, so F32 refines an estimate.
pub fn sqrt(x: Term) -> Term {
    if !x.has_special_functions() {
        return x.unary(Unary::Sqrt);
    }
    let root = scaled(x, 2, |x| {
        let inverse = x.unary(Unary::RsqrtApprox);
        let estimate = x * inverse;
        (-estimate).fma(estimate, x).fma(inverse * 0.5, estimate)
    });
    root.unless(is_own_root(x), x)
}

pub fn rsqrt(x: Term) -> Term {
    if x.has_special_functions() {
        return scaled(x, -2, |x| x.unary(Unary::RsqrtApprox));
    }
    let root = x.unary(Unary::Sqrt);
    let estimate = reciprocal(root);
    let root_error = (-root).fma(root, x) * estimate * estimate;
    let error = root_error.fma(-0.5, (-root).fma(estimate, 1.0));
    estimate.unless(!error.is_nan(), error.fma(estimate, estimate))
}

pub fn cbrt(x: Term) -> Term {
    let root = scaled(x.abs(), 3, |cube| {
        let (estimate, steps) = if cube.has_special_functions() {
            ((cube.unary(Unary::Log2Approx) * (1.0 / 3.0)).unary(Unary::Exp2Approx), 1)
        } else {
            // A third of the encoding is a third of the logarithm; this bias centres the error, of 3%.
            let bias = (cube.bias() as f64 * 2.0 / 3.0 - 0.0331) * power_of_two(cube.mantissa_bits());
            ((cube.bits().binary(Binary::DivUnsigned, 3) + bias as i64).as_float(), cube.by_type(3, 4))
        };
        (0..steps).fold(estimate, |root, _| {
            let square = root * root;
            (-square).fma(root, cube).fma(reciprocal(square * 3.0), root)
        })
    });
    x.unless((x + x).abs().gt(x.abs()), root.copy_sign(x))
}
