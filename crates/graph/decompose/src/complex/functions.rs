//! Computes complex functions from real and imaginary parts. The formulas stay accurate for huge and tiny parts, and
//! give C99's values at infinities.

use std::f64::consts::LN_2;
use std::ops::{Add, Mul, Neg, Sub};

use ferrox_ir::formula::Expr;
use ferrox_ir::{BinaryOp, Direction, ElementType, UnaryOp};

const INFINITY: f64 = f64::INFINITY;

#[derive(Clone, Copy)]
pub(super) struct Complex<'a> {
    re: Expr<'a>,
    im: Expr<'a>,
}

pub(super) fn unary(op: UnaryOp, z: Complex<'_>) -> Complex<'_> {
    match op {
        UnaryOp::Neg => -z,
        UnaryOp::Sign => {
            let scaled = Scaled::new(z).z;
            select(z.is_zero(), z, scaled.map(|part| part / scaled.moderate_abs()))
        }
        UnaryOp::Sqrt => z.sqrt(),
        UnaryOp::Rsqrt => z.real(1.0).divide(z.sqrt()),
        UnaryOp::Cbrt => in_f64([z], |[z]| z.log().map(|part| part / 3.0).exp()),
        UnaryOp::Exp => z.exp(),
        UnaryOp::Exp2 => in_f64([z], |[z]| z.map(|part| part * LN_2).exp()),
        UnaryOp::Expm1 => {
            let (exp, half_sin) = (z.exp(), (z.im * 0.5).sin());
            let near_zero = z.re.expm1().fma(z.im.cos(), half_sin * half_sin * -2.0);
            Complex::new(z.re.abs().lt(1.0).select(near_zero, exp.re - 1.0), exp.im)
        }
        UnaryOp::Log => z.log(),
        UnaryOp::Log2 => z.log().map(|part| part / LN_2),
        UnaryOp::Log1p => z.plus_one().log_given(z.norm_plus(z.re + z.re)),
        UnaryOp::Logistic => {
            let small = select(z.re.lt(0.0), z, -z).exp();
            select(z.re.lt(0.0), small, z.real(1.0)).divide(small.plus_one())
        }
        UnaryOp::Sin => {
            let (sinh, cosh, rest) = hyperbolic(z.im);
            Complex::new(times(times(z.re.sin(), cosh), rest), times(sinh, z.re.cos()) * rest)
        }
        UnaryOp::Cos => {
            let ((sinh, cosh, rest), sin) = (hyperbolic(z.im), z.re.sin());
            let im = sin.eq(0.0).select(times(sin, sinh), times(sinh, sin) * rest);
            Complex::new(z.re.cos() * cosh * rest, -im)
        }
        UnaryOp::Tanh => z.tanh(),
        UnaryOp::Tan => z.swapped().tanh().swapped(),
        _ => unreachable!("{} computes no complex number", op.name()),
    }
}

pub(super) fn binary<'a>(op: BinaryOp, z: Complex<'a>, w: Complex<'a>) -> Complex<'a> {
    let is_nan = || z.re.ne(z.re) | z.im.ne(z.im);
    match op {
        BinaryOp::Add => z + w,
        BinaryOp::Sub => z - w,
        BinaryOp::Mul => z * w,
        BinaryOp::Div => z.divide(w),
        BinaryOp::Max => select(compare(Direction::Gt, z, w) | is_nan(), z, w),
        BinaryOp::Min => select(compare(Direction::Lt, z, w) | is_nan(), z, w),
        BinaryOp::Pow => {
            let power = in_f64([z, w], |[z, w]| {
                let log = z.log();
                Complex::new(w.re * log.re - w.im * log.im, times(log.im, w.re) + times(w.im, log.re)).exp()
            });
            let power = select(z.is_zero() & w.re.gt(0.0), z.real(0.0), power);
            select(w.is_zero() | compare(Direction::Eq, z, z.real(1.0)), z.real(1.0), power)
        }
        BinaryOp::Atan2 => in_f64([z, w], |[y, x]| {
            let log = Complex::new(x.re - y.im, x.im + y.re).divide((y * y + x * x).sqrt()).log();
            Complex::new(log.im, -log.re)
        }),
        _ => unreachable!("{} takes no complex numbers", op.name()),
    }
}

/// Orders by real parts, and then by imaginary ones.
pub(super) fn compare<'a>(direction: Direction, z: Complex<'a>, w: Complex<'a>) -> Expr<'a> {
    z.re.eq(w.re).select(z.im.compare(direction, w.im), z.re.compare(direction, w.re))
}

impl<'a> Complex<'a> {
    pub fn new(re: Expr<'a>, im: Expr<'a>) -> Self {
        Self { re, im }
    }

    pub fn parts(self) -> [Expr<'a>; 2] {
        [self.re, self.im]
    }

    fn map(self, function: impl Fn(Expr<'a>) -> Expr<'a>) -> Self {
        Self::new(function(self.re), function(self.im))
    }

    /// `number`, in this array's type.
    fn real(self, number: f64) -> Self {
        Self::new(self.re.like(number), self.re.like(0.0))
    }

    fn swapped(self) -> Self {
        Self::new(self.im, self.re)
    }

    fn plus_one(self) -> Self {
        Self::new(self.re + 1.0, self.im)
    }

    fn is_zero(self) -> Expr<'a> {
        self.re.eq(0.0) & self.im.eq(0.0)
    }

    fn is_infinite(self) -> Expr<'a> {
        is_infinite(self.re) | is_infinite(self.im)
    }

    fn greater_part(self) -> Expr<'a> {
        self.re.abs().max(self.im.abs())
    }

    /// The magnitude of a number whose squares neither overflow nor underflow.
    fn moderate_abs(self) -> Expr<'a> {
        self.is_infinite().select(self.re.like(INFINITY), self.re.fma(self.re, self.im * self.im).sqrt())
    }

    pub fn abs(self) -> Expr<'a> {
        let scaled = Scaled::new(self);
        scaled.z.moderate_abs() * scaled.undo(f64::exp2)
    }

    /// `|z|² + addend`, with the rounding error of every step added back. The squares are made by `fma` so that no
    /// later contraction can merge them into the sums.
    fn norm_plus(self, addend: Expr<'a>) -> Expr<'a> {
        let add_square = |sum: Expr<'a>, part: Expr<'a>| {
            let square = part.fma(part, 0.0);
            let (next, taken) = (sum + square, (sum + square) - sum);
            (next, part.fma(part, -square) + ((sum - (next - taken)) + (square - taken)))
        };
        let (sum, first_error) = add_square(addend, self.re);
        let (sum, second_error) = add_square(sum, self.im);
        sum + (first_error + second_error)
    }

    fn divide(self, divisor: Self) -> Self {
        let direction = |z: Self| z.map(|part| copysign(is_infinite(part).convert(part.element()), part));
        let conjugate = |z: Self| Self::new(z.re, -z.im);
        let infinite = (direction(self) * conjugate(divisor)).map(|part| part * INFINITY);
        let vanishing = self.map(|part| part * 0.0) * conjugate(direction(divisor));
        let by_zero = self.map(|part| part * copysign(part.like(INFINITY), divisor.re));
        let quotient = select(self.is_infinite(), infinite, self.finite_quotient(divisor));
        select(divisor.is_zero(), by_zero, select(divisor.is_infinite(), vanishing, quotient))
    }

    /// Smith's algorithm, on operands scaled away from both ends of the range.
    fn finite_quotient(self, divisor: Self) -> Self {
        let range = Range::of(self.re);
        let (size, room) = (self.greater_part().max(divisor.greater_part()), range.moderate.exp2());
        let factor = size.gt(range.greatest / 2.0).select(size.like(0.5), size.lt(room).select(size.like(room), 1.0));
        // Multiplying both by -i makes the divisor's real part its greater one.
        let turn = divisor.re.abs().lt(divisor.im.abs());
        let [z, w] = [self, divisor].map(|z| select(turn, Self::new(z.im, -z.re), z).map(|part| part * factor));
        let ratio = w.im / w.re;
        Self::new(z.im.fma(ratio, z.re), (-z.re).fma(ratio, z.im)).map(|part| part / w.im.fma(ratio, w.re))
    }

    fn sqrt(self) -> Self {
        let scaled = Scaled::new(self);
        let greater = ((scaled.z.re.abs() + scaled.z.moderate_abs()) * 0.5).sqrt() * scaled.undo(|e| (e / 2.0).exp2());
        let lesser = self.is_zero().select(greater, self.im.abs() / (greater + greater));
        let root = select(self.re.ge(0.0), Self::new(greater, lesser), Self::new(lesser, greater));
        let root = select(is_infinite(self.im), self.map(|part| part.like(INFINITY)), root);
        Self::new(root.re, copysign(root.im, self.im))
    }

    fn log(self) -> Self {
        self.log_given(self.norm_plus(self.re.like(-1.0)))
    }

    /// Near the unit circle, the logarithm needs `|z|² - 1` without cancellation.
    fn log_given(self, norm_less_one: Expr<'a>) -> Self {
        let scaled = Scaled::new(self);
        let far = scaled.z.moderate_abs().log() + scaled.undo(|exponent| exponent * LN_2);
        let near = norm_less_one.gt(-0.75) & norm_less_one.lt(3.0);
        Self::new(near.select(norm_less_one.log1p() * 0.5, far), self.im.atan2(self.re))
    }

    fn exp(self) -> Self {
        // Where `exp(re)` overflows, its product with a sine or cosine may not.
        let large = self.re.gt(Range::of(self.re).greatest.ln().floor());
        let first = large.select(self.re * 0.5, self.re).exp();
        let second = large.select(first, 1.0);
        let result = Self::new(self.im.cos(), self.im.sin()).map(|part| part * first * second);
        let limit = Self::new(first, self.re.lt(0.0).select(first, f64::NAN));
        let result = select(is_infinite(self.re) & !self.im.is_finite(), limit, result);
        Self::new(result.re, self.im.eq(0.0).select(self.im, result.im))
    }

    fn tanh(self) -> Self {
        let ((sinh, cosh, _), sin, cos) = (hyperbolic(self.re), self.im.sin(), self.im.cos());
        let denominator = sinh.fma(sinh, cos * cos);
        let near = Self::new(sinh * cosh / denominator, self.im.eq(0.0).select(self.im, sin * cos / denominator));
        let far = Self::new(copysign(sin.like(1.0), self.re), times((self.re.abs() * -2.0).exp(), sin * cos * 4.0));
        select(self.re.abs().gt(20.0) & (self.im.is_finite() | is_infinite(self.re)), far, near)
    }
}

