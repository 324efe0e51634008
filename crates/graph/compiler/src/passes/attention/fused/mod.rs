//! Builds attention without storing its scores: as [`Op::Attention`](ferrox_ir::Op::Attention) where there are
//! [kernels] for it, and otherwise as loops over [blocks] of rows.
//!
//! A [`Problem`] says what to compute, in named axes. Nothing here knows how the program spelled it.

mod blocks;
mod diagonals;
mod division;
mod kernels;
mod operands;
mod pages;
mod regrouping;
mod skipping;
mod terms;

use ferrox_device_model::Target;
use ferrox_ir::{BinaryOp, Builder, ElementType, Graph, Matrix, Op, Region};
use rustc_hash::FxHashMap;

use super::axes::{Array, Axis, Order, sizes};

/// With fewer scores than this, the ordinary kernels take as long as their launches, and compile sooner.
const FEWEST_SCORES: usize = 1 << 16;
/// Fewer stay in a CPU's cache anyway.
const FEWEST_CPU_SCORES: usize = 1 << 21;
/// With fewer queries or keys, the scores are smaller than the matrices.
const SHORTEST_ON_CPU: usize = 32;
/// Fewer keys would leave most of the narrowest tile empty.
const FEWEST_KEYS: usize = 12;
/// Fewer queries and grouped heads than this do so little with each key that a copy of the keys would double the time.
const FEWEST_COPYING_QUERIES: usize = 32;
/// With more, a log-sum-exp of scores is better left to the epilogue of their matmul.
const MOST_FEATURES_WITHOUT_VALUES: usize = 256;
/// A loop over blocks on a GPU computes the scores twice, to save memory that matters only from here on.
const FEWEST_LOOPED_GPU_SCORES: usize = 1 << 27;

/// For each index of `batch`, with `s = Q Kᵀ`, and with regions applied to each element:
///
/// ```text
/// p  = softmax(scale · logits(s))                  O  = weights(p) V        dV = weights(p)ᵀ dO
/// dl = p · (weights(dO Vᵀ) - correction)           dQ = gradient(dl) K      dK = gradient(dl)ᵀ Q
/// ```
///
/// Each region takes an f32, then the score, then an element of every term, and returns an f32. `weights` and
/// `gradient` are linear in the first.
#[derive(Clone)]
pub struct Problem {
    pub batch: Order,
    /// Its size may be 1. It must then be in the order of Q and of dO all the same.
    pub query: Axis,
    pub key: Axis,
    /// The type in which the matrices are multiplied: bf16, f16 or f32.
    pub element: ElementType,
    /// Positive.
    pub scale: f64,
    pub logits: Region,
    pub weights: Region,
    pub gradient: Region,
    /// Q, K and V, and dO for the gradients. Each has its length, its features and some axes of the batch.
    pub matrices: FxHashMap<Matrix, Array>,
    /// Masks, biases and the like. Each has some axes of the scores.
    pub terms: Vec<Array>,
}

/// One result, which is multiplied by `scale`. It comes in f32 or in `element`, and may have more axes of the batch
/// than the program's own value, over which the caller must then sum.
#[derive(Clone)]
pub struct Wanted {
    pub part: Part,
    /// The problem's element, or f32.
    pub element: ElementType,
    pub scale: f64,
}

#[derive(Clone)]
pub enum Part {
    /// O, or the gradient of a matrix. `row_axis` is where among the axes of the batch its rows would best be.
    Matrix { gradient_of: Option<Matrix>, row_axis: usize },
    /// The sum of `factor(dl)` over all axes of the scores but `kept`, such as the gradient of a bias. The region is
    /// like the problem's `gradient`.
    ScoreSum { factor: Region, kept: Order },
}

/// Two f32 arrays with the axes of the batch and the queries, such that
/// `p = exp(scale · (logits(s) - row_max)) / 2^log_sum`.
#[derive(Clone)]
pub struct Statistics {
    /// The greatest of each row's `logits(s)`. Where all are minus infinity, it may be the least finite number.
    pub row_max: Array,
    pub log_sum: Array,
}

/// Why attention is left as the program wrote it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    /// Storing the scores is no slower, and takes little memory.
    NotWorthwhile,
}

/// What one call of [`Problem::forward`] or [`Problem::gradients`] asks for.
#[derive(Clone)]
struct Task {
    problem: Problem,
    wanted: Vec<Wanted>,
    /// For gradients: each query's maximum, log-sum and correction.
    of_queries: Vec<Array>,
}

/// No problem with fewer scores is fused.
pub fn fewest_scores(target: &Target) -> usize {
    if target.has_warps() { FEWEST_SCORES } else { FEWEST_CPU_SCORES }
}

impl Problem {
    /// Whether to fuse a problem of which `gradients` are wanted besides O. `graph` holds its arrays.
    pub fn check(&self, graph: &Graph, gradients: &[Wanted], target: &Target) -> Result<(), Refusal> {
        let is_worthwhile = match target.has_warps() {
            true => {
                self.suits_kernels(graph, gradients, target)
                    || self.has_values() && self.scores() >= FEWEST_LOOPED_GPU_SCORES
                    || target.schedule_seed.is_some()
            }
            false => self.scores() >= FEWEST_CPU_SCORES && self.query.size.min(self.key.size) >= SHORTEST_ON_CPU,
        };
        if is_worthwhile { Ok(()) } else { Err(Refusal::NotWorthwhile) }
    }

