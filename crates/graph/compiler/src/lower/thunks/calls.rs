//! The thunks of a node that launches kernels, or calls a library or the host.

use ferrox_fusion::Sharing;
use ferrox_ir::{Node, Op};
use ferrox_kernel_ir::{Access, Slot};
use ferrox_program::{Gemm, Launch, ThunkKind};
use itertools::Itertools;

use super::Region;
use crate::lower::buffers::BufferId;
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
                .map(|&operand| operands[operand])
                .collect_vec();
            results[position].get_or_insert_with(|| self.fresh(result, &sharable));
        }
        let results = results.into_iter().flatten().collect_vec();

        let scratch =
            generated.sequence.scratch_bytes.iter().map(|&bytes| self.lowering.buffers.temporary(bytes)).collect_vec();
        for (step, &kernel) in generated.sequence.steps.iter().zip(&generated.kernels) {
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
            let buffers = buffers.map(|buffer| lowering.buffers.slice(buffer)).collect();
            let info = self.info(node, step.kernel.name.trim_end_matches("_kernel"), generated.estimate);
            self.push(
                info,
                ThunkKind::Kernel(Launch { kernel, blocks: step.blocks, buffers, scalars: step.scalars.clone() }),
            );
            self.just_written = Some(written);
        }
        results
    }

    pub(super) fn library_call(
        &mut self,
        node: &Node,
        operands: &[BufferId],
        results: &[BufferId],
    ) -> Option<Vec<ThunkKind>> {
        let (graph, buffers) = (self.graph, &mut self.lowering.buffers);
        // All of them are alive from the first of the thunks to the last.
        let [mut operands, results] =
            [operands, results].map(|ids| ids.iter().map(|&id| buffers.slice(id)).collect_vec());
        for (slice, &operand) in operands.iter_mut().zip(&node.operands) {
            if let Op::Part(part) = &graph.producer(operand).op {
                (slice.offset, slice.bytes) = (part.offset, graph.ty(operand).bytes());
            }
        }
        Some(match node.op {
            Op::Gemm { transpose_lhs, transpose_rhs, precision, result } => {
                let (lhs, product) = (graph.ty(node.operands[0]), &graph.ty(node.result()).dims);
                let (batch, m, n, k) = (product[0], product[1], product[2], lhs.dims[2 - usize::from(transpose_lhs)]);
                let gemm =
                    Gemm { batch, m, n, k, transpose_lhs, transpose_rhs, operands: lhs.element, result, precision };
                vec![ThunkKind::Gemm { gemm, lhs: operands[0], rhs: operands[1], result: results[0] }]
            }
            Op::Routine(ref routine) => vec![ThunkKind::Routine { routine: (**routine).clone(), operands, results }],
            Op::Send { channel } => {
                let arrays = node.operands[..operands.len() - 1].iter().zip(operands);
                arrays
                    .map(|(&value, source)| ThunkKind::HostSend { channel, ty: graph.ty(value).clone(), source })
                    .collect()
            }
            Op::Recv { channel, ref types } => types
                .iter()
                .zip(results)
                .map(|(ty, destination)| ThunkKind::HostRecv { channel, ty: ty.clone(), destination })
                .collect(),
            Op::AfterAll | Op::Undefined(_) => Vec::new(),
            _ => return None,
        })
    }
}
