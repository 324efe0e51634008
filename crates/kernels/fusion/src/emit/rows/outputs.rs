//! Computes and stores each output, as its role says. Within a role, all loads come before the stores.

use ferrox_ir::Op;
use ferrox_kernel_ir::{Reg, Regs};
use itertools::{Itertools, iproduct};

use super::{Chunk, RowKernel};
use crate::access::Within;
use crate::emit::memory::Memory;
use crate::emit::stores::Stores;
use crate::index::Index;
use crate::survey::{Role, Survey};

impl RowKernel<'_, '_> {
    pub(super) fn narrow_outputs(&mut self, survey: &Survey) -> Vec<Stores> {
        let is_first = self.e.holds(Within { index: self.lane, size: 1 });
        let stores_row = self.e.b.and(self.has_rows, is_first);
        let owns_runs = if self.owns_runs.is_empty() { vec![self.e.always] } else { self.owns_runs.clone() };
        let length = self.rows.len() / owns_runs.len();
        let stores = owns_runs.into_iter().enumerate().map(|(run, is_own)| {
            let mut outputs = Vec::new();
            for (position, role) in survey.roles.iter().enumerate() {
                let Role::Narrow(count) = *role else { continue };
                let elements = iproduct!(run * length..(run + 1) * length, 0..count as i64).map(|(row, offset)| {
                    self.e.provided.row = row;
                    let index = self.e.indices.join(self.rows[row], count, Index::constant(offset));
                    self.e.output_element(position, index)
                });
                outputs.push((position, elements.collect()));
            }
            Stores { condition: self.e.b.and(stores_row, is_own), outputs }
        });
        stores.collect()
    }

    pub(super) fn wide_outputs(&mut self, survey: &Survey) {
        let wide = |(position, role): (usize, &Role)| match *role {
            Role::Wide(extent, order) => Some((extent, order, position)),
            Role::ColumnSums { columns, .. } if self.schedule.in_lockstep => Some((columns, None, position)),
            _ => None,
        };
        let outputs = survey.roles.iter().enumerate().filter_map(wide).sorted().collect_vec();
        for same_extent in outputs.chunk_by(|a, b| a.0 == b.0) {
            let compute = |kernel: &mut Self, chunk: &Chunk| {
                let outputs = same_extent.iter().map(|&(extent, order, position)| {
                    let elements = iproduct!(0..kernel.rows.len(), &chunk.columns).map(|(row, &column)| {
                        kernel.e.provided.row = row;
                        if let Role::ColumnSums { rows, .. } = survey.roles[position] {
                            return kernel.running_sum(position, rows, extent, column);
                        }
                        let (graph, row) = (kernel.e.graph, kernel.rows[row]);
                        let index = match order {
                            Some(reduction) => {
                                kernel.e.indices.in_order_of(graph, reduction, graph.results()[position], [row, column])
                            }
                            None => kernel.e.indices.join(row, extent, column),
                        };
                        kernel.e.output_element(position, index)
                    });
                    (position, elements.collect())
                });
                Stores { outputs: outputs.collect(), condition: kernel.e.b.and(kernel.has_rows, chunk.exists) }
            };
            self.over_columns(same_extent[0].0, Regs::new(), |kernel, nothing, chunks| {
                let stores = chunks.iter().map(|chunk| compute(kernel, chunk)).collect_vec();
                for (chunk, Stores { condition, outputs }) in chunks.iter().zip(stores) {
                    let placed =
                        outputs.into_iter().map(|(position, elements)| kernel.place_chunk(position, chunk, elements));
                    let placed = placed.collect_vec();
                    kernel.e.when(condition, |e| {
                        placed.into_iter().for_each(|(array, element, elements)| e.store_to(array, element, elements))
                    });
                }
                nothing
            });
        }
    }

    /// A CPU has no registers for a row of column sums, and adds to them where they will end up.
    fn running_sum(&mut self, position: usize, rows: usize, columns: usize, column: Index) -> (Index, Reg) {
        let (output, row) = (self.e.graph.results()[position], self.rows[0]);
        let node = self.e.graph.producer(output);
        let Op::Reduce { body, .. } = &node.op else { unreachable!("a column sum is a reduction") };
        let (block, earlier_rows) = (self.e.indices.div(row, rows as i64), self.e.indices.rem(row, rows as i64));
        let [place, source] = [block, row].map(|major| self.e.indices.join(major, columns, column));
        let address = self.e.address(self.e.outputs[position], place);
        let stored = self.e.b.load(address, 1)[0];
        let earlier = ferrox_elementwise::from_storage(&mut self.e.b, self.e.graph.ty(output).element, stored);
        let (is_first, initial) = (self.e.holds(Within { index: earlier_rows, size: 1 }), self.e.initial_values(node));
        let total = self.e.select_all(is_first, &initial, &[earlier]);
        (place, self.e.accumulate(node, body, total, source)[0])
    }

    /// All the results of an update are outputs, in order.
    pub(super) fn scatter_outputs(&mut self, survey: &Survey) {
        let graph = self.e.graph;
        for first in survey.roles.iter().positions(|role| *role == Role::Scatter) {
            let node = graph.producer(graph.results()[first]);
            if graph.results()[first] == node.result() {
                let arrays = &self.e.outputs[first..first + node.results().len()];
                let targets = arrays.iter().map(|&array| Memory::dense(array, graph.ty(node.result()).count()));
                let lanes_may_collide = self.e.target.has_warps();
                self.e.scatter(node, self.rows[0], self.has_rows, &targets.collect_vec(), lanes_may_collide);
            }
        }
    }
}
