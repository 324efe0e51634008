//! The thunk of a loop or a branch, whose regions write straight into its results.

use ferrox_ir::{Node, Op, Space, Value};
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
        let results = if matches!(node.op, Op::Case(_)) {
            self.results_of_branches(node, &operands[1..])
        } else {
            let carries = node.results().zip(operands).map(|(result, &start)| self.successor(result, start));
            let carries = carries.collect_vec();
            self.copy_all(operands.iter().copied().zip(carries.clone()).collect());
            arguments[..carries.len()].copy_from_slice(&carries);
            carries
        };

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

    /// Branches may overwrite an argument that nothing else needs. They get the one that they all update in place, or
    /// else the one whose buffer the result would be copied to, such as a carry's.
    fn results_of_branches(&mut self, node: &Node, arguments: &[BufferId]) -> Vec<BufferId> {
        let updated = node.results().map(|result| {
            let operand = self.lowering.kernels.update_chain(self.graph, result).nth(1)?;
            self.homes[operand].filter(|&buffer| self.claim(buffer))
        });
        let updated = updated.collect_vec();
        let buffer = |(result, updated): (Value, Option<BufferId>)| {
            let wish = self.wishes[result].filter(|wish| arguments.contains(wish));
            updated.unwrap_or_else(|| self.fresh(result, wish.as_slice()))
        };
        node.results().zip(updated).map(buffer).collect()
    }
}
