//! Attention and its gradients, in random spellings, layouts, masks and types.
//!
//! The inputs are small integers and the scale is a power of two, so the logits are exact in every type. Everything
//! from the exponential on is rounded, at places that the compiler is free to choose. So the reference is the same
//! program in f64, and each element may differ from it by the usual first-order bound on a sum: the number of roundings
//! on the way to it, times the unit roundoff, times the sum of the magnitudes of its terms.

use ferrox_ir::ElementType::{self, Bf16, Bool, F16, F32, F64, I32};
use ferrox_ir::{BinaryOp, Builder, Direction, Donation, Graph, Literal, TensorType, UnaryOp, Value};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::case::{Case, Expected};
use crate::einsum::{broadcast_like, einsum};

/// Of a probability: the exponential, the row's sum and its terms, a reciprocal, a multiplication and the conversion
/// for the tensor cores. A matmul's result adds one, and so does its other operand's being truncated to TF32.
const FORWARD_ROUNDINGS: f64 = 8.0;
/// The gradient of a logit multiplies a probability by a sum over probabilities, and is itself rounded twice.
const GRADIENT_ROUNDINGS: f64 = 2.0 * FORWARD_ROUNDINGS + 2.0;
/// The `attention` pass leaves fewer scores than this alone.
const FEWEST_SCORES: usize = 1 << 16;

/// Axes are named `h` for heads, `q` for queries, `k` for keys and `f` for features.
const SCORES: &str = "hqk";
const ROWS: &str = "hq";

#[derive(Clone, Copy)]
enum Mask {
    None,
    Causal,
    /// Each query sees the first key, and this many up to its own.
    Window(u32),
    /// A parameter says how many of the keys are real.
    Padding,
    /// A parameter says which keys each query sees, beside the first.
    Arbitrary,
}

/// One way to write attention.
struct Spelling {
    query_axes: &'static str,
    /// Without `h`, all heads share their keys and values.
    key_axes: &'static str,
    scale: f64,
    scales_queries: bool,
    has_bias: bool,
    mask: Mask,
    /// The logit of a hidden key.
    hidden: f64,
    /// Whether that is added to the logit, and does not replace it.
    adds_mask: bool,
    softmax_in_f32: bool,
    multiplies_by_reciprocal: bool,
    has_gradients: bool,
    /// Whether the gradient of the logits is `p * dp - p * c`, and not `p * (dp - c)`.
    distributes: bool,
}

pub fn attention(seed: u64) -> Case {
    let random = &mut SmallRng::seed_from_u64(seed);
    let element = [Bf16, F16, F32][seed as usize % 3];
    let spelling = Spelling {
        query_axes: pick(random, &["hqf", "qhf"]),
        key_axes: pick(random, &["hkf", "khf", "kf"]),
        scale: pick(random, &[0.5, 0.25]),
        scales_queries: random.random(),
        has_bias: random.random_bool(0.3),
        mask: [Mask::Causal, Mask::None, Mask::Window(70), Mask::Padding, Mask::Arbitrary][seed as usize % 5],
        hidden: pick(random, &[f64::NEG_INFINITY, -30_000.0]),
        adds_mask: random.random_bool(0.3),
        softmax_in_f32: random.random(),
        multiplies_by_reciprocal: random.random(),
        has_gradients: seed.is_multiple_of(2),
        distributes: random.random(),
    };
    let arguments = spelling.arguments(element, random);
    let types: Vec<_> = arguments.iter().map(|argument| argument.ty().clone()).collect();
    let mut exact = ferrox_interp::evaluate(&spelling.graph(&types, F64), &arguments).unwrap();
    let magnitudes = exact.split_off(exact.len() / 2);

    // Tensor cores take f32 as TF32, which has the 11 significant bits of f16.
    let unit_roundoff = 0.5f64.powi(if element == Bf16 { 8 } else { 11 });
    let roundings = [FORWARD_ROUNDINGS, FORWARD_ROUNDINGS, GRADIENT_ROUNDINGS, GRADIENT_ROUNDINGS];
    let expected = exact.into_iter().zip(magnitudes).zip(roundings).map(|((value, magnitude), roundings)| {
        let bounds = (0..value.ty().count()).map(|at| roundings * unit_roundoff * magnitude.f64_at(at)).collect();
        Expected { value, bounds: Some(bounds) }
    });
    let donations = vec![Donation::Kept; arguments.len()];
    Case::new(spelling.graph(&types, element), donations, arguments, expected.collect())
}

