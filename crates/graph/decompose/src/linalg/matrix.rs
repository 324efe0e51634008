//! Helpers for writing an algorithm on a batch of matrices as a formula. Every array has three axes, so a row is
//! `[batch, 1, columns]`, and a number for each matrix is `[batch, 1, 1]`.

use std::array::from_fn;
use std::sync::Arc;

use easy_ext::ext;
use ferrox_ir::formula::{Expr, formula_list};
use ferrox_ir::{BinaryOp, Builder, ElementType, Literal, Op, UnaryOp, Value};

use crate::shorthand::Shorthand;

pub(super) const ROWS: usize = 1;
pub(super) const COLUMNS: usize = 2;

/// Up to this many steps are cheaper unrolled than in a loop.
const UNROLLED: usize = 8;

#[ext(Matrices)]
pub(super) impl Expr<'_>
where
    Self: Sized,
{
    fn shape(self) -> [usize; 3] {
        from_fn(|axis| self.dims()[axis])
    }

    /// The index of each row or column, in an array that spans only that axis.
    fn indices(self, axis: usize) -> Self {
        self.counting(axis, self.shape()[axis])
    }

    fn counting(self, axis: usize, count: usize) -> Self {
        let dims: [usize; 3] = from_fn(|other| if other == axis { count } else { 1 });
        self.build(|b| b.iota(ElementType::I32, &dims, axis))
    }

    /// As many matrices as these, of another size and filled with `number`.
    fn filled(self, element: ElementType, rows: usize, columns: usize, number: f64) -> Self {
        let batch = self.shape()[0];
        self.build(|b| b.filled(Literal::scalar(element, number), &[batch, rows, columns]))
    }

    fn identity(self, rows: usize, columns: usize) -> Self {
        let ones = self.filled(self.element(), rows, columns, 1.0);
        ones.indices(ROWS).eq(ones.indices(COLUMNS)).select(ones, 0)
    }

    /// The row or column at the s32 scalar `index`.
    fn at(self, axis: usize, index: Self) -> Self {
        self.build(|b| b.slice_from(self.value(), axis, index.value(), 1))
    }

    fn part(self, axis: usize, start: usize, limit: usize) -> Self {
        self.build(|b| b.slice_axis(self.value(), axis, start, limit))
    }

    /// With zeros before and after.
    fn padded(self, axis: usize, low: usize, high: usize) -> Self {
        self.build(|b| {
            let zero = b.zero(b.element(self.value()));
            b.pad_axis(self.value(), zero, axis, low, high)
        })
    }

    fn joined(parts: &[Self], axis: usize) -> Self {
        let values: Vec<_> = parts.iter().map(|part| part.value()).collect();
        parts[0].build(|b| b.concatenate(&values, axis))
    }

    /// The rows that a column of `indices` names, or the columns that a row names.
    fn picked(self, axis: usize, indices: Self) -> Self {
        if axis == COLUMNS {
            return self.transposed().picked(ROWS, indices.transposed()).transposed();
        }
        let ([batch, rows, columns], count) = (self.shape(), indices.shape()[ROWS]);
        let element = ElementType::index_for(batch * rows);
        let offsets = self.indices(0).convert(element) * rows + indices.convert(element);
        let (source, offsets) = (self.reshaped(&[batch * rows, columns]), offsets.reshaped(&[batch, count]));
        self.build(|b| b.take(source.value(), offsets.value()))
    }

    fn reshaped(self, dims: &[usize]) -> Self {
        self.build(|b| b.reshape(self.value(), dims))
    }

    fn transposed(self) -> Self {
        self.build(|b| b.transpose(self.value(), &[0, 2, 1]))
    }

    fn conjugate(self) -> Self {
        self.build(|b| b.conjugate(self.value()))
    }

    fn adjoint(self) -> Self {
        self.transposed().conjugate()
    }

    /// The inner product of every two columns, at full precision.
    fn gram(self) -> Self {
        let conjugate = self.conjugate();
        self.build(|b| b.contract((conjugate.value(), ROWS), (self.value(), ROWS), 1))
    }

    fn re(self) -> Self {
        self.build(|b| b.real(self.value()))
    }

    /// `None` for real numbers.
    fn im(self) -> Option<Self> {
        self.element().is_complex().then(|| self.build(|b| b.unary(UnaryOp::Imag, self.value())))
    }

    /// The greater magnitude of the two parts, which neither overflows nor underflows.
    fn magnitude(self) -> Self {
        self.im().map_or(self.re().abs(), |im| self.re().abs().max(im.abs()))
    }

    fn squared_abs(self) -> Self {
        let squared = self.re() * self.re();
        self.im().map_or(squared, |im| squared + im * im)
    }

    /// Leaves each of `axes` with one element.
    fn reduced(self, op: BinaryOp, axes: &[usize]) -> Self {
        let dims: [usize; 3] = from_fn(|axis| if axes.contains(&axis) { 1 } else { self.shape()[axis] });
        self.build(|b| b.reduce(op, self.value(), axes)).reshaped(&dims)
    }

    fn sum(self, axis: usize) -> Self {
        self.reduced(BinaryOp::Add, &[axis])
    }

    /// The first index of the greatest real number along `axis`, or the last of all if one is NaN.
    fn greatest_at(self, axis: usize) -> Self {
        let is_greatest = self.eq(self.reduced(BinaryOp::Max, &[axis]));
        is_greatest.select(self.indices(axis), self.shape()[axis] - 1).reduced(BinaryOp::Min, &[axis])
    }

    /// The length of each column, whose numbers must be moderate.
    fn lengths(self) -> Self {
        self.squared_abs().sum(ROWS).sqrt()
    }

    /// The distance from one to the next number of this type.
    fn epsilon(self) -> f64 {
        if self.element().real() == ElementType::F32 { f32::EPSILON.into() } else { f64::EPSILON }
    }

    /// The least positive number of this type that is not subnormal.
    fn least_normal(self) -> f64 {
        if self.element().real() == ElementType::F32 { f32::MIN_POSITIVE.into() } else { f64::MIN_POSITIVE }
    }

    /// The greatest power of two that does not exceed each real number, but no less than the least normal number.
    fn power_of_two(self) -> Self {
        let integer = if self.element() == ElementType::F32 { ElementType::U32 } else { ElementType::U64 };
        let exponent_bits = self.like(f64::INFINITY).bitcast(integer);
        (self.bitcast(integer) & exponent_bits).bitcast(self.element()).max(self.least_normal())
    }

    /// A power of two near the greatest number along `axes`. Numbers that are divided by it are moderate.
    fn unit(self, axes: &[usize]) -> Self {
        self.magnitude().reduced(BinaryOp::Max, axes).power_of_two()
    }

    /// NaN in both parts unless `sound`.
    fn or_nan(self, sound: Self) -> Self {
        let nan = self.re().like(f64::NAN);
        sound.select(self, if self.element().is_complex() { nan.complex(nan) } else { nan })
    }
}

