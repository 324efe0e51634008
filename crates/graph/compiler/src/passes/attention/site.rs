//! Decides whether the traced users of a matmul compute attention, and whether fusing them pays. A match is a [`Site`].

use ferrox_device_model::Target;
use ferrox_ir::{Attention, AttentionOutput, ElementType, Graph, Matrix, Op, Precision, Scale, TensorType};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::axes::{Array, Axis, Order, joined, sizes};
use super::polynomial::{Atom, Polynomial};
use super::scalars::{Term, is_wide};
use super::trace::{Ending, Trace};
use super::{Users, f16};

/// Fewer queries or keys would leave most of a tile empty, and the ordinary kernels do better.
const SHORTEST: usize = 32;
const MOST_TERMS: usize = 8;
/// A block takes about as long for a column as the ordinary kernels, on the whole device, take for this many scores.
const SCORES_PER_COLUMN: usize = 2048;
/// This many columns take as long as the launches that fusion saves.
const FREE_COLUMNS: usize = 2048;

pub struct Site {
    pub batch: Order,
    pub query: Axis,
    pub key: Axis,
    pub matrices: FxHashMap<Matrix, Array>,
    pub terms: Vec<Term>,
    /// The forward op and then those of the gradients, without their inputs.
    pub ops: Vec<Attention>,
    pub exits: Vec<Exit>,
}

/// A matmul that one of the ops' outputs replaces, after any sum over the axes that it lacks.
pub struct Exit {
    pub result: Array,
    pub ty: TensorType,
    pub output: AttentionOutput,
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
        let mut site = Self {
            batch,
            query,
            key,
            matrices,
            terms: trace.scalars.terms.clone(),
            ops: Vec::new(),
            exits: Vec::new(),
        };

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
        for (ending, (gradient_of, scale)) in trace.endings.iter().zip(parts) {
            let output = site.output(graph, users, &ending.result, gradient_of, element, scale);
            site.exits.push(Exit { result: ending.result.clone(), ty: graph.ty(ending.result.value).clone(), output });
        }
        let features = |matrix| Some(site.matrices.get(&matrix)?.features()?.size);
        let (scale, logits) = trace.scalars.logits(logit);
        let op = Attention {
            batch: sizes(&site.batch),
            queries: query.size,
            keys: key.size,
            key_features: features(Matrix::Key)?,
            value_features: features(Matrix::Value)?,
            element,
            scale: Scale(scale),
            logits,
            weights,
            gradient,
            inputs: Vec::new(),
            outputs: Vec::new(),
        };
        site.ops = site.divide(&op, target)?;
        (site.is_well_formed(graph, &op) && site.is_worthwhile(target)).then_some(site)
    }

    pub fn length_of(&self, matrix: Matrix) -> Axis {
        if matches!(matrix, Matrix::Query | Matrix::Cotangent) { self.query } else { self.key }
    }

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
    ) -> AttentionOutput {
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
        AttentionOutput { gradient_of, element, scale: Scale(scale), row_axis }
    }

    /// Shares the outputs among ops that fit the device.
    fn divide(&self, op: &Attention, target: &Target) -> Option<Vec<Attention>> {
        let with = |parts: &[Option<Matrix>]| {
            let outputs =
                parts.iter().filter_map(|&part| self.exits.iter().find(|exit| exit.output.gradient_of == part));
            Attention { outputs: outputs.map(|exit| exit.output.clone()).collect(), ..op.clone() }
        };
        let fits = |op: &Attention| {
            op.outputs.is_empty() || !target.has_warps() || ferrox_attention::attention_fits(op, target)
        };
        let mut ops =
            vec![with(&[None]), with(&[Some(Matrix::Query)]), with(&[Some(Matrix::Key), Some(Matrix::Value)])];
        if ops[0].outputs.is_empty() {
            let (scale, row_axis) = (Scale(1.0), self.batch.len());
            // The program never rounds this result, so it may lie outside the range of f16.
            let element = if op.element == ElementType::F16 { ElementType::F32 } else { op.element };
            ops[0].outputs.push(AttentionOutput { gradient_of: None, element, scale, row_axis });
        }
        if !fits(&ops[2]) {
            ops.splice(2.., [Matrix::Key, Matrix::Value].map(|matrix| with(&[Some(matrix)])));
        }
        ops.retain(|op| !op.outputs.is_empty());
        ops.iter().all(fits).then_some(ops)
    }

    /// Whether the kernels can address every array, and each is there by the time of the first matmul that needs it.
    fn is_well_formed(&self, graph: &Graph, op: &Attention) -> bool {
        let is_ready = |array: &Array, only_for_gradients: bool| {
            let mut exits = self.exits.iter().filter(|exit| !only_for_gradients || exit.output.gradient_of.is_some());
            graph.ty(array.value).count() <= i32::MAX as usize / 2 && exits.all(|exit| array.value < exit.result.value)
        };
        let is_matrix = |(&matrix, array): (&Matrix, &Array)| {
            let has_only_own_length =
                [self.query, self.key].iter().all(|&axis| array.has(axis) == (axis == self.length_of(matrix)));
            has_only_own_length
                && array.features() == Some(Axis::features(op.features(matrix)))
                && op.features(matrix).is_multiple_of(8)
                && is_ready(array, matrix == Matrix::Cotangent)
        };
        let heads: usize = op.batch.iter().product();
        let bits =
            |array: &Array| sizes(&self.batch_of(array)).iter().product::<usize>().saturating_mul(op.queries * op.keys);
        let is_term = |Term { array, .. }: &Term| {
            is_ready(array, false)
                && !graph.ty(array.value).element.is_complex()
                && bits(array) / 16 <= i32::MAX as usize
        };
        !self.exits.is_empty()
            && self.matrices.iter().all(is_matrix)
            && heads * op.queries.max(op.keys) * op.key_features.max(op.value_features) <= i32::MAX as usize / 2
            && self.terms.len() <= MOST_TERMS
            && self.terms.iter().all(is_term)
    }

    fn is_worthwhile(&self, target: &Target) -> bool {
        let scores = sizes(&self.batch).iter().product::<usize>() * self.query.size * self.key.size;
        let longest = self.ops.iter().map(|op| op.rows_and_columns()[1]).max().unwrap_or(0);
        let fills_device = !target.has_warps() || longest <= FREE_COLUMNS + scores / SCORES_PER_COLUMN;
        self.query.size.min(self.key.size) >= SHORTEST && fills_device
    }

    /// The axes of the batch along which `array` varies.
    pub fn batch_of(&self, array: &Array) -> Order {
        self.batch.iter().copied().filter(|&axis| array.has(axis)).collect()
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
