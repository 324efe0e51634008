//! Recognises a counted loop as a `lax.scan`. It finds the inputs of which each step reads one slice, and gives each
//! carry a [`Role`]: recurrent state, a stacked output, or a sum over the steps.

use std::iter::successors;

use cranelift_entity::{EntitySet, SecondaryMap};
use ferrox_fusion::strip_reshapes;
use ferrox_ir::{BinaryOp, Dims, Direction, ElementType, Graph, MAX_RANK, Node, Op, UnaryOp, Value};
use itertools::{Itertools, izip};
use rustc_hash::{FxHashMap, FxHashSet};

use super::support::{Supports, is_zero};

pub enum Role {
    State,
    /// The stack of this value's values. The body never reads it.
    Output(Value),
    /// The sum of these terms over all steps. The body never reads it.
    Sum {
        terms: Vec<Value>,
        starts_at_zero: bool,
    },
}

pub struct Scan<'a> {
    pub count: usize,
    pub body: &'a Graph,
    pub operands: &'a [Value],
    /// The step's place in every stack, which falls if the scan is reversed.
    pub index: Value,
    pub is_reversed: bool,
    pub roles: Vec<Role>,
    /// The slices of scanned inputs, each with its array outside the loop.
    pub inputs: FxHashMap<Value, Value>,
    pub invariant: EntitySet<Value>,
    /// What the state of the next step depends on.
    pub recurrent: EntitySet<Value>,
    pub supports: Supports,
}

/// An integer that is `first + step * i` in iteration `i`, and never wraps.
#[derive(Clone, Copy, PartialEq)]
pub struct Progression {
    first: i128,
    step: i128,
}

pub type Progressions = SecondaryMap<Value, Option<Progression>>;

impl Progression {
    /// Its values in the first and the last of `count` iterations.
    pub fn ends(self, count: usize) -> [i128; 2] {
        [self.first, self.first.saturating_add(self.step.saturating_mul(count as i128 - 1))]
    }
}

impl<'a> Scan<'a> {
    /// `None` if the loop scans nothing.
    pub fn of(outer: &Graph, count: u64, body: &'a Graph, operands: &'a [Value]) -> Option<Self> {
        let (count, carries) = (usize::try_from(count).ok()?, body.results().len());
        let progressions = progressions(outer, count, body, operands);
        // Whether the node takes each slice along the first axis in turn, by which index, and whether from the end.
        let sweep = |node: &Node| {
            let (part, starts) = match &node.op {
                Op::DynamicSlice(sizes) => (sizes, &node.operands[1..]),
                Op::DynamicUpdateSlice => (&body.ty(node.operands[1]).dims, &node.operands[2..]),
                _ => return None,
            };
            let (whole, &index) = (&body.ty(node.operands[0]).dims, starts.first()?);
            let Progression { first, step } = progressions[index]?;
            let covers = (first, step) == (0, 1) || (first, step) == (count as i128 - 1, -1);
            (covers && (whole[0], part[0]) == (count, 1) && whole[1..] == part[1..]).then_some((index, step < 0))
        };
        let (index, is_reversed) = body.nodes().find_map(|(_, node)| sweep(node))?;
        if body.nodes().flat_map(|(_, node)| node.results()).any(|value| body.ty(value).rank() == MAX_RANK) {
            return None;
        }
        let is_scanned = |node: &Node| sweep(node).is_some_and(|(_, reversed)| reversed == is_reversed);

        let (mut inputs, mut invariant) = (FxHashMap::default(), EntitySet::new());
        for (_, node) in body.nodes() {
            match node.op {
                Op::Parameter(position, _) => invariant.extend(node.results().filter(|_| position >= carries)),
                Op::DynamicSlice(_) if is_scanned(node) => {
                    let invariant = body.parameter_position(node.operands[0]).filter(|&position| position >= carries);
                    inputs.extend(invariant.map(|position| (node.result(), operands[position])));
                }
                Op::Barrier | Op::AfterAll => {}
                _ if node.op.is_control_flow() => {}
                _ if node.operands.iter().all(|&operand| invariant.contains(operand)) => {
                    invariant.extend(node.results())
                }
                _ => {}
            }
        }

        let (uses, supports) = (body.use_counts(), Supports::of(body));
        let mut last_users = SecondaryMap::new();
        for (id, node) in body.nodes() {
            node.operands.iter().for_each(|&operand| last_users[operand] = Some(id));
        }
        let role = |(&old, &new, &initial): (&Value, &Value, &Value)| match body.producer(new) {
            _ if uses[old] != 1 || uses[new] != 1 => Role::State,
            node if node.op == Op::DynamicUpdateSlice && node.operands[0] == old && is_scanned(node) => {
                Role::Output(strip_reshapes(body, node.operands[1]))
            }
            _ => {
                let next = |&total: &Value| body.node(last_users[total]?).results().next().filter(|_| uses[total] == 1);
                let totals: FxHashSet<Value> = successors(Some(old), next).collect();
                let is_open = |value| uses[value] == 1 && totals.contains(&value);
                let starts_at_zero = is_zero(outer, initial);
                added_terms(body, is_open, old, new).map_or(Role::State, |terms| Role::Sum { terms, starts_at_zero })
            }
        };
        let roles = izip!(body.parameters(), body.results(), operands).map(role).collect_vec();

        let mut recurrent = EntitySet::new();
        recurrent.extend(body.results().iter().zip(&roles).filter(|pair| matches!(pair.1, Role::State)).map(|p| *p.0));
        for (_, node) in body.nodes().rev() {
            if node.results().any(|result| recurrent.contains(result)) {
                recurrent.extend(node.operands.iter().copied());
            }
        }
        Some(Self { count, body, operands, index, is_reversed, roles, inputs, invariant, recurrent, supports })
    }

