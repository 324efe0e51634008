//! Proves that the gradient through a row's maximum is zero.
//!
//! A softmax does not depend on its shift, but a program that omits `stop_gradient` differentiates the maximum all the
//! same. That gradient is a sum whose terms cancel. They may pass through O and dO, through sinks, and through the
//! other chunks of the keys.
//!
//! So the test reads the program's own ops as a rational function, and evaluates that at a pseudo-random point modulo
//! a large prime. A function of low degree that is not zero everywhere is zero there with a probability of about
//! 2⁻⁵⁸. Any op that is not arithmetic, such as an exponential, is a variable of its own, which can only hide a
//! cancellation. A sum over an axis is taken over a few of its positions, with random weights that add up to its size.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use ferrox_ir::{BinaryOp, Direction, ElementType, Graph, Monoid, Op, UnaryOp, Value};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::axes::{Array, Axis, NamedFactors};
use super::scalars::{is_wide, source};

/// The greatest prime below 2⁶⁴.
const PRIME: u128 = (1 << 64) - 59;
/// Positions that a sum is taken over. To pass for zero, a function would need one more index than this in one term.
const SAMPLES: usize = 3;
/// The names of the sampled positions start here, above those of the scores' axes.
const FIRST_SAMPLE: usize = 1 << 16;
/// The search is breadth-first, and all that lies beyond this many elements is a variable.
const MOST_ELEMENTS: usize = 4096;
/// An epsilon that is added to a sum of at least one counts as zero up to this, which bounds the rounding error of
/// summing 32 terms in f32.
const NEGLIGIBLE: f64 = 32.0 * f32::EPSILON as f64 / 2.0;

pub struct Prover<'a> {
    pub graph: &'a Graph,
    /// The values that are as large as some scores. Only the matmuls that make or read those are expanded.
    pub scores: FxHashSet<Value>,
    /// The sums of exponentials whose shift is the exact maximum, and which are therefore at least one.
    pub sums: FxHashSet<Value>,
}

/// How an element follows from others. Here an [`Array`] is one element, and each of its axes is a position.
enum Rule {
    Number(u128),
    /// A sum of weighted products.
    Sum(Vec<(u128, Vec<Array>)>),
    Quotient(Array, Array),
}

