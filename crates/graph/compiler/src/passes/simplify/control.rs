//! Loops and branches: dead and unchanging carries go, invariant work moves out, and constants and views move in.

use std::sync::Arc;

use cranelift_entity::{EntityRef, EntitySet};
use ferrox_fusion::strip_reshapes;
use ferrox_ir::{BinaryOp, Builder, Callee, Direction, Graph, Node, NodeId, Op, Region, TensorType, Value, Values};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::constants::MOST_FOLDED;
use super::{emit_all, inline, translate};
use crate::Context;

/// Peeling an iteration gives the body a second set of kernels, so it is done to short bodies only.
const MOST_PEELED_NODES: usize = 200;

/// `arange(start, stop, step)` is an iota, a product and a sum.
const RANGE_OPS: usize = 2;

/// Where a value of a region that is being rebuilt now lives.
#[derive(Clone, Copy)]
enum Place {
    Inside(Value),
    Outside(Value),
}

/// The regions of one op, which share a list of parameters: the carries, then what is captured from outside.
struct Regions<'a> {
    outside: &'a mut Builder,
    cx: &'a Context<'a>,
    builders: Vec<Builder>,
    carries: usize,
    captured: Vec<Value>,
    positions: FxHashMap<Value, usize>,
}

pub fn simplify_loop(b: &mut Builder, cx: &Context, op: &Op, operands: &[Value], used: Vec<bool>) -> Values {
    let (condition, body, count) = match op {
        Op::While { condition, body } => (Some(condition), body, None),
        Op::Repeat { count, body } => (None, body, Some(*count)),
        _ => unreachable!("{} is not a loop", op.name()),
    };
    let mut results: Values = operands[..used.len()].into();
    match count {
        Some(0) => return results,
        Some(1) => return inline(b, cx, body, operands),
        _ => {}
    }
    let (needed, reductions) = needed_carries(condition, body, used);
    if let Some(count @ 4..) = count.filter(|_| body.nodes().len() <= MOST_PEELED_NODES) {
        // A carry that the body never reads matters only in the last iteration. The others can skip its reductions.
        let uses = body.use_counts();
        let read =
            needed.iter().zip(body.parameters()).map(|(&needed, &carry)| needed && uses[carry] > 0).collect_vec();
        if needed_carries(None, body, read.clone()).1 < reductions {
            let earlier = simplify_loop(b, cx, &Op::Repeat { count: count - 1, body: body.clone() }, operands, read);
            return inline(b, cx, body, &[&earlier, &operands[earlier.len()..]].concat());
        }
    }
    let carried = (0..needed.len()).filter(|&i| needed[i] && body.results()[i] != body.parameters()[i]).collect_vec();

    let initial: Values = carried.iter().map(|&carry| operands[carry]).collect();
    let types = b.types(&initial);
    // Hoisting an op moves the builder to that op's location.
    let location = b.location();
    let mut regions = Regions::new(b, cx, 1 + usize::from(condition.is_some()), types);
    let mut outputs = Vec::new();
    for (region, (graph, wanted)) in
        [(body, &carried[..])].into_iter().chain(condition.map(|graph| (graph, &[0][..]))).enumerate()
    {
        let mut arguments = operands.iter().map(|&operand| Place::Outside(operand)).collect_vec();
        for (&carry, &parameter) in carried.iter().zip(regions.builders[region].parameters()) {
            arguments[carry] = Place::Inside(parameter);
        }
        outputs.push(regions.rebuild(region, graph, &arguments, wanted, true));
    }
    let (graphs, captured) = regions.finish(&outputs);

    let body = graphs[0].clone();
    let op = match count.or_else(|| trip_count(b, &initial, &graphs[1], graphs[1].results()[0], &body)) {
        Some(count) => Op::Repeat { count, body },
        None => Op::While { condition: graphs[1].clone(), body },
    };
    b.locate(location);
    let finals = b.push(op, &[&initial[..], &captured].concat());
    carried.into_iter().zip(finals).for_each(|(carry, value)| results[carry] = value);
    results
}

