//! Reductions that the lanes of a row compute together, in an order that is the same on every run.

use ferrox_ir::{Graph, Monoid, Node, NodeId, Op};
use ferrox_kernel_ir::{Array, Binary, Comparison, Regs};
use itertools::{Itertools, iproduct};

use super::RowKernel;
use crate::access::Within;
use crate::emit::emitter::Emitter;
use crate::emit::memory::Place;
use crate::group::{LOADS_IN_FLIGHT, reduced_extent};
use crate::index::Index;
use crate::schedule::Schedule;
use crate::survey::{Staged, Survey};

/// One element of a staged reduction's result, on its way.
struct Total<'a> {
    node: &'a Node,
    body: &'a Graph,
    row: usize,
    index: Index,
    values: Regs,
}

/// Computes all of the results of one reduction with some `lanes`, of which this thread is one. Each lane gets them all.
pub(in crate::emit) fn reduce_with_lanes(e: &mut Emitter, node: NodeId, lanes: usize, lane: Index) -> Vec<Place> {
    let (reduction, first) = (e.graph.node(node), Index::constant(0));
    let (extent, results_per_row) = (reduced_extent(e.graph, reduction), e.graph.ty(reduction.result()).count());
    let schedule =
        Schedule { lanes, unroll: extent.div_ceil(lanes).min(LOADS_IN_FLIGHT), ..Schedule::plain(1, e.target) };
    let mut kernel = RowKernel::new(e, schedule, &[], first, lane);
    kernel.rows = vec![first];
    kernel.reduce(vec![&Staged { node, stage: 1, extent, results_per_row }]);
    let totals = e.provided.reductions.remove(&node).expect("it has just been reduced").remove(0);
    (0..reduction.results().len()).map(|at| Place::Registers(totals.iter().map(|total| total[at]).collect())).collect()
}

