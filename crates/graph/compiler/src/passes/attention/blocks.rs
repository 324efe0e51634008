//! Attention for the CPU: loops over blocks of heads and queries, whose scores stay in the cache.
//!
//! A block has whole rows of scores, so its body is ordinary matmuls and an ordinary softmax, all in f32. One loop
//! gives the result, and another, which computes the softmax again, gives all the gradients.

use std::sync::Arc;

use ferrox_ir::{BinaryOp, Builder, Dims, Direction, Dot, ElementType, Literal, Matrix, Op, Precision, Region};
use ferrox_ir::{UnaryOp, Value};
use itertools::{Itertools, chain};
use smallvec::smallvec;

use super::axes::{Array, Axis, Order, sizes};
use super::site::Site;
use super::translation::{Translation, translated};

const BLOCK_SCORES: usize = 1 << 19;
/// With fewer, the matmuls would spend their time on reading keys and values.
const FEWEST_QUERIES: usize = 256;

/// The result if `gradients` is not set, and otherwise each gradient that the site needs, by what it is that of.
pub fn outputs(b: &mut Builder, site: &Site, gradients: bool, translate: Translation) -> Vec<(Option<Matrix>, Array)> {
    let wanted = site.exits.iter().map(|exit| &exit.output).filter(|output| output.gradient_of.is_some() == gradients);
    let (wanted, op) = (wanted.collect_vec(), &site.ops[0]);
    let order_of = |matrix| -> Order {
        site.batch.iter().copied().chain([site.length_of(matrix), Axis::features(op.features(matrix))]).collect()
    };
    let blank = |matrix| {
        let order = order_of(matrix);
        Array { value: b.filled(Literal::scalar(ElementType::F32, 0.0), &sizes(&order)), order }
    };
    let totals = wanted.iter().map(|output| output.gradient_of.unwrap_or(Matrix::Cotangent)).map(blank).collect_vec();
    let matrices = &[Matrix::Query, Matrix::Key, Matrix::Value, Matrix::Cotangent][..3 + usize::from(gradients)];
    let inputs =
        chain!(matrices.iter().map(|matrix| &site.matrices[matrix]), site.terms.iter().map(|term| &term.array));
    let mut arrays = chain!(totals.clone(), inputs.map(|array| translated(array, translate))).collect_vec();
    for array in &mut arrays {
        array.value = b.reshape(array.value, &sizes(&array.order));
    }
    let start = b.constant(Literal::integer(ElementType::I32, 0));
    let operands = chain!([start], arrays.iter().map(|array| array.value)).collect_vec();

    let (mut body, state) = Builder::with_parameters(b.types(&operands));
    arrays.iter_mut().zip(&state[1..]).for_each(|(array, &value)| array.value = value);
    let (mut block, count) = Block::new(&mut body, site, state[0]);
    let (totals, inputs) = arrays.split_at(totals.len());
    let (own, terms) = inputs.split_at(matrices.len());
    let own = own.iter().zip(matrices).map(|(array, &matrix)| block.matrix(array, &order_of(matrix))).collect_vec();
    let mut scores = Scores::new(&mut block, site, own, terms);
    let mut next = vec![block.b.binary_with(BinaryOp::Add, state[0], 1.0)];
    for (output, total) in wanted.iter().zip(totals) {
        let part = scores.output(&mut block, output.gradient_of);
        let part = block.b.binary_with(BinaryOp::Mul, part, output.scale.0);
        next.push(block.store(total, part, !total.has(site.query) && block.is_cut(site.query)));
    }
    let results = b.push(Op::Repeat { count, body: Arc::new(body.finish(&next)) }, &operands);
    let named = wanted.iter().zip(totals).zip(&results[1..]);
    named.map(|((output, total), &value)| (output.gradient_of, Array { value, order: total.order.clone() })).collect()
}

/// One step's part of the batch and the queries.
struct Block<'a> {
    b: &'a mut Builder,
    cuts: Vec<Cut>,
}

