//! The statements on tiles in a block that runs in lockstep. Nothing asynchronous gives its result before it is awaited.
//!
//! A copy or a matmul may touch shared memory at any time between its start and its wait, so it is checked at both.

use std::collections::VecDeque;

use ferrox_kernel_ir::TileStatement;

use crate::matmuls::Matmuls;
use crate::memory::Memory;
use crate::memory::tiles::PendingCopy;
use crate::registers::Registers;
use crate::{Cause, Fault};

/// The work that a block has started and not awaited.
#[derive(Default)]
pub(crate) struct Unfinished<'a> {
    ungrouped: Vec<PendingCopy>,
    groups: VecDeque<Vec<PendingCopy>>,
    matmuls: Matmuls<'a>,
}

impl<'a> Unfinished<'a> {
    pub fn step(
        &mut self,
        statement: &'a TileStatement,
        registers: &Registers,
        memory: &Memory,
        active: &[usize],
    ) -> Result<(), Fault> {
        match *statement {
            TileStatement::Copy { to, from, words, valid } => {
                for copy in memory.start_copy(registers, [to, from], words, valid, active)? {
                    memory.complete_copy(&copy.poisoned())?;
                    self.ungrouped.push(copy);
                }
            }
            TileStatement::GroupCopies => self.groups.push_back(std::mem::take(&mut self.ungrouped)),
            TileStatement::AwaitCopies(unfinished) => {
                let finished = self.groups.drain(..self.groups.len().saturating_sub(unfinished));
                finished.flatten().try_for_each(|copy| memory.complete_copy(&copy))?;
            }
            TileStatement::Multiply(ref matmul) => self.matmuls.start(matmul, registers, memory, active)?,
            TileStatement::AwaitMatmuls(unfinished) => {
                let windows = self.matmuls.finish(unfinished, registers, active);
                windows.into_iter().try_for_each(|window| memory.check_window(window))?;
            }
        }
        Ok(())
    }

    pub fn end_block(self) -> Result<(), Fault> {
        match self.ungrouped.is_empty() && self.groups.iter().all(Vec::is_empty) && self.matmuls.is_empty() {
            true => Ok(()),
            false => Err(Fault::new(Cause::Race, "it ends before its copies or matmuls do")),
        }
    }
}
