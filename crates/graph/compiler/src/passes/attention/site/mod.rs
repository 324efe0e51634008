//! Writes each exit of a trace in terms of what the fused kernels compute. A match is a [`Site`].
//!
//! A product without a cotangent, summed over the keys against a matrix, is the result of a [`Forward`] pass, times a
//! number for each row. Everything else comes from a [`Backward`] pass, in which the rows' numbers go into dO and into
//! the correction. Plain attention has one of each, and its rows' numbers are all one.

mod gradients;

use ferrox_ir::{BinaryOp, ElementType, Graph, Matrix, Op, Value};
use itertools::Itertools;

use self::gradients::Gradient;
use super::Users;
use super::algebra::Row;
use super::axes::{Array, Axis, Order, replaced};
use super::obstacle::{Reason, Result};
use super::polynomial::{Polynomial, Product};
use super::scalars::{Input, source, unconverted};
use super::trace::{Exit, ExitKind, Trace};

/// Of the matrices of zeros that stand in where a pass needs none: the fewest that the kernels take.
const FEWEST_FEATURES: usize = 8;

pub struct Site<'a> {
    pub graph: &'a Graph,
    pub trace: Trace<'a>,
    pub batch: Order,
    pub query: Axis,
    /// The kernels' one axis for the program's `keys`.
    pub key: Axis,
    pub keys: Order,
    /// The scalar that the kernels take the softmax of.
    pub logit: Value,
    /// Q and K, for each matmul of the scores. Their features are concatenated.
    pub factors: Vec<[Array; 2]>,
    /// dO and V, for each cotangent.
    pub cotangents: Vec<[Array; 2]>,
    /// The first gives the statistics.
    pub forwards: Vec<Forward>,
    pub backwards: Vec<Backward>,
    pub replacements: Vec<Replacement>,
    /// The matmuls that the kernels take over.
    pub matmuls: Vec<Value>,
}

pub struct Forward {
    /// The site's, unless the pass only finds a maximum.
    pub logit: Value,
    pub weights: Polynomial,
    /// `None` if only the statistics are wanted.
    pub values: Option<Array>,
    pub features: Axis,
    /// `None` if only a correction needs it.
    pub output: Option<Request>,
}

pub struct Backward {
    pub weights: Polynomial,
    /// dO and the factor of its rows. `None` stands for zeros, here and for V.
    pub cotangent: Option<(Array, Polynomial)>,
    pub values: Option<Array>,
    pub features: Axis,
    /// These are `None` until an output depends on them.
    pub correction: Option<Polynomial>,
    pub gradient: Option<Polynomial>,
    pub outputs: Vec<Request>,
}

#[derive(Clone, PartialEq)]
pub struct Request {
    pub output: Output,
    pub scale: f64,
    /// The type to which the program rounds it.
    pub element: ElementType,
}

#[derive(Clone, PartialEq)]
pub enum Output {
    Matrix { gradient_of: Option<Matrix>, row_axis: usize },
    ScoreSum { factor: Polynomial, kept: Order },
}

/// `result` is the sum of `addends`, reduced by `across` over the axes that it lacks.
pub struct Replacement {
    pub result: Array,
    pub addends: Vec<Addend>,
    pub across: BinaryOp,
}

pub enum Addend {
    Rows(Polynomial),
    /// That of the logits of this forward pass.
    Maximum(usize),
    Forward {
        pass: usize,
        factor: Polynomial,
    },
    /// `part` picks the features of one of the scores' matmuls.
    Backward {
        pass: usize,
        output: usize,
        part: Option<usize>,
        factor: f64,
    },
}

