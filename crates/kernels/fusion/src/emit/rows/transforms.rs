//! Fourier transforms that the lanes of a row compute together, by Stockham's algorithm in shared memory.
//!
//! There is a pass for each radix. In it a lane takes its butterflies' points into registers, multiplies them by their
//! twiddle factors, transforms them, and puts them back in the order that the next pass wants. The first pass evaluates the
//! operands on demand, and whatever follows the last reads the line where it lies.

use ferrox_ir::{NodeId, Op};
use ferrox_kernel_ir::{Address, Array, Reg};
use itertools::Itertools;

use super::RowKernel;
use crate::emit::butterflies::{self, Complex};
use crate::emit::emitter::Emitter;
use crate::index::Index;
use crate::schedule::{Schedule, padded_position};
use crate::survey::Survey;

/// A row's complex numbers in shared memory.
#[derive(Clone, Copy)]
pub(in crate::emit) struct Line {
    array: Array,
    /// Where it starts, and the distance between its numbers.
    first: Index,
    spacing: usize,
}

/// The results of one butterfly, their positions in the line, and whether the lane has this butterfly at all.
struct Butterfly {
    points: Vec<Complex>,
    positions: Vec<Index>,
    exists: Reg,
}

impl RowKernel<'_, '_> {
    /// The transforms of one stage share their barriers.
    pub(super) fn transforms(&mut self, survey: &Survey, stage: u32) {
        let transforms = survey.transforms.iter().filter(|staged| staged.stage == stage).collect_vec();
        for staged in &transforms {
            let (length, slots) = (Schedule::padded_length(staged.extent), self.schedule.slots);
            let element = self.e.graph.ty(self.e.graph.node(staged.node).result()).element;
            let array = self.e.b.shared(ferrox_elementwise::storage(element), (2 * length * slots) as u32);
            let line = match self.schedule.rows_fastest {
                true => Line { array, first: self.slot, spacing: slots },
                false => Line { array, first: self.e.indices.sum([(self.slot, length as i64)]), spacing: 1 },
            };
            self.e.provided.transforms.insert(staged.node, line);
        }
        let passes = transforms.iter().map(|staged| self.radices(staged.node).len()).max().unwrap_or(0);
        for pass in 0..passes {
            for staged in transforms.iter().filter(|staged| pass < self.radices(staged.node).len()).collect_vec() {
                let butterflies = self.butterflies(staged.node, pass);
                if pass > 0 {
                    self.e.b.barrier();
                }
                butterflies.into_iter().for_each(|butterfly| self.put_back(staged.node, butterfly));
            }
            self.e.b.barrier();
        }
    }

    fn radices(&self, id: NodeId) -> Vec<usize> {
        let Op::Dft(radices) = &self.e.graph.node(id).op else { unreachable!("it is a transform") };
        radices.to_vec()
    }

    /// The lane's butterflies in one pass.
    fn butterflies(&mut self, id: NodeId, pass: usize) -> Vec<Butterfly> {
        let (graph, radices, lanes) = (self.e.graph, self.radices(id), self.schedule.lanes);
        let (node, dims) = (graph.node(id), &graph.ty(graph.node(id).result()).dims);
        // The line consists of transforms of `done` points each, which this pass joins.
        let (radix, done) = (radices[pass], radices[..pass].iter().product::<usize>());
        let count = dims[1] / radix;
        self.e.provided.row = 0;
        let butterfly = |first: usize| {
            let (number, exists) = self.clamped(self.lane.plus(first as i64), count);
            let (group, frequency) = (self.e.indices.div(number, done as i64), self.e.indices.rem(number, done as i64));
            let point = |part: usize| {
                let position = number.plus((part * count) as i64);
                if pass == 0 {
                    let index = self.e.indices.in_line(dims, [self.rows[0], position]);
                    return [0, 1].map(|operand| self.e.element(node.operands[operand], index));
                }
                let point = self.e.load_point(id, position);
                if part == 0 {
                    return point;
                }
                let factor =
                    self.e.indices.join(frequency.plus((part * done - radices[0]) as i64), 2, Index::constant(0));
                let factor = [0, 1].map(|half| self.e.element(node.operands[2], factor.plus(half)));
                butterflies::multiply(&mut self.e.b, point, factor)
            };
            let points = (0..radix).map(point).collect_vec();
            let start = self.e.indices.join(group, done * radix, frequency);
            let positions = (0..radix).map(|part| start.plus((part * done) as i64)).collect();
            Butterfly { points: butterflies::transform(&mut self.e.b, &points), positions, exists }
        };
        (0..count).step_by(lanes).map(butterfly).collect()
    }

    fn put_back(&mut self, id: NodeId, Butterfly { points, positions, exists }: Butterfly) {
        let addresses = positions.into_iter().map(|position| self.e.address_in_line(id, position)).collect_vec();
        self.e.when(exists, |e| {
            addresses.into_iter().zip(points).for_each(|(address, point)| e.b.store(address, &point))
        });
    }
}

impl Emitter<'_> {
    /// Loads and remembers both parts of an element of a transform that the kernel has computed.
    pub(in crate::emit) fn transformed(&mut self, id: NodeId, index: Index) {
        let node = self.graph.node(id);
        let (_, position) = self.indices.line_and_position(&self.graph.ty(node.result()).dims, index);
        let point = self.load_point(id, position);
        self.elements.extend(node.results().zip(point).map(|(result, part)| ((result, index), part)));
    }

    fn load_point(&mut self, id: NodeId, position: Index) -> Complex {
        let address = self.address_in_line(id, position);
        let parts = self.b.load(address, 2);
        [parts[0], parts[1]]
    }

    fn address_in_line(&mut self, id: NodeId, position: Index) -> Address {
        let (Line { array, first, spacing }, place) =
            (self.provided.transforms[&id], padded_position(&mut self.indices, position));
        let index = self.indices.sum([(first, 2), (place, 2 * spacing as i64)]);
        self.address(array, index)
    }
}
