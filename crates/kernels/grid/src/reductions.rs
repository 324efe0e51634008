//! Reduces a tile within each thread, then between lanes by shuffles, then between warps through shared memory.

use ferrox_ir::{Graph, Monoid, Node};
use ferrox_kernel_ir::{Binary, Builder, Comparison, Reg, Regs, WARP};
use itertools::{Itertools, izip};

use crate::preference::kept_index;
use crate::spread::Spread;
use crate::values::{Argument, Tile};
use crate::{Emitter, Obstacle};

/// A row is reduced in this many chains, as in the tile layer. A tree would keep more registers alive.
const CHAINS: usize = 4;

impl Emitter<'_> {
    /// Replicas end with the same bits, so a branch on the result is taken by the whole block.
    pub(crate) fn reduce(&mut self, frame: usize, node: &Node, axes: &[usize], body: &Graph) -> Result<(), Obstacle> {
        let (graph, (inputs, initial)) = (self.frames[frame].graph, node.operands.split_at(node.operands.len() / 2));
        let tiles = inputs.iter().map(|&value| Tile { frame, value }).collect_vec();
        let spread = self.home(tiles.iter().copied().find(|&tile| self.preference(tile).is_some()).unwrap_or(tiles[0]));
        let kept = spread.map(kept_index(&graph.ty(inputs[0]).dims, axes));
        let (home, elements) = (kept.without_repeats(), self.evaluate_each(frame, inputs, &spread)?);

        let of_result = |&result: &usize| {
            let members = kept.elements.iter().positions(|&element| element == result);
            combine_all(&mut self.b, body, members.map(|at| elements.iter().map(|input| input[at]).collect()))
        };
        let mut results = home.elements.iter().map(of_result).collect_vec();
        let reduced = izip!(&spread.threads, &kept.threads).positions(|(&before, &after)| before != 0 && after == 0);
        let (lane_bits, warp_bits): (Vec<_>, Vec<_>) = reduced.partition(|&bit| 1 << bit < WARP);
        for bit in lane_bits {
            results.iter_mut().for_each(|result| *result = combine_lanes(&mut self.b, body, result, 1 << bit));
        }
        if !warp_bits.is_empty() {
            results = self.combine_warps(body, &home, &results, &warp_bits);
        }
        if Monoid::of(body).is_none_or(|monoid| graph.splat(initial[0]) != Some(&monoid.identity())) {
            let initial: Regs = initial.iter().map(|&value| self.scalar(Tile { frame, value })).try_collect()?;
            results.iter_mut().for_each(|result| *result = combine(&mut self.b, body, &initial, result));
        }
        for (position, value) in node.results().enumerate() {
            let registers = results.iter().map(|result| result[position]).collect();
            self.give(Tile { frame, value }, Argument::Held(home.clone(), registers));
        }
        Ok(())
    }

    /// Every thread reads the partial results of all the warps that differ in `bits`.
    fn combine_warps(&mut self, body: &Graph, home: &Spread, partial: &[Regs], bits: &[usize]) -> Vec<Regs> {
        let warps = 1 << bits.len();
        let mut from = home.map(|index| index * warps);
        let elements = from.elements.iter().flat_map(|&first| first..first + warps).collect();
        let to = Spread { threads: from.threads.clone(), elements };
        bits.iter().enumerate().for_each(|(digit, &bit)| from.threads[bit] = 1 << digit);
        let gather = |input: usize| self.exchange(&from, &partial.iter().map(|own| own[input]).collect_vec(), &to);
        let gathered = (0..partial[0].len()).map(gather).collect_vec();
        let of_result = |result: usize| {
            let members = (result * warps..(result + 1) * warps).map(|at| gathered.iter().map(|all| all[at]).collect());
            combine_all(&mut self.b, body, members)
        };
        (0..partial.len()).map(of_result).collect()
    }
}

fn combine(b: &mut Builder, body: &Graph, first: &[Reg], second: &[Reg]) -> Regs {
    ferrox_elementwise::apply(b, body, &[first, second].concat())
}

fn combine_all(b: &mut Builder, body: &Graph, mut members: impl Iterator<Item = Regs>) -> Regs {
    let mut chains = members.by_ref().take(CHAINS).collect_vec();
    for (member, chain) in members.zip((0..CHAINS).cycle()) {
        chains[chain] = combine(b, body, &chains[chain], &member);
    }
    chains.into_iter().tree_reduce(|first, second| combine(b, body, &first, &second)).expect("a tile has elements")
}

/// Unless the body is known to commute, both lanes of a pair give it their values in the same order.
fn combine_lanes(b: &mut Builder, body: &Graph, own: &[Reg], mask: u32) -> Regs {
    let other: Regs = own.iter().map(|&value| b.shuffle_xor(value, mask)).collect();
    let thread = b.thread();
    let side = b.binary_with(Binary::And, thread, mask.into());
    let is_first = if Monoid::of(body).is_some() { b.truth(true) } else { b.compare_with(Comparison::Eq, side, 0) };
    let [first, second] = [(own, &other[..]), (&other[..], own)]
        .map(|(x, y)| izip!(x, y).map(|(&x, &y)| b.select(is_first, x, y)).collect_vec());
    combine(b, body, &first, &second)
}