impl<'a> Site<'a> {
    pub fn new(graph: &'a Graph, users: &Users, mut trace: Trace<'a>) -> Result<Self> {
        let scores = graph.producer(trace.scores[0].value);
        let logit = trace.algebra.masked_logit().ok_or(Reason::NotSoftmax.at(scores))?;
        let (key, keys) = (Axis::merged(&trace.algebra.keys), trace.algebra.keys.clone());
        let factors_of = |matmul: &Array| {
            let factors = matmul.factors(graph).and_then(|factors| by_keys(factors, &keys));
            factors.ok_or(Reason::Operands.at(graph.producer(matmul.value)))
        };
        let factors: Vec<_> = trace.scores.iter().map(factors_of).try_collect()?;
        let cotangents: Vec<_> = trace.cotangents.iter().map(factors_of).try_collect()?;
        let axes = trace.scores[0].order.iter().copied().filter(|axis| !keys.contains(axis)).collect_vec();
        let exits = std::mem::take(&mut trace.exits);
        let of_keys = exits
            .iter()
            .filter_map(|exit| if let ExitKind::Matmul { matrix, .. } = &exit.kind { Some(matrix) } else { None });
        let of_keys = of_keys
            .filter(|matrix| matrix.has_any(&keys))
            .chain(factors.iter().chain(&cotangents).map(|[_, keys]| keys));
        let own_axes = axes.iter().copied().filter(|&axis| !of_keys.clone().any(|matrix| matrix.has(axis)));
        let query = own_axes.max_by_key(|axis| axis.size).unwrap_or(Axis::ONE_QUERY);
        let batch = axes.into_iter().filter(|&axis| axis != query).collect();
        let has_features = |matrix: &Array| matrix.features().is_some();
        let is_cut =
            |input: &Input| matches!(input, Input::Term { array, .. } if array.has_any(&keys) && !array.has_all(&keys));
        if !factors.iter().flatten().chain(cotangents.iter().map(|[_, values]| values)).all(has_features)
            || trace.algebra.scalars.inputs().iter().any(is_cut)
        {
            return Err(Reason::Operands.at(scores));
        }

        let matmuls = trace.scores.iter().chain(&trace.cotangents).map(|matmul| matmul.value).collect();
        let (forwards, backwards, replacements) = Default::default();
        let mut site = Self {
            graph,
            trace,
            batch,
            query,
            key,
            keys,
            logit,
            factors,
            cotangents,
            forwards,
            backwards,
            replacements,
            matmuls,
        };
        // Results come first, so that gradients find their weights. dV comes last, and joins whichever pass has its dO.
        let stage = |exit: &Exit| match &exit.kind {
            ExitKind::Matmul { products, .. } if products.iter().all(|product| product.cotangent.is_none()) => {
                if exit.result.has_any(&site.keys) { 2 } else { 0 }
            }
            _ => 1,
        };
        let stages = exits.into_iter().into_group_map_by(stage);
        for stage in 0..3 {
            stages.get(&stage).into_iter().flatten().try_for_each(|exit| site.replace(users, exit))?;
            if stage == 0 {
                site.provide_rows();
                if site.forwards.is_empty() {
                    site.forward(&Polynomial::one(), None);
                }
            }
        }
        // The same gradient may reach a sink too, and only with zeros in its place is the count of ties unused.
        let zeros = |(result, _): &(Array, _)| Replacement {
            result: result.clone(),
            addends: Vec::new(),
            across: BinaryOp::Add,
        };
        site.replacements.extend(site.trace.algebra.vanishing.iter().map(zeros));
        Ok(site)
    }

    /// The pass that has these weights and values, which is added if there is none.
    fn forward(&mut self, weights: &Polynomial, values: Option<&Array>) -> usize {
        self.find_forward(weights, values).unwrap_or_else(|| {
            let features = values.and_then(Array::features).unwrap_or(Axis::features(FEWEST_FEATURES));
            self.forwards.push(Forward {
                logit: self.logit,
                weights: weights.clone(),
                values: values.cloned(),
                features,
                output: None,
            });
            self.forwards.len() - 1
        })
    }

    /// The pass whose statistics are those of `logit`.
    fn maximum(&mut self, logit: Value) -> usize {
        self.forwards.iter().position(|pass| pass.logit == logit).unwrap_or_else(|| {
            let (weights, features) = (Polynomial::one(), Axis::features(FEWEST_FEATURES));
            self.forwards.push(Forward { logit, weights, values: None, features, output: None });
            self.forwards.len() - 1
        })
    }

    /// `order` as the kernels have it.
    pub fn merged(&self, order: &[Axis]) -> Order {
        replaced(order, &self.keys, &[self.key])
    }

    pub fn find_forward(&self, weights: &Polynomial, values: Option<&Array>) -> Option<usize> {
        self.forwards
            .iter()
            .position(|pass| pass.logit == self.logit && pass.weights == *weights && pass.values.as_ref() == values)
    }

    /// The pass whose one output is a [`Row::Mass`].
    pub fn find_mass(&self, weights: &Polynomial) -> Option<usize> {
        self.backwards.iter().position(|pass| {
            pass.cotangent.is_none()
                && pass.correction == Some(Polynomial::number(-1.0))
                && pass.outputs == [self.mass(weights)]
        })
    }

