//! Imports the composite `chlo.scan`, as which JAX writes a cumulative sum for `cuda`. Its decomposition is a loop that
//! adds one element at a time.

use ferrox_ir::{BinaryOp, Builder, Dims, Literal, Monoid, Op, PadAxis, Value, Values, WindowAxis};
use smallvec::smallvec;

use super::emitter::Emitter;
use crate::tree::{Attribute, Block};

/// For each element, the sum of it and those before it along `axis`, or with `is_reversed`, those after it.
pub(super) fn prefix_sum(b: &mut Builder, operand: Value, axis: usize, is_reversed: bool) -> Value {
    let (dims, element) = (b.dims(operand), b.element(operand));
    let others = dims[axis] as i64 - 1;
    let (low, high) = if is_reversed { (0, others) } else { (others, 0) };
    let mut window = vec![WindowAxis::sliding(1); dims.len()];
    window[axis] = WindowAxis { padding: PadAxis { low, high, interior: 0 }, ..WindowAxis::sliding(dims[axis]) };
    let zero = b.constant(Literal::integer(element, 0));
    b.op(Op::ReduceWindow { window, body: Monoid { op: BinaryOp::Add, element }.region() }, &[operand, zero])
}

impl Emitter<'_> {
    /// The sums and the last of them. `None` if the scan does anything else.
    pub(super) fn scan_of_sums(&mut self) -> Option<Values> {
        let option = |name| self.op.attribute("composite_attributes")?.get(name).and_then(Attribute::as_integer);
        let (axis, is_reversed) = (usize::try_from(option("dimension")?).ok()?, option("is_reverse")? != 0);
        let [operand, initial] = self.exactly().ok()?;
        let (b, [body]) = (&mut *self.builder, &self.op.regions[..]) else { return None };
        let (ty, initial_type) = (b.ty(operand).clone(), b.ty(initial).clone());
        let length = *ty.dims.get(axis).filter(|&&length| length > 0)?;
        let others: Dims = (0..ty.rank()).filter(|&other| other != axis).collect();
        let fits =
            others.iter().map(|&other| &ty.dims[other]).eq(&initial_type.dims) && ty.element == initial_type.element;
        let is_number = ty.element.is_float() || ty.element.is_integer() || ty.element.is_complex();
        if !(option("is_associative")? != 0 && fits && is_number && only_adds(body)) {
            return None;
        }
        let (sums, start) = (prefix_sum(b, operand, axis, is_reversed), b.broadcast(initial, &ty.dims, &others));
        let sums = b.binary(BinaryOp::Add, start, sums);
        let last = if is_reversed { 0 } else { length - 1 };
        let total = b.slice_axis(sums, axis, last, last + 1);
        Some(smallvec![sums, b.reshape(total, &initial_type.dims)])
    }
}

/// Whether the body gives the sum of its two arguments, as both the output and the carry.
fn only_adds(body: &Block<'_>) -> bool {
    let [add, end] = &body.operations[..] else { return false };
    add.name == "add"
        && add.operands.iter().copied().eq(body.arguments.clone())
        && end.operands[..] == [add.results.start; 2]
}
