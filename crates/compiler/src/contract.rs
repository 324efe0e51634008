//! Turns a product that is only added or subtracted into a fused multiply-add.
//!
//! Doing this on the graph, and never in a back end, gives an element the same bits in whichever kernel computes it.

use ferrox_ir::{BinaryOp, ElementType, Graph, Op, UnaryOp, rewrite_graph};

use crate::with_bodies;

pub fn run(graph: &Graph) -> Graph {
    let uses = graph.use_counts();
    rewrite_graph(graph, |b, node, operands| {
        let is_lone_product = |side: &usize| {
            let value = node.operands[*side];
            uses[value] == 1
                && graph.producer(value).op == Op::Binary(BinaryOp::Mul)
                && matches!(graph.ty(value).element, ElementType::F32 | ElementType::F64)
        };
        if let Op::Binary(op @ (BinaryOp::Add | BinaryOp::Sub)) = node.op
            && let Some(side) = (0..2).rev().find(is_lone_product)
        {
            let factors = &b.producer(operands[side]).operands;
            let mut terms = [factors[0], factors[1], operands[1 - side]];
            if op == BinaryOp::Sub {
                let negated = if side == 0 { 2 } else { 0 };
                terms[negated] = b.unary(UnaryOp::Neg, terms[negated]);
            }
            return b.push(Op::Fma, &terms);
        }
        b.push(with_bodies(&node.op, run), operands)
    })
}
