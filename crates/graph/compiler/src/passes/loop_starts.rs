//! Gives loops' carries memory of their own: unfilled if the loop overwrites it all, and else filled where it lies.
//!
//! JAX starts every stacked output of a scan as zeros, which would cost a pass over memory that nothing reads.
//!
//! ```text
//! ys = broadcast 0               =>      ys = undefined
//! for t: ys[t] = step(..)                for t: ys[t] = step(..)
//! ```

use ferrox_fusion::{in_place_targets, is_updated_in_place};
use ferrox_ir::{Builder, ElementType, Graph, Literal, Op, Value, Values, rewrite_graph};

use super::scans::form::{Role, Scan};
use crate::Context;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    let uses = graph.use_counts();
    rewrite_graph(graph, |b, node, operands| {
        let (op, mut operands) = (node.op.with_bodies(|body| run(body, cx)), Values::from_slice(operands));
        let overwritten = overwritten_operands(graph, &node.op, &node.operands);
        for (position, (operand, &old)) in operands.iter_mut().zip(&node.operands).enumerate() {
            if overwritten.contains(&position) && cx.allows("leave a carry unfilled", node) {
                *operand = b.op(Op::Undefined(graph.ty(old).clone()), &[]);
            } else if graph.splat(old).is_some()
                && uses[old] > 1
                && is_carry(&op, position)
                && cx.allows("fill a carry in place", node)
            {
                *operand = own_copy(b, *operand);
            }
        }
        b.push(op, &operands)
    })
}

fn is_carry(op: &Op, position: usize) -> bool {
    match op {
        Op::While { body, .. } | Op::Repeat { body, .. } => position < body.results().len(),
        Op::Slices { body, .. } => (0..body.results().len()).any(|result| is_updated_in_place(body, position, result)),
        _ => false,
    }
}

/// The operands that `op` replaces in place and entirely, without reading them.
fn overwritten_operands(graph: &Graph, op: &Op, operands: &[Value]) -> Vec<usize> {
    match op {
        Op::Repeat { count, body } => {
            let roles = Scan::of(graph, *count, body, operands).map_or(Vec::new(), |scan| scan.roles);
            let is_in_place = |carry: usize| !in_place_targets(body, body.producer(body.results()[carry])).is_empty();
            (0..roles.len()).filter(|&carry| matches!(roles[carry], Role::Output(_)) && is_in_place(carry)).collect()
        }
        Op::Slices { body, .. } => {
            let uses = body.use_counts();
            let overwritten = body.nodes().flat_map(|(_, node)| {
                let carries = overwritten_operands(body, &node.op, &node.operands).into_iter();
                carries.map(|carry| node.operands[carry])
            });
            let parameters =
                overwritten.filter(|&value| uses[value] == 1).filter_map(|value| body.parameter_position(value));
            parameters.filter(|&position| is_carry(op, position)).collect()
        }
        _ => Vec::new(),
    }
}

/// Equal splats are one value, which would be filled once and then copied. Updates of distinct arrays are distinct.
fn own_copy(b: &mut Builder, splat: Value) -> Value {
    let (ty, zero) = (b.ty(splat).clone(), b.constant(Literal::integer(ElementType::I32, 0)));
    let operands = [b.op(Op::Undefined(ty.clone()), &[]), splat].into_iter().chain(ty.dims.iter().map(|_| zero));
    let filled = b.op(Op::DynamicUpdateSlice, &operands.collect::<Values>());
    if in_place_targets(b, b.producer(filled)).is_empty() { splat } else { filled }
}
