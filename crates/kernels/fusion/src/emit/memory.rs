//! Indices as registers, and loads and stores as wide as their alignment allows.

use std::rc::Rc;

use ferrox_ir::{ElementType, Value};
use ferrox_kernel_ir::{Address, Array, Binary, Comparison, Reg, Type, Unary, VECTOR_BYTES};

use super::emitter::Emitter;
use super::stencil::TileAxis;
use crate::access::{Start, Within};
use crate::index::{Atom, Frequency, Index, Indices};

/// Where a stored value is.
#[derive(Clone)]
pub(super) enum Place {
    /// Every thread has all of its elements.
    Registers(Rc<[Reg]>),
    /// Each thread has the elements of its `own` line.
    Spread {
        lines: Lines,
        own: Index,
        elements: Rc<[Reg]>,
    },
    /// A block has its tile of a stencil's field in shared memory.
    Tile {
        array: Array,
        axes: Rc<[TileAxis]>,
    },
    Memory(Memory),
}

/// The rows or the columns of a matrix.
#[derive(Clone, Copy)]
pub struct Lines {
    pub count: usize,
    pub length: usize,
    pub are_rows: bool,
}

impl Lines {
    /// The index of the element at a `position` in a `line`.
    pub(super) fn index(self, indices: &mut Indices, line: Index, position: Index) -> Index {
        if self.are_rows { indices.join(line, self.length, position) } else { indices.join(position, self.count, line) }
    }

    /// The line and the position of the element at `index`.
    pub(super) fn locate(self, indices: &mut Indices, index: Index) -> (Index, Index) {
        let columns = if self.are_rows { self.length } else { self.count } as i64;
        let (row, column) = (indices.div(index, columns), indices.rem(index, columns));
        if self.are_rows { (row, column) } else { (column, row) }
    }
}

#[derive(Clone)]
pub(super) struct Memory {
    pub array: Array,
    pub base: Index,
    /// The size and the stride of each of the value's axes.
    pub axes: Vec<(usize, i64)>,
    /// Whether the kernel stores to it before it has done reading, so that a load cannot move.
    pub changes: bool,
}

impl Memory {
    pub fn dense(array: Array, count: usize) -> Self {
        Self { array, base: Index::constant(0), axes: vec![(count, 1)], changes: false }
    }
}

