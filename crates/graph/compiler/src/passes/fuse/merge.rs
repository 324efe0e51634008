//! Merges pairs of kernels, the most profitable first, until no pair gains.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::iter::successors;

use ferrox_ir::Value;
use itertools::Itertools;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::clusters::{Cluster, ClusterId, Clusters, MOST_CODE};
use crate::Context;

/// Instructions up to which a kernel takes in unrelated work. Each such mixture is one more kernel to assemble.
const MOST_UNRELATED_CODE: f64 = 400.0;
/// Outside a loop, one launch is not worth the assembly of a longer kernel.
const MOST_CODE_FOR_A_LAUNCH: f64 = 800.0;
/// A share of the shorter kernel's time. A smaller gain is within the model's error.
const LEAST_GAIN: f64 = 0.1;
/// The same for a pipelined matmul. Most of its time is the same either way, and is predicted more closely.
const LEAST_PIPELINED_GAIN: f64 = 0.01;
/// The time of a long kernel, in launches.
const LONG: f64 = 20.0;

/// How many of the next kernels, in order, each is paired with when there are many to choose from.
const NEAREST: usize = 3;

/// Which pairs are tried. Each kind includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Partners {
    /// A kernel and one that reads its output, if either is long. Short kernels that merged with one another first
    /// could come to lie between two long ones, and keep those apart.
    LongReaders,
    /// A kernel and one that reads its output.
    Readers,
    /// Kernels that read the same value.
    Siblings,
    /// Any two that are so small that the launch is most of their time.
    Neighbours,
}

type Pair = (ClusterId, ClusterId);

/// A merge that would save `gain` seconds. Offers are ordered by that.
struct Offer {
    gain: f64,
    pair: Pair,
    merged: Cluster,
}

impl Ord for Offer {
    fn cmp(&self, other: &Self) -> Ordering {
        self.gain.total_cmp(&other.gain).then(other.pair.cmp(&self.pair))
    }
}

impl PartialOrd for Offer {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Offer {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Offer {}

impl Clusters<'_> {
    pub fn merge(&mut self, partners: Partners, cx: &Context) {
        let _span = tracing::debug_span!("merge").entered();
        loop {
            let fresh = self.pairs(partners).into_iter().filter(|&pair| self.tried.insert(pair)).collect_vec();
            let offers: Vec<_> = fresh.par_iter().with_min_len(8).filter_map(|&pair| self.offer(pair)).collect();
            if offers.is_empty() {
                return;
            }
            self.accept(offers.into(), cx);
        }
    }

    /// An offer whose kernels have since grown is made again when its turn comes, and not at each change, so that a
    /// kernel with many neighbours costs one plan for each.
    fn accept(&mut self, mut offers: BinaryHeap<Offer>, cx: &Context) {
        let mut merged_into = FxHashMap::<ClusterId, ClusterId>::default();
        let mut offered_again = FxHashSet::default();
        while let Some(offer) = offers.pop() {
            let current = |id| successors(Some(id), |id| merged_into.get(id).copied()).last().unwrap_or(id);
            let pair = (current(offer.pair.0), current(offer.pair.1));
            let renewed = match pair == offer.pair {
                true => Some(offer),
                false => offered_again.insert(pair).then(|| self.offer(pair)).flatten(),
            };
            match renewed {
                Some(offer) if offers.peek().is_some_and(|next| next.gain > 1.25 * offer.gain) => offers.push(offer),
                Some(offer) if cx.allows("merge two kernels", self.graph.node(self.all[pair.1].roots[0])) => {
                    merged_into.extend(
                        self.replace(pair, offer.merged).into_iter().flat_map(|id| [(pair.0, id), (pair.1, id)]),
                    )
                }
                _ => {}
            }
        }
    }

