//! Follows a matmul's users, and theirs, and finds what each means if the matmul gives the scores of attention.

use std::collections::BTreeSet;

use ferrox_ir::{BinaryOp, Direction, Graph, Monoid, Node, NodeId, Op, UnaryOp, Value, Values};
use rustc_hash::FxHashMap;

use super::Users;
use super::axes::{Array, Axis, NamedFactors, Order};
use super::polynomial::{Atom, Monomial, Polynomial};
use super::scalars::{Scalars, is_wide};

/// Bounds on the work for each matmul, which no attention comes near.
const MOST_VALUES: usize = 256;
const MOST_MONOMIALS: usize = 16;
const DEEPEST_COTANGENT: usize = 4;

pub struct Trace {
    pub scores: Array,
    pub scalars: Scalars,
    /// The axis of the softmax, and its argument.
    pub softmax: Option<(Axis, Value)>,
    /// The matmul that [`Atom::Cotangent`] stands for.
    pub cotangents: Option<Array>,
    /// The pointwise factors in [`Atom::Correction`].
    pub weights: Option<Polynomial>,
    pub endings: Vec<Ending>,
}

/// A matmul of a polynomial and a matrix from outside.
pub struct Ending {
    pub polynomial: Polynomial,
    pub matrix: Array,
    pub result: Array,
}

#[derive(Clone)]
enum Meaning {
    /// One of [`Scalars`].
    Pointwise(Value),
    /// The row's greatest logit.
    RowMaximum,
    /// A logit less the row maximum.
    Shifted,
    Algebraic(Polynomial),
}

struct Tracer<'a> {
    graph: &'a Graph,
    users: &'a Users,
    trace: Trace,
    known: FxHashMap<Value, (Order, Meaning)>,
    /// Taken in the graph's order, so that a node comes after all of its operands.
    waiting: BTreeSet<NodeId>,
}

/// `None` if some user of `matmul` is no part of attention.
pub fn follow(graph: &Graph, users: &Users, matmul: Value) -> Option<Trace> {
    let ty = graph.ty(matmul);
    let order: Order =
        ty.dims.iter().enumerate().filter(|(_, size)| **size > 1).map(|(name, &size)| Axis { name, size }).collect();
    let mut scalars = Scalars::new();
    let score = scalars.b.convert(scalars.score(), is_wide(ty.element).then_some(ty.element)?);
    let scores = Array { value: matmul, order: order.clone() };
    let trace = Trace { scores, scalars, softmax: None, cotangents: None, weights: None, endings: Vec::new() };
    let mut tracer = Tracer { graph, users, trace, known: FxHashMap::default(), waiting: BTreeSet::new() };
    tracer.learn(matmul, order, Meaning::Pointwise(score))?;
    while let Some(id) = tracer.waiting.pop_first() {
        tracer.visit(id)?;
    }
    Some(tracer.trace)
}

