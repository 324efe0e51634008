//! Custom calls, by target.

use ferrox_ir::{Op, SliceAxis, TensorType, Value, Values};

use super::{Failure, Importer};
use crate::error::{Result, ensure, invalid, unsupported};
use crate::tree::{Attribute, Operation};

impl<'p> Importer<'p> {
    pub(super) fn custom_call(
        &mut self,
        op: &'p Operation<'p>,
        operands: &[Value],
        declared: &[TensorType],
    ) -> Result<Values, Failure> {
        match op.string("call_target_name")? {
            // Hints on where and how an array is stored.
            "Sharding" | "annotate_device_placement" | "LayoutConstraint" => Ok(operands.into()),
            "ApproxTopK" => self.approximate_top_k(op, operands, declared),
            target => Err(unsupported!("the custom call {target:?} is not supported").into()),
        }
    }

    /// The exact answer meets any recall target. The operands are the inputs and as many initial values.
    fn approximate_top_k(
        &mut self,
        op: &'p Operation<'p>,
        operands: &[Value],
        declared: &[TensorType],
    ) -> Result<Values, Failure> {
        ensure!(operands.len() == 2 * declared.len(), "it takes an input and an initial value for each result");
        let comparator = op.required("called_computations", |names| names.as_array()?.first()?.as_str())?;
        let comparator = self.scalar_region(self.function(comparator)?.region(0)?)?;
        let axis = setting(op, "reduction_dim").and_then(Attribute::as_integer);
        let axis = axis.ok_or_else(|| invalid!("it has no reduction_dim"))?;
        let mut emitter = self.emitter(op, operands, declared);
        let sorted = emitter.sort(axis, comparator, &operands[..declared.len()])?;
        let leading = |(value, ty): (Value, &TensorType)| {
            emitter.value(Op::Slice(ty.dims.iter().map(|&size| SliceAxis::range(0, size)).collect()), &[value])
        };
        Ok(sorted.into_iter().zip(declared).map(leading).collect::<Result<_>>()?)
    }
}

/// An entry of a call's configuration, which JAX keeps in either of two attributes.
fn setting<'p>(op: &'p Operation<'p>, name: &str) -> Option<&'p Attribute<'p>> {
    ["mhlo.backend_config", "backend_config"].into_iter().find_map(|config| op.attribute(config)?.get(name))
}
