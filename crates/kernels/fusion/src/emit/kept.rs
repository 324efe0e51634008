//! Keeps what one pass over a row computes for the passes after it. A CPU's cache has room for that.

use ferrox_ir::Value;
use ferrox_kernel_ir::Array;
use itertools::Itertools;

use super::Emitter;
use super::threads::Chunk;
use crate::index::Index;

/// A value with a row for each of the kernel's rows.
pub(super) struct KeptRow {
    value: Value,
    /// Where the row in hand is, once a pass has computed it.
    array: Option<Array>,
}

impl KeptRow {
    pub fn new(value: Value) -> Self {
        Self { value, array: None }
    }
}

impl Emitter<'_> {
    /// At the start of a trip. Pruning drops the loads that go unused.
    pub(super) fn recall_rows(&mut self, extent: usize, chunks: &[Chunk]) {
        for position in self.rows_of_extent(extent) {
            let KeptRow { value, array: Some(array) } = self.kept[position] else { continue };
            for chunk in chunks {
                let (index, address) = (self.index_in_row(extent, chunk), self.address(array, chunk.position));
                let stored = self.b.load(address, 1)[0];
                let element = ferrox_elementwise::from_storage(&mut self.b, self.graph.ty(value).element, stored);
                self.elements.insert((value, index), element);
            }
        }
    }

    /// At the end of a trip.
    pub(super) fn keep_rows(&mut self, extent: usize, chunks: &[Chunk]) {
        for position in self.rows_of_extent(extent) {
            let KeptRow { value, array: None } = self.kept[position] else { continue };
            let computed = |chunk| {
                let index = self.index_in_row(extent, chunk);
                self.elements.get(&(value, index)).copied().filter(|&reg| self.b.is_visible(reg))
            };
            let Some(elements) = chunks.iter().map(computed).collect::<Option<Vec<_>>>() else { continue };
            let element = self.graph.ty(value).element;
            let array = self
                .b
                .shared(ferrox_elementwise::storage(element), extent.next_multiple_of(self.schedule.lanes) as u32);
            for (chunk, reg) in chunks.iter().zip(elements) {
                self.store_to(array, element, vec![(chunk.position, reg)]);
            }
            self.kept[position].array = Some(array);
        }
    }

    fn rows_of_extent(&self, extent: usize) -> Vec<usize> {
        self.kept.iter().positions(|kept| self.graph.ty(kept.value).count() == self.schedule.rows * extent).collect()
    }

    fn index_in_row(&mut self, extent: usize, chunk: &Chunk) -> Index {
        self.indices.join(self.rows[0], extent, chunk.columns[0])
    }
}