impl Neg for Complex<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.map(Expr::neg)
    }
}

impl Add for Complex<'_> {
    type Output = Self;

    fn add(self, rhs: Self) -> Self {
        Self::new(self.re + rhs.re, self.im + rhs.im)
    }
}

impl Sub for Complex<'_> {
    type Output = Self;

    fn sub(self, rhs: Self) -> Self {
        Self::new(self.re - rhs.re, self.im - rhs.im)
    }
}

impl Mul for Complex<'_> {
    type Output = Self;

    fn mul(self, rhs: Self) -> Self {
        Self::new(self.re * rhs.re - self.im * rhs.im, self.re * rhs.im + self.im * rhs.re)
    }
}

/// The range of a part's type.
struct Range {
    greatest: f64,
    /// Numbers whose exponent is within this of zero can be squared.
    moderate: f64,
    /// An even change of exponent that brings any other number to where it can.
    shift: f64,
}

impl Range {
    fn of(part: Expr<'_>) -> Self {
        match part.element() {
            ElementType::F32 => Self { greatest: f32::MAX.into(), moderate: 50.0, shift: 90.0 },
            _ => Self { greatest: f64::MAX, moderate: 450.0, shift: 700.0 },
        }
    }
}

/// A number times a power of two that makes it safe to square.
struct Scaled<'a> {
    z: Complex<'a>,
    was_large: Expr<'a>,
    was_tiny: Expr<'a>,
}

