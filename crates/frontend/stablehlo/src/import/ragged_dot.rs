//! Imports the custom call `ferrox.ragged_dot`, whose format docs/saved-programs.md fixes, and the composite
//! `chlo.ragged_dot`, which JAX writes for `cuda`.

use ferrox_ir::formula::formula;
use ferrox_ir::{BinaryOp, Builder, ElementType, Literal, Op, Precision, Ragged, RaggedDot, Value, Values};

use super::emitter::{Emitter, one};
use super::prefix_sum::prefix_sum;
use crate::error::{Result, ensure};
use crate::tree::Attribute;

/// Up to this many groups, each offset sums all the sizes before it, which takes one small kernel. A scan does less
/// work, but in several kernels.
const MOST_GROUPS_WITHOUT_SCAN: usize = 1024;

impl Emitter<'_> {
    pub(super) fn ragged_dot(&mut self, precision: Precision) -> Result<Value> {
        let ([lhs, rhs, sizes], result) = (self.exactly()?, self.result(0)?);
        let [lhs_type, rhs_type, sizes_type] = [lhs, rhs, sizes].map(|operand| self.builder.ty(operand));
        ensure!(lhs_type.rank() == 2, "the left operand must be a matrix");
        ensure!(sizes_type.rank() == 1 && sizes_type.element.is_integer(), "the sizes must be a vector of integers");
        let ragged = if rhs_type.rank() == 3 { Ragged::Rows } else { Ragged::Contraction };
        let length = lhs_type.dims[ragged.lhs_axis() - 1];
        ensure!(length.max(sizes_type.dims[0]) < i32::MAX as usize, "its offsets do not fit s32");

        let (lhs, offsets) = (self.batch_of_one(lhs)?, offsets(self.builder, sizes, length));
        let rhs = if ragged == Ragged::Rows { rhs } else { self.batch_of_one(rhs)? };
        let dot = RaggedDot { ragged, precision, result: result.element };
        let product = self.value(Op::RaggedDot(dot), &[lhs, rhs, offsets])?;
        match ragged {
            Ragged::Rows => self.value(Op::Reshape(self.builder.dims(product)[1..].into()), &[product]),
            Ragged::Contraction => Ok(product),
        }
    }

    /// Takes `lax.ragged_dot` and its two gradients at the default precision. `None` for any other form.
    pub(super) fn ragged_dot_composite(&mut self) -> Option<Values> {
        let list = |name| self.op.attribute("composite_attributes")?.get(name).and_then(Attribute::as_array);
        let axes = |list: &Attribute<'_>| match list {
            Attribute::Dense(dense) => Some(Vec::from_iter(dense.integers()?)),
            _ => None,
        };
        let numbers: Vec<_> = list("ragged_dot_dimension_numbers")?.iter().map(axes).collect::<Option<_>>()?;
        let is_default = list("precision_config")?.iter().all(|precision| precision.as_str() == Some("DEFAULT"));
        let [lhs, rhs, sizes] = self.exactly().ok().filter(|_| is_default)?;
        // The batch axes of both operands, their contracted axes, the ragged axis, and the axis of the groups.
        let operands = match numbers.iter().map(Vec::as_slice).collect::<Vec<_>>()[..] {
            [[], [], [1], [1], [0], [0]] if self.builder.ty(rhs).rank() == 3 => [lhs, rhs, sizes],
            [[], [], [1], [2], [0], [0]] => [lhs, self.value(Op::Transpose([0, 2, 1][..].into()), &[rhs]).ok()?, sizes],
            [[], [], [0], [0], [0], []] if self.builder.ty(rhs).rank() == 2 => {
                [self.value(Op::Transpose([1, 0][..].into()), &[lhs]).ok()?, rhs, sizes]
            }
            _ => return None,
        };
        let mut emitter = Emitter { builder: self.builder, op: self.op, operands: &operands, declared: self.declared };
        one(emitter.ragged_dot(Precision::Default).ok()?)
    }

    fn batch_of_one(&mut self, matrix: Value) -> Result<Value> {
        self.value(Op::Reshape([1].into_iter().chain(self.builder.dims(matrix)).collect()), &[matrix])
    }
}

/// The offsets that a [`RaggedDot`] may trust, whatever the sizes are: a negative size counts as 0, and groups are cut
/// off at `length`.
fn offsets(b: &mut Builder, sizes: Value, length: usize) -> Value {
    let (groups, given) = (b.dims(sizes)[0], b.element(sizes));
    if groups == 0 {
        return b.filled(Literal::integer(ElementType::I32, 0), &[1]);
    }
    let sizes = if given.bits() < 32 { b.convert(sizes, ElementType::I32) } else { sizes };
    let element = ElementType::index_for(groups * length + 1);
    let clamped = |b: &mut Builder, sizes| formula(b, [sizes], |[size]| size.max(0.0).min(length).convert(element));
    let sums = if groups <= MOST_GROUPS_WITHOUT_SCAN {
        let dims = [groups + 1, groups];
        let (all, [offset, group]) =
            (b.broadcast(sizes, &dims, &[1]), [0, 1].map(|axis| b.iota(ElementType::I32, &dims, axis)));
        // Clamping last leaves no array that the fuser might store with a kernel of its own.
        let earlier = formula(b, [all, offset, group], |[size, offset, group]| group.lt(offset).select(size, 0.0));
        let earlier = clamped(b, earlier);
        b.reduce(BinaryOp::Add, earlier, &[1])
    } else {
        let (sizes, zero) = (clamped(b, sizes), b.constant(Literal::integer(element, 0)));
        let padded = b.pad_axis(sizes, zero, 0, 1, 0);
        prefix_sum(b, padded, 0, false)
    };
    let offsets = b.binary_with(BinaryOp::Min, sums, length as f64);
    b.convert(offsets, ElementType::I32)
}
