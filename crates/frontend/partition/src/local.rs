//! Rewrites each op to work on one device's parts of its arrays.

use std::cmp::Reverse;
use std::sync::Arc;

use cranelift_entity::SecondaryMap;
use ferrox_ir::{
    BinaryOp, Builder, Callee, ElementType, Exchange, Graph, Literal, Manual, MeshAxis, Monoid, Node, NodeId, Op,
};
use ferrox_ir::{PartitionSpec, SliceAxis, TensorType, UnaryOp, Value, Values};
use itertools::{Itertools, izip};
use smallvec::smallvec;

use crate::assignment::Assignment;
use crate::mesh::{Mesh, without};
use crate::propagate::{PartitionSpecs, Scope};
use crate::regather::Regathering;
use crate::reshard::{Route, as_term, counted_once, start_of_part};
use crate::rule::{Combiner, Factors, Rule};
use crate::{halo, indexing, ragged};

pub struct Partitioner<'a> {
    pub mesh: &'a Mesh,
    pub specs: &'a PartitionSpecs<'a>,
    /// Descriptions of the ops that had no rule for some cut axis.
    pub gathered: Vec<String>,
}

/// The translation of one use of a graph.
struct Translation<'a, 'p> {
    partitioner: &'a mut Partitioner<'p>,
    b: &'a mut Builder,
    graph: &'a Graph,
    scope: &'a Scope,
    /// Each in the partition spec that propagation gave it.
    parts: SecondaryMap<Value, Option<Value>>,
    regathering: Regathering,
}

impl Partitioner<'_> {
    /// Adds what `graph` makes of the parts of its arguments, and gives the parts of its results in those partition
    /// specs.
    pub fn inline(
        &mut self,
        b: &mut Builder,
        graph: &Graph,
        scope: &Scope,
        arguments: &[Value],
        results: &[PartitionSpec],
    ) -> Values {
        let mut translation = Translation {
            partitioner: self,
            b,
            graph,
            scope,
            parts: SecondaryMap::new(),
            regathering: Regathering::default(),
        };
        for (id, node) in graph.nodes() {
            translation.b.locate(node.location.clone());
            let parts = match &node.op {
                Op::Parameter(position, _) => smallvec![arguments[*position]],
                Op::Broadcast { .. } | Op::Iota { .. } => continue,
                Op::Manual { manual, body } => translation.manual(id, node, manual, body),
                op if op.is_control_flow() => translation.control_flow(id, node),
                _ => translation.by_rule(id, node),
            };
            node.results().zip(parts).for_each(|(value, part)| translation.parts[value] = Some(part));
        }
        let unreduced = scope.results.iter().map(|&array| translation.partitioner.specs.unreduced(array)).collect_vec();
        izip!(graph.results(), results, unreduced)
            .map(|(&value, spec, kept)| translation.term(value, spec, kept))
            .collect()
    }

    fn specs_of(&self, graph: &Graph, scope: &Scope) -> [Vec<PartitionSpec>; 2] {
        let parameters = graph.parameters().iter().map(|&value| scope.array(value)).collect_vec();
        [&parameters, &scope.results].map(|arrays| arrays.iter().map(|&array| self.specs.of(array).clone()).collect())
    }
}

