//! Turns a multiplication that is only added or subtracted into a fused multiply-add, and `1 / (1 + exp(-x))` into a
//! logistic.
//!
//! Doing this on the graph, and not in a back end, gives an elementwise result the same bits in whichever kernel
//! computes it.
//!
//! ```text
//! m = multiply a, b      =>      y = fma a, b, c
//! y = add m, c
//! ```

use ferrox_ir::{BinaryOp, ElementType, Graph, Node, Op, UnaryOp, Value, rewrite_graph};

use crate::Context;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    let uses = graph.use_counts();
    rewrite_graph(graph, |b, node, operands| {
        let is_lone_multiply = |side: &usize| {
            let value = node.operands[*side];
            uses[value] == 1
                && graph.producer(value).op == Op::Binary(BinaryOp::Mul)
                && matches!(graph.ty(value).element, ElementType::F32 | ElementType::F64)
        };
        if let Op::Binary(op @ (BinaryOp::Add | BinaryOp::Sub)) = node.op
            && let Some(side) = (0..2).rev().find(is_lone_multiply)
            && cx.allows("form a multiply-add", node)
        {
            let factors = &b.producer(operands[side]).operands;
            let mut terms = [factors[0], factors[1], operands[1 - side]];
            if op == BinaryOp::Sub {
                let negated = if side == 0 { 2 } else { 0 };
                terms[negated] = b.unary(UnaryOp::Neg, terms[negated]);
            }
            return b.push(Op::Fma, &terms);
        }
        if let Some(chain) = logistic_chain(graph, node)
            && chain.iter().all(|&value| uses[value] == 1)
            && cx.allows("form a logistic", node)
        {
            let sum = &b.producer(operands[1]).operands;
            let power = sum[usize::from(b.splat(sum[0]).is_some())];
            let argument = b.producer(b.producer(power).operands[0]).operands[0];
            return b.push(Op::Unary(UnaryOp::Logistic), &[argument]);
        }
        b.push(node.op.with_bodies(|body| run(body, cx)), operands)
    })
}

/// The sum and the exponential of `1 / (1 + exp(-x))`, which is how JAX writes its logistic.
fn logistic_chain(graph: &Graph, node: &Node) -> Option<[Value; 2]> {
    let (Op::Binary(BinaryOp::Div), &[numerator, sum]) = (&node.op, &node.operands[..]) else { return None };
    let is_float = matches!(graph.ty(sum).element, ElementType::F32 | ElementType::Bf16);
    let is_one = |value| is_float && graph.splat(value).is_some_and(|scalar| scalar.f64_at(0) == 1.0);
    let terms = graph.operands_of(sum, &Op::Binary(BinaryOp::Add)).filter(|_| is_one(numerator))?;
    let power = terms[1 - terms.iter().position(|&term| is_one(term))?];
    graph.operands_of(graph.operands_of(power, &Op::Unary(UnaryOp::Exp))?[0], &Op::Unary(UnaryOp::Neg))?;
    Some([sum, power])
}
