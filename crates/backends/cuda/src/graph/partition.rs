//! Which thunks become which graphs.
//!
//! A loop of known length is unrolled if it is short. A long one becomes a graph of several iterations that the host
//! launches again and again, or, under a conditional node, where the host has no say, the body of a WHILE node.

use ferrox_program::{Thunk, ThunkKind};
use ferrox_runtime::executor::Joins;

/// Enough nodes to hide the few microseconds between launches or iterations, and few enough to build in a millisecond.
const UNROLLED_NODES: u64 = 128;
/// Below this, launching the nodes is as quick as updating and launching a graph.
pub const FEWEST_NODES: u64 = 3;

/// Neighbouring thunks that are replayed together.
pub struct Piece<'a> {
    pub covered: &'a [Thunk],
    /// What the graphs hold: `covered` itself, or the body of the loop that it is.
    pub body: &'a [Thunk],
    pub rounds: Vec<Round>,
    pub branches: bool,
    /// Whether even the first execution is better off with the graphs.
    pub pays_at_once: bool,
}

/// A body, unrolled `copies` times and run `launches` times.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Round {
    pub copies: u64,
    pub launches: u64,
}

/// The pieces of `thunks`, with conditional nodes only if `conditionals`. Straight code needs `fewest_nodes`.
pub fn partition<'a>(thunks: &'a [Thunk], joins: &Joins, conditionals: bool, fewest_nodes: u64) -> Vec<Piece<'a>> {
    let mut partition = Partition { joins, conditionals, fewest_nodes, pieces: Vec::new() };
    partition.sequence(thunks, false);
    partition.pieces
}

/// The one or two rounds that run `body` `count` times.
pub fn rounds(body: &[Thunk], count: u64) -> Vec<Round> {
    let most = (UNROLLED_NODES / nodes(body).max(1)).clamp(1, count.max(1));
    // A divisor of the count saves the graph for the remainder.
    let copies = (most.div_ceil(2)..=most).rev().find(|&copies| count.is_multiple_of(copies)).unwrap_or(most);
    let rounds = [Round { copies, launches: count / copies }, Round { copies: count % copies, launches: 1 }];
    rounds.into_iter().filter(|round| round.copies > 0 && round.launches > 0).collect()
}

struct Partition<'a, 'b> {
    joins: &'b Joins,
    conditionals: bool,
    fewest_nodes: u64,
    pieces: Vec<Piece<'a>>,
}

impl<'a> Partition<'a, '_> {
    fn sequence(&mut self, mut thunks: &'a [Thunk], in_loop: bool) {
        while !thunks.is_empty() {
            // The stream waits for a collective or a transfer between graphs, where no kernel starts early.
            let goes_on = |&(index, thunk): &(usize, &Thunk)| index == 0 || self.joins.before(thunk).is_none();
            let length =
                thunks.iter().take_while(|thunk| self.is_inline(thunk)).enumerate().take_while(goes_on).count();
            let (covered, rest) = thunks.split_at(length.max(1));
            let branches = covered.iter().any(branches);
            if length == 0 {
                self.apart(covered, branches, in_loop);
            } else if branches || nodes(covered) >= self.fewest_nodes {
                let rounds = vec![Round { copies: 1, launches: 1 }];
                self.pieces.push(Piece { covered, body: covered, rounds, branches, pays_at_once: branches || in_loop });
            }
            thunks = rest;
        }
    }

    /// For one thunk that cannot be part of a larger graph.
    fn apart(&mut self, covered: &'a [Thunk], branches: bool, in_loop: bool) {
        match &covered[0].kind {
            ThunkKind::Repeat { count, body } if body.thunks.iter().all(|thunk| self.is_inline(thunk)) => {
                let (body, rounds) = (&body.thunks, rounds(&body.thunks, *count));
                self.pieces.push(Piece { covered, body, rounds, branches, pays_at_once: true });
            }
            kind => {
                let in_loop = in_loop || matches!(kind, ThunkKind::While { .. } | ThunkKind::Repeat { .. });
                covered[0].children().into_iter().for_each(|child| self.sequence(&child.thunks, in_loop));
            }
        }
    }

    fn is_inline(&self, thunk: &Thunk) -> bool {
        match &thunk.kind {
            ThunkKind::Kernel(_) | ThunkKind::Copy { .. } => true,
            ThunkKind::HostSend { .. } | ThunkKind::HostRecv { .. } | ThunkKind::Call { .. } => !uses_host(thunk),
            ThunkKind::While { .. } | ThunkKind::Conditional { .. } => self.conditionals && !uses_host(thunk),
            ThunkKind::Repeat { count, body } if count.saturating_mul(nodes(&body.thunks)) > UNROLLED_NODES => false,
            ThunkKind::Repeat { body, .. } | ThunkKind::Sequential(body) => {
                body.thunks.iter().all(|thunk| self.is_inline(thunk))
            }
        }
    }
}