impl<'p> Translation<'_, 'p> {
    fn spec(&self, value: Value) -> &'p PartitionSpec {
        self.partitioner.specs.of(self.scope.array(value))
    }

    fn unreduced(&self, value: Value) -> &'p [MeshAxis] {
        self.partitioner.specs.unreduced(self.scope.array(value))
    }

    /// The device's part of a value under any partition spec.
    fn part(&mut self, value: Value, spec: &PartitionSpec) -> Value {
        self.term(value, spec, &[])
    }

    /// The same, as one term of a sum along `unreduced`. Broadcasts and iotas are made as they are wanted.
    fn term(&mut self, value: Value, spec: &PartitionSpec, unreduced: &[MeshAxis]) -> Value {
        let (node, ty) = (self.graph.producer(value), spec.part(self.graph.ty(value)));
        let whole = match &node.op {
            Op::Broadcast { axes, .. } => {
                let source = self.part(node.operands[0], &broadcast_source(self.graph, node, spec));
                self.b.broadcast(source, &ty.dims, axes)
            }
            Op::Iota { axis, .. } if spec.0[*axis].is_empty() => self.b.iota(ty.element, &ty.dims, *axis),
            Op::Iota { axis, ty: whole } => {
                let element = ElementType::index_for(whole.dims[*axis]);
                let start = start_of_part(self.b, &spec.0[*axis], ty.dims[*axis], element);
                let (start, inside) = (self.b.broadcast(start, &ty.dims, &[]), self.b.iota(element, &ty.dims, *axis));
                let index = self.b.binary(BinaryOp::Add, start, inside);
                self.b.convert(index, ty.element)
            }
            _ => {
                let (mut part, own) = (self.parts[value].expect("operands come first"), self.unreduced(value));
                let route = Route::new(self.spec(value), &without(own, unreduced), spec);
                if route.gathers() {
                    part = self.regathering.source(self.b, part, ty.bytes());
                }
                let moved = route.follow(self.b, self.partitioner.mesh, part);
                return as_term(self.b, moved, &without(unreduced, own));
            }
        };
        as_term(self.b, whole, unreduced)
    }

    /// What [`Self::part`] would have each device receive.
    fn traffic(&self, value: Value, spec: &PartitionSpec) -> f64 {
        let (node, own) = (self.graph.producer(value), self.spec(value));
        match node.op {
            Op::Broadcast { .. } => self.traffic(node.operands[0], &broadcast_source(self.graph, node, spec)),
            Op::Iota { .. } => 0.0,
            _ => Route::new(own, self.unreduced(value), spec).traffic(own.part(self.graph.ty(value)).bytes() as f64),
        }
    }

    /// Takes a result from `spec` to the one that propagation gave it, and combines it by `op` along `partial`, unless
    /// it is to stay unreduced.
    fn settle(
        &mut self,
        result: Value,
        part: Value,
        spec: &PartitionSpec,
        partial: &[MeshAxis],
        op: BinaryOp,
    ) -> Value {
        let unreduced = self.unreduced(result);
        let kept = unreduced.iter().copied().filter(|axis| op == BinaryOp::Add && partial.contains(axis)).collect_vec();
        let route = Route::new(spec, &without(partial, &kept), self.spec(result));
        let settled = route.complete(self.b, self.partitioner.mesh, part, op, self.graph.ty(result).element);
        as_term(self.b, settled, &without(unreduced, &kept))
    }

    fn manual(&mut self, id: NodeId, node: &Node, manual: &Manual, body: &Graph) -> Values {
        let (scope, mesh) = (&self.scope.regions[&id][0], self.partitioner.mesh);
        let inside = self.partitioner.specs_of(body, scope);
        let [operands, results] = [(&manual.operands, &inside[0]), (&manual.results, &inside[1])].map(|side| {
            let outside = |(sharding, inside): (_, &PartitionSpec)| {
                let cuts = mesh.refined(&manual.cuts(sharding)).0.into_iter().zip(&inside.0);
                PartitionSpec(cuts.map(|(manual, free)| [&manual[..], free].concat()).collect())
            };
            side.0.iter().zip(side.1).map(outside).collect_vec()
        });
        let arguments = izip!(&node.operands, &operands, &manual.operands)
            .map(|(&value, spec, stated)| self.term(value, spec, &mesh.unreduced_outside(stated, &self.scope.manual)));
        let arguments = arguments.collect_vec();
        let parts = self.partitioner.inline(self.b, body, scope, &arguments, &inside[1]);
        let settle = |(value, part, spec)| self.settle(value, part, spec, self.unreduced(value), BinaryOp::Add);
        izip!(node.results(), parts, &results).map(settle).collect()
    }

    fn control_flow(&mut self, id: NodeId, node: &Node) -> Values {
        let mut op = node.op.clone();
        for (region, scope) in op.regions_mut().into_iter().zip(&self.scope.regions[&id]) {
            let [parameters, results] = self.partitioner.specs_of(region, scope);
            let types = region.parameters().iter().zip(&parameters).map(|(&value, by)| by.part(region.ty(value)));
            let (mut b, arguments) = Builder::with_parameters(types);
            let values = self.partitioner.inline(&mut b, region, scope, &arguments, &results);
            *region = Arc::new(b.finish(&values));
        }
        let (specs, first) = (self.partitioner.specs, &self.scope.regions[&id][0]);
        let (index, arguments) = node.operands.split_at(usize::from(matches!(op, Op::Case(_))));
        let mut operands = index.iter().map(|&index| self.part(index, &PartitionSpec::default())).collect_vec();
        for (&value, &parameter) in arguments.iter().zip(node.op.regions()[0].parameters()) {
            let array = first.array(parameter);
            operands.push(self.term(value, specs.of(array), specs.unreduced(array)));
        }
        self.b.push(op, &operands)
    }

    fn by_rule(&mut self, id: NodeId, node: &Node) -> Values {
        let (rule, count) = (&self.scope.rules[&id], node.operands.len());
        let assignment = self.cheapest(rule, node);
        let specs = (0..rule.arrays.len()).map(|array| assignment.spec(array)).collect_vec();
        let lacks_rule = |(&operand, factors): (&Value, &Vec<_>)| {
            let whole = PartitionSpec::replicated(factors.len());
            let mut axes = self.spec(operand).0.iter().zip(factors);
            axes.any(|(cuts, factors): (_, &Factors)| !cuts.is_empty() && factors.is_empty())
                && self.traffic(operand, &whole) > 0.0
        };
        if node.operands.iter().zip(&rule.arrays).any(lacks_rule) {
            self.partitioner.gathered.push(self.graph.describe(id));
        }
        let passed =
            if is_linear(&node.op) { without(self.unreduced(node.result()), &assignment.axes()) } else { Vec::new() };
        let mut operands: Values =
            node.operands.iter().zip(&specs).map(|(&value, spec)| self.term(value, spec, &passed)).collect();
        let (b, mut partial) = (&mut *self.b, [assignment.partial_axes(), passed].concat());
        let op = halo::exchange(b, self.partitioner.mesh, (self.graph, node), &mut operands, &specs[0..count]);
        let is_partial_sum = matches!(rule.combiner, Some(Combiner::Monoid(BinaryOp::Add | BinaryOp::Mul)));
        let (op, operands) = match is_partial_sum && !partial.is_empty() {
            true => accumulating_in_f32(b, &op, &operands).unwrap_or((op, operands)),
            false => (op, operands),
        };
        let part = |b: &Builder| b.dims(operands[0]);
        let results = match &op {
            Op::Shard(_) => operands,
            Op::Reshape(_) => b.push(Op::Reshape(specs[1].part(self.graph.ty(node.result())).dims), &operands),
            Op::Slice(axes) => {
                let axis = |(axis, size): (&SliceAxis, usize)| SliceAxis { limit: axis.limit.min(size), ..*axis };
                b.push(Op::Slice(axes.iter().zip(part(b)).map(axis).collect()), &operands)
            }
            Op::DynamicSlice(sizes) => b.push(
                Op::DynamicSlice(sizes.iter().zip(part(b)).map(|(&size, part)| size.min(part)).collect()),
                &operands,
            ),
            Op::Gather { indexing, sizes } => {
                smallvec![indexing::gather(b, indexing, sizes, [operands[0], operands[1]], &specs[0])]
            }
            Op::RaggedDot(dot) => smallvec![ragged::dot(b, *dot, &operands, &specs)],
            Op::Scatter { .. } => indexing::scatter(b, &node.op, &operands, &specs[0], &partial),
            Op::Reduce { body, .. }
                if !partial.is_empty()
                    && let Some(monoid) = Monoid::of(body) =>
            {
                let initial = counted_once(b, operands[1], monoid, &partial);
                b.push(op.clone(), &[operands[0], initial])
            }
            Op::Reduce { axes, body } if !partial.is_empty() => {
                let groups = self.partitioner.mesh.groups(&std::mem::take(&mut partial));
                let own = match only_chooses(body) {
                    true => b.push(node.op.clone(), &operands),
                    false => b.reduce_without_initial_values(axes, body, &operands),
                };
                let all = own.into_iter().map(|result| b.exchange(&Exchange::AllGather, &groups, result));
                let operands: Values = all.chain(operands[count / 2..].iter().copied()).collect();
                b.push(Op::Reduce { axes: smallvec![0], body: body.clone() }, &operands)
            }
            Op::Call(callee) if let (Callee::Foreign(call), false) = (&**callee, operands.is_empty()) => {
                b.push(Callee::Foreign(call.with_batch(&part(b))).into(), &operands)
            }
            Op::Send { .. } | Op::Recv { .. } => self.on_first_device(node, &operands),
            op => b.push(op.clone(), &operands),
        };
        let op = if let Some(Combiner::Monoid(op)) = rule.combiner { op } else { BinaryOp::Add };
        let settle = |(value, part, spec)| self.settle(value, part, spec, &partial, op);
        izip!(node.results(), results, &specs[count..]).map(settle).collect()
    }

    /// Tries following each of the op's arrays first.
    fn cheapest<'r>(&self, rule: &'r Rule, node: &Node) -> Assignment<'r> {
        let values = node.operands.iter().copied().chain(node.results()).collect_vec();
        let arrays = values.iter().map(|&value| self.spec(value)).enumerate().rev();
        let following =
            |first: Option<_>| Assignment::following(rule, first.into_iter().chain(arrays.clone())).consistent();
        let cost = |assignment: &Assignment| {
            let partial = assignment.partial_axes();
            let traffic = values.iter().enumerate().map(|(position, &value)| match assignment.spec(position) {
                spec if position < node.operands.len() => self.traffic(value, &spec),
                spec => {
                    let bytes = spec.part(self.graph.ty(value)).bytes() as f64;
                    Route::new(&spec, &without(&partial, self.unreduced(value)), self.spec(value)).traffic(bytes)
                }
            });
            // Repeating a matmul on several devices may save traffic, but is never what sharding it was meant to do.
            let is_product = matches!(node.op, Op::Dot(_) | Op::RaggedDot(_) | Op::Convolution(_));
            (Reverse(if is_product { MeshAxis::parts(&assignment.axes()) } else { 1 }), traffic.sum::<f64>() as u64)
        };
        let firsts = arrays.clone().unique_by(|&(position, spec)| (&rule.arrays[position], spec));
        let only_results = Assignment::following(rule, arrays.clone().take(node.results().len())).consistent();
        let candidates = firsts.map(|first| following(Some(first))).chain([only_results]);
        candidates.min_by_key(cost).expect("there is a candidate")
    }

    /// A call of the host happens once, or in a manual region once for each part.
    fn on_first_device(&mut self, node: &Node, operands: &[Value]) -> Values {
        let mesh = self.partitioner.mesh;
        let free = mesh.axes.iter().copied().filter(|axis| !self.scope.manual.contains(axis)).collect_vec();
        if free.is_empty() {
            return self.b.push(node.op.clone(), operands);
        }
        let branches = [true, false].map(|calls| {
            let (mut b, arguments) = Builder::with_parameters(self.b.types(operands));
            let stand_in = |ty: &TensorType| match ty.element {
                ElementType::Token => arguments[arguments.len() - 1],
                element => b.filled(Literal::integer(element, 0), &ty.dims),
            };
            let results: Values = match calls {
                true => b.push(node.op.clone(), &arguments),
                false => node.results().map(|result| self.graph.ty(result)).map(stand_in).collect(),
            };
            Arc::new(b.finish(&results))
        });
        let rank = start_of_part(self.b, &free, 1, ElementType::I32);
        let results = self.b.push(Op::Case(branches.into()), &[&[rank], operands].concat());
        let from_first = Exchange::Fetch(vec![Some(0); MeshAxis::parts(&free)]);
        let shared = |result| match self.b.element(result) {
            ElementType::Token => result,
            _ => self.b.exchange(&from_first, &mesh.groups(&free), result),
        };
        results.into_iter().map(shared).collect()
    }
}