    /// O and the statistics. `gradients` must be those that were [checked](Self::check).
    pub fn forward(
        &self,
        b: &mut Builder,
        wanted: &Wanted,
        gradients: &[Wanted],
        target: &Target,
    ) -> (Array, Statistics) {
        let mut task = Task { problem: self.clone(), wanted: vec![wanted.clone()], of_queries: Vec::new() };
        task.problem.matrices.remove(&Matrix::Cotangent);
        let results = task.build(b, gradients, target);
        let [output, row_max, log_sum] = results.try_into().expect("O has two statistics");
        (output, Statistics { row_max, log_sum })
    }

    /// Each of `wanted`. `correction` is an f32 array with some of the axes of the batch and the queries.
    pub fn gradients(
        &self,
        b: &mut Builder,
        statistics: &Statistics,
        correction: &Array,
        wanted: &[Wanted],
        target: &Target,
    ) -> Vec<Array> {
        let of_queries = [&statistics.row_max, &statistics.log_sum, correction].map(Array::clone).into();
        Task { problem: self.clone(), wanted: wanted.into(), of_queries }.build(b, wanted, target)
    }

    /// The correction of plain attention, which FlashAttention calls D: the dot product of each row of O and of dO.
    /// `output` is O times `scale`.
    pub fn correction(&self, b: &mut Builder, output: &Array, scale: f64, target: &Target) -> Array {
        // dO is rounded as the matmuls see it, so that a row's gradients sum to zero.
        let cotangent = self.rounded(b, Matrix::Cotangent, target).spread(b, &output.order);
        let factors = [output.spread(b, &output.order), cotangent].map(|value| b.convert(value, ElementType::F32));
        let (product, mut order) = (b.mul(factors[0], factors[1]), output.order.clone());
        order.pop();
        let sum = b.reduce(BinaryOp::Add, product, &[order.len()]);
        Array { value: b.binary_with(BinaryOp::Mul, sum, 1.0 / scale), order }
    }

    pub fn length_of(&self, matrix: Matrix) -> Axis {
        if matches!(matrix, Matrix::Query | Matrix::Cotangent) { self.query } else { self.key }
    }

    pub fn features(&self, matrix: Matrix) -> Axis {
        let partner = if matches!(matrix, Matrix::Query | Matrix::Key) { Matrix::Key } else { Matrix::Value };
        self.matrices[&partner].features().expect("a matrix has features")
    }

    /// The axes of the batch along which `array` varies.
    fn batch_of(&self, array: &Array) -> Order {
        self.batch.iter().copied().filter(|&axis| array.has(axis)).collect()
    }

    /// The axes of the batch, and then `axes`.
    fn batch_and(&self, axes: &[Axis]) -> Order {
        self.batch.iter().chain(axes).copied().collect()
    }

    fn scores(&self) -> usize {
        sizes(&self.batch).iter().product::<usize>() * self.query.size * self.key.size
    }

    /// A matrix as the matmuls read it.
    fn rounded(&self, b: &mut Builder, matrix: Matrix, target: &Target) -> Array {
        let array = self.matrices[&matrix].clone();
        let value = match b.element(array.value) {
            _ if !target.has_warps() => array.value,
            ElementType::F32 => b.op(Op::ReducePrecision { exponent_bits: 8, mantissa_bits: 10 }, &[array.value]),
            _ => b.convert(array.value, self.element),
        };
        Array { value, ..array }
    }

    /// A log-sum-exp alone comes with a few values that stand for none.
    fn has_values(&self) -> bool {
        self.features(Matrix::Value).size > regrouping::FEATURE_STEP
    }

    fn suits_kernels(&self, graph: &Graph, gradients: &[Wanted], target: &Target) -> bool {
        let output =
            Wanted { part: Part::Matrix { gradient_of: None, row_axis: 0 }, element: self.element, scale: 1.0 };
        let fit = |wanted| kernels::fit(graph, &Task { problem: self.clone(), wanted, of_queries: Vec::new() }, target);
        let is_long_enough = match self.query.size {
            FEWEST_COPYING_QUERIES.. => true,
            // Short sequences, whose matrices are no larger than those around them.
            queries if queries >= FEWEST_KEYS && self.key.size <= 4 * queries => true,
            _ => {
                gradients.is_empty()
                    && self.key.size >= 4 * FEWEST_COPYING_QUERIES
                    && kernels::read_in_place(graph, self)
            }
        };
        self.scores() >= fewest_scores(target)
            && self.key.size >= FEWEST_KEYS
            && is_long_enough
            && (self.has_values() || self.features(Matrix::Key).size <= MOST_FEATURES_WITHOUT_VALUES)
            && fit(vec![output])
            && fit(gradients.into())
    }
}

impl Task {
    /// `gradients` are all that are wanted of the problem, by this task or another.
    fn build(mut self, b: &mut Builder, gradients: &[Wanted], target: &Target) -> Vec<Array> {
        let suits_kernels = target.has_warps() && self.problem.suits_kernels(b, gradients, target);
        let learns_bias = gradients.iter().any(|wanted| matches!(wanted.part, Part::ScoreSum { .. }));
        suits_kernels.then(|| kernels::build(b, &self, learns_bias, target)).flatten().unwrap_or_else(|| {
            terms::expand(b, &mut self, &[]);
            blocks::build(b, &self, target)
        })
    }
}

impl Wanted {
    fn gradient_of(&self) -> Option<Matrix> {
        if let Part::Matrix { gradient_of, .. } = self.part { gradient_of } else { None }
    }
}
