//! The accesses of the tensor memory accelerator.

use std::cell::Cell;

use ferrox_kernel_ir::{Address, Array, MmaInput, ORIGIN_BYTES, TensorMap};

use super::tiles::{ROW_WORDS, TILE_ALIGNMENT, swizzle};
use super::{Memory, Region};
use crate::{Cause, Fault, fragment};

const ROW_BYTES: usize = 4 * ROW_WORDS;

impl Memory<'_> {
    /// The words of the box that starts at `row` and `column`, row by row.
    pub fn read_box(&self, map: &TensorMap, origin: i32, [row, column]: [i32; 2]) -> Result<Vec<u32>, Fault> {
        let Region { bytes, initialised } = self.buffers[self.first_buffer + map.buffer as usize];
        let fault = |cause, reason: String| {
            let place = format!("row {row}, column {column} of the matrix at origin {origin} of g{}", map.buffer);
            Err(Fault::new(cause, format!("it copies the box at {place}, {reason}")))
        };
        let element_bytes = map.format.bytes() as i64;
        let first = i64::from(column) * element_bytes;
        if origin < 0 {
            return fault(Cause::OutOfBounds, "which is before the buffer".into());
        }
        if first % ORIGIN_BYTES as i64 != 0 {
            return fault(Cause::Misaligned, format!("which is not at a multiple of {ORIGIN_BYTES} bytes"));
        }
        // The bytes of each row that lie in both the box and the matrix.
        let inside = first.max(0)..(first + ROW_BYTES as i64).min(i64::from(map.columns) * element_bytes);
        let mut contents = vec![0; map.box_rows as usize * ROW_BYTES];
        for (row, to) in (i64::from(row)..).zip(contents.chunks_mut(ROW_BYTES)) {
            if inside.is_empty() || !(0..map.rows.into()).contains(&row) {
                continue;
            }
            let start = (origin as usize * ORIGIN_BYTES + inside.start as usize)
                .saturating_add((row as usize).saturating_mul(map.row_bytes as usize));
            let range = start..start.saturating_add((inside.end - inside.start) as usize);
            let Some(from) = bytes.get(range.clone()) else {
                return fault(Cause::OutOfBounds, format!("and row {row} is outside its {} bytes", bytes.len()));
            };
            if initialised.is_some_and(|flags| !flags[range].iter().all(Cell::get)) {
                return fault(Cause::Uninitialised, format!("and row {row} is uninitialised"));
            }
            to[(inside.start - first) as usize..].iter_mut().zip(from).for_each(|(to, from)| *to = from.get());
        }
        let convert = |word| if map.format == MmaInput::Tf32 { fragment::pack(map.format, word, 0) } else { word };
        Ok(contents.as_chunks().0.iter().map(|&bytes| convert(u32::from_le_bytes(bytes))).collect())
    }

    /// Writes a box to block `rank` of the cluster, at `to`, whose index is `index`. See
    /// [`tensor_writer`](crate::causality::Causality::tensor_writer) for the rest.
    pub fn write_box(
        &self,
        rank: usize,
        (to, index): (Address, i32),
        words: &[u32],
        (warp, barrier, phases): (usize, usize, u32),
    ) -> Result<(), Fault> {
        let Array::Shared(array) = to.array else { unreachable!("a verified copy is to shared memory") };
        let (bytes, shadow) = &self.shared[rank * self.kernel.shared.len() + array as usize];
        let first = i64::from(index) + i64::from(to.offset);
        let fault =
            |cause, reason: &str| Fault::new(cause, format!("it copies a box to {to}, element {first}, {reason}"));
        let size = self.kernel.storage(to.array).bytes();
        if index < 0 || first < 0 || size * first as usize + 4 * words.len() > bytes.len() {
            return Err(fault(Cause::OutOfBounds, &format!("outside its {} elements", bytes.len() / size)));
        }
        if !(size * first as usize).is_multiple_of(4 * TILE_ALIGNMENT) {
            return Err(fault(Cause::Misaligned, "where no tile may start"));
        }
        let cells = &bytes[size * first as usize..][..4 * words.len()];
        let check = self.causality.as_ref().expect("the warps are specialised").tensor_writer(warp, barrier, phases);
        let mut histories = shadow.histories(cells.as_ptr().addr(), cells.len());
        histories.try_for_each(check).map_err(|conflict| fault(Cause::Race, &conflict))?;
        for (position, word) in words.iter().enumerate() {
            let cells = &cells.as_chunks::<4>().0[swizzle(position)];
            cells.iter().zip(word.to_le_bytes()).for_each(|(cell, byte)| cell.set(byte));
        }
        Ok(())
    }
}
