//! Imports tokens, barriers, transfers to and from the host, and the collectives of a program for one device.

use ferrox_ir::{ElementType, Literal, Op, Values};

use super::collectives;
use super::emitter::{Emitter, one};
use crate::error::{Result, ensure, unsupported};

impl Emitter<'_> {
    pub(super) fn runtime(&mut self) -> Result<Option<Values>> {
        let op = match self.op.name {
            "optimization_barrier" if self.operands.is_empty() => return Ok(Some(Values::new())),
            "optimization_barrier" => Op::Barrier,
            "create_token" | "after_all" => Op::AfterAll,
            "send" => Op::Send { channel: self.host_channel()? },
            "recv" => {
                let types = self.declared.split_last().map_or(Vec::new(), |(_token, types)| types.to_vec());
                Op::Recv { channel: self.host_channel()?, types }
            }
            "replica_id" | "partition_id" => {
                return Ok(one(self.builder.constant(Literal::integer(ElementType::U32, 0))));
            }
            // A device that nothing is sent to gets zeros.
            "collective_permute" if self.op.integers("source_target_pairs")?.is_empty() => {
                let ty = self.result(0)?;
                return Ok(one(self.builder.filled(Literal::scalar(ty.element, 0.0), &ty.dims)));
            }
            name if collectives::NAMES.contains(&name) => return self.collective().map(Some),
            _ => return Ok(None),
        };
        self.apply(op).map(Some)
    }

    fn host_channel(&self) -> Result<i64> {
        if !self.op.flag("is_host_transfer")? {
            return Err(unsupported!("transfers between devices are not supported"));
        }
        self.op.integer("channel_id")
    }

    /// The operands, in the types that a reducer may have promoted them to.
    fn collective(&mut self) -> Result<Values> {
        ensure!(self.operands.len() >= self.declared.len(), "it needs an operand for each result");
        let pairs = self.operands.iter().zip(self.declared);
        if pairs.clone().any(|(&operand, ty)| self.builder.ty(operand).dims != ty.dims) {
            return Err(unsupported!("it is among several devices, and the program has one partition"));
        }
        pairs.map(|(&operand, ty)| self.convert(operand, ty.element)).collect()
    }
}