impl<'a> Scaled<'a> {
    fn new(z: Complex<'a>) -> Self {
        let (size, moderate) = (z.greater_part(), Range::of(z.re).moderate);
        let unscaled = Self { z, was_large: size.gt(moderate.exp2()), was_tiny: size.lt((-moderate).exp2()) };
        let factor = unscaled.undo(|exponent| (-exponent).exp2());
        Self { z: z.map(|part| part * factor), ..unscaled }
    }

    /// `function` of the exponent that was taken out.
    fn undo(&self, function: impl Fn(f64) -> f64) -> Expr<'a> {
        let (shift, number) = (Range::of(self.z.re).shift, |exponent| self.z.re.like(function(exponent)));
        self.was_large.select(number(shift), self.was_tiny.select(number(-shift), number(0.0)))
    }
}

fn select<'a>(condition: Expr<'a>, on_true: Complex<'a>, on_false: Complex<'a>) -> Complex<'a> {
    Complex::new(condition.select(on_true.re, on_false.re), condition.select(on_true.im, on_false.im))
}

/// For the functions that magnify the errors of their first steps.
fn in_f64<'a, const N: usize>(
    operands: [Complex<'a>; N],
    function: impl Fn([Complex<'a>; N]) -> Complex<'a>,
) -> Complex<'a> {
    let result = function(operands.map(|z| z.map(|part| part.convert(ElementType::F64))));
    result.map(|part| part.convert(operands[0].re.element()))
}

fn is_infinite(x: Expr<'_>) -> Expr<'_> {
    x.abs().eq(INFINITY)
}

/// `±magnitude`, by the sign bit of `sign`.
fn copysign<'a>(magnitude: Expr<'a>, sign: Expr<'a>) -> Expr<'a> {
    let bits = sign.bitcast(if sign.element() == ElementType::F32 { ElementType::I32 } else { ElementType::I64 });
    bits.lt(0).select(-magnitude, magnitude)
}

/// A product that is zero if `x` is, whatever `y` may be.
fn times<'a>(x: Expr<'a>, y: Expr<'a>) -> Expr<'a> {
    x * x.eq(0.0).select(copysign(y.like(1.0), y), y)
}

/// `sinh x` and `cosh x`, and a factor that both still lack, which is 1 unless they would overflow.
fn hyperbolic(x: Expr<'_>) -> (Expr<'_>, Expr<'_>, Expr<'_>) {
    let large = x.abs().gt(Range::of(x).greatest.ln().floor());
    let less_one = large.select(x.abs() * 0.5, x.abs()).expm1();
    let exp = less_one + 1.0;
    let sinh = large.select(exp, less_one + less_one / exp) * 0.5;
    (copysign(sinh, x), (exp + x.like(1.0) / exp) * 0.5, large.select(exp, 1.0))
}
