//! Registers with operators, so that formulas read as formulas.

use std::cell::{RefCell, RefMut};
use std::ops;

use ferrox_kernel_ir::{Binary, Builder, Comparison, Reg, Type, Unary, Variable};

/// Hides the lifetime of the builder's borrow, so that a [`Term`] needs only one.
trait Lender {
    fn lend(&self) -> RefMut<'_, Builder>;
}

impl Lender for RefCell<&mut Builder> {
    fn lend(&self) -> RefMut<'_, Builder> {
        RefMut::map(self.borrow_mut(), |builder| &mut **builder)
    }
}

/// A register and its builder. `>>` is the logical shift, and comparisons of integers are signed.
#[derive(Clone, Copy)]
pub struct Term<'a> {
    builder: &'a dyn Lender,
    reg: Reg,
}

/// Emits `formula` of `operand`. [`Term::sibling`] brings in other registers.
pub fn emit(b: &mut Builder, operand: Reg, formula: impl for<'a> FnOnce(Term<'a>) -> Term<'a>) -> Reg {
    formula(Term { builder: &RefCell::new(b), reg: operand }).reg
}

/// A term, or a number that takes the type of the term it is combined with.
pub trait Operand<'a>: Copy {
    fn beside(self, model: Term<'a>) -> Term<'a>;
}

impl<'a> Operand<'a> for Term<'a> {
    fn beside(self, _: Term<'a>) -> Term<'a> {
        self
    }
}

impl<'a> Operand<'a> for f64 {
    fn beside(self, model: Term<'a>) -> Term<'a> {
        model.like(self)
    }
}

impl<'a> Operand<'a> for i64 {
    fn beside(self, model: Term<'a>) -> Term<'a> {
        model.constant(model.ty(), self as u64)
    }
}

macro_rules! comparisons {
    ($($method:ident $comparison:ident),*) => {$(
        pub fn $method(self, rhs: impl Operand<'a>) -> Self {
            self.compare(Comparison::$comparison, rhs)
        }
    )*};
}

impl<'a> Term<'a> {
    pub fn sibling(self, reg: Reg) -> Self {
        Self { reg, ..self }
    }

    fn build(self, emit: impl FnOnce(&mut Builder) -> Reg) -> Self {
        self.sibling(emit(&mut self.builder.lend()))
    }

    pub fn ty(self) -> Type {
        self.builder.lend().ty(self.reg)
    }

    pub fn is_single(self) -> bool {
        self.ty() == Type::F32
    }

    /// `single` for an F32, else `double`.
    pub fn by_type<T>(self, single: T, double: T) -> T {
        if self.is_single() { single } else { double }
    }

    /// Whether the `Approx` ops may be used on this term.
    pub fn has_special_functions(self) -> bool {
        self.is_single() && self.builder.lend().has_special_functions()
    }

    /// Whether the kernel IR's conversions of 8-bit floats may be used.
    pub fn has_float8_conversions(self) -> bool {
        self.builder.lend().has_special_functions()
    }

    pub fn known_bits(self) -> Option<u64> {
        self.builder.lend().constant_bits(self.reg)
    }

    pub fn known_float(self) -> Option<f64> {
        self.known_bits().map(|bits| self.by_type(f32::from_bits(bits as u32).into(), f64::from_bits(bits)))
    }

    pub fn constant(self, ty: Type, bits: u64) -> Self {
        self.build(|b| b.constant(ty, bits))
    }

    pub fn float(self, ty: Type, value: f64) -> Self {
        self.build(|b| b.float(ty, value))
    }

    /// A constant of this float's type.
    pub fn like(self, value: f64) -> Self {
        self.float(self.ty(), value)
    }

    pub fn unary(self, op: Unary) -> Self {
        self.build(|b| b.unary(op, self.reg))
    }

    pub fn binary(self, op: Binary, rhs: impl Operand<'a>) -> Self {
        let is_shift = matches!(op, Binary::ShiftLeft | Binary::ShiftRight | Binary::ShiftRightUnsigned);
        let rhs = rhs.beside(if is_shift { self.constant(Type::I32, 0) } else { self });
        if is_shift && rhs.known_bits() == Some(0) { self } else { self.build(|b| b.binary(op, self.reg, rhs.reg)) }
    }

    pub fn compare(self, comparison: Comparison, rhs: impl Operand<'a>) -> Self {
        let rhs = rhs.beside(self);
        self.build(|b| b.compare(comparison, self.reg, rhs.reg))
    }