struct Cut {
    axis: Axis,
    size: usize,
    /// Where the part would start if it fitted. The last part of the queries may have to start earlier.
    start: Value,
}

impl<'a> Block<'a> {
    /// The block of that `step`, and the number of steps.
    fn new(b: &'a mut Builder, site: &Site, step: Value) -> (Self, u64) {
        let (mut cuts, mut count, mut room) = (Vec::new(), 1, BLOCK_SCORES / site.key.size);
        for &axis in chain!(&site.batch, [&site.query]).rev() {
            let size = match axis == site.query {
                true => axis.size.div_ceil(axis.size.div_ceil(room.max(FEWEST_QUERIES))),
                false => (1..=room.min(axis.size)).rfind(|&size| axis.size.is_multiple_of(size)).unwrap_or(1),
            };
            room /= axis.size;
            if size < axis.size {
                let parts = axis.size.div_ceil(size);
                let rounds = b.binary_with(BinaryOp::Div, step, count as f64);
                let part = b.binary_with(BinaryOp::Rem, rounds, parts as f64);
                cuts.push(Cut { axis, size, start: b.binary_with(BinaryOp::Mul, part, size as f64) });
                count *= parts as u64;
            }
        }
        (Self { b, cuts }, count)
    }

    fn cut(&self, axis: Axis) -> Option<&Cut> {
        self.cuts.iter().find(|cut| cut.axis == axis)
    }

    fn is_cut(&self, axis: Axis) -> bool {
        self.cut(axis).is_some()
    }

    fn within(&self, axes: &[Axis]) -> Order {
        axes.iter().map(|&axis| Axis { size: self.cut(axis).map_or(axis.size, |cut| cut.size), ..axis }).collect()
    }

    fn starts(&mut self, axes: &[Axis]) -> Vec<Value> {
        let zero = self.b.constant(Literal::integer(ElementType::I32, 0));
        axes.iter().map(|&axis| self.cut(axis).map_or(zero, |cut| cut.start)).collect()
    }

    /// The block's part of `array`, with one dimension for each of `axes`.
    fn part(&mut self, array: &Array, axes: &[Axis]) -> Value {
        let (order, axes) = (self.within(&array.order), self.within(axes));
        let operands = chain!([array.value], self.starts(&array.order)).collect_vec();
        let value =
            if order == array.order { array.value } else { self.b.op(Op::DynamicSlice(sizes(&order)), &operands) };
        Array { value, order }.spread(self.b, &axes)
    }

    fn matrix(&mut self, array: &Array, axes: &[Axis]) -> Value {
        let part = self.part(array, axes);
        self.b.convert(part, ElementType::F32)
    }

    fn store(&mut self, total: &Array, mut part: Value, adds: bool) -> Value {
        if adds {
            let before = self.part(total, &total.order);
            part = self.b.add(before, part);
        }
        let operands = chain!([total.value, part], self.starts(&total.order)).collect_vec();
        self.b.op(Op::DynamicUpdateSlice, &operands)
    }

    /// Zeroes the rows that the block before has had too.
    fn without_repeats(&mut self, scores: Value, query: Axis) -> Value {
        let Some(&Cut { size, start, .. }) = self.cut(query).filter(|cut| !query.size.is_multiple_of(cut.size)) else {
            return scores;
        };
        let (dims, b) = (self.b.dims(scores), &mut *self.b);
        let repeated = b.binary_with(BinaryOp::Sub, start, (query.size - size) as f64);
        let (rows, repeated) = (b.iota(ElementType::I32, &dims, dims.len() - 2), b.broadcast(repeated, &dims, &[]));
        let (is_new, zeros) = (b.compare(Direction::Ge, rows, repeated), b.like(scores, 0.0));
        b.select(is_new, scores, zeros)
    }
}

/// A block's values, in the terms of [`ferrox_ir::Attention`].
struct Scores<'a> {
    site: &'a Site,
    /// Indexed by [`Matrix`].
    matrices: Vec<Value>,
    /// What each region takes after its first argument.
    arguments: Vec<Value>,
    softmax: Value,
}

