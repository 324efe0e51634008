//! Imports the operations that only move elements, such as transposes and gathers, and those that give their indices.

use ferrox_ir::{ElementType, Literal, Op, PadAxis, SliceAxis, Values};
use itertools::izip;

use super::emitter::{Emitter, one};
use crate::error::{Result, ensure, invalid};

const GATHER_NUMBERS: [&str; 5] =
    ["offset_dims", "collapsed_slice_dims", "operand_batching_dims", "start_indices_batching_dims", "start_index_map"];

impl Emitter<'_> {
    pub(super) fn movement(&mut self) -> Result<Option<Values>> {
        let source = self.op;
        let op = match source.name {
            "broadcast_in_dim" => {
                Op::Broadcast { dims: self.result(0)?.dims.clone(), axes: source.sizes("broadcast_dimensions")? }
            }
            "broadcast" => {
                let mut dims = source.sizes("broadcast_sizes")?;
                let added = dims.len();
                dims.extend(self.builder.dims(self.exactly::<1>()?[0]));
                Op::Broadcast { axes: (added..dims.len()).collect(), dims }
            }
            "reshape" => Op::Reshape(self.result(0)?.dims.clone()),
            "transpose" => Op::Transpose(source.sizes("permutation")?),
            "reverse" => Op::Reverse(source.sizes("dimensions")?),
            "concatenate" => Op::Concatenate(source.size("dimension")?),
            "slice" => {
                let (starts, limits) = (source.sizes("start_indices")?, source.sizes("limit_indices")?);
                let strides = source.sizes("strides")?;
                ensure!(starts.len() == limits.len() && limits.len() == strides.len(), "its lists differ in length");
                // A stride beyond the limit takes one element, and might overflow an offset.
                let axis = |(start, limit, stride)| SliceAxis { start, limit, stride: usize::min(stride, limit + 1) };
                let axes = izip!(starts, limits, strides).map(axis);
                Op::Slice(axes.collect())
            }
            "pad" => {
                let (low, high) = (source.integers("edge_padding_low")?, source.integers("edge_padding_high")?);
                let interior = source.sizes("interior_padding")?;
                ensure!(low.len() == high.len() && high.len() == interior.len(), "its lists differ in length");
                Op::Pad(
                    izip!(low, high, interior).map(|(low, high, interior)| PadAxis { low, high, interior }).collect(),
                )
            }
            "dynamic_slice" => Op::DynamicSlice(source.sizes("slice_sizes")?),
            "dynamic_update_slice" => Op::DynamicUpdateSlice,
            "gather" => Op::Gather { indexing: source.indexing(GATHER_NUMBERS)?, sizes: source.sizes("slice_sizes")? },
            "iota" => Op::Iota { ty: self.result(0)?.clone(), axis: source.size("iota_dimension")? },
            "get_dimension_size" => {
                let (dims, axis) = (self.builder.dims(self.exactly::<1>()?[0]), source.size("dimension")?);
                let size = *dims.get(axis).ok_or_else(|| invalid!("the operand has no axis {axis}"))?;
                return Ok(one(self.builder.constant(Literal::integer(ElementType::I32, size as i128))));
            }
            _ => return Ok(None),
        };
        self.apply(op).map(Some)
    }
}