/// Replaces `carries` by `step(index, carries, invariants)` for each s32 `index` below `count`.
pub(super) fn repeat<'a, const N: usize, const M: usize>(
    count: usize,
    carries: [Expr<'a>; N],
    invariants: [Expr<'a>; M],
    step: impl for<'b> Fn(Expr<'b>, [Expr<'b>; N], [Expr<'b>; M]) -> [Expr<'b>; N],
) -> [Expr<'a>; N] {
    repeat_beyond(UNROLLED, count, carries, invariants, step)
}

/// Like [`repeat`], with a loop only for more than `unrolled` steps.
pub(super) fn repeat_beyond<'a, const N: usize, const M: usize>(
    unrolled: usize,
    count: usize,
    carries: [Expr<'a>; N],
    invariants: [Expr<'a>; M],
    step: impl for<'b> Fn(Expr<'b>, [Expr<'b>; N], [Expr<'b>; M]) -> [Expr<'b>; N],
) -> [Expr<'a>; N] {
    if count > unrolled {
        return iterate(carries, invariants, |index, _| index.lt(count), step);
    }
    let constant = |index| carries[0].build(|b| b.constant(Literal::integer(ElementType::I32, index as i128)));
    (0..count).fold(carries, |carries, index| step(constant(index), carries, invariants))
}

/// Like [`repeat`], for as long as `more(index, carries)` gives a true scalar.
pub(super) fn iterate<'a, const N: usize, const M: usize>(
    carries: [Expr<'a>; N],
    invariants: [Expr<'a>; M],
    more: impl for<'b> Fn(Expr<'b>, [Expr<'b>; N]) -> Expr<'b>,
    step: impl for<'b> Fn(Expr<'b>, [Expr<'b>; N], [Expr<'b>; M]) -> [Expr<'b>; N],
) -> [Expr<'a>; N] {
    let zero = carries[0].build(|b| b.zero(ElementType::I32));
    let operands: Vec<Value> = [zero].iter().chain(&carries).chain(&invariants).map(|array| array.value()).collect();
    let results = zero.build_all(|b| {
        let region = |body: &dyn for<'b> Fn(&[Expr<'b>]) -> Vec<Expr<'b>>| {
            let (mut inner, state) = Builder::with_parameters(b.types(&operands));
            let results = formula_list(&mut inner, &state, body);
            Arc::new(inner.finish(&results))
        };
        let condition = region(&|state| vec![more(state[0], from_fn(|at| state[1 + at]))]);
        let body = region(&|state| {
            let next = step(state[0], from_fn(|at| state[1 + at]), from_fn(|at| state[1 + N + at]));
            [state[0] + 1].into_iter().chain(next).collect()
        });
        b.push(Op::While { condition, body }, &operands)
    });
    from_fn(|at| results[1 + at])
}
