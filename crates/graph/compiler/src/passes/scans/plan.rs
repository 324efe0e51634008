//! Chooses what leaves the loop, and what the loop must stack for that.
//!
//! Moving a sum changes its order, which must not make its rounding errors greater than the loop's:
//!
//! - Terms are summed apart only if they never overlap, so nothing that cancels within a step is separated.
//! - A sum of matmuls becomes one matmul whose K dimension runs through the steps. It must start at zero, since an
//!   initial value could only be added last, and the first steps may cancel it.
//! - Any other sum becomes a reduction, whose order is free, so it accumulates in f64. One of f64 stays in the loop.

use std::collections::BTreeMap;

use cranelift_entity::EntitySet;
use ferrox_fusion::strip_reshapes;
use ferrox_ir::{BinaryOp, Dot, ElementType, Node, Op, UnaryOp, Value};
use itertools::Itertools;

use super::MOST_RECOMPUTED;
use super::form::{Role, Scan};
use super::memory::{has_small_intermediates, has_small_operands, spare_bytes};
use super::stacks::{is_batchable, is_plain_sum};

/// With more rows and more multiply-adds than these, a step's matmul already uses the device well.
const MOST_ROWS: usize = 256;
const MOST_MULTIPLY_ADDS: usize = 1 << 27;
/// The ops that may follow the loop for the sake of one carry, which keeps planning linear.
const MOST_DEFERRED: usize = 256;

#[derive(Default)]
pub struct Plan {
    /// The matmuls that precede the loop.
    pub hoisted: Vec<Value>,
    /// Those that follow it.
    pub late: EntitySet<Value>,
    /// The carries that are computed after it.
    pub moved: Vec<usize>,
    /// The values that it stacks, each with its carry.
    pub stored: BTreeMap<Value, usize>,
    /// Those of them that have new carries, which follow the old ones.
    pub added: Vec<Value>,
}

struct Planner<'a> {
    scan: &'a Scan<'a>,
    plan: Plan,
    /// What can be computed for all steps before the first.
    early: EntitySet<Value>,
    /// Stored values that others are computed from.
    sources: EntitySet<Value>,
    spare_bytes: usize,
}

/// What computing one carry after the loop takes.
#[derive(Default)]
struct Needs {
    visited: Vec<Value>,
    matmuls: Vec<Value>,
    added: Vec<Value>,
    sources: Vec<Value>,
}

pub fn is_cheap(op: &Op) -> bool {
    use BinaryOp::*;
    matches!(op, Op::Binary(Add | Sub | Mul | Max | Min | And | Or) | Op::Unary(UnaryOp::Neg | UnaryOp::Not))
        || matches!(op, Op::Compare { .. } | Op::Select | Op::Convert(_))
        || matches!(op, Op::Reshape(_) | Op::Transpose(_) | Op::Slice(_) | Op::Concatenate(_))
}

/// Whether one matmul for all steps would be much faster than this one in each.
pub fn is_skinny(scan: &Scan, matmul: &Node, dot: &Dot) -> bool {
    let [lhs, rhs] = [0, 1].map(|side| scan.body.ty(matmul.operands[side]));
    let count = |axes| lhs.sizes_of(axes).iter().product::<usize>().max(1);
    let (batch, contracted) = (count(&dot.lhs_batch), count(&dot.lhs_contracting));
    // The extent that batching multiplies.
    let rows = scan.weights(matmul).map_or(contracted, |weights| [rhs, lhs][weights].count() / batch / contracted);
    rows <= MOST_ROWS || scan.body.ty(matmul.result()).count().saturating_mul(contracted) <= MOST_MULTIPLY_ADDS
}

/// What depends on no carry, given which of the matmuls that could precede the loop `take` accepts.
pub fn early_values(scan: &Scan, mut take: impl FnMut(&Node) -> bool) -> EntitySet<Value> {
    let mut early = scan.invariant.clone();
    early.extend(scan.inputs.keys().copied());
    for (_, node) in scan.body.nodes() {
        let is_ready = is_batchable(scan, node) && node.operands.iter().all(|&operand| early.contains(operand));
        if is_ready && !matches!(&node.op, Op::Dot(dot) if !(is_skinny(scan, node, dot) && take(node))) {
            early.extend(node.results());
        }
    }
    early
}

