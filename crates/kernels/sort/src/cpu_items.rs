//! The steps of a radix sort on the CPU, each over a run of one row.
//!
//! What moves is an *item* of 64 bits: a word of an element's key, and below it the element's position. So a pass costs
//! the same for any operands, and those are moved once, at the end.

use ferrox_elementwise::{apply, from_storage};
use ferrox_kernel_ir::{Access, Array, Binary, Builder, Comparison, Reg, Storage, Type};

use crate::key::Key;
use crate::merge::Run;
use crate::problem::{Buffers, Problem, load, load_each, store, store_each};

/// Those of a word, and of a position.
pub const WORD_BITS: u32 = 32;

/// Part of a key.
#[derive(Clone, Copy)]
pub struct Word<'a> {
    key: &'a Key,
    shift: u32,
    pub bits: u32,
}

impl<'a> Word<'a> {
    /// From the least significant up.
    pub fn all(keys: &'a [Key]) -> Vec<Self> {
        let words = |key: &'a Key| {
            let shifts = (0..key.bits).step_by(WORD_BITS as usize);
            shifts.map(move |shift| Self { key, shift, bits: WORD_BITS.min(key.bits - shift) })
        };
        keys.iter().rev().flat_map(words).collect()
    }
}

/// The elements of an array from some index on.
#[derive(Clone, Copy)]
pub struct Place {
    pub array: Array,
    pub start: Reg,
}

impl Place {
    pub fn load(self, b: &mut Builder, index: Reg) -> Reg {
        let index = b.add(self.start, index);
        load(b, self.array, index)
    }

    pub fn store(self, b: &mut Builder, index: Reg, value: Reg) {
        let index = b.add(self.start, index);
        store(b, self.array, index, value);
    }

    /// Adds one to a counter, and gives what it held.
    fn advance(self, b: &mut Builder, index: Reg) -> Reg {
        let old = self.load(b, index);
        let new = b.binary_with(Binary::Add, old, 1);
        self.store(b, index, new);
        old
    }
}

/// The bits of an item that one pass sorts by.
#[derive(Clone, Copy)]
pub struct Digit {
    pub shift: Reg,
    pub bits: u32,
}

impl Digit {
    pub fn of(self, b: &mut Builder, item: Reg) -> Reg {
        let shifted = b.binary(Binary::ShiftRightUnsigned, item, self.shift);
        b.binary_with(Binary::And, shifted, (1 << self.bits) - 1)
    }

    pub fn for_each_value(self, b: &mut Builder, body: impl FnOnce(&mut Builder, Reg)) {
        let [first, end] = [0, 1 << self.bits].map(|value| b.int(Type::I64, value));
        b.for_range(first, end, 1, body);
    }

    pub fn count(self, b: &mut Builder, run: Run, items: Place, counts: Place) {
        let zero = b.int(Type::I32, 0);
        self.for_each_value(b, |b, value| counts.store(b, value, zero));
        b.for_range(run.start, run.end, 1, |b, position| {
            let item = items.load(b, position);
            let value = self.of(b, item);
            counts.advance(b, value);
        });
    }

    /// `cursors` holds where the first item with each value of the digit goes.
    pub fn distribute(self, b: &mut Builder, run: Run, [from, to]: [Place; 2], cursors: Place) {
        b.for_range(run.start, run.end, 1, |b, position| {
            let item = from.load(b, position);
            let value = self.of(b, item);
            let target = cursors.advance(b, value);
            let target = b.convert(target, Type::I64, false);
            to.store(b, target, item);
        });
    }
}

/// A kernel's view of the operands, the results and the items.
pub struct Arrays<'a> {
    problem: &'a Problem<'a>,
    buffers: Buffers,
    pub items: Array,
}

impl<'a> Arrays<'a> {
    pub fn begin_kernel(problem: &'a Problem<'a>, name: &str) -> (Builder, Self) {
        let (mut b, buffers) = problem.begin_kernel(name, 1);
        let items = b.buffer(Storage::I64, Access::ReadWrite);
        (b, Self { problem, buffers, items })
    }

    /// Gives each item its `word`. They are made for the first word, and keep their order for a later one.
    pub fn fill(&self, b: &mut Builder, row: Reg, run: Run, items: Place, word: Word, is_first: bool) {
        b.for_range(run.start, run.end, 1, |b, position| {
            let origin = if is_first { position } else { origin(b, items, position) };
            let offset = self.problem.offset(b, row, origin);
            let stored = self.problem.elements.iter().zip(load_each(b, &self.buffers.sources, offset));
            let element: Vec<_> = stored.map(|(&element, stored)| from_storage(b, element, stored)).collect();
            let key = apply(b, &word.key.function, &element)[0];
            let key = b.convert(key, Type::I64, false);
            let low = b.binary_with(Binary::ShiftRightUnsigned, key, word.shift.into());
            let high = b.binary_with(Binary::ShiftLeft, low, WORD_BITS.into());
            let item = b.or(high, origin);
            items.store(b, position, item);
        });
    }

    /// Writes the results, in the order of the items.
    pub fn gather(&self, b: &mut Builder, row: Reg, run: Run, items: Place) {
        b.for_range(run.start, run.end, 1, |b, position| {
            let origin = origin(b, items, position);
            let [source, destination] = [origin, position].map(|position| self.problem.offset(b, row, position));
            let values = load_each(b, &self.buffers.sources, source);
            store_each(b, &self.buffers.destinations, destination, &values);
        });
    }
}

fn origin(b: &mut Builder, items: Place, position: Reg) -> Reg {
    let item = items.load(b, position);
    b.binary_with(Binary::And, item, (1 << WORD_BITS) - 1)
}

/// Sorts `length` items without a branch to mispredict. No two are equal, so each goes after all that are less.
pub fn rank(b: &mut Builder, length: usize, [from, to]: [Place; 2]) {
    const TOGETHER: usize = 4;
    let [zero, one, last, end] = [0, 1, length - 1, length].map(|value| b.int(Type::I64, value as i64));
    b.for_range(zero, end, TOGETHER as i64, |b, first| {
        let own: [_; TOGETHER] = std::array::from_fn(|offset| {
            let position = b.binary_with(Binary::Add, first, offset as i64);
            let position = b.min(position, last);
            (from.load(b, position), b.variable(zero))
        });
        b.for_range(zero, end, 1, |b, position| {
            let other = from.load(b, position);
            for (item, place) in own {
                let is_less = b.compare(Comparison::LtUnsigned, other, item);
                let (step, so_far) = (b.select(is_less, one, zero), b.get(place));
                let next = b.add(so_far, step);
                b.set(place, next);
            }
        });
        for (item, place) in own {
            let place = b.get(place);
            to.store(b, place, item);
        }
    });
}
