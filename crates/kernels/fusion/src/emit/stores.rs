//! Computes and stores the elements of outputs, in the ways that do not depend on the kind of kernel.

use ferrox_ir::{BinaryOp, Monoid, Node, Op, Value};
use ferrox_kernel_ir::{Binary, Comparison, Reg, Regs};
use itertools::Itertools;

use super::emitter::Emitter;
use super::loops::Loops;
use super::memory::Memory;
use crate::access::Within;
use crate::group::{SERIAL_UNROLL, in_place_targets};
use crate::index::Index;
use crate::survey::{Role, Survey, domain};

/// Elements that are computed and not yet stored.
pub(super) struct Stores {
    pub condition: Reg,
    /// The position of each output, with its elements.
    pub outputs: Vec<(usize, Vec<(Index, Reg)>)>,
}

impl Emitter<'_> {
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

    /// Where the element at `index` of an output's domain is stored, and its value.
    pub(super) fn output_element(&mut self, position: usize, index: Index) -> (Index, Reg) {
        let output = self.graph.results()[position];
        let node = self.graph.producer(output);
        match in_place_targets(self.graph, node) {
            [] => (index, self.element(output, index)),
            _ => (self.window_source(node, index), self.element(node.operands[1], index)),
        }
    }

    /// Takes the steps of one lane of an update, if it `exists`.
    pub(super) fn scatter(&mut self, node: &Node, lane: Index, exists: Reg, targets: &[Memory], may_collide: bool) {
        let graph = self.graph;
        let Op::Update(body) = &node.op else { unreachable!("only an update scatters") };
        let (offsets, values) = node.operands[node.results().len()..].split_first().expect("it has offsets");
        let (steps, size) = (graph.ty(*offsets).dims[1], graph.ty(node.result()).count());
        let atomic = Monoid::of(body).filter(|monoid| may_collide && steps == 1 && monoid.is_atomic()).map(atomic_op);
        let apply = |emitter: &mut Self, (offset, new): (Reg, Regs)| {
            let inside = emitter.b.compare_with(Comparison::LtUnsigned, offset, size as i64);
            let (applies, offset) = (emitter.b.and(exists, inside), emitter.bind(offset, size));
            let place = |(result, target): (Value, &Memory)| {
                let place = emitter.locate(target, offset);
                (graph.ty(result).element, emitter.address(target.array, place))
            };
            let places = node.results().zip(targets).map(place).collect_vec();
            emitter.b.when(applies, |b| {
                if let Some(op) = atomic {
                    return b.atomic(op, places[0].1, new[0]);
                }
                let stored = places.iter().map(|&(element, address)| (element, b.load(address, 1)[0])).collect_vec();
                let old =
                    stored.into_iter().map(|(element, stored)| ferrox_elementwise::from_storage(b, element, stored));
                let arguments = old.chain(new).collect_vec();
                for (&(element, address), value) in places.iter().zip(ferrox_elementwise::apply(b, body, &arguments)) {
                    let stored = ferrox_elementwise::to_storage(b, element, value);
                    b.store(address, &[stored]);
                }
            });
        };
        // Each step waits for the last one's store. On a GPU, the loads of several steps' updates need not.
        let together = if self.target.has_warps() { SERIAL_UNROLL.min(steps) } else { 1 };
        let take = |emitter: &mut Self, first: Index, count: usize| {
            let first = emitter.indices.join(lane, steps, first);
            let read = |index| (emitter.element(*offsets, index), emitter.all_elements(values, index));
            let updates = (0..count as i64).map(|step| first.plus(step)).map(read).collect_vec();
            updates.into_iter().for_each(|update| apply(emitter, update));
        };
        self.repeat(steps / together, Regs::new(), |emitter, nothing, trip| {
            let first = emitter.indices.join(trip, together, Index::constant(0));
            take(emitter, first, together);
            nothing
        });
        take(self, Index::constant((steps - steps % together) as i64), steps % together);
    }
}

fn atomic_op(Monoid { op, element }: Monoid) -> Binary {
    match (op, element.is_signed()) {
        (BinaryOp::Add, _) => Binary::Add,
        (BinaryOp::And, _) => Binary::And,
        (BinaryOp::Or, _) => Binary::Or,
        (BinaryOp::Xor, _) => Binary::Xor,
        (BinaryOp::Min, true) => Binary::Min,
        (BinaryOp::Max, true) => Binary::Max,
        (BinaryOp::Min, false) => Binary::MinUnsigned,
        (BinaryOp::Max, false) => Binary::MaxUnsigned,
        _ => unreachable!("{op:?} is not atomic"),
    }
}
