//! The value of any element of any node, computed on demand and at most once in a scope.

use ferrox_ir::{BinaryOp, ElementType, Graph, Monoid, Node, NodeId, Op, Value};
use ferrox_kernel_ir::{Binary, Comparison, Reg, Regs, Type};
use itertools::iproduct;
use num_integer::Integer;
use smallvec::{SmallVec, smallvec};

use super::emitter::Emitter;
use super::loops::Loops;
use super::memory::Place;
use crate::access::{Choice, Within};
use crate::group::{MOST_SELECTED, SEGMENT_COLUMNS, SERIAL_UNROLL, reduced_extent, searches_pieces, strip_reshapes};
use crate::index::Index;

impl Emitter<'_> {
    pub(super) fn element(&mut self, value: Value, index: Index) -> Reg {
        if let Some(&reg) = self.elements.get(&(value, index)).filter(|&&reg| self.b.is_visible(reg)) {
            return reg;
        }
        let (graph, node) = (self.graph, self.graph.producer(value));
        let reg = match &node.op {
            _ if self.places.contains_key(&value) => match self.places[&value].clone() {
                Place::Memory(memory) => return self.load(value, &memory, index),
                Place::Registers(elements) => self.pick(index, |position| smallvec![elements[position]])[0],
                Place::Tile { array, axes } => self.load_from_tile(value, array, &axes, index),
                Place::Spread { lines, own, elements } => {
                    let (line, position) = lines.locate(&mut self.indices, index);
                    self.is_misplaced |= line != own;
                    self.pick(position, |position| smallvec![elements[position]])[0]
                }
            },
            Op::Constant(literal) => {
                ferrox_elementwise::constant(&mut self.b, literal.ty().element, literal.bits_at(0) as u64)
            }
            Op::Iota { ty, axis } => {
                let coordinate = self.indices.coordinate(index, &ty.dims, *axis);
                let from = if self.index_type == Type::I32 { ElementType::I32 } else { ElementType::I64 };
                let reg = self.register(coordinate);
                if from == ty.element {
                    reg
                } else {
                    ferrox_elementwise::lower(&mut self.b, &Op::Convert(ty.element), &[(from, reg)])
                }
            }
            Op::DynamicSlice(_) | Op::Gather { .. } => {
                let source = self.window_source(node, index);
                self.element(node.operands[0], source)
            }
            Op::Pad(_) | Op::Concatenate(_) | Op::DynamicUpdateSlice => {
                let starts =
                    if node.op == Op::DynamicUpdateSlice { self.all_starts(node, index) } else { SmallVec::new() };
                let choices = self.indices.choices(graph, node, index, &starts);
                if searches_pieces(graph, node, choices.len()) { self.bisect(&choices) } else { self.choose(&choices) }
            }
            Op::Reduce { body, .. } => {
                let results = self.reduction(graph.producer_id(value), body, index);
                self.elements.extend(node.results().zip(&results).map(|(result, &reg)| ((result, index), reg)));
                results[graph.result_index(value)]
            }
            Op::SegmentedReduce(body) => {
                self.segmented_reduction(node, body, index);
                return self.elements[&(value, index)];
            }
            Op::Dft(_) => {
                self.transformed(graph.producer_id(value), index);
                return self.elements[&(value, index)];
            }
            Op::Dot(_) | Op::RaggedDot(_) => self.matmul_element(value, index),
            op if op.is_view() => {
                let source = self.indices.view_source(graph, node, index);
                self.element(node.operands[0], source)
            }
            op => {
                let operands: SmallVec<[_; 3]> =
                    node.operands.iter().map(|&v| (graph.ty(v).element, self.element(v, index))).collect();
                ferrox_elementwise::lower(&mut self.b, op, &operands)
            }
        };
        self.elements.insert((value, index), reg);
        reg
    }

    pub(super) fn all_elements(&mut self, values: &[Value], index: Index) -> Regs {
        values.iter().map(|&value| self.element(value, index)).collect()
    }

    pub(super) fn window_source(&mut self, node: &Node, index: Index) -> Index {
        let starts = self.all_starts(node, index);
        self.indices.window_source(self.graph, node, index, &starts)
    }

    fn all_starts(&mut self, node: &Node, index: Index) -> SmallVec<[Index; 4]> {
        self.indices.starts(self.graph, node, index).into_iter().map(|start| self.start(start)).collect()
    }

    fn choose(&mut self, choices: &[Choice]) -> Reg {
        let (last, others) = choices.split_last().expect("there is always a last choice");
        let mut result = self.element(last.value, last.index);
        let variable = (choices.len() > MOST_SELECTED).then(|| self.b.variable(result));
        for choice in others.iter().rev() {
            let chosen = self.all_hold(&choice.conditions);
            if let Some(variable) = variable {
                self.b.begin_if();
                let element = self.element(choice.value, choice.index);
                self.b.set(variable, element);
                self.b.end_if(chosen);
            } else {
                let element = self.element(choice.value, choice.index);
                result = self.b.select(chosen, element, result);
            }
        }
        variable.map_or(result, |variable| self.b.get(variable))
    }

    /// Finds the piece of a concatenation by a binary search. Each but the last holds at a range of one coordinate.
    fn bisect(&mut self, pieces: &[Choice]) -> Reg {
        let (front, back) = pieces.split_at(pieces.len() / 2);
        let Some(last_in_front) = front.last() else { return self.element(back[0].value, back[0].index) };
        let Within { index: position, size } = last_in_front.conditions[0];
        let least = self.indices.range(position).0;
        let is_in_front = self.holds(Within { index: position.plus(-least), size: (size as i64 - least) as usize });
        let zero = ferrox_elementwise::constant(&mut self.b, self.graph.ty(back[0].value).element, 0);
        let element = self.b.variable(zero);
        self.b.begin_if();
        let found = self.bisect(front);
        self.b.set(element, found);
        let then = self.b.begin_else();
        let found = self.bisect(back);
        self.b.set(element, found);
        self.b.end_else(is_in_front, then);
        self.b.get(element)
    }

    fn reduction(&mut self, id: NodeId, body: &Graph, index: Index) -> Regs {
        if let Some(in_row) = self.provided.reductions.get(&id).map(|rows| rows[self.provided.row].clone()) {
            let offset = self.indices.rem(index, in_row.len() as i64);
            return self.pick(offset, |position| in_row[position].clone());
        }
        let (graph, node) = (self.graph, self.graph.node(id));
        let extent = reduced_extent(graph, node);
        let accumulate = |emitter: &mut Self, total: Regs, position: Index| {
            let source = emitter.indices.reduction_source(graph, node, index, position);
            emitter.accumulate(node, body, total, source)
        };
        let (total, done) = if extent > self.unrolled {
            let (start, end, initial) =
                (self.integer(0), self.integer(extent / SERIAL_UNROLL), self.initial_values(node));
            let total = self.carrying_loop(start, end, extent / SERIAL_UNROLL, initial, |emitter, total, trip| {
                let first = emitter.indices.join(trip, SERIAL_UNROLL, Index::constant(0));
                (0..SERIAL_UNROLL as i64).fold(total, |total, offset| accumulate(emitter, total, first.plus(offset)))
            });
            (total, extent - extent % SERIAL_UNROLL)
        } else if Monoid::of(body).is_some() {
            // A monoid's initial value is its identity, which the first element makes unnecessary.
            let source = self.indices.reduction_source(graph, node, index, Index::constant(0));
            (self.all_elements(&node.operands[..1], source), 1)
        } else {
            (self.initial_values(node), 0)
        };
        (done..extent).fold(total, |total, position| accumulate(self, total, Index::constant(position as i64)))
    }

    /// The registers at `index` of a table of them.
    fn pick(&mut self, index: Index, table: impl Fn(usize) -> Regs) -> Regs {
        // A row that is chosen at run time gives each column an index that moves in steps.
        let ((least, greatest), step) = (self.indices.range(index), self.indices.step(index).max(1));
        let (first, index) = (least + (index.constant - least).rem_euclid(step), self.register(index));
        (first..=greatest).step_by(step as usize).skip(1).fold(table(first as usize), |earlier, position| {
            let is_this = self.b.compare_with(Comparison::Eq, index, position);
            self.select_all(is_this, &table(position as usize), &earlier)
        })
    }

    /// Computes and remembers the elements at `index`, and at the neighbours that the thread will want next.
    fn segmented_reduction(&mut self, node: &Node, body: &Graph, index: Index) {
        let count = node.results().len();
        let (dims, length) = (&self.graph.ty(node.result()).dims, self.graph.ty(node.operands[count]).dims[0]);
        let wanted = self.run_length.min(SEGMENT_COLUMNS);
        let together = wanted.gcd(&dims[1]).gcd(&(self.indices.step(index) as usize)) as i64;
        let first = index.plus(-index.constant.rem_euclid(together));
        let coordinates = self.indices.coordinates(first, dims);
        let initial =
            (0..together).flat_map(|offset| self.all_elements(&node.operands[..count], first.plus(offset))).collect();
        let [start, end] = [0, 1].map(|bound| {
            let bound = self.element(node.operands[2 * count + bound], coordinates[0]);
            let bound = self.b.convert(bound, self.index_type, true);
            self.b.binary_with(Binary::MinUnsigned, bound, length as i64)
        });

        let unroll = if self.target.has_warps() && length > 2 * dims[0] { SERIAL_UNROLL } else { 1 };
        let (zero, rows, last) = (self.integer(0), self.b.sub(end, start), self.b.binary_with(Binary::Sub, end, 1));
        let trips = self.b.binary_with(Binary::Add, rows, unroll as i64 - 1);
        let trips = self.b.binary_with(Binary::ShiftRight, trips, unroll.ilog2().into());
        // No trip is special, so the variable's range must never be a single value.
        let totals = self.carrying_loop(zero, trips, length + 1, initial, |emitter, totals, trip| {
            (0..unroll as i64).fold(totals, |totals, step| {
                let offset = emitter.indices.join(trip, unroll, Index::constant(step));
                let offset = emitter.register(offset);
                let row = emitter.b.add(start, offset);
                let exists =
                    if step == 0 { emitter.b.truth(true) } else { emitter.b.compare(Comparison::Lt, row, end) };
                let row = if step == 0 { row } else { emitter.b.min(row, last) };
                let row = emitter.bind(row, length);
                let source = emitter.indices.join(row, dims[1], coordinates[1]);
                let next = |(total, offset): (&[Reg], i64)| {
                    let elements = emitter.all_elements(&node.operands[count..2 * count], source.plus(offset));
                    let combined = emitter.combine(body, total, &elements);
                    emitter.select_all(exists, &combined, total)
                };
                totals.chunks(count).zip(0..).flat_map(next).collect()
            })
        });
        let places = iproduct!(0..together, node.results()).map(|(offset, result)| (result, first.plus(offset)));
        self.elements.extend(places.zip(totals));
    }

    pub(super) fn initial_values(&mut self, reduction: &Node) -> Regs {
        self.all_elements(&reduction.operands[reduction.results().len()..], Index::constant(0))
    }

    /// Combines a reduction's inputs at `source` into `total`. A sum of products uses fused multiply-adds.
    pub(super) fn accumulate(&mut self, reduction: &Node, body: &Graph, total: Regs, source: Index) -> Regs {
        let inputs = &reduction.operands[..reduction.results().len()];
        let summand = strip_reshapes(self.graph, inputs[0]);
        let multiply = self.graph.producer(summand);
        if multiply.op == Op::Binary(BinaryOp::Mul)
            && !self.places.contains_key(&summand)
            && let Some(Monoid { op: BinaryOp::Add, element: ElementType::F32 | ElementType::F64 }) = Monoid::of(body)
        {
            let factors = self.all_elements(&multiply.operands, source);
            return [self.b.fma(factors[0], factors[1], total[0])].into_iter().collect();
        }
        let elements = self.all_elements(inputs, source);
        self.combine(body, &total, &elements)
    }

    pub(super) fn combine(&mut self, body: &Graph, earlier: &[Reg], later: &[Reg]) -> Regs {
        ferrox_elementwise::apply(&mut self.b, body, &[earlier, later].concat())
    }

    pub(super) fn select_all(&mut self, condition: Reg, on_true: &[Reg], on_false: &[Reg]) -> Regs {
        on_true.iter().zip(on_false).map(|(&a, &b)| self.b.select(condition, a, b)).collect()
    }
}
