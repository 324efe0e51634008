//! The sums of the columns of a block's rows, on a GPU. Each lane keeps those of its own columns in registers. If the
//! block has several rows in hand, their sums meet in shared memory at the end.

use ferrox_ir::{Node, Op};
use ferrox_kernel_ir::{Array, Reg, Regs};
use itertools::Itertools;

use super::{Chunk, RowKernel};
use crate::emit::stores::Stores;
use crate::index::Index;
use crate::survey::{Role, Survey};

impl<'a> RowKernel<'_, 'a> {
    /// Each output that is a column sum in registers, with its reduction and the lane's chunks of it.
    fn column_sums(&mut self, survey: &Survey) -> Vec<(usize, &'a Node, usize, Vec<Chunk>)> {
        let graph = self.e.graph;
        let roles = if self.schedule.in_lockstep { &[][..] } else { &survey.roles };
        let sums = roles.iter().enumerate().filter_map(|(position, role)| {
            let Role::ColumnSums { columns, .. } = *role else { return None };
            Some((
                position,
                graph.producer(graph.results()[position]),
                columns,
                self.chunks(columns, Index::constant(0)),
            ))
        });
        sums.collect()
    }

    /// The initial values of each column of each column sum.
    pub(super) fn initial_column_sums(&mut self, survey: &Survey) -> Regs {
        let mut sums = Regs::new();
        for (_, node, _, chunks) in self.column_sums(survey) {
            let initial = self.e.initial_values(node);
            sums.extend(chunks.iter().flat_map(|chunk| &chunk.columns).flat_map(|_| initial.clone()));
        }
        sums
    }

    pub(super) fn add_to_column_sums(&mut self, survey: &Survey, sums: Regs) -> Regs {
        let (mut earlier, mut later) = (sums.into_iter(), Regs::new());
        for (_, node, columns, chunks) in self.column_sums(survey) {
            let Op::Reduce { body, .. } = &node.op else { unreachable!("a column sum is a reduction") };
            for &column in chunks.iter().flat_map(|chunk| &chunk.columns) {
                let source = self.e.indices.join(self.rows[0], columns, column);
                let total = earlier.by_ref().take(node.results().len()).collect();
                later.extend(self.e.accumulate(node, body, total, source));
            }
        }
        later
    }

    pub(super) fn store_column_sums(&mut self, survey: &Survey, [thread, block]: [Index; 2], sums: Regs) {
        let (mut rest, mut shared) = (&sums[..], Vec::new());
        for (position, node, columns, chunks) in self.column_sums(survey) {
            let results = node.results().len();
            let new_array = |result| {
                let storage = ferrox_elementwise::storage(self.e.graph.ty(result).element);
                self.e.b.shared(storage, (self.schedule.slots * columns) as u32)
            };
            let arrays = node.results().filter(|_| self.schedule.slots > 1).map(new_array).collect_vec();
            for chunk in chunks {
                let totals = rest.split_off(..chunk.columns.len() * results).expect("each column has its totals");
                if arrays.is_empty() {
                    self.store_totals(position, block, columns, &chunk, totals);
                }
                for (number, (result, &array)) in node.results().zip(&arrays).enumerate() {
                    let places = chunk.columns.iter().map(|&column| self.e.indices.join(self.slot, columns, column));
                    let elements = places.zip(totals[number..].iter().copied().step_by(results)).collect();
                    self.e.when(chunk.exists, |e| e.store_to(array, e.graph.ty(result).element, elements));
                }
            }
            shared.extend((!arrays.is_empty()).then_some((position, node, columns, arrays)));
        }
        if !shared.is_empty() {
            self.e.b.barrier();
        }
        for (position, node, columns, arrays) in shared {
            for first in (0..columns).step_by(self.schedule.threads()) {
                let (column, exists) = self.clamped(thread.plus(first as i64), columns);
                let totals = self.sum_slots(node, &arrays, columns, column);
                self.store_totals(
                    position,
                    block,
                    columns,
                    &Chunk { columns: vec![column], exists, position: column },
                    &totals,
                );
            }
        }
    }

    /// Combines what the slots have left in `arrays` for one of the `columns`, in their order.
    fn sum_slots(&mut self, node: &Node, arrays: &[Array], columns: usize, column: Index) -> Regs {
        let Op::Reduce { body, .. } = &node.op else { unreachable!("a column sum is a reduction") };
        let e = &mut *self.e;
        let of_slot = |slot: usize| {
            let read = |(result, &array)| {
                let address = e.address(array, column.plus((slot * columns) as i64));
                let stored = e.b.load(address, 1)[0];
                ferrox_elementwise::from_storage(&mut e.b, e.graph.ty(result).element, stored)
            };
            node.results().zip(arrays).map(read).collect::<Regs>()
        };
        let partials = (0..self.schedule.slots).map(of_slot).collect_vec();
        partials.into_iter().reduce(|total, partial| e.combine(body, &total, &partial)).expect("a block has a slot")
    }

    /// `totals` has all of the reduction's results for each column of the `chunk`, of which the output is one.
    fn store_totals(&mut self, position: usize, block: Index, columns: usize, chunk: &Chunk, totals: &[Reg]) {
        let result = self.e.graph.result_index(self.e.graph.results()[position]);
        let elements = chunk.columns.iter().zip(totals.chunks(totals.len() / chunk.columns.len()));
        let elements = elements.map(|(&column, total)| (self.e.indices.join(block, columns, column), total[result]));
        let outputs = vec![(position, elements.collect())];
        self.e.flush(Stores { condition: chunk.exists, outputs });
    }
}
