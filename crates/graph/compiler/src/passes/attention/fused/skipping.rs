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
//!    Where there are few queries, that would read all the keys. If the mask is a constant that replaces scores, it is
//!    enough that each query's score with one key that it sees is above the limit.
//!
//! The choice of the limit decides only how much is skipped, and never the result.

use cranelift_entity::SecondaryMap;
use ferrox_device_model::Target;
use ferrox_ir::formula::formula;
use ferrox_ir::{BinaryOp, Builder, ElementType, Graph, Literal, Matrix, Op, Role, UnaryOp, Value, row_major_strides};

use super::super::axes::{Array, Axis, Order, sizes};
use super::super::scalars::is_wide;
use super::Problem;
use super::operands::{Operand, Operands};
use super::regrouping::FEW_QUERIES;
use super::terms::Mask;

/// The queries and the keys are cut into spans of this many, which every tile divides or is a multiple of.
const SPAN: usize = 64;
/// The bits that say of two spans that some score in them is live, and that some is masked.
const LIVE: usize = 2;
const MASKED: usize = 1;
/// With few queries, skipping saves only reads. Half of this many bytes take as long as the launches that it adds.
const FEWEST_SKIPPED_BYTES: usize = 24 << 20;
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
    spans: Array,
    /// For each head, whether its scores are. `None` if all finite scores are.
    is_within_limit: Option<Array>,
}

impl LiveTiles {
    /// `None` if no tile can be skipped, or if that would not pay.
    pub fn find(b: &mut Builder, problem: &Problem, masks: &[Mask], target: &Target) -> Option<Self> {
        let (Problem { logits, query, key, .. }, features) = (problem, problem.features(Matrix::Key).size);
        let (uses, parameters) = (logits.use_counts(), &logits.parameters()[2..]);
        let terms = problem.terms.iter().zip(parameters).map(|(term, &parameter)| (term, uses[parameter] > 0));
        let used = || terms.clone().filter(|(_, is_used)| *is_used).map(|(term, _)| term);
        let batch: Order = problem.batch.iter().copied().filter(|&axis| used().any(|term| term.has(axis))).collect();
        // A bias that differs in every head would be read again for what is seldom a gain.
        let is_whole =
            |term: &Array| b.element(term.value) != ElementType::Bool && b.ty(term.value).count() == problem.scores();
        let is_cheap = batch.len() < problem.batch.len() || !masks.is_empty() && !used().any(is_whole);
        let (is_few, bytes) =
            (query.size <= FEW_QUERIES, 2 * problem.scores() / query.size * features * problem.element.bytes());
        let is_long = query.size.max(key.size) > LONGEST_UNSKIPPED
            && (!is_few || bytes >= FEWEST_SKIPPED_BYTES || target.schedule_seed.is_some());
        if !used().any(|term| term.has(*key)) || !is_cheap || !is_long {
            return None;
        }
        let effect = ScoreEffect::of(logits)?;
        let limit = effect.limit(problem)?;
        let greatest_score = match problem.element {
            ElementType::F16 => features as f64 * GREATEST_F16 * GREATEST_F16,
            // A score within the last few percent of f32's range counts as one that has overflowed.
            _ => 0.97 * f64::from(f32::MAX),
        };
        if is_few && limit < greatest_score && !effect.is_only_masked {
            return None;
        }

        let axes = [&batch[..], &[*query, *key]].concat();
        let dims = sizes(&axes);
        let terms = terms.map(|(term, is_used)| match is_used {
            true => term.spread(b, &axes),
            false => b.filled(Literal::integer(b.element(term.value), 0), &dims),
        });
        let terms: Vec<_> = terms.collect();
        let [least, greatest] = [-limit, limit].map(|score| {
            let score = b.filled(Literal::scalar(ElementType::F32, score * effect.slope.signum()), &dims);
            b.map(logits, &[&[score; 2], &terms[..]].concat())[0]
        });
        let best = b.reduce(BinaryOp::Max, least, &[dims.len() - 1]);
        let best = b.broadcast(best, &dims, &Vec::from_iter(0..dims.len() - 1));
        let mut bits = formula(b, [greatest, best], |[greatest, best]| {
            (!greatest.lt(best - UNDERFLOW / problem.scale)).convert(ElementType::I32) * LIVE
        });
        for &Mask { term, open } in masks {
            bits = formula(b, [bits, terms[term]], |[bits, mask]| {
                bits | (if open { !mask } else { mask }).convert(ElementType::I32)
            });
        }
        let is_within_limit = (limit < greatest_score).then(|| match is_few {
            true => witnesses_are_within(b, problem, limit, [least, best], &axes),
            false => scores_are_within(b, problem, limit),
        });
        Some(Self { spans: grouped(b, Array { value: bits, order: axes.into() }, [SPAN; 2]), is_within_limit })
    }

