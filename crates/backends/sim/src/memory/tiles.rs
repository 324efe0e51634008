//! The accesses of asynchronous copies and matmuls.

use std::cell::Cell;

use ferrox_kernel_ir::{Address, Array, Reg, STEP_WORDS, SharedTile};

use super::Memory;
use crate::causality::Unit;
use crate::races::History;
use crate::registers::Registers;
use crate::{Cause, Fault};

/// The words in a row of the 128-byte swizzle, and in the eight rows after which its pattern repeats.
pub(super) const ROW_WORDS: usize = 32;
pub(super) const TILE_ALIGNMENT: usize = 8 * ROW_WORDS;

/// One thread's copy, on its way to a shared array.
#[derive(Clone, Copy)]
pub(crate) struct PendingCopy {
    array: u32,
    thread: usize,
    first_word: usize,
    /// The first `length` are copied.
    bytes: [u8; 16],
    length: usize,
}

/// The part of a tile that a warpgroup reads.
#[derive(Clone, Copy)]
pub(crate) struct Window {
    tile: SharedTile,
    array: u32,
    first_word: usize,
    first_thread: usize,
    rows: usize,
    words: usize,
}

impl PendingCopy {
    /// A copy to the same place of what is a NaN in every format.
    pub fn poisoned(self) -> Self {
        Self { bytes: [u8::MAX; 16], ..self }
    }
}

impl Window {
    /// Where in the array a word lies.
    #[inline]
    fn position(&self, row: usize, word: usize) -> usize {
        swizzle(self.first_word + (word / ROW_WORDS * self.tile.height + row) * ROW_WORDS + word % ROW_WORDS)
    }
}

/// The swizzle as the hardware has it: bits 7 to 9 of a byte's address are xored into bits 4 to 6. It does not use
/// [`SharedTile::position`], so that it checks the generators that do.
#[inline]
pub(super) fn swizzle(word: usize) -> usize {
    let byte = 4 * word;
    (byte ^ (byte >> 7 & 7) << 4) / 4
}

impl Memory<'_> {
    /// Reads what each thread copies, and writes nothing yet.
    pub fn start_copy(
        &self,
        registers: &Registers,
        [to, from]: [Address; 2],
        words: usize,
        valid: Reg,
        active: &[usize],
    ) -> Result<Vec<PendingCopy>, Fault> {
        let (length, elements) = (4 * words, 4 * words / self.kernel.storage(from.array).bytes());
        let (source, target) =
            (self.prepare(registers, "copies", elements, from), self.prepare(registers, "fills", words, to));
        let Array::Shared(array) = to.array else { unreachable!("a verified copy is to shared memory") };
        let start = |&thread: &usize| {
            let (first_word, mut bytes) = (target.locate(thread)?.start / 4, [0; 16]);
            if registers.lanes(valid)[thread].get() != 0 {
                let range = source.locate(thread)?;
                if source.region.initialised.is_some_and(|flags| !flags[range.clone()].iter().all(Cell::get)) {
                    return Err(source.fault(Cause::Uninitialised, thread, "which is uninitialised"));
                }
                bytes.iter_mut().zip(&source.region.bytes[range]).for_each(|(byte, cell)| *byte = cell.get());
            }
            Ok(PendingCopy { array, thread, first_word, bytes, length })
        };
        active.iter().map(start).collect()
    }

    pub fn complete_copy(&self, copy: &PendingCopy) -> Result<(), Fault> {
        let &PendingCopy { array, thread, first_word, .. } = copy;
        let (bytes, shadow) = self.shared_array(array);
        let cells = &bytes[4 * first_word..][..copy.length];
        for history in shadow.histories(cells.as_ptr().addr(), cells.len()) {
            self.record_write(history, thread, Unit::Copies).map_err(|conflict| {
                let message = format_args!("copies to word {first_word} of s{array}, {conflict}");
                Fault::in_thread(Cause::Race, thread, message)
            })?;
        }
        cells.iter().zip(copy.bytes).for_each(|(cell, byte)| cell.set(byte));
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
        let skipped = tile.skipped_words();
        let skips_steps = skipped.is_multiple_of(STEP_WORDS) && skipped + words <= ROW_WORDS;
        if first_word % TILE_ALIGNMENT != if skips_steps { skipped } else { 0 } {
            return Err(access.fault(Cause::Misaligned, first_thread, "where no tile may start"));
        }
        let window = Window { tile, array, first_word, first_thread, rows, words };
        if (window.position(rows - 1, words - 1) | (ROW_WORDS - 1)) >= access.length {
            return Err(access.fault(Cause::OutOfBounds, first_thread, format_args!("a tile of {rows} × {words}")));
        }
        Ok(window)
    }

    /// Records that a matmul reads the window.
    pub fn check_window(&self, window: Window) -> Result<(), Fault> {
        let thread = window.first_thread;
        match &self.causality {
            Some(causality) => self.check_words(window, causality.matmul_reader(thread)),
            // Two threads stand for the whole warpgroup.
            None => self.check_words(window, |history| {
                self.record_read(history, thread).and_then(|()| self.record_read(history, thread + 1))
            }),
        }
    }

    fn check_words(&self, window: Window, check: impl Fn(&History) -> Result<(), String>) -> Result<(), Fault> {
        let shadow = &self.shared_array(window.array).1;
        for row in 0..window.rows {
            for word in 0..window.words {
                let history = shadow.history(window.position(row, word));
                let (cause, reason) = match check(history) {
                    Ok(()) if history.is_written() => continue,
                    Ok(()) => (Cause::Uninitialised, "which is uninitialised".into()),
                    Err(conflict) => (Cause::Race, conflict),
                };
                let place = format_args!("row {row}, word {word} of the tile at {}", window.tile.start);
                return Err(Fault::in_thread(cause, window.first_thread, format_args!("multiplies {place}, {reason}")));
            }
        }
        Ok(())
    }

    /// The window's words, row by row.
    pub fn read_window(&self, window: Window) -> Vec<u32> {
        let (cells, mut words) = (self.shared_array(window.array).0.as_chunks().0, Vec::new());
        for row in 0..window.rows {
            words.extend((0..window.words).map(|column| word(&cells[window.position(row, column)])));
        }
        words
    }
}

fn word(cells: &[Cell<u8>; 4]) -> u32 {
    u32::from_le_bytes(cells.each_ref().map(Cell::get))
}
