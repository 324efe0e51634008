//! A kernel whose matmuls are the tile layer's GEMM. That decides which thread does what, and asks for the elements of
//! the operands and for the epilogue.

mod epilogue;

use ferrox_ir::{ElementType, Op, Value};
use ferrox_kernel_ir::{Address, Builder, Reg, Type, Unary};
use ferrox_tile::Coordinate;
use ferrox_tile::gemm::{self, Client, Patch, Tiling, Unit};

use super::emitter::Emitter;
use super::memory::Place;
use crate::index::Index;
use crate::survey::{Pipelined, RawMatrix, Survey, before_truncation};

/// An array, and an index in it.
type Element = (Value, Index);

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

    fn locate(&mut self, patch: Patch) -> Vec<(Address, Reg)> {
        self.for_each_element(patch, |e, element, raw| {
            let (value, index) = raw.unwrap_or(element);
            e.address_of_copy(value, index)
        })
    }

    fn evaluate(&mut self, patch: Patch) -> Vec<Reg> {
        self.for_each_element(patch, |e, (value, index), _| e.element(value, index))
    }

    fn scales(&mut self, patch: Patch) -> Vec<Reg> {
        let ([batch, _], places) = self.places(&patch);
        let scales = self.pipelined.segments[patch.segment].raws[patch.source].iter().flat_map(|inputs| &inputs.scales);
        let load = |(place, matrix)| {
            let (value, index) = self.e.matrix_element(matrix, batch, place);
            self.e.element(value, index)
        };
        itertools::iproduct!(places, scales).map(load).collect()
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

impl<'a> PipelinedKernel<'_, 'a> {
    /// The batch and the group of a patch, and the line and the position along K of each of its elements.
    fn places(&mut self, patch: &Patch) -> ([Index; 2], Vec<[Index; 2]>) {
        let (e, segment) = (&mut *self.e, &self.pipelined.segments[patch.segment]);
        let matrix = &segment.matrices[patch.source.saturating_sub(1)];
        let outer = [e.bind(patch.batch, self.pipelined.domain.batches), e.bind(patch.group, matrix.groups(e.graph))];
        let mut corner = patch.corner.map(|coordinate| e.bind_coordinate(coordinate));
        if let Some(first_k) = patch.first_k.map(|coordinate| e.bind_coordinate(coordinate)) {
            corner[1] = e.indices.sum([(first_k, 1), (corner[1], 1)]);
        }
        let sizes = [segment.lines[patch.source.min(1)], matrix.k];
        let place = |offsets: &[usize; 2]| {
            [0, 1].map(|axis| e.indices.confine(corner[axis].plus(offsets[axis] as i64), sizes[axis]))
        };
        (outer, patch.offsets.iter().map(place).collect())
    }

    /// Gives `visit` each element of a patch, and the element of its raw matrix if it has one.
    fn for_each_element<T>(
        &mut self,
        patch: Patch,
        visit: impl Fn(&mut Emitter<'a>, Element, Option<Element>) -> T,
    ) -> Vec<T> {
        let (outer, places) = self.places(&patch);
        let (e, segments) = (&mut *self.e, &self.pipelined.segments);
        let (side, segment) = (patch.source.min(1), &segments[patch.segment]);
        let (matrix, inputs) = (&segment.matrices[patch.source.saturating_sub(1)], segment.raws[patch.source].as_ref());
        let mut scales = patch.scales.iter();
        let element = |(number, place): (usize, [Index; 2])| {
            if let Some(&sum) = patch.sums.get(number) {
                e.provide_sums(vec![(segments[patch.segment - 1].matrices[0], sum)], outer[0], place);
            }
            let raw = inputs.map(|inputs| e.matrix_element(&inputs.matrix, outer[0], place));
            if let Some((raw, &stored)) = raw.zip(patch.raw.get(number)) {
                let element = ferrox_elementwise::from_storage(&mut e.b, e.graph.ty(raw.0).element, stored);
                e.elements.insert(raw, element);
            }
            for (matrix, &scale) in inputs.iter().flat_map(|inputs| &inputs.scales).zip(&mut scales) {
                let element = e.matrix_element(matrix, outer[0], place);
                // Rounding changes nothing, but shows the PTX writer a bf16, with which it can compute in pairs.
                let is_bf16 = e.graph.ty(matrix.value).element == ElementType::Bf16;
                let scale = if is_bf16 { e.b.unary(Unary::RoundToBf16, scale) } else { scale };
                e.elements.insert(element, scale);
            }
            let element = matrix.operand(e.graph, &mut e.indices, outer, side, place);
            visit(e, element, raw)
        };
        places.into_iter().enumerate().map(element).collect()
    }
}

impl Emitter<'_> {
    fn matrix_element(&mut self, matrix: &RawMatrix, batch: Index, [line, k]: [Index; 2]) -> Element {
        (matrix.value, matrix.index(&mut self.indices, [batch, line, k]))
    }

    fn bind_coordinate(&mut self, Coordinate { steps, step, greatest }: Coordinate) -> Index {
        let steps = self.bind(steps, greatest / step + 1);
        self.indices.sum([(steps, step as i64)])
    }

    fn narrow_register(&mut self, index: Index) -> Reg {
        let reg = self.register(index);
        self.b.convert(reg, Type::I32, true)
    }

    /// Where an element lies, of a value that only views, gathers and zeros as padding separate from an input; and whether it
    /// is not such a zero.
    fn address_of_copy(&mut self, value: Value, index: Index) -> (Address, Reg) {
        if let Some(Place::Memory(memory)) = self.places.get(&value).cloned() {
            let place = self.locate(&memory, index);
            return (self.address(memory.array, place), self.always);
        }
        if let Some(source) = before_truncation(self.graph, value, &|value| self.places.contains_key(&value)) {
            return self.address_of_copy(source, index);
        }
        let node = self.graph.producer(value);
        let source = match node.op {
            Op::DynamicSlice(_) | Op::Gather { .. } => self.window_source(node, index),
            Op::Concatenate(_) | Op::Pad(_) => {
                let part = self.indices.choices(self.graph, node, index, &[]).remove(0);
                let (address, mut is_stored) = self.address_of_copy(part.value, part.index);
                for condition in part.conditions {
                    let holds = self.holds(condition);
                    is_stored = self.b.and(is_stored, holds);
                }
                return (address, is_stored);
            }
            _ => self.indices.view_source(self.graph, node, index),
        };
        self.address_of_copy(node.operands[0], source)
    }
}
