//! Builds attention without storing its scores: as [`Op::Attention`](ferrox_ir::Op::Attention) where there are
//! [kernels] for it, and otherwise as loops over [blocks] of rows.
//!
//! A [`Problem`] says what to compute, in named axes. Nothing here knows how the program spelled it.

mod blocks;
mod kernels;
mod masks;
mod skipping;

use ferrox_device_model::Target;
use ferrox_ir::{BinaryOp, Builder, ElementType, Matrix, Op, Region, Value};
use rustc_hash::FxHashMap;

use super::axes::{Array, Axis, Order, sizes};

/// With fewer scores than this, the ordinary kernels take as long as their launches, and compile sooner.
const FEWEST_SCORES: usize = 1 << 16;
/// Fewer stay in a CPU's cache anyway.
const FEWEST_CPU_SCORES: usize = 1 << 21;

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
    #[allow(dead_code)]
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

enum Method {
    Kernels,
    Blocks,
}

/// No problem with fewer scores is fused.
pub fn fewest_scores(target: &Target) -> usize {
    if target.has_warps() { FEWEST_SCORES } else { FEWEST_CPU_SCORES }
}

impl Problem {
    /// The same problem with other values for its arrays, as in the graph that the pass is building.
    pub fn translated(&self, mut translate: impl FnMut(Value) -> Value) -> Self {
        let mut problem = self.clone();
        problem.matrices.values_mut().chain(&mut problem.terms).for_each(|array| array.value = translate(array.value));
        problem
    }

    /// Whether to fuse a problem of which `gradients` are wanted besides O. `graph` holds its arrays.
    pub fn check(&self, graph: &ferrox_ir::Graph, gradients: &[Wanted], target: &Target) -> Result<(), Refusal> {
        self.method(graph, gradients, target).map(|_| ()).ok_or(Refusal::NotWorthwhile)
    }

    /// O and the statistics. `gradients` must be those that were [checked](Self::check).
    pub fn forward(
        &self,
        b: &mut Builder,
        wanted: &Wanted,
        gradients: &[Wanted],
        target: &Target,
    ) -> (Array, Statistics) {
        match self.method(b, gradients, target) {
            Some(Method::Kernels) => kernels::forward(b, self, wanted, target),
            _ => blocks::forward(b, self, wanted, target),
        }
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
        match self.method(b, wanted, target) {
            Some(Method::Kernels) => kernels::gradients(b, self, statistics, correction, wanted, target),
            _ => blocks::gradients(b, self, statistics, correction, wanted, target),
        }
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

    fn method(&self, graph: &ferrox_ir::Graph, gradients: &[Wanted], target: &Target) -> Option<Method> {
        let has_sums = gradients.iter().any(|wanted| matches!(wanted.part, Part::ScoreSum { .. }));
        match target.has_warps() {
            _ if self.scores() < fewest_scores(target) || self.query.size.min(self.key.size) < 32 => None,
            true if !has_sums => kernels::suit(graph, self, gradients, target).then_some(Method::Kernels),
            _ => Some(Method::Blocks),
        }
    }
}

impl Wanted {
    fn gradient_of(&self) -> Option<Matrix> {
        if let Part::Matrix { gradient_of, .. } = self.part { gradient_of } else { None }
    }
}