    fn mass(&self, weights: &Polynomial) -> Request {
        let kept = self.batch.iter().copied().chain([self.query]).collect();
        Request { output: Output::ScoreSum { factor: weights.clone(), kept }, scale: 1.0, element: ElementType::F32 }
    }

    /// Adds the passes that the rows need.
    fn provide_rows(&mut self) {
        for row in self.trace.algebra.rows.clone() {
            match row {
                Row::Correction { cotangent, weights } => {
                    _ = self.forward(&weights, Some(&self.cotangents[cotangent][1].clone()))
                }
                Row::Mass(weights) => {
                    let (request, one) = (self.mass(&weights), Polynomial::one());
                    let form = Gradient::without_cotangent(Product { cotangent: None, pointwise: weights, row: one });
                    self.gradient(form, request, None);
                }
                _ => {}
            }
        }
    }

    fn replace(&mut self, users: &Users, Exit { result, kind }: &Exit) -> Result<()> {
        let (mut result, mut across) = (result.clone(), BinaryOp::Add);
        let addends = match kind {
            ExitKind::Rows { polynomial, across: op } => {
                across = *op;
                vec![Addend::Rows(polynomial.clone())]
            }
            &ExitKind::Maximum(logit) => {
                across = BinaryOp::Max;
                vec![Addend::Maximum(self.maximum(logit))]
            }
            ExitKind::Sum(products) => self.score_sums(users, &result, products),
            ExitKind::Matmul { operand, products, matrix } => match self.matmul(users, &result, products, matrix) {
                Some(addends) => {
                    self.matmuls.push(result.value);
                    addends
                }
                None if self.trace.may_store(products) => {
                    result = Array::clone(operand);
                    self.score_sums(users, &result, products)
                }
                None => return Err(Reason::Operands.at(self.graph.producer(result.value))),
            },
        };
        self.replacements.push(Replacement { result, addends, across });
        Ok(())
    }

    fn score_sums(&mut self, users: &Users, result: &Array, products: &[Product]) -> Vec<Addend> {
        let (mut forms, rest) = self.gradients_in(products);
        forms.extend(rest.into_iter().map(Gradient::without_cotangent));
        let element = if forms.len() == 1 { self.destination(users, result).1 } else { ElementType::F32 };
        let addend = |form: Gradient| {
            let output = Output::ScoreSum { factor: form.gradient.clone(), kept: self.merged(&result.order) };
            let request = Request { output, scale: form.scale, element };
            self.gradient(form, request, None)
        };
        forms.into_iter().map(addend).collect()
    }

    fn matmul(&mut self, users: &Users, result: &Array, products: &[Product], matrix: &Array) -> Option<Vec<Addend>> {
        let (sums_keys, features) = (!result.has_any(&self.keys), result.features()?);
        let is_well_formed = match sums_keys {
            true => {
                matrix.has_all(&self.keys) && matrix.has(features) && (result.has(self.query) || self.query.size == 1)
            }
            false => result.has_all(&self.keys) && !matrix.has_any(&self.keys) && !result.has(self.query),
        };
        let (forms, rest) = self.gradients_in(products);
        // The gradient of scores in f32 meets a copy of Q or K in f32.
        let unwidened = self.graph.operands_of(matrix.value, &Op::Convert(ElementType::F32));
        let unwidened = unwidened.map(|operands| Array { value: operands[0], ..matrix.clone() }.origin(self.graph));
        let is_own =
            |factors: &[Array; 2]| [Some(matrix), unwidened.as_ref()].contains(&Some(&factors[usize::from(sums_keys)]));
        let part = self.factors.iter().position(is_own);
        if !is_well_formed || (part.is_none() && !forms.is_empty()) {
            return None;
        }
        let (mut addends, is_alone) = (Vec::new(), forms.len() + rest.len() == 1);
        let request = |site: &Self, gradient_of, scale| site.request(users, result, gradient_of, scale, is_alone);
        for form in forms {
            // The kernels' Q holds the part times its ratio.
            let ratio = part.filter(|_| !sums_keys).map_or(1.0, |part| self.trace.ratios[part]);
            let request = request(self, Some(if sums_keys { Matrix::Query } else { Matrix::Key }), form.scale / ratio);
            addends.push(self.gradient(form, request, part));
        }
        for Product { pointwise: weights, row, .. } in rest {
            addends.push(if sums_keys {
                let pass = self.forward(&weights, Some(matrix));
                if !(is_alone && self.replace_division(users, result, pass, &row)) {
                    let mut request = request(self, None, row.normalised().0);
                    if row.as_number().is_none() {
                        request.element = ElementType::F32;
                    }
                    self.forwards[pass].want(request);
                }
                Addend::Forward { pass, factor: row }
            } else {
                let (scale, cotangent) = self.scaled_cotangent(matrix, &row);
                let (values, correction, gradient, outputs) = Default::default();
                let pass =
                    Backward { weights, cotangent: Some(cotangent), values, features, correction, gradient, outputs };
                self.join(pass, request(self, Some(Matrix::Value), scale), None)
            });
        }
        Some(addends)
    }

