//! Tracks the elementwise functions that a program applies to each attention score, and builds the attention op's
//! regions from them. Such a function may also read **terms**: arrays from outside, such as masks and biases.

use ferrox_ir::{BinaryOp, Builder, ElementType, Graph, Op, Region, TensorType, Value, Values};
use rustc_hash::FxHashMap;

use super::axes::Array;
use super::polynomial::{Atom, Polynomial};

/// How many ops that turn booleans into numbers are evaluated with the scores, so that only bits are read.
const DEEPEST_TERM: usize = 6;

/// A graph of scalars, whose parameters are the score, in f32, and then the terms.
pub struct Scalars {
    pub b: Builder,
    pub terms: Vec<Term>,
}

#[derive(Clone, PartialEq)]
pub struct Term {
    pub array: Array,
    /// Whether the parameter is the negation of the array.
    pub negated: bool,
}

impl Scalars {
    pub fn new() -> Self {
        Self { b: Builder::with_parameters([TensorType::scalar(ElementType::F32)]).0, terms: Vec::new() }
    }

    pub fn score(&self) -> Value {
        self.b.parameters()[0]
    }

    pub fn number(&self, value: Value) -> Option<f64> {
        self.b.splat(value).filter(|literal| literal.ty().element.is_float()).map(|literal| literal.f64_at(0))
    }

    /// An element of an array that does not depend on the scores.
    pub fn element(&mut self, graph: &Graph, array: &Array, negated: bool) -> Value {
        let array = array.origin(graph);
        let node = graph.producer(array.value);
        if !negated && let Some(literal) = graph.splat(array.value) {
            return self.b.constant(literal.clone());
        }
        if graph.ty(array.value).element != ElementType::Bool && is_made_of_booleans(graph, &array, DEEPEST_TERM) {
            let operand = |&value| self.element(graph, &Array { value, ..array.clone() }, false);
            let operands: Values = node.operands.iter().map(operand).collect();
            return self.b.op(node.op.clone(), &operands);
        }
        let (element, term) = (graph.ty(array.value).element, Term { array, negated });
        match self.terms.iter().position(|known| *known == term) {
            Some(position) => self.b.parameters()[1 + position],
            None => {
                self.terms.push(term);
                self.b.parameter(TensorType::scalar(element))
            }
        }
    }

    /// An elementwise op. Masking twice by one condition is masking once.
    pub fn apply(&mut self, op: &Op, mut operands: Values) -> Value {
        if *op == Op::Select
            && let Some([condition, kept, _]) = self.selection(operands[1])
            && condition == operands[0]
        {
            operands[1] = kept;
        }
        self.b.op(op.clone(), &operands)
    }

    /// The condition outside which `value` is minus infinity.
    pub fn support(&self, value: Value) -> Option<Value> {
        let [condition, _, filler] = self.selection(self.without_converts(value))?;
        (self.number(filler)? == f64::NEG_INFINITY).then_some(condition)
    }

    fn selection(&self, value: Value) -> Option<[Value; 3]> {
        let node = self.b.producer(value);
        node.operands[..].try_into().ok().filter(|_| node.op == Op::Select)
    }

    pub fn without_converts(&self, value: Value) -> Value {
        let node = self.b.producer(value);
        let between_floats = || is_wide(self.b.element(value)) && is_wide(self.b.element(node.operands[0]));
        if matches!(node.op, Op::Convert(_)) && between_floats() {
            self.without_converts(node.operands[0])
        } else {
            value
        }
    }

    /// The op's `scale` and `logits`. Scores that are only scaled and masked are not rounded on the way.
    pub fn logits(&self, value: Value) -> (f64, Region) {
        let mut region = RegionBuilder::new(self);
        region.copies.insert(self.score(), region.number);
        let (scale, result) = region.masked(value).unwrap_or_else(|| (1.0, region.single(value)));
        (scale, region.b.finish(&[result]).into())
    }

    /// The region that multiplies by a pointwise polynomial.
    pub fn multiplier(&self, polynomial: &Polynomial) -> Region {
        let mut region = RegionBuilder::new(self);
        let mut sum = None;
        for (monomial, &coefficient) in &polynomial.0 {
            let mut product = region.number;
            if coefficient != 1.0 {
                product = region.b.binary_with(BinaryOp::Mul, product, coefficient);
            }
            for (&atom, &power) in monomial {
                product = (0..power.abs()).fold(product, |product, _| region.times(product, atom, power < 0));
            }
            sum = Some(sum.map_or(product, |sum| region.b.add(sum, product)));
        }
        let result = sum.unwrap_or(region.number);
        region.b.finish(&[result]).into()
    }
}

