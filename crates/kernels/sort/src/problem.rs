//! What is to be sorted, and how every sorting kernel reaches and compares it.

use ferrox_device_model::Target;
use ferrox_elementwise::{apply, constant, from_storage, storage};
use ferrox_ir::{ElementType, Graph, TensorType};
use ferrox_kernel_ir::{Access, Address, Array, Binary, Builder, Reg, Regs, Type};

pub struct Problem<'a> {
    pub rows: usize,
    /// Of a row.
    pub length: usize,
    /// The distance between a row's elements.
    pub stride: usize,
    /// Holds any offset, with room for the sums that overshoot a row's end.
    pub index: Type,
    pub elements: Vec<ElementType>,
    /// The operands that the comparator reads. Their values are always held as they are stored.
    pub keys: Vec<usize>,
    comparator: &'a Graph,
    has_special_functions: bool,
}

/// A kernel's buffers.
pub struct Buffers {
    pub sources: Vec<Array>,
    pub destinations: Vec<Array>,
    /// Those of the sources that are keys.
    pub keys: Vec<Array>,
}

impl<'a> Problem<'a> {
    pub fn new(operands: &[TensorType], axis: usize, comparator: &'a Graph, target: &Target) -> Self {
        let (shape, uses) = (&operands[0], comparator.use_counts());
        let is_read = |&operand: &usize| comparator.parameters()[2 * operand..][..2].iter().any(|&side| uses[side] > 0);
        Self {
            rows: shape.count() / shape.dims[axis],
            length: shape.dims[axis],
            stride: shape.dims[axis + 1..].iter().product(),
            index: if shape.count() < 1 << 28 { Type::I32 } else { Type::I64 },
            elements: operands.iter().map(|operand| operand.element).collect(),
            keys: (0..operands.len()).filter(is_read).collect(),
            comparator,
            has_special_functions: target.has_special_functions(),
        }
    }

    pub fn key_elements(&self) -> impl ExactSizeIterator<Item = ElementType> {
        self.keys.iter().map(|&key| self.elements[key])
    }

    pub fn begin_kernel(&self, name: &str, threads: usize) -> (Builder, Buffers) {
        let mut b = Builder::new(name, threads as u32, self.has_special_functions);
        let [sources, destinations] = [Access::Read, Access::ReadWrite]
            .map(|access| self.elements.iter().map(|&element| b.buffer(storage(element), access)).collect::<Vec<_>>());
        let keys = self.keys.iter().map(|&key| sources[key]).collect();
        (b, Buffers { sources, destinations, keys })
    }

    /// Where in each array the element at `position` of `row` lies.
    pub fn offset(&self, b: &mut Builder, row: Reg, position: Reg) -> Reg {
        let (outer, inner) = divide(b, row, self.stride);
        let start = b.binary_with(Binary::Mul, outer, (self.length * self.stride) as i64);
        let start = b.add(start, inner);
        let distance = b.binary_with(Binary::Mul, position, self.stride as i64);
        b.add(start, distance)
    }

    /// Whether the element with the keys `lhs` must come before that with the keys `rhs`.
    pub fn precedes(&self, b: &mut Builder, lhs: &[Reg], rhs: &[Reg]) -> Reg {
        let mut arguments: Vec<_> = self.elements.iter().flat_map(|&element| [constant(b, element, 0); 2]).collect();
        for (side, values) in [lhs, rhs].into_iter().enumerate() {
            for (&key, &value) in self.keys.iter().zip(values) {
                arguments[2 * key + side] = from_storage(b, self.elements[key], value);
            }
        }
        apply(b, self.comparator, &arguments)[0]
    }
}

/// The quotient and remainder of a number that is not negative.
pub fn divide(b: &mut Builder, dividend: Reg, divisor: usize) -> (Reg, Reg) {
    if divisor == 1 {
        return (dividend, b.int(b.ty(dividend), 0));
    }
    let [quotient, remainder] =
        [Binary::DivUnsigned, Binary::RemUnsigned].map(|op| b.binary_with(op, dividend, divisor as i64));
    (quotient, remainder)
}

pub fn load(b: &mut Builder, array: Array, index: Reg) -> Reg {
    b.load(Address { array, index, offset: 0 }, 1)[0]
}

pub fn store(b: &mut Builder, array: Array, index: Reg, value: Reg) {
    b.store(Address { array, index, offset: 0 }, &[value]);
}

pub fn load_each(b: &mut Builder, arrays: &[Array], index: Reg) -> Regs {
    arrays.iter().map(|&array| load(b, array, index)).collect()
}

pub fn store_each(b: &mut Builder, arrays: &[Array], index: Reg, values: &[Reg]) {
    arrays.iter().zip(values).for_each(|(&array, &value)| store(b, array, index, value));
}
