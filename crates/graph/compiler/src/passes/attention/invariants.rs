//! Moves the computation of a mask or a bias into the loop or the branch whose attention reads it.
//!
//! A region sees only an array in memory. Given the indices or the ids that the array follows from, the kernels need
//! never store it.
//!
//! ```text
//! mask = ids[:, None] == ids                      =>      for each layer:
//! for each layer: x = attention(x, mask)                      x = attention(x, ids[:, None] == ids)
//! ```

use ferrox_ir::{Builder, Graph, Op, Region, UnaryOp, Value, rewrite_graph};
use itertools::Itertools;

use super::candidates;
use super::fused::fewest_scores;
use super::recipe::{Recipe, is_cheap};
use crate::Context;

/// An array is computed in the region if it has this many times the elements of all that it is computed from. A table
/// of rotary embeddings may pass too, so sines and the like stay outside.
const LEAST_GROWTH: usize = 32;
/// Causal, windowed and segmented masks together take about half as many. Random bits take more, and stay outside.
const MOST_OPS: usize = 64;

pub fn sink(graph: &Graph, cx: &Context) -> Graph {
    rewrite_graph(graph, |b, node, operands| {
        // The operands of a branch start with its index, which its regions do not take.
        let (skipped, carries) = if node.op.is_loop() { (0, node.results().len()) } else { (1, 0) };
        let invariants =
            operands.iter().copied().skip(skipped).enumerate().skip(carries).filter(|_| node.op.is_control_flow());
        let sunk = invariants.filter_map(|(position, operand)| Some((position, recipe(b, operand, cx)?))).collect_vec();
        if sunk.is_empty()
            || !node.op.regions().iter().any(|region| candidates::are_in(region, cx.target))
            || !cx.allows("compute a mask where attention reads it", node)
        {
            return b.push(node.op.clone(), operands);
        }
        let is_kept = |position: &usize| sunk.iter().all(|(own, _)| own != position);
        let kept = (0..operands.len() - skipped).filter(is_kept).collect_vec();
        let leaves = sunk.iter().flat_map(|(_, recipe)| &recipe.leaves).copied().unique().collect_vec();
        let arguments = kept.iter().map(|position| operands[skipped + position]).chain(leaves.clone()).collect_vec();
        let mut op: Op = node.op.clone();
        for region in op.regions_mut() {
            let (mut inner, parameters) = Builder::with_parameters(b.types(&arguments));
            let leaf =
                |_: &mut Builder, leaf| parameters[kept.len() + leaves.iter().take_while(|&&own| own != leaf).count()];
            let computed = sunk.iter().map(|(position, recipe)| (*position, recipe.build(b, &mut inner, leaf)));
            let old = kept
                .iter()
                .copied()
                .zip(parameters.iter().copied())
                .chain(computed)
                .sorted()
                .map(|(_, value)| value)
                .collect_vec();
            let results = inner.inline(region, &old);
            *region = Region::new(inner.finish(&results));
        }
        b.push(op, &[&operands[..skipped], &arguments].concat())
    })
}

fn recipe(graph: &Graph, array: Value, cx: &Context) -> Option<Recipe> {
    let count = graph.ty(array).count();
    if count < fewest_scores(cx.target) / LEAST_GROWTH {
        return None;
    }
    let is_computed = |value: Value| {
        let node = graph.producer(value);
        let is_free = node.operands.is_empty() || node.op.is_view();
        let is_large = graph.ty(value).count() > count / LEAST_GROWTH;
        let is_function = matches!(node.op, Op::Unary(op) if !matches!(op, UnaryOp::Abs | UnaryOp::Neg | UnaryOp::Not));
        is_cheap(graph, node) && (is_free || is_large) && !is_function
    };
    let recipe = Recipe::of(graph, array, is_computed)?;
    let read: usize = recipe.leaves.iter().map(|&leaf| graph.ty(leaf).count()).sum();
    (read <= count / LEAST_GROWTH && recipe.nodes.len() <= MOST_OPS).then_some(recipe)
}