    /// Where the program divides `result` by its rows' `factor`, the quotient is the pass's own output.
    fn replace_division(&mut self, users: &Users, result: &Array, pass: usize, factor: &Polynomial) -> bool {
        let (graph, before) = (self.graph, self.replacements.len());
        let is_whole = self.batch.iter().all(|&axis| result.has(axis));
        let mut pending = Vec::from_iter((is_whole && factor.as_number().is_none()).then(|| result.clone()));
        while let Some(array) = pending.pop() {
            for node in users[array.value].iter().flatten().map(|&user| graph.node(user)) {
                let Some(next) = node.results().next().map(|value| array.with(value)) else { continue };
                pending.extend(array.viewed_by(graph, node).or(unconverted(graph, next.value).map(|_| next.clone())));
                if let Some((matrix, divisor)) = self.trace.algebra.unscaled(&next)
                    && source(graph, &matrix) == *result
                    && let Some(scale) = factor.times(&divisor).as_number().filter(|&scale| scale != 0.0)
                {
                    let request = self.request(users, &next, None, scale, true);
                    self.forwards[pass].want(request);
                    let addends = vec![Addend::Forward { pass, factor: Polynomial::number(scale) }];
                    self.replacements.push(Replacement { result: next, addends, across: BinaryOp::Add });
                }
            }
        }
        self.replacements.len() > before
    }

    /// The output that suits whatever transposes and converts `result`. Only a whole sum may be rounded.
    fn request(
        &self,
        users: &Users,
        result: &Array,
        gradient_of: Option<Matrix>,
        scale: f64,
        is_alone: bool,
    ) -> Request {
        let (order, element) = self.destination(users, result);
        let mut after_rows = order.iter().skip_while(|&&axis| axis != self.query && !self.keys.contains(&axis));
        let row_axis =
            after_rows.find_map(|axis| self.batch.iter().position(|own| own == axis)).unwrap_or(self.batch.len());
        let is_whole = is_alone && self.batch.iter().all(|&axis| result.has(axis));
        Request {
            output: Output::Matrix { gradient_of, row_axis },
            scale,
            element: if is_whole { element } else { ElementType::F32 },
        }
    }

    /// The order in which the program goes on with `result`, and the type to which it first rounds it.
    fn destination(&self, users: &Users, result: &Array) -> (Order, ElementType) {
        let (graph, mut array, mut element) = (self.graph, result.clone(), self.graph.ty(result.value).element);
        while let [Some(user)] = users[array.value][..] {
            let node = graph.node(user);
            array = match (&node.op, array.viewed_by(graph, node)) {
                (_, Some(view)) => view,
                (&Op::Convert(to), _) if unconverted(graph, node.result()).is_some() => {
                    element = if element == ElementType::F32 { to } else { element };
                    array.with(node.result())
                }
                _ => break,
            };
        }
        (array.order, element)
    }
}

impl Forward {
    fn want(&mut self, request: Request) {
        self.output.get_or_insert_with(|| request.clone()).widen_for(&request);
    }
}

impl Request {
    fn is_same_matrix(&self, other: &Self) -> bool {
        matches!((&self.output, &other.output),
            (Output::Matrix { gradient_of: own, .. }, Output::Matrix { gradient_of, .. }) if own == gradient_of)
    }

    fn widen_for(&mut self, other: &Self) {
        if self.element != other.element || Polynomial::number(self.scale) != Polynomial::number(other.scale) {
            self.element = ElementType::F32;
        }
    }
}

/// The two factors, with the one that has the keys last.
fn by_keys(mut factors: [Array; 2], keys: &[Axis]) -> Option<[Array; 2]> {
    factors.sort_by_key(|factor| factor.has_any(keys));
    (!factors[0].has_any(keys) && factors[1].has_all(keys)).then_some(factors)
}
