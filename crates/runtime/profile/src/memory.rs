//! Works out how much memory holds a live value while each thunk runs.
//!
//! A program keeps its buffers' places but not their lifetimes, so those are inferred: a value lasts from the write
//! that makes it to its last use, and to the end of any loop that it enters.

use std::collections::HashMap;

use ferrox_ir::Space;
use ferrox_program::{AllocationKind, Program, SequentialThunk, Slice, Thunk, ThunkKind};

pub struct Memory {
    /// Arguments, constants and results.
    pub fixed_bytes: usize,
    pub arena_bytes: usize,
    /// The live part of the arena, by the thunk's id.
    pub temporaries: HashMap<usize, usize>,
}

struct Value {
    bytes: usize,
    /// Positions among the thunks that have no children.
    first: usize,
    last: usize,
    was_read: bool,
}

struct Walk<'a> {
    program: &'a Program,
    ids: Vec<usize>,
    values: Vec<Value>,
    /// The newest value in each slice.
    holders: HashMap<Slice, usize>,
}

impl Memory {
    pub fn of(program: &Program) -> Self {
        let mut walk = Walk { program, ids: Vec::new(), values: Vec::new(), holders: HashMap::new() };
        walk.sequence(&program.root);
        let mut changes = vec![(0, 0); walk.ids.len()];
        for value in &walk.values {
            changes[value.first].0 += value.bytes;
            changes[value.last].1 += value.bytes;
        }
        let sizes = |arena: bool| {
            let own = program.allocations.iter().filter(|each| each.space == Space::Device);
            let chosen = own.filter(|each| matches!(each.kind, AllocationKind::Arena) == arena);
            chosen.map(|allocation| allocation.bytes).sum()
        };
        let (fixed_bytes, arena_bytes) = (sizes(false), sizes(true));
        let live = changes.into_iter().scan(0, |live, (born, dying)| {
            *live = *live + born - dying;
            Some(usize::min(*live + dying, arena_bytes))
        });
        Self { fixed_bytes, arena_bytes, temporaries: walk.ids.into_iter().zip(live).collect() }
    }
}

impl Walk<'_> {
    fn sequence(&mut self, sequence: &SequentialThunk) {
        for thunk in &sequence.thunks {
            let (start, older) = (self.ids.len(), self.values.len());
            let children = thunk.children();
            children.iter().for_each(|child| self.sequence(child));
            if children.is_empty() {
                self.step(thunk);
            } else if matches!(thunk.kind, ThunkKind::While { .. } | ThunkKind::Repeat { .. }) {
                let entering = self.values[..older].iter_mut().filter(|value| value.last >= start);
                entering.for_each(|value| value.last = self.ids.len() - 1);
            }
        }
    }

    fn step(&mut self, thunk: &Thunk) {
        let position = self.ids.len();
        self.ids.push(thunk.info.id);
        for (slice, writes) in thunk.slices().into_iter().zip(thunk.writes(&self.program.kernels)) {
            let allocation = &self.program.allocations[slice.allocation];
            if !matches!(allocation.kind, AllocationKind::Arena) || allocation.space == Space::Host {
                continue;
            }
            match self.holders.get(&slice).map(|&value| &mut self.values[value]) {
                // A write over a value that nothing has read, or that is still needed, updates it in place.
                Some(value) if !writes || !value.was_read || value.last == position => {
                    (value.last, value.was_read) = (position, !writes);
                }
                _ => {
                    self.holders.insert(slice, self.values.len());
                    self.values.push(Value { bytes: slice.bytes, first: position, last: position, was_read: !writes });
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use ferrox_device_model::Target;
    use ferrox_program::{Allocation, ThunkInfo};

    use super::*;

    #[test]
    fn values_last_to_their_last_use_and_through_loops() {
        let [fixed, a, b] =
            [(0, 0), (1, 0), (1, 256)].map(|(allocation, offset)| Slice { allocation, offset, bytes: 4 });
        let thunk = |id, kind| Thunk { info: ThunkInfo { id, ..ThunkInfo::default() }, kind };
        let copy = |id, source, destination| thunk(id, ThunkKind::Copy { source, destination });
        let body = SequentialThunk { thunks: vec![copy(4, a, b), copy(5, b, fixed), copy(6, fixed, fixed)] };
        let before = [copy(0, fixed, a), copy(1, a, fixed), copy(2, fixed, fixed), copy(3, fixed, a)];
        let thunks = [&before[..], &[thunk(7, ThunkKind::Repeat { count: 2, body }), copy(8, fixed, fixed)]].concat();
        let allocations = [(4, AllocationKind::Result), (512, AllocationKind::Arena)];
        let memory = Memory::of(&Program {
            partitioning: None,
            formats: Default::default(),
            remarks: Vec::new(),
            name: String::new(),
            target: Target::cpu(),
            parameters: Vec::new(),
            results: Vec::new(),
            allocations: allocations.map(|(bytes, kind)| Allocation::on_device(bytes, kind)).into(),
            kernels: Vec::new(),
            root: SequentialThunk { thunks },
        });
        assert_eq!((memory.fixed_bytes, memory.arena_bytes), (4, 512));
        assert_eq!([0, 1, 2, 3, 4, 5, 6, 8].map(|id| memory.temporaries[&id]), [4, 4, 0, 4, 8, 8, 4, 0]);
    }
}