fn pick<T: Copy>(random: &mut SmallRng, choices: &[T]) -> T {
    *choices.choose(random).unwrap()
}

impl Spelling {
    /// The queries, keys, values, output cotangents, bias, number of real keys and arbitrary mask.
    fn arguments(&self, element: ElementType, random: &mut SmallRng) -> Vec<Literal> {
        let [queries, keys] = [(); 2].map(|()| pick(random, &[40, 64, 100, 128, 161, 200]));
        let [key_features, value_features] = [(); 2].map(|()| pick(random, &[8, 16, 24, 32, 64]));
        let heads = FEWEST_SCORES.div_ceil(queries * keys);
        let mut array = |element, axes: &str, features, draw: &dyn Fn(&mut SmallRng) -> i32| {
            let size = |axis| [heads, queries, keys, features]["hqkf".find(axis).unwrap()];
            let ty = TensorType::new(element, &axes.chars().map(size).collect::<Vec<_>>());
            Literal::from_f64(ty.clone(), (0..ty.count()).map(|_| draw(random).into()))
        };
        let up_to = |most: i32| move |random: &mut SmallRng| random.random_range(-most..=most);
        // Few terms cancel in a sum over sparse cotangents, which keeps the bounds on the gradients tight.
        let sparse =
            |random: &mut SmallRng| i32::from(random.random_ratio(3, value_features as u32)) * up_to(1)(random);
        vec![
            array(element, self.query_axes, key_features, &up_to(2)),
            array(element, self.key_axes, key_features, &up_to(1)),
            array(element, self.key_axes, value_features, &up_to(3)),
            array(element, self.query_axes, value_features, &sparse),
            array(element, "qk", 0, &up_to(2)),
            array(I32, "", 0, &|random| random.random_range(1..=keys as i32)),
            array(Bool, "qk", 0, &|random| random.random_range(0..2)),
        ]
    }

    /// Computes the output in `element`, and perhaps the gradients of the values, queries and keys. In f64, each
    /// result's sum of magnitudes follows them.
    fn graph(&self, types: &[TensorType], element: ElementType) -> Graph {
        let (mut builder, parameters) = Builder::with_parameters(types.to_vec());
        let b = &mut builder;
        let [q, k, v, d_o, bias] = [0, 1, 2, 3, 4].map(|index| b.convert(parameters[index], element));
        let wide = if self.softmax_in_f32 && element != F64 { F32 } else { element };
        let (by_query, by_key) = (self.query_axes, self.key_axes);

        let scaled = if self.scales_queries { b.binary_with(BinaryOp::Mul, q, self.scale) } else { q };
        let mut logits = einsum(b, (by_query, scaled), (by_key, k), (SCORES, wide));
        if !self.scales_queries {
            logits = b.binary_with(BinaryOp::Mul, logits, self.scale);
        }
        if self.has_bias {
            let bias = b.convert(bias, wide);
            let bias = broadcast_like(b, ("qk", bias), (SCORES, logits));
            logits = b.add(logits, bias);
        }
        let logits = self.masked(b, logits, parameters[5], parameters[6]);
        let p = self.softmax(b, logits);

        let mut d_logits = None;
        if self.has_gradients {
            let d_p = einsum(b, (by_query, d_o), (by_key, v), (SCORES, wide));
            let weighted = b.mul(p, d_p);
            let correction = along_rows(b, BinaryOp::Add, weighted);
            d_logits = Some(if self.distributes {
                let subtracted = b.mul(p, correction);
                b.sub(weighted, subtracted)
            } else {
                let centred = b.sub(d_p, correction);
                b.mul(p, centred)
            });
        }
        let mut results = self.final_matmuls(b, p, d_logits, [scaled, k, v, d_o]);

        if element == F64 {
            let operands @ [_, _, v, d_o] = [scaled, k, v, d_o].map(|matrix| b.unary(UnaryOp::Abs, matrix));
            // Below the least normal number of f16, the error of a rounding stops shrinking.
            let least_normal = 0.5f64.powi(14);
            let p = b.binary_with(BinaryOp::Max, p, least_normal);
            let d_logits = self.has_gradients.then(|| {
                let d_p = einsum(b, (by_query, d_o), (by_key, v), (SCORES, F64));
                let weighted = b.mul(p, d_p);
                let correction = along_rows(b, BinaryOp::Add, weighted);
                let both = b.add(d_p, correction);
                let terms = b.mul(p, both);
                b.binary_with(BinaryOp::Max, terms, least_normal)
            });
            results.extend(self.final_matmuls(b, p, d_logits, operands));
        }
        builder.finish(&results)
    }

