//! Builds the regions of a [`Problem`](super::fused::Problem) from [`Scalars`].

use ferrox_ir::{BinaryOp, Builder, ElementType, Region, TensorType, Value, Values};
use rustc_hash::FxHashMap;

use super::polynomial::{Atom, Polynomial};
use super::scalars::Scalars;

/// Logits, as `scale` times what `region` gives.
pub struct Logits {
    pub scale: f64,
    pub region: Region,
    /// Each constant that replaces masked scores: as the region gives it, and as the program's own logit.
    pub fillers: Vec<(f32, f64)>,
}

/// `terms` are the parameters of `scalars` that the region takes after the score. Scores that are only scaled and
/// masked are not rounded on the way.
pub fn logits(scalars: &Scalars, terms: &[Value], value: Value) -> Logits {
    let mut region = RegionBuilder::new(scalars, terms);
    region.copies.insert(scalars.score(), region.number);
    let (scale, result) = region.masked(value).unwrap_or_else(|| {
        region.fillers.clear();
        (1.0, region.single(value))
    });
    let fillers = region.fillers.iter().map(|&(exact, held)| (held, exact * scale)).collect();
    Logits { scale, region: region.b.finish(&[result]).into(), fillers }
}

/// The region that multiplies by a polynomial of factors and gates.
pub fn multiplier(scalars: &Scalars, terms: &[Value], polynomial: &Polynomial) -> Region {
    let mut region = RegionBuilder::new(scalars, terms);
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
    fn new(scalars: &'a Scalars, terms: &[Value]) -> Self {
        let (mut b, first) = Builder::with_parameters([TensorType::scalar(ElementType::F32)]);
        let parameters = std::iter::once(scalars.score()).chain(terms.iter().copied());
        let copies = parameters.map(|own| (own, b.parameter(scalars.b.ty(own).clone()))).collect();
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
        if value == scalars.score() {
            return Some((1.0, self.number));
        }
        if let Some([condition, kept, filler]) = scalars.selection(value) {
            let (filler, (scale, kept)) = (scalars.number(filler)?, self.masked(kept)?);
            let (condition, filler) = (self.copy(condition), self.filler(filler / scale)?);
            return Some((scale, self.b.select(condition, kept, filler)));
        }
        let (inner, factor) = scalars.multiple(value)?;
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
