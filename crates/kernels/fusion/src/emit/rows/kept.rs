//! Keeps what one pass over a row computes for the passes after it. A CPU's cache has room for that.

use ferrox_ir::Value;
use ferrox_kernel_ir::Array;
use itertools::Itertools;

use super::{Chunk, RowKernel};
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

impl RowKernel<'_, '_> {
    /// At the start of a trip. Pruning drops the loads that go unused.
    pub(super) fn recall_rows(&mut self, extent: usize, chunks: &[Chunk]) {
        for position in self.rows_of_extent(extent) {
            let KeptRow { value, array: Some(array) } = self.kept[position] else { continue };
            for chunk in chunks {
                let index = self.index_in_row(extent, chunk);
                self.recall(value, &[index], array, chunk.position);
            }
        }
    }

    /// At the end of a trip.
    pub(super) fn keep_rows(&mut self, extent: usize, chunks: &[Chunk]) {
        for position in self.rows_of_extent(extent) {
            let KeptRow { value, array: None } = self.kept[position] else { continue };
            let computed = |chunk| {
                let index = self.index_in_row(extent, chunk);
                self.e.elements.get(&(value, index)).copied().filter(|&reg| self.e.b.is_visible(reg))
            };
            let Some(elements) = chunks.iter().map(computed).collect::<Option<Vec<_>>>() else { continue };
            let element = self.e.graph.ty(value).element;
            let array = self
                .e
                .b
                .shared(ferrox_elementwise::storage(element), extent.next_multiple_of(self.schedule.lanes) as u32);
            for (chunk, reg) in chunks.iter().zip(elements) {
                self.e.store_to(array, element, vec![(chunk.position, reg)]);
            }
            self.kept[position].array = Some(array);
        }
    }

    fn rows_of_extent(&self, extent: usize) -> Vec<usize> {
        self.kept.iter().positions(|kept| self.e.graph.ty(kept.value).count() == self.schedule.rows * extent).collect()
    }

    fn index_in_row(&mut self, extent: usize, chunk: &Chunk) -> Index {
        self.e.indices.join(self.rows[0], extent, chunk.columns[0])
    }
}
