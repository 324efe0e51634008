//! Builds the replacements of a [`Plan`]: its passes, and the ordinary ops on rows around them.
//!
//! A row whose logits are all minus infinity is **empty**. Its softmax is NaN, but a program that guards its maximum or
//! its sum gets zeros there. So every number that is computed for an empty row is zero, and so is the softmax where it
//! is multiplied by such a number.

use ferrox_device_model::Target;
use ferrox_ir::formula::formula;
use ferrox_ir::{
    BinaryOp, Builder, Dims, Direction, ElementType, Literal, Matrix, Op, TensorType, UnaryOp, Value, Values,
};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::algebra::Row;
use super::axes::{Array, Axis, Order, replaced, sizes};
use super::fused::{Problem, Statistics};
use super::plan::{Pass, Plan, Sharing};
use super::polynomial::{Atom, Polynomial};
use super::scalars::{Input, unconverted};
use super::site::{Addend, Replacement};

/// The error is a value of the old graph that must be built first.
pub type Pending<T> = Result<T, Value>;

/// The passes of one plan that have been built so far.
#[derive(Default)]
pub struct Built {
    forwards: FxHashMap<usize, (Array, Statistics)>,
    backwards: FxHashMap<usize, Vec<Array>>,
}

impl Built {
    /// What a plan starts with. If it imports, that takes new parameters of `b`.
    pub fn new(b: &mut Builder, plan: &Plan) -> Self {
        let mut built = Self::default();
        if plan.sharing == Sharing::Imports {
            let parameter = |(order, element): (Order, _)| Array {
                value: b.parameter(TensorType::new(element, &sizes(&order))),
                order,
            };
            let [output, row_max, log_sum] = plan.shared_layouts().map(parameter);
            built.forwards.insert(0, (output, Statistics { row_max, log_sum }));
        }
        built
    }
}

pub struct Emitter<'a> {
    pub b: &'a mut Builder,
    pub plan: &'a Plan<'a>,
    pub built: &'a mut Built,
    /// Gives the new graph's value for one of the old.
    pub translate: &'a dyn Fn(Value) -> Pending<Value>,
    pub target: &'a Target,
}

