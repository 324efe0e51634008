//! Small helpers that the formulas for the special functions share.

use easy_ext::ext;
use ferrox_ir::ElementType;
use ferrox_ir::formula::{Expr, Operand};

use super::polynomials::Polynomial;

#[ext(Idioms)]
pub impl<'b> Expr<'b> {
    /// `self`, but `exception` where `condition` holds.
    fn unless(self, condition: Self, exception: impl Operand<'b>) -> Self {
        condition.select(exception.beside(self), self)
    }

    /// An odd function of `x`, given its value `self` at `|x|`.
    fn odd_in(self, x: Self) -> Self {
        self.unless(x.lt(0.0), -self).unless(x.eq(0.0), x)
    }

    /// The polynomial with `coefficients`, lowest power first.
    fn horner(self, coefficients: impl DoubleEndedIterator<Item = f64>) -> Self {
        let terms = coefficients.rev().map(|coefficient| self.like(coefficient));
        terms.reduce(|sum, coefficient| sum.fma(self, coefficient)).unwrap_or_else(|| self.like(0.0))
    }

    fn polynomial(self, polynomial: &Polynomial) -> Self {
        match self.element() {
            ElementType::F64 => self.horner(polynomial.double.iter().copied()),
            _ => self.horner(polynomial.single.iter().map(|&coefficient| coefficient.into())),
        }
    }
}
