//! Emits the thunks for a node that launches kernels, calls a library, or transfers arrays to or from the host.

use ferrox_fusion::{Sharing, strip_reshapes};
use ferrox_ir::{Callee, Node, Op, Part, Value};
use ferrox_kernel_ir::{Access, Slot};
use ferrox_program::{Launch, Slice, ThunkInfo, ThunkKind};
use itertools::Itertools;

use super::Region;
use crate::lower::buffers::BufferId;
use crate::lower::gemms;
use crate::lower::kernels::Generated;
use crate::lower::variants::Argument;

impl Region<'_, '_> {
    pub(super) fn kernels(&mut self, node: &Node, generated: &Generated, operands: &[BufferId]) -> Vec<BufferId> {
        let mut results = vec![None; node.results().len()];
        // Updates choose first, because for them the alternative is a copy.
        for (position, result) in node.results().enumerate() {
            if let Some(Sharing::InPlace(operand)) = generated.sharing.get(position) {
                results[position] = Some(self.take_over(result, operands[*operand]));
            }
        }
        for (position, result) in node.results().enumerate().sorted_by_key(|(_, result)| self.wishes[*result].is_none())
        {
            let sharable = generated
                .sharing
                .get(position)
                .map_or(&[][..], Sharing::operands)
                .iter()
                .filter(|&&operand| self.part(node.operands[operand]).is_none())
                .map(|&operand| operands[operand])
                .collect_vec();
            results[position].get_or_insert_with(|| self.fresh(result, &sharable));
        }
        let results = results.into_iter().flatten().collect_vec();

        let scratch =
            generated.sequence.scratch_bytes.iter().map(|&bytes| self.lowering.buffers.temporary(bytes)).collect_vec();
        // If there are several launches, the first stands for them all.
        let mut gemms = gemms::of_kernel(&node.op);
        for (number, (step, &kernel)) in generated.sequence.steps.iter().zip(&generated.kernels).enumerate() {
            let buffers = step.buffers.iter().map(|slot| match *slot {
                Slot::Input(index) => operands[index],
                Slot::Output(index) => results[index],
                Slot::Scratch(index) => scratch[index],
            });
            let written =
                buffers.clone().zip(&step.kernel.buffers).filter(|(_, buffer)| buffer.access == Access::ReadWrite);
            let (written, lowering) = (written.map(|(id, _)| id).collect_vec(), &mut *self.lowering);
            // Outside loops, reading older results early would make variants of kernels that are otherwise equal.
            let is_older =
                |id| lowering.loops > 0 && self.just_written.as_ref().is_some_and(|recent| !recent.contains(&id));
            let argument = |id| Argument {
                bytes: lowering.buffers.bytes(id),
                may_load_early: lowering.early_readable.contains(&id) || (is_older(id) && !written.contains(&id)),
            };
            let kernel =
                lowering.variants.index(kernel, &buffers.clone().map(argument).collect_vec(), lowering.loops > 0);
            let mut buffers = self.slices(&buffers.collect_vec());
            for (slice, slot) in buffers.iter_mut().zip(&step.buffers) {
                if let Slot::Input(index) = *slot {
                    self.narrow(slice, node.operands[index]);
                }
            }
            let info = self.info(node, step.kernel.name.trim_end_matches("_kernel"), generated.estimate);
            let predicted_seconds = info.predicted_seconds.or(generated.seconds.get(number).copied());
            self.push(
                ThunkInfo { predicted_seconds, gemms: std::mem::take(&mut gemms), ..info },
                ThunkKind::Kernel(Launch { kernel, blocks: step.blocks, buffers, scalars: step.scalars.clone() }),
            );
            self.just_written = Some(written);
        }
        results
    }

    /// A result that aliases an operand takes that operand's buffer, or a copy of it if the operand is needed later.
    pub(super) fn call(&mut self, node: &Node, callee: &Callee, operands: &[BufferId]) -> Vec<BufferId> {
        let (values, mut operands) = (node.results().collect_vec(), operands.to_vec());
        for alias in callee.aliases() {
            operands[alias.operand] = self.take_over(values[alias.result], operands[alias.operand]);
        }
        let buffer = |(position, result)| match callee.aliased_operand(position) {
            Some(operand) => operands[operand],
            None => self.fresh(result, &[]),
        };
        let results = values.into_iter().enumerate().map(buffer).collect_vec();

        let operand_slices = self.operand_slices(node, &operands);
        let kind = ThunkKind::Call { callee: callee.clone(), operands: operand_slices, results: self.slices(&results) };
        let info = self.info(node, callee.name(), None);
        self.push(info, kind);
        if self.lowering.overlaps && matches!(callee, Callee::Collective(_)) {
            self.in_flight.start(&operands, &results);
        }
        results
    }

    /// A thunk for each array that the node sends or receives. A node that does neither only gets its buffers.
    pub(super) fn host_transfers(&mut self, node: &Node, operands: &[BufferId]) -> Vec<BufferId> {
        let results = node.results().map(|result| self.fresh(result, &[])).collect_vec();
        // All the buffers count as alive at the first thunk, so none of them shares memory with another.
        let (sources, destinations) = (self.slices(operands), self.slices(&results));
        let transfers = match node.op {
            Op::Send { channel } => {
                let arrays = self.graph.types(&node.operands[..operands.len() - 1]).into_iter().zip(sources);
                arrays.map(|(ty, source)| ThunkKind::HostSend { channel, ty, source }).collect()
            }
            Op::Recv { channel, ref types } => {
                let arrays = types.iter().cloned().zip(destinations);
                arrays.map(|(ty, destination)| ThunkKind::HostRecv { channel, ty, destination }).collect()
            }
            _ => Vec::new(),
        };
        for kind in transfers {
            let info = self.info(node, node.op.name(), None);
            self.push(info, kind);
        }
        results
    }

    /// The slices of a call's operands, which lie in `buffers`.
    pub(super) fn operand_slices(&mut self, node: &Node, buffers: &[BufferId]) -> Vec<Slice> {
        let mut slices = self.slices(buffers);
        slices.iter_mut().zip(&node.operands).for_each(|(slice, &operand)| self.narrow(slice, operand));
        slices
    }

    fn part(&self, value: Value) -> Option<&Part> {
        if let Op::Part(part) = &self.graph.producer(strip_reshapes(self.graph, value)).op { Some(part) } else { None }
    }

    /// Narrows the slice of a whole buffer to `value`, if that is a part of it.
    fn narrow(&self, slice: &mut Slice, value: Value) {
        if let Some(part) = self.part(value) {
            (slice.offset, slice.bytes) = (part.offset, self.graph.ty(value).bytes());
        }
    }

    fn slices(&mut self, buffers: &[BufferId]) -> Vec<Slice> {
        buffers.iter().map(|&id| self.lowering.buffers.slice(id)).collect()
    }
}