impl Prover<'_> {
    pub fn is_zero(&self, array: &Array) -> bool {
        let (mut rules, mut pending) = (FxHashMap::default(), VecDeque::from([array.clone()]));
        while let Some(element) = pending.pop_front() {
            if !rules.contains_key(&element) {
                let rule = (rules.len() < MOST_ELEMENTS).then(|| self.rule(&element)).flatten();
                match &rule {
                    Some(Rule::Sum(terms)) => pending.extend(terms.iter().flat_map(|(_, factors)| factors.clone())),
                    Some(Rule::Quotient(lhs, rhs)) => pending.extend([lhs.clone(), rhs.clone()]),
                    _ => {}
                }
                rules.insert(element.clone(), rule.unwrap_or_else(|| Rule::Number(random(&element))));
            }
        }
        let mut numbers = FxHashMap::<&Array, u128>::default();
        for (element, rule) in rules.iter().sorted_by_key(|(element, _)| element.value) {
            let term = |(weight, factors): &(u128, Vec<Array>)| {
                factors.iter().fold(*weight, |all, own| all * numbers[own] % PRIME)
            };
            let number = match rule {
                Rule::Number(number) => *number,
                Rule::Sum(terms) => terms.iter().map(term).sum::<u128>() % PRIME,
                Rule::Quotient(_, rhs) if numbers[rhs] == 0 => random(element),
                Rule::Quotient(lhs, rhs) => numbers[lhs] * power(numbers[rhs], PRIME - 2) % PRIME,
            };
            numbers.insert(element, number);
        }
        numbers[array] == 0
    }

    fn rule(&self, element: &Array) -> Option<Rule> {
        const MINUS: u128 = PRIME - 1;
        let (graph, node) = (self.graph, self.graph.producer(element.value));
        let is_number = |value: Value| is_wide(graph.ty(value).element) || graph.ty(value).element == ElementType::Bool;
        if !is_number(element.value) || !node.operands.iter().all(|&operand| is_number(operand)) {
            return None;
        }
        if let Some(literal) = graph.splat(element.value) {
            return residue(literal.f64_at(0)).map(Rule::Number);
        }
        let sum = |terms: &[(u128, &[usize])]| {
            let factors =
                |positions: &[usize]| positions.iter().map(|&position| element.operand(graph, position)).collect();
            Some(Rule::Sum(terms.iter().map(|&(weight, positions)| (weight, factors(positions))).collect()))
        };
        match (&node.op, self.guard(element)) {
            (Op::Binary(BinaryOp::Add), Some((side, epsilon))) if epsilon.abs() <= NEGLIGIBLE => sum(&[(1, &[side])]),
            (Op::Binary(BinaryOp::Max), Some((side, _))) => sum(&[(1, &[side])]),
            (&Op::Compare { direction, .. }, Some((side, _))) => {
                let rising = [[Direction::Gt, Direction::Ge], [Direction::Lt, Direction::Le]][side];
                Some(Rule::Number((direction == Direction::Ne || rising.contains(&direction)).into()))
            }
            (Op::Compare { direction: Direction::Eq, .. }, _) => {
                let [lhs, rhs] = [0, 1].map(|side| self.sum_in(&element.operand(graph, side)));
                (lhs? == rhs?).then_some(Rule::Number(1))
            }
            (Op::Unary(UnaryOp::Not), _) => sum(&[(1, &[]), (MINUS, &[0])]),
            (Op::Select, _) => sum(&[(1, &[0, 1]), (1, &[2]), (MINUS, &[0, 2])]),
            _ if !is_wide(graph.ty(element.value).element) => None,
            (Op::Convert(_), _) => sum(&[(1, &[0])]),
            (Op::Unary(UnaryOp::Neg), _) => sum(&[(MINUS, &[0])]),
            (Op::Binary(BinaryOp::Add), _) => sum(&[(1, &[0]), (1, &[1])]),
            (Op::Binary(BinaryOp::Sub), _) => sum(&[(1, &[0]), (MINUS, &[1])]),
            (Op::Binary(BinaryOp::Mul), _) => sum(&[(1, &[0, 1])]),
            (Op::Binary(BinaryOp::Div), _) => {
                Some(Rule::Quotient(element.operand(graph, 0), element.operand(graph, 1)))
            }
            (Op::Reduce { body, .. }, _) => {
                let monoid = Monoid::of(body).filter(|monoid| monoid.op == BinaryOp::Add)?;
                (graph.splat(node.operands[1])? == &monoid.identity()).then(|| self.sampled(element, 1))?
            }
            (Op::Dot(_), _) => {
                node.operands.iter().chain([&element.value]).find(|value| self.scores.contains(value))?;
                self.sampled(element, 2)
            }
            _ => None,
        }
    }

    /// If a binary op takes one of the [sums](Self::sums) and a constant below one: the sum's side, and the constant.
    fn guard(&self, element: &Array) -> Option<(usize, f64)> {
        let operands = &self.graph.producer(element.value).operands;
        (0..2).filter(|_| operands.len() == 2 && self.graph.producer(element.value).op.is_elementwise()).find_map(
            |side| {
                let constant = self.graph.splat(operands[1 - side])?.f64_at(0);
                self.sum_in(&element.with(operands[side])).filter(|_| constant < 1.0).map(|_| (side, constant))
            },
        )
    }

    /// The one of the [sums](Self::sums) that `element` equals.
    fn sum_in(&self, element: &Array) -> Option<Array> {
        let element = source(self.graph, element);
        match self.graph.producer(element.value).op {
            Op::Binary(BinaryOp::Max) => self.sum_in(&element.operand(self.graph, self.guard(&element)?.0)),
            _ => self.sums.contains(&element.value).then_some(element),
        }
    }

    /// The sum, along the one axis that the element's op reduces, of the product of its first `factors` operands.
    fn sampled(&self, element: &Array, factors: usize) -> Option<Rule> {
        let node = self.graph.producer(element.value);
        let term = |sample: usize| {
            let mut named = NamedFactors::new(self.graph, node, 2, element)?;
            let (size, names) = named.unnamed().exactly_one().ok()?;
            names.push(Axis { name: FIRST_SAMPLE + sample, size });
            // The differences of a cycle add up to zero.
            let difference = PRIME + random(&(size, sample)) - random(&(size, (sample + 1) % SAMPLES));
            let weight = (difference + if sample == 0 { size as u128 } else { 0 }) % PRIME;
            let operand =
                |side: usize| Array { value: node.operands[side], order: named.order(side) }.origin(self.graph);
            Some((weight, (0..factors).map(operand).collect()))
        };
        (0..SAMPLES).map(term).collect::<Option<_>>().map(Rule::Sum)
    }
}

fn random(seed: &impl Hash) -> u128 {
    u128::from(BuildHasherDefault::<DefaultHasher>::default().hash_one(seed)) % PRIME
}

fn power(base: u128, exponent: u128) -> u128 {
    let bits = (0..u128::BITS - exponent.leading_zeros()).rev();
    bits.fold(1, |all, bit| all * all % PRIME * if exponent >> bit & 1 == 1 { base } else { 1 } % PRIME)
}

/// A finite f32 is a whole number of 2⁻¹⁴⁹, its least step.
fn residue(number: f64) -> Option<u128> {
    let bits = u128::from((number as f32).to_bits());
    let (exponent, fraction) = (bits >> 23 & 0xff, bits & ((1 << 23) - 1));
    let whole = if exponent == 0 { fraction } else { (fraction | 1 << 23) * power(2, exponent - 1) % PRIME };
    let magnitude = whole * power(2, PRIME - 1 - 149) % PRIME;
    number.is_finite().then_some(if number < 0.0 { PRIME - magnitude } else { magnitude })
}
