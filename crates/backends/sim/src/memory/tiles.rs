//! The accesses of asynchronous copies and matmuls.
//!
//! One may happen at any time between its start and its wait, so it is checked for races at both.

use std::cell::Cell;

use ferrox_kernel_ir::{Address, Array, Reg, SharedTile};

use super::Memory;
use crate::registers::Registers;
use crate::{Cause, Fault};

/// One thread's copy, on its way to a shared array.
pub(crate) struct PendingCopy {
    array: usize,
    thread: usize,
    first_word: usize,
    words: Vec<u32>,
}

/// The part of a tile that a warpgroup reads.
#[derive(Clone, Copy)]
pub(crate) struct Window {
    tile: SharedTile,
    array: usize,
    first_word: usize,
    first_thread: usize,
    rows: usize,
    pub words: usize,
}

impl Memory<'_> {
    pub fn start_copy(
        &self,
        registers: &Registers,
        [to, from]: [Address; 2],
        words: usize,
        valid: Reg,
        active: &[usize],
    ) -> Result<Vec<PendingCopy>, Fault> {
        let (source, target) =
            (self.prepare(registers, "copies", words, from), self.prepare(registers, "fills", words, to));
        let Array::Shared(array) = to.array else { unreachable!("a verified copy is to shared memory") };
        let start = |&thread: &usize| {
            // Until it is awaited a copy leaves NaNs of every format.
            let first_word = target.locate(thread)?.start / 4;
            let mut copy = PendingCopy { array: array as usize, thread, first_word, words: vec![u32::MAX; words] };
            self.complete_copy(&copy)?;
            copy.words.fill(0);
            if registers.lanes(valid)[thread].get() != 0 {
                let range = source.locate(thread)?;
                if source.region.initialised.is_some_and(|flags| !flags[range.clone()].iter().all(Cell::get)) {
                    return Err(source.fault(Cause::Uninitialised, thread, "which is uninitialised"));
                }
                copy.words = source.region.bytes[range].as_chunks().0.iter().map(word).collect();
            }
            Ok(copy)
        };
        active.iter().map(start).collect()
    }

    pub fn complete_copy(
        &self,
        &PendingCopy { array, thread, first_word, ref words }: &PendingCopy,
    ) -> Result<(), Fault> {
        let (bytes, shadow) = &self.shared[array];
        let cells = &bytes[4 * first_word..][..4 * words.len()];
        for history in shadow.histories(cells.as_ptr().addr(), cells.len()) {
            history.write(self.clock, thread).map_err(|conflict| {
                Fault::in_thread(
                    Cause::Race,
                    thread,
                    format_args!("copies to word {first_word} of s{array}, {conflict}"),
                )
            })?;
        }
        cells.iter().zip(words.iter().flat_map(|word| word.to_le_bytes())).for_each(|(cell, byte)| cell.set(byte));
        Ok(())
    }

    pub fn window(
        &self,
        registers: &Registers,
        tile: SharedTile,
        [rows, words]: [usize; 2],
        group: &[usize],
    ) -> Result<Window, Fault> {
        let access = self.prepare(registers, "multiplies", 1, tile.start);
        let (first_thread, first_word) = (group[0], access.locate(group[0])?.start / 4);
        let Array::Shared(array) = tile.start.array else { unreachable!("a verified tile is in shared memory") };
        if let Some(&thread) = group.iter().find(|&&thread| access.index(thread) != access.index(first_thread)) {
            return Err(access.fault(Cause::Divergence, thread, "which is not its warpgroup's tile"));
        }
        if first_word % 256 != 0 {
            return Err(access.fault(Cause::Misaligned, first_thread, "where no tile may start"));
        }
        if first_word + (tile.position(rows - 1, words - 1) | 31) >= access.length {
            return Err(access.fault(Cause::OutOfBounds, first_thread, format_args!("a tile of {rows} × {words}")));
        }
        Ok(Window { tile, array: array as usize, first_word, first_thread, rows, words })
    }

    /// The window's words, row by row.
    pub fn read_window(&self, window: Window) -> Result<Vec<u32>, Fault> {
        let Window { tile, array, first_word, first_thread, rows, words } = window;
        let (bytes, shadow) = &self.shared[array];
        let read = |position: usize| {
            let (row, column) = (position / words, position % words);
            let cells = &bytes.as_chunks().0[first_word + tile.position(row, column)];
            let fault = |cause, reason: &dyn std::fmt::Display| {
                let place = format_args!("row {row}, word {column} of the tile at {}", tile.start);
                Fault::in_thread(cause, first_thread, format_args!("multiplies {place}, {reason}"))
            };
            for history in shadow.histories(cells.as_ptr().addr(), 4) {
                // Two threads stand for the whole warpgroup.
                for thread in [first_thread, first_thread + 1] {
                    history.read(self.clock, thread).map_err(|conflict| fault(Cause::Race, &conflict))?;
                }
                if !history.is_written() {
                    return Err(fault(Cause::Uninitialised, &"which is uninitialised"));
                }
            }
            Ok(word(cells))
        };
        (0..rows * words).map(read).collect()
    }
}

fn word(cells: &[Cell<u8>; 4]) -> u32 {
    u32::from_le_bytes(cells.each_ref().map(Cell::get))
}