    pub fn stacked_dims(&self, value: Value) -> Dims {
        std::iter::once(self.count).chain(self.body.ty(value).dims.iter().copied()).collect()
    }

    pub fn stacked_bytes(&self, value: Value) -> usize {
        self.body.ty(value).bytes().saturating_mul(self.count)
    }

    /// The operands that are summed, if the node's sum over the steps is to be the node of their sums.
    ///
    /// That is never so for `a - b`, or for any addition of overlapping terms: they may cancel within each step, and
    /// their separate sums would then be far greater than any number that the loop rounds.
    pub fn summed_operands<'n>(&self, node: &'n Node) -> Option<&'n [Value]> {
        let may_cancel = matches!(node.op, Op::Binary(_)) && !self.supports.are_disjoint(&node.operands);
        linear_operands(self.body, node).filter(|_| !may_cancel)
    }

    /// Which operand of a matmul is the same in every step, if just one is.
    pub fn weights(&self, matmul: &Node) -> Option<usize> {
        matmul.operands.iter().positions(|&operand| self.invariant.contains(operand)).exactly_one().ok()
    }
}

/// The operands of a linear op.
fn linear_operands<'a>(body: &Graph, node: &'a Node) -> Option<&'a [Value]> {
    match node.op {
        Op::Convert(to) if is_summable(to) && is_summable(body.ty(node.operands[0]).element) => Some(&node.operands),
        Op::Pad(_) if is_zero(body, node.operands[1]) => Some(&node.operands[..1]),
        Op::Reshape(_) | Op::Transpose(_) | Op::Slice(_) | Op::Concatenate(_) => Some(&node.operands),
        Op::Binary(BinaryOp::Add | BinaryOp::Sub) | Op::Unary(UnaryOp::Neg) => Some(&node.operands),
        _ => None,
    }
}

/// What is added to the float `old` to make `new`, in additions that may be taken apart.
fn added_terms(body: &Graph, is_open: impl Fn(Value) -> bool, old: Value, new: Value) -> Option<Vec<Value>> {
    let (mut terms, mut pending) = (Vec::new(), vec![new]);
    while let Some(value) = pending.pop() {
        match body.producer(value) {
            Node { op: Op::Binary(BinaryOp::Add), operands, .. } if is_open(value) => pending.extend(operands),
            _ => terms.push(value),
        }
    }
    terms.remove(terms.iter().position(|&term| term == old)?);
    is_summable(body.ty(new).element).then_some(terms)
}

/// Rounding to a narrower float than these is meant, and must not be skipped.
fn is_summable(element: ElementType) -> bool {
    element.is_float() && element.bits() >= 16
}

/// The counters, and the integers that follow from them.
pub fn progressions(outer: &Graph, count: usize, body: &Graph, operands: &[Value]) -> Progressions {
    let mut known = Progressions::new();
    let ends = |progression: Progression| progression.ends(count);
    let progression = |known: &Progressions, node: &Node| match node.op {
        Op::Constant(ref literal) => Some(Progression { first: literal.integer_at(0), step: 0 }),
        Op::Parameter(carry, _) => {
            let next = body.producer(*body.results().get(carry)?);
            (next.op == Op::Binary(BinaryOp::Add) && next.operands[0] == node.result()).then_some(())?;
            let (first, step) = (outer.splat(operands[carry])?, body.splat(next.operands[1])?);
            Some(Progression { first: first.integer_at(0), step: step.integer_at(0) })
        }
        Op::Convert(_) | Op::Reshape(_) => known[node.operands[0]],
        // A scan over `arange` has its counter as an input.
        Op::DynamicSlice(_)
            if node.operands.len() == 2 && matches!(body.producer(node.operands[0]).op, Op::Iota { .. }) =>
        {
            let (length, element) = (body.ty(node.operands[0]).count() as i128, body.ty(node.result()).element);
            let is_inside = |&start: &Progression| ends(start).iter().all(|end| (0..length).contains(end));
            known[node.operands[1]].filter(|start| is_inside(start) && length - 1 <= element.integer_range().1)
        }
        Op::Binary(op @ (BinaryOp::Add | BinaryOp::Sub)) => {
            let (a, b) = (known[node.operands[0]]?, known[node.operands[1]]?);
            let sign = if op == BinaryOp::Add { 1 } else { -1 };
            Some(Progression { first: a.first + sign * b.first, step: a.step + sign * b.step })
        }
        // Indexing in NumPy's way counts a negative index from the end.
        Op::Select => {
            let test = body.producer(node.operands[0]);
            matches!(test.op, Op::Compare { direction: Direction::Lt, .. }).then_some(())?;
            let (a, b) = (ends(known[test.operands[0]]?), ends(known[test.operands[1]]?));
            known[node.operands[2]].filter(|_| a[0] >= b[0] && a[1] >= b[1])
        }
        _ => None,
    };
    for (_, node) in body.nodes().filter(|(_, node)| node.results().len() == 1) {
        let ty = body.ty(node.result());
        if ty.count() == 1 && ty.element.is_integer() {
            let (least, greatest) = ty.element.integer_range();
            let fits = |&p: &Progression| ends(p).iter().all(|end| (least..=greatest).contains(end));
            known[node.result()] = progression(&known, node).filter(fits);
        }
    }
    known
}
