//! The two types of number, and arithmetic that is safe at the ends of their range.

use bytemuck::Pod;
use faer::c64;
use faer::traits::ComplexField;
use faer::traits::pulp::Simd;
use num_complex::ComplexFloat;

/// The least number whose rounding error is not subnormal. It is a power of two.
pub const SMALL: f64 = f64::MIN_POSITIVE / f64::EPSILON;
/// 2^459, to which LAPACK scales a matrix. It leaves most of the range below, and room above to add up squares.
pub const CEILING: f64 = f64::from_bits((1023 + 459) << 52);

/// f64, or a complex number of two.
pub trait Scalar: ComplexField<Real = f64> + ComplexFloat<Real = f64> + From<f64> + Into<c64> + Pod {
    /// Neighbouring numbers in a vector register.
    type Lanes<S: Simd>: Pod;

    fn splat<S: Simd>(simd: S, number: Self) -> Self::Lanes<S>;

    fn multiply_add<S: Simd>(simd: S, a: Self::Lanes<S>, b: Self::Lanes<S>, c: Self::Lanes<S>) -> Self::Lanes<S>;

    /// A real type keeps only the real part.
    fn from_complex(number: c64) -> Self;

    fn times(self, real: f64) -> Self;

    fn over(self, real: f64) -> Self;

    /// Unlike `/`, it does not square a complex divisor, which would overflow or underflow.
    fn quotient(self, divisor: Self) -> Self;
}

impl Scalar for f64 {
    type Lanes<S: Simd> = S::f64s;

    #[inline(always)]
    fn splat<S: Simd>(simd: S, number: Self) -> S::f64s {
        simd.splat_f64s(number)
    }

    #[inline(always)]
    fn multiply_add<S: Simd>(simd: S, a: S::f64s, b: S::f64s, c: S::f64s) -> S::f64s {
        simd.mul_add_e_f64s(a, b, c)
    }

    fn from_complex(number: c64) -> Self {
        number.re
    }

    fn times(self, real: f64) -> Self {
        self * real
    }

    fn over(self, real: f64) -> Self {
        self / real
    }

    fn quotient(self, divisor: Self) -> Self {
        self / divisor
    }
}

impl Scalar for c64 {
    type Lanes<S: Simd> = S::c64s;

    #[inline(always)]
    fn splat<S: Simd>(simd: S, number: Self) -> S::c64s {
        simd.splat_c64s(number)
    }

    #[inline(always)]
    fn multiply_add<S: Simd>(simd: S, a: S::c64s, b: S::c64s, c: S::c64s) -> S::c64s {
        simd.mul_add_e_c64s(a, b, c)
    }

    fn from_complex(number: c64) -> Self {
        number
    }

    fn times(self, real: f64) -> Self {
        self * real
    }

    fn over(self, real: f64) -> Self {
        self / real
    }

    fn quotient(self, divisor: Self) -> Self {
        let size = divisor.re.abs().max(divisor.im.abs());
        if size == 0.0 { self / size } else { (self / size) / (divisor / size) }
    }
}

pub fn scalar<T: Scalar>(real: f64) -> T {
    real.into()
}

/// The greatest power of two that does not exceed `size`, but no less than the least normal number.
pub fn power_of_two(size: f64) -> f64 {
    f64::from_bits(size.to_bits() & f64::INFINITY.to_bits()).max(f64::MIN_POSITIVE)
}
