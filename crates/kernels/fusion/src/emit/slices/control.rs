//! Regions, loops and branches inside a slice.

use ferrox_ir::{Graph, Node, NodeId, Op, Value};
use ferrox_kernel_ir::{Binary, Comparison, Reg, Type, Unary, Variable};
use itertools::Itertools;

use super::values::Region;
use super::{IN_REGISTERS, MOST_CODE, Obstacle, Slices, is_updated_in_place, updated_by_case};
use crate::emit::memory::{Memory, Place};
use crate::index::Index;

/// Where a region leaves one of its results.
pub(super) enum Destination {
    Variables(Vec<Variable>),
    Memory(Memory),
}

impl<'a> Slices<'a> {
    /// An argument may be overwritten only if it lies in one of the destinations.
    pub(super) fn region(
        &mut self,
        graph: &'a Graph,
        arguments: Vec<Place>,
        destinations: &[Destination],
    ) -> Result<(), Obstacle> {
        let outside = self.e.enter(graph, arguments);
        let owned = destinations
            .iter()
            .filter_map(|to| if let Destination::Memory(memory) = to { Some(memory.array) } else { None });
        let mut region = Region::new(graph, owned.collect());
        for (id, node) in graph.nodes().filter(|(id, _)| region.is_stored(*id)).collect_vec() {
            let places = if node.op.is_control_flow() {
                self.control_flow(&mut region, id, node)?
            } else {
                self.store(&mut region, id, node)?
            };
            self.e.places.extend(node.results().zip(places));
            self.release_after(&mut region, id, node);
            if self.e.b.register_count() > MOST_CODE {
                return Err("its kernel would be too long");
            }
        }
        self.deliver(graph.results(), destinations)?;
        self.release_all(region);
        self.e.leave(outside);
        Ok(())
    }

    fn control_flow(&mut self, region: &mut Region, id: NodeId, node: &'a Node) -> Result<Vec<Place>, Obstacle> {
        let mut destinations = Vec::new();
        for (position, result) in node.results().enumerate() {
            let updated = match &node.op {
                Op::While { body, .. } | Op::Repeat { body, .. } => {
                    is_updated_in_place(body, position, position).then_some(position)
                }
                op => updated_by_case(op, position),
            };
            destinations.push(match updated.and_then(|operand| self.spent(region, id, node.operands[operand])) {
                Some(memory) => Destination::Memory(memory),
                None => self.destination(region, result)?,
            });
        }
        let carries = if matches!(node.op, Op::Case(_)) { 0 } else { destinations.len() };
        self.deliver(&node.operands[..carries], &destinations[..carries])?;
        let others = node.operands[carries..].iter().map(|&operand| self.place(operand)).collect_vec();
        self.synchronize();

        match &node.op {
            Op::Case(branches) => {
                let index = self.e.element(node.operands[0], Index::constant(0));
                let index = self.e.b.binary_with(Binary::MinUnsigned, index, branches.len() as i64 - 1);
                for (branch, number) in branches.iter().zip(0..) {
                    let is_taken = self.e.b.compare_with(Comparison::Eq, index, number);
                    self.e.b.begin_if();
                    self.region(branch, others[1..].to_vec(), &destinations)?;
                    self.synchronize();
                    self.e.b.end_if(is_taken);
                }
            }
            Op::Repeat { count, body } => {
                let ty = if *count > i32::MAX as u64 { Type::I64 } else { Type::I32 };
                let (start, end) = (self.e.b.int(ty, 0), self.e.b.int(ty, (*count).min(i64::MAX as u64) as i64));
                let (counter, _) = self.e.b.begin_range(start, end);
                let state = self.contents(&destinations).into_iter().chain(others).collect();
                self.region(body, state, &destinations)?;
                self.synchronize();
                self.e.b.end_range(counter, 1);
            }
            Op::While { condition, body } => {
                self.e.b.begin_loop();
                let state = self.contents(&destinations).into_iter().chain(others).collect_vec();
                let goes_on = self.e.b.truth(false);
                let goes_on = self.e.b.variable(goes_on);
                self.region(condition, state.clone(), &[Destination::Variables(vec![goes_on])])?;
                let goes_on = self.e.b.get(goes_on);
                let stops = self.e.b.unary(Unary::Not, goes_on);
                self.synchronize();
                self.e.b.break_if(stops);
                self.region(body, state, &destinations)?;
                self.synchronize();
                self.e.b.end_loop();
            }
            op => unreachable!("{} is not control flow", op.name()),
        }
        Ok(self.contents(&destinations))
    }

    fn destination(&mut self, region: &mut Region, like: Value) -> Result<Destination, Obstacle> {
        let ty = self.e.graph.ty(like);
        if !self.is_replicated(like) {
            return self.fresh(region, like).map(Destination::Memory);
        }
        let zero = ferrox_elementwise::constant(&mut self.e.b, ty.element, 0);
        Ok(Destination::Variables((0..ty.count()).map(|_| self.e.b.variable(zero)).collect()))
    }

    fn contents(&mut self, destinations: &[Destination]) -> Vec<Place> {
        let contents = |destination: &Destination| match destination {
            Destination::Variables(variables) => {
                Place::Registers(variables.iter().map(|&variable| self.e.b.get(variable)).collect())
            }
            Destination::Memory(memory) => Place::Memory(memory.clone()),
        };
        destinations.iter().map(contents).collect()
    }

    /// Reads all of `values` before it writes any, because they may be computed from what the destinations hold.
    fn deliver(&mut self, values: &[Value], destinations: &[Destination]) -> Result<(), Obstacle> {
        let is_there = |slices: &Self, value: Value, memory: &Memory| {
            slices.memory_of(value).is_some_and(|at| at.array == memory.array)
        };
        let moves = values
            .iter()
            .copied()
            .zip(destinations)
            .filter(|(value, to)| !matches!(to, Destination::Memory(memory) if is_there(self, *value, memory)));
        let moves = moves.collect_vec();
        self.before_reading(&moves.iter().map(|(value, _)| *value).collect_vec())?;
        let (mut assignments, mut stores) = (Vec::<(Variable, Reg)>::new(), Vec::new());
        for (value, destination) in moves {
            let ty = self.e.graph.ty(value);
            match destination {
                Destination::Variables(variables) => {
                    assignments.extend(
                        variables
                            .iter()
                            .zip(0..)
                            .map(|(&variable, at)| (variable, self.e.element(value, Index::constant(at)))),
                    );
                }
                Destination::Memory(_) if ty.count() > IN_REGISTERS * self.threads => {
                    return Err("its state is too large");
                }
                Destination::Memory(memory) => {
                    for turn in 0..ty.count().div_ceil(self.threads) {
                        let (index, exists) = self.share_of(ty.count(), Index::constant(turn as i64));
                        stores.push((memory, ty.element, index, self.e.element(value, index), exists));
                    }
                }
            }
        }
        self.before_writing(&stores.iter().map(|store| store.0.array).collect_vec());
        assignments.into_iter().for_each(|(variable, value)| self.e.b.set(variable, value));
        stores
            .into_iter()
            .for_each(|(memory, element, index, value, exists)| self.write(memory, element, index, value, exists));
        Ok(())
    }
}