impl<'a> Scores<'a> {
    fn new(block: &mut Block, site: &'a Site, matrices: Vec<Value>, terms: &[Array]) -> Self {
        let (op, axes) = (&site.ops[0], [&site.batch[..], &[site.query, site.key]].concat());
        let scores = matmul(block.b, (matrices[Matrix::Query as usize], 1), (matrices[Matrix::Key as usize], 1));
        let terms = terms.iter().zip(&site.terms).map(|(array, term)| {
            let part = block.part(array, &axes);
            if term.negated { block.b.unary(UnaryOp::Not, part) } else { part }
        });
        let (arguments, b) = (chain!([scores], terms).collect_vec(), &mut *block.b);
        let logits = apply(b, &op.logits, scores, &arguments);
        let row_max = along_rows(b, BinaryOp::Max, logits);
        let shifted = b.sub(logits, row_max);
        let scaled = b.binary_with(BinaryOp::Mul, shifted, op.scale.0);
        let exponentials = b.unary(UnaryOp::Exp, scaled);
        let row_sum = along_rows(b, BinaryOp::Add, exponentials);
        Self { site, matrices, arguments, softmax: b.div(exponentials, row_sum) }
    }

    fn output(&mut self, block: &mut Block, gradient_of: Option<Matrix>) -> Value {
        let (b, op, matrix) = (&mut *block.b, &self.site.ops[0], |matrix: Matrix| self.matrices[matrix as usize]);
        let mut factor = apply(b, &op.weights, self.softmax, &self.arguments);
        if let Some(Matrix::Query | Matrix::Key) = gradient_of {
            let cotangents = matmul(b, (matrix(Matrix::Cotangent), 1), (matrix(Matrix::Value), 1));
            let shares = b.mul(factor, cotangents);
            let correction = along_rows(b, BinaryOp::Add, shares);
            let weighed = apply(b, &op.weights, cotangents, &self.arguments);
            let corrected = b.sub(weighed, correction);
            let of_logits = b.mul(self.softmax, corrected);
            factor = apply(b, &op.gradient, of_logits, &self.arguments);
        }
        let summed = match gradient_of {
            None => return matmul(b, (factor, 1), (matrix(Matrix::Value), 0)),
            Some(Matrix::Query) => return matmul(b, (factor, 1), (matrix(Matrix::Key), 0)),
            Some(Matrix::Key) => Matrix::Query,
            Some(_) => Matrix::Cotangent,
        };
        let factor = block.without_repeats(factor, self.site.query);
        matmul(block.b, (factor, 0), (matrix(summed), 0))
    }
}

fn apply(b: &mut Builder, region: &Region, first: Value, others: &[Value]) -> Value {
    b.map(region, &[&[first], others].concat())[0]
}

/// The reduction of each row, in all its places.
fn along_rows(b: &mut Builder, op: BinaryOp, scores: Value) -> Value {
    let dims = b.dims(scores);
    let reduced = b.reduce(op, scores, &[dims.len() - 1]);
    b.broadcast(reduced, &dims, &Vec::from_iter(0..dims.len() - 1))
}

/// A batched matmul. Each operand comes with which of its last two axes, 0 or 1, is its K dimension.
fn matmul(b: &mut Builder, (lhs, lhs_axis): (Value, usize), (rhs, rhs_axis): (Value, usize)) -> Value {
    let batch: Dims = (0..b.ty(lhs).rank() - 2).collect();
    let dot = Dot {
        lhs_contracting: smallvec![batch.len() + lhs_axis],
        rhs_contracting: smallvec![batch.len() + rhs_axis],
        lhs_batch: batch.clone(),
        rhs_batch: batch,
        precision: Precision::Default,
        result: ElementType::F32,
    };
    b.op(Op::Dot(Box::new(dot)), &[lhs, rhs])
}
