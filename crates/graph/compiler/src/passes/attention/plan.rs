//! Poses each pass of a [`Site`] as a [`Problem`], in the type that the program's matmuls allow, and asks whether
//! fusing them pays.

use ferrox_device_model::Target;
use ferrox_ir::{Builder, ElementType, Graph, Matrix, Op, Precision, TensorType, Value};
use itertools::{Itertools, chain};

use super::axes::{Array, Axis, Order, sizes};
use super::f16;
use super::fused::{Part, Problem, Refusal, Wanted};
use super::obstacle::{Reason, Result};
use super::polynomial::Polynomial;
use super::regions::{self, Logits};
use super::scalars::{Input, is_wide};
use super::site::{Output, Request, Site};

const MOST_TERMS: usize = 8;

pub struct Plan<'a> {
    pub site: Site<'a>,

    /// One for each of the site's.
    pub forwards: Vec<Pass>,
    pub backwards: Vec<Pass>,
    pub sharing: Sharing,
}

/// Whether the results of the first forward pass are [stacked](super::stacked) by one loop for another.
#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    None,
    /// They become further results of the graph.
    Exports,
    /// They are further parameters of the graph.
    Imports,
}

pub struct Pass {
    /// Its matrices have their final axes. The scores stand in for one that has yet to be put together.
    pub problem: Problem,
    /// The scalars that its terms are.
    pub terms: Vec<Value>,
    pub wanted: Vec<Wanted>,
    pub logits: Logits,
    has_stand_ins: bool,
}

impl<'a> Plan<'a> {
    pub fn new(site: Site<'a>, target: &Target) -> Result<Self> {
        let (algebra, scores) = (&site.trace.algebra, site.graph.producer(site.matmuls[0]));
        let slope = algebra.slope.ok_or(Reason::NotSoftmax.at(scores))?;
        let mut poser = Poser { site: &site, slope, element: common_element(&site, target)? };
        let (mut forwards, mut backwards) = poser.passes();
        let holds = |pass: &Pass| f16::holds_weights(&pass.problem.weights, &pass.wanted);
        let scales_rows =
            site.backwards.iter().flat_map(|pass| &pass.cotangent).any(|(_, factor)| factor.as_number().is_none());
        if poser.element == ElementType::F16
            && target.has_warps()
            && (scales_rows || !chain!(&forwards, &backwards).all(holds))
        {
            // TF32 has the precision of f16 and the range of f32.
            poser.element = ElementType::F32;
            (forwards, backwards) = poser.passes();
        }

        let plan = Self { site, forwards, backwards, sharing: Sharing::None };
        if chain!(&plan.forwards, &plan.backwards).any(|pass| pass.terms.len() > MOST_TERMS) {
            return Err(Reason::TooManyTerms.at(scores));
        }
        let graph = plan.site.graph;
        let forwards =
            plan.forwards.iter().enumerate().map(|(index, pass)| pass.check(graph, &plan.gradients_of(index), target));
        let backwards = plan.backwards.iter().map(|pass| pass.check(graph, &pass.wanted, target));
        chain!(forwards, backwards).try_collect::<_, (), _>().map_err(|_| Reason::Sizes.at(scores))?;
        Ok(plan)
    }

    pub fn scores(&self) -> Value {
        self.site.matmuls[0]
    }

    /// The axes and the type of O and of each statistic, when they are shared.
    pub fn shared_layouts(&self) -> [(Order, ElementType); 3] {
        let (site, wanted) = (&self.site, &self.forwards[0].wanted[0]);
        let rows: Order = site.batch.iter().copied().chain([site.query]).collect();
        let mut output: Order = site.batch.iter().copied().chain([site.forwards[0].features]).collect();
        output.insert(if let Part::Matrix { row_axis, .. } = wanted.part { row_axis } else { 0 }, site.query);
        [(output, wanted.element), (rows.clone(), ElementType::F32), (rows, ElementType::F32)]
    }

    /// The gradients of the matrices of a forward pass.
    pub fn gradients_of(&self, forward: usize) -> Vec<Wanted> {
        let features = self.site.forwards[forward].features;
        let own = self.site.backwards.iter().position(|pass| pass.cotangent.is_some() && pass.features == features);
        own.map_or_else(Vec::new, |pass| self.backwards[pass].wanted.clone())
    }
}

impl Pass {
    fn check(&self, graph: &Graph, gradients: &[Wanted], target: &Target) -> std::result::Result<(), Refusal> {
        if !self.has_stand_ins {
            return self.problem.check(graph, gradients, target);
        }
        // In this graph every array has its final size, and has yet to be computed.
        let (mut b, mut problem) = (Builder::new(), self.problem.clone());
        let matrices = problem.matrices.values_mut().map(|array| (self.problem.element, array));
        for (element, array) in
            matrices.chain(problem.terms.iter_mut().map(|array| (graph.ty(array.value).element, array)))
        {
            let parameter = b.parameter(TensorType::new(element, &sizes(&array.order)));
            array.value = b.op(Op::Convert(element), &[parameter]);
        }
        problem.check(&b, gradients, target)
    }
}

struct Poser<'a> {
    site: &'a Site<'a>,
    slope: f64,
    element: ElementType,
}

