//! Decides whether the traced users of a matmul compute attention, and whether fusing them pays. A match is a [`Site`].

use ferrox_device_model::Target;
use ferrox_ir::{ElementType, Graph, Matrix, Op, Precision, TensorType};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::axes::{Array, Axis, Order, joined};
use super::fused::{Part, Problem, Wanted};
use super::polynomial::{Atom, Polynomial};
use super::scalars::{Term, is_wide};
use super::trace::{Ending, Trace};
use super::{Users, f16};

const MOST_TERMS: usize = 8;

pub struct Site {
    pub problem: Problem,
    pub terms: Vec<Term>,
    pub output: Wanted,
    pub gradients: Vec<Wanted>,
    pub exits: Vec<Exit>,
}

/// The axes and the matrices that have been found so far.
struct Matrices {
    batch: Order,
    query: Axis,
    key: Axis,
    matrices: FxHashMap<Matrix, Array>,
}

/// A matmul that one of the ops' outputs replaces, after any sum over the axes that it lacks.
pub struct Exit {
    pub result: Array,
    pub ty: TensorType,
    pub gradient_of: Option<Matrix>,
}

impl Site {
    pub fn new(graph: &Graph, users: &Users, trace: Trace, target: &Target) -> Option<Self> {
        let (key, logit) = trace.softmax?;
        let [queries, keys] = by_key(trace.scores.factors(graph)?, key)?;
        let own_axes = queries.order.iter().filter(|&&axis| !axis.is_features() && !keys.has(axis));
        let query = *own_axes.max_by_key(|axis| axis.size)?;
        let batch: Order = trace.scores.order.iter().copied().filter(|&axis| axis != query && axis != key).collect();
        let mut matrices = FxHashMap::from_iter([(Matrix::Query, queries), (Matrix::Key, keys)]);
        if let Some(matmul) = &trace.cotangents {
            matrices.extend([Matrix::Cotangent, Matrix::Value].into_iter().zip(by_key(matmul.factors(graph)?, key)?));
        }
        let mut site = Matrices { batch, query, key, matrices };

        let (mut element, mut multipliers) = (common_element(graph, &trace, target)?, [trace.weights.clone(), None]);
        let parts = trace.endings.iter().map(|ending| site.classify(ending, &mut multipliers));
        let parts: Vec<_> = parts.collect::<Option<_>>()?;
        if !parts.iter().map(|(gradient_of, _)| gradient_of).all_unique() {
            return None;
        }
        let [weights, gradient] =
            multipliers.map(|multiplier| trace.scalars.multiplier(&multiplier.unwrap_or_default()));
        if element == ElementType::F16 && target.has_warps() && !f16::holds_weights(&weights, &parts) {
            // TF32 has the precision of f16 and the range of f32.
            element = ElementType::F32;
        }
        // The program never rounds a result that only the correction needs, so it may lie outside the range of f16.
        let part = Part::Matrix { gradient_of: None, row_axis: site.batch.len() };
        let unrounded = if element == ElementType::F16 { ElementType::F32 } else { element };
        let mut output = Wanted { part, element: unrounded, scale: 1.0 };
        let (mut gradients, mut exits) = (Vec::new(), Vec::new());
        for (ending, (gradient_of, scale)) in trace.endings.iter().zip(parts) {
            let wanted = site.output(graph, users, &ending.result, gradient_of, element, scale);
            match gradient_of {
                Some(_) => gradients.push(wanted),
                None => output = wanted,
            }
            exits.push(Exit { result: ending.result.clone(), ty: graph.ty(ending.result.value).clone(), gradient_of });
        }
        let ((scale, logits), Matrices { batch, query, key, matrices }) = (trace.scalars.logits(logit), site);
        let terms = trace.scalars.terms.iter().map(|term| term.array.clone()).collect();
        let problem = Problem { batch, query, key, element, scale, logits, weights, gradient, matrices, terms };
        let site = Self { problem, terms: trace.scalars.terms, output, gradients, exits };
        (site.is_well_formed(graph) && site.problem.check(graph, &site.gradients, target).is_ok()).then_some(site)
    }

    /// Whether each array is there by the time of the first matmul that needs it, and has the axes that it should.
    fn is_well_formed(&self, graph: &Graph) -> bool {
        let problem = &self.problem;
        let is_ready = |array: &Array, only_for_gradients: bool| {
            let mut exits = self.exits.iter().filter(|exit| !only_for_gradients || exit.gradient_of.is_some());
            exits.all(|exit| array.value < exit.result.value)
        };
        let is_matrix = |(&matrix, array): (&Matrix, &Array)| {
            let has_only_own_length =
                [problem.query, problem.key].iter().all(|&axis| array.has(axis) == (axis == problem.length_of(matrix)));
            has_only_own_length
                && array.features() == Some(problem.features(matrix))
                && is_ready(array, matrix == Matrix::Cotangent)
        };
        let is_term = |array: &Array| is_ready(array, false) && !graph.ty(array.value).element.is_complex();
        !self.exits.is_empty()
            && problem.matrices.contains_key(&Matrix::Value)
            && problem.matrices.iter().all(is_matrix)
            && problem.terms.len() <= MOST_TERMS
            && problem.terms.iter().all(is_term)
    }
}