impl Tracer<'_> {
    fn learn(&mut self, value: Value, order: Order, meaning: Meaning) -> Option<()> {
        for &user in &self.users[value] {
            self.waiting.insert(user?);
        }
        let is_tame = match &meaning {
            Meaning::Algebraic(Polynomial(terms)) => {
                terms.len() <= MOST_MONOMIALS && terms.keys().flat_map(Monomial::values).all(|power| power.abs() <= 4)
            }
            _ => true,
        };
        (self.known.insert(value, (order, meaning)).is_none() && is_tame && self.known.len() <= MOST_VALUES)
            .then_some(())
    }

    fn visit(&mut self, id: NodeId) -> Option<()> {
        let (graph, node) = (self.graph, self.graph.node(id));
        let (side, operand) =
            node.operands.iter().copied().enumerate().find(|(_, value)| self.known.contains_key(value))?;
        let (order, meaning) = self.known[&operand].clone();
        let array = Array { value: operand, order: order.clone() };
        let (named, result) = (|| NamedFactors::new(graph, node, side, &array), node.operands.len());
        let (order, meaning) = match &node.op {
            Op::Reshape(_) => (order, meaning),
            Op::Transpose(_) => (named()?.order(result), meaning),
            // Only a value of the row may be broadcast, and only along the row.
            Op::Broadcast { .. } => {
                let (key, mut named) = (self.trace.softmax?.0, named()?);
                for (size, names) in named.unnamed() {
                    names.push((size == key.size).then_some(key)?);
                }
                let order = named.order(result);
                (order.iter().filter(|&&axis| axis == key).count() <= 1).then_some((order, meaning))?
            }
            Op::Reduce { body, .. } if side == 0 => {
                let (monoid, named) = (Monoid::of(body)?, named()?);
                let [axis] = named.reduced()[..] else { return None };
                (graph.splat(node.operands[1])? == &monoid.identity())
                    .then_some((named.order(result), self.reduce(monoid.op, axis, meaning)?))?
            }
            Op::Dot(_) => {
                let Meaning::Algebraic(polynomial) = meaning else { return None };
                let (matrix, result) = array.partner(graph, node, side)?;
                self.trace.endings.push(Ending { polynomial, matrix, result });
                return (!self.known.contains_key(&node.operands[1 - side])).then_some(());
            }
            op if op.is_elementwise()
                && !matches!(op, Op::Bitcast(_))
                && !graph.ty(node.result()).element.is_complex() =>
            {
                if matches!(meaning, Meaning::Algebraic(_))
                    && let Some(matmul) = self.cotangents_in(node, &order)
                {
                    self.waiting.insert(id);
                    self.trace.cotangents = Some(matmul.clone());
                    return self.learn(
                        matmul.value,
                        matmul.order,
                        Meaning::Algebraic(Polynomial::product(&[Atom::Cotangent])),
                    );
                }
                let meaning = self.elementwise(node, &order)?;
                (order, meaning)
            }
            _ => return None,
        };
        self.learn(node.result(), order, meaning)
    }

    /// The matmul, as large as the scores, behind an operand that meets the softmax and is not yet known.
    fn cotangents_in(&self, node: &Node, order: &Order) -> Option<Array> {
        let mut arrays = vec![Array { value: node.result(), order: order.clone() }];
        for _ in 0..DEEPEST_COTANGENT * usize::from(self.trace.cotangents.is_none()) {
            let operands = arrays.iter().flat_map(|array| {
                let node = self.graph.producer(array.value);
                let operands =
                    node.operands.iter().filter(|value| node.op.is_elementwise() && !self.known.contains_key(value));
                operands.map(|&value| Array { value, order: array.order.clone() }.origin(self.graph))
            });
            arrays = operands.filter(|array| array.order.len() == self.trace.scores.order.len()).collect();
            if let Some(matmul) = arrays.iter().find(|array| matches!(self.graph.producer(array.value).op, Op::Dot(_)))
            {
                return Some(matmul.clone());
            }
        }
        None
    }

    fn reduce(&mut self, op: BinaryOp, axis: Axis, meaning: Meaning) -> Option<Meaning> {
        match (op, meaning) {
            (BinaryOp::Max, Meaning::Pointwise(logit)) => (self.trace.softmax.get_or_insert((axis, logit)).0 == axis
                && self.is_logit(logit))
            .then_some(Meaning::RowMaximum),
            (BinaryOp::Add, Meaning::Algebraic(polynomial)) if self.trace.softmax?.0 == axis => {
                let mut sum = Polynomial::default();
                for (monomial, coefficient) in polynomial.0 {
                    let (outside, inside) = monomial.into_iter().partition(|(atom, _)| atom.is_of_row());
                    sum = sum.plus(
                        &Polynomial::term(outside, coefficient).times(&self.row_sum(Polynomial::term(inside, 1.0))?),
                    );
                }
                Some(Meaning::Algebraic(sum))
            }
            _ => None,
        }
    }

    fn row_sum(&mut self, monomial: Polynomial) -> Option<Polynomial> {
        let support = self.trace.scalars.support(self.trace.softmax?.1);
        let is_whole = |atoms: &[Atom]| monomial.equals(&Polynomial::product(atoms));
        if is_whole(&[Atom::Softmax]) || support.is_some_and(|support| is_whole(&[Atom::Softmax, Atom::Gate(support)]))
        {
            return Some(Polynomial::number(1.0));
        }
        if is_whole(&[Atom::IsRowMax]) {
            return Some(Polynomial::product(&[Atom::RowMaxCount]));
        }
        let weights = monomial.cofactor(&[Atom::Softmax, Atom::Cotangent]);
        weights.single()?;
        self.trace
            .weights
            .get_or_insert(weights.clone())
            .equals(&weights)
            .then(|| Polynomial::product(&[Atom::Correction]))
    }

    fn is_logit(&self, value: Value) -> bool {
        let scalars = &self.trace.scalars;
        self.trace.softmax.is_some_and(|(_, logit)| scalars.without_converts(logit) == scalars.without_converts(value))
    }

    fn elementwise(&mut self, node: &Node, order: &Order) -> Option<Meaning> {
        use Meaning::{Algebraic, Pointwise, RowMaximum, Shifted};
        // A mask is turned so that it holds where the scores are kept.
        let mut values = node.operands.clone();
        let is_known = |position: usize| self.known.contains_key(&node.operands[position]);
        let is_turned = node.op == Op::Select && !is_known(0) && !is_known(1) && is_known(2);
        if is_turned {
            values.swap(1, 2);
        }
        let operand = |(position, value): (usize, Value)| match self.known.get(&value) {
            Some((own, meaning)) => (own == order).then(|| meaning.clone()),
            None => {
                let array = Array { value, order: order.clone() };
                Some(Pointwise(self.trace.scalars.element(self.graph, &array, is_turned && position == 0)))
            }
        };
        let operands: Vec<_> = values.into_iter().enumerate().map(operand).collect::<Option<_>>()?;
        let pointwise = operands.iter().map(|meaning| if let Pointwise(value) = meaning { Some(*value) } else { None });
        if let Some(scalars) = pointwise.collect::<Option<Values>>() {
            return Some(Pointwise(self.trace.scalars.apply(&node.op, scalars)));
        }
        let polynomial = |position: usize| self.polynomial(&operands[position]);
        Some(match (&node.op, &operands[..]) {
            (
                Op::Compare { direction: Direction::Eq, .. },
                [Pointwise(logit), RowMaximum] | [RowMaximum, Pointwise(logit)],
            ) if self.is_logit(*logit) => Algebraic(Polynomial::product(&[Atom::IsRowMax])),
            _ if !is_wide(self.graph.ty(node.result()).element) => return None,
            (Op::Convert(_), [meaning]) => meaning.clone(),
            (Op::Binary(BinaryOp::Sub), [Pointwise(logit), RowMaximum]) if self.is_logit(*logit) => Shifted,
            (Op::Unary(UnaryOp::Exp), [Shifted]) => Algebraic(Polynomial::product(&[Atom::Softmax, Atom::RowSum])),
            (Op::Unary(UnaryOp::Neg), _) => Algebraic(polynomial(0)?.scaled(-1.0)),
            (Op::Binary(BinaryOp::Add), _) => Algebraic(polynomial(0)?.plus(&polynomial(1)?)),
            (Op::Binary(BinaryOp::Sub), _) => Algebraic(polynomial(0)?.plus(&polynomial(1)?.scaled(-1.0))),
            (Op::Binary(BinaryOp::Mul), _) => Algebraic(polynomial(0)?.times(&polynomial(1)?)),
            (Op::Binary(BinaryOp::Div), _) => Algebraic(polynomial(0)?.times(&polynomial(1)?.reciprocal()?)),
            (Op::Select, [Pointwise(condition), ..]) if polynomial(2)?.0.is_empty() => {
                Algebraic(polynomial(1)?.times(&Polynomial::product(&[Atom::Gate(*condition)])))
            }
            _ => return None,
        })
    }

    fn polynomial(&self, meaning: &Meaning) -> Option<Polynomial> {
        match *meaning {
            Meaning::Algebraic(ref polynomial) => Some(polynomial.clone()),
            Meaning::Pointwise(value) => match self.trace.scalars.number(value) {
                Some(number) => number.is_finite().then(|| Polynomial::number(number)),
                None => Some(Polynomial::product(&[Atom::Factor(self.trace.scalars.without_converts(value))])),
            },
            Meaning::RowMaximum | Meaning::Shifted => None,
        }
    }
}