impl Emitter<'_> {
    /// An index variable for `reg`, which holds a number in `0..extent`.
    pub(super) fn bind(&mut self, reg: Reg, extent: usize) -> Index {
        let reg = self.b.convert(reg, self.index_type, true);
        self.variables.push(reg);
        self.indices.variable(extent, Frequency::ONCE)
    }

    pub(super) fn integer(&mut self, value: usize) -> Reg {
        self.b.int(self.index_type, value as i64)
    }

    pub(super) fn register(&mut self, index: Index) -> Reg {
        match index.as_constant() {
            Some(constant) => self.b.int(self.index_type, constant),
            None => {
                let terms = self.terms_register(index);
                self.b.binary_with(Binary::Add, terms, index.constant)
            }
        }
    }

    /// All of `index` but its constant.
    fn terms_register(&mut self, index: Index) -> Reg {
        if let Some(&reg) = self.terms.get(&index.terms).filter(|&&reg| self.b.is_visible(reg)) {
            return reg;
        }
        let mut sum = self.integer(0);
        for (atom, coefficient) in self.indices.terms(index).collect::<Vec<_>>() {
            let atom = self.atom_register(atom);
            let term = self.b.binary_with(Binary::Mul, atom, coefficient);
            sum = self.b.add(sum, term);
        }
        self.terms.insert(index.terms, sum);
        sum
    }

    fn atom_register(&mut self, atom: Atom) -> Reg {
        let (op, operand, constant) = match atom {
            Atom::Variable(number) => return self.variables[number],
            Atom::Div(operand, divisor) if divisor.count_ones() == 1 => {
                (Binary::ShiftRightUnsigned, operand, divisor.ilog2().into())
            }
            Atom::Rem(operand, divisor) if divisor.count_ones() == 1 => (Binary::And, operand, divisor - 1),
            Atom::Div(operand, divisor) => (Binary::DivUnsigned, operand, divisor),
            Atom::Rem(operand, divisor) => (Binary::RemUnsigned, operand, divisor),
            Atom::Clamp(operand, low, high) => {
                let ((least, greatest), mut reg) = (self.indices.range(operand), self.register(operand));
                if least < low {
                    reg = self.b.binary_with(Binary::Max, reg, low);
                }
                return if greatest > high { self.b.binary_with(Binary::Min, reg, high) } else { reg };
            }
        };
        let operand = self.register(operand);
        self.b.binary_with(op, operand, constant)
    }

    /// Whether the condition holds. Aligned neighbours get the same register.
    pub(super) fn holds(&mut self, Within { index, size }: Within) -> Reg {
        let ((least, greatest), step) = (self.indices.range(index), self.indices.step(index).max(1));
        let terms = self.terms_register(index);
        let mut below = |limit: i64| {
            let rounded_up = -(index.constant - limit).div_euclid(step) * step;
            self.b.compare_with(Comparison::Lt, terms, rounded_up)
        };
        let (under_size, negative) =
            ((greatest >= size as i64).then(|| below(size as i64)), (least < 0).then(|| below(0)));
        let not_negative = negative.map(|negative| self.b.unary(Unary::Not, negative));
        under_size.into_iter().chain(not_negative).fold(self.b.truth(true), |all, condition| self.b.and(all, condition))
    }

    pub(super) fn all_hold(&mut self, conditions: &[Within]) -> Reg {
        conditions.iter().fold(self.always, |all, &condition| {
            let holds = self.holds(condition);
            self.b.and(all, holds)
        })
    }

    /// The clamped coordinate that `start` names.
    pub(super) fn start(&mut self, start: Start) -> Index {
        if start.greatest == 0 {
            return Index::constant(0);
        }
        if let Some(&(index, _)) = self.starts.get(&start).filter(|(_, reg)| self.b.is_visible(*reg)) {
            return index;
        }
        let (element, mut reg) = (self.graph.ty(start.value).element, self.element(start.value, start.index));
        if self.index_type == Type::I64 {
            reg = self.b.convert(reg, Type::I64, element.is_signed());
        }
        if element.is_signed() {
            reg = self.b.binary_with(Binary::Max, reg, 0);
        }
        let reg = self.b.binary_with(Binary::MinUnsigned, reg, start.greatest as i64);
        let index = self.bind(reg, start.greatest + 1);
        self.starts.insert(start, (index, self.variables[self.variables.len() - 1]));
        index
    }

    pub(super) fn address(&mut self, array: Array, index: Index) -> Address {
        const LARGEST_OFFSET: i64 = 1 << 22;
        if self.indices.range(index).0 >= index.constant && index.constant.abs() < LARGEST_OFFSET {
            Address { array, index: self.terms_register(index), offset: index.constant as i32 }
        } else {
            Address { array, index: self.register(index), offset: 0 }
        }
    }

    /// The most elements that an aligned access near `index` may have.
    fn vector_length(&self, element: ElementType, index: Index) -> i64 {
        1 << self.indices.step(index).trailing_zeros().min((VECTOR_BYTES / element.bytes()).ilog2())
    }

    /// Where in its array an element of a value is.
    pub(super) fn locate(&mut self, memory: &Memory, index: Index) -> Index {
        let offset = self.indices.strided(index, memory.axes.iter().copied());
        if memory.base == Index::constant(0) { offset } else { self.indices.sum([(memory.base, 1), (offset, 1)]) }
    }

    /// Loads the whole vector around an element and remembers the others; pruning drops those that go unused.
    pub(super) fn load(&mut self, value: Value, memory: &Memory, index: Index) -> Reg {
        let (ty, place) = (self.graph.ty(value), self.locate(memory, index));
        let length = self.vector_length(ty.element, place).min(1 << ty.count().trailing_zeros());
        let before = place.constant.rem_euclid(length);
        let (address, length) = (self.address(memory.array, place.plus(-before)), length as usize);
        let vector = if memory.changes { self.b.load(address, length) } else { self.b.load_hoisted(address, length) };
        for (offset, stored) in (-before..).zip(vector) {
            let reg = ferrox_elementwise::from_storage(&mut self.b, ty.element, stored);
            self.elements.insert((value, index.plus(offset)), reg);
        }
        self.elements[&(value, index)]
    }

    /// Stores elements of the output at `position`, joining aligned neighbours.
    pub(super) fn store(&mut self, position: usize, elements: Vec<(Index, Reg)>) {
        self.store_to(self.outputs[position], self.graph.ty(self.graph.results()[position]).element, elements);
    }

    pub(super) fn store_to(&mut self, array: Array, element: ElementType, mut elements: Vec<(Index, Reg)>) {
        elements.sort_unstable();
        let mut rest = &elements[..];
        while let [(first, _), ..] = *rest {
            let run = rest.iter().zip(0..).take_while(|((index, _), offset)| *index == first.plus(*offset)).count();
            let aligned = self.vector_length(element, first).ilog2().min(first.constant.trailing_zeros());
            let (vector, after) = rest.split_at(1 << aligned.min(run.ilog2()));
            let values: Vec<_> =
                vector.iter().map(|&(_, reg)| ferrox_elementwise::to_storage(&mut self.b, element, reg)).collect();
            let address = self.address(array, first);
            self.b.store(address, &values);
            rest = after;
        }
    }
}