pub fn simplify_case(b: &mut Builder, cx: &Context, branches: &[Region], operands: &[Value], used: &[bool]) -> Values {
    let (index, last) = (operands[0], branches.len() - 1);
    if let Some(taken) = b.splat(index).map(|index| index.integer_at(0)).or((last == 0).then_some(0)) {
        return inline(b, cx, &branches[usize::try_from(taken).map_or(last, |taken| taken.min(last))], &operands[1..]);
    }
    let wanted = used.iter().positions(|&used| used).collect_vec();
    let arguments = operands[1..].iter().map(|&operand| Place::Outside(operand)).collect_vec();
    let mut regions = Regions::new(b, cx, branches.len(), Vec::new());
    let outputs = branches
        .iter()
        .enumerate()
        .map(|(region, graph)| regions.rebuild(region, graph, &arguments, &wanted, false))
        .collect_vec();
    let (graphs, captured) = regions.finish(&outputs);
    let mut finals = b.push(Op::Case(graphs), &[&[index], &captured[..]].concat()).into_iter();
    // Nothing looks at what stands in for an unused result.
    used.iter().map(|&used| if used { finals.next().expect("it was wanted") } else { index }).collect()
}

/// The carries that a used result, the condition or an effect depends on, and how many reductions compute them.
fn needed_carries(condition: Option<&Region>, body: &Graph, mut needed: Vec<bool>) -> (Vec<bool>, usize) {
    if let Some(condition) = condition {
        let uses = condition.use_counts();
        needed.iter_mut().zip(condition.parameters()).for_each(|(needed, &parameter)| *needed |= uses[parameter] > 0);
    }
    let mut pending =
        body.results().iter().zip(&needed).filter(|(_, needed)| **needed).map(|(&result, _)| result).collect_vec();
    pending.extend(body.nodes().filter(|(_, node)| node.op.has_effects()).flat_map(|(_, node)| &node.operands));
    let mut seen = EntitySet::new();
    while let Some(value) = pending.pop() {
        match body.producer(value) {
            _ if !seen.insert(body.producer_id(value)) => {}
            Node { op: Op::Parameter(carry, _), .. } if *carry < needed.len() => {
                needed[*carry] = true;
                pending.push(body.results()[*carry]);
            }
            node => pending.extend(&node.operands),
        }
    }
    (
        needed,
        seen.iter().filter(|&id| matches!(body.node(id).op, Op::Reduce { .. } | Op::Dot(_) | Op::RaggedDot(_))).count(),
    )
}

/// Whether `value` is made of integer iotas and constants by sums and products, at most `ops` deep.
fn is_range(graph: &Graph, value: Value, ops: usize) -> bool {
    let node = graph.producer(value);
    let has_ranges = || ops > 0 && node.operands.iter().all(|&operand| is_range(graph, operand, ops - 1));
    graph.ty(value).element.is_integer()
        && match node.op {
            Op::Binary(BinaryOp::Add | BinaryOp::Mul) => has_ranges(),
            Op::Iota { .. } => true,
            _ => graph.splat(value).is_some(),
        }
}

/// Recognises a counter that goes from one constant up to another by a constant step, or several of which the first to
/// arrive ends the loop. `holds` is the condition's result, or one of its terms.
fn trip_count(outside: &Graph, initial: &[Value], condition: &Graph, holds: Value, body: &Graph) -> Option<u64> {
    let test = condition.producer(holds);
    if let (Op::Binary(BinaryOp::And), &[lhs, rhs]) = (&test.op, &test.operands[..]) {
        let count = |term| trip_count(outside, initial, condition, term, body);
        return Some(count(lhs)?.min(count(rhs)?));
    }
    let (Op::Compare { direction: Direction::Lt, .. }, &[counter, limit]) = (&test.op, &test.operands[..]) else {
        return None;
    };
    let Op::Parameter(carry, ty) = &condition.producer(counter).op else { return None };
    let next = body.producer(*body.results().get(*carry)?);
    let is_counter = next.op == Op::Binary(BinaryOp::Add) && next.operands[0] == body.parameters()[*carry];
    if !is_counter || !ty.element.is_integer() || condition.has_effects() {
        return None;
    }
    let [start, limit, step] =
        [outside.splat(initial[*carry])?, condition.splat(limit)?, body.splat(next.operands[1])?]
            .map(|n| n.integer_at(0));
    let never_wraps = step > 0 && limit - 1 + step <= ty.element.integer_range().1;
    never_wraps.then(|| ((limit - start).max(0) as u64).div_ceil(step as u64))
}

