//! The statements on tiles. Nothing asynchronous gives its result before it is awaited.

use std::collections::VecDeque;

use ferrox_kernel_ir::{
    Address, Lhs, MmaInput, Reg, STEP_WORDS, SharedTile, TileProduct, TileStatement, WARPGROUP, WARPGROUP_ROWS,
};

use crate::memory::Memory;
use crate::memory::tiles::{Delivery, Window};
use crate::registers::Registers;
use crate::{Cause, Fault, mma};

/// The work that a block has started and not awaited.
#[derive(Default)]
pub(crate) struct Unfinished {
    ungrouped: Vec<Delivery>,
    groups: VecDeque<Vec<Delivery>>,
    products: VecDeque<Product>,
}

struct Product {
    windows: Vec<Window>,
    sums: Vec<Reg>,
    /// The rows of all warpgroups.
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
                finished.flatten().try_for_each(|delivery| memory.deliver(&delivery))?;
            }
            TileStatement::Multiply(ref product) => {
                self.products.push_back(multiply(product, registers, memory, active)?)
            }
            TileStatement::AwaitProducts(unfinished) => {
                for product in self.products.drain(..self.products.len().saturating_sub(unfinished)) {
                    product.windows.into_iter().try_for_each(|window| memory.read_window(window).map(drop))?;
                    for (sum, thread, position) in fragments(&product.sums, active) {
                        registers.lanes(sum)[thread].set(product.matrix[position].to_bits().into());
                    }
                }
            }
        }
        Ok(())
    }

    pub fn end_block(&mut self) -> Result<(), Fault> {
        let Self { ungrouped, groups, products } = std::mem::take(self);
        match ungrouped.is_empty() && groups.iter().all(Vec::is_empty) && products.is_empty() {
            true => Ok(()),
            false => Err(Fault::new(Cause::Race, "it ends before its copies or products do")),
        }
    }
}

fn multiply(product: &TileProduct, registers: &Registers, memory: &Memory, active: &[usize]) -> Result<Product, Fault> {
    let &TileProduct { format, sums_rows, .. } = product;
    let (columns, words) = (product.columns(), product.steps * STEP_WORDS);
    let depth = words * format.per_fragment();
    let (mut matrix, mut windows) = (vec![0.0; active.len() / 2 * columns], Vec::new());
    for (sum, thread, position) in fragments(&product.sums, active) {
        let before = f32::from_bits(registers.lanes(sum)[thread].replace(f32::NAN.to_bits().into()) as u32);
        matrix[position] = if product.accumulates { before } else { 0.0 };
    }
    for (group, sums) in active.chunks(WARPGROUP).zip(matrix.chunks_mut(WARPGROUP_ROWS * columns)) {
        let mut read = |tile: SharedTile, shape| {
            windows.push(memory.window(registers, tile, shape, group)?);
            memory.read_window(windows[windows.len() - 1])
        };
        let lhs = match &product.lhs {
            Lhs::Shared(tile) => {
                let offset = tile.start.offset + tile.position(first_row(group[0]), 0) as i32;
                read(SharedTile { start: Address { offset, ..tile.start }, ..*tile }, [WARPGROUP_ROWS, words])?
            }
            Lhs::Registers(regs) => gather(regs, registers, group),
        };
        let rhs = decode(format, &read(product.rhs, if sums_rows { [depth, columns / 2] } else { [columns, words] })?);
        let rhs = match sums_rows {
            true => rhs,
            false => (0..depth * columns).map(|i| rhs[i % columns * depth + i / columns]).collect(),
        };
        for (sums, lhs) in sums.chunks_mut(columns).zip(decode(format, &lhs).chunks(depth)) {
            for (factor, rhs) in lhs.iter().zip(rhs.chunks(columns)) {
                sums.iter_mut().zip(rhs).for_each(|(sum, other)| *sum += factor * other);
            }
        }
    }
    Ok(Product { windows, sums: product.sums.clone(), matrix })
}

/// The first of a thread's two rows.
fn first_row(thread: usize) -> usize {
    thread / 32 * 16 + thread % 32 / 4
}

/// Each register in each thread, with its position in the block's matrix.
fn fragments<'a>(sums: &'a [Reg], threads: &'a [usize]) -> impl Iterator<Item = (Reg, usize, usize)> + 'a {
    sums.iter().enumerate().flat_map(move |(i, &sum)| {
        threads.iter().map(move |&thread| {
            let (row, column) = (first_row(thread) + i / 2 % 2 * 8, i / 4 * 8 + thread % 4 * 2 + i % 2);
            (sum, thread, row * 2 * sums.len() + column)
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
    words.iter().flat_map(|&word| mma::values(format, word).into_iter().take(format.per_fragment())).collect()
}