impl Poser<'_> {
    fn passes(&self) -> (Vec<Pass>, Vec<Pass>) {
        let (site, one) = (self.site, Polynomial::one());
        let forwards = site.forwards.iter().map(|pass| {
            // The program never rounds this result, so it may lie outside the range of f16.
            let element = if self.element == ElementType::F16 { ElementType::F32 } else { self.element };
            let unread = Request {
                output: Output::Matrix { gradient_of: None, row_axis: site.batch.len() },
                scale: 1.0,
                element,
            };
            let values = self.matrix(pass.values.iter(), site.key, pass.features);
            self.pass(
                pass.logit,
                &pass.weights,
                &one,
                &[pass.output.clone().unwrap_or(unread)],
                [(Matrix::Value, values)],
            )
        });
        let backwards = site.backwards.iter().map(|pass| {
            let values = self.matrix(pass.values.iter(), site.key, pass.features);
            let mut cotangent = self.matrix(pass.cotangent.iter().map(|(array, _)| array), site.query, pass.features);
            if pass.cotangent.as_ref().is_some_and(|(_, factor)| factor.as_number().is_none()) {
                let missing: Order = site.batch.iter().copied().filter(|&axis| !cotangent.has(axis)).collect();
                cotangent.order.insert_many(0, missing);
            }
            let matrices = [(Matrix::Value, values), (Matrix::Cotangent, cotangent)];
            self.pass(site.logit, &pass.weights, pass.gradient.as_ref().unwrap_or(&one), &pass.outputs, matrices)
        });
        (forwards.collect(), backwards.collect())
    }

    fn merged(&self, array: &Array) -> Array {
        Array { value: array.value, order: self.site.merged(&array.order) }
    }

    /// The matrix that `parts` make side by side.
    fn matrix<'p>(&self, parts: impl Iterator<Item = &'p Array>, length: Axis, features: Axis) -> Array {
        let parts = parts.map(|part| self.merged(part)).collect_vec();
        match &parts[..] {
            [only] if only.has(length) && only.has(features) => only.clone(),
            [only] if length == Axis::ONE_QUERY && only.has(features) => {
                Array { value: only.value, order: chain!([length], only.order.clone()).collect() }
            }
            _ => {
                let batch = self.site.batch.iter().copied().filter(|&axis| parts.iter().any(|part| part.has(axis)));
                Array { value: self.site.matmuls[0], order: batch.chain([length, features]).collect() }
            }
        }
    }

    fn pass(
        &self,
        logit: Value,
        weights: &Polynomial,
        gradient: &Polynomial,
        requests: &[Request],
        matrices: impl IntoIterator<Item = (Matrix, Array)>,
    ) -> Pass {
        let (site, scalars) = (self.site, &self.site.trace.algebra.scalars);
        let factors = requests.iter().filter_map(|request| {
            if let Output::ScoreSum { factor, .. } = &request.output { Some(factor) } else { None }
        });
        let terms =
            scalars.parameters_of(chain!([weights, gradient], factors).flat_map(Polynomial::scalars).chain([logit]));
        let multiplier = |polynomial| regions::multiplier(scalars, &terms, polynomial);
        let wanted = requests.iter().map(|Request { output, scale, element }| Wanted {
            part: match output {
                &Output::Matrix { gradient_of, row_axis } => Part::Matrix { gradient_of, row_axis },
                Output::ScoreSum { factor, kept } => Part::ScoreSum { factor: multiplier(factor), kept: kept.clone() },
            },
            element: if *element == self.element { self.element } else { ElementType::F32 },
            scale: *scale,
        });
        let features = site.factors.iter().filter_map(|[queries, _]| queries.features()).map(|axis| axis.size).sum();
        let factor = |side: usize, length| {
            self.matrix(site.factors.iter().map(|pair| &pair[side]), length, Axis::features(features))
        };
        let term = |&term: &Value| match scalars.as_input(term) {
            Some(Input::Term { array, .. }) => self.merged(array),
            _ => unreachable!("a factor reads only terms"),
        };
        let logits = regions::logits(scalars, &terms, logit);
        let problem = Problem {
            batch: site.batch.clone(),
            query: site.query,
            key: site.key,
            element: self.element,
            scale: logits.scale * self.slope,
            logits: logits.region.clone(),
            weights: multiplier(weights),
            gradient: multiplier(gradient),
            matrices: chain!([(Matrix::Query, factor(0, site.query)), (Matrix::Key, factor(1, site.key))], matrices)
                .collect(),
            terms: terms.iter().map(term).collect(),
        };
        let is_stand_in = |array: &Array| {
            array.value == site.matmuls[0] || site.graph.ty(array.value).count() != sizes(&array.order).iter().product()
        };
        let has_stand_ins = problem.matrices.values().any(is_stand_in);
        Pass { wanted: wanted.collect(), problem, terms, logits, has_stand_ins }
    }
}

/// A type in which no matmul loses precision.
fn common_element(site: &Site, target: &Target) -> Result<ElementType> {
    let mut elements = Vec::new();
    for node in site.matmuls.iter().map(|&matmul| site.graph.producer(matmul)) {
        let Op::Dot(dot) = &node.op else { unreachable!("the kernels take over only matmuls") };
        for element in node.operands.iter().map(|&operand| site.graph.ty(operand).element) {
            let is_rounded = target.has_warps() && element == ElementType::F32;
            if !is_wide(element) || !is_wide(dot.result) || (is_rounded && dot.precision != Precision::Default) {
                return Err(Reason::Precision.at(node));
            }
            elements.push(element);
        }
    }
    Ok(elements.into_iter().all_equal_value().unwrap_or(ElementType::F32))
}
