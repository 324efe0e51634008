//! Short rows that pass through shared memory.
//!
//! A block's rows are one stretch of each dense array. However odd their length, the block can move that stretch to or
//! from global memory in aligned vectors, with neighbouring threads on neighbouring vectors.

use ferrox_ir::{ElementType, Value};
use ferrox_kernel_ir::{Array, Reg, VECTOR_BYTES};
use itertools::Itertools;

use super::{Chunk, RowKernel};
use crate::access::Within;
use crate::emit::memory::Place;
use crate::index::Index;
use crate::schedule::{buffered_inputs, buffered_outputs};
use crate::survey::Survey;

/// The block's rows of one input or output.
#[derive(Clone, Copy)]
pub(super) struct Buffer {
    value: Value,
    extent: usize,
    global: Array,
    shared: Array,
}

/// What a thread copies in one access.
struct Piece {
    global: Index,
    shared: Index,
    length: usize,
    /// False where the indices have been clamped.
    exists: Reg,
}

impl RowKernel<'_, '_> {
    /// Makes the buffers, and fills those of the inputs.
    pub(super) fn fill_buffers(&mut self, survey: &Survey, thread: Index, block: Index) {
        let graph = self.e.graph;
        for (position, extent) in buffered_outputs(graph, survey) {
            let buffer = self.buffer(graph.results()[position], extent, self.e.outputs[position]);
            self.output_buffers.push(buffer);
        }
        let mut loaded = Vec::new();
        for (value, extent) in buffered_inputs(graph, survey) {
            let Place::Memory(memory) = &self.e.places[&value] else { unreachable!("a kernel's inputs are in memory") };
            let buffer = self.buffer(value, extent, memory.array);
            for piece in self.pieces(buffer, thread, block) {
                let address = self.e.address(buffer.global, piece.global);
                loaded.push((self.e.b.load(address, piece.length), buffer.shared, piece));
            }
            self.input_buffers.push(buffer);
        }
        for (vector, array, piece) in &loaded {
            let address = self.e.address(*array, piece.shared);
            self.e.when(piece.exists, |e| e.b.store(address, vector));
        }
        if !loaded.is_empty() {
            self.e.b.barrier();
        }
    }

    /// At the start of a trip. Pruning drops the loads that go unused.
    pub(super) fn read_buffers(&mut self, extent: usize, chunks: &[Chunk]) {
        for buffer in self.input_buffers.clone().into_iter().filter(|buffer| buffer.extent == extent) {
            for chunk in chunks {
                let indices = chunk.columns.iter().map(|&column| self.e.indices.join(self.rows[0], extent, column));
                let indices = indices.collect_vec();
                let place = self.e.indices.join(self.slot_of_row, extent, chunk.columns[0]);
                self.recall(buffer.value, &indices, buffer.shared, place);
            }
        }
    }

    /// Where to store one chunk of the output at `position`: in its buffer, if it has one.
    pub(super) fn place_chunk(
        &mut self,
        position: usize,
        chunk: &Chunk,
        elements: Vec<(Index, Reg)>,
    ) -> (Array, ElementType, Vec<(Index, Reg)>) {
        let (global, element) = (self.e.outputs[position], self.e.graph.ty(self.e.graph.results()[position]).element);
        let Some(&buffer) = self.output_buffers.iter().find(|buffer| buffer.global == global) else {
            return (global, element, elements);
        };
        let first = self.e.indices.join(self.slot, buffer.extent, chunk.columns[0]);
        let elements = (0..).zip(elements).map(|(offset, (_, reg))| (first.plus(offset), reg)).collect();
        (buffer.shared, element, elements)
    }

    pub(super) fn drain_buffers(&mut self, thread: Index, block: Index) {
        if !self.output_buffers.is_empty() {
            self.e.b.barrier();
        }
        for buffer in self.output_buffers.clone() {
            for piece in self.pieces(buffer, thread, block) {
                let (from, to) =
                    (self.e.address(buffer.shared, piece.shared), self.e.address(buffer.global, piece.global));
                self.e.when(piece.exists, |e| {
                    let vector = e.b.load(from, piece.length);
                    e.b.store(to, &vector);
                });
            }
        }
    }

    fn buffer(&mut self, value: Value, extent: usize, global: Array) -> Buffer {
        let storage = ferrox_elementwise::storage(self.e.graph.ty(value).element);
        Buffer { value, extent, global, shared: self.e.b.shared(storage, (self.schedule.slots * extent) as u32) }
    }

    /// The thread's share of the block's stretch: whole vectors, and then one of the elements that the array has after
    /// its last whole vector.
    fn pieces(&mut self, buffer: Buffer, thread: Index, block: Index) -> Vec<Piece> {
        let (ty, stretch) = (self.e.graph.ty(buffer.value), self.schedule.slots * buffer.extent);
        let length =
            (VECTOR_BYTES / ty.element.bytes()).min(1 << stretch.trailing_zeros()).min(1 << ty.count().ilog2());
        let (in_block, in_array, left_over) = (stretch / length, ty.count() / length, ty.count() % length);
        let firsts = (0..in_block).step_by(self.schedule.threads());
        let vector = |first: usize| {
            let (local, is_in_block) = self.clamped(thread.plus(first as i64), in_block);
            let global = self.e.indices.join(block, in_block, local);
            let (global, is_in_array) = self.clamped(global, in_array);
            let [global, shared] =
                [global, local].map(|vector| self.e.indices.join(vector, length, Index::constant(0)));
            Piece { global, shared, length, exists: self.e.b.and(is_in_block, is_in_array) }
        };
        let mut pieces = firsts.map(vector).collect_vec();
        if left_over > 0 {
            let ((offset, is_left_over), first) = (self.clamped(thread, left_over), in_array * length);
            let is_last = self.e.holds(Within { index: block.plus(-((first / stretch) as i64)), size: 1 });
            let [global, shared] = [first, first % stretch].map(|first| offset.plus(first as i64));
            pieces.push(Piece { global, shared, length: 1, exists: self.e.b.and(is_last, is_left_over) });
        }
        pieces
    }
}
