//! Joins matmuls whose results are added into one matmul with a longer K dimension.
//!
//! Such sums are common: a LoRA layer, and the gradient of any input that several layers read. The pipelined kernel
//! reads each segment of K from where it lies, so the concatenations are never stored, and nor is any term.
//!
//! ```text
//! before:  y = (dot x, w) + (dot u, v) * 0.25
//! after:   y = dot (concatenate x, u * 0.25), (concatenate w, v)
//! ```
//!
//! The terms are no longer rounded one by one, and a scaled term has one rounding of its operand in place of two of its
//! result. Matmuls are never joined across another term, as in `(x @ w + r) + u @ v`, since `r` may cancel the first.

use cranelift_entity::EntitySet;
use ferrox_fusion::{Copied, MOST_SEGMENTS, is_pipelined};
use ferrox_ir::{BinaryOp, Builder, ElementType, Graph, Literal, Node, Op, Ragged, Value, rewrite_graph};
use ferrox_kernel_ir::VECTOR_BYTES;
use ferrox_tile::gemm::SourceKind;
use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::simplify::Uses;
use crate::Context;

/// A factor beyond this, or below its reciprocal, might overflow an operand or flush it to zero. LoRA's are near 1.
const MOST_FACTOR: f64 = 1024.0;

/// A term of a sum, which is `value` times a constant, if there is one.
#[derive(Clone, Copy)]
struct Term<'a> {
    value: Value,
    factor: Option<&'a Literal>,
}

#[derive(Default)]
struct Sum<'a> {
    terms: Vec<Term<'a>>,
    /// The results of its additions.
    parts: Vec<Value>,
}

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !graph.any_node(&is_pipelined) {
        return graph.clone();
    }
    let (uses, mut inner_sums, mut sums) = (graph.use_counts(), EntitySet::<Value>::new(), FxHashMap::default());
    for (_, node) in graph.nodes().rev().filter(|(_, node)| node.op == Op::Binary(BinaryOp::Add)) {
        let mut sum = Sum::default();
        if !inner_sums.contains(node.result()) && sum.take_apart(graph, &uses, node) && sum.is_joinable(graph, &uses) {
            inner_sums.extend(sum.parts);
            sums.insert(node.result(), sum.terms);
        }
    }
    let mut rebuilt = FxHashMap::default();
    rewrite_graph(graph, |b, node, operands| {
        rebuilt.extend(node.operands.iter().copied().zip(operands.iter().copied()));
        let sum = node.results().next().and_then(|result| sums.get(&result));
        let Some(terms) = sum.filter(|_| cx.allows("join a sum of matmuls", node)) else {
            return b.push(node.op.with_bodies(|body| run(body, cx)), operands);
        };
        let joined = join(b, graph, terms, &rebuilt);
        smallvec![b.reshape(joined, &graph.ty(node.result()).dims)]
    })
}

impl<'a> Sum<'a> {
    /// Appends the terms of an addition, and says whether they are few enough. Only a value that nothing else reads is
    /// taken apart.
    fn take_apart(&mut self, graph: &'a Graph, uses: &Uses, addition: &Node) -> bool {
        let unshaped = |mut value: Value| {
            while uses[value] == 1 && matches!(graph.producer(value).op, Op::Reshape(_)) {
                value = graph.producer(value).operands[0];
            }
            value
        };
        self.parts.push(addition.result());
        self.parts.len() < MOST_SEGMENTS
            && addition.operands.iter().map(|&operand| unshaped(operand)).all(|value| {
                let node = graph.producer(value);
                let constant =
                    || (0..2).find_map(|side| Some((graph.splat(node.operands[side])?, node.operands[1 - side])));
                match node.op {
                    Op::Binary(BinaryOp::Add) if uses[value] == 1 => return self.take_apart(graph, uses, node),
                    Op::Binary(BinaryOp::Mul) if let (1, Some((factor, operand))) = (uses[value], constant()) => {
                        self.terms.push(Term { value: unshaped(operand), factor: Some(factor) });
                    }
                    _ => self.terms.push(Term { value, factor: None }),
                }
                true
            })
    }

    /// Whether the terms are matmuls of one kind, and one is large.
    fn is_joinable(&self, graph: &Graph, uses: &Uses) -> bool {
        let kind = |&Term { value, .. }: &Term| {
            let node = graph.producer(value);
            (&node.op, graph.ty(value), [0, 1].map(|side| graph.ty(node.operands[side]).element), node.operands.get(2))
        };
        self.terms.iter().any(|term| is_pipelined(graph, graph.producer(term.value)))
            && self.terms.iter().all(|term| uses[term.value] == 1 && has_plain_operands(graph, term))
            && self.terms.iter().map(kind).all_equal()
    }
}

/// Whether the term is a matmul whose operands the TMA can copy, and whose factor one of them can take.
fn has_plain_operands(graph: &Graph, term: &Term) -> bool {
    let node = graph.producer(term.value);
    if !node.op.is_matmul() || matches!(node.op, Op::RaggedDot(dot) if dot.ragged == Ragged::Contraction) {
        return false;
    }
    let lhs = graph.ty(node.operands[0]);
    let is_copied = |side| {
        let Copied { kind, k_is_minor, .. } = Copied::of_operand(graph, node, side);
        matches!(kind, SourceKind::Strided(_)) && (k_is_minor || lhs.element.bytes() == 2)
    };
    // The scaled operand is stored, so it must be small, and of a type with the range of the sums.
    let takes_factor = matches!(lhs.element, ElementType::Bf16 | ElementType::F32)
        && lhs.element == graph.ty(term.value).element
        && (lhs.dims[2] * lhs.element.bytes()).is_multiple_of(VECTOR_BYTES)
        && lhs.count() < graph.ty(term.value).count();
    let is_moderate = |factor: &Literal| (1.0 / MOST_FACTOR..=MOST_FACTOR).contains(&factor.f64_at(0).abs());
    term.factor.is_none_or(|factor| takes_factor && is_moderate(factor)) && (0..2).all(is_copied)
}

fn join(b: &mut Builder, graph: &Graph, matmuls: &[Term], rebuilt: &FxHashMap<Value, Value>) -> Value {
    let operand = |node: &Node, position: usize| rebuilt[&node.operands[position]];
    let nodes = matmuls.iter().map(|term| graph.producer(term.value)).collect_vec();
    let lhs = nodes.iter().zip(matmuls).map(|(node, term)| scaled(b, operand(node, 0), term.factor)).collect_vec();
    let rhs = nodes.iter().map(|node| operand(node, 1)).collect_vec();
    let offsets = (2..nodes[0].operands.len()).map(|position| operand(nodes[0], position));
    let operands = [b.concatenate(&lhs, 2), b.concatenate(&rhs, 1)].into_iter().chain(offsets).collect_vec();
    b.op(nodes[0].op.clone(), &operands)
}

fn scaled(b: &mut Builder, value: Value, factor: Option<&Literal>) -> Value {
    let Some(factor) = factor else { return value };
    let factor = b.filled(factor.clone(), &b.dims(value));
    b.mul(value, factor)
}
