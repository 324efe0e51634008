//! Proves that the softmax is exactly zero in some tiles, so that the kernels can skip them.
//!
//! A mask such as `scores + where(causal, 0, -1e9)` hides a key only from scores that do not outweigh it. So the proof
//! has two parts, both computed on the device by ordinary ops:
//!
//! 1. Suppose that no score's magnitude exceeds a [limit](ScoreEffect::limit). A logit that rises with its score then
//!    lies between its values at the two limits. It is dead if its greatest value is far below the least value of some
//!    other logit in its row. This reads only masks and biases, so the layers of a model share it.
//! 2. By the Cauchy-Schwarz inequality, no score of a head exceeds its longest query times its longest key. A head for
//!    which that is above the limit skips nothing.
//!
//! The choice of the limit decides only how much is skipped, and never the result.

use cranelift_entity::SecondaryMap;
use ferrox_ir::formula::{formula, formulas};
use ferrox_ir::{Attention, BinaryOp, Builder, ElementType, Graph, Literal, Matrix, Op, UnaryOp, Value};

use super::super::axes::{Array, Axis, Order, sizes};
use super::super::scalars::is_wide;
use super::Problem;

/// Up to this length, finding the tiles to skip takes longer than computing them.
const LONGEST_UNSKIPPED: usize = 256;
/// In f32, the exponential of anything below -104 is zero.
const UNDERFLOW: f64 = 128.0;
/// A smaller constant in the logits is taken for a scale or a soft cap. BERT's mask of -10,000 is the mildest in use.
const MILDEST_MASK: f64 = 1e3;
/// What a bias that comes as an array is taken to hold where it masks, if its type has the range.
const BIAS_MASK: f64 = 1e9;
const GREATEST_F16: f64 = 65504.0;
/// From this limit on, a row's length is bounded by the greatest element of any head, which one plain pass over memory
/// finds. With 128 features, that still proves enough for elements of up to 880.
const LEAST_COARSE_LIMIT: f64 = 1e8;
/// Covers the rounding of the matrices to TF32, of the sums in a score, and of the norms.
const ROUNDING_MARGIN: f64 = 0.99;

/// The tiles in which the softmax may be above zero.
pub struct LiveTiles {
    /// Has a span of queries and a span of keys as its last two axes, and holds if the scores are within their limit.
    tiles: Array,
    /// For each head, whether its scores are. `None` if all finite scores are.
    is_within_limit: Option<Array>,
}

impl LiveTiles {
    /// `None` if no tile can be skipped, or if that would not pay.
    pub fn find(b: &mut Builder, site: &Problem, op: &Attention, terms: &[Array]) -> Option<Self> {
        let (uses, parameters) = (op.logits.use_counts(), &op.logits.parameters()[2..]);
        let terms = terms.iter().zip(parameters).map(|(term, &parameter)| (term, uses[parameter] > 0));
        let used = || terms.clone().filter(|(_, is_used)| *is_used).map(|(term, _)| term);
        let batch: Order = site.batch.iter().copied().filter(|&axis| used().any(|term| term.has(axis))).collect();
        // A bias that differs in every head would be read again for what is seldom a gain.
        let is_cheap = batch.len() < site.batch.len() || used().all(|term| b.element(term.value) == ElementType::Bool);
        if !used().any(|term| term.has(site.key)) || !is_cheap || op.queries.max(op.keys) <= LONGEST_UNSKIPPED {
            return None;
        }
        let effect = ScoreEffect::of(&op.logits)?;
        let limit = effect.limit(op)?;

        let axes = [&batch[..], &[site.query, site.key]].concat();
        let dims = sizes(&axes);
        let terms = terms.map(|(term, is_used)| match is_used {
            true => term.spread(b, &axes),
            false => b.filled(Literal::integer(b.element(term.value), 0), &dims),
        });
        let terms: Vec<_> = terms.collect();
        let [least, greatest] = [-limit, limit].map(|score| {
            let score = b.filled(Literal::scalar(ElementType::F32, score * effect.slope.signum()), &dims);
            b.map(&op.logits, &[&[score; 2], &terms[..]].concat())[0]
        });
        let best = b.reduce(BinaryOp::Max, least, &[dims.len() - 1]);
        let best = b.broadcast(best, &dims, &Vec::from_iter(0..dims.len() - 1));
        let live = formula(b, [greatest, best], |[greatest, best]| !greatest.lt(best - UNDERFLOW / op.scale.0));

        let greatest_score = match op.element {
            ElementType::F16 => op.key_features as f64 * GREATEST_F16 * GREATEST_F16,
            // A score within the last few percent of f32's range counts as one that has overflowed.
            _ => 0.97 * f64::from(f32::MAX),
        };
        Some(Self {
            tiles: any_in_each_tile(b, Array { value: live, order: axes.into() }),
            is_within_limit: (limit < greatest_score).then(|| scores_are_within(b, site, limit)),
        })
    }

