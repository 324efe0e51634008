//! Removes what a kernel computes and never uses.

use cranelift_entity::EntitySet;

use crate::{Kernel, Reg, Statement};

pub(crate) fn prune(kernel: &mut Kernel) {
    prune_block(&mut kernel.body, &mut EntitySet::with_capacity(kernel.registers.len()));
}

/// One backward sweep is enough, because assignments, the only way for a value to flow backwards, are all kept.
fn prune_block(block: &mut Vec<Statement>, used: &mut EntitySet<Reg>) {
    block.reverse();
    block.retain_mut(|statement| is_needed(statement, used));
    block.reverse();
}

fn is_needed(statement: &mut Statement, used: &mut EntitySet<Reg>) -> bool {
    match statement {
        Statement::Let(result, _) | Statement::Shuffle { result, .. } if !used.contains(*result) => return false,
        Statement::Ballot { condition, .. } => used.extend([*condition]),
        Statement::Prefetch(address) => used.extend([address.index]),
        Statement::Atomic(_, address, value) => used.extend([address.index, *value]),
        Statement::Let(_, expr) => used.extend(expr.operands()),
        Statement::Shuffle { value, .. } | Statement::Assign(_, value) | Statement::BreakIf(value) => {
            used.extend([*value])
        }
        Statement::Load(results, address) => {
            // Narrow the access to the aligned half that is used, as often as possible.
            let any_used = |regs: &[Reg]| regs.iter().any(|&reg| used.contains(reg));
            if !any_used(results) {
                return false;
            }
            while let half @ 1.. = results.len() / 2 {
                if !any_used(&results[half..]) {
                    results.truncate(half);
                } else if !any_used(&results[..half]) {
                    results.drain(..half);
                    address.offset += half as i32;
                } else {
                    break;
                }
            }
            used.insert(address.index);
        }
        Statement::Store(address, values) => used.extend(values.iter().copied().chain([address.index])),
        Statement::Mma(mma) if !mma.result.iter().any(|&reg| used.contains(reg)) => return false,
        Statement::Mma(mma) => used.extend(mma.operands()),
        Statement::ShuffleFrom { result, .. } if !used.contains(*result) => return false,
        Statement::ShuffleFrom { value, lane, .. } => used.extend([*value, *lane]),
        Statement::Barrier | Statement::WarpBarrier => {}
        Statement::Tile(statement) => used.extend(statement.operands()),
        Statement::Warp(statement) => used.extend(statement.operands()),
        Statement::If { condition, then, otherwise } => {
            prune_block(then, used);
            prune_block(otherwise, used);
            used.insert(*condition);
        }
        Statement::Loop(body) => prune_block(body, used),
    }
    true
}
