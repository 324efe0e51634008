//! The statements on tiles. Nothing asynchronous gives its result before it is awaited.

use std::collections::VecDeque;

use ferrox_kernel_ir::{
    Lhs, MmaInput, Reg, STEP_WORDS, SharedTile, TileMatmul, TileStatement, WARPGROUP, WARPGROUP_ROWS,
};

use crate::memory::Memory;
use crate::memory::tiles::{PendingCopy, Window};
use crate::registers::Registers;
use crate::{Cause, Fault, fragment};

/// The work that a block has started and not awaited.
#[derive(Default)]
pub(crate) struct Unfinished {
    ungrouped: Vec<PendingCopy>,
    groups: VecDeque<Vec<PendingCopy>>,
    matmuls: VecDeque<Matmul>,
}

/// A matmul that has been started.
struct Matmul {
    /// What it reads, which is checked for races again when it is awaited.
    windows: Vec<Window>,
    accumulator: Vec<Reg>,
    /// The result, row by row, for all warpgroups.
    matrix: Vec<f32>,
}

impl Unfinished {
    pub fn step(
        &mut self,
        statement: &TileStatement,
        registers: &Registers,
        memory: &Memory,
        active: &[usize],
    ) -> Result<(), Fault> {
        match *statement {
            TileStatement::Copy { to, from, words, valid } => {
                self.ungrouped.extend(memory.start_copy(registers, [to, from], words, valid, active)?);
            }
            TileStatement::GroupCopies => self.groups.push_back(std::mem::take(&mut self.ungrouped)),
            TileStatement::AwaitCopies(unfinished) => {
                let finished = self.groups.drain(..self.groups.len().saturating_sub(unfinished));
                finished.flatten().try_for_each(|copy| memory.complete_copy(&copy))?;
            }
            TileStatement::Multiply(ref matmul) => self.matmuls.push_back(multiply(matmul, registers, memory, active)?),
            TileStatement::AwaitMatmuls(unfinished) => {
                for matmul in self.matmuls.drain(..self.matmuls.len().saturating_sub(unfinished)) {
                    matmul.windows.into_iter().try_for_each(|window| memory.read_window(window).map(drop))?;
                    for (reg, thread, position) in fragments(&matmul.accumulator, active) {
                        registers.lanes(reg)[thread].set(matmul.matrix[position].to_bits().into());
                    }
                }
            }
        }
        Ok(())
    }

    pub fn end_block(&mut self) -> Result<(), Fault> {
        let Self { ungrouped, groups, matmuls } = std::mem::take(self);
        match ungrouped.is_empty() && groups.iter().all(Vec::is_empty) && matmuls.is_empty() {
            true => Ok(()),
            false => Err(Fault::new(Cause::Race, "it ends before its copies or matmuls do")),
        }
    }
}

fn multiply(matmul: &TileMatmul, registers: &Registers, memory: &Memory, active: &[usize]) -> Result<Matmul, Fault> {
    let (format, rhs_is_k_by_n) = (matmul.formats[0], matmul.rhs.rows_are_k);
    let (columns, words) = (matmul.columns(), matmul.steps * STEP_WORDS);
    let k = words * format.per_fragment();
    let (mut matrix, mut windows) = (vec![0.0; active.len() / 2 * columns], Vec::new());
    for (reg, thread, position) in fragments(&matmul.accumulator, active) {
        let before = f32::from_bits(registers.lanes(reg)[thread].replace(f32::NAN.to_bits().into()) as u32);
        matrix[position] = if matmul.accumulates { before } else { 0.0 };
    }
    for (group, accumulator) in active.chunks(WARPGROUP).zip(matrix.chunks_mut(WARPGROUP_ROWS * columns)) {
        let mut read = |tile: SharedTile, shape| {
            windows.push(memory.window(registers, tile, shape, group)?);
            memory.read_window(windows[windows.len() - 1])
        };
        let lhs = match &matmul.lhs {
            Lhs::Shared(tile) => read(*tile, [WARPGROUP_ROWS, words])?,
            Lhs::Registers(regs) => gather(regs, registers, group),
        };
        let rhs = decode(format, &read(matmul.rhs, if rhs_is_k_by_n { [k, columns / 2] } else { [columns, words] })?);
        let rhs = match rhs_is_k_by_n {
            true => rhs,
            false => (0..k * columns).map(|i| rhs[i % columns * k + i / columns]).collect(),
        };
        for (accumulator, lhs) in accumulator.chunks_mut(columns).zip(decode(format, &lhs).chunks(k)) {
            for (factor, rhs) in lhs.iter().zip(rhs.chunks(columns)) {
                accumulator.iter_mut().zip(rhs).for_each(|(sum, other)| *sum += factor * other);
            }
        }
    }
    Ok(Matmul { windows, accumulator: matmul.accumulator.clone(), matrix })
}

/// The first of a thread's two rows.
fn first_row(thread: usize) -> usize {
    thread / 32 * 16 + thread % 32 / 4
}

/// Each register in each thread, with its position in the block's matrix.
fn fragments<'a>(accumulator: &'a [Reg], threads: &'a [usize]) -> impl Iterator<Item = (Reg, usize, usize)> + 'a {
    accumulator.iter().enumerate().flat_map(move |(i, &reg)| {
        threads.iter().map(move |&thread| {
            let (row, column) = (first_row(thread) + i / 2 % 2 * 8, i / 4 * 8 + thread % 4 * 2 + i % 2);
            (reg, thread, row * 2 * accumulator.len() + column)
        })
    })
}

/// The words that a warpgroup holds in `regs`, row by row.
fn gather(regs: &[Reg], registers: &Registers, group: &[usize]) -> Vec<u32> {
    let mut words = vec![0; regs.len() * WARPGROUP];
    for (i, &reg) in regs.iter().enumerate() {
        for (lane, &thread) in group.iter().enumerate() {
            let (row, word) = (first_row(lane) + i % 2 * 8, i / 2 * 4 + lane % 4);
            words[row * 2 * regs.len() + word] = registers.lanes(reg)[thread].get() as u32;
        }
    }
    words
}

fn decode(format: MmaInput, words: &[u32]) -> Vec<f32> {
    words.iter().flat_map(|&word| fragment::unpack(format, word).into_iter().take(format.per_fragment())).collect()
}
