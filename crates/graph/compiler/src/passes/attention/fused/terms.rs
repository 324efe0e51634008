//! Moves the ops that compute a mask or a bias into the regions, so that only what they start from is stored.
//!
//! A causal mask then reads nothing but the two indices, a mask of packed sequences reads their ids, and ALiBi reads one
//! slope for each head.

use ferrox_ir::{BinaryOp, Builder, ElementType, Graph, Literal, Op, Region, TensorType, UnaryOp, Value, Values};
use itertools::Itertools;

use super::super::axes::{Array, Axis, Order, sizes};
use super::diagonals::is_constant_along_diagonals;
use super::{Part, Task};

/// The most ops that are evaluated with each score for one term. With more, or with dearer ones, reading it is cheaper.
const MOST_OPS: usize = 16;
/// From this many pairs of a query and a key on, a stored term would not stay in a cache, and would soon outgrow the
/// matrices. It is then computed even by slower ops, and by more of them.
pub const FEWEST_UNSTORED: usize = 1 << 22;
const MOST_OPS_OF_UNSTORED: usize = 64;

/// A boolean term of the logits, and the value at which it leaves a score alone.
#[derive(Clone, Copy)]
pub struct Mask {
    pub term: usize,
    pub open: bool,
}

/// Scalar ops that give each old term from new ones.
struct Recipes<'a> {
    graph: &'a mut Builder,
    b: Builder,
    /// The new terms, and whether each is read only by masks.
    leaves: Vec<(Array, bool)>,
    keeps_booleans: bool,
    /// The queries and the keys.
    lengths: [Axis; 2],
}

/// Expands the terms that are numbers, as far as any booleans that they are made of.
pub fn expand_biases(b: &mut Builder, task: &mut Task) {
    Recipes::new(b, task, true).expand(task, &[]);
}

/// Expands all terms, and gives for each new one whether only `masks` read it. If there are any of those, the regions
/// take one more argument than there are terms: whether all of them are known to be open.
pub fn expand(b: &mut Builder, task: &mut Task, masks: &[Mask]) -> Vec<bool> {
    Recipes::new(b, task, false).expand(task, masks)
}

/// The masks among the terms of `logits`. A wrong guess at which value is open would cost only time.
pub fn masks(logits: &Graph) -> Vec<Mask> {
    let (uses, parameters) = (logits.use_counts(), logits.parameters());
    let element = |parameter: Value| logits.ty(parameter).element;
    let is_mask = |&parameter: &Value| element(parameter) == ElementType::Bool && uses[parameter] > 0;
    let mut arguments = parameters.iter().map(|own| Literal::integer(element(*own), is_mask(own).into())).collect_vec();
    let logit = |arguments: &[Literal]| ferrox_interp::evaluate(logits, arguments).ok().map(|own| own[0].f64_at(0));
    let mask = |position: usize| {
        let if_true = logit(&arguments);
        arguments[position] = Literal::integer(ElementType::Bool, 0);
        let open = logit(&arguments) <= if_true;
        arguments[position] = Literal::integer(ElementType::Bool, open.into());
        Mask { term: position - 2, open }
    };
    parameters.iter().positions(is_mask).map(mask).collect()
}

impl<'a> Recipes<'a> {
    fn new(graph: &'a mut Builder, Task { problem, .. }: &Task, keeps_booleans: bool) -> Self {
        Self { graph, b: Builder::new(), leaves: Vec::new(), keeps_booleans, lengths: [problem.query, problem.key] }
    }

    fn is_unstored(&self, array: &Array) -> bool {
        self.lengths.iter().all(|&axis| array.has(axis))
            && sizes(&self.lengths).iter().product::<usize>() >= FEWEST_UNSTORED
    }

    fn expand(mut self, task: &mut Task, masks: &[Mask]) -> Vec<bool> {
        let recipe = |(term, array): (usize, &Array)| self.recipe(array, masks.iter().any(|mask| mask.term == term));
        let mut terms = task.problem.terms.iter().enumerate().map(recipe).collect_vec();
        if !masks.is_empty() {
            let is_unmasked = self.b.parameter(TensorType::scalar(ElementType::Bool));
            for &Mask { term, open } in masks {
                let open = self.b.constant(Literal::integer(ElementType::Bool, open.into()));
                terms[term] = self.b.select(is_unmasked, open, terms[term]);
            }
        }
        let (recipes, problem) = (self.b.finish(&terms), &mut task.problem);
        let factors = task.wanted.iter_mut().filter_map(|wanted| match &mut wanted.part {
            Part::ScoreSum { factor, .. } => Some(factor),
            Part::Matrix { .. } => None,
        });
        for region in [&mut problem.logits, &mut problem.weights, &mut problem.gradient].into_iter().chain(factors) {
            let types = [region.types(&region.parameters()[..2]), recipes.types(recipes.parameters())].concat();
            let (mut b, parameters) = Builder::with_parameters(types);
            let terms = b.inline(&recipes, &parameters[2..]);
            let results = b.inline(region, &[&parameters[..2], &terms[..]].concat());
            *region = Region::from(b.finish(&results));
        }
        let is_of_mask;
        (problem.terms, is_of_mask) = self.leaves.into_iter().unzip();
        is_of_mask
    }

