//! The epilogue of a pipelined matmul, for one warp and one unit of 64 columns.
//!
//! Each lane takes a vector of neighbouring columns, so a few lanes cover a row and the warp takes a few rows in each
//! *step*. Those lanes reduce their piece of the row with shuffles. Sums of columns stay in registers until the end.

use std::ops::Range;

use ferrox_ir::{Graph, Node, Op};
use ferrox_kernel_ir::{Comparison, Reg, Regs, VECTOR_BYTES, WARP};
use ferrox_tile::gemm::{UNIT, Unit};
use itertools::Itertools;
use num_integer::Integer;

use crate::access::Within;
use crate::emit::emitter::Emitter;
use crate::emit::loops::Loops;
use crate::emit::memory::{Memory, Place};
use crate::emit::stores::Stores;
use crate::index::Index;
use crate::survey::{Pipelined, Role, Survey};

/// The most neighbouring columns of a lane. They fill a vector of 16-bit elements.
const MOST_WIDTH: usize = 8;
/// Steps are unrolled up to this many instructions, and this many elements for each lane, so that their loads are in
/// flight together. Longer code takes longer to assemble.
const UNROLLED_INSTRUCTIONS: f64 = 640.0;
const UNROLLED_ELEMENTS: usize = 32;
/// What one prefetch is taken to bring.
const PREFETCHED_BYTES: usize = 128;

struct Epilogue<'k, 'a> {
    e: &'k mut Emitter<'a>,
    survey: &'k Survey,
    pipelined: &'k Pipelined,
    unit: &'k Unit,
    batch: Index,
    corner: [Index; 2],
    width: usize,
    /// How many lanes cover a row, and which of those this one is.
    row_lanes: usize,
    lane: Index,
    /// The lane's vectors in each row: two if they are single elements, and otherwise one.
    vectors: Vec<Vector>,
    /// The reductions over rows.
    column_sums: Vec<&'a Node>,
}

#[derive(Clone, Copy)]
struct Vector {
    /// Its first column in the unit.
    start: Index,
    exists: Reg,
}

/// One of a lane's elements in a step.
struct Element {
    /// Its column in the unit, and its row and column in the result, which are clamped.
    in_unit: Index,
    lines: [Index; 2],
    /// One for each matrix.
    results: Vec<Reg>,
}

pub(super) fn emit(e: &mut Emitter, survey: &Survey, pipelined: &Pipelined, unit: &Unit) {
    let (graph, domain, gemm) = (e.graph, pipelined.domain, &pipelined.gemm);
    let stored = survey.stores.iter().map(|store| store.element_bytes);
    let narrowest = stored.fold(gemm.staged.bytes(), usize::min);
    let width = domain.lines[1].gcd(&(VECTOR_BYTES / narrowest).min(MOST_WIDTH));
    let (row_lanes, thread) = ((UNIT / width).min(WARP), e.b.thread());
    let thread = e.bind(thread, 1 << 10);
    let warp_lane = e.indices.rem(thread, WARP as i64);
    let [lane_row, lane] = e.unravel(warp_lane, [WARP / row_lanes, row_lanes]);
    let (batch, corner) =
        (e.bind(unit.batch, domain.batches), unit.corner.map(|coordinate| e.bind_coordinate(coordinate)));
    let vector = |first: usize| {
        let start = e.indices.join(lane, width, Index::constant(first as i64));
        let column = e.indices.sum([(corner[1], 1), (start, 1)]);
        let exists = e.holds(Within { index: column, size: domain.lines[1] });
        Vector { start, exists: e.and_below(exists, start, unit.filled[1]) }
    };
    let vectors = (0..UNIT).step_by(width * row_lanes).map(vector).collect_vec();
    let summed = graph.results().iter().zip(&survey.roles).filter(|(_, role)| matches!(role, Role::ColumnSums { .. }));
    let column_sums = summed.map(|(&output, _)| graph.producer_id(output)).unique().map(|id| graph.node(id)).collect();
    let (in_step, step_rows) = (width * vectors.len(), WARP / row_lanes);
    let mut epilogue =
        Epilogue { e, survey, pipelined, unit, batch, corner, width, row_lanes, lane, vectors, column_sums };

    epilogue.prefetch(warp_lane);
    if gemm.epilogue.window.is_some() {
        epilogue.place_results();
    }
    unit.await_results(&mut epilogue.e.b);
    let affordable = ((UNROLLED_INSTRUCTIONS / (gemm.epilogue.instructions + 2.0)) as usize).min(UNROLLED_ELEMENTS);
    let unroll = 1 << (affordable / in_step).clamp(1, unit.rows / step_rows).ilog2();
    let initial =
        epilogue.column_sums.iter().flat_map(|node| epilogue.e.initial_values(node).repeat(in_step)).collect();
    let totals = epilogue.repeat(unit.rows / step_rows / unroll, initial, |epilogue, mut totals, trip| {
        let first = epilogue.e.indices.join(trip, unroll * step_rows, lane_row);
        let stores = (0..unroll).flat_map(|step| epilogue.step(first, step * step_rows, &mut totals)).collect_vec();
        stores.into_iter().for_each(|stores| epilogue.e.flush(stores));
        totals
    });
    epilogue.store_column_sums(lane_row, totals);
}

