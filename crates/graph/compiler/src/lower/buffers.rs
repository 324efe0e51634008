//! Buffer assignment. Lowering refers to each piece of memory by a [`BufferId`], and this module records the steps that
//! use it. Once every lifetime is known, it gives each buffer an allocation and an offset.

use cranelift_entity::{EntityRef, PrimaryMap, entity_impl};
use ferrox_ir::Literal;
use ferrox_program::{ALIGNMENT, Allocation, AllocationKind, SequentialThunk, Slice};
use rustc_hash::FxHashMap;

use super::arena::{Lifetime, pack};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BufferId(u32);
entity_impl!(BufferId, "buffer");

enum Home {
    Whole {
        allocation: usize,
    },
    Constant {
        offset: usize,
    },
    /// In the arena, from the first step that names it to the last.
    Temporary {
        steps: Option<(usize, usize)>,
    },
}

#[derive(Default)]
pub struct Buffers {
    all: PrimaryMap<BufferId, (usize, Home)>,
    constants: Vec<(usize, Literal)>,
    constant_ids: FxHashMap<Literal, BufferId>,
    constant_bytes: usize,
    step: usize,
}

impl Buffers {
    pub fn whole(&mut self, allocation: usize, bytes: usize) -> BufferId {
        self.all.push((bytes, Home::Whole { allocation }))
    }

    pub fn temporary(&mut self, bytes: usize) -> BufferId {
        self.all.push((bytes, Home::Temporary { steps: None }))
    }

    pub fn constant(&mut self, literal: &Literal) -> BufferId {
        *self.constant_ids.entry(literal.clone()).or_insert_with(|| {
            let offset = self.constant_bytes;
            self.constant_bytes += literal.bytes().len().next_multiple_of(ALIGNMENT);
            self.constants.push((offset, literal.clone()));
            self.all.push((literal.bytes().len(), Home::Constant { offset }))
        })
    }

    pub fn bytes(&self, id: BufferId) -> usize {
        self.all[id].0
    }

    /// Ends a step. Buffers that are named within one step never share memory.
    pub fn advance(&mut self) {
        self.step += 1;
    }

    /// Keeps the buffer alive through this step, and returns a stand-in for its slice that [`Buffers::place`] replaces.
    pub fn slice(&mut self, id: BufferId) -> Slice {
        if let (_, Home::Temporary { steps }) = &mut self.all[id] {
            *steps = Some((steps.map_or(self.step, |(first, _)| first), self.step));
        }
        Slice { allocation: id.index(), offset: 0, bytes: self.bytes(id) }
    }

    /// Adds the allocations of the constants and of the arena, and gives `root` its real slices.
    pub fn place(self, allocations: &mut Vec<Allocation>, root: &mut SequentialThunk) {
        let lifetime = |(bytes, home): &(usize, Home)| match *home {
            Home::Temporary { steps: Some((first, last)) } => Lifetime { bytes: *bytes, first, last },
            _ => Lifetime::default(),
        };
        let (offsets, arena_bytes) = pack(&self.all.values().map(lifetime).collect::<Vec<_>>());
        let (constants, arena) = (allocations.len(), allocations.len() + 1);
        allocations.push(Allocation { bytes: self.constant_bytes, kind: AllocationKind::Constants(self.constants) });
        allocations.push(Allocation { bytes: arena_bytes, kind: AllocationKind::Arena });
        root.for_each_slice_mut(&mut |slice| {
            let (allocation, start) = match self.all[BufferId::new(slice.allocation)].1 {
                Home::Whole { allocation } => (allocation, 0),
                Home::Constant { offset } => (constants, offset),
                Home::Temporary { .. } => (arena, offsets[slice.allocation]),
            };
            (slice.allocation, slice.offset) = (allocation, start + slice.offset);
        });
    }
}