impl<'a> RowKernel<'_, 'a> {
    pub(super) fn stage(&mut self, survey: &Survey, stage: u32) {
        let reductions = survey.staged.iter().filter(|staged| staged.stage == stage);
        self.reduce(reductions.sorted_by_key(|staged| staged.extent).collect());
    }

    fn reduce(&mut self, reductions: Vec<&Staged>) {
        let mut totals = Vec::new();
        for same_extent in reductions.chunk_by(|a, b| a.extent == b.extent) {
            totals.extend(self.lane_totals(same_extent));
        }
        totals.iter_mut().for_each(|total| self.combine_in_warp(total));
        if self.schedule.lanes > self.schedule.lanes_in_warp() && !totals.is_empty() {
            let partials = totals.iter().map(|total| self.share(total)).collect_vec();
            self.e.b.barrier();
            totals.iter_mut().zip(partials).for_each(|(total, arrays)| self.combine_warps(total, &arrays));
        }

        let mut values = totals.into_iter().map(|total| total.values);
        for staged in reductions {
            let rows = self.rows.iter().map(|_| values.by_ref().take(staged.results_per_row).collect()).collect();
            self.e.provided.reductions.insert(staged.node, rows);
        }
    }

    /// Each lane reduces its own columns, for all of `reductions` in one loop.
    fn lane_totals(&mut self, reductions: &[&Staged]) -> Vec<Total<'a>> {
        let (graph, mut totals) = (self.e.graph, Vec::new());
        for staged in reductions {
            let node = graph.node(staged.node);
            let Op::Reduce { body, .. } = &node.op else { unreachable!("only reductions are staged") };
            for (row, offset) in iproduct!(0..self.rows.len(), 0..staged.results_per_row) {
                self.e.provided.row = row;
                let index = self.e.indices.join(self.rows[row], staged.results_per_row, Index::constant(offset as i64));
                totals.push(Total { node, body, row, index, values: self.e.initial_values(node) });
            }
        }
        let initial = totals.iter().flat_map(|total| total.values.clone()).collect();
        let carried = self.over_columns(reductions[0].extent, initial, |kernel, carried, chunks| {
            distribute(&mut totals, carried);
            for (chunk, total) in iproduct!(chunks, 0..totals.len()) {
                let total = &mut totals[total];
                kernel.e.provided.row = total.row;
                let mut values = total.values.clone();
                for &column in &chunk.columns {
                    let source = kernel.e.indices.reduction_source(graph, total.node, total.index, column);
                    values = kernel.e.accumulate(total.node, total.body, values, source);
                }
                total.values = kernel.e.select_all(chunk.exists, &values, &total.values);
            }
            totals.iter().flat_map(|total| total.values.clone()).collect()
        });
        distribute(&mut totals, carried);
        totals
    }

    /// A butterfly of shuffles, after which all of the row's lanes in a warp hold the same bits.
    fn combine_in_warp(&mut self, total: &mut Total) {
        let spacing = if self.schedule.rows_fastest { self.schedule.slots } else { 1 };
        for mask in (0..self.schedule.lanes_in_warp().ilog2()).map(|step| (spacing as u32) << step) {
            let (mut lower, mut upper) =
                (total.values.clone(), total.values.iter().map(|&v| self.e.b.shuffle_xor(v, mask)).collect::<Regs>());
            if Monoid::of(total.body).is_none() {
                let thread = self.e.b.thread();
                let side = self.e.b.binary_with(Binary::And, thread, mask.into());
                let is_lower = self.e.b.compare_with(Comparison::Eq, side, 0);
                (lower, upper) =
                    (self.e.select_all(is_lower, &lower, &upper), self.e.select_all(is_lower, &upper, &lower));
            }
            total.values = self.e.combine(total.body, &lower, &upper);
        }
    }

    /// Writes each warp's total to shared memory.
    fn share(&mut self, total: &Total) -> Vec<Array> {
        let in_warp = self.schedule.lanes_in_warp();
        let warps = self.schedule.lanes / in_warp;
        let (warp, lane) =
            (self.e.indices.div(self.lane, in_warp as i64), self.e.indices.rem(self.lane, in_warp as i64));
        let place = self.e.indices.join(warp, self.schedule.slots, self.slot);
        let is_first = self.e.holds(Within { index: lane, size: 1 });
        let write = |(result, &value)| {
            let element = self.e.graph.ty(result).element;
            let array = self.e.b.shared(ferrox_elementwise::storage(element), (warps * self.schedule.slots) as u32);
            let (address, stored) =
                (self.e.address(array, place), ferrox_elementwise::to_storage(&mut self.e.b, element, value));
            self.e.b.when(is_first, |b| b.store(address, &[stored]));
            array
        };
        total.node.results().zip(&total.values).map(write).collect()
    }

    /// Every warp combines the totals of all, so that no second barrier is needed.
    fn combine_warps(&mut self, total: &mut Total, arrays: &[Array]) {
        let in_warp = self.schedule.lanes_in_warp();
        let warps = self.schedule.lanes / in_warp;
        // The assembler joins loads of neighbours, so a few are quicker than shuffles.
        let few = if self.schedule.slots == 1 { 8 } else { 4 };
        let readers = if warps <= few { 1 } else { in_warp };
        let first = self.e.indices.rem(self.lane, readers as i64);
        self.e.provided.row = total.row;
        let initial = self.e.initial_values(total.node);
        for step in 0..warps.div_ceil(readers) {
            let index = first.plus((step * readers) as i64);
            let warp = self.e.indices.confine(index, warps);
            let place = self.e.indices.join(warp, self.schedule.slots, self.slot);
            let read = |(result, &array)| {
                let address = self.e.address(array, place);
                let stored = self.e.b.load(address, 1)[0];
                ferrox_elementwise::from_storage(&mut self.e.b, self.e.graph.ty(result).element, stored)
            };
            let partial: Regs = total.node.results().zip(arrays).map(read).collect();
            let exists = self.e.holds(Within { index, size: warps });
            let partial = self.e.select_all(exists, &partial, &initial);
            total.values = if step == 0 { partial } else { self.e.combine(total.body, &total.values, &partial) };
        }
        if readers > 1 {
            self.combine_in_warp(total);
        }
    }
}

fn distribute(totals: &mut [Total], values: Regs) {
    totals.iter_mut().flat_map(|total| &mut total.values).zip(values).for_each(|(slot, value)| *slot = value);
}
