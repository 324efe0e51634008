//! Stops storing a value when its readers can compute it for less than it costs to write it and read it back.

use ferrox_fusion::{UNROLLED, in_place_targets};
use ferrox_ir::{NodeId, Op};
use itertools::Itertools;
use rayon::prelude::*;

use super::clusters::{Cluster, ClusterId, Clusters, MOST_CODE};
use crate::Context;

/// A value of this size that is this many times larger than what it is computed from, such as a mask of indices, may not
/// fit in memory at all. Not storing it is worth the time of this many more evaluations.
const HUGE_BYTES: usize = 1 << 31;
const HUGE_GROWTH: usize = 1 << 10;
const SPARE_EVALUATIONS: f64 = 4.0;

/// Each cluster that a decision removes, and what takes its place.
type Changes = Vec<(ClusterId, Option<Cluster>)>;

/// A decision about a root, which holds for as long as the clusters that it involves are unchanged.
struct Forecast {
    root: NodeId,
    involved: Vec<ClusterId>,
    changes: Option<Changes>,
}

impl Clusters<'_> {
    /// Takes the roots in order, so that each decision knows what its value is computed from.
    pub fn recompute(&mut self, counts_launches: bool, cx: &Context) {
        let _span = tracing::debug_span!("recompute").entered();
        let roots = self.graph.nodes().map(|(id, _)| id).filter(|&id| self.owners[id].is_some()).collect_vec();
        let forecast = |clusters: &Self, root: NodeId| Forecast {
            root,
            involved: clusters.involved(root),
            changes: clusters.without(root, counts_launches),
        };
        // Most decisions are out of reach of the earlier ones, so all are first made in parallel.
        let mut forecasts: Vec<_> = roots.par_iter().with_min_len(16).map(|&root| forecast(self, root)).collect();
        // Stale ones are made again in parallel too, and further ahead the longer it is since a change spoiled any.
        let mut lookahead = 1;
        for position in 0..forecasts.len() {
            let is_stale = |forecast: &Forecast| forecast.involved != self.involved(forecast.root);
            if is_stale(&forecasts[position]) {
                let stale = forecasts[position..].iter_mut().take(lookahead).filter(|next| is_stale(next));
                stale.collect_vec().into_par_iter().for_each(|stale| *stale = forecast(self, stale.root));
                lookahead = (2 * lookahead).min(forecasts.len());
            }
            let Forecast { root, changes, .. } = &mut forecasts[position];
            let changes =
                changes.take().filter(|_| cx.allows("recompute a value in its readers", self.graph.node(*root)));
            for (id, replacement) in changes.unwrap_or_default() {
                let rank = self.remove(id).rank;
                replacement.map(|cluster| self.add(Cluster { rank, ..cluster }));
                lookahead = 1;
            }
        }
    }

    /// The clusters that the decision about a root depends on: its own, and those that read it.
    fn involved(&self, root: NodeId) -> Vec<ClusterId> {
        let readers = self.graph.node(root).results().flat_map(|result| &self.readers[result]);
        self.owners[root].iter().chain(readers).copied().collect()
    }

    /// The clusters that would replace the root's own and its readers, if they would be faster.
    fn without(&self, root: NodeId, counts_launches: bool) -> Option<Changes> {
        let (graph, node, owner) = (self.graph, self.graph.node(root), self.owners[root]?);
        let before = self.all[owner].kernel?.seconds;
        let value = node.result();
        // A long reduction is better shared by merging: inside a reader, it could no longer be stored for another.
        let is_long = matches!(node.op, Op::Reduce { .. })
            && graph.ty(node.operands[0]).count() > UNROLLED * graph.ty(value).count();
        // What follows a matmul or a reduction is computed once behind it, but by many blocks in front of a matmul.
        let follows =
            |test: fn(&Op) -> bool| self.all[owner].inputs.iter().any(|&input| test(&graph.producer(input).op));
        let feeds_matmul =
            self.readers[value].iter().any(|&id| self.all[id].kernel.is_some_and(|kernel| kernel.has_matmuls));
        // A value that is wider than its inputs, such as logits that are cast to f32, is dearer to store than they are.
        let widens =
            graph.ty(value).bytes() > self.all[owner].inputs.iter().map(|&input| graph.ty(input).bytes()).sum();
        // A matmul may read the parts of a concatenation where they lie.
        let is_cheap_to_read = if feeds_matmul { matches!(node.op, Op::Concatenate(_)) } else { widens };
        let should_merge = follows(Op::is_matmul) && !is_cheap_to_read
            || follows(|op| matches!(op, Op::Dft(_)))
            || feeds_matmul && follows(|op| matches!(op, Op::Reduce { .. }));
        // Whether a transpose is cheap to read through shows only once its readers have merged.
        let is_transpose = matches!(node.op, Op::Transpose(_));
        if ((is_long || should_merge || is_transpose) && !counts_launches)
            || node.op.is_matmul()
            || node.results().len() > 1
            || self.pinned.contains(value)
            || !in_place_targets(graph, node).is_empty()
        {
            return None;
        }

        let others: Vec<_> = self.outputs(&[owner]).into_iter().filter(|&output| output != value).collect();
        let remainder = if others.is_empty() { None } else { Some(self.plan(&[owner], &others, None)?) };
        let unsaved_launch = if counts_launches { 0.0 } else { self.target.launch_seconds };
        let mut gain = before - remainder.as_ref().map_or(unsaved_launch, Cluster::seconds);
        let read: usize = self.all[owner].inputs.iter().map(|&input| graph.ty(input).bytes()).sum();
        if graph.ty(value).bytes() >= HUGE_BYTES.max(HUGE_GROWTH * read) {
            gain += SPARE_EVALUATIONS * before;
        }
        let mut changes = vec![(owner, remainder)];
        for &reader in &self.readers[value] {
            let grown = self
                .plan(&[reader], &self.outputs(&[reader]), Some(value))
                .filter(|grown| grown.fits(&[&self.all[reader]], MOST_CODE))?;
            gain -= grown.seconds() - self.all[reader].seconds();
            if gain < 0.0 {
                return None;
            }
            changes.push((reader, Some(grown)));
        }
        // Where little is at stake, a second copy of the code only lengthens compilation.
        ((changes.len() <= 2 && (others.is_empty() || !feeds_matmul)) || gain > 0.5 * self.target.launch_seconds)
            .then_some(changes)
    }
}
