//! Gives each of two softmaxes its own matmuls, where the program adds their weights first, as differential attention
//! does.
//!
//! ```text
//! o = (p - lambda * r) @ v      =>      o = p @ v - (lambda * r) @ v
//! ```

use ferrox_ir::{BinaryOp, Dot, ElementType, Graph, Op, Value, Values, rewrite_graph};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use super::candidates::is_exponential;
use super::scalars::is_wide;

/// `None` unless the exponentials of two of `scores` are added.
pub fn split(graph: &Graph, scores: &[Value]) -> Option<Graph> {
    // For each function of one score: which scores, and whether it has taken their exponential.
    let mut origins: FxHashMap<Value, (Value, bool)> = scores.iter().map(|&own| (own, (own, false))).collect();
    let mut sums = FxHashSet::default();
    for (_, node) in graph.nodes().filter(|(_, node)| node.op.is_elementwise() || is_rearranging(&node.op)) {
        let known: Vec<_> = node.operands.iter().filter_map(|operand| origins.get(operand).copied()).collect();
        match (&node.op, &known[..]) {
            (Op::Binary(BinaryOp::Add | BinaryOp::Sub), [(lhs, true), (rhs, true)]) if lhs != rhs => {
                _ = sums.insert(node.result())
            }
            (op, [(own, _), ..]) => {
                let is_exponential = is_exponential(op) || known.iter().any(|&(_, is_exponential)| is_exponential);
                origins.entry(node.result()).or_insert((*own, is_exponential));
            }
            _ => {}
        }
    }
    // In the new graph, each sum or view of one, with its op and its terms.
    let mut mixtures = FxHashMap::<Value, (Op, [Value; 2])>::default();
    (!sums.is_empty()).then(|| {
        rewrite_graph(graph, |b, node, operands| {
            let results = b.push(node.op.clone(), operands);
            let mixed =
                operands.iter().enumerate().find_map(|(side, operand)| Some((side, mixtures.get(operand)?.clone())));
            match (&node.op, mixed) {
                (op, _) if node.results().any(|result| sums.contains(&result)) => {
                    mixtures.insert(results[0], (op.clone(), [operands[0], operands[1]]));
                }
                (op, Some((_, (sum, terms))))
                    if is_rearranging(op) || matches!(*op, Op::Convert(to) if is_wide(to)) =>
                {
                    mixtures.insert(results[0], (sum, terms.map(|term| b.op(op.clone(), &[term]))));
                }
                (Op::Dot(dot), Some((side, (sum, terms)))) if is_wide(dot.result) => {
                    let matmuls = terms.map(|term| {
                        let mut operands = Values::from(operands);
                        operands[side] = term;
                        b.op(Op::Dot(Box::new(Dot { result: ElementType::F32, ..*dot.clone() })), &operands)
                    });
                    let total = b.op(sum, &matmuls);
                    return smallvec![b.convert(total, dot.result)];
                }
                _ => {}
            }
            results
        })
    })
}

fn is_rearranging(op: &Op) -> bool {
    matches!(op, Op::Reshape(_) | Op::Transpose(_))
}
