//! Expands a bitcast between types of different widths into shifts. The narrow elements are the pieces of a wide one,
//! least significant first.

use ferrox_ir::formula::formula;
use ferrox_ir::{BinaryOp, Builder, ElementKind, ElementType, Value};

/// The type of the same width that holds plain bits.
pub(crate) fn unsigned(element: ElementType) -> ElementType {
    ElementType::with_kind_and_bits(ElementKind::Unsigned, element.bits()).unwrap_or(element)
}

pub(crate) fn expand(b: &mut Builder, operand: Value, to: ElementType) -> Value {
    let (from, mut dims) = (b.element(operand), b.dims(operand));
    if from.bits() == to.bits() {
        return b.bitcast(operand, to);
    }
    let (bits, rank) = (b.bitcast(operand, unsigned(from)), dims.len());
    let result = if from.bits() > to.bits() {
        dims.push((from.bits() / to.bits()) as usize);
        let inputs = [b.broadcast(bits, &dims, &Vec::from_iter(0..rank)), b.iota(unsigned(from), &dims, rank)];
        formula(b, inputs, |[bits, piece]| {
            let shifted = bits >> (piece * to.bits() as usize);
            if to == ElementType::Bool { (shifted & 1).ne(0) } else { shifted.convert(unsigned(to)) }
        })
    } else {
        let inputs = [b.convert(bits, unsigned(to)), b.iota(unsigned(to), &dims, rank - 1)];
        let placed = formula(b, inputs, |[bits, piece]| bits << (piece * from.bits() as usize));
        b.reduce(BinaryOp::Or, placed, &[rank - 1])
    };
    b.bitcast(result, to)
}
