//! Arithmetic on values as ordinary expressions. All terms of an expression have one shape.

use std::cell::RefCell;
use std::ops;

use ferrox_ir::{BinaryOp, Builder, Direction, ElementType, Op, UnaryOp, Value};

use super::polynomials::Polynomial;

#[derive(Clone, Copy)]
pub struct Term<'b> {
    builder: &'b RefCell<Builder>,
    pub value: Value,
}

/// A term, or a number to stand for one.
pub trait Operand<'b>: Copy {
    fn like(self, model: Term<'b>) -> Term<'b>;
}

impl<'b> Operand<'b> for Term<'b> {
    fn like(self, _: Self) -> Self {
        self
    }
}

impl<'b> Operand<'b> for f64 {
    fn like(self, model: Term<'b>) -> Term<'b> {
        model.with(|builder| builder.like(model.value, self))
    }
}

macro_rules! unary {
    ($($method:ident $op:ident),*) => {$(
        pub fn $method(self) -> Self {
            self.with(|builder| builder.unary(UnaryOp::$op, self.value))
        }
    )*};
}

macro_rules! comparisons {
    ($($method:ident $direction:ident),*) => {$(
        pub fn $method(self, other: impl Operand<'b>) -> Self {
            let other = other.like(self).value;
            self.with(|builder| builder.compare(Direction::$direction, self.value, other))
        }
    )*};
}

impl<'b> Term<'b> {
    unary!(abs Abs, cos Cos, erf Erf, exp Exp, expm1 Expm1, floor Floor, imag Imag, log Log, log1p Log1p);
    unary!(real Real, round RoundEven, sin Sin, sqrt Sqrt, tan Tan);
    comparisons!(eq Eq, ne Ne, lt Lt, le Le, gt Gt);

    pub fn new(builder: &'b RefCell<Builder>, value: Value) -> Self {
        Self { builder, value }
    }

    fn with(self, build: impl FnOnce(&mut Builder) -> Value) -> Self {
        Self { value: build(&mut self.builder.borrow_mut()), ..self }
    }

    pub fn element(self) -> ElementType {
        self.builder.borrow().element(self.value)
    }

    pub fn convert(self, element: ElementType) -> Self {
        self.with(|builder| builder.convert(self.value, element))
    }

    pub fn bitcast(self, element: ElementType) -> Self {
        self.with(|builder| builder.bitcast(self.value, element))
    }

    pub fn binary(self, op: BinaryOp, other: impl Operand<'b>) -> Self {
        let other = other.like(self).value;
        self.with(|builder| builder.binary(op, self.value, other))
    }

    pub fn atan2(self, x: impl Operand<'b>) -> Self {
        self.binary(BinaryOp::Atan2, x)
    }

    pub fn fma(self, factor: Self, addend: impl Operand<'b>) -> Self {
        let addend = addend.like(self).value;
        self.with(|builder| builder.op(Op::Fma, &[self.value, factor.value, addend]))
    }

    /// `self`, but `exception` where `condition` holds.
    pub fn unless(self, condition: Self, exception: impl Operand<'b>) -> Self {
        let exception = exception.like(self).value;
        self.with(|builder| builder.select(condition.value, exception, self.value))
    }

    /// An odd function of `x`, given its value `self` at `|x|`.
    pub fn odd_in(self, x: Self) -> Self {
        self.unless(x.lt(0.0), -self).unless(x.eq(0.0), x)
    }

    /// The polynomial with `coefficients`, lowest power first.
    pub fn horner(self, coefficients: impl DoubleEndedIterator<Item = f64>) -> Self {
        let terms = coefficients.rev().map(|coefficient| coefficient.like(self));
        terms.reduce(|sum, coefficient| sum.fma(self, coefficient)).unwrap_or_else(|| 0.0.like(self))
    }

    pub fn polynomial(self, polynomial: &Polynomial) -> Self {
        match self.element() {
            ElementType::F64 => self.horner(polynomial.double.iter().copied()),
            _ => self.horner(polynomial.single.iter().map(|&coefficient| coefficient.into())),
        }
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        impl<'b, T: Operand<'b>> ops::$trait<T> for Term<'b> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(BinaryOp::$op, other)
            }
        }

        impl<'b> ops::$trait<Term<'b>> for f64 {
            type Output = Term<'b>;

            fn $method(self, other: Term<'b>) -> Term<'b> {
                self.like(other).binary(BinaryOp::$op, other)
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand And, BitOr bitor Or);

impl ops::Neg for Term<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.with(|builder| builder.unary(UnaryOp::Neg, self.value))
    }
}
