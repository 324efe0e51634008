//! Imports the custom calls that the Python package makes of a Pallas kernel: the grid, and the accesses in its body.

use ferrox_ir::{Access, AccessKind, BinaryOp, Dims, Grid, Op, TensorType, Value, Values};

use super::custom_call::setting;
use super::{Failure, Importer};
use crate::error::{Result, ensure, invalid};
use crate::tree::Operation;

impl<'p> Importer<'p> {
    pub(super) fn grid(
        &mut self,
        op: &'p Operation<'p>,
        operands: &[Value],
        declared: &[TensorType],
    ) -> Result<Values, Failure> {
        let name = op.required("called_computations", |names| names.as_array()?.first()?.as_str())?;
        let blocks = &self.function(name)?.regions;
        ensure!(blocks.len() == 1, "@{name} has no body");
        let (mut bodies, captured) = self.siblings(blocks)?;
        ensure!(captured.is_empty(), "@{name} reads a value from outside");
        let grid = Grid {
            counts: sizes(op, "counts")?,
            launch_order: sizes(op, "launch_order")?,
            body: bodies.remove(0),
            written: sizes(op, "written")?.to_vec(),
            unset: sizes(op, "unset")?.to_vec(),
            is_concurrent: size(op, "concurrent")? != 0,
            warps: size(op, "warps")?,
            stages: size(op, "stages")?,
        };
        Ok(self.emitter(op, operands, declared).apply(Op::Grid(Box::new(grid)))?)
    }

    pub(super) fn access(
        &mut self,
        op: &'p Operation<'p>,
        operands: &[Value],
        declared: &[TensorType],
    ) -> Result<Values> {
        let kind = match setting(op, "kind").and_then(|kind| kind.as_str()).unwrap_or_default() {
            "read" => AccessKind::Read,
            "load" => AccessKind::Load,
            "store" => AccessKind::Store,
            name => {
                let combiner = BinaryOp::ALL.iter().find(|op| op.name() == name);
                AccessKind::Combine(*combiner.ok_or_else(|| invalid!("no access has the kind {name:?}"))?)
            }
        };
        let &values = operands.get(1).ok_or_else(|| invalid!("it takes a mask and values"))?;
        let ty = TensorType::new(self.scopes.builder().element(values), &sizes(op, "shape")?);
        ensure!(ty.is_within_limits(), "its array is too large");
        let access = Access { array: size(op, "array")?, ty, block: sizes(op, "block")?, kind };
        self.emitter(op, operands, declared).apply(Op::Access(Box::new(access)))
    }
}

fn size<'p>(op: &'p Operation<'p>, name: &str) -> Result<usize> {
    let size = setting(op, name).and_then(|size| size.as_integer()?.try_into().ok());
    size.ok_or_else(|| invalid!("its {name} must be a size"))
}

fn sizes<'p>(op: &'p Operation<'p>, name: &str) -> Result<Dims> {
    let items = setting(op, name).and_then(|items| items.as_array());
    let sizes = items.and_then(|items| items.iter().map(|item| item.as_integer()?.try_into().ok()).collect());
    sizes.ok_or_else(|| invalid!("its {name} must be a list of sizes"))
}
