//! Regions, loops and branches inside a slice.

use cranelift_entity::EntitySet;
use ferrox_ir::{Graph, Node, NodeId, Op, Value};
use ferrox_kernel_ir::{Array, Binary, Comparison, Reg, Type, Unary, Variable};
use itertools::Itertools;

use super::spread::{MOST_LINE_WORDS, spread_carries};
use super::values::Region;
use super::{IN_REGISTERS, Obstacle, Slices, is_log, is_updated_in_place, updated_by_case, window_writes};
use crate::emit::memory::{Lines, Memory, Place};
use crate::index::Index;

/// Where a region leaves one of its results.
#[derive(Clone)]
pub(super) enum Destination {
    Variables(Vec<Variable>),
    /// The variables of the thread's own line.
    Spread(Lines, Vec<Variable>),
    Memory(Memory),
}

impl Destination {
    fn memory(&self) -> Option<&Memory> {
        if let Self::Memory(memory) = self { Some(memory) } else { None }
    }
}

impl<'a> Slices<'a> {
    /// An argument may be overwritten only if it lies in one of the destinations.
    pub(super) fn region(
        &mut self,
        graph: &'a Graph,
        arguments: Vec<Place>,
        destinations: &[Destination],
    ) -> Result<(), Obstacle> {
        let is_outermost = std::ptr::eq(graph, self.e.graph);
        let is_spread = arguments.iter().any(|place| matches!(place, Place::Spread { .. }));
        let is_global_log = |&carry: &usize| match (destinations[carry].memory(), arguments.get(carry)) {
            (Some(to @ Memory { array: Array::Global(_), .. }), Some(Place::Memory(from))) => {
                to.array == from.array && is_log(graph, carry)
            }
            _ => false,
        };
        let mut logs = EntitySet::new();
        logs.extend((0..destinations.len()).filter(is_global_log).flat_map(|carry| window_writes(graph, carry)));
        let owned = destinations.iter().filter_map(|to| Some(to.memory()?.array)).collect();
        let mut region = Region::new(graph, owned, if is_spread { MOST_LINE_WORDS } else { IN_REGISTERS }, logs);
        let outside = self.e.enter(graph, arguments);
        if is_outermost {
            self.stage_matrices(&mut region)?;
        }
        for (id, node) in graph.nodes().filter(|(id, _)| region.is_stored(*id)).collect_vec() {
            let places = if node.op.is_control_flow() {
                let outputs = if is_outermost { destinations } else { &[] };
                self.control_flow(&mut region, id, node, outputs)?
            } else {
                self.store(&mut region, id, node)?
            };
            self.e.places.extend(node.results().zip(places));
            self.release_after(&mut region, id, node);
            if self.e.b.register_count() > self.most_code {
                return Err("its kernel would be too long");
            }
        }
        self.deliver(&mut region, graph.results(), destinations)?;
        self.release_all(region);
        self.e.leave(outside);
        Ok(())
    }

    /// `outputs` are those of the kernel, if the node is not inside another.
    fn control_flow(
        &mut self,
        region: &mut Region,
        id: NodeId,
        node: &'a Node,
        outputs: &[Destination],
    ) -> Result<Vec<Place>, Obstacle> {
        let (carries, ways) = match node.op.regions().last() {
            Some(body) if node.op.is_loop() && self.has_warps() => spread_carries(body, self.threads),
            _ => Default::default(),
        };
        let attempts = ways.into_iter().filter_map(|lines| {
            let (mut slices, mut region) = (self.clone(), region.clone());
            slices.e.unrolled = lines.length;
            let places = slices.with_carries(&mut region, id, node, outputs, Some((&carries, lines))).ok()?;
            slices.e.unrolled = self.e.unrolled;
            (!slices.e.is_misplaced).then_some((slices, region, places))
        });
        let Some(best) = attempts.min_by_key(|(slices, ..)| slices.e.b.register_count()) else {
            return self.with_carries(region, id, node, outputs, None);
        };
        let places;
        (*self, *region, places) = best;
        Ok(places)
    }

