//! Ragged dots whose ragged dimension, or whose groups, are cut.
//!
//! Every device has all the offsets, and makes its own from them. If the groups are cut, a device's first group may
//! start anywhere, but offsets must start at 0. So the operands are shifted until it does:
//!
//! ```text
//! offsets 0 3 5 9 12, on the device with groups 2 and 3      =>      offsets 0 4 7, on the rows from 5 on
//! ```

use ferrox_ir::formula::formula;
use ferrox_ir::{Builder, ElementType, MeshAxis, Op, PartitionSpec, Ragged, RaggedDot, Value, other_axes};
use ferrox_ir::{Dims, inverse_permutation};

use crate::reshard::start_of_part;

/// `specs` are those of the operands and then the result. Where the groups of [`Ragged::Rows`] are cut, a device
/// gives zeros for the rows of the others' groups.
pub fn dot(b: &mut Builder, dot: RaggedDot, operands: &[Value], specs: &[PartitionSpec]) -> Value {
    let (&[lhs, rhs, mut offsets], axis) = (operands, dot.ragged.lhs_axis()) else {
        unreachable!("a ragged dot has three operands")
    };
    let (length, cuts) = (b.dims(lhs)[axis], &specs[0].0[axis]);
    if !cuts.is_empty() {
        let start = start_of_part(b, cuts, length, ElementType::I32);
        offsets = formula(b, [offsets, start], |[offsets, start]| (offsets - start).max(0usize).min(length));
    }
    let group_cuts = &specs[if dot.ragged == Ragged::Rows { 1 } else { 3 }].0[0];
    if group_cuts.is_empty() {
        return b.op(Op::RaggedDot(dot), &[lhs, rhs, offsets]);
    }

    let groups = (b.dims(offsets)[0] - 1) / MeshAxis::parts(group_cuts);
    let first = start_of_part(b, group_cuts, groups, ElementType::I32);
    let (own, shift) = (b.op(Op::DynamicSlice([groups + 1][..].into()), &[offsets, first]), b.take(offsets, first));
    let offsets = formula(b, [own, shift], |[own, shift]| own - shift);
    let positions = b.iota(ElementType::I32, &[length], 0);
    let sources = formula(b, [positions, shift], |[position, shift]| position + shift);
    let lhs = take_along(b, lhs, axis, sources);
    let rhs = if dot.ragged == Ragged::Rows { rhs } else { take_along(b, rhs, 1, sources) };
    let result = b.op(Op::RaggedDot(dot), &[lhs, rhs, offsets]);
    if dot.ragged == Ragged::Contraction {
        return result;
    }
    let sources = formula(b, [positions, shift], |[position, shift]| position - shift);
    let (rows, sources) = (take_along(b, result, 1, sources), b.reshape(sources, &[1, length, 1]));
    formula(b, [rows, sources], |[rows, sources]| sources.ge(0usize).select(rows, 0.0))
}

/// The elements at `indices` along `axis`. Indices are clamped.
fn take_along(b: &mut Builder, operand: Value, axis: usize, indices: Value) -> Value {
    let order: Dims = [axis].into_iter().chain(other_axes(b.ty(operand).rank(), &[&[axis]])).collect();
    let in_front = b.transpose(operand, &order);
    let taken = b.take(in_front, indices);
    b.transpose(taken, &inverse_permutation(&order))
}
