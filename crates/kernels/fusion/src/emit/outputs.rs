//! Computes and stores each output, as its role says. Within a role, all loads come before the stores.

use ferrox_ir::{Node, Op, Value};
use ferrox_kernel_ir::{Comparison, Reg, Regs};
use itertools::{Itertools, iproduct};

use super::Emitter;
use super::memory::Memory;
use super::threads::Chunk;
use crate::access::Within;
use crate::group::in_place_targets;
use crate::index::Index;
use crate::survey::{Role, Survey, domain};

/// Elements that are computed and not yet stored.
pub(super) struct Stores {
    pub condition: Reg,
    /// The position of each output, with its elements.
    pub outputs: Vec<(usize, Vec<(Index, Reg)>)>,
}

impl<'a> Emitter<'a> {
    pub(super) fn flush(&mut self, Stores { condition, outputs }: Stores) {
        if !outputs.is_empty() {
            self.when(condition, |emitter| {
                outputs.into_iter().for_each(|(position, elements)| emitter.store(position, elements))
            });
        }
    }

    pub(super) fn when(&mut self, condition: Reg, then: impl FnOnce(&mut Self)) {
        if self.b.constant_bits(condition) == Some(1) {
            return then(self);
        }
        self.b.begin_if();
        then(self);
        self.b.end_if(condition);
    }

    /// A thread takes one element of each.
    pub(super) fn short_outputs(&mut self, survey: &Survey, thread: Index) -> Vec<Stores> {
        let compute = |position: usize| {
            let size = domain(self.graph, self.graph.results()[position]);
            let index = self.indices.confine(thread, size);
            let elements = vec![self.output_element(position, index)];
            Stores { condition: self.holds(Within { index: thread, size }), outputs: vec![(position, elements)] }
        };
        survey.roles.iter().positions(|role| *role == Role::Short).map(compute).collect()
    }

    pub(super) fn store_short_outputs_in_first_block(&mut self, survey: &Survey, thread: Index, block: Index) {
        if survey.roles.contains(&Role::Short) {
            let is_first = self.holds(Within { index: block, size: 1 });
            self.b.begin_if();
            self.short_outputs(survey, thread).into_iter().for_each(|stores| self.flush(stores));
            self.b.end_if(is_first);
        }
    }

    pub(super) fn narrow_outputs(&mut self, survey: &Survey) -> Stores {
        let mut outputs = Vec::new();
        for (position, role) in survey.roles.iter().enumerate() {
            let Role::Narrow(count) = *role else { continue };
            let elements = iproduct!(0..self.rows.len(), 0..count as i64).map(|(row, offset)| {
                self.current_row = row;
                let index = self.indices.join(self.rows[row], count, Index::constant(offset));
                self.output_element(position, index)
            });
            outputs.push((position, elements.collect()));
        }
        let is_first = self.holds(Within { index: self.lane, size: 1 });
        Stores { condition: self.b.and(self.has_rows, is_first), outputs }
    }

    pub(super) fn wide_outputs(&mut self, survey: &Survey) {
        let wide = |(position, role): (usize, &Role)| match *role {
            Role::Wide(extent, order) => Some((extent, order, position)),
            Role::ColumnSums { columns, .. } if self.schedule.in_lockstep => Some((columns, None, position)),
            _ => None,
        };
        let outputs = survey.roles.iter().enumerate().filter_map(wide).sorted().collect_vec();
        for same_extent in outputs.chunk_by(|a, b| a.0 == b.0) {
            let compute = |emitter: &mut Self, chunk: &Chunk| {
                let outputs = same_extent.iter().map(|&(extent, order, position)| {
                    let elements = iproduct!(0..emitter.rows.len(), &chunk.columns).map(|(row, &column)| {
                        emitter.current_row = row;
                        if let Role::ColumnSums { rows, .. } = survey.roles[position] {
                            return emitter.running_sum(position, rows, extent, column);
                        }
                        let (graph, row) = (emitter.graph, emitter.rows[row]);
                        let index = match order {
                            Some(reduction) => {
                                emitter.indices.reduction_source(graph, graph.node(reduction), row, column)
                            }
                            None => emitter.indices.join(row, extent, column),
                        };
                        emitter.output_element(position, index)
                    });
                    (position, elements.collect())
                });
                Stores { outputs: outputs.collect(), condition: emitter.b.and(emitter.has_rows, chunk.exists) }
            };
            self.over_columns(same_extent[0].0, Regs::new(), |emitter, nothing, chunks| {
                let stores = chunks.iter().map(|chunk| compute(emitter, chunk)).collect_vec();
                stores.into_iter().for_each(|stores| emitter.flush(stores));
                nothing
            });
        }
    }

    /// Where the element at `index` of an output's domain is stored, and its value.
    pub(super) fn output_element(&mut self, position: usize, index: Index) -> (Index, Reg) {
        let output = self.graph.results()[position];
        let node = self.graph.producer(output);
        match in_place_targets(self.graph, node) {
            [] => (index, self.element(output, index)),
            _ => (self.window_source(node, index), self.element(node.operands[1], index)),
        }
    }