/// Whether the op can take the terms of sums one by one.
fn is_linear(op: &Op) -> bool {
    matches!(
        op,
        Op::Shard(_)
            | Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Unary(UnaryOp::Neg)
            | Op::Binary(BinaryOp::Add | BinaryOp::Sub)
    )
}

/// The op and its operands, changed to give f32, if it is a matmul, convolution or reduction of narrower floats.
///
/// On one device such an op accumulates in f32 and rounds once. Rounding each device's part instead could overflow, or
/// lose all that is left when the parts cancel.
fn accumulating_in_f32(b: &mut Builder, op: &Op, operands: &[Value]) -> Option<(Op, Values)> {
    let (mut op, mut operands) = (op.clone(), Values::from(operands));
    let is_narrow = |element: ElementType| element.is_float() && element.bits() < 32;
    match &mut op {
        Op::Dot(dot) if is_narrow(dot.result) => dot.result = ElementType::F32,
        Op::RaggedDot(dot) if is_narrow(dot.result) => dot.result = ElementType::F32,
        Op::Convolution(convolution) if is_narrow(convolution.result) => convolution.result = ElementType::F32,
        Op::Reduce { body, .. } if is_narrow(b.element(operands[0])) => {
            *body = Monoid { element: ElementType::F32, ..Monoid::of(body)? }.region();
            operands.iter_mut().for_each(|operand| *operand = b.convert(*operand, ElementType::F32));
        }
        _ => return None,
    }
    Some((op, operands))
}

/// Whether each of a reducer's results is one of its two candidates, as in an argmax. Its initial values may then
/// count any number of times.
fn only_chooses(body: &Graph) -> bool {
    let (left, right) = body.parameters().split_at(body.results().len());
    izip!(body.results(), left, right).all(|(&result, &x, &y)| {
        body.operands_of(result, &Op::Select).is_some_and(|choice| choice[1..] == [x, y] || choice[1..] == [y, x])
    })
}

/// The partition spec of a broadcast's operand from which its result's follows.
fn broadcast_source(graph: &Graph, node: &Node, spec: &PartitionSpec) -> PartitionSpec {
    let Op::Broadcast { axes, dims } = &node.op else { unreachable!("it is a broadcast") };
    let cuts = |(&axis, &size): (&usize, &usize)| if size == dims[axis] { spec.0[axis].clone() } else { Vec::new() };
    PartitionSpec(axes.iter().zip(&graph.ty(node.operands[0]).dims).map(cuts).collect())
}