    /// For each span of rows, the start and the end of its live spans of columns; and the axis of the rows.
    pub fn ranges(&self, b: &mut Builder, rows_are_keys: bool) -> ([Array; 2], Axis) {
        let mut order = self.tiles.order.clone();
        let axis = order.len() - 1 - usize::from(rows_are_keys);
        let columns = order.remove(axis);
        let rows = order[order.len() - 1];
        let spans = b.iota(ElementType::I32, &b.dims(self.tiles.value), axis);
        let [starts, ends] = formulas(b, [self.tiles.value, spans], |[live, span]| {
            [live.select(span, columns.size), live.select(span + 1, 0)]
        });
        let ranges = [(BinaryOp::Min, starts, 0), (BinaryOp::Max, ends, columns.size)].map(|(widest, each, whole)| {
            let tight = Array { value: b.reduce(widest, each, &[axis]), order: order.clone() };
            let Some(is_within_limit) = &self.is_within_limit else { return tight };
            let order: Order = is_within_limit.order.iter().copied().chain([rows]).collect();
            let arrays = [is_within_limit, &tight].map(|array| array.spread(b, &order));
            Array { value: formula(b, arrays, |[is_proved, tight]| is_proved.select(tight, whole)), order }
        });
        (ranges, rows)
    }
}

/// Replaces the last two axes by their spans.
fn any_in_each_tile(b: &mut Builder, Array { mut value, mut order }: Array) -> Array {
    let (rank, never) = (order.len() - 2, b.constant(Literal::integer(ElementType::Bool, 0)));
    let mut split = sizes(&order[..rank]);
    for (position, axis) in order.iter_mut().enumerate().skip(rank) {
        let spans = axis.size.div_ceil(Attention::SPAN);
        value = b.pad_axis(value, never, position, 0, spans * Attention::SPAN - axis.size);
        split.extend([spans, Attention::SPAN]);
        axis.size = spans;
    }
    let tiles = b.reshape(value, &split);
    Array { value: b.reduce(BinaryOp::Or, tiles, &[rank + 1, rank + 3]), order }
}

/// For each head, whether no score's magnitude can exceed `limit`. A norm that overflows or is NaN proves nothing.
fn scores_are_within(b: &mut Builder, site: &Problem, limit: f64) -> Array {
    let features = site.features(Matrix::Key);
    let longest = [Matrix::Query, Matrix::Key].map(|matrix| {
        let Array { value, mut order } = site.matrices[&matrix].clone();
        if limit >= LEAST_COARSE_LIMIT {
            let flat = b.reshape(value, &[b.ty(value).count()]);
            let magnitudes = formula(b, [flat], |[x]| x.convert(ElementType::F32).abs());
            let greatest = b.reduce(BinaryOp::Max, magnitudes, &[0]);
            let value = b.binary_with(BinaryOp::Mul, greatest, (features.size as f64).sqrt());
            return b.broadcast(value, &sizes(&site.batch), &[]);
        }
        let mut value = b.reshape(value, &sizes(&order));
        value = formula(b, [value], |[x]| x.convert(ElementType::F32) * x.convert(ElementType::F32));
        for (op, axis) in [(BinaryOp::Add, features), (BinaryOp::Max, site.length_of(matrix))] {
            let position = order.iter().position(|&own| own == axis).expect("a matrix has rows and features");
            order.remove(position);
            value = b.reduce(op, value, &[position]);
        }
        Array { value: b.unary(UnaryOp::Sqrt, value), order }.spread(b, &site.batch)
    });
    let value = formula(b, longest, |[query, key]| (query * key).le(ROUNDING_MARGIN * limit));
    Array { value, order: site.batch.clone() }
}

