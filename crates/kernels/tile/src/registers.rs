//! Tiles in registers. The code that is written for one is that of a single thread, for the elements that it holds.

use std::collections::HashMap;
use std::ops::Index;

use ferrox_kernel_ir::{Address, Binary, Builder, Comparison, MmaInput, Reg, Type, Unary, Variable};
use itertools::Itertools;

use crate::{Element, Layout};

/// A row is reduced in this many chains, so that no instruction waits for the one before.
const CHAINS: usize = 4;

#[derive(Clone)]
pub struct RegisterTile<T = Reg> {
    pub layout: Layout,
    pub registers: Vec<T>,
}

/// A tile that matmuls and assignments change in place.
pub type Accumulator = RegisterTile<Variable>;

impl<T: Copy> RegisterTile<T> {
    pub fn from_fn(layout: &Layout, element: impl FnMut(Element) -> T) -> Self {
        Self { layout: layout.clone(), registers: layout.elements().map(element).collect() }
    }

    pub fn map<U: Copy>(&self, mut function: impl FnMut(T, Element) -> U) -> RegisterTile<U> {
        RegisterTile::from_fn(&self.layout, |at| function(self[at], at))
    }

    fn row(&self, row: usize) -> impl Iterator<Item = Element> + use<T> {
        self.layout.elements().filter(move |at| at.row == row)
    }
}

impl<T> Index<Element> for RegisterTile<T> {
    type Output = T;

    fn index(&self, at: Element) -> &T {
        &self.registers[at.register]
    }
}

impl Accumulator {
    pub fn get(&self, b: &mut Builder) -> RegisterTile {
        self.map(|variable, _| b.get(variable))
    }

    /// Changes the elements, in the threads where `condition` holds.
    pub fn update_when(&self, b: &mut Builder, condition: Reg, update: impl Fn(&mut Builder, Reg, Element) -> Reg) {
        b.when(condition, |b| {
            for at in self.layout.elements() {
                let before = b.get(self[at]);
                let after = update(b, before, at);
                b.set(self[at], after);
            }
        });
    }
}

impl RegisterTile {
    /// Loads vectors of `count` neighbours in a row. `locate` is given the [row](Element::row) and the column at which
    /// one starts. Those that have the same address are loaded once.
    pub fn load(
        b: &mut Builder,
        layout: &Layout,
        count: usize,
        locate: impl Fn(&mut Builder, usize, usize) -> Address,
    ) -> Self {
        let mut loaded = HashMap::new();
        Self::from_fn(layout, |Element { row, column, .. }| {
            let address = locate(b, row, column - column % count);
            loaded.entry(address).or_insert_with(|| b.load(address, count))[column % count]
        })
    }

    /// As [`Self::map`], in a branch. Where `condition` does not hold, the elements stay as they are at no cost.
    pub fn map_when(&self, b: &mut Builder, condition: Reg, map: impl Fn(&mut Builder, Reg, Element) -> Reg) -> Self {
        let variables = self.map(|value, _| b.variable(value));
        variables.update_when(b, condition, |b, _, at| map(b, self[at], at));
        variables.get(b)
    }

    pub fn update_row(&mut self, row: usize, mut update: impl FnMut(Reg) -> Reg) {
        self.row(row).for_each(|at| self.registers[at.register] = update(self[at]));
    }

    /// Reduces the thread's own part of one of its rows, and `more`. [`Layout::reduce_across_row`] does the rest.
    pub fn reduce_in_thread(&self, b: &mut Builder, op: Binary, row: usize, more: Option<Reg>) -> Reg {
        let mut values = self.row(row).map(|at| self[at]).chain(more);
        let mut chains = values.by_ref().take(CHAINS).collect_vec();
        for (value, chain) in values.zip((0..CHAINS).cycle()) {
            chains[chain] = b.binary(op, chains[chain], value);
        }
        chains.into_iter().reduce(|lhs, rhs| b.binary(op, lhs, rhs)).expect("a row has elements")
    }

