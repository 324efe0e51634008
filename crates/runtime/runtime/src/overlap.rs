//! Works out where the compute stream must wait for a collective or a transfer, so that computation overlaps with it up
//! to the first thunk that conflicts with it.

use std::collections::VecDeque;
use std::sync::Arc;

use ferrox_program::{CompiledKernel, Slice, Thunk, ThunkKind};
use rustc_hash::FxHashMap;

/// Bounds the search for conflicts.
const MOST_IN_FLIGHT: usize = 8;

/// Where the compute stream waits for asynchronous calls, which it does in the order in which they start. It also waits
/// for them all at the end of their sequence.
#[derive(Clone, Default)]
pub struct Joins(FxHashMap<usize, usize>);

impl Joins {
    pub fn add(&mut self, kernels: &[Arc<CompiledKernel>], sequence: &[Thunk]) {
        let mut in_flight = VecDeque::<(&[Slice], &[Slice])>::new();
        for thunk in sequence {
            let conflicts = |&(operands, results): &(&[Slice], &[Slice])| {
                !thunk.children().is_empty()
                    || overlap(results, &thunk.slices())
                    || overlap(operands, &thunk.written(kernels))
            };
            let last = in_flight.iter().rposition(conflicts).or((in_flight.len() == MOST_IN_FLIGHT).then_some(0));
            if let Some(last) = last {
                in_flight.drain(..=last);
                self.0.insert(thunk.info.id, in_flight.len());
            }
            if let ThunkKind::Call { callee, operands, results } = &thunk.kind
                && callee.is_asynchronous()
            {
                in_flight.push_back((operands, results));
            }
        }
    }

    /// If `thunk` must wait: how many of the latest calls may stay under way.
    pub fn before(&self, thunk: &Thunk) -> Option<usize> {
        self.0.get(&thunk.info.id).copied()
    }
}

fn overlap(some: &[Slice], others: &[Slice]) -> bool {
    some.iter().any(|slice| others.iter().any(|other| slice.overlaps(other)))
}

#[cfg(test)]
mod tests {
    use ferrox_ir::{Callee, Collective, Exchange};
    use ferrox_program::{SequentialThunk, ThunkInfo};

    use super::*;

    fn at(offset: usize) -> Slice {
        Slice { allocation: 0, offset, bytes: 10 }
    }

    fn collective(operand: usize, result: usize) -> ThunkKind {
        let collective = Collective { exchange: Exchange::AllToAll, groups: Vec::new(), pieces: Vec::new() };
        let (operands, results) = (vec![at(operand)], vec![at(result)]);
        ThunkKind::Call { callee: Callee::Collective(collective), operands, results }
    }

    #[test]
    fn a_thunk_waits_only_for_the_collectives_that_it_would_disturb() {
        let copy = |from, to| ThunkKind::Copy { source: at(from), destination: at(to) };
        let steps = [
            (collective(0, 10), None),
            (collective(20, 30), None),
            (copy(0, 40), None),
            (copy(19, 40), Some(1)),
            (copy(10, 0), None),
            (copy(40, 11), Some(0)),
            (collective(0, 10), None),
            (ThunkKind::Repeat { count: 2, body: SequentialThunk::default() }, Some(0)),
        ];
        let (kinds, expected): (Vec<_>, Vec<_>) = steps.into_iter().unzip();
        let thunk = |(id, kind)| Thunk { info: ThunkInfo { id, ..ThunkInfo::default() }, kind };
        let thunks: Vec<_> = kinds.into_iter().enumerate().map(thunk).collect();
        let mut joins = Joins::default();
        joins.add(&[], &thunks);
        assert_eq!(thunks.iter().map(|thunk| joins.before(thunk)).collect::<Vec<_>>(), expected);
    }
}
