//! Random loops and branches, whose regions are random graphs too.

use std::sync::Arc;

use ferrox_ir::ElementType::{F32, I32};
use ferrox_ir::{BinaryOp, Builder, Dims, Direction, Dot, Literal, Op, Precision, Region, TensorType, Value};
use rand::Rng;
use rand::seq::IndexedRandom;

use super::Generator;

impl Generator<'_> {
    pub(super) fn control_flow(&mut self, x: Value) -> Value {
        let like_x = self.some(self.b.element(x), &self.b.dims(x));
        let (counter, bound) = (self.b.constant(Literal::integer(I32, 0)), self.some(I32, &[]));
        let bound = if self.random.random() {
            self.b.binary_with(BinaryOp::And, bound, 3.0)
        } else {
            self.b.like(bound, self.random.random_range(0..7).into())
        };
        let state = [counter, x, like_x, self.any(), self.any(), bound];
        let types = self.b.types(&state);
        let results = if self.random.random_bool(0.3) {
            let branches = (0..2 + self.below(2)).map(|_| self.region(&types)).collect();
            self.b.push(Op::Case(branches), &[&[bound], &state[..]].concat())
        } else {
            let (mut condition, p) = Builder::with_parameters(types.clone());
            let goes_on = condition.compare(Direction::Lt, p[0], p[5]);
            let op = Op::While { condition: Arc::new(condition.finish(&[goes_on])), body: self.region(&types) };
            self.b.push(op, &state)
        };
        self.pool.extend(&results[2..]);
        results[1]
    }

    /// Takes the slices of `x` in turn, with a state, two stacked outputs and a sum of outer products.
    pub(super) fn scan(&mut self, x: Value) -> Value {
        let (dims, is_reversed) = (self.b.dims(x), self.random.random_bool(0.5));
        let (rows, width) = (1 + self.below(4), 1 + self.below(24));
        let stacked = [dims[0], rows, width];
        let counter = self.b.constant(Literal::integer(I32, 0));
        let [state, first, second, sum, weights] =
            [&[rows, width][..], &stacked, &stacked, &[width, width], &[2 * width, width]].map(|d| self.some(F32, d));
        let operands = [counter, state, first, second, sum, weights, self.some(F32, &stacked), x];

        let (mut b, p) = Builder::with_parameters(self.b.types(&operands));
        let last = b.like(p[0], dims[0] as f64 - 1.0);
        let starts = [vec![if is_reversed { b.sub(last, p[0]) } else { p[0] }], vec![b.like(p[0], 0.0); 8]].concat();
        let [input, slice] = [p[6], p[7]].map(|array| {
            let sizes: Dims = [&[1], &b.dims(array)[1..]].concat().into();
            let slice = b.op(Op::DynamicSlice(sizes.clone()), &[&[array], &starts[..sizes.len()]].concat());
            b.reshape(slice, &sizes[1..])
        });
        let matmul = |b: &mut Builder, operands: [Value; 2], axis: usize| {
            let (lhs_batch, rhs_batch, precision) = (Dims::new(), Dims::new(), Precision::Default);
            let (lhs_contracting, rhs_contracting) = ([axis][..].into(), [0][..].into());
            let dot = Dot { lhs_batch, rhs_batch, lhs_contracting, rhs_contracting, precision, result: F32 };
            b.op(Op::Dot(Box::new(dot)), &operands)
        };
        let joined = b.concatenate(&[input, p[1]], 1);
        let pool = vec![p[5], p[1], input, slice, matmul(&mut b, [joined, p[5]], 1)];
        let mut inner = Generator { b, pool, random: self.random, limit: self.limit, depth: self.depth + 1 };
        let steps = inner.below(7);
        inner.grow(steps);
        let next = inner.some(F32, &[rows, width]);
        let choices = [p[1], input, next, inner.some(F32, &[rows, width])];
        let [first, second, left, right] = [(); 4].map(|_| choices[inner.below(4)]);
        let b = &mut inner.b;
        let mut results = vec![b.binary_with(BinaryOp::Add, p[0], 1.0), next];
        for (target, value) in [(p[2], first), (p[3], second)] {
            let update = b.reshape(value, &[1, rows, width]);
            results.push(b.op(Op::DynamicUpdateSlice, &[&[target, update], &starts[..3]].concat()));
        }
        let term = matmul(b, [left, right], 0);
        results.push(b.add(p[4], term));
        let body = Arc::new(inner.b.finish(&results));
        let results = self.b.push(Op::Repeat { count: dims[0] as u64, body }, &operands);
        self.pool.extend(&results[1..4]);
        results[4]
    }

    /// Counts up its first parameter, and passes on, swaps or replaces the next three.
    fn region(&mut self, types: &[TensorType]) -> Region {
        let (b, pool) = Builder::with_parameters(types.to_vec());
        let mut inner = Generator { b, pool, random: self.random, limit: self.limit, depth: self.depth + 1 };
        let steps = inner.below(7);
        inner.grow(steps);
        let mut results = vec![inner.b.binary_with(BinaryOp::Add, inner.pool[0], 1.0)];
        for ty in &types[1..4] {
            let same: Vec<_> = inner.pool.iter().copied().filter(|&value| inner.b.ty(value) == ty).collect();
            let chosen = *same.choose(inner.random).unwrap();
            results.push(if inner.random.random() { chosen } else { inner.some(ty.element, &ty.dims) });
        }
        Arc::new(inner.b.finish(&results))
    }
}