impl Plan {
    /// A residual is a result that only other loops read.
    pub fn new(scan: &Scan, is_residual: &[bool]) -> Self {
        let (mut plan, mut spare_bytes) = (Self::default(), spare_bytes(scan));
        let early = early_values(scan, |matmul| {
            let bytes = scan.stacked_bytes(matmul.result());
            let fits = bytes <= spare_bytes
                && has_small_operands(scan, matmul)
                && has_small_intermediates(scan, matmul.result(), |value| plan.hoisted.contains(&value));
            if fits {
                spare_bytes -= bytes;
                plan.hoisted.push(matmul.result());
            }
            fits
        });
        let mut outputs = Vec::new();
        for (carry, role) in scan.roles.iter().enumerate() {
            match role {
                Role::Output(value) if plan.stored.contains_key(value) => outputs.push((*value, carry, true)),
                Role::Output(value) => {
                    plan.stored.insert(*value, carry);
                    outputs.push((*value, carry, false));
                }
                _ => {}
            }
        }
        let mut planner = Planner { scan, plan, early, sources: EntitySet::new(), spare_bytes };
        for (value, carry, is_duplicate) in outputs.into_iter().sorted().rev() {
            if is_duplicate {
                planner.plan.moved.push(carry);
            } else {
                planner.output(value, carry, is_residual[carry]);
            }
        }
        // Sums of matmuls come first, since the others move only if their terms are stacked anyway.
        for with_matmuls in [true, false] {
            for (carry, role) in scan.roles.iter().enumerate() {
                let Role::Sum { terms, starts_at_zero } = role else { continue };
                let mut needs = Needs::default();
                if scan.supports.are_disjoint(terms)
                    && terms.iter().all(|&term| planner.summed(term, &mut needs))
                    && needs.matmuls.is_empty() != with_matmuls
                    && (*starts_at_zero || !with_matmuls)
                    && !planner.plan.moved.contains(&carry)
                {
                    planner.accept(carry, needs);
                }
            }
        }
        planner.plan
    }

    pub fn matmuls_in_loop(&self, scan: &Scan) -> Vec<Value> {
        let kept = scan.body.results().iter().enumerate().filter(|(carry, _)| !self.moved.contains(carry));
        let (mut needed, mut matmuls) = (EntitySet::new(), Vec::new());
        needed.extend(kept.map(|(_, &result)| result).chain(self.added.iter().copied()));
        for (_, node) in scan.body.nodes().rev() {
            if node.results().any(|result| needed.contains(result) && !self.hoisted.contains(&result)) {
                needed.extend(node.operands.iter().copied());
                matmuls.extend(matches!(node.op, Op::Dot(_)).then(|| node.result()));
            }
        }
        matmuls
    }
}