impl Emitter<'_> {
    pub fn replacement(&mut self, Replacement { result, addends, across }: &Replacement) -> Pending<Value> {
        let (ty, mut total) = (self.plan.site.graph.ty(result.value), None);
        for addend in addends {
            let mut array = self.addend(addend)?;
            array.order = replaced(&array.order, &[self.plan.site.key], &self.plan.site.keys);
            let reduced: Dims = array.order.iter().positions(|&axis| !result.has(axis) && axis.size > 1).collect();
            if !reduced.is_empty() {
                let separate = array.spread(self.b, &array.order);
                array.value = self.b.reduce(*across, separate, &reduced);
            }
            array.order.retain(|axis| result.has(*axis));
            // A result is narrowed first and widened last, next to any convert of the program's that undoes that.
            if addends.len() > 1 || ty.element != ElementType::F32 {
                array.value =
                    self.b.convert(array.value, if addends.len() > 1 { ElementType::F32 } else { ty.element });
            }
            let arranged = array.spread(self.b, &result.order);
            total = Some(total.map_or(arranged, |total| self.b.add(total, arranged)));
        }
        let total = total.unwrap_or_else(|| self.b.filled(Literal::scalar(ty.element, 0.0), &ty.dims));
        let total = self.b.reshape(total, &ty.dims);
        Ok(self.b.convert(total, ty.element))
    }

    /// The further results of a plan that exports.
    pub fn exports(&mut self) -> Pending<Values> {
        let (output, Statistics { row_max, log_sum }) = self.forward(0)?;
        let export = |(array, (order, element)): (Array, (Order, _))| {
            let spread = array.spread(self.b, &order);
            self.b.convert(spread, element)
        };
        Ok([output, row_max, log_sum].into_iter().zip(self.plan.shared_layouts()).map(export).collect())
    }

    fn addend(&mut self, addend: &Addend) -> Pending<Array> {
        match *addend {
            Addend::Rows(ref polynomial) => {
                // Only the maximum of an empty row is not zero.
                let is_maximum = |row| matches!(self.row_at(row), &Row::AtMaximum(value) if self.reads_score(value));
                let is_maximum = matches!(polynomial.atoms().exactly_one(), Ok(Atom::Row(row)) if is_maximum(row));
                let value = if is_maximum { self.sum_of_rows(polynomial)? } else { self.rows(polynomial)? };
                Ok(self.of_rows(value))
            }
            Addend::Maximum(pass) => {
                self.maximum(pass, self.plan.site.forwards[pass].logit).map(|value| self.of_rows(value))
            }
            Addend::Forward { pass, ref factor } => {
                let factor = factor.scaled(1.0 / self.plan.forwards[pass].wanted[0].scale);
                let output = self.forward(pass)?.0;
                self.scaled(&output, &factor, &output.order)
            }
            Addend::Backward { pass, output, part, factor } => {
                let (mut array, factors) = (self.backward(pass)?[output].clone(), &self.plan.site.factors);
                if let Some(part) = part.filter(|_| factors.len() > 1) {
                    let features = |[queries, _]: &[Array; 2]| queries.features().map_or(0, |axis| axis.size);
                    let (start, size) = (factors[..part].iter().map(features).sum(), features(&factors[part]));
                    let (separate, last) = (array.spread(self.b, &array.order), array.order.len() - 1);
                    array.value = self.b.slice_axis(separate, last, start, start + size);
                    array.order[last] = Axis::features(size);
                }
                self.scaled(&array, &Polynomial::number(factor), &array.order)
            }
        }
    }

    fn forward(&mut self, index: usize) -> Pending<(Array, Statistics)> {
        if !self.built.forwards.contains_key(&index) {
            let (plan, pass) = (self.plan, &self.plan.forwards[index]);
            let problem = self.problem(pass, plan.site.forwards[index].values.as_ref())?;
            let results = problem.forward(self.b, &pass.wanted[0], &plan.gradients_of(index), self.target);
            self.built.forwards.insert(index, results);
        }
        Ok(self.built.forwards[&index].clone())
    }

    fn backward(&mut self, index: usize) -> Pending<&[Array]> {
        if !self.built.backwards.contains_key(&index) {
            let (own, pass) = (&self.plan.site.backwards[index], &self.plan.backwards[index]);
            let (mut problem, mut statistics) = (self.problem(pass, own.values.as_ref())?, self.forward(0)?.1);
            let order = &pass.problem.matrices[&Matrix::Cotangent].order;
            let mut cotangent = self.matrix(own.cotangent.iter().map(|(array, _)| array), &[], order)?;
            if let Some((_, factor)) = &own.cotangent {
                cotangent = self.scaled(&cotangent, factor, order)?;
                cotangent.value = self.b.convert(cotangent.value, problem.element);
            }
            problem.matrices.insert(Matrix::Cotangent, cotangent);
            let correction = own.correction.clone().unwrap_or_default();
            let is_plain = |atom| matches!(atom, Atom::Row(row) if matches!(self.row_at(row), Row::Correction { .. }));
            let is_plain = own.cotangent.as_ref().is_some_and(|(_, factor)| factor.as_number().is_some())
                && correction.atoms().all(is_plain);
            let correction = if is_plain { self.sum_of_rows(&correction)? } else { self.rows(&correction)? };
            if !is_plain {
                for array in [&mut statistics.row_max, &mut statistics.log_sum] {
                    let value = array.spread(self.b, &self.row_order());
                    let value = self.zero_if_empty(self.of_rows(value))?;
                    *array = self.of_rows(value);
                }
            }
            let correction = self.of_rows(correction);
            let results = problem.gradients(self.b, &statistics, &correction, &pass.wanted, self.target);
            self.built.backwards.insert(index, results);
        }
        Ok(&self.built.backwards[&index])
    }

    /// The pass's problem in the new graph, without dO.
    fn problem(&mut self, pass: &Pass, values: Option<&Array>) -> Pending<Problem> {
        let (site, mut problem) = (&self.plan.site, pass.problem.clone());
        problem.terms = pass.terms.iter().map(|&term| self.input(term)).try_collect()?;
        let factors = |side: usize| site.factors.iter().map(|pair| &pair[side]).collect_vec();
        let matrices =
            [(Matrix::Query, factors(0)), (Matrix::Key, factors(1)), (Matrix::Value, Vec::from_iter(values))];
        problem.matrices.clear();
        for (matrix, parts) in matrices {
            let ratios = if matrix == Matrix::Query { &site.trace.ratios[..] } else { &[] };
            let array = self.matrix(parts.into_iter(), ratios, &pass.problem.matrices[&matrix].order)?;
            problem.matrices.insert(matrix, array);
        }
        Ok(problem)
    }

    /// The array of `order` that has the features of all `parts`, times any `ratios`, or zeros if there are none.
    fn matrix<'p>(&mut self, parts: impl Iterator<Item = &'p Array>, ratios: &[f64], order: &Order) -> Pending<Array> {
        let mut parts: Vec<Array> = parts.map(|part| self.translated(part)).try_collect()?;
        for (part, &ratio) in parts.iter_mut().zip(ratios) {
            *part = self.scaled(part, &Polynomial::number(ratio), &part.order)?;
        }
        let element = self.plan.forwards[0].problem.element;
        let value = match &parts[..] {
            [] => self.b.filled(Literal::scalar(element, 0.0), &sizes(order)),
            [only] if only.order.iter().eq(order.iter().filter(|axis| axis.size > 1)) => only.value,
            [only] => only.spread(self.b, order),
            parts => {
                let piece = |part: &Array| {
                    let own = order.iter().map(|&axis| part.features().filter(|_| axis.is_features()).unwrap_or(axis));
                    let spread = part.spread(self.b, &own.collect_vec());
                    self.b.convert(spread, element)
                };
                let pieces = parts.iter().map(piece).collect_vec();
                self.b.concatenate(&pieces, order.len() - 1)
            }
        };
        Ok(Array { value, order: order.clone() })
    }

    /// `matrix` with each row multiplied by `factor`. Unless that is one, it comes in f32 and has the axes `order`.
    fn scaled(&mut self, matrix: &Array, factor: &Polynomial, order: &Order) -> Pending<Array> {
        if *factor == Polynomial::one() {
            return Ok(matrix.clone());
        }
        let spread = matrix.spread(self.b, order);
        let wide = self.b.convert(spread, ElementType::F32);
        let value = match factor.as_number() {
            Some(number) => self.b.binary_with(BinaryOp::Mul, wide, number),
            None => {
                let rows = self.rows(factor)?;
                let rows = self.of_rows(rows).spread(self.b, order);
                let value = self.b.mul(wide, rows);
                self.zero_if_empty(Array { value, order: order.clone() })?
            }
        };
        Ok(Array { value, order: order.clone() })
    }

    /// The array in the new graph, with one axis for its keys.
    fn translated(&mut self, array: &Array) -> Pending<Array> {
        let (site, array) = (&self.plan.site, array.with((self.translate)(array.value)?));
        let order = site.merged(&array.order);
        if order == array.order {
            return Ok(array);
        }
        let together = array.spread(self.b, &replaced(&order, &[site.key], &site.keys));
        Ok(Array { value: self.b.reshape(together, &sizes(&order)), order })
    }

    /// The array that a term or a row of the scalars stands for.
    fn input(&mut self, scalar: Value) -> Pending<Array> {
        match self.plan.site.trace.algebra.scalars.as_input(scalar) {
            Some(Input::Term { array, negated: true }) => {
                let array = self.translated(array)?;
                Ok(array.with(self.b.unary(UnaryOp::Not, array.value)))
            }
            Some(Input::Term { array, .. } | Input::Row(array)) => self.translated(array),
            _ => unreachable!("no region or row reads a cotangent"),
        }
    }

    fn row_order(&self) -> Order {
        self.plan.site.batch.iter().copied().chain([self.plan.site.query]).collect()
    }

    fn of_rows(&self, value: Value) -> Array {
        Array { value, order: self.row_order() }
    }

    fn row_at(&self, position: usize) -> &Row {
        &self.plan.site.trace.algebra.rows[position]
    }

    fn reads_score(&self, scalar: Value) -> bool {
        self.plan.site.trace.algebra.scalars.reads(scalar).score
    }

    /// The row maxima and the logarithms of the sums, and which rows are empty.
    fn statistics(&mut self, pass: usize) -> Pending<[Value; 3]> {
        let (Statistics { row_max, log_sum }, order) = (self.forward(pass)?.1, self.row_order());
        let [row_max, log_sum] = [row_max, log_sum].map(|array| array.spread(self.b, &order));
        let is_empty =
            formula(self.b, [row_max, log_sum], |[max, log_sum]| max.le(f64::from(f32::MIN)) & !log_sum.is_finite());
        Ok([row_max, log_sum, is_empty])
    }

    fn zero_if_empty(&mut self, array: Array) -> Pending<Value> {
        let [.., is_empty] = self.statistics(0)?;
        let (is_empty, zeros) = (self.of_rows(is_empty).spread(self.b, &array.order), self.b.like(array.value, 0.0));
        Ok(self.b.select(is_empty, zeros, array.value))
    }

    /// A polynomial of rows, in f32.
    fn rows(&mut self, polynomial: &Polynomial) -> Pending<Value> {
        let sum = self.sum_of_rows(polynomial)?;
        self.zero_if_empty(self.of_rows(sum))
    }

    fn sum_of_rows(&mut self, polynomial: &Polynomial) -> Pending<Value> {
        let (dims, mut sum) = (sizes(&self.row_order()), None);
        for (monomial, &coefficient) in &polynomial.0 {
            let (mut factors, mut conditions) = ([Vec::new(), Vec::new()], Vec::new());
            for (&atom, &power) in monomial {
                let Atom::Row(position) = atom else { unreachable!("{atom:?} is not of a row") };
                let value = self.row(position)?;
                match self.row_at(position) {
                    Row::Condition(_) => conditions.push(value),
                    row => {
                        // All that is divided by a mass of zero has been gated out.
                        if matches!(row, Row::Mass(_)) && power < 0 {
                            conditions.push(self.b.compare_with(Direction::Ne, value, 0.0));
                        }
                        factors[usize::from(power < 0)]
                            .extend(std::iter::repeat_n(value, power.unsigned_abs() as usize));
                    }
                }
            }
            // Multiplying and dividing by turns keeps the product in range.
            let [numerators, divisors] = factors;
            let steps = numerators
                .into_iter()
                .map(|value| (BinaryOp::Mul, value))
                .interleave(divisors.into_iter().map(|value| (BinaryOp::Div, value)));
            let [start, zeros] =
                [coefficient, 0.0].map(|number| self.b.filled(Literal::scalar(ElementType::F32, number), &dims));
            let product = steps.fold(start, |product, (op, value)| self.b.binary(op, product, value));
            let product = conditions.into_iter().fold(product, |product, holds| self.b.select(holds, product, zeros));
            sum = Some(sum.map_or(product, |sum| self.b.add(sum, product)));
        }
        Ok(sum.unwrap_or_else(|| self.b.filled(Literal::scalar(ElementType::F32, 0.0), &dims)))
    }

    fn row(&mut self, position: usize) -> Pending<Value> {
        let (plan, site, order) = (self.plan, &self.plan.site, self.row_order());
        let value = match &site.trace.algebra.rows[position] {
            Row::Value(array) => self.translated(array)?.spread(self.b, &order),
            Row::Sum => {
                let [_, log_sum, _] = self.statistics(0)?;
                self.b.unary(UnaryOp::Exp2, log_sum)
            }
            &Row::Condition(scalar) => return self.at_maximum(scalar),
            &Row::AtMaximum(scalar) => self.at_maximum(scalar)?,
            &Row::Peak(scalar) => {
                let exponent = self.at_maximum(scalar)?;
                let exponent = self.b.convert(exponent, ElementType::F32);
                self.b.unary(UnaryOp::Exp, exponent)
            }
            Row::Mass(weights) => {
                let mass = self.backward(site.find_mass(weights).expect("each mass has a pass"))?[0].clone();
                mass.spread(self.b, &order)
            }
            Row::Correction { cotangent, weights } => {
                let [cotangent, values] = &site.cotangents[*cotangent];
                let index = site.find_forward(weights, Some(values)).expect("each correction has a pass");
                let (output, pass) = (self.forward(index)?.0, &plan.forwards[index]);
                let mut problem = pass.problem.clone();
                problem.matrices.insert(Matrix::Cotangent, self.translated(cotangent)?);
                problem.correction(self.b, &output, pass.wanted[0].scale, self.target).spread(self.b, &order)
            }
        };
        Ok(self.b.convert(value, ElementType::F32))
    }

    /// Applies the program's own ops, in its own types, to the greatest logit. Its shifts then cancel that exactly,
    /// even if it is a filler near the end of the type's range.
    fn at_maximum(&mut self, scalar: Value) -> Pending<Value> {
        let (algebra, order) = (&self.plan.site.trace.algebra, self.row_order());
        let (scalars, node) = (&algebra.scalars, algebra.scalars.b.producer(scalar));
        if algebra.is_logit(scalar) {
            let maximum = self.maximum(0, algebra.logit.unwrap_or(scalar))?;
            return Ok(self.b.convert(maximum, scalars.b.element(scalar)));
        }
        Ok(match &node.op {
            Op::Constant(literal) => self.b.filled(literal.clone(), &sizes(&order)),
            Op::Parameter(..) => self.input(scalar)?.spread(self.b, &order),
            // A mask of the exponent has become a gate.
            Op::Select if self.reads_score(scalar) => self.at_maximum(node.operands[1])?,
            op => {
                let operands: Values = node.operands.iter().map(|&operand| self.at_maximum(operand)).try_collect()?;
                self.b.op(op.clone(), &operands)
            }
        })
    }

    /// The greatest of each row of a forward pass's logits, rounded as `logit` is.
    fn maximum(&mut self, pass: usize, logit: Value) -> Pending<Value> {
        let (scalars, logits) = (&self.plan.site.trace.algebra.scalars, &self.plan.forwards[pass].logits);
        let unrounded = match unconverted(&scalars.b, logit) {
            Some(operand) => self.maximum(pass, operand)?,
            None => {
                let [row_max, _, is_empty] = self.statistics(pass)?;
                formula(self.b, [row_max, is_empty], |[held, is_empty]| {
                    let filled = logits.fillers.iter().fold(held * logits.scale, |maximum, &(filler, logit)| {
                        held.eq(f64::from(filler)).select(held.like(logit), maximum)
                    });
                    is_empty.select(held.like(f64::NEG_INFINITY), filled)
                })
            }
        };
        Ok(self.b.convert(unrounded, scalars.b.element(logit)))
    }
}
