//! Local rewrites, applied as each node is rebuilt, so that one linear sweep reaches a normal form.
//!
//! No rewrite here changes a result, except that constants are folded with correctly rounded maths functions.

mod arithmetic;
mod constants;
mod control;
mod movement;
mod one_hot;

use cranelift_entity::SecondaryMap;
use ferrox_ir::{Builder, Graph, Node, Op, Value, Values, rewrite_graph};

type Uses = SecondaryMap<Value, u32>;

pub fn run(graph: &Graph) -> Graph {
    let uses = graph.use_counts();
    rewrite_graph(graph, |b, node, operands| translate(b, &uses, node, operands))
}

fn inline(b: &mut Builder, graph: &Graph, arguments: &[Value]) -> Values {
    let uses = graph.use_counts();
    b.inline_with(graph, arguments, |b, node, operands| translate(b, &uses, node, operands))
}

fn translate(b: &mut Builder, uses: &Uses, node: &Node, operands: &[Value]) -> Values {
    let used = || node.results().map(|result| uses[result] > 0).collect::<Vec<_>>();
    match &node.op {
        Op::While { .. } | Op::Repeat { .. } => control::simplify_loop(b, &node.op, operands, used()),
        Op::Case(branches) => control::simplify_case(b, branches, operands, &used()),
        // Its kernel has been shown to fit as it is.
        Op::Slices { .. } => b.push(node.op.clone(), operands),
        op => {
            let mut op = op.clone();
            op.regions_mut().into_iter().for_each(|region| *region = run(region).into());
            emit_all(b, op, operands)
        }
    }
}

/// Adds the simplest equivalent of a node whose operands are already simplified.
fn emit_all(b: &mut Builder, op: Op, operands: &[Value]) -> Values {
    // What the rules replace is dropped when the graph is finished.
    let results = b.push(op.clone(), operands);
    if op.has_effects() || matches!(op, Op::Barrier | Op::AfterAll) {
        return results;
    }
    let single = |value: Value| Values::from_slice(&[value]);
    constants::without_empty_arrays(b, &op, operands, &results)
        .or_else(|| constants::fold(b, &op, operands, &results))
        .or_else(|| arithmetic::reduction(b, &op, operands, &results))
        .or_else(|| one_hot::sum(b, &op, operands, results[0]).map(single))
        .or_else(|| arithmetic::elementwise(b, &op, operands, results[0]).map(single))
        .or_else(|| arithmetic::gemm(b, &op, operands).map(single))
        .or_else(|| movement::simplify(b, &op, operands, results[0]).map(single))
        .unwrap_or(results)
}

fn emit(b: &mut Builder, op: Op, operands: &[Value]) -> Value {
    emit_all(b, op, operands)[0]
}

fn reshape(b: &mut Builder, operand: Value, dims: &[usize]) -> Value {
    if b.ty(operand).dims[..] == *dims { operand } else { emit(b, Op::Reshape(dims.into()), &[operand]) }
}

fn broadcast(b: &mut Builder, operand: Value, dims: &[usize], axes: &[usize]) -> Value {
    emit(b, Op::Broadcast { dims: dims.into(), axes: axes.into() }, &[operand])
}
