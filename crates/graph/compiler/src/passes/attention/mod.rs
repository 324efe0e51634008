//! Finds attention and its gradients, and replaces the matmuls that make them with [`Op::Attention`], or on the CPU
//! with loops over blocks. Neither stores the matrix of scores, whose traffic is most of the cost otherwise.
//!
//! ```text
//! s = q @ transpose(k)
//! p = softmax(select(mask, s * scale, -inf))      =>      o = attention q, k, v, packed(mask)
//! o = p @ v
//! ```
//!
//! Nothing is matched by its spelling. From each matmul that might be the scores, [`trace`] follows every user, with
//! [named axes](axes), and works out what each value means: a [function of one score](scalars), or a
//! [polynomial] in the softmax and its sums. The [site] is fused if all of those end in matmuls
//! whose polynomials are those of attention. Any other user, which would need the scores, leaves the program as it is.

mod axes;
mod emit;
mod f16;
mod fused;
mod polynomial;
mod scalars;
mod site;
mod trace;

use cranelift_entity::SecondaryMap;
use ferrox_ir::{Graph, Node, NodeId, Op, UnaryOp, Value, rewrite_graph};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use self::emit::Emitter;
use self::site::Site;
use crate::Context;

/// The nodes that use each value, where `None` stands for the graph's results.
type Users = SecondaryMap<Value, SmallVec<[Option<NodeId>; 2]>>;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !graph.any_node(&|_, node| node.op == Op::Unary(UnaryOp::Exp)) {
        return graph.clone();
    }
    let mut emitters: Vec<_> = sites(graph, cx).into_iter().map(|site| Emitter::new(site, cx.target)).collect();
    let mut exits = FxHashMap::default();
    for (index, emitter) in emitters.iter().enumerate() {
        exits.extend(emitter.exits().enumerate().map(|(exit, value)| (value, (index, exit))));
    }
    let mut translated = FxHashMap::default();
    rewrite_graph(graph, |b, node, operands| {
        let results = match node.results().next().and_then(|result| exits.get(&result)) {
            Some(&(index, exit)) => {
                let parameters = b.parameters().to_vec();
                let translate =
                    |value| graph.parameter_position(value).map_or_else(|| translated[&value], |at| parameters[at]);
                smallvec![emitters[index].exit(b, exit, &translate)]
            }
            None => b.push(node.op.with_bodies(|body| run(body, cx)), operands),
        };
        translated.extend(node.results().zip(results.iter().copied()));
        results
    })
}

fn sites(graph: &Graph, cx: &Context) -> Vec<Site> {
    let mut users = Users::new();
    for (id, node) in graph.nodes() {
        node.operands.iter().for_each(|&operand| users[operand].push(Some(id)));
    }
    graph.results().iter().for_each(|&result| users[result].push(None));
    let fewest = fused::fewest_scores(cx.target);
    let matmuls =
        graph.nodes().filter(|(_, node)| matches!(node.op, Op::Dot(_)) && graph.ty(node.result()).count() >= fewest);
    let site = |scores: &Node| {
        let site = Site::new(graph, &users, trace::follow(graph, &users, scores.result())?, cx.target)?;
        cx.allows("fuse attention", scores).then_some(site)
    };
    matmuls.filter_map(|(_, node)| site(node)).collect()
}
