//! Lets a pass write elementwise arithmetic with Rust's operators, and builds the nodes for it.
//!
//! Scalars, and axes of one element, are repeated to fit the other operands, and real numbers mix with complex ones.

use std::cell::RefCell;
use std::ops;

use crate::{BinaryOp, Builder, Dims, Direction, ElementType, Op, UnaryOp, Value, Values};

/// Builds what `body` computes from `inputs`.
pub fn formulas<const N: usize, const M: usize>(
    builder: &mut Builder,
    inputs: [Value; N],
    body: impl for<'a> FnOnce([Expr<'a>; N]) -> [Expr<'a>; M],
) -> [Value; M] {
    let results = formula_list(builder, &inputs, |inputs| body(std::array::from_fn(|index| inputs[index])).into());
    std::array::from_fn(|index| results[index])
}

pub fn formula_list(
    builder: &mut Builder,
    inputs: &[Value],
    body: impl for<'a> FnOnce(&[Expr<'a>]) -> Vec<Expr<'a>>,
) -> Values {
    let shared = RefCell::new(std::mem::take(builder));
    let inputs: Vec<_> = inputs.iter().map(|&value| Expr { builder: &shared, value }).collect();
    let results = body(&inputs).iter().map(|result| result.value).collect();
    *builder = shared.into_inner();
    results
}

pub fn formula<const N: usize>(
    builder: &mut Builder,
    inputs: [Value; N],
    body: impl for<'a> FnOnce([Expr<'a>; N]) -> Expr<'a>,
) -> Value {
    formulas(builder, inputs, |inputs| [body(inputs)])[0]
}

/// An array within a formula.
#[derive(Clone, Copy)]
pub struct Expr<'a> {
    builder: &'a RefCell<Builder>,
    value: Value,
}

/// An array, or a number that stands for an array of the type of `model`.
pub trait Operand<'a>: Copy {
    fn beside(self, model: Expr<'a>) -> Expr<'a>;
}

impl<'a> Operand<'a> for Expr<'a> {
    fn beside(self, _: Self) -> Self {
        self
    }
}

impl<'a> Operand<'a> for f64 {
    fn beside(self, model: Expr<'a>) -> Expr<'a> {
        model.like(self)
    }
}

impl<'a> Operand<'a> for usize {
    fn beside(self, model: Expr<'a>) -> Expr<'a> {
        model.like(self as f64)
    }
}

macro_rules! methods {
    (unary $($unary:ident $unary_op:ident),*; binary $($binary:ident $binary_op:ident),*;
     compare $($compare:ident $direction:ident),*; operators $($trait:ident $operator:ident $op:ident),*;) => {
        impl<'a> Expr<'a> {
            $(pub fn $unary(self) -> Self {
                self.build(|b| b.unary(UnaryOp::$unary_op, self.value))
            })*
            $(pub fn $binary(self, rhs: impl Operand<'a>) -> Self {
                self.binary(BinaryOp::$binary_op, rhs.beside(self))
            })*
            $(pub fn $compare(self, rhs: impl Operand<'a>) -> Self {
                self.compare(Direction::$direction, rhs.beside(self))
            })*
        }
        $(impl<'a, T: Operand<'a>> ops::$trait<T> for Expr<'a> {
            type Output = Self;

            fn $operator(self, rhs: T) -> Self {
                self.binary(BinaryOp::$op, rhs.beside(self))
            }
        }
        impl<'a> ops::$trait<Expr<'a>> for f64 {
            type Output = Expr<'a>;

            fn $operator(self, rhs: Expr<'a>) -> Expr<'a> {
                rhs.like(self).binary(BinaryOp::$op, rhs)
            }
        })*
    };
}

methods! {
    unary abs Abs, cos Cos, exp Exp, expm1 Expm1, floor Floor, imag Imag, is_finite IsFinite, log Log,
        log1p Log1p, real Real, round RoundEven, sin Sin, sqrt Sqrt, tan Tan;
    binary atan2 Atan2, complex Complex, max Max, min Min, pow Pow;
    compare eq Eq, ne Ne, lt Lt, le Le, gt Gt, ge Ge;
    operators Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem, BitAnd bitand And, BitOr bitor Or,
        BitXor bitxor Xor, Shl shl ShiftLeft, Shr shr ShiftRightLogical;
}

impl ops::Neg for Expr<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.build(|b| b.unary(UnaryOp::Neg, self.value))
    }
}

