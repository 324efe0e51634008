//! Imports `stablehlo.custom_call`, whose target name says which op it stands for.

use ferrox_ir::{Linalg, Literal, Op, Precision, SingularVectors, SliceAxis, TensorType, Value, Values};
use smallvec::smallvec;

use super::{Failure, Importer};
use crate::error::{Result, ensure, invalid};
use crate::tree::{Attribute, Operation, Type};

impl<'p> Importer<'p> {
    pub(super) fn custom_call(
        &mut self,
        op: &'p Operation<'p>,
        operands: &[Value],
        declared: &[TensorType],
    ) -> Result<Values, Failure> {
        match op.string("call_target_name")? {
            // A hint that only the partitioner reads.
            "Sharding" => Ok(operands.into()),
            "annotate_device_placement" => Ok(operands.iter().map(|&array| self.placement(op, array)).collect()),
            "LayoutConstraint" => {
                Ok(operands.iter().map(|&array| self.layout_constraint(op, array)).collect::<Result<_>>()?)
            }
            // It only marks its operand as used.
            "dce_sink" => Ok(Values::new()),
            // Its contents are undefined.
            "AllocateBuffer" => {
                let builder = self.scopes.builder();
                Ok(declared.iter().map(|ty| builder.filled(Literal::integer(ty.element, 0), &ty.dims)).collect())
            }
            target if let Some(results) = self.emitter(op, operands, declared).cusolver_call(target)? => Ok(results),
            "ragged_all_to_all" => Ok(smallvec![self.ragged_all_to_all(op, operands)?]),
            "ApproxTopK" => self.approximate_top_k(op, operands, declared),
            "ferrox.grid" => self.grid(op, operands, declared),
            "ferrox.access" => Ok(self.access(op, operands, declared)?),
            "ferrox.exp2" => Ok(self.emitter(op, operands, declared).apply(Op::Unary(ferrox_ir::UnaryOp::Exp2))?),
            "ferrox.ragged_dot" => {
                let precision = match setting(op, "precision").map(Attribute::as_str) {
                    None => Precision::Default,
                    Some(Some("highest")) => Precision::Highest,
                    Some(_) => return Err(invalid!("its precision must be \"highest\", or be left out").into()),
                };
                Ok(smallvec![self.emitter(op, operands, declared).ragged_dot(precision)?])
            }
            target if let Some(linalg) = linear_algebra(target, declared) => {
                Ok(self.emitter(op, operands, declared).apply(Op::Linalg(linalg))?)
            }
            target => {
                self.foreign_calls += 1;
                let number = self.foreign_calls;
                let is_tuple = |&id: &usize| matches!(self.program.types[id], Type::Tuple(_));
                let tuples = [op.operands.iter().any(is_tuple), op.results.clone().any(|id| is_tuple(&id))];
                Ok(self.emitter(op, operands, declared).foreign_call(target, number, tuples)?)
            }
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

/// The first two targets are JAX's own. The Python package's lowering rules emit the others.
fn linear_algebra(target: &str, declared: &[TensorType]) -> Option<Linalg> {
    Some(match target {
        "Qr" => Linalg::Qr,
        "ProductOfElementaryHouseholderReflectors" => Linalg::HouseholderProduct,
        "ferrox.lu" => Linalg::Lu,
        "ferrox.pivots_to_permutation" => Linalg::Permutation { size: *declared.first()?.dims.last()? },
        "ferrox.eigh" => Linalg::Eigh,
        "ferrox.singular_values" => Linalg::Svd(SingularVectors::None),
        "ferrox.svd_thin" => Linalg::Svd(SingularVectors::Thin),
        "ferrox.svd_full" => Linalg::Svd(SingularVectors::Full),
        "ferrox.eig" => Linalg::Eig { left: false, right: false },
        "ferrox.eig_left" => Linalg::Eig { left: true, right: false },
        "ferrox.eig_right" => Linalg::Eig { left: false, right: true },
        "ferrox.eig_left_right" => Linalg::Eig { left: true, right: true },
        "ferrox.schur" => Linalg::Schur,
        "ferrox.tridiagonal_solve" => Linalg::TridiagonalSolve,
        _ => return None,
    })
}

/// An entry of a call's configuration, which JAX keeps in either of two attributes.
pub(super) fn setting<'p>(op: &'p Operation<'p>, name: &str) -> Option<&'p Attribute<'p>> {
    ["mhlo.backend_config", "backend_config"].into_iter().find_map(|config| op.attribute(config)?.get(name))
}
