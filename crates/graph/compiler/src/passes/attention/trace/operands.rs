//! Finds what the other operands of an op on the scores are: further scores, cotangents, rows or terms.

use cranelift_entity::EntityRef;
use ferrox_ir::{BinaryOp, ElementType, Graph, Node, NodeId, Op, UnaryOp, Value, Values};
use itertools::Itertools;

use super::super::axes::{Array, NamedFactors};
use super::super::polynomial::Polynomial;
use super::super::scalars::{Input, is_wide, source, unconverted};
use super::{Reading, Tracer};

/// How many ops of an array from outside are evaluated with the scores: those that turn booleans into numbers, so that
/// only bits are read; those that spread a row's value over its keys; and those after a cotangent's matmul.
pub const DEEPEST_INPUT: usize = 8;

impl Tracer<'_, '_> {
    /// The matmul in `addend`, and its scale over that of the scores in `scalar`, if nothing else has read either.
    pub(super) fn further_scores(&self, addend: &Array, scalar: Value) -> Option<(Array, f64)> {
        let (graph, scale) = (self.graph, self.trace.algebra.scalars.slope(scalar)?);
        let is_private = |value: &Value| self.users[*value].len() == 1;
        let (mut array, mut ratio) = (addend.clone(), 1.0 / scale);
        let mut is_eligible = self.reading != Reading::Literal && self.trace.known.keys().all(is_private);
        while is_eligible && is_private(&array.value) && !self.trace.known.contains_key(&array.value) {
            let node = graph.producer(array.value);
            let number = |position: usize| graph.splat(node.operands[position]).map(|literal| literal.f64_at(0));
            let (position, factor) = match node.op {
                Op::Dot(_) if Polynomial::number(ratio) == Polynomial::one() => return Some((array, 1.0)),
                Op::Dot(_) => return may_scale_queries(graph, node, ratio).then_some((array, ratio)),
                Op::Binary(BinaryOp::Mul) => (0..2).find_map(|side| Some((side, number(1 - side)?)))?,
                Op::Binary(BinaryOp::Div) => (0, 1.0 / number(1)?),
                Op::Convert(_) | Op::Reshape(_) => (0, 1.0),
                Op::Transpose(_) => {
                    array.order = NamedFactors::new(graph, node, 1, &array)?.order(0);
                    (0, 1.0)
                }
                _ => return None,
            };
            (array.value, ratio) = (node.operands[position], ratio * factor);
            is_eligible = is_wide(graph.ty(array.value).element);
        }
        None
    }

    /// Whether `array` is a matmul as large as the scores, or follows from one by at most `depth` elementwise ops. One
    /// that is already known, or is a bias, does not count.
    fn has_cotangent(&self, array: &Array, depth: usize) -> bool {
        let (graph, inputs) = (self.graph, self.trace.algebra.scalars.inputs());
        let is_term = |own: &Array| {
            inputs
                .iter()
                .any(|input| matches!(input, Input::Term { array, .. } if source(graph, array) == source(graph, own)))
        };
        let is_new = |array: &Array| {
            self.trace.is_whole(array) && !self.trace.known.contains_key(&array.value) && !is_term(array)
        };
        let operands = |arrays: &Vec<Array>| {
            let operands = arrays.iter().flat_map(|array| {
                let node = graph.producer(array.value);
                (0..node.operands.len())
                    .filter(|_| is_pointwise(graph, node))
                    .map(|position| array.operand(graph, position))
            });
            Some(operands.filter(is_new).unique().collect())
        };
        let mut arrays = std::iter::successors(Some(Vec::from_iter(is_new(array).then(|| array.clone()))), operands)
            .take(depth + 1)
            .flatten();
        arrays.any(|array| matches!(&graph.producer(array.value).op, Op::Dot(dot) if is_wide(dot.result)))
    }

