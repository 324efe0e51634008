//! Computes a value of a loop's body for all steps at once, outside the loop: its *stack*, with the steps along a new
//! first axis.

use ferrox_fusion::strip_reshapes;
use ferrox_ir::{Batching, BinaryOp, Builder, Dot, ElementType, Graph, Literal, Monoid, Node, Op};
use ferrox_ir::{Value, Values, after_batch_axis, with_batch_axis};
use rustc_hash::FxHashMap;

use super::form::Scan;

/// The type of a sum over the steps. Its spare bits make up for the order in which a reduction takes them.
const ACCUMULATOR: ElementType = ElementType::F64;

pub struct Stacks<'a> {
    scan: &'a Scan<'a>,
    stacks: FxHashMap<Value, Value>,
    invariants: FxHashMap<Value, Value>,
}

/// Whether [`Stacks::of`] can make the node's stack from those of its operands.
pub fn is_batchable(scan: &Scan, node: &Node) -> bool {
    match &node.op {
        Op::Dot(_) => scan.weights(node).is_some(),
        Op::Reduce { .. } => node.operands[node.results().len()..].iter().all(|&value| scan.invariant.contains(value)),
        Op::Gather { .. } => true,
        Op::Broadcast { .. } | Op::Reshape(_) | Op::Transpose(_) | Op::Slice(_) | Op::Concatenate(_) => true,
        op => op.is_elementwise(),
    }
}

pub fn is_plain_sum(body: &Graph, node: &Node) -> bool {
    let Op::Reduce { body: combiner, .. } = &node.op else { return false };
    Monoid::of(combiner)
        .is_some_and(|monoid| monoid.op == BinaryOp::Add && body.splat(node.operands[1]) == Some(&monoid.identity()))
}

pub fn reshaped(b: &mut Builder, value: Value, dims: &[usize]) -> Value {
    b.reshape(strip_reshapes(b, value), dims)
}

impl<'a> Stacks<'a> {
    pub fn new(scan: &'a Scan<'a>) -> Self {
        Self { scan, stacks: FxHashMap::default(), invariants: FxHashMap::default() }
    }

    pub fn know(&mut self, b: &mut Builder, value: Value, stack: Value) {
        self.stacks.insert(value, reshaped(b, stack, &self.scan.stacked_dims(value)));
    }

    pub fn of(&mut self, b: &mut Builder, value: Value) -> Value {
        if let Some(&stack) = self.stacks.get(&value) {
            return stack;
        }
        let (scan, node) = (self.scan, self.scan.body.producer(value));
        let dims = scan.stacked_dims(value);
        let stack = match &node.op {
            _ if let Some(&array) = scan.inputs.get(&value) => reshaped(b, array, &dims),
            _ if scan.invariant.contains(value) => {
                let each = Batching::Shared(self.invariant(b, value));
                b.stacked(each, scan.count)
            }
            &Op::Parameter(carry, _) => self.delayed(b, carry, &dims),
            Op::Reshape(_) => {
                let operand = self.of(b, node.operands[0]);
                reshaped(b, operand, &dims)
            }
            op => {
                let operand = |&operand: &Value| match scan.invariant.contains(operand) {
                    true => Batching::Shared(self.invariant(b, operand)),
                    false => Batching::Stacked(self.of(b, operand)),
                };
                let operands: Vec<_> = node.operands.iter().map(operand).collect();
                b.batched_op(op, &operands, scan.count).expect("it is batchable")[scan.body.result_index(value)]
            }
        };
        self.stacks.insert(value, stack);
        stack
    }

    /// `initial` plus every step's `terms`, rounded once.
    pub fn total(&mut self, b: &mut Builder, initial: Value, terms: &[Value]) -> Value {
        let element = b.element(initial);
        let mut total = b.convert(initial, ACCUMULATOR);
        for &term in terms {
            let sum = self.sum(b, term);
            total = b.add(total, sum);
        }
        b.convert(total, element)
    }

    fn sum(&mut self, b: &mut Builder, term: Value) -> Value {
        let (body, node) = (self.scan.body, self.scan.body.producer(term));
        match &node.op {
            op if let Some(operands) = self.scan.summed_operands(node) => {
                let mut sums: Values = operands.iter().map(|&operand| self.sum(b, operand)).collect();
                sums.extend(matches!(op, Op::Pad(_)).then(|| b.constant(Literal::scalar(ACCUMULATOR, 0.0))));
                if matches!(op, Op::Convert(_)) { sums[0] } else { b.op(op.clone(), &sums) }
            }
            Op::Dot(dot) if self.scan.weights(node).is_none() => {
                let dot = Dot {
                    lhs_batch: after_batch_axis(&dot.lhs_batch),
                    rhs_batch: after_batch_axis(&dot.rhs_batch),
                    lhs_contracting: with_batch_axis(&dot.lhs_contracting),
                    rhs_contracting: with_batch_axis(&dot.rhs_contracting),
                    precision: dot.precision,
                    result: if dot.result == ElementType::F64 { dot.result } else { ElementType::F32 },
                };
                let operands = [self.of(b, node.operands[0]), self.of(b, node.operands[1])];
                let matmul = b.op(Op::Dot(Box::new(dot)), &operands);
                b.convert(matmul, ACCUMULATOR)
            }
            op => {
                let (source, axes) = match op {
                    Op::Reduce { axes, .. } if is_plain_sum(body, node) => (node.operands[0], &axes[..]),
                    _ => (term, &[][..]),
                };
                let stack = self.of(b, source);
                let stack = b.convert(stack, ACCUMULATOR);
                b.reduce(BinaryOp::Add, stack, &with_batch_axis(axes))
            }
        }
    }

    /// A carry is its initial value in the first step, and then what the step before made.
    fn delayed(&mut self, b: &mut Builder, carry: usize, dims: &[usize]) -> Value {
        let Scan { count, body, operands, is_reversed, .. } = *self.scan;
        let made = self.of(b, body.results()[carry]);
        let initial = b.reshape(operands[carry], &[&[1], &dims[1..]].concat());
        let pieces = match is_reversed {
            true => [b.slice_axis(made, 0, 1, count), initial],
            false => [initial, b.slice_axis(made, 0, 0, count - 1)],
        };
        b.concatenate(&pieces, 0)
    }

    fn invariant(&mut self, b: &mut Builder, value: Value) -> Value {
        let node = self.scan.body.producer(value);
        if let Op::Parameter(position, _) = node.op {
            return self.scan.operands[position];
        }
        if !self.invariants.contains_key(&value) {
            let operands: Values = node.operands.iter().map(|&operand| self.invariant(b, operand)).collect();
            self.invariants.extend(node.results().zip(b.push(node.op.clone(), &operands)));
        }
        self.invariants[&value]
    }
}