    /// Rounds F32s in the [accumulator's layout](Layout::accumulator) to the fragments of a matmul's A operand.
    ///
    /// No element changes threads. So in TF32 columns `2c` and `2c + 1` of every eight become positions `c` and `c + 4`
    /// along K, and the B operand must be in that order too.
    pub fn fragments(&self, b: &mut Builder, format: MmaInput) -> Vec<Reg> {
        let order = if format == MmaInput::Tf32 { [0, 2, 1, 3] } else { [0, 1, 2, 3] };
        let values = self.registers.chunks(4).flat_map(|four| order.map(|at| four[at])).collect_vec();
        values.chunks(format.per_fragment()).map(|values| round(b, format, values)).collect()
    }

    /// Where the thread's part of one of its rows goes: how far from the row's start, and the 8 bytes there. Both are
    /// counted in F32s, or in words that hold two elements of the 16-bit format `narrow`. Only the first `columns` are
    /// given, which must be a multiple of 8. Every thread of the warp must take part.
    ///
    /// Neighbouring threads swap narrow words, so that the four threads of a row fill a sector of 32 bytes at a time.
    pub fn row_vectors(
        &self,
        b: &mut Builder,
        (row, columns): (usize, usize),
        narrow: Option<MmaInput>,
    ) -> Vec<(Reg, usize, Vec<Reg>)> {
        let pairs = self.row(row).filter(|at| at.column < columns).tuples();
        let pairs = pairs.map(|(first, second)| (first.column, vec![self[first], self[second]])).collect_vec();
        let thread = b.thread();
        let lane = b.binary_with(Binary::And, thread, 3);
        let Some(format) = narrow else {
            let own = b.binary_with(Binary::Mul, lane, 2);
            return pairs.into_iter().map(|(column, pair)| (own, column, pair)).collect();
        };
        let words = pairs.iter().map(|(column, pair)| (column / 2, round(b, format, pair))).collect_vec();
        let parity = b.binary_with(Binary::And, lane, 1);
        let (is_odd, swapped) = (b.compare_with(Comparison::Ne, parity, 0), crate::offset(b, lane, &[(parity, 3)]));
        let vector = |words: &[(usize, Reg)]| {
            let &[(distance, first), (_, second)] = words else { return (lane, words[0].0, vec![words[0].1]) };
            let given = b.select(is_odd, first, second);
            let taken = b.shuffle_xor(given, 1);
            (swapped, distance, vec![b.select(is_odd, taken, first), b.select(is_odd, second, taken)])
        };
        words.chunks(2).map(vector).collect()
    }
}

impl Layout {
    /// Combines the values of the threads that share a row, which must be the lowest digit of the threads.
    pub fn reduce_across_row(&self, b: &mut Builder, op: Binary, value: Reg) -> Reg {
        (0..self.threads[0].size.ilog2()).fold(value, |value, bit| {
            let other = b.shuffle_xor(value, 1 << bit);
            b.binary(op, value, other)
        })
    }
}

/// The word that holds as many `values` as a fragment does. They are F32 for TF32 and bf16, and otherwise encodings.
pub fn pack(b: &mut Builder, format: MmaInput, values: &[Reg]) -> Reg {
    if format.bytes() > 1 {
        return b.fragment(format, values);
    }
    let zero = b.int(Type::I32, 0);
    values.iter().zip(0..).fold(zero, |word, (&value, position)| {
        let byte = b.binary_with(Binary::And, value, 0xff);
        let moved = b.binary_with(Binary::ShiftLeft, byte, 8 * position);
        b.or(word, moved)
    })
}

/// As [`pack`], with zeros past the end of K. Each value comes with whether it is before that end.
pub(crate) fn pack_within_k(b: &mut Builder, format: MmaInput, elements: &[(Reg, Reg)]) -> Reg {
    let (first, any_exists) = elements[0];
    let (zero, zeros) = (b.constant(b.ty(first), 0), b.int(Type::I32, 0));
    let value = |&(value, exists)| if exists == any_exists { value } else { b.select(exists, value, zero) };
    let values = elements.iter().map(value).collect_vec();
    let word = pack(b, format, &values);
    b.select(any_exists, word, zeros)
}

/// As [`pack`], for F32s and a format of 16 bits or more.
fn round(b: &mut Builder, format: MmaInput, values: &[Reg]) -> Reg {
    let encode = |&value| if format == MmaInput::F16 { b.unary(Unary::EncodeF16, value) } else { value };
    let values = values.iter().map(encode).collect_vec();
    pack(b, format, &values)
}
