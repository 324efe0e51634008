//! Attention as loops over blocks of heads and queries: on the CPU, where a block's scores stay in the cache, and on a
//! GPU for what no kernel fits, such as heads of 512.
//!
//! A block has whole rows of scores, so its body is ordinary matmuls and an ordinary softmax. One loop gives the result,
//! and another, which computes the scores again, gives all the gradients.

use std::f64::consts::{LN_2, LOG2_E};
use std::sync::Arc;

use ferrox_device_model::Target;
use ferrox_ir::formula::formula;
use ferrox_ir::{BinaryOp, Builder, Dims, Direction, Dot, ElementType, Literal, Matrix, Op, Precision, Region};
use ferrox_ir::{UnaryOp, Value};
use itertools::{Itertools, chain};
use smallvec::smallvec;

use super::super::axes::{Array, Axis, Order, sizes};
use super::{Part, Problem, Task, Wanted};

/// The scores of a block: on the CPU 2 MiB, for its cache, and on a GPU enough for matmuls that fill the device.
const CPU_BLOCK_SCORES: usize = 1 << 19;
const GPU_BLOCK_SCORES: usize = 1 << 25;
/// With fewer, the matmuls would spend their time on reading keys and values.
const FEWEST_QUERIES: usize = 256;

/// Each of the task's results. The forward task's is followed by the two statistics.
pub fn build(b: &mut Builder, task: &Task, target: &Target) -> Vec<Array> {
    if task.of_queries.is_empty() {
        forward(b, &task.problem, &task.wanted[0], target)
    } else {
        gradients(b, task, target)
    }
}

fn forward(b: &mut Builder, problem: &Problem, wanted: &Wanted, target: &Target) -> Vec<Array> {
    let rows = problem.batch_and(&[problem.query]);
    let totals = [order_of(problem, Matrix::Cotangent), rows.clone(), rows];
    repeat(b, problem, &totals, &[], target, |block, _| {
        let scores = Scores::new(block);
        let (b, keys) = (&mut *block.b, [problem.batch.len() + 1]);
        let row_max = b.reduce(BinaryOp::Max, scores.logits, &keys);
        let row_max = b.binary_with(BinaryOp::Max, row_max, f32::MIN.into());
        let maxima = along_rows(b, row_max, scores.logits);
        let exponentials = formula(b, [scores.logits, maxima], |[logit, max]| ((logit - max) * problem.scale).exp());
        let row_sum = b.reduce(BinaryOp::Add, exponentials, &keys);
        let (sums, log_sum) = (along_rows(b, row_sum, exponentials), b.unary(UnaryOp::Log, row_sum));
        let (softmax, log_sum) = (b.div(exponentials, sums), b.binary_with(BinaryOp::Mul, log_sum, LOG2_E));
        let weights = scores.apply(b, &problem.weights, softmax);
        let output = block.weighted_sum(weights, 1, Matrix::Value);
        vec![block.b.binary_with(BinaryOp::Mul, output, wanted.scale), row_max, log_sum]
    })
}