    fn recipe(&mut self, array: &Array, is_of_mask: bool) -> Value {
        let array = array.origin(self.graph);
        let (node, element) = (self.graph.producer(array.value).clone(), self.graph.element(array.value));
        if let Some(literal) = self.graph.splat(array.value) {
            return self.b.constant(literal.clone());
        }
        if let Some(order) = counted_axes(self.graph, &array) {
            let value = self.graph.iota(ElementType::I32, &[sizes(&order).iter().product()], 0);
            let index = self.leaf(Array { value, order }, is_of_mask);
            return self.b.convert(index, element);
        }
        // A dear function of the distance alone is better evaluated once for each diagonal.
        let any_op = self.is_unstored(&array)
            && (is_of_mask
                || element == ElementType::Bool
                || !is_constant_along_diagonals(self.graph, &array, self.lengths));
        if self.ops(&array, any_op, &mut if any_op { MOST_OPS_OF_UNSTORED } else { MOST_OPS }).is_none() {
            return self.leaf(array, is_of_mask);
        }
        let operand = |&value| self.recipe(&Array { value, ..array.clone() }, is_of_mask);
        let operands: Values = node.operands.iter().map(operand).collect();
        self.b.op(node.op, &operands)
    }

    fn leaf(&mut self, array: Array, is_of_mask: bool) -> Value {
        if let Some(position) = self.leaves.iter().position(|(known, _)| *known == array) {
            self.leaves[position].1 &= is_of_mask;
            return self.b.parameters()[position];
        }
        let ty = TensorType::scalar(self.graph.element(array.value));
        self.leaves.push((array, is_of_mask));
        self.b.parameter(ty)
    }

    /// Takes from `budget` the ops that compute `array` from indices and smaller arrays. `None` if there are too
    /// many, or unless `any_op` holds if one is not cheap.
    fn ops(&self, array: &Array, any_op: bool, budget: &mut usize) -> Option<()> {
        let (node, element) = (self.graph.producer(array.value), self.graph.element(array.value));
        let is_kept = self.keeps_booleans && element == ElementType::Bool;
        let is_plain = node.op.is_elementwise() && !matches!(node.op, Op::Bitcast(_)) && !element.is_complex();
        let is_allowed = is_cheap(&node.op) || is_plain && any_op;
        *budget = budget.checked_sub(1).filter(|_| is_allowed && !is_kept && !array.order.is_empty())?;
        node.operands.iter().try_for_each(|&value| {
            let operand = Array { value, ..array.clone() }.origin(self.graph);
            let is_leaf = operand.order.len() < array.order.len()
                || matches!(node.op, Op::Convert(_)) && self.graph.element(value).bits() < element.bits()
                || self.graph.splat(value).is_some()
                || counted_axes(self.graph, &operand).is_some()
                || self.keeps_booleans && self.graph.element(value) == ElementType::Bool;
            if is_leaf { Some(()) } else { self.ops(&operand, any_op, budget) }
        })
    }
}

/// If `array` is an iota, the axes along which it counts.
pub fn counted_axes(graph: &Graph, array: &Array) -> Option<Order> {
    let Op::Iota { axis, .. } = graph.producer(array.value).op else { return None };
    Some(array.groups(graph)?[axis].clone())
}

/// Whether it takes an instruction or two.
fn is_cheap(op: &Op) -> bool {
    use BinaryOp::{Add, And, Max, Min, Mul, Or, Sub, Xor};
    matches!(
        op,
        Op::Compare { .. }
            | Op::Select
            | Op::Convert(_)
            | Op::Unary(UnaryOp::Not | UnaryOp::Neg | UnaryOp::Abs)
            | Op::Binary(Add | Sub | Mul | Min | Max | And | Or | Xor)
    )
}