/// How a value that only rises, or only falls, with the score depends on it. Rounding keeps that order.
#[derive(Clone, Copy)]
struct ScoreEffect {
    /// The most by which it changes for a unit of score. It is negative if the value falls.
    slope: f64,
    /// Whether it is the score itself wherever a mask has not replaced that.
    is_only_masked: bool,
}

impl ScoreEffect {
    /// That of the logits, or `None` if they may both rise and fall.
    fn of(logits: &Graph) -> Option<Self> {
        let mut effects = SecondaryMap::<Value, Option<Self>>::new();
        for (_, node) in logits.nodes() {
            let effect = |position: usize| effects[node.operands[position]];
            let number = |position: usize| Some(logits.splat(node.operands[position])?.f64_at(0));
            let scaled = |position: usize, factor: f64| {
                effect(position).map(|effect| Self { slope: effect.slope * factor, is_only_masked: false })
            };
            effects[node.result()] = Some(match node.op {
                Op::Parameter(0 | 1, _) => Self { slope: 1.0, is_only_masked: true },
                _ if node.operands.iter().all(|&operand| effects[operand].is_none()) => continue,
                Op::Convert(element) if is_wide(element) => effect(0)?,
                Op::Unary(UnaryOp::Tanh) => scaled(0, 1.0)?,
                Op::Unary(UnaryOp::Neg) => scaled(0, -1.0)?,
                Op::Binary(BinaryOp::Add) => Self::joined(scaled(0, 1.0), scaled(1, 1.0))?,
                Op::Binary(BinaryOp::Sub) => Self::joined(scaled(0, 1.0), scaled(1, -1.0))?,
                Op::Binary(BinaryOp::Mul) => (0..2).find_map(|side| scaled(side, number(1 - side)?))?,
                Op::Binary(BinaryOp::Div) => scaled(0, 1.0 / number(1)?)?,
                Op::Select if effect(0).is_none() => Self::joined(effect(1), effect(2))?,
                _ => return None,
            });
        }
        effects[logits.results()[0]].filter(|effect| effect.slope.is_normal())
    }

    /// The effect on the sum of two values, or on a choice between them.
    fn joined(first: Option<Self>, second: Option<Self>) -> Option<Self> {
        let Some((first, second)) = first.zip(second) else { return first.or(second) };
        (first.slope * second.slope > 0.0).then_some(Self { slope: first.slope + second.slope, is_only_masked: false })
    }

    /// A magnitude of scores that the op's mildest mask still hides. `None` if it has none that hides anything.
    fn limit(self, op: &Attention) -> Option<f64> {
        let (logits, uses) = (&op.logits, op.logits.use_counts());
        let values = || logits.nodes().map(|(_, node)| node).filter(|node| uses[node.result()] > 0);
        let masks = values().filter_map(|node| match &node.op {
            _ if !logits.ty(node.result()).element.is_float() => None,
            Op::Constant(number) => Some(number.f64_at(0).abs()).filter(|size| size * op.scale.0 >= MILDEST_MASK),
            Op::Parameter(2.., _) => Some(BIAS_MASK),
            _ => None,
        });
        let has_f16 = values().any(|node| logits.ty(node.result()).element == ElementType::F16);
        let range = if has_f16 { GREATEST_F16 } else { f32::MAX.into() };
        let mask = masks.reduce(f64::min)?.min(range);
        Some(match self.is_only_masked {
            true => ROUNDING_MARGIN * mask - 2.0 * UNDERFLOW / op.scale.0,
            // The hidden logit may rise while the best one falls. Half of the mask is left to tell them apart.
            false => (mask / (4.0 * self.slope.abs())).min(range / 2.0),
        })
    }
}
