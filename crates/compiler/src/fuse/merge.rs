//! Merges pairs of kernels, the most profitable first, until no pair gains.

use ferrox_codegen::launch_seconds;
use itertools::Itertools;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::clusters::{Cluster, ClusterId, Clusters};

/// How many of the next kernels, in order, each is paired with when there are many to choose from.
const NEAREST: usize = 3;

/// Which pairs are tried. Each kind includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Partners {
    /// A kernel and one that reads its output.
    Readers,
    /// Kernels that read the same value.
    Siblings,
    /// Any two that are so small that the launch is most of their time.
    Neighbours,
}

type Pair = (ClusterId, ClusterId);

impl Clusters<'_> {
    pub fn merge(&mut self, partners: Partners) {
        let mut offers = FxHashMap::<Pair, Option<(f64, Cluster)>>::default();
        loop {
            let pairs = self.pairs(partners);
            let fresh = pairs.iter().copied().filter(|pair| !offers.contains_key(pair)).collect_vec();
            offers.extend(fresh.par_iter().with_min_len(8).map(|&pair| (pair, self.offer(pair))).collect::<Vec<_>>());
            let gains = pairs.into_iter().filter_map(|pair| Some((offers[&pair].as_ref()?.0, pair)));
            let best_first = gains.sorted_by(|a, b| b.0.total_cmp(&a.0)).collect_vec();
            if best_first.is_empty() {
                return;
            }
            // A kernel whose better partner has just changed waits a round, to be offered to the new one.
            let mut waiting = FxHashSet::default();
            for (_, pair) in best_first {
                let is_gone = |id: ClusterId| self.all[id].roots.is_empty();
                if is_gone(pair.0) || is_gone(pair.1) {
                    waiting.extend([pair.0, pair.1]);
                } else if !waiting.contains(&pair.0) && !waiting.contains(&pair.1) {
                    let (_, merged) = offers.insert(pair, None).flatten().expect("it had a gain");
                    self.replace(pair, merged);
                }
            }
        }
    }

    fn pairs(&self, partners: Partners) -> Vec<Pair> {
        let is_kernel = |id: &ClusterId| self.all[*id].kernel.is_some();
        let mut pairs = Vec::new();
        for id in self.kernels() {
            pairs.extend(self.successors(id).filter(is_kernel).map(|reader| (id, reader)));
        }
        let mut pair_up = |ids: &mut dyn Iterator<Item = ClusterId>| {
            let ids = ids.sorted_by_key(|&id| self.all[id].rank).collect_vec();
            for (position, &id) in ids.iter().enumerate() {
                pairs.extend(ids[position + 1..].iter().take(NEAREST).map(|&other| (id, other)));
            }
        };
        if partners >= Partners::Siblings {
            // Sharing a small value saves nothing, and would tie together layers that are otherwise alike.
            let shared =
                self.readers.iter().filter(|(value, readers)| readers.len() > 1 && self.graph.ty(*value).count() > 1);
            for (value, readers) in shared {
                let largest = |id: &ClusterId| {
                    self.all[*id].inputs.iter().map(|&input| self.graph.ty(input).count()).max().unwrap_or(0)
                };
                let matters =
                    |id: &ClusterId| 16 * self.graph.ty(value).count() >= largest(id) || self.is_tiny(*id, 4.0);
                pair_up(&mut readers.iter().copied().filter(is_kernel).filter(matters));
            }
        }
        if partners >= Partners::Neighbours {
            pair_up(&mut self.kernels().filter(|&id| self.is_tiny(id, 2.0)));
        }
        pairs.into_iter().map(|(a, b)| (a.min(b), a.max(b))).sorted_unstable().dedup().collect()
    }

    fn is_tiny(&self, id: ClusterId, launches: f64) -> bool {
        self.all[id].seconds() < launches * launch_seconds(self.target)
    }

    /// The merged cluster and the time that it would save, if any.
    fn offer(&self, (a, b): Pair) -> Option<(f64, Cluster)> {
        let (first, last) = self.in_order((a, b));
        self.between(first, last)?;
        let merged = self
            .plan(&[a, b], &self.outputs(&[a, b]), None)
            .filter(|merged| merged.fits(&[&self.all[a], &self.all[b]]))?;
        let gain = self.all[a].seconds() + self.all[b].seconds() - merged.seconds();
        (gain > 0.0).then_some((gain, merged))
    }

    /// Does nothing if another merge has since put a cluster on a path between the two.
    fn replace(&mut self, pair: Pair, merged: Cluster) {
        let (first, last) = self.in_order(pair);
        if let Some(between) = self.between(first, last) {
            self.bring_together(first, last, between);
            let (_, last) = (self.remove(first), self.remove(last));
            self.add(Cluster { rank: last.rank, ..merged });
        }
    }

    fn in_order(&self, (a, b): Pair) -> Pair {
        if self.all[a].rank < self.all[b].rank { (a, b) } else { (b, a) }
    }
}