impl<'a> Epilogue<'_, 'a> {
    /// The warp is idle while the tile is being multiplied, so it asks the L2 cache for what it will read.
    fn prefetch(&mut self, warp_lane: Index) {
        let (e, domain) = (&mut *self.e, self.pipelined.domain);
        for &value in &self.pipelined.streamed {
            let Place::Memory(memory) = e.places[&value].clone() else { continue };
            let columns = (0..UNIT).step_by(PREFETCHED_BYTES / e.graph.ty(value).element.bytes());
            for (row, column) in (0..self.unit.rows).step_by(WARP).cartesian_product(columns) {
                let in_unit =
                    [e.indices.rem(warp_lane.plus(row as i64), self.unit.rows as i64), Index::constant(column as i64)];
                let lines = [0, 1].map(|side| e.clamped_sum(self.corner[side], in_unit[side], domain.lines[side]));
                let index = e.indices.sum([self.batch, lines[0], lines[1]].into_iter().zip(domain.strides));
                let address = e.address(memory.array, index);
                e.b.prefetch(address);
            }
        }
    }

    /// Lets any element of the matmul be loaded from the staging area, as if that were an input.
    fn place_results(&mut self) {
        let ((array, start, pitch), domain) = (self.unit.memory(), self.pipelined.domain);
        let (start, pitch) = (self.e.bind_coordinate(start), pitch as i64);
        let base = self.e.indices.sum([(start, 1), (self.corner[0], -pitch), (self.corner[1], -1)]);
        let axes = vec![(domain.batches, 0), (domain.lines[0], pitch), (domain.lines[1], 1)];
        let memory = Memory { array, base, axes, changes: true };
        self.e.places.insert(self.pipelined.matrices[0].matmul, Place::Memory(memory));
    }

    /// Computes the lane's outputs in the unit's row `first + below`, and adds to the `totals` of its columns.
    fn step(&mut self, first: Index, below: usize, totals: &mut Regs) -> Vec<Stores> {
        let (graph, domain, in_unit) = (self.e.graph, self.pipelined.domain, first.plus(below as i64));
        let unclamped = self.e.indices.sum([(self.corner[0], 1), (in_unit, 1)]);
        // A row that never exists would be confined to row 0, which may lie before the unit, and so outside the staging area.
        if self.e.indices.range(unclamped).0 >= domain.lines[0] as i64 {
            return Vec::new();
        }
        let row_exists = self.e.holds(Within { index: unclamped, size: domain.lines[0] });
        let (row, row_exists) = (
            self.e.indices.confine(unclamped, domain.lines[0]),
            self.e.and_below(row_exists, unclamped, self.unit.row_end),
        );
        let elements = self.load(first, below, row);
        let piece = self.e.indices.div(self.corner[1], UNIT as i64);
        let row_piece = domain.row_piece(&mut self.e.indices, [self.batch, row, piece]);

        for staged in self.survey.staged.iter().sorted_by_key(|staged| staged.stage) {
            let node = graph.node(staged.node);
            let mut total = self.e.initial_values(node);
            for element in &elements {
                total = self.accumulate(node, total, element, [row_piece, element.in_unit]);
            }
            let total = self.across_lanes(node, total, 0..self.row_lanes.ilog2());
            self.e.provided.reductions.insert(staged.node, vec![vec![total]]);
        }
        let mut rest = &mut totals[..];
        for (node, element) in self.column_sums.clone().into_iter().cartesian_product(&elements) {
            let total = rest.split_off_mut(..node.results().len()).expect("each column has its totals");
            let index = self.column_piece(element.lines[1]);
            total.copy_from_slice(&self.accumulate(node, Regs::from_slice(total), element, [index, in_unit]));
        }

        let outputs = |wanted: Role| self.survey.roles.iter().positions(move |role| *role == wanted);
        let mut stores = Vec::new();
        for (vector, elements) in self.vectors.clone().into_iter().zip(elements.chunks(self.width)) {
            let mut tiled = outputs(Role::Tiled).map(|position| (position, Vec::new())).collect_vec();
            for element in elements {
                self.provide(element);
                let index = self.e.indices.sum([self.batch, row, element.lines[1]].into_iter().zip(domain.strides));
                tiled.iter_mut().for_each(|(position, values)| values.push(self.e.output_element(*position, index)));
            }
            stores.push(Stores { condition: self.e.b.and(row_exists, vector.exists), outputs: tiled });
        }
        let reduced =
            outputs(Role::Narrow(1)).map(|position| (position, vec![self.e.output_element(position, row_piece)]));
        let (outputs, is_first) = (reduced.collect(), self.e.holds(Within { index: self.lane, size: 1 }));
        stores.push(Stores { condition: self.e.b.and(row_exists, is_first), outputs });
        stores
    }

    /// The lane's elements in one row, with the matmuls' results there.
    fn load(&mut self, first: Index, below: usize, row: Index) -> Vec<Element> {
        let (e, mut elements) = (&mut *self.e, Vec::new());
        for vector in &self.vectors {
            let place = [first, vector.start].map(|index| e.narrow_register(index));
            let matrices = 0..self.pipelined.matrices.len();
            let results =
                matrices.map(|matrix| self.unit.load(&mut e.b, matrix, place, below, self.width)).collect_vec();
            elements.extend((0..self.width).map(|offset| {
                let in_unit = vector.start.plus(offset as i64);
                let column = e.clamped_sum(self.corner[1], in_unit, self.pipelined.domain.lines[1]);
                Element {
                    in_unit,
                    lines: [row, column],
                    results: results.iter().map(|vector| vector[offset]).collect(),
                }
            }));
        }
        elements
    }

    fn provide(&mut self, element: &Element) {
        let results = self.pipelined.matrices.iter().copied().zip(element.results.iter().copied());
        self.e.provide_matmul_elements(results.collect(), self.batch, element.lines);
    }

    /// Adds `element` to the total of the reduction's result at `index`, among whose inputs it has that `position`.
    fn accumulate(&mut self, node: &Node, total: Regs, element: &Element, [index, position]: [Index; 2]) -> Regs {
        self.provide(element);
        let source = self.e.indices.reduction_source(self.e.graph, node, index, position);
        self.e.accumulate(node, body(node), total, source)
    }

    /// Combines the totals of the lanes that differ in these bits.
    fn across_lanes(&mut self, node: &Node, total: Regs, bits: Range<u32>) -> Regs {
        bits.fold(total, |own, bit| {
            let other: Regs = own.iter().map(|&value| self.e.b.shuffle_xor(value, 1 << bit)).collect();
            self.e.combine(body(node), &own, &other)
        })
    }

    fn column_piece(&mut self, column: Index) -> Index {
        let piece = self.e.indices.div(self.corner[0], UNIT as i64);
        self.pipelined.domain.column_piece(&mut self.e.indices, [self.batch, piece, column])
    }

    fn store_column_sums(&mut self, lane_row: Index, totals: Regs) {
        let (graph, mut rest) = (self.e.graph, &totals[..]);
        for (node, vector) in self.column_sums.clone().into_iter().cartesian_product(self.vectors.clone()) {
            let positions = graph.results().iter().positions(|&output| std::ptr::eq(graph.producer(output), node));
            let mut outputs = positions.map(|position| (position, Vec::new())).collect_vec();
            for offset in 0..self.width as i64 {
                let total = rest.split_off(..node.results().len()).expect("each column has its totals");
                let total = self.across_lanes(node, total.into(), self.row_lanes.ilog2()..WARP.ilog2());
                let column =
                    self.e.clamped_sum(self.corner[1], vector.start.plus(offset), self.pipelined.domain.lines[1]);
                let index = self.column_piece(column);
                for (position, values) in &mut outputs {
                    values.push((index, total[graph.result_index(graph.results()[*position])]));
                }
            }
            let is_first = self.e.holds(Within { index: lane_row, size: 1 });
            let condition = self.e.b.and(is_first, vector.exists);
            self.e.flush(Stores { condition, outputs });
        }
    }
}

impl<'a> Loops<'a> for Epilogue<'_, 'a> {
    fn emitter(&mut self) -> &mut Emitter<'a> {
        self.e
    }
}

impl Emitter<'_> {
    /// `condition`, and that `index` is less than the limit, if there is one.
    fn and_below(&mut self, condition: Reg, index: Index, limit: Option<Reg>) -> Reg {
        let Some(limit) = limit else { return condition };
        let index = self.narrow_register(index);
        let is_below = self.b.compare(Comparison::Lt, index, limit);
        self.b.and(condition, is_below)
    }

    fn clamped_sum(&mut self, first: Index, more: Index, size: usize) -> Index {
        let sum = self.indices.sum([(first, 1), (more, 1)]);
        self.indices.confine(sum, size)
    }
}

fn body(reduction: &Node) -> &Graph {
    let Op::Reduce { body, .. } = &reduction.op else { unreachable!("only reductions have totals") };
    body
}