    /// The scalar of the elementwise op that makes `array`.
    pub(super) fn applied(&mut self, array: &Array, depth: usize) -> Value {
        let (graph, node) = (self.graph, self.graph.producer(array.value));
        let mut operands = node.operands.clone();
        // A mask is turned so that it holds where the scores are kept.
        let is_known = |position: usize| self.trace.known.contains_key(&node.operands[position]);
        let is_filler = |position: usize| graph.splat(node.operands[position]).is_some();
        let is_turned = node.op == Op::Select
            && !is_known(0)
            && ((is_known(2) && !is_known(1)) || (is_filler(1) && !is_filler(2)))
            && !self.is_row(&array.operand(graph, 0));
        if is_turned {
            operands.swap(1, 2);
        }
        let scalar = |(position, value): (usize, Value)| match self.trace.known.get(&value) {
            Some((order, scalar)) if *order == array.order => *scalar,
            _ => self.outside(&array.with(value).origin(graph), is_turned && position == 0, depth),
        };
        let scalars: Values = operands.into_iter().enumerate().map(scalar).collect();
        match node.op {
            Op::Unary(UnaryOp::Exp2) => self.trace.algebra.scalars.power_of_two(scalars[0]),
            _ => self.trace.algebra.scalars.apply(&node.op, &scalars),
        }
    }

    /// An element of an array that is no function of its own score.
    fn outside(&mut self, array: &Array, negated: bool, depth: usize) -> Value {
        let (graph, element) = (self.graph, self.graph.ty(array.value).element);
        if !negated && let Some(literal) = graph.splat(array.value) {
            return self.trace.algebra.scalars.apply(&Op::Constant(literal.clone()), &[]);
        }
        if self.is_row(array) {
            return self.trace.algebra.scalars.input(Input::Row(array.clone()), element);
        }
        let has_cotangent = self.meets_softmax && self.has_cotangent(array, depth);
        if has_cotangent && matches!(graph.producer(array.value).op, Op::Dot(_)) {
            let cotangents = &mut self.trace.cotangents;
            let position = cotangents.iter().take_while(|&known| known != array).count();
            cotangents.extend((position == cotangents.len()).then(|| array.clone()));
            return self.trace.algebra.scalars.input(Input::Cotangent(position), element);
        }
        // The kernels widen a term themselves, and so read half as much.
        let is_widened = element == ElementType::F32 && unconverted(graph, array.value).is_some();
        let is_expanded = element != ElementType::Bool
            && depth > 0
            && is_pointwise(graph, graph.producer(array.value))
            && (has_cotangent
                || is_widened
                || is_made_of_booleans(graph, array, depth)
                || self.depends_on_scores(array.value));
        match is_expanded {
            true => self.applied(array, depth - 1),
            false => self.trace.algebra.scalars.input(Input::Term { array: array.clone(), negated }, element),
        }
    }

    fn is_row(&mut self, array: &Array) -> bool {
        !array.has_any(&self.trace.algebra.keys) && self.depends_on_scores(array.value)
    }

    fn depends_on_scores(&mut self, value: Value) -> bool {
        // Nothing from outside can, before the first exit.
        if self.trace.exits.first().is_none_or(|exit| value < exit.result.value) {
            return false;
        }
        while self.swept <= self.graph.producer_id(value).index() {
            let node = self.graph.node(NodeId::new(self.swept));
            if node.operands.iter().any(|&operand| self.dependents.contains(operand)) {
                self.dependents.extend(node.results().filter(|&result| !self.maxima.contains(result)));
            }
            self.swept += 1;
        }
        self.dependents.contains(value)
    }
}

/// Whether `ratio` may be moved from the result of `matmul` to its queries, which are then rounded again. That loses
/// nothing if it is a power of two, and no more than the matmul does if that rounds to its operands' type.
fn may_scale_queries(graph: &Graph, matmul: &Node, ratio: f64) -> bool {
    let element = graph.ty(matmul.operands[0]).element;
    let is_exact = ratio.abs().log2().fract() == 0.0;
    element != ElementType::F16
        && (1e-3..1e3).contains(&ratio.abs())
        && (is_exact || element == graph.ty(matmul.result()).element)
}

/// Whether a region may hold the op.
pub fn is_pointwise(graph: &Graph, node: &Node) -> bool {
    let mut values = node.operands.iter().copied().chain(node.results());
    node.op.is_elementwise()
        && !matches!(node.op, Op::Bitcast(_))
        && values.all(|value| !graph.ty(value).element.is_complex())
}

fn is_made_of_booleans(graph: &Graph, array: &Array, depth: usize) -> bool {
    let node = graph.producer(array.value);
    let is_simple = |(position, &value): (usize, &Value)| {
        graph.splat(value).is_some()
            || graph.ty(value).element == ElementType::Bool
            || is_made_of_booleans(graph, &array.operand(graph, position), depth - 1)
    };
    depth > 0 && is_pointwise(graph, node) && node.operands.iter().enumerate().all(is_simple)
}
