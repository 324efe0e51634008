//! Follows a matmul's users, and theirs, as long as they are as large as it is, and writes each as a function of one
//! score. The ops that end those paths are the [`Exit`]s, which fused attention must replace.

mod operands;

use std::collections::BTreeSet;

use cranelift_entity::{EntityRef, EntitySet};
use ferrox_ir::{BinaryOp, Graph, Monoid, Node, NodeId, Op, Value};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use self::operands::{DEEPEST_INPUT, is_pointwise};
use super::Users;
use super::algebra::Algebra;
use super::axes::{Array, Axis, NamedFactors, Order, cut};
use super::obstacle::{Reason, Result};
use super::polynomial::{Atom, Polynomial, Product};
use super::scalars::{Input, is_wide};

/// Bounds on the work for each matmul, which no attention comes near.
const MOST_VALUES: usize = 256;

const MOST_AXES: usize = 16;

pub struct Trace<'a> {
    /// The matmuls whose sum is the scores, and the factor of each.
    pub scores: Vec<Array>,
    pub ratios: Vec<f64>,
    /// The matmuls that [`Input::Cotangent`] stands for.
    pub cotangents: Vec<Array>,
    pub algebra: Algebra<'a>,
    pub exits: Vec<Exit>,
    /// The order of each value that is as large as the scores, and its scalar.
    pub known: FxHashMap<Value, (Order, Value)>,
    /// The gates of each monomial that an exit sums.
    gates: Vec<Vec<Value>>,
}

/// A value that is computed from whole rows of scores. It is summed over any axis of theirs that it lacks.
pub struct Exit {
    pub result: Array,
    pub kind: ExitKind,
}

pub enum ExitKind {
    /// A polynomial of rows. `across` combines those that share an element of the result.
    Rows { polynomial: Polynomial, across: BinaryOp },
    /// The greatest of this scalar, which [need not be the logit](Reading::MaximaApart).
    Maximum(Value),
    /// The products themselves.
    Sum(Vec<Product>),
    /// A matmul of `operand`, which is the sum of `products`, and a matrix from outside.
    Matmul { operand: Box<Array>, products: Vec<Product>, matrix: Array },
}

/// One way to read a matmul's users as attention.
#[derive(Clone, Copy, PartialEq)]
pub enum Reading {
    /// Matmuls that are added to it are part of the scores, and an axis that a reshape cuts is two.
    Free,
    Literal,
    /// Freely, but each maximum takes a pass of its own, and is then a term like any other. That serves where the
    /// exponent is not the maximum's operand less a shift, as in `exp((s - max(s)) / temperature)`.
    MaximaApart,
}

struct Tracer<'a, 'u> {
    graph: &'a Graph,
    users: &'u Users,
    reading: Reading,
    trace: Trace<'a>,
    /// Taken in the graph's order, so that a node comes after all of its operands.
    waiting: BTreeSet<NodeId>,
    /// The axis that a reshape has cut, and the size of its major part.
    cut: Option<(Axis, usize)>,
    /// The values that depend on the scores, among those of the first `swept` nodes.
    dependents: EntitySet<Value>,
    swept: usize,
    /// The maxima that are taken apart, which do not count as dependent.
    maxima: EntitySet<Value>,
    /// Whether the op being visited reads the softmax. A matmul as large as the scores is then a cotangent, not a bias.
    meets_softmax: bool,
}

pub fn follow<'a>(graph: &'a Graph, users: &Users, matmul: Value, reading: Reading) -> Result<Trace<'a>> {
    let trace = follow_with(graph, users, matmul, reading, &[])?;
    if trace.algebra.has_maximum {
        return Ok(trace);
    }
    // The kernels shift by a maximum that the program never takes. A score that it only masks out must not decide that.
    let masks = trace.gates.iter().min_by_key(|gates| gates.len()).cloned().unwrap_or_default();
    match trace.gates.iter().all(|gates| masks.iter().all(|mask| gates.contains(mask))) {
        true if masks.is_empty() => Ok(trace),
        true => follow_with(graph, users, matmul, reading, &masks),
        false => Err(Reason::NotSoftmax.at(graph.producer(matmul))),
    }
}

