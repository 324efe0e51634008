//! Emits the copies between the device's memory and the host's. They are the only thunks that touch the host's.

use ferrox_ir::{Callee, ElementType, FirstRow, Node, Space, TensorType, Transfer};
use ferrox_program::{Slice, ThunkInfo, ThunkKind};

use super::Region;
use crate::lower::buffers::BufferId;

impl Region<'_, '_> {
    /// Where the rows are known, the thunk names only those, so that it conflicts with no transfer of the others.
    pub(super) fn transfer(&mut self, node: &Node, transfer: &Transfer, operands: &[BufferId]) -> BufferId {
        let mut operands = operands.to_vec();
        let result = match transfer {
            Transfer::Reserve(_) => return self.fresh_in(Space::Host, node.result(), &[]),
            Transfer::Write(_) => {
                operands[0] = self.take_over(node.result(), operands[0]);
                operands[0]
            }
            _ => self.fresh_in(transfer.to(), node.result(), &[]),
        };
        let (slices, destination) = (self.operand_slices(node, &operands), self.lowering.buffers.slice(result));
        let kind = if transfer.rows().is_some_and(|rows| matches!(rows.first, FirstRow::Operand(_))) {
            ThunkKind::Call { callee: Callee::Transfer(transfer.clone()), operands: slices, results: vec![destination] }
        } else {
            let [from, to] = transfer.ranges(None);
            whole(transfer.moved(), transfer.to(), slices[transfer.source()].part(from), destination.part(to))
        };
        let info = self.info(node, transfer.name(), None);
        self.push(info, kind);
        // What a fetch touches is still needed, and so is kept anyway.
        if transfer.to() == Space::Host {
            self.sending.start(&[operands[transfer.source()]], &[result]);
        }
        result
    }

    /// A copy that the graph does not show, of which one side or both are on the host.
    pub(super) fn copy_across(&mut self, source: Slice, destination: Slice, to: Space) {
        let kind = whole(TensorType::new(ElementType::U8, &[source.bytes]), to, source, destination);
        let annotation = kind.callee().map(Callee::name).unwrap_or_default().into();
        let info = ThunkInfo { id: self.next_id(), annotation, ..ThunkInfo::default() };
        self.push(info, kind);
    }

    /// The buffer, or a copy of it if it is on the host. The `offload` pass leaves few operands that need one.
    pub(super) fn on_device(&mut self, buffer: BufferId) -> BufferId {
        let buffers = &mut self.lowering.buffers;
        if buffers.space(buffer) == Space::Device {
            return buffer;
        }
        let copy = buffers.temporary(buffers.bytes(buffer));
        self.copy(buffer, copy);
        copy
    }
}

fn whole(ty: TensorType, to: Space, source: Slice, destination: Slice) -> ThunkKind {
    let callee = Callee::Transfer(Transfer::Whole { ty, to });
    ThunkKind::Call { callee, operands: vec![source], results: vec![destination] }
}
