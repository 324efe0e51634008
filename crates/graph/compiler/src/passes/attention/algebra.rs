//! Turns a function of one score into a [polynomial](super::polynomial) in the softmax.
//!
//! One identity covers every way to shift or to normalise it. If `x` is a logit, times a positive number, plus
//! anything that is constant along the row, then
//!
//! ```text
//! exp(x) = softmax · sum · exp(x at the row's greatest logit)
//! ```
//!
//! where `sum` is that of the exponentials of the logits less their maximum. The last two factors are [`Row`]s. In the
//! usual softmax they cancel against the denominator. Otherwise ordinary ops compute them from the kernel's statistics,
//! as they do whatever else the program does to its maxima and sums.

use ferrox_ir::{BinaryOp, Direction, ElementType, Graph, Literal, Op, UnaryOp, Value};
use rustc_hash::FxHashMap;

use super::axes::{Array, Order};
use super::obstacle::{Obstacle, Reason, Result};
use super::polynomial::{Atom, Polynomial, Product};
use super::scalars::{Input, Scalars, source, unconverted};

/// How many multiplications of rows are taken apart. The derivative of `x / sum` has three.
const DEEPEST_ROW: usize = 6;
/// The exponential of anything less is zero in f32.
const UNDERFLOW: f64 = -104.0;

/// A number for each row of the scores.
#[derive(Clone, PartialEq)]
pub enum Row {
    /// One of the program's own values.
    Value(Array),
    /// The sum of the exponentials of the logits less their maximum.
    Sum,
    /// A scalar, evaluated where the logit is greatest.
    AtMaximum(Value),
    /// The exponential of that.
    Peak(Value),
    /// One where a scalar that is constant along the row holds. It is to a row what a gate is to a score.
    Condition(Value),
    /// The sum of the softmax times these factors and gates.
    Mass(Polynomial),
    /// The sum of the softmax times a cotangent and `weights`. FlashAttention calls it D.
    Correction { cotangent: usize, weights: Polynomial },
}

pub struct Algebra<'a> {
    graph: &'a Graph,
    pub scalars: Scalars,
    pub rows: Vec<Row>,
    /// The softmax is that of `slope` times `logit` along `keys`. Each is set by the first op that shows it.
    pub keys: Order,
    pub logit: Option<Value>,
    pub slope: Option<f64>,
    /// Whether the program takes the maximum of `logit`.
    pub has_maximum: bool,
    /// Conditions that gate every use of the exponentials, and which the kernels therefore apply to the logits.
    pub masks: Vec<Value>,
    /// The program's reductions of rows, whose meanings are known.
    pub reductions: FxHashMap<Value, (Order, Polynomial)>,
    /// The gradients of row maxima. The polynomials leave them out, so each must be [zero](super::cancellation).
    pub vanishing: Vec<(Array, Obstacle)>,
    polynomials: FxHashMap<Value, Polynomial>,
}