impl Matrices {
    /// What an ending computes, and its coefficient. All must agree on the multipliers of weights and of gradients.
    fn classify(
        &mut self,
        ending: &Ending,
        [weights, gradient]: &mut [Option<Polynomial>; 2],
    ) -> Option<(Option<Matrix>, f64)> {
        let Ending { polynomial, matrix, result, .. } = ending;
        let sums_keys = result.has(self.query);
        let (of_shares, of_corrections) =
            (polynomial.cofactor(&[Atom::Softmax]), polynomial.cofactor(&[Atom::Softmax, Atom::Correction]));
        let (expected, (scale, multiplier), known, (gradient_of, partner)) = if of_corrections.0.is_empty() {
            let parts = if sums_keys { (None, Matrix::Value) } else { (Some(Matrix::Value), Matrix::Cotangent) };
            (of_shares.times(&Polynomial::product(&[Atom::Softmax])), of_shares.normalised()?, weights, parts)
        } else {
            let weighed = weights.as_ref()?.times(&Polynomial::product(&[Atom::Softmax, Atom::Cotangent]));
            let of_logits = weighed.plus(&Polynomial::product(&[Atom::Softmax, Atom::Correction]).scaled(-1.0));
            let multiplier = of_corrections.scaled(-1.0);
            let parts = if sums_keys { (Some(Matrix::Query), Matrix::Key) } else { (Some(Matrix::Key), Matrix::Query) };
            (of_logits.times(&multiplier), multiplier.normalised()?, gradient, parts)
        };
        let agrees = polynomial.equals(&expected)
            && sums_keys != result.has(self.key)
            && (1e-30..1e30).contains(&scale.abs())
            && known.get_or_insert(multiplier.clone()).equals(&multiplier)
            && self.matrices.entry(partner).or_insert(matrix.clone()) == matrix;
        agrees.then_some((gradient_of, scale))
    }

    /// The output that suits whatever transposes and converts `result`.
    fn output(
        &self,
        graph: &Graph,
        users: &Users,
        result: &Array,
        gradient_of: Option<Matrix>,
        element: ElementType,
        scale: f64,
    ) -> Wanted {
        let (mut wanted, mut is_narrow) = (result.clone(), graph.ty(result.value).element == element);
        while let [Some(user)] = users[wanted.value][..] {
            let node = graph.node(user);
            match (&node.op, wanted.groups(graph)) {
                (Op::Transpose(permutation), Some(groups)) => {
                    wanted.order = joined(permutation.iter().map(|&axis| &groups[axis]))
                }
                (Op::Convert(to), _) => {
                    is_narrow |= *to == element && graph.ty(wanted.value).element == ElementType::F32
                }
                (Op::Reshape(_), _) => {}
                _ => break,
            }
            wanted.value = node.result();
        }
        let mut after_rows = wanted.order.iter().skip_while(|&&axis| axis != self.query && axis != self.key);
        let row_axis =
            after_rows.find_map(|axis| self.batch.iter().position(|own| own == axis)).unwrap_or(self.batch.len());
        let is_summed = !self.batch.iter().all(|&axis| result.has(axis));
        let element = if is_narrow && !is_summed { element } else { ElementType::F32 };
        Wanted { part: Part::Matrix { gradient_of, row_axis }, element, scale }
    }
}

/// The two factors, with the one that has the keys last.
fn by_key(mut factors: [Array; 2], key: Axis) -> Option<[Array; 2]> {
    factors.sort_by_key(|factor| factor.has(key));
    (!factors[0].has(key) && factors[1].has(key)).then_some(factors)
}

/// A type in which no matmul loses precision.
fn common_element(graph: &Graph, trace: &Trace, target: &Target) -> Option<ElementType> {
    let results = trace.endings.iter().map(|ending| &ending.result);
    let mut common = None;
    for matmul in [&trace.scores].into_iter().chain(&trace.cotangents).chain(results) {
        let node = graph.producer(matmul.value);
        let Op::Dot(dot) = &node.op else { return None };
        for element in node.operands.iter().map(|&operand| graph.ty(operand).element) {
            if !is_wide(element)
                || !is_wide(dot.result)
                || (target.has_warps() && element == ElementType::F32 && dot.precision != Precision::Default)
            {
                return None;
            }
            common = Some(if common.is_none_or(|common| common == element) { element } else { ElementType::F32 });
        }
    }
    common
}