    /// Finds a place for each carry or result, and runs the node. `spread` names the carries that are held as lines.
    fn with_carries(
        &mut self,
        region: &mut Region,
        id: NodeId,
        node: &'a Node,
        outputs: &[Destination],
        spread: Option<(&[usize], Lines)>,
    ) -> Result<Vec<Place>, Obstacle> {
        let (graph, mut destinations) = (self.e.graph, Vec::new());
        let uses = (!outputs.is_empty()).then(|| graph.use_counts());
        for (position, result) in node.results().enumerate() {
            let (updated, is_logged) = match &node.op {
                Op::While { body, .. } | Op::Repeat { body, .. } => {
                    let is_logged = is_log(body, position);
                    ((is_logged || is_updated_in_place(body, position, position)).then_some(position), is_logged)
                }
                op => (updated_by_case(op, position), false),
            };
            let output = graph.results().iter().zip(outputs).find(|(value, _)| **value == result).map(|(_, to)| to);
            let output =
                output.filter(|to| is_logged && to.memory().is_some_and(|memory| !self.is_common(memory.array)));
            destinations.push(
                match (updated.and_then(|operand| self.spent(region, id, node.operands[operand])), spread) {
                    (Some(memory @ Memory { array: Array::Global(_), .. }), _) => Destination::Memory(memory),
                    (_, Some((carries, lines))) if carries.contains(&position) => {
                        Destination::Spread(lines, self.variables(result, lines.length))
                    }
                    (Some(memory), _) => Destination::Memory(memory),
                    _ if let Some(output) = output.filter(|_| uses.as_ref().is_some_and(|uses| uses[result] == 1)) => {
                        output.clone()
                    }
                    _ => self.destination(region, result)?,
                },
            );
        }
        self.run(region, node, &destinations)?;
        let mut places = self.contents(&destinations);
        for ((result, &initial), place) in node.results().zip(&node.operands).zip(&mut places) {
            if let Place::Spread { lines, .. } = *place {
                let home = self.spent(region, id, initial).map_or_else(|| self.fresh(region, result), Ok)?;
                self.e.places.insert(result, std::mem::replace(place, Place::Memory(home.clone())));
                self.gather_lines(result, lines, &home);
            }
        }
        Ok(places)
    }

    fn run(&mut self, region: &mut Region, node: &'a Node, destinations: &[Destination]) -> Result<(), Obstacle> {
        let carries = if matches!(node.op, Op::Case(_)) { 0 } else { destinations.len() };
        self.deliver(region, &node.operands[..carries], &destinations[..carries])?;
        let others = node.operands[carries..].iter().map(|&operand| self.place(operand)).collect_vec();
        self.synchronize();

        match &node.op {
            Op::Case(branches) => {
                let index = self.e.element(node.operands[0], Index::constant(0));
                let index = self.e.b.binary_with(Binary::MinUnsigned, index, branches.len() as i64 - 1);
                for (branch, number) in branches.iter().zip(0..) {
                    let is_taken = self.e.b.compare_with(Comparison::Eq, index, number);
                    self.e.b.begin_if();
                    self.region(branch, others[1..].to_vec(), destinations)?;
                    self.synchronize();
                    self.e.b.end_if(is_taken);
                }
            }
            Op::Repeat { count, body } => {
                let ty = if *count > i32::MAX as u64 { Type::I64 } else { Type::I32 };
                let (start, end) = (self.e.b.int(ty, 0), self.e.b.int(ty, (*count).min(i64::MAX as u64) as i64));
                let (counter, _) = self.e.b.begin_range(start, end);
                let state = self.contents(destinations).into_iter().chain(others).collect();
                self.region(body, state, destinations)?;
                self.synchronize();
                self.e.b.end_range(counter, 1);
            }
            Op::While { condition, body } => {
                self.e.b.begin_loop();
                let state = self.contents(destinations).into_iter().chain(others).collect_vec();
                let goes_on = self.e.b.truth(false);
                let goes_on = self.e.b.variable(goes_on);
                self.region(condition, state.clone(), &[Destination::Variables(vec![goes_on])])?;
                let goes_on = self.e.b.get(goes_on);
                let stops = self.e.b.unary(Unary::Not, goes_on);
                self.synchronize();
                self.e.b.break_if(stops);
                self.region(body, state, destinations)?;
                self.synchronize();
                self.e.b.end_loop();
            }
            op => unreachable!("{} is not control flow", op.name()),
        }
        Ok(())
    }