/// An array of up to this size is hoisted even if it is larger than what it is computed from.
const SMALL_BYTES: usize = 64 << 10;

/// The products of a large array and a broadcast that only elementwise ops of the loop itself read. Hoisting one would
/// save an instruction and no load, and cost a pass over memory and a copy of the array.
fn free_scalings(graph: &Graph, arguments: &[Place]) -> FxHashSet<NodeId> {
    let is_broadcast = |operand: &Value| matches!(graph.producer(*operand).op, Op::Broadcast { .. });
    let (mut scalings, mut varies) = (FxHashSet::default(), vec![false; graph.value_count()]);
    for (id, node) in graph.nodes() {
        let is_varying = match node.op {
            Op::Parameter(position, _) => matches!(arguments[position], Place::Inside(_)),
            _ => node.operands.iter().any(|operand| varies[operand.index()]),
        };
        node.results().for_each(|result| varies[result.index()] = is_varying);
        if !is_varying || !node.op.is_elementwise() {
            node.operands.iter().for_each(|&operand| _ = scalings.remove(&graph.producer_id(operand)));
        }
        if node.op == Op::Binary(BinaryOp::Mul)
            && graph.ty(node.result()).bytes() > SMALL_BYTES
            && node.operands.iter().filter(|operand| is_broadcast(operand)).count() == 1
        {
            scalings.insert(id);
        }
    }
    scalings
}

impl<'a> Regions<'a> {
    fn new(outside: &'a mut Builder, cx: &'a Context, count: usize, carries: Vec<TensorType>) -> Self {
        let builders = (0..count).map(|_| Builder::with_parameters(carries.clone()).0).collect();
        Self { outside, cx, builders, carries: carries.len(), captured: Vec::new(), positions: FxHashMap::default() }
    }

    fn finish(self, results: &[Values]) -> (Vec<Region>, Vec<Value>) {
        (
            self.builders
                .into_iter()
                .zip(results)
                .map(|(builder, results)| Arc::new(builder.finish(results)))
                .collect(),
            self.captured,
        )
    }

    /// Simplifies what the `wanted` results of `graph` need into one of the regions, and returns those results.
    fn rebuild(&mut self, region: usize, graph: &Graph, arguments: &[Place], wanted: &[usize], hoists: bool) -> Values {
        let mut uses = super::Uses::new();
        wanted.iter().for_each(|&result| uses[graph.results()[result]] += 1);
        let is_live =
            |uses: &super::Uses, node: &Node| node.results().any(|result| uses[result] > 0) || node.op.has_effects();
        for (_, node) in graph.nodes().rev() {
            if is_live(&uses, node) {
                node.operands.iter().for_each(|&operand| uses[operand] += 1);
            }
        }

        let mut places = vec![None; graph.value_count()];
        // What is invariant but too large to store is also built outside, where a reduction may read it.
        let mut unstored = FxHashMap::default();
        let scalings = if hoists { free_scalings(graph, arguments) } else { FxHashSet::default() };
        for (id, node) in graph.nodes().filter(|(_, node)| is_live(&uses, node)) {
            let operands: Vec<Place> = node.operands.iter().filter_map(|operand| places[operand.index()]).collect();
            let outside = |(value, place): (&Value, &Place)| match *place {
                Place::Outside(value) => Some(value),
                Place::Inside(_) => unstored.get(value).copied(),
            };
            let invariant: Option<Values> = node.operands.iter().zip(&operands).map(outside).collect();
            let invariant = invariant.filter(|_| hoists);
            let is_reduction = matches!(node.op, Op::Reduce { .. }) && !node.op.has_effects();
            let hoisted = if is_reduction {
                invariant.clone()
            } else {
                self.hoisted_operands(graph, node, &operands).filter(|_| hoists && !scalings.contains(&id))
            };
            if let Some(operands) =
                invariant.filter(|_| hoisted.is_none() && (node.op.is_elementwise() || node.op.is_view()))
            {
                self.outside.locate(node.location.clone());
                unstored.insert(node.result(), emit_all(self.outside, node.op.clone(), &operands)[0]);
            }
            let results = match node.op {
                Op::Parameter(position, _) => vec![arguments[position]],
                _ => match hoisted {
                    Some(operands) => {
                        self.outside.locate(node.location.clone());
                        translate(self.outside, self.cx, &uses, node, &operands)
                            .into_iter()
                            .map(Place::Outside)
                            .collect()
                    }
                    None => {
                        self.builders[region].locate(node.location.clone());
                        let any_view = matches!(node.op, Op::Dot(_));
                        let operands: Values =
                            operands.iter().map(|&place| self.inside(region, place, any_view)).collect();
                        translate(&mut self.builders[region], self.cx, &uses, node, &operands)
                            .into_iter()
                            .map(Place::Inside)
                            .collect()
                    }
                },
            };
            node.results().zip(results).for_each(|(result, place)| places[result.index()] = Some(place));
        }
        wanted
            .iter()
            .map(|&result| self.inside(region, places[graph.results()[result].index()].expect("it is live"), false))
            .collect()
    }