    /// A CPU has no registers for a row of column sums, and adds to them where they will end up.
    fn running_sum(&mut self, position: usize, rows: usize, columns: usize, column: Index) -> (Index, Reg) {
        let (output, row) = (self.graph.results()[position], self.rows[0]);
        let node = self.graph.producer(output);
        let Op::Reduce { body, .. } = &node.op else { unreachable!("a column sum is a reduction") };
        let (block, earlier_rows) = (self.indices.div(row, rows as i64), self.indices.rem(row, rows as i64));
        let [place, source] = [block, row].map(|major| self.indices.join(major, columns, column));
        let address = self.address(self.outputs[position], place);
        let stored = self.b.load(address, 1)[0];
        let earlier = ferrox_elementwise::from_storage(&mut self.b, self.graph.ty(output).element, stored);
        let (is_first, initial) = (self.holds(Within { index: earlier_rows, size: 1 }), self.initial_values(node));
        let total = self.select_all(is_first, &initial, &[earlier]);
        (place, self.accumulate(node, body, total, source)[0])
    }

    /// Each output that is a column sum in registers, with its reduction and the lane's chunks of it.
    fn column_sums(&mut self, survey: &Survey) -> Vec<(usize, &'a Node, usize, Vec<Chunk>)> {
        let graph = self.graph;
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
            let initial = self.initial_values(node);
            sums.extend(chunks.iter().flat_map(|chunk| &chunk.columns).flat_map(|_| initial.clone()));
        }
        sums
    }

    pub(super) fn add_to_column_sums(&mut self, survey: &Survey, sums: Regs) -> Regs {
        let (mut earlier, mut later) = (sums.into_iter(), Regs::new());
        for (_, node, columns, chunks) in self.column_sums(survey) {
            let Op::Reduce { body, .. } = &node.op else { unreachable!("a column sum is a reduction") };
            for &column in chunks.iter().flat_map(|chunk| &chunk.columns) {
                let source = self.indices.join(self.rows[0], columns, column);
                let total = earlier.by_ref().take(node.results().len()).collect();
                later.extend(self.accumulate(node, body, total, source));
            }
        }
        later
    }

    pub(super) fn store_column_sums(&mut self, survey: &Survey, block: Index, sums: Regs) {
        let mut sums = sums.into_iter();
        for (position, node, columns, chunks) in self.column_sums(survey) {
            let result = self.graph.result_index(self.graph.results()[position]);
            for chunk in chunks {
                let elements = chunk.columns.iter().map(|&column| {
                    let total: Regs = sums.by_ref().take(node.results().len()).collect();
                    (self.indices.join(block, columns, column), total[result])
                });
                let outputs = vec![(position, elements.collect())];
                self.flush(Stores { condition: chunk.exists, outputs });
            }
        }
    }

    /// An update is alone in its kernel, and all of its results are outputs, in order.
    pub(super) fn scatter_outputs(&mut self, survey: &Survey) {
        if survey.roles[0] == Role::Scatter {
            let node = self.graph.producer(self.graph.results()[0]);
            let targets = self.outputs.iter().map(|&array| Memory::dense(array, self.graph.ty(node.result()).count()));
            self.scatter(node, self.rows[0], self.has_rows, &targets.collect_vec());
        }
    }

    /// Takes the steps of one lane of an update, if it `exists`.
    pub(super) fn scatter(&mut self, node: &Node, lane: Index, exists: Reg, targets: &[Memory]) {
        let graph = self.graph;
        let Op::Update(body) = &node.op else { unreachable!("only an update scatters") };
        let (offsets, values) = node.operands[node.results().len()..].split_first().expect("it has offsets");
        let (steps, size) = (graph.ty(*offsets).dims[1], graph.ty(node.result()).count());
        let step = |emitter: &mut Self, nothing: Regs, step: Index| {
            let index = emitter.indices.join(lane, steps, step);
            let (offset, new) = (emitter.element(*offsets, index), emitter.all_elements(values, index));
            let inside = emitter.b.compare_with(Comparison::LtUnsigned, offset, size as i64);
            let (applies, offset) = (emitter.b.and(exists, inside), emitter.bind(offset, size));
            let place = |(result, target): (Value, &Memory)| {
                let place = emitter.locate(target, offset);
                (graph.ty(result).element, emitter.address(target.array, place))
            };
            let places = node.results().zip(targets).map(place).collect_vec();
            emitter.b.when(applies, |b| {
                let stored = places.iter().map(|&(element, address)| (element, b.load(address, 1)[0])).collect_vec();
                let old =
                    stored.into_iter().map(|(element, stored)| ferrox_elementwise::from_storage(b, element, stored));
                let arguments = old.chain(new).collect_vec();
                for (&(element, address), value) in places.iter().zip(ferrox_elementwise::apply(b, body, &arguments)) {
                    let stored = ferrox_elementwise::to_storage(b, element, value);
                    b.store(address, &[stored]);
                }
            });
            nothing
        };
        self.repeat(steps, Regs::new(), step);
    }
}