/// Whether rounding to `element` is a matter of precision, and not what the program is about.
pub fn is_wide(element: ElementType) -> bool {
    matches!(element, ElementType::Bf16 | ElementType::F16 | ElementType::F32)
}

fn is_made_of_booleans(graph: &Graph, array: &Array, depth: usize) -> bool {
    let node = graph.producer(array.value);
    let is_simple = |&value: &Value| {
        let operand = Array { value, ..array.clone() }.origin(graph);
        graph.splat(value).is_some()
            || graph.ty(value).element == ElementType::Bool
            || is_made_of_booleans(graph, &operand, depth - 1)
    };
    depth > 0 && node.op.is_elementwise() && !matches!(node.op, Op::Bitcast(_)) && node.operands.iter().all(is_simple)
}

struct RegionBuilder<'a> {
    scalars: &'a Scalars,
    b: Builder,
    /// The region's first parameter.
    number: Value,
    copies: FxHashMap<Value, Value>,
    /// Each constant that replaces masked scores, in units of a score: exactly, and as the region holds it.
    fillers: Vec<(f64, f32)>,
}

impl<'a> RegionBuilder<'a> {
    fn new(scalars: &'a Scalars) -> Self {
        let (mut b, first) = Builder::with_parameters([TensorType::scalar(ElementType::F32)]);
        let copies = scalars.b.parameters().iter().map(|&own| (own, b.parameter(scalars.b.ty(own).clone()))).collect();
        Self { scalars, b, number: first[0], copies, fillers: Vec::new() }
    }

    fn copy(&mut self, value: Value) -> Value {
        if let Some(&copy) = self.copies.get(&value) {
            return copy;
        }
        let node = self.scalars.b.producer(value);
        let operands: Values = node.operands.iter().map(|&operand| self.copy(operand)).collect();
        let copy = self.b.op(node.op.clone(), &operands);
        *self.copies.entry(value).or_insert(copy)
    }

    fn single(&mut self, value: Value) -> Value {
        let copy = self.copy(value);
        self.b.convert(copy, ElementType::F32)
    }

    fn times(&mut self, product: Value, atom: Atom, divides: bool) -> Value {
        match atom {
            Atom::Factor(factor) => {
                let factor = self.single(factor);
                self.b.binary(if divides { BinaryOp::Div } else { BinaryOp::Mul }, product, factor)
            }
            Atom::Gate(condition) => {
                let (condition, zero) = (self.copy(condition), self.b.like(product, 0.0));
                self.b.select(condition, product, zero)
            }
            _ => unreachable!("{atom:?} is not pointwise"),
        }
    }

    /// `value` as a positive number times the score, of which masks may replace some with constants.
    fn masked(&mut self, value: Value) -> Option<(f64, Value)> {
        let scalars = self.scalars;
        let value = scalars.without_converts(value);
        let node = scalars.b.producer(value);
        let (inner, factor) = match (&node.op, &node.operands[..]) {
            _ if value == scalars.score() => return Some((1.0, self.number)),
            (Op::Binary(BinaryOp::Mul), &[lhs, rhs]) => [(lhs, rhs), (rhs, lhs)]
                .into_iter()
                .find_map(|(inner, factor)| Some((inner, scalars.number(factor)?)))?,
            (Op::Binary(BinaryOp::Div), &[lhs, rhs]) => (lhs, 1.0 / scalars.number(rhs)?),
            (Op::Select, &[condition, kept, filler]) => {
                let (filler, (scale, kept)) = (scalars.number(filler)?, self.masked(kept)?);
                let (condition, filler) = (self.copy(condition), self.filler(filler / scale)?);
                return Some((scale, self.b.select(condition, kept, filler)));
            }
            _ => return None,
        };
        let (scale, masked) = self.masked(inner)?;
        (1e-9..1e9).contains(&(scale * factor)).then_some((scale * factor, masked))
    }

    /// A filler that has been divided by the scale. One beyond the range of f32 is still below or above every score
    /// if it is clamped, but two that differ must stay apart: in a row that is masked throughout, the greater wins.
    fn filler(&mut self, exact: f64) -> Option<Value> {
        let held = if exact.is_finite() { (exact as f32).clamp(f32::MIN, f32::MAX) } else { exact as f32 };
        self.fillers.push((exact, held));
        let stays_apart = self.fillers.iter().all(|&other| other.1 != held || other.0 == exact);
        stays_apart.then(|| self.b.like(self.number, held.into()))
    }
}