impl ops::Not for Expr<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.build(|b| b.unary(UnaryOp::Not, self.value))
    }
}

impl<'a> Expr<'a> {
    /// `node` must use only the builder that it is given, and no method of an array but [`Self::value`].
    pub fn build(self, node: impl FnOnce(&mut Builder) -> Value) -> Self {
        Self { value: node(&mut self.builder.borrow_mut()), ..self }
    }

    pub fn build_all(self, node: impl FnOnce(&mut Builder) -> Values) -> Vec<Self> {
        node(&mut self.builder.borrow_mut()).into_iter().map(|value| Self { value, ..self }).collect()
    }

    pub fn value(self) -> Value {
        self.value
    }

    pub fn dims(self) -> Dims {
        self.builder.borrow().dims(self.value)
    }

    fn binary(self, op: BinaryOp, rhs: Self) -> Self {
        let [lhs, rhs] = fitted([self, rhs]);
        match (op, lhs.element().is_complex(), rhs.element().is_complex()) {
            (BinaryOp::Mul | BinaryOp::Div, true, false) => self.build(|b| b.scale(op, lhs.value, rhs.value)),
            _ => {
                let [lhs, rhs] = alike([lhs, rhs]);
                self.build(|b| b.binary(op, lhs.value, rhs.value))
            }
        }
    }

    pub fn compare(self, direction: Direction, rhs: Self) -> Self {
        let [lhs, rhs] = fitted([self, rhs]);
        self.build(|b| b.compare(direction, lhs.value, rhs.value))
    }

    pub fn element(self) -> ElementType {
        self.builder.borrow().element(self.value)
    }

    /// `number`, in this array's type.
    pub fn like(self, number: f64) -> Self {
        self.build(|b| b.like(self.value, number))
    }

    pub fn select(self, on_true: Self, on_false: impl Operand<'a>) -> Self {
        let [on_true, on_false] = alike([on_true, on_false.beside(on_true)]);
        let [condition, on_true, on_false] = fitted([self, on_true, on_false]);
        self.build(|b| b.select(condition.value, on_true.value, on_false.value))
    }

    /// `self * factor + addend`, rounded once.
    pub fn fma(self, factor: Self, addend: impl Operand<'a>) -> Self {
        let addend = addend.beside(self);
        self.build(|b| b.op(Op::Fma, &[self.value, factor.value, addend.value]))
    }

    pub fn convert(self, element: ElementType) -> Self {
        self.build(|b| b.convert(self.value, element))
    }

    pub fn bitcast(self, element: ElementType) -> Self {
        self.build(|b| b.bitcast(self.value, element))
    }

    pub fn div_ceil(self, divisor: usize) -> Self {
        (self + (divisor - 1)) / divisor
    }
}

/// The arrays, repeated to one shape.
fn fitted<const N: usize>(arrays: [Expr<'_>; N]) -> [Expr<'_>; N] {
    let shapes = arrays.map(Expr::dims);
    let rank = shapes.iter().map(Dims::len).max().unwrap_or_default();
    let size = |axis: usize| shapes.iter().filter_map(|dims| dims.get(axis).copied()).find(|&size| size != 1);
    let dims: Dims = (0..rank).map(|axis| size(axis).unwrap_or(1)).collect();
    arrays.map(|array| array.build(|b| b.broadcast(array.value, &dims, &Dims::from_iter(0..b.ty(array.value).rank()))))
}

/// Both arrays complex, if either is.
fn alike(arrays: [Expr<'_>; 2]) -> [Expr<'_>; 2] {
    let complex = arrays.iter().map(|array| array.element()).find(|element| element.is_complex());
    complex.map_or(arrays, |complex| arrays.map(|array| array.convert(complex)))
}