/// `masks` are scalars of an earlier trace, which every trace of this matmul numbers alike.
fn follow_with<'a>(
    graph: &'a Graph,
    users: &Users,
    matmul: Value,
    reading: Reading,
    masks: &[Value],
) -> Result<Trace<'a>> {
    let (ty, node) = (graph.ty(matmul), graph.producer(matmul));
    if !is_wide(ty.element) {
        return Err(Reason::Precision.at(node));
    }
    let mut sizes = ty.dims.iter().copied().filter(|&size| size > 1).collect_vec();
    while sizes.len() <= MOST_AXES {
        let scores =
            Array { value: matmul, order: sizes.iter().enumerate().map(|(name, &size)| Axis { name, size }).collect() };
        let (mut algebra, cotangents, exits) = (Algebra::new(graph), Vec::new(), Vec::new());
        algebra.masks = masks.to_vec();
        let score = algebra.scalars.score();
        let score = algebra.scalars.convert(score, ty.element);
        let trace = Trace {
            scores: vec![scores.clone()],
            ratios: vec![1.0],
            cotangents,
            algebra,
            exits,
            known: FxHashMap::default(),
            gates: Vec::new(),
        };
        let (waiting, mut dependents, swept) = (BTreeSet::new(), EntitySet::new(), graph.producer_id(matmul).index());
        dependents.insert(matmul);
        let mut tracer = Tracer {
            graph,
            users,
            reading,
            trace,
            waiting,
            cut: None,
            dependents,
            swept,
            maxima: EntitySet::new(),
            meets_softmax: false,
        };
        tracer.learn(scores, score)?;
        while let Some(id) = tracer.waiting.pop_first().filter(|_| tracer.cut.is_none()) {
            tracer.trace.algebra.scalars.b.locate(graph.node(id).location.clone());
            tracer.visit(id)?;
        }
        match tracer.cut {
            Some((axis, major)) => _ = sizes.splice(axis.name..=axis.name, [major, axis.size / major]),
            None => return Ok(tracer.trace),
        }
    }
    Err(Reason::Operands.at(node))
}

impl Trace<'_> {
    /// Whether `products` may be stored whole. They are then the gradient of a bias that is as large itself.
    pub fn may_store(&self, products: &[Product]) -> bool {
        let is_whole = |input: &Input| matches!(input, Input::Term { array, .. } if self.is_whole(array));
        products.iter().any(|product| product.cotangent.is_some()) && self.algebra.scalars.inputs().iter().any(is_whole)
    }

    fn is_whole(&self, array: &Array) -> bool {
        array.order.len() == self.scores[0].order.len()
    }
}

impl Tracer<'_, '_> {
    fn learn(&mut self, array: Array, scalar: Value) -> Result<()> {
        let node = self.graph.producer(array.value);
        let is_new = self.trace.known.insert(array.value, (array.order.clone(), scalar)).is_none();
        if !is_new || self.trace.known.len() > MOST_VALUES {
            return Err(Reason::TooLong.at(node));
        }
        self.waiting.extend(self.users[array.value].iter().flatten());
        if self.users[array.value].contains(&None) { self.store(array.value, Reason::Returned, node) } else { Ok(()) }
    }

    /// Lets `node` read all of `value`, if that may be stored.
    fn store(&mut self, value: Value, reason: Reason, node: &Node) -> Result<()> {
        let (order, scalar) = self.trace.known[&value].clone();
        let products = self.trace.algebra.scalars.reads(scalar).cotangent.then(|| self.products(scalar, node).ok());
        let products = products.flatten().filter(|products| self.trace.may_store(products)).ok_or(reason.at(node))?;
        self.trace.exits.push(Exit { result: Array { value, order }, kind: ExitKind::Sum(products) });
        Ok(())
    }

    fn visit(&mut self, id: NodeId) -> Result<()> {
        let (graph, node) = (self.graph, self.graph.node(id));
        let known = node.operands.iter().copied().enumerate().filter(|(_, value)| self.trace.known.contains_key(value));
        let known = known.collect_vec();
        let ((side, value), is_alone) = (known[0], known.len() == 1);
        let (order, scalar) = self.trace.known[&value].clone();
        let array = Array { value, order };
        match &node.op {
            _ if let Some(view) = array.viewed_by(graph, node) => {
                self.cut = cut(&graph.ty(view.value).dims, &view.order).filter(|_| self.reading != Reading::Literal);
                self.learn(view, scalar)
            }
            Op::Reduce { .. } if let Some((op, reduced, result)) = reduction(graph, node, &array) => {
                self.reduce(node, op, &reduced, result, scalar)
            }
            Op::Dot(_) if is_alone && let Some((matrix, result)) = array.partner(graph, node, side) => {
                let summed = array.order.iter().copied().filter(|&axis| !result.has(axis));
                self.find_keys(&summed.sorted_by_key(|axis| axis.size).collect_vec());
                let products = self.products(scalar, node)?;
                self.trace
                    .exits
                    .push(Exit { result, kind: ExitKind::Matmul { operand: Box::new(array), products, matrix } });
                Ok(())
            }
            _ if is_pointwise(graph, node) && known.iter().all(|(_, own)| self.trace.known[own].0 == array.order) => {
                self.elementwise(array.with(node.result()), side, scalar)
            }
            op => {
                let reason = if *op == Op::DynamicUpdateSlice { Reason::Returned } else { Reason::NeedsScores };
                known.into_iter().try_for_each(|(_, value)| self.store(value, reason, node))
            }
        }
    }