    /// The lists of an op's live tiles.
    pub fn operands(&self, b: &mut Builder, operands: &Operands) -> Vec<Operand> {
        let (op, mut order) = (operands.op, self.spans.order.clone());
        let rank = order.len() - 2;
        order[rank..].rotate_left(usize::from(op.rows_are_keys));
        // A span is repeated for each of the narrower tiles in it.
        let repeats = Axis { name: usize::MAX - 1, size: SPAN.div_ceil(op.tiling.tile[1]) };
        let value = self.spans.spread(b, &[&order[..], &[repeats]].concat());
        order[rank + 1].size *= repeats.size;
        let spans = Array { value: b.reshape(value, &sizes(&order)), order };
        let tiles = grouped(b, spans, op.tiling.tile.map(|length| length.div_ceil(SPAN)));
        let mut all = vec![listed(b, operands, Role::Tiles, &tiles, tiles.order.clone())];
        if op.outputs.iter().any(|output| op.is_summed_by_turns(output)) {
            let mut order = tiles.order.clone();
            order.swap(rank, rank + 1);
            all.push(listed(b, operands, Role::TransposedTiles, &tiles, order));
        }
        if let Some(flags) = &self.is_within_limit {
            let value = b.convert(flags.value, ElementType::I32);
            all.push(operands.dense(Role::SkipsTiles, &Array { value, ..flags.clone() }, &[]));
        }
        all
    }
}

/// Joins the bits of this many neighbours along each of the last two axes.
fn grouped(b: &mut Builder, Array { mut value, mut order }: Array, counts: [usize; 2]) -> Array {
    let (rank, none) = (order.len() - 2, b.constant(Literal::integer(ElementType::I32, 0)));
    let mut split = sizes(&order[..rank]);
    for ((position, axis), count) in order.iter_mut().enumerate().skip(rank).zip(counts) {
        let (groups, count) = (axis.size.div_ceil(count), count.min(axis.size));
        value = b.pad_axis(value, none, position, 0, groups * count - axis.size);
        split.extend([groups, count]);
        axis.size = groups;
    }
    let tiles = b.reshape(value, &split);
    Array { value: b.reduce(BinaryOp::Or, tiles, &[rank + 1, rank + 3]), order }
}

/// The list that [`Role::Tiles`] describes, along the last axis of `order`.
fn listed(b: &mut Builder, operands: &Operands, role: Role, tiles: &Array, mut order: Order) -> Operand {
    let last = order.len() - 1;
    order.insert(last, Axis { name: usize::MAX - 1, size: order[last].size + 1 });
    let (bits, dims) = (tiles.spread(b, &order), sizes(&order));
    let [end, tile] = [last, last + 1].map(|axis| b.iota(ElementType::I32, &dims, axis));
    let entries = formula(b, [bits, end, tile], |[bits, end, tile]| {
        (bits.ge(LIVE) & tile.lt(end)).select(tile * 2 + (bits & MASKED), -2.0)
    });
    order.pop();
    let list = Array { value: b.reduce(BinaryOp::Max, entries, &[last + 1]), order };
    operands.dense(role, &list, &list.order[last - 1..])
}