    /// The node's operands, if it is invariant and reading its result costs no more than reading them would.
    fn hoisted_operands(&self, graph: &Graph, node: &Node, operands: &[Place]) -> Option<Values> {
        let operands: Values = operands
            .iter()
            .map(|place| if let Place::Outside(value) = place { Some(*value) } else { None })
            .collect::<Option<_>>()?;
        // Indices and masks that follow from an iota cost less to compute than to read.
        let is_index = node.results().all(|result| !graph.ty(result).element.is_float());
        let is_read = |&value: &Value| !(is_index && matches!(self.outside.producer(value).op, Op::Iota { .. }));
        let stored = operands.iter().unique().map(|&operand| self.stored(operand)).filter(is_read);
        let read: usize = stored.map(|value| self.outside.ty(value).bytes()).sum();
        let written: usize = node.results().map(|result| graph.ty(result).bytes()).sum();
        let is_cheap =
            node.op.is_elementwise() || matches!(node.op, Op::Pad(_) | Op::Concatenate(_) | Op::Gather { .. });
        let must_stay =
            node.op.has_effects() || node.op.is_control_flow() || matches!(node.op, Op::Barrier | Op::AfterAll);
        // A handler may fail or never return, on operands that a loop of no steps would not have given it.
        let must_stay = must_stay || node.op.places_an_array() || matches!(node.op.callee(), Some(Callee::Foreign(_)));
        (!must_stay && (!is_cheap || written <= read.max(SMALL_BYTES))).then_some(operands)
    }

    /// The value in memory that a chain of views shows.
    fn stored(&self, value: Value) -> Value {
        let node = self.outside.producer(value);
        if node.op.is_view() { self.stored(node.operands[0]) } else { value }
    }

    /// The value in a region. With `any_view`, its reader can take it through whatever views show it.
    fn inside(&mut self, region: usize, place: Place, any_view: bool) -> Value {
        let value = match place {
            Place::Inside(value) => return value,
            Place::Outside(value) => value,
        };
        let node = self.outside.producer(value).clone();
        let is_free = match &node.op {
            Op::Transpose(_) | Op::Reshape(_) if any_view => true,
            // A table that cannot be folded is read from memory, like any other array.
            Op::Constant(literal) => literal.ty().count() <= MOST_FOLDED,
            Op::Iota { .. } | Op::Broadcast { .. } | Op::Windows(_) => true,
            // A matmul reads either order; any other rearrangement is best stored once.
            Op::Transpose(permutation) => permutation.len() == 2,
            Op::Reshape(_) => matches!(
                self.outside.producer(strip_reshapes(self.outside, value)).op,
                Op::Iota { .. } | Op::Broadcast { .. }
            ),
            // Where a kernel's index is a constant these are too, as the shifts that unpack weights should be.
            _ => is_range(self.outside, value, RANGE_OPS),
        };
        if is_free {
            let operands: Values =
                node.operands.iter().map(|&operand| self.inside(region, Place::Outside(operand), any_view)).collect();
            return emit_all(&mut self.builders[region], node.op, &operands)[0];
        }
        let position = *self.positions.entry(value).or_insert_with(|| {
            self.builders.iter_mut().for_each(|builder| _ = builder.parameter(self.outside.ty(value).clone()));
            self.captured.push(value);
            self.captured.len() - 1
        });
        self.builders[region].parameters()[self.carries + position]
    }
}
