//! The thunk of a loop or a branch, whose regions write straight into its results.

use ferrox_ir::{Node, Op, Space};
use ferrox_program::ThunkKind;
use itertools::Itertools;

use super::Region;
use crate::CompileError;
use crate::lower::buffers::{BufferId, Buffers};

impl Region<'_, '_> {
    pub(super) fn control_flow(&mut self, node: &Node, operands: &[BufferId]) -> Result<Vec<BufferId>, CompileError> {
        let mut arguments = operands.to_vec();
        if matches!(node.op, Op::Case(_)) {
            arguments[0] = self.on_device(operands[0]);
        }
        let mut results = Vec::new();
        for (position, result) in node.results().enumerate() {
            results.push(if matches!(node.op, Op::Case(_)) {
                // Branches may update an argument in place, if nothing else needs it.
                let updated = self
                    .lowering
                    .kernels
                    .update_chain(self.graph, result)
                    .nth(1)
                    .and_then(|operand| self.homes[operand]);
                updated.filter(|&buffer| self.claim(buffer)).unwrap_or_else(|| self.fresh(result, &[]))
            } else {
                arguments[position] = self.take_over(result, operands[position]);
                arguments[position]
            });
        }

        let info = self.info(node, node.op.name(), None);
        let predicate = match &node.op {
            Op::While { condition, .. } => match condition.parameter_position(condition.results()[0]) {
                Some(carry) if self.lowering.buffers.space(arguments[carry]) == Space::Device => arguments[carry],
                _ => self.lowering.buffers.temporary(1),
            },
            _ => self.lowering.buffers.temporary(0),
        };
        // Everything that the regions share with the outside stays alive from before them until after them.
        let keep_alive = |buffers: &mut Buffers| {
            arguments.iter().chain(&results).chain([&predicate]).for_each(|&id| _ = buffers.slice(id))
        };
        let lowering = &mut *self.lowering;
        keep_alive(&mut lowering.buffers);
        let is_loop = node.op.is_loop();
        let invariants =
            arguments.iter().skip(results.len()).filter(|&&id| is_loop && lowering.early_readable.insert(id));
        let invariants = invariants.collect_vec();
        lowering.loops += usize::from(is_loop);
        let kind = match &node.op {
            Op::Repeat { count, body } => {
                ThunkKind::Repeat { count: *count, body: lowering.region(body, &arguments, &results)? }
            }
            Op::While { condition, body } => ThunkKind::While {
                condition: lowering.region(condition, &arguments, &[predicate])?,
                predicate: lowering.buffers.slice(predicate),
                body: lowering.region(body, &arguments, &results)?,
            },
            op => ThunkKind::Conditional {
                index: lowering.buffers.slice(arguments[0]),
                branches: op
                    .regions()
                    .into_iter()
                    .map(|branch| lowering.region(branch, &arguments[1..], &results))
                    .try_collect()?,
            },
        };
        lowering.loops -= usize::from(is_loop);
        invariants.into_iter().for_each(|id| _ = lowering.early_readable.remove(id));
        keep_alive(&mut lowering.buffers);
        self.push(info, kind);
        Ok(results)
    }
}