impl<'a> Algebra<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let (scalars, rows, vanishing) = (Scalars::new(), Vec::new(), Vec::new());
        let (reductions, polynomials) = Default::default();
        let (keys, logit, slope, has_maximum, masks) = Default::default();
        Self { graph, scalars, rows, keys, logit, slope, has_maximum, masks, reductions, vanishing, polynomials }
    }

    pub fn atom(&mut self, row: Row) -> Polynomial {
        let position = self.rows.iter().position(|known| *known == row).unwrap_or_else(|| {
            self.rows.push(row);
            self.rows.len() - 1
        });
        Atom::Row(position).into()
    }

    pub fn is_logit(&self, value: Value) -> bool {
        self.logit.is_some_and(|logit| self.scalars.without_converts(logit) == self.scalars.without_converts(value))
    }

    /// The logit as the kernels compute it.
    pub fn masked_logit(&mut self) -> Option<Value> {
        let (logit, scalars) = (self.logit?, &mut self.scalars);
        let never = scalars.apply(&Op::Constant(Literal::scalar(scalars.b.element(logit), f64::NEG_INFINITY)), &[]);
        Some(self.masks.iter().fold(logit, |logit, &mask| scalars.apply(&Op::Select, &[mask, logit, never])))
    }

    /// The greatest of a row of `value`, which must rise with the logit.
    pub fn maximum(&mut self, value: Value) -> Option<Polynomial> {
        if self.scalars.reads(value).is_pointwise() {
            self.logit.get_or_insert(value);
        }
        self.has_maximum = true;
        let (_, gates) = self.slope_of(value)?;
        let value = if self.is_logit(value) { self.logit? } else { value };
        gates.is_empty().then(|| self.atom(Row::AtMaximum(value)))
    }

    /// The sum of a row of `products`, unless only a kernel that computes the gradients can give it.
    pub fn row_sum(&mut self, products: &[Product]) -> Option<Polynomial> {
        let supports =
            self.masks.iter().copied().chain(self.scalars.support(self.logit?)).map(Atom::Gate).collect::<Vec<_>>();
        let is_whole =
            |pointwise: &Polynomial| pointwise.0.len() == 1 && pointwise.atoms().all(|atom| supports.contains(&atom));
        let is_gradient = products.iter().any(|product| product.cotangent.is_some());
        let reads_score = |product: &Product| product.pointwise.scalars().any(|value| self.scalars.reads(value).score);
        if is_gradient && products.iter().any(reads_score) {
            return None;
        }
        let mut total = Polynomial::default();
        for Product { cotangent, pointwise, row } in products {
            let sum = match *cotangent {
                Some(cotangent) => self.atom(Row::Correction { cotangent, weights: pointwise.clone() }),
                None if is_whole(pointwise) => Polynomial::one(),
                None => self.atom(Row::Mass(pointwise.clone())),
            };
            // A mass may be zero, so weights that were divided by it need not sum to one.
            if !is_gradient && sum.atoms().any(|atom| row.atoms().any(|own| own == atom)) {
                return None;
            }
            total = total.plus(&sum.times(row));
        }
        Some(total)
    }

    pub fn polynomial(&mut self, value: Value) -> Result<Polynomial> {
        if let Some(known) = self.polynomials.get(&value) {
            return Ok(known.clone());
        }
        let polynomial = self.expanded(self.scalars.without_converts(value))?;
        if !polynomial.is_tame() {
            return Err(Reason::TooLong.at(self.scalars.b.producer(value)));
        }
        Ok(self.polynomials.entry(value).or_insert(polynomial).clone())
    }

    fn expanded(&mut self, value: Value) -> Result<Polynomial> {
        let (reads, node) = (self.scalars.reads(value), self.scalars.b.producer(value).clone());
        let obstacle = Reason::NotSoftmax.at(&node);
        if let Some(number) = self.scalars.number(value) {
            return Ok(Polynomial::number(number));
        }
        match self.scalars.as_input(value).cloned() {
            Some(Input::Row(array)) => return Ok(self.row(&array)),
            Some(Input::Cotangent(position)) => return Ok(Atom::Cotangent(position).into()),
            _ if reads.is_pointwise() && !reads.exponential => return Ok(Atom::Factor(value).into()),
            _ if self.is_constant_along_row(value) => return Ok(self.atom(Row::AtMaximum(value))),
            _ => {}
        }
        Ok(match (&node.op, &node.operands[..]) {
            (Op::Unary(UnaryOp::Exp), &[exponent]) => match self.exponential(exponent) {
                None if reads.is_pointwise() => Atom::Factor(value).into(),
                polynomial => polynomial.ok_or(obstacle)?,
            },
            (Op::Unary(UnaryOp::Neg), &[operand]) => self.polynomial(operand)?.scaled(-1.0),
            (Op::Binary(BinaryOp::Add), &[lhs, rhs]) => self.polynomial(lhs)?.plus(&self.polynomial(rhs)?),
            (Op::Binary(BinaryOp::Sub), &[lhs, rhs]) => self.polynomial(lhs)?.plus(&self.polynomial(rhs)?.scaled(-1.0)),
            (Op::Binary(BinaryOp::Mul), &[lhs, rhs]) => {
                let shares = [(lhs, rhs), (rhs, lhs)].into_iter().filter(|&(ties, _)| self.marks_ties(ties));
                match shares.into_iter().find_map(|(_, share)| self.row_input(share).cloned()) {
                    Some(gradient) => {
                        self.vanishing.push((gradient, Reason::GradientOfMaximum.at(&node)));
                        Polynomial::default()
                    }
                    None => self.polynomial(lhs)?.times(&self.polynomial(rhs)?),
                }
            }
            (Op::Binary(BinaryOp::Div), &[lhs, rhs]) => {
                let divisor = match self.polynomial(rhs)?.reciprocal() {
                    None if self.is_constant_along_row(rhs) => self.atom(Row::AtMaximum(rhs)).reciprocal(),
                    reciprocal => reciprocal,
                };
                self.polynomial(lhs)?.times(&divisor.ok_or(obstacle)?)
            }
            (Op::Select, &[condition, on_true, on_false]) => {
                let mut sum = Polynomial::default();
                for (condition, branch) in [(condition, on_true), (self.negation(condition), on_false)] {
                    sum = sum.plus(&self.polynomial(branch)?.times(&self.gate(condition).ok_or(obstacle.clone())?));
                }
                sum
            }
            _ if reads.is_pointwise() => Atom::Factor(value).into(),
            _ => return Err(obstacle),
        })
    }

    fn negation(&mut self, condition: Value) -> Value {
        self.scalars.apply(&Op::Unary(UnaryOp::Not), &[condition])
    }

    fn gate(&mut self, condition: Value) -> Option<Polynomial> {
        match self.scalars.reads(condition).is_pointwise() {
            true => Some(Atom::Gate(condition).into()),
            false => self.is_constant_along_row(condition).then(|| self.atom(Row::Condition(condition))),
        }
    }

    pub fn is_constant_along_row(&self, value: Value) -> bool {
        !self.keys.is_empty() && self.scalars.reads(value).is_constant_along(&self.keys)
    }

    fn row_input(&self, value: Value) -> Option<&Array> {
        if let Input::Row(array) = self.scalars.as_input(self.scalars.without_converts(value))? {
            Some(array)
        } else {
            None
        }
    }

    /// Whether `value` is one where a logit equals its row's maximum, as in the gradient of that maximum.
    pub fn marks_ties(&self, value: Value) -> bool {
        let node = self.scalars.b.producer(self.scalars.without_converts(value));
        let is_equality = |test: Value| {
            matches!(self.scalars.b.producer(test).op, Op::Compare { direction: Direction::Eq, .. })
                && self.scalars.reads(test).score
        };
        matches!(node.op, Op::Convert(_)) && is_equality(node.operands[0])
    }

    /// What `value` is a positive multiple of, apart from a shift of the whole row.
    fn unshifted(&self, value: Value) -> Option<(Value, f64)> {
        let value = self.scalars.without_converts(value);
        let node = self.scalars.b.producer(value);
        match (&node.op, &node.operands[..]) {
            (Op::Binary(BinaryOp::Add | BinaryOp::Sub), &[inner, shift]) if self.is_constant_along_row(shift) => {
                Some((inner, 1.0))
            }
            (Op::Binary(BinaryOp::Add), &[shift, inner]) if self.is_constant_along_row(shift) => Some((inner, 1.0)),
            _ => self.scalars.multiple(value),
        }
    }

    /// How fast `value` rises with the logit, and the conditions outside which it is minus infinity.
    fn slope_of(&self, mut value: Value) -> Option<(f64, Vec<Value>)> {
        let (mut slope, mut gates) = (1.0, Vec::new());
        while !self.is_logit(value) {
            let (inner, factor) = match self.scalars.support(value) {
                Some(condition) => {
                    gates.push(condition);
                    (self.scalars.selection(self.scalars.without_converts(value))?[1], 1.0)
                }
                None => self.unshifted(value)?,
            };
            (value, slope) = (inner, slope * factor);
        }
        Some((slope, gates))
    }

    fn exponential(&mut self, exponent: Value) -> Option<Polynomial> {
        if self.logit.is_none() {
            let logit = std::iter::successors(Some(exponent), |&value| Some(self.unshifted(value)?.0)).last();
            self.logit = logit.filter(|&logit| self.scalars.reads(logit).is_pointwise());
        }
        if !self.is_logit(exponent)
            && let Some([condition, kept, filler]) = self.scalars.selection(self.scalars.without_converts(exponent))
            && self.scalars.number(filler)? < UNDERFLOW
        {
            return Some(self.exponential(kept)?.times(&self.gate(condition)?));
        }
        let (slope, gates) = self.slope_of(exponent)?;
        if !(1e-9..1e9).contains(&slope)
            || Polynomial::number(*self.slope.get_or_insert(slope)) != Polynomial::number(slope)
        {
            return None;
        }
        let whole = self.peak(exponent).times(&self.atom(Row::Sum)).times(&Atom::Softmax.into());
        gates.into_iter().try_fold(whole, |product, condition| Some(product.times(&self.gate(condition)?)))
    }

    /// [`Row::Peak`], which is one if the shift is the maximum itself, and a reciprocal in a log-softmax.
    fn peak(&mut self, exponent: Value) -> Polynomial {
        let exponent = self.scalars.without_converts(exponent);
        if self.is_zero_at_maximum(exponent) {
            return Polynomial::one();
        }
        if let Some(&[inner, shift]) = self.scalars.b.operands_of(exponent, &Op::Binary(BinaryOp::Sub))
            && let Some(logarithm) = self.row_input(shift).map(|array| source(self.graph, array))
            && self.graph.producer(logarithm.value).op == Op::Unary(UnaryOp::Log)
            && self.row(&logarithm.operand(self.graph, 0)) == self.atom(Row::Sum)
            && let Some(reciprocal) = self.atom(Row::Sum).reciprocal()
        {
            return self.peak(inner).times(&reciprocal);
        }
        self.atom(Row::Peak(exponent))
    }

    fn is_zero_at_maximum(&mut self, value: Value) -> bool {
        let value = self.scalars.without_converts(value);
        if let Some((inner, _)) = self.scalars.multiple(value) {
            return self.is_zero_at_maximum(inner);
        }
        let Some(&[inner, shift]) = self.scalars.b.operands_of(value, &Op::Binary(BinaryOp::Sub)) else { return false };
        let (Some(logit), Some(Input::Row(mut shift))) = (self.logit, self.scalars.as_input(shift).cloned()) else {
            return false;
        };
        // A maximum that has been rounded is another number.
        if self.graph.producer(shift.value).op == Op::Convert(ElementType::F32) {
            shift = shift.operand(self.graph, 0);
        }
        self.is_logit(inner) && self.reduction(&shift) == Some(self.atom(Row::AtMaximum(logit)))
    }

    /// The program's reductions that give `row`.
    pub fn reductions_to(&self, row: &Row) -> impl Iterator<Item = Value> + use<'_> {
        let atom =
            self.rows.iter().position(|known| known == row).map(|position| Polynomial::from(Atom::Row(position)));
        self.reductions.iter().filter(move |(_, (_, known))| Some(known) == atom.as_ref()).map(|(&value, _)| value)
    }

    fn reduction(&self, array: &Array) -> Option<Polynomial> {
        self.reductions.get(&array.value).filter(|(order, _)| *order == array.order).map(|(_, known)| known.clone())
    }

    /// An array that lacks the keys, as a product of rows. The program's sums of rows are not taken apart.
    pub fn row(&mut self, array: &Array) -> Polynomial {
        self.row_to_depth(&array.origin(self.graph), DEEPEST_ROW)
    }

    fn row_to_depth(&mut self, array: &Array, depth: usize) -> Polynomial {
        let graph = self.graph;
        let known = self.reduction(array);
        let mut operand = |position| self.row_to_depth(&array.operand(graph, position), depth.saturating_sub(1));
        let expanded = match &graph.producer(array.value).op {
            _ if known.is_some() => known,
            _ if let Some(literal) = graph.splat(array.value) => Some(Polynomial::number(literal.f64_at(0))),
            _ if unconverted(graph, array.value).is_some() => Some(self.row_to_depth(&array.operand(graph, 0), depth)),
            _ if depth == 0 => None,
            Op::Unary(UnaryOp::Neg) => Some(operand(0).scaled(-1.0)),
            Op::Binary(BinaryOp::Mul) => Some(operand(0).times(&operand(1))),
            Op::Binary(BinaryOp::Div) => operand(1).reciprocal().map(|divisor| operand(0).times(&divisor)),
            _ => None,
        };
        expanded.filter(Polynomial::is_tame).unwrap_or_else(|| self.atom(Row::Value(array.clone())))
    }

    /// If `array` is a matrix whose rows are multiplied or divided by something: that matrix, and its rows' factor.
    pub fn unscaled(&mut self, array: &Array) -> Option<(Array, Polynomial)> {
        let Op::Binary(op @ (BinaryOp::Mul | BinaryOp::Div)) = self.graph.producer(array.value).op else { return None };
        let [mut matrix, mut rows] = [0, 1].map(|position| array.operand(self.graph, position));
        if op == BinaryOp::Mul && matrix.features().is_none() {
            std::mem::swap(&mut matrix, &mut rows);
        }
        let factor = rows.features().is_none().then(|| self.row(&rows))?;
        Some((matrix, if op == BinaryOp::Div { factor.reciprocal()? } else { factor }))
    }
}