    fn masked(&self, b: &mut Builder, logits: Value, real_keys: Value, arbitrary: Value) -> Value {
        let [query, key] = [0, 1].map(|axis| b.iota(I32, &b.dims(arbitrary), axis));
        let (is_causal, is_first) = (b.compare(Direction::Le, key, query), b.compare_with(Direction::Eq, key, 0.0));
        let sees = match self.mask {
            Mask::None => return logits,
            Mask::Causal => is_causal,
            Mask::Window(width) => {
                let distance = b.sub(query, key);
                let is_near = b.compare_with(Direction::Lt, distance, width.into());
                let is_inside = b.and(is_causal, is_near);
                b.or(is_inside, is_first)
            }
            Mask::Padding => {
                let real_keys = broadcast_like(b, ("", real_keys), ("qk", key));
                b.compare(Direction::Lt, key, real_keys)
            }
            Mask::Arbitrary => b.or(arbitrary, is_first),
        };
        let (sees, hidden) = (broadcast_like(b, ("qk", sees), (SCORES, logits)), b.like(logits, self.hidden));
        if !self.adds_mask {
            return b.select(sees, logits, hidden);
        }
        let zero = b.like(logits, 0.0);
        let addend = b.select(sees, zero, hidden);
        b.add(logits, addend)
    }

    fn softmax(&self, b: &mut Builder, logits: Value) -> Value {
        let row_maximum = along_rows(b, BinaryOp::Max, logits);
        let shifted = b.sub(logits, row_maximum);
        let exponentials = b.unary(UnaryOp::Exp, shifted);
        let total = along_rows(b, BinaryOp::Add, exponentials);
        if !self.multiplies_by_reciprocal {
            return b.div(exponentials, total);
        }
        let one = b.like(total, 1.0);
        let reciprocal = b.div(one, total);
        b.mul(exponentials, reciprocal)
    }

    /// The output, and with `d_logits` the gradients of the values, queries and keys. `q` is as the scores took it.
    fn final_matmuls(
        &self,
        b: &mut Builder,
        p: Value,
        d_logits: Option<Value>,
        [q, k, v, d_o]: [Value; 4],
    ) -> Vec<Value> {
        let (by_query, by_key, element) = (self.query_axes, self.key_axes, b.element(v));
        let matmul = |b: &mut Builder, weights: Value, matrix: (&str, Value), axes: &str| {
            let weights = b.convert(weights, element);
            // Heads that share their keys each give a gradient, and those are summed.
            if axes.contains('h') {
                return einsum(b, (SCORES, weights), matrix, (axes, element));
            }
            let by_head = einsum(b, (SCORES, weights), matrix, ("hkf", if element == F64 { F64 } else { F32 }));
            let total = b.reduce(BinaryOp::Add, by_head, &[0]);
            b.convert(total, element)
        };
        let output = matmul(b, p, (by_key, v), by_query);
        let Some(d_logits) = d_logits else { return vec![output] };
        let d_scores = if self.scales_queries { d_logits } else { b.binary_with(BinaryOp::Mul, d_logits, self.scale) };
        let (d_v, d_q) = (matmul(b, p, (by_query, d_o), by_key), matmul(b, d_scores, (by_key, k), by_query));
        let d_q = if self.scales_queries { b.binary_with(BinaryOp::Mul, d_q, self.scale) } else { d_q };
        vec![output, d_v, d_q, matmul(b, d_scores, (by_query, q), by_key)]
    }
}

/// Reduces each row of `scores`, in at least f32 as JAX does, and repeats the result along the row.
fn along_rows(b: &mut Builder, op: BinaryOp, scores: Value) -> Value {
    let element = b.element(scores);
    let wide = if op == BinaryOp::Add && element.bits() < 32 { b.convert(scores, F32) } else { scores };
    let reduced = b.reduce(op, wide, &[2]);
    let reduced = b.convert(reduced, element);
    broadcast_like(b, (ROWS, reduced), (SCORES, scores))
}