    fn products(&mut self, scalar: Value, node: &Node) -> Result<Vec<Product>> {
        let polynomial = self.trace.algebra.polynomial(scalar)?;
        let gate = |atom: &Atom| if let Atom::Gate(condition) = *atom { Some(condition) } else { None };
        self.trace.gates.extend(polynomial.0.keys().map(|monomial| monomial.keys().filter_map(gate).collect()));
        polynomial.products().ok_or(Reason::NotLinear.at(node))
    }

    /// The first op that reduces the scores shows their keys: its last axis, and any that only the same matrix has.
    fn find_keys(&mut self, reduced: &[Axis]) {
        let (scores, Some(&last), true) = (&self.trace.scores[0], reduced.last(), self.trace.algebra.keys.is_empty())
        else {
            return;
        };
        let factors = scores.factors(self.graph);
        let other = factors.iter().flatten().find(|factor| !factor.has(last));
        let is_key =
            |&axis: &Axis| axis == last || (reduced.contains(&axis) && other.is_some_and(|other| !other.has(axis)));
        self.trace.algebra.keys = scores.order.iter().copied().filter(is_key).collect();
    }

    fn reduce(&mut self, node: &Node, op: BinaryOp, reduced: &[Axis], mut result: Array, scalar: Value) -> Result<()> {
        self.find_keys(reduced);
        let algebra = &mut self.trace.algebra;
        let takes_rows = !reduced.is_empty() && !result.has_any(&algebra.keys);
        let polynomial = match op {
            BinaryOp::Max
                if takes_rows
                    && self.reading == Reading::MaximaApart
                    && algebra.scalars.reads(scalar).is_pointwise() =>
            {
                self.maxima.insert(result.value);
                self.trace.exits.push(Exit { result, kind: ExitKind::Maximum(scalar) });
                return Ok(());
            }
            BinaryOp::Max if takes_rows => algebra.maximum(scalar).ok_or(Reason::NotSoftmax.at(node))?,
            // The count only divides the gradient of the maximum, which must vanish.
            BinaryOp::Add if algebra.marks_ties(scalar) => return Ok(()),
            BinaryOp::Add => {
                let products = self.products(scalar, node)?;
                let Some(polynomial) = takes_rows.then(|| self.trace.algebra.row_sum(&products)).flatten() else {
                    result = self.summed_further(result);
                    self.trace.exits.push(Exit { result, kind: ExitKind::Sum(products) });
                    return Ok(());
                };
                polynomial
            }
            _ => return Err(Reason::NeedsScores.at(node)),
        };
        if reduced.len() == self.trace.algebra.keys.len() {
            self.trace.algebra.reductions.insert(result.value, (result.order.clone(), polynomial.clone()));
        }
        self.trace.exits.push(Exit { result, kind: ExitKind::Rows { polynomial, across: op } });
        Ok(())
    }

    /// The last of the sums that are taken of `sum` in steps, as when a bias was broadcast in steps.
    fn summed_further(&self, mut sum: Array) -> Array {
        let (graph, mut latest) = (self.graph, sum.clone());
        while let [Some(user)] = self.users[latest.value][..] {
            let node = graph.node(user);
            latest = match (&node.op, latest.viewed_by(graph, node), reduction(graph, node, &latest)) {
                (&Op::Convert(to), ..) if is_wide(to) => latest.with(node.result()),
                (_, Some(view), _) => view,
                (.., Some((BinaryOp::Add, _, result))) => {
                    sum = result.clone();
                    result
                }
                _ => break,
            };
        }
        sum
    }

    /// `scalar` is that of the operand on `side`.
    fn elementwise(&mut self, result: Array, side: usize, scalar: Value) -> Result<()> {
        let node = self.graph.producer(result.value);
        if let Op::Binary(op @ (BinaryOp::Add | BinaryOp::Sub)) = node.op
            && (op == BinaryOp::Add || side == 0)
            && let Some((matmul, ratio)) = self.further_scores(&result.with(node.operands[1 - side]), scalar)
        {
            self.trace.scores.push(matmul);
            self.trace.ratios.push(if op == BinaryOp::Add { ratio } else { -ratio });
            return self.learn(result, scalar);
        }
        let scalars = node.operands.iter().filter_map(|operand| Some(self.trace.known.get(operand)?.1));
        let mut reads = scalars.map(|scalar| self.trace.algebra.scalars.reads(scalar));
        self.meets_softmax = reads.any(|reads| reads.exponential);
        let scalar = self.applied(&result, DEEPEST_INPUT);
        self.learn(result, scalar)
    }
}

/// If `node` plainly reduces `array`: by which op, which axes, and the result.
fn reduction(graph: &Graph, node: &Node, array: &Array) -> Option<(BinaryOp, Order, Array)> {
    let Op::Reduce { body, .. } = &node.op else { return None };
    let monoid = Monoid::of(body).filter(|monoid| graph.splat(node.operands[1]) == Some(&monoid.identity()))?;
    let named = NamedFactors::new(graph, node, 0, array).filter(|_| is_wide(graph.ty(array.value).element))?;
    Some((monoid.op, named.reduced(), Array { value: node.result(), order: named.order(2) }))
}