    fn pairs(&self, partners: Partners) -> Vec<Pair> {
        let is_kernel = |id: &ClusterId| self.all[*id].kernel.is_some();
        let mut pairs = Vec::new();
        for id in self.kernels() {
            pairs.extend(self.successors(id).filter(is_kernel).map(|reader| (id, reader)));
        }
        if partners == Partners::LongReaders {
            pairs.retain(|&(a, b)| !self.is_tiny(a, LONG) || !self.is_tiny(b, LONG));
        }
        let mut pair_up = |ids: &mut dyn Iterator<Item = ClusterId>| {
            let ids = ids.sorted_by_key(|&id| self.all[id].rank).collect_vec();
            for (position, &id) in ids.iter().enumerate() {
                pairs.extend(ids[position + 1..].iter().take(NEAREST).map(|&other| (id, other)));
            }
        };
        if partners >= Partners::Siblings {
            // Sharing a small value saves nothing, and would couple layers that are otherwise alike.
            for (value, readers) in self.readers.iter().filter(|(_, readers)| readers.len() > 1) {
                let count = |value| self.graph.ty(value).count();
                let matters =
                    |id: &ClusterId| self.all[*id].inputs.iter().all(|&input| count(input) <= 16 * count(value));
                pair_up(&mut readers.iter().copied().filter(is_kernel).filter(matters));
            }
        }
        if partners >= Partners::Neighbours {
            pair_up(&mut self.kernels().filter(|&id| self.is_tiny(id, 2.0)));
        }
        pairs.into_iter().map(|(a, b)| (a.min(b), a.max(b))).sorted_unstable().dedup().collect()
    }

    fn is_tiny(&self, id: ClusterId, launches: f64) -> bool {
        self.all[id].seconds() < launches * self.target.launch_seconds
    }

    fn offer(&self, (a, b): Pair) -> Option<Offer> {
        let (first, last) = self.in_order((a, b));
        let code = |id: ClusterId| self.all[id].kernel.map_or(0.0, |kernel| kernel.code);
        let most_code = match a != b && self.shares_data(first, last) {
            true if self.repeats || !self.is_tiny(a, 4.0) && !self.is_tiny(b, 4.0) => MOST_CODE,
            true => MOST_CODE_FOR_A_LAUNCH,
            false if a != b && self.repeats && self.hands_over_scalars(first, last) => MOST_CODE,
            false if a == b || !self.is_tiny(a, 2.0) && !self.is_tiny(b, 2.0) => return None,
            false if code(a).min(code(b)) > MOST_UNRELATED_CODE / 2.0 => return None,
            false => MOST_UNRELATED_CODE,
        };
        self.between(first, last).filter(|_| !self.would_copy_a_target(a, b) && !self.would_copy_a_target(b, a))?;
        let merged = self.plan(&[a, b], &self.outputs(&[a, b]), None)?;
        let seconds = [a, b].map(|id| self.all[id].seconds());
        let gain = seconds[0] + seconds[1] - merged.seconds();
        let least_gain = if merged.matmul.is_some() { LEAST_PIPELINED_GAIN } else { LEAST_GAIN };
        let is_worthwhile =
            gain > least_gain * seconds[0].min(seconds[1]) && merged.fits(&[&self.all[a], &self.all[b]], most_code);
        is_worthwhile.then_some(Offer { gain, pair: (a, b), merged })
    }

    /// Whether what `last` reads of the inputs and outputs of `first` is a fair part of what either moves.
    fn shares_data(&self, first: ClusterId, last: ClusterId) -> bool {
        let touched = |id: ClusterId| self.all[id].inputs.iter().copied().chain(self.results(&self.all[id].roots));
        let count = |value| self.graph.ty(value).count();
        let is_shared = |&value: &Value| self.owner(value) == first || self.readers[value].contains(&first);
        let shared = self.all[last].inputs.iter().copied().filter(is_shared).map(count).max().unwrap_or(0);
        // However large a matmul's operands are, its results are best used where they are made.
        let follows_matmul = self.all[first].kernel.is_some_and(|kernel| kernel.has_matmuls)
            && self.all[last].inputs.iter().any(|&input| self.owner(input) == first);
        follows_matmul || [first, last].into_iter().any(|id| touched(id).all(|value| count(value) <= 16 * shared))
    }

    /// Whether `first` computes only scalars, such as the step of an iterative solver, and `last` waits for some of them.
    fn hands_over_scalars(&self, first: ClusterId, last: ClusterId) -> bool {
        self.outputs(&[first]).into_iter().all(|output| self.graph.ty(output).count() == 1)
            && self.all[last].inputs.iter().any(|&input| self.owner(input) == first)
    }

    /// Does nothing if another merge has since put a cluster on a path between the two.
    fn replace(&mut self, pair: Pair, merged: Cluster) -> Option<ClusterId> {
        let (first, last) = self.in_order(pair);
        let between = self.between(first, last)?;
        self.bring_together(first, last, between);
        let (_, last) = (self.remove(first), self.remove(last));
        Some(self.add(Cluster { rank: last.rank, ..merged }))
    }

    fn in_order(&self, (a, b): Pair) -> Pair {
        if self.all[a].rank < self.all[b].rank { (a, b) } else { (b, a) }
    }
}
