//! A kernel whose matmuls are the tile layer's GEMM. That decides which thread does what, and asks for the elements of
//! the operands and for the epilogue.

mod epilogue;

use ferrox_ir::{Op, Value};
use ferrox_kernel_ir::{Address, Builder, Reg, Type};
use ferrox_tile::Coordinate;
use ferrox_tile::gemm::{self, Client, Patch, Tiling, Unit};

use super::emitter::Emitter;
use super::memory::Place;
use crate::index::Index;
use crate::survey::{Pipelined, Survey};

struct PipelinedKernel<'k, 'a> {
    e: &'k mut Emitter<'a>,
    survey: &'k Survey,
    pipelined: &'k Pipelined,
}

pub(super) fn emit(e: &mut Emitter, survey: &Survey, pipelined: &Pipelined, tiling: &Tiling) {
    gemm::emit(&mut PipelinedKernel { e, survey, pipelined }, &pipelined.gemm, tiling);
}

impl Client for PipelinedKernel<'_, '_> {
    fn builder(&mut self) -> &mut Builder {
        &mut self.e.b
    }

    fn locate(&mut self, patch: Patch) -> Vec<Address> {
        self.elements_of(patch).into_iter().map(|(value, index)| self.e.address_of_copy(value, index)).collect()
    }

    fn evaluate(&mut self, patch: Patch) -> Vec<Reg> {
        self.elements_of(patch).into_iter().map(|(value, index)| self.e.element(value, index)).collect()
    }

    fn group_offset(&mut self, group: Reg) -> Reg {
        let offsets = self.e.graph.producer(self.pipelined.matrices[0].matmul).operands[2];
        let group = self.e.bind(group, self.e.graph.ty(offsets).count());
        self.e.element(offsets, group)
    }

    fn epilogue(&mut self, unit: &Unit) {
        epilogue::emit(self.e, self.survey, self.pipelined, unit);
    }
}

impl PipelinedKernel<'_, '_> {
    /// The operand, and the index in it, of each element of a patch.
    fn elements_of(&mut self, patch: Patch) -> Vec<(Value, Index)> {
        let (e, Pipelined { domain, matrices, .. }) = (&mut *self.e, self.pipelined);
        let (side, matrix) = (patch.source.min(1), &matrices[patch.source.saturating_sub(1)]);
        let outer = [e.bind(patch.batch, domain.batches), e.bind(patch.group, matrix.groups(e.graph))];
        let (corner, sizes) =
            (patch.corner.map(|coordinate| e.bind_coordinate(coordinate)), [domain.lines[side], matrix.k]);
        let element = |offsets: &[usize; 2]| {
            let place = [0, 1].map(|axis| e.indices.confine(corner[axis].plus(offsets[axis] as i64), sizes[axis]));
            matrix.operand(e.graph, &mut e.indices, outer, side, place)
        };
        patch.offsets.iter().map(element).collect()
    }
}

impl Emitter<'_> {
    fn bind_coordinate(&mut self, Coordinate { steps, step, greatest }: Coordinate) -> Index {
        let steps = self.bind(steps, greatest / step + 1);
        self.indices.sum([(steps, step as i64)])
    }

    fn narrow_register(&mut self, index: Index) -> Reg {
        let reg = self.register(index);
        self.b.convert(reg, Type::I32, true)
    }

    /// Where an element lies, of a value that only views and gathers separate from an input.
    fn address_of_copy(&mut self, value: Value, index: Index) -> Address {
        if let Some(Place::Memory(memory)) = self.places.get(&value).cloned() {
            let place = self.locate(&memory, index);
            return self.address(memory.array, place);
        }
        let node = self.graph.producer(value);
        let source = match node.op {
            Op::DynamicSlice(_) | Op::Gather { .. } => self.window_source(node, index),
            _ => self.indices.view_source(self.graph, node, index),
        };
        self.address_of_copy(node.operands[0], source)
    }
}