/// For each head, whether each query's score with one of its best keys is within `limit`. `least` and `best` are those of
/// the proof, and have `axes`.
fn witnesses_are_within(
    b: &mut Builder,
    problem: &Problem,
    limit: f64,
    [least, best]: [Value; 2],
    axes: &[Axis],
) -> Array {
    let (keys, last) = (&problem.matrices[&Matrix::Key], axes.len() - 1);
    let positions = b.iota(ElementType::I32, &sizes(axes), last);
    let positions = formula(b, [least, best, positions], |[least, best, key]| least.eq(best).select(key, 0));
    let witnesses = Array { value: b.reduce(BinaryOp::Max, positions, &[last]), order: axes[..last].into() };

    let order = problem.batch_and(&[problem.query, problem.features(Matrix::Key)]);
    let (dims, own) = (sizes(&order), row_major_strides(&sizes(&keys.order)));
    let witnesses = witnesses.spread(b, &order);
    let witnesses = b.convert(witnesses, ElementType::I64);
    let mut offsets = b.binary_with(BinaryOp::Mul, witnesses, keys.strides(&own, &[problem.key])[0] as f64);
    for (axis, stride) in keys.strides(&own, &order).into_iter().enumerate() {
        let index = b.iota(ElementType::I64, &dims, axis);
        offsets = formula(b, [offsets, index], |[offsets, index]| offsets + index * stride);
    }
    let flat = b.reshape(keys.value, &[b.ty(keys.value).count()]);
    let factors = [problem.matrices[&Matrix::Query].spread(b, &order), b.take(flat, offsets)];
    let products =
        formula(b, factors, |[query, key]| (query.convert(ElementType::F32) * key.convert(ElementType::F32)).abs());
    let bound = b.reduce(BinaryOp::Add, products, &[order.len() - 2, order.len() - 1]);
    Array { value: formula(b, [bound], |[bound]| bound.le(ROUNDING_MARGIN * limit)), order: problem.batch.clone() }
}

/// For each head, whether no score's magnitude can exceed `limit`. A norm that overflows or is NaN proves nothing.
fn scores_are_within(b: &mut Builder, problem: &Problem, limit: f64) -> Array {
    let features = problem.features(Matrix::Key);
    let longest = [Matrix::Query, Matrix::Key].map(|matrix| {
        let Array { value, mut order } = problem.matrices[&matrix].clone();
        if limit >= LEAST_COARSE_LIMIT {
            let flat = b.reshape(value, &[b.ty(value).count()]);
            let magnitudes = formula(b, [flat], |[x]| x.convert(ElementType::F32).abs());
            let greatest = b.reduce(BinaryOp::Max, magnitudes, &[0]);
            let value = b.binary_with(BinaryOp::Mul, greatest, (features.size as f64).sqrt());
            return b.broadcast(value, &sizes(&problem.batch), &[]);
        }
        let mut value = b.reshape(value, &sizes(&order));
        value = formula(b, [value], |[x]| x.convert(ElementType::F32) * x.convert(ElementType::F32));
        for (op, axis) in [(BinaryOp::Add, features), (BinaryOp::Max, problem.length_of(matrix))] {
            let position = order.iter().position(|&own| own == axis).expect("a matrix has rows and features");
            order.remove(position);
            value = b.reduce(op, value, &[position]);
        }
        Array { value: b.unary(UnaryOp::Sqrt, value), order }.spread(b, &problem.batch)
    });
    let value = formula(b, longest, |[query, key]| (query * key).le(ROUNDING_MARGIN * limit));
    Array { value, order: problem.batch.clone() }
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
    fn limit(self, problem: &Problem) -> Option<f64> {
        let (logits, uses) = (&problem.logits, problem.logits.use_counts());
        let values = || logits.nodes().map(|(_, node)| node).filter(|node| uses[node.result()] > 0);
        let masks = values().filter_map(|node| match &node.op {
            _ if !logits.ty(node.result()).element.is_float() => None,
            Op::Constant(number) => Some(number.f64_at(0).abs()).filter(|size| size * problem.scale >= MILDEST_MASK),
            Op::Parameter(2.., _) => Some(BIAS_MASK),
            _ => None,
        });
        let has_f16 = values().any(|node| logits.ty(node.result()).element == ElementType::F16);
        let range = if has_f16 { GREATEST_F16 } else { f32::MAX.into() };
        let mask = masks.reduce(f64::min)?.min(range);
        Some(match self.is_only_masked {
            true => ROUNDING_MARGIN * mask - 2.0 * UNDERFLOW / problem.scale,
            // The hidden logit may rise while the best one falls. Half of the mask is left to tell them apart.
            false => (mask / (4.0 * self.slope.abs())).min(range / 2.0),
        })
    }
}