    fn destination(&mut self, region: &mut Region, like: Value) -> Result<Destination, Obstacle> {
        match self.is_replicated(like) {
            true => Ok(Destination::Variables(self.variables(like, self.e.graph.ty(like).count()))),
            false => self.fresh(region, like).map(Destination::Memory),
        }
    }

    fn variables(&mut self, like: Value, count: usize) -> Vec<Variable> {
        let zero = ferrox_elementwise::constant(&mut self.e.b, self.e.graph.ty(like).element, 0);
        (0..count).map(|_| self.e.b.variable(zero)).collect()
    }

    fn contents(&mut self, destinations: &[Destination]) -> Vec<Place> {
        let contents = |destination: &Destination| {
            let mut held =
                |variables: &[Variable]| variables.iter().map(|&variable| self.e.b.get(variable)).collect_vec();
            match destination {
                Destination::Variables(variables) => Place::Registers(held(variables).into()),
                Destination::Spread(lines, variables) => {
                    let elements = held(variables);
                    self.spread_place(*lines, elements)
                }
                Destination::Memory(memory) => Place::Memory(memory.clone()),
            }
        };
        destinations.iter().map(contents).collect()
    }

    /// Reads all of `values` before it writes any, because they may be computed from what the destinations hold. Those
    /// that are too large to wait in registers wait in fresh memory.
    fn deliver(&mut self, region: &mut Region, values: &[Value], destinations: &[Destination]) -> Result<(), Obstacle> {
        let is_there = |value: Value, to: &Destination| {
            self.memory_of(value).zip(to.memory()).is_some_and(|(from, to)| from.array == to.array)
        };
        let moves = values.iter().copied().zip(destinations).filter(|&(value, to)| !is_there(value, to)).collect_vec();
        let overwritten = moves.iter().filter_map(|(_, to)| Some(to.memory()?.array)).collect_vec();
        let most_held = IN_REGISTERS * self.threads;
        let (large, moves): (Vec<_>, Vec<_>) = moves
            .into_iter()
            .partition(|(value, to)| to.memory().is_some() && self.e.graph.ty(*value).count() > most_held);
        let mut copies = Vec::new();
        for &(value, _) in &large {
            let is_in_the_way = self.before_reading(&[value])?.iter().any(|array| overwritten.contains(array));
            copies.push(is_in_the_way.then(|| self.copy(region, value)).transpose()?);
        }
        self.deliver_through_registers(moves)?;
        for ((value, to), copy) in large.into_iter().zip(copies) {
            let own = copy.map(|copy| self.e.places.insert(value, Place::Memory(copy)));
            let read = self.before_reading(&[value])?;
            self.fill(&[value], read, to.memory().cloned().as_slice());
            match own {
                Some(Some(place)) => _ = self.e.places.insert(value, place),
                Some(None) => _ = self.e.places.remove(&value),
                None => {}
            }
        }
        Ok(())
    }

    fn deliver_through_registers(&mut self, moves: Vec<(Value, &Destination)>) -> Result<(), Obstacle> {
        self.before_reading(&moves.iter().map(|(value, _)| *value).collect_vec())?;
        let (mut assignments, mut stores) = (Vec::<(Variable, Reg)>::new(), Vec::new());
        for (value, destination) in moves {
            let ty = self.e.graph.ty(value);
            let (variables, indices) = match destination {
                Destination::Variables(variables) => (variables, (0..ty.count() as i64).map(Index::constant).collect()),
                Destination::Spread(lines, variables) => (variables, self.own_line(*lines)),
                Destination::Memory(memory) => {
                    let shares = self.shares(value);
                    for turn in 0..self.turns(shares) {
                        let (index, exists) = self.share_of(shares, Index::constant(turn as i64));
                        stores.push((memory, ty.element, index, self.e.element(value, index), exists));
                    }
                    continue;
                }
            };
            assignments
                .extend(variables.iter().zip(indices).map(|(&variable, at)| (variable, self.e.element(value, at))));
        }
        self.before_writing(&stores.iter().map(|store| store.0.array).collect_vec());
        assignments.into_iter().for_each(|(variable, value)| self.e.b.set(variable, value));
        stores
            .into_iter()
            .for_each(|(memory, element, index, value, exists)| self.write(memory, element, index, value, exists));
        Ok(())
    }
}