fn gradients(b: &mut Builder, Task { problem, wanted, of_queries }: &Task, target: &Target) -> Vec<Array> {
    let axes = problem.batch_and(&[problem.query, problem.key]);
    let total = |wanted: &Wanted| match &wanted.part {
        Part::Matrix { gradient_of, .. } => order_of(problem, gradient_of.expect("it is a gradient")),
        Part::ScoreSum { kept, .. } => axes.iter().copied().filter(|axis| kept.contains(axis)).collect(),
    };
    repeat(b, problem, &wanted.iter().map(total).collect_vec(), of_queries, target, |block, of_rows| {
        let scores = Scores::new(block);
        let [row_max, log_sum, correction] = [0, 1, 2].map(|position| block.part(&of_rows[position], &axes));
        let softmax = formula(block.b, [scores.logits, row_max, log_sum], |[logit, row_max, log_sum]| {
            ((logit - row_max) * problem.scale - log_sum * LN_2).exp()
        });
        let cotangents = block.scores(Matrix::Cotangent, Matrix::Value);
        let weighed = scores.apply(block.b, &problem.weights, cotangents);
        let of_logits = formula(block.b, [softmax, weighed, correction], |[p, weighed, d]| p * (weighed - d));
        let part = |wanted: &Wanted| {
            let (region, number) = match &wanted.part {
                Part::Matrix { gradient_of: Some(Matrix::Value), .. } => (&problem.weights, softmax),
                Part::Matrix { .. } => (&problem.gradient, of_logits),
                Part::ScoreSum { factor, .. } => (factor, of_logits),
            };
            let mut factor = scores.apply(block.b, region, number);
            if !total(wanted).contains(&problem.query) {
                factor = block.without_repeats(factor);
            }
            let sum = match (&wanted.part, wanted.gradient_of()) {
                (Part::ScoreSum { kept, .. }, _) => {
                    let summed: Dims = axes.iter().positions(|axis| !kept.contains(axis)).collect();
                    block.b.reduce(BinaryOp::Add, factor, &summed)
                }
                (_, Some(Matrix::Query)) => block.weighted_sum(factor, 1, Matrix::Key),
                (_, Some(Matrix::Key)) => block.weighted_sum(factor, 0, Matrix::Query),
                _ => block.weighted_sum(factor, 0, Matrix::Cotangent),
            };
            block.b.binary_with(BinaryOp::Mul, sum, wanted.scale)
        };
        wanted.iter().map(part).collect()
    })
}

fn order_of(problem: &Problem, matrix: Matrix) -> Order {
    problem.batch_and(&[problem.length_of(matrix), problem.features(matrix)])
}

/// A loop over the blocks. `parts` is given one, with `more` as the loop's body has them, and gives its share of each
/// of the f32 arrays whose axes are `totals`.
fn repeat(
    b: &mut Builder,
    problem: &Problem,
    totals: &[Order],
    more: &[Array],
    target: &Target,
    parts: impl FnOnce(&mut Block, &[Array]) -> Vec<Value>,
) -> Vec<Array> {
    let blank = |order: &Order| Array {
        value: b.filled(Literal::scalar(ElementType::F32, 0.0), &sizes(order)),
        order: order.clone(),
    };
    let (mut totals, mut more, mut inner) = (totals.iter().map(blank).collect_vec(), more.to_vec(), problem.clone());
    let matrices = inner.matrices.iter_mut().sorted_by_key(|(matrix, _)| **matrix as usize).map(|(_, array)| array);
    let arrays = chain!(&mut totals, matrices, &mut inner.terms, &mut more).collect_vec();
    let start = b.constant(Literal::integer(ElementType::I32, 0));
    let operands = chain!([start], arrays.iter().map(|array| array.spread(b, &array.order))).collect_vec();

    let (mut body, state) = Builder::with_parameters(b.types(&operands));
    arrays.into_iter().zip(&state[1..]).for_each(|(array, &value)| array.value = value);
    let (mut block, count) = Block::new(&mut body, &inner, state[0], target);
    let mut next = vec![block.b.binary_with(BinaryOp::Add, state[0], 1.0)];
    for (part, total) in parts(&mut block, &more).into_iter().zip(&totals) {
        next.push(block.store(total, part));
    }
    let results = b.push(Op::Repeat { count, body: Arc::new(body.finish(&next)) }, &operands);
    totals.into_iter().zip(&results[1..]).map(|(total, &value)| Array { value, ..total }).collect()
}

