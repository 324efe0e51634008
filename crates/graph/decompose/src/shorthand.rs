//! Helpers that build the small groups of nodes which several expansions need.

use std::sync::Arc;

use easy_ext::ext;
use ferrox_ir::{BinaryOp, Builder, Direction, Dot, ElementType, Literal, Op, Precision, Region};
use ferrox_ir::{SliceAxis, TensorType, UnaryOp, Value, Values, region};
use itertools::Itertools;
use smallvec::smallvec;

/// A region that computes `body` of scalars of `elements`.
pub(crate) fn scalar_region(elements: &[ElementType], body: impl FnOnce(&mut Builder, &[Value]) -> Values) -> Region {
    region(elements.iter().copied().map(TensorType::scalar), body)
}

pub(crate) fn product(sizes: &[usize]) -> usize {
    sizes.iter().product()
}

#[ext(Shorthand)]
pub(crate) impl Builder {
    fn zero(&mut self, element: ElementType) -> Value {
        self.constant(Literal::integer(element, 0))
    }

    /// Replaces `axis` by axes of `sizes`.
    fn split_axis(&mut self, operand: Value, axis: usize, sizes: &[usize]) -> Value {
        let dims = self.dims(operand);
        self.reshape(operand, &[&dims[..axis], sizes, &dims[axis + 1..]].concat())
    }

    /// Every `stride`-th element along `axis`.
    fn every(&mut self, operand: Value, axis: usize, stride: usize) -> Value {
        let mut slice = self.dims(operand).iter().map(|&size| SliceAxis::range(0, size)).collect_vec();
        slice[axis].stride = stride;
        self.op(Op::Slice(slice), &[operand])
    }

    /// `size` elements along `axis` from the s32 scalar `start`.
    fn slice_from(&mut self, operand: Value, axis: usize, start: Value, size: usize) -> Value {
        if let Some(start) = self.splat(start).map(|start| start.integer_at(0) as usize) {
            return self.slice_axis(operand, axis, start, start + size);
        }
        let mut sizes = self.dims(operand);
        let mut operands = vec![self.zero(ElementType::I32); 1 + sizes.len()];
        (operands[0], operands[1 + axis], sizes[axis]) = (operand, start, size);
        self.op(Op::DynamicSlice(sizes), &operands)
    }

    /// Overwrites the elements along `axis` from the s32 scalar `start`.
    fn update_from(&mut self, operand: Value, update: Value, axis: usize, start: Value) -> Value {
        let mut operands = vec![self.zero(ElementType::I32); 2 + self.ty(operand).rank()];
        (operands[0], operands[1], operands[2 + axis]) = (operand, update, start);
        self.op(Op::DynamicUpdateSlice, &operands)
    }

    /// A matmul at full precision over one axis of each operand, whose first `batch` axes are batch axes.
    fn contract(&mut self, (lhs, lhs_axis): (Value, usize), (rhs, rhs_axis): (Value, usize), batch: usize) -> Value {
        let dot = Dot {
            lhs_batch: (0..batch).collect(),
            rhs_batch: (0..batch).collect(),
            lhs_contracting: smallvec![lhs_axis],
            rhs_contracting: smallvec![rhs_axis],
            precision: Precision::Highest,
            result: self.element(rhs),
        };
        self.op(Op::Dot(Box::new(dot)), &[lhs, rhs])
    }

    fn real(&mut self, operand: Value) -> Value {
        if self.element(operand).is_complex() { self.unary(UnaryOp::Real, operand) } else { operand }
    }

    fn conjugate(&mut self, operand: Value) -> Value {
        if !self.element(operand).is_complex() {
            return operand;
        }
        let [re, im] = [UnaryOp::Real, UnaryOp::Imag].map(|part| self.unary(part, operand));
        let im = self.unary(UnaryOp::Neg, im);
        self.binary(BinaryOp::Complex, re, im)
    }

    /// Replaces `carry` by `step(position, carry, invariants)` for each s32 `position` in `(0..end).step_by(stride)`.
    fn counted_loop<const N: usize>(
        &mut self,
        (end, stride): (usize, usize),
        carry: Value,
        invariants: [Value; N],
        step: impl Fn(&mut Builder, Value, Value, [Value; N]) -> Value,
    ) -> Value {
        /// Up to this end, the steps are cheaper unrolled than in a loop.
        const UNROLLED: usize = 8;
        if end <= UNROLLED.max(stride) {
            return (0..end).step_by(stride).fold(carry, |carry, position| {
                let position = self.constant(Literal::integer(ElementType::I32, position as i128));
                step(self, position, carry, invariants)
            });
        }
        let operands = [self.zero(ElementType::I32), carry].into_iter().chain(invariants).collect_vec();
        let (mut condition, state) = Builder::with_parameters(self.types(&operands));
        let more = condition.compare_with(Direction::Lt, state[0], end as f64);
        let (mut body, state) = Builder::with_parameters(self.types(&operands));
        let carry = step(&mut body, state[0], state[1], std::array::from_fn(|index| state[2 + index]));
        let next = body.binary_with(BinaryOp::Add, state[0], stride as f64);
        let (condition, body) = (Arc::new(condition.finish(&[more])), Arc::new(body.finish(&[next, carry])));
        self.push(Op::While { condition, body }, &operands)[1]
    }
}