    comparisons!(eq Eq, ne Ne, lt Lt, le Le, lt_unsigned LtUnsigned);

    pub fn gt(self, rhs: impl Operand<'a>) -> Self {
        rhs.beside(self).lt(self)
    }

    pub fn ge(self, rhs: impl Operand<'a>) -> Self {
        rhs.beside(self).le(self)
    }

    pub fn is_nan(self) -> Self {
        self.ne(self)
    }

    pub fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    pub fn min(self, rhs: impl Operand<'a>) -> Self {
        self.binary(Binary::Min, rhs)
    }

    pub fn max(self, rhs: impl Operand<'a>) -> Self {
        self.binary(Binary::Max, rhs)
    }

    pub fn copy_sign(self, sign: Self) -> Self {
        self.binary(Binary::CopySign, sign)
    }

    pub fn shift_signed(self, count: impl Operand<'a>) -> Self {
        self.binary(Binary::ShiftRight, count)
    }

    pub fn fma(self, factor: impl Operand<'a>, addend: impl Operand<'a>) -> Self {
        let (factor, addend) = (factor.beside(self), addend.beside(self));
        self.build(|b| b.fma(self.reg, factor.reg, addend.reg))
    }

    /// This term, or `other` where `condition` holds.
    pub fn unless(self, condition: Self, other: impl Operand<'a>) -> Self {
        let other = other.beside(self);
        self.build(|b| b.select(condition.reg, other.reg, self.reg))
    }

    pub fn convert(self, to: Type, signed: bool) -> Self {
        self.build(|b| b.convert(self.reg, to, signed))
    }

    /// The encoding of a float.
    pub fn bits(self) -> Self {
        let ty = if self.ty().bits() == 32 { Type::I32 } else { Type::I64 };
        self.build(|b| b.bitcast(self.reg, ty))
    }

    /// The float that an integer encodes.
    pub fn as_float(self) -> Self {
        let ty = if self.ty().bits() == 32 { Type::F32 } else { Type::F64 };
        self.build(|b| b.bitcast(self.reg, ty))
    }

    pub fn mantissa_bits(self) -> i64 {
        self.by_type(23, 52)
    }

    pub fn bias(self) -> i64 {
        self.by_type(127, 1023)
    }

    pub fn least_normal(self) -> f64 {
        self.by_type(f32::MIN_POSITIVE.into(), f64::MIN_POSITIVE)
    }

    /// `values`, but where this predicate holds, and only there, they are computed again by `rare`.
    pub fn branch<const N: usize>(self, values: [Self; N], rare: impl FnOnce() -> [Self; N]) -> [Self; N] {
        let variables = values.map(|value| self.builder.lend().variable(value.reg));
        self.builder.lend().begin_if();
        self.assign(variables, rare());
        self.builder.lend().end_if(self.reg);
        self.read(variables)
    }

    /// Replaces `state` by `step(state)` until it is `done`.
    pub fn iterate<const N: usize>(
        state: [Self; N],
        done: impl FnOnce([Self; N]) -> Self,
        step: impl FnOnce([Self; N]) -> [Self; N],
    ) -> [Self; N] {
        let any = state[0];
        let variables = state.map(|value| any.builder.lend().variable(value.reg));
        any.builder.lend().begin_loop();
        let state = any.read(variables);
        let done = done(state);
        any.builder.lend().break_if(done.reg);
        any.assign(variables, step(state));
        any.builder.lend().end_loop();
        any.read(variables)
    }

    fn read<const N: usize>(self, variables: [Variable; N]) -> [Self; N] {
        variables.map(|variable| self.build(|b| b.get(variable)))
    }

    fn assign<const N: usize>(self, variables: [Variable; N], values: [Self; N]) {
        variables.into_iter().zip(values).for_each(|(variable, value)| self.builder.lend().set(variable, value.reg));
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $op:ident),*) => {$(
        impl<'a, T: Operand<'a>> ops::$name<T> for Term<'a> {
            type Output = Self;

            fn $method(self, rhs: T) -> Self {
                self.binary(Binary::$op, rhs)
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);
operators!(Shl shl ShiftLeft, Shr shr ShiftRightUnsigned);

impl ops::Neg for Term<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

impl ops::Not for Term<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(Unary::Not)
    }
}

pub const fn power_of_two(exponent: i64) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}