/// About how many nodes `thunks` would make with every loop of known length unrolled.
fn nodes(thunks: &[Thunk]) -> u64 {
    let nodes_of = |thunk: &Thunk| match &thunk.kind {
        ThunkKind::Repeat { count, body } => count.saturating_mul(nodes(&body.thunks)),
        ThunkKind::Sequential(body) => nodes(&body.thunks),
        ThunkKind::While { .. } | ThunkKind::Conditional { .. } => {
            thunk.children().iter().map(|child| nodes(&child.thunks)).fold(4, u64::saturating_add)
        }
        _ => 1,
    };
    thunks.iter().map(nodes_of).fold(0, u64::saturating_add)
}

fn branches(thunk: &Thunk) -> bool {
    contains(thunk, |kind| matches!(kind, ThunkKind::While { .. } | ThunkKind::Conditional { .. }))
}

fn uses_host(thunk: &Thunk) -> bool {
    thunk.host_work().is_some()
}

fn contains(thunk: &Thunk, test: fn(&ThunkKind) -> bool) -> bool {
    test(&thunk.kind) || thunk.children().iter().flat_map(|child| &child.thunks).any(|thunk| contains(thunk, test))
}

#[cfg(test)]
mod tests {
    use ferrox_ir::{Callee, ElementType, Foreign, Signature, TensorType};
    use ferrox_program::{SequentialThunk, Slice, ThunkInfo};

    use super::*;

    const SLICE: Slice = Slice { allocation: 0, offset: 0, bytes: 4 };

    fn one(kind: ThunkKind) -> Vec<Thunk> {
        vec![Thunk { info: ThunkInfo::default(), kind }]
    }

    fn steps(count: usize) -> Vec<Thunk> {
        (0..count).flat_map(|_| one(ThunkKind::Copy { source: SLICE, destination: SLICE })).collect()
    }

    fn repeat(count: u64, thunks: Vec<Thunk>) -> Vec<Thunk> {
        one(ThunkKind::Repeat { count, body: SequentialThunk { thunks } })
    }

    fn while_loop(thunks: Vec<Thunk>) -> Vec<Thunk> {
        let condition = SequentialThunk { thunks: steps(1) };
        one(ThunkKind::While { condition, predicate: SLICE, body: SequentialThunk { thunks } })
    }

    /// For each piece: the thunks in its body, its rounds, and a `!` if the first execution builds it.
    fn summary(thunks: &[Thunk], conditionals: bool) -> Vec<String> {
        let text = |piece: &Piece| {
            let rounds = piece.rounds.iter().map(|round| format!(" {}x{}", round.copies, round.launches));
            format!("{}{}{}", piece.body.len(), rounds.collect::<String>(), if piece.pays_at_once { "!" } else { "" })
        };
        partition(thunks, &Joins::default(), conditionals, FEWEST_NODES).iter().map(text).collect()
    }

    #[test]
    fn straight_code_is_one_graph_unless_it_is_tiny() {
        assert!(summary(&steps(2), true).is_empty());
        assert_eq!(summary(&[steps(2), repeat(100, steps(1)), steps(1)].concat(), true), ["4 1x1"]);
    }

    #[test]
    fn a_call_ends_a_graph_unless_it_can_be_captured() {
        let around_call = |can_be_captured| {
            let signature = Signature { operands: vec![TensorType::scalar(ElementType::F32); 5], results: Vec::new() };
            let foreign = Foreign { can_be_captured, ..Foreign::new("f", signature) };
            let call =
                ThunkKind::Call { callee: Callee::Foreign(foreign), operands: vec![SLICE; 5], results: Vec::new() };
            summary(&[steps(3), one(call), steps(4)].concat(), true)
        };
        assert_eq!(around_call(true), ["8 1x1"]);
        assert_eq!(around_call(false), ["3 1x1", "4 1x1"]);
    }

    #[test]
    fn long_loops_are_relaunched() {
        assert_eq!(summary(&repeat(1000, steps(8)), true), ["8 10x100!"]);
        assert_eq!(summary(&repeat(1009, steps(8)), true), ["8 16x63 1x1!"]);
        assert_eq!(summary(&repeat(32, steps(600)), true), ["600 1x32!"]);
        assert_eq!(summary(&repeat(40, repeat(16, steps(6))), true), ["1 1x40!"]);
        assert_eq!(summary(&repeat(9, [steps(3), repeat(500, steps(2))].concat()), true), ["3 1x1!", "2 50x10!"]);
    }

    #[test]
    fn rounds_add_up_to_the_count() {
        for (size, count) in [0, 1, 7, 200].into_iter().flat_map(|size| (0..300).map(move |count| (size, count))) {
            assert_eq!(
                rounds(&steps(size), count).iter().map(|round| round.copies * round.launches).sum::<u64>(),
                count
            );
        }
    }

    #[test]
    fn only_host_transfers_and_refusals_leave_a_while_loop_to_the_host() {
        let program = [steps(1), while_loop(repeat(1000, steps(4)))].concat();
        assert_eq!(summary(&program, true), ["2 1x1!"]);
        assert_eq!(summary(&program, false), ["4 25x40!"]);
        let send = one(ThunkKind::HostSend { channel: 1, ty: TensorType::scalar(ElementType::F32), source: SLICE });
        assert_eq!(summary(&while_loop([steps(5), send, steps(3)].concat()), true), ["5 1x1!", "3 1x1!"]);
    }
}