impl Planner<'_> {
    /// Moves an output that spares the loop a matmul, or a residual that follows cheaply from other stacks.
    fn output(&mut self, value: Value, carry: usize, is_residual: bool) {
        if self.sources.contains(value) || self.scan.body.results().contains(&value) {
            return;
        }
        self.plan.stored.remove(&value);
        let (mut cheaply, mut needs) = (Needs::default(), Needs::default());
        let has_moved = if is_residual && self.follows(value, &mut cheaply.sources, &mut { MOST_RECOMPUTED }) {
            self.accept(carry, cheaply)
        } else {
            let is_hoisted = self.early.contains(value) && !self.plan.hoisted.is_empty();
            self.deferred(value, &mut needs)
                && (is_hoisted || !needs.matmuls.is_empty())
                && has_small_intermediates(self.scan, value, |value| self.is_stacked(value, &needs))
                && self.accept(carry, needs)
        };
        if !has_moved {
            self.plan.stored.insert(value, carry);
        }
    }

    fn is_stacked(&self, value: Value, needs: &Needs) -> bool {
        self.plan.stored.contains_key(&value) || self.plan.hoisted.contains(&value) || needs.added.contains(&value)
    }

    fn accept(&mut self, carry: usize, needs: Needs) -> bool {
        let scan = self.scan;
        let stacked_matmuls =
            needs.matmuls.iter().copied().filter(|&matmul| {
                !self.plan.late.contains(matmul) && scan.weights(scan.body.producer(matmul)).is_some()
            });
        let bytes = stacked_matmuls.chain(needs.added.iter().copied()).map(|value| scan.stacked_bytes(value));
        let Some(left) = self.spare_bytes.checked_sub(bytes.fold(0, usize::saturating_add)) else { return false };
        self.spare_bytes = left;
        self.plan.late.extend(needs.matmuls);
        self.sources.extend(needs.sources);
        for value in needs.added {
            self.plan.stored.insert(value, scan.roles.len() + self.plan.added.len());
            self.plan.added.push(value);
        }
        self.plan.moved.push(carry);
        true
    }

    /// Whether the stack of `value` follows by a few cheap `ops` from those that there are, which it adds to `sources`.
    fn follows(&self, value: Value, sources: &mut Vec<Value>, ops: &mut usize) -> bool {
        let (scan, node) = (self.scan, self.scan.body.producer(value));
        let mut is_stored = |value| self.plan.stored.contains_key(&value).then(|| sources.push(value)).is_some();
        match node.op {
            _ if scan.invariant.contains(value) || scan.inputs.contains_key(&value) || is_stored(value) => true,
            Op::Parameter(carry, _) => is_stored(strip_reshapes(scan.body, scan.body.results()[carry])),
            Op::Reshape(_) => self.follows(node.operands[0], sources, ops),
            _ if *ops == 0 || !is_cheap(&node.op) => false,
            _ => {
                *ops -= 1;
                node.operands.iter().all(|&operand| self.follows(operand, sources, ops))
            }
        }
    }

    /// Has the loop stack `value`, unless its stack follows from others.
    fn available(&self, mut value: Value, needs: &mut Needs) {
        if !self.follows(value, &mut needs.sources, &mut { MOST_RECOMPUTED }) {
            while let Node { op: Op::Reshape(_) | Op::Transpose(_), operands, .. } = self.scan.body.producer(value) {
                value = operands[0];
            }
            needs.sources.push(value);
            if !needs.added.contains(&value) && !self.plan.stored.contains_key(&value) {
                needs.added.push(value);
            }
        }
    }

    /// Whether `value` can be computed after the loop, with whatever the recurrence does not need.
    fn deferred(&self, value: Value, needs: &mut Needs) -> bool {
        let (scan, node) = (self.scan, self.scan.body.producer(value));
        if self.early.contains(value) || needs.visited.contains(&value) {
            return true;
        }
        needs.visited.push(value);
        let is_wide = matches!(&node.op, Op::Dot(dot) if !is_skinny(scan, node, dot));
        if scan.recurrent.contains(value) || !is_batchable(scan, node) || is_wide {
            self.available(value, needs);
            return true;
        }
        if matches!(node.op, Op::Dot(_)) {
            needs.matmuls.push(value);
            let rows = node.operands[1 - scan.weights(node).expect("it is batchable")];
            // A computation with no matmul in it is cheaper to finish in the loop than to stack the inputs of.
            let mut earlier = Needs { visited: needs.visited.clone(), ..Needs::default() };
            if scan.recurrent.contains(rows) || !self.deferred(rows, &mut earlier) || earlier.matmuls.is_empty() {
                self.available(rows, needs);
            } else {
                needs.join(earlier);
            }
            return has_small_operands(scan, node);
        }
        needs.visited.len() <= MOST_DEFERRED && node.operands.iter().all(|&operand| self.deferred(operand, needs))
    }

    /// Whether the sum of `term` over the steps can follow the loop, as [`super::stacks::Stacks::total`] computes it.
    fn summed(&self, term: Value, needs: &mut Needs) -> bool {
        let (scan, node) = (self.scan, self.scan.body.producer(term));
        needs.visited.push(term);
        match &node.op {
            _ if needs.visited.len() > MOST_DEFERRED || scan.invariant.contains(term) => false,
            _ if let Some(parts) = scan.summed_operands(node) => parts.iter().all(|&part| self.summed(part, needs)),
            Op::Dot(dot) if scan.weights(node).is_none() => {
                needs.matmuls.push(term);
                node.operands.iter().for_each(|&operand| self.available(operand, needs));
                !scan.recurrent.contains(term) && is_skinny(scan, node, dot) && has_small_operands(scan, node)
            }
            _ => {
                let source = if is_plain_sum(scan.body, node) { node.operands[0] } else { term };
                scan.body.ty(source).element != ElementType::F64
                    && self.follows(source, &mut needs.sources, &mut { MOST_RECOMPUTED })
            }
        }
    }
}

impl Needs {
    fn join(&mut self, other: Self) {
        self.visited = other.visited;
        self.matmuls.extend(other.matmuls);
        self.sources.extend(other.sources);
        self.added = self.added.iter().copied().chain(other.added).unique().collect();
    }
}