/// One step's part of the batch and the queries.
struct Block<'a> {
    b: &'a mut Builder,
    problem: &'a Problem,
    /// That of the matmuls' operands.
    element: ElementType,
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
    fn new(b: &'a mut Builder, problem: &'a Problem, step: Value, target: &Target) -> (Self, u64) {
        let scores = if target.has_warps() { GPU_BLOCK_SCORES } else { CPU_BLOCK_SCORES };
        let (mut cuts, mut count, mut room) = (Vec::new(), 1, scores / problem.key.size);
        for &axis in problem.batch_and(&[problem.query]).iter().rev() {
            let size = match axis == problem.query {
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
        // Unscaled gradients could leave the range of f16.
        let is_narrow = target.has_warps() && problem.element == ElementType::Bf16;
        (Self { b, problem, element: if is_narrow { ElementType::Bf16 } else { ElementType::F32 }, cuts }, count)
    }

    fn cut(&self, axis: Axis) -> Option<&Cut> {
        self.cuts.iter().find(|cut| cut.axis == axis)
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

    fn matrix(&mut self, matrix: Matrix) -> Value {
        let part = self.part(&self.problem.matrices[&matrix], &order_of(self.problem, matrix));
        self.b.convert(part, self.element)
    }

    /// The dot product of each row of one matrix with each row of another.
    fn scores(&mut self, rows: Matrix, columns: Matrix) -> Value {
        let [rows, columns] = [rows, columns].map(|matrix| self.matrix(matrix));
        matmul(self.b, (rows, 1), (columns, 1))
    }

    /// Sums the rows of `matrix`, which run along the queries if `axis` is 0 and along the keys if it is 1.
    fn weighted_sum(&mut self, weights: Value, axis: usize, matrix: Matrix) -> Value {
        let (weights, matrix) = (self.b.convert(weights, self.element), self.matrix(matrix));
        matmul(self.b, (weights, axis), (matrix, 0))
    }

    /// A total that lacks an axis which is cut has a share from several blocks.
    fn store(&mut self, total: &Array, mut part: Value) -> Value {
        if self.cuts.iter().any(|cut| !total.has(cut.axis)) {
            let before = self.part(total, &total.order);
            let sum = self.b.add(before, part);
            part = if total.has(self.problem.query) { self.unless_repeated(total, sum, before) } else { sum };
        }
        let operands = chain!([total.value, part], self.starts(&total.order)).collect_vec();
        self.b.op(Op::DynamicUpdateSlice, &operands)
    }

    /// Zeroes the rows that the block before has had too.
    fn without_repeats(&mut self, scores: Value) -> Value {
        let order = self.problem.batch_and(&[self.problem.query, self.problem.key]);
        let zeros = self.b.like(scores, 0.0);
        self.unless_repeated(&Array { value: scores, order }, scores, zeros)
    }

    /// `repeated` for the queries that the block before has had too, and otherwise `new`. Both have the axes of `like`.
    fn unless_repeated(&mut self, like: &Array, new: Value, repeated: Value) -> Value {
        let query = self.problem.query;
        let Some(&Cut { size, start, .. }) = self.cut(query).filter(|cut| !query.size.is_multiple_of(cut.size)) else {
            return new;
        };
        let (dims, b) = (self.b.dims(new), &mut *self.b);
        let axis = like.order.iter().position(|&axis| axis == query).expect("it has the queries");
        let count = b.binary_with(BinaryOp::Sub, start, (query.size - size) as f64);
        let (rows, count) = (b.iota(ElementType::I32, &dims, axis), b.broadcast(count, &dims, &[]));
        let is_new = b.compare(Direction::Ge, rows, count);
        b.select(is_new, new, repeated)
    }
}

/// A block's scores.
struct Scores {
    /// What each region takes after its first argument.
    arguments: Vec<Value>,
    logits: Value,
}

impl Scores {
    fn new(block: &mut Block) -> Self {
        let (problem, scores) = (block.problem, block.scores(Matrix::Query, Matrix::Key));
        let axes = problem.batch_and(&[problem.query, problem.key]);
        let arguments = chain!([scores], problem.terms.iter().map(|term| block.part(term, &axes))).collect();
        let raw = Self { arguments, logits: scores };
        Self { logits: raw.apply(block.b, &problem.logits, scores), ..raw }
    }

    fn apply(&self, b: &mut Builder, region: &Region, first: Value) -> Value {
        b.map(region, &[&[first], &self.arguments[..]].concat())[0]
    }
}

/// A number for each row, in all of that row's places.
fn along_rows(b: &mut Builder, numbers: Value, scores: Value) -> Value {
    let dims = b.dims(scores);
    b.broadcast(numbers, &dims, &Vec::from_iter(0..dims.len() - 1))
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
