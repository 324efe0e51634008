//! Gives every array a partition spec, by spreading those that the program states along the rules, forwards and
//! backwards.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use cranelift_entity::{PrimaryMap, SecondaryMap, entity_impl};
use ferrox_ir::{BinaryOp, Dims, Graph, Manual, MeshAxis, Monoid, Node, NodeId, Op, PartitionSpec, Sharding, Value};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::assignment::Assignment;
use crate::mesh::Mesh;
use crate::rule::Rule;

/// One or more values that have one partition spec, as a loop's carry has before, in and after the body.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ArrayId(u32);
entity_impl!(ArrayId, "array");

struct Array {
    sharding: Sharding,
    /// The axes of the manual regions around it, which must not cut it.
    manual: Arc<[MeshAxis]>,
    links: Vec<usize>,
}

/// Links are followed in this order, so that an op which can go either way hears from its neighbours first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    SameElements,
    Other,
    /// A bias should not dictate how the batch that it is added to is cut.
    Broadcast,
}

struct Link {
    rule: Rc<Rule>,
    arrays: Vec<ArrayId>,
    /// Positions in `arrays`, from the one whose partition spec counts most.
    precedence: Vec<usize>,
    priority: Priority,
}

/// The arrays of one use of a graph.
pub struct Scope {
    arrays: SecondaryMap<Value, Option<ArrayId>>,
    /// How the results are handed over.
    pub results: Vec<ArrayId>,
    /// Of the nodes that have no regions to look into.
    pub rules: FxHashMap<NodeId, Rc<Rule>>,
    pub regions: FxHashMap<NodeId, Vec<Scope>>,
    pub manual: Arc<[MeshAxis]>,
}

pub struct PartitionSpecs<'a> {
    mesh: &'a Mesh,
    arrays: PrimaryMap<ArrayId, Array>,
    links: Vec<Link>,
}

impl Scope {
    pub fn array(&self, value: Value) -> ArrayId {
        self.arrays[value].expect("every value has an array")
    }
}

/// Whether each user can have the value in a partition spec of its own, for nothing.
fn is_made_anywhere(graph: &Graph, value: Value) -> bool {
    let node = graph.producer(value);
    match node.op {
        Op::Constant(_) | Op::Iota { .. } => true,
        Op::Broadcast { .. } => graph.ty(node.operands[0]).count() == 1 || is_made_anywhere(graph, node.operands[0]),
        _ => false,
    }
}

/// For each value, the axes along which a later op takes its maximum, after nothing but elementwise ops and transposes.
fn softmax_axes(graph: &Graph) -> SecondaryMap<Value, Dims> {
    let mut all = SecondaryMap::<Value, Dims>::new();
    for (_, node) in graph.nodes().rev() {
        let axes = match &node.op {
            Op::Reduce { axes, body } if Monoid::of(body).is_some_and(|monoid| monoid.op == BinaryOp::Max) => {
                axes.clone()
            }
            Op::Transpose(permutation) => all[node.result()].iter().map(|&axis| permutation[axis]).collect(),
            // A bitcast may add an axis, or take one away.
            Op::Bitcast(_) => continue,
            op if op.is_elementwise() || matches!(op, Op::Shard(_)) => all[node.result()].clone(),
            _ => continue,
        };
        node.operands.iter().filter(|_| !axes.is_empty()).for_each(|&operand| all[operand] = axes.clone());
    }
    all
}

/// Whether the op's results have no sharding of their own, so that a constraint on one also says how it is made.
fn may_stay_unreduced(op: &Op) -> bool {
    !matches!(op, Op::Parameter(..) | Op::Shard(_) | Op::Manual { .. }) && !op.is_control_flow()
}

impl<'a> PartitionSpecs<'a> {
    pub fn propagate(graph: &Graph, parameters: &[PartitionSpec], mesh: &'a Mesh) -> (Self, Scope) {
        let (mut specs, manual) = (Self { mesh, arrays: PrimaryMap::new(), links: Vec::new() }, Arc::from([]));
        let parameters = parameters.iter().map(|spec| specs.fixed(spec.clone(), &manual)).collect_vec();
        let results = graph.results().iter().map(|&result| match &graph.producer(result).op {
            Op::Shard(sharding) => specs.stated(sharding, &graph.ty(result).dims, &manual),
            _ => specs.open(graph.ty(result).rank(), &manual),
        });
        let results = results.collect_vec();
        let scope = specs.scope(graph, &parameters, results, &manual);
        specs.spread();
        (specs, scope)
    }

    pub fn of(&self, array: ArrayId) -> &PartitionSpec {
        &self.arrays[array].sharding.spec
    }

    /// The axes along which each device holds one term of the array.
    pub fn unreduced(&self, array: ArrayId) -> &[MeshAxis] {
        &self.arrays[array].sharding.unreduced
    }

    /// Has an array that the program says nothing of stay unreduced, if `model` is.
    fn leave_unreduced(&mut self, array: ArrayId, model: ArrayId) {
        let unreduced = self.unreduced(model).to_vec();
        let sharding = &mut self.arrays[array].sharding;
        if sharding.unreduced.is_empty() && sharding.spec.0.concat().is_empty() {
            sharding.unreduced = unreduced;
        }
    }

    fn array(&mut self, sharding: Sharding, manual: &Arc<[MeshAxis]>) -> ArrayId {
        self.arrays.push(Array { sharding, manual: manual.clone(), links: Vec::new() })
    }

    fn open(&mut self, rank: usize, manual: &Arc<[MeshAxis]>) -> ArrayId {
        self.array(Sharding { is_open: vec![true; rank], ..Sharding::closed(PartitionSpec::replicated(rank)) }, manual)
    }

    fn fixed(&mut self, spec: PartitionSpec, manual: &Arc<[MeshAxis]>) -> ArrayId {
        self.array(Sharding::closed(spec), manual)
    }

    /// As much of what the program states as divides the array.
    fn stated(&mut self, sharding: &Sharding, dims: &[usize], manual: &Arc<[MeshAxis]>) -> ArrayId {
        let mut spec = self.mesh.refined(&sharding.spec).filtered(|axis| !manual.contains(axis));
        for (axes, size) in spec.0.iter_mut().zip(dims) {
            while !size.is_multiple_of(MeshAxis::parts(axes)) {
                axes.pop();
            }
        }
        let unreduced = self.mesh.unreduced_outside(sharding, manual);
        self.array(Sharding { spec, is_open: sharding.is_open.clone(), unreduced }, manual)
    }

    fn link(&mut self, rule: Rc<Rule>, arrays: Vec<ArrayId>, precedence: Vec<usize>, priority: Priority) {
        if !rule.sizes.is_empty() {
            arrays.iter().for_each(|&array| self.arrays[array].links.push(self.links.len()));
            self.links.push(Link { rule, arrays, precedence, priority });
        }
    }

    fn tie(&mut self, dims: &[usize], from: ArrayId, to: ArrayId) {
        self.link(Rule::identity(dims).into(), vec![from, to], vec![1, 0], Priority::SameElements);
    }

    fn scope(
        &mut self,
        graph: &Graph,
        parameters: &[ArrayId],
        results: Vec<ArrayId>,
        manual: &Arc<[MeshAxis]>,
    ) -> Scope {
        let mut scope = Scope {
            arrays: SecondaryMap::new(),
            results,
            rules: FxHashMap::default(),
            regions: FxHashMap::default(),
            manual: manual.clone(),
        };
        let softmax_axes = softmax_axes(graph);
        for (id, node) in graph.nodes() {
            let operands = node.operands.iter().map(|&operand| self.operand(graph, &scope, operand)).collect_vec();
            let result = |result| match &node.op {
                Op::Parameter(position, _) => parameters[*position],
                Op::Shard(sharding) => self.stated(sharding, &graph.ty(result).dims, manual),
                _ => self.open(graph.ty(result).rank(), manual),
            };
            let results = node.results().map(result).collect_vec();
            node.results().zip(&results).for_each(|(value, &array)| scope.arrays[value] = Some(array));
            match &node.op {
                Op::Manual { manual: boundary, body } => {
                    for (&result, stated) in results.iter().zip(&boundary.results) {
                        self.arrays[result].sharding.unreduced = self.mesh.unreduced_outside(stated, manual);
                    }
                    scope.regions.insert(id, vec![self.manual(boundary, body, [&operands, &results], manual)]);
                }
                op if op.is_control_flow() => {
                    scope.regions.insert(id, self.control_flow(graph, node, &operands, &results, manual));
                }
                op => {
                    if matches!(op, Op::Shard(_)) && may_stay_unreduced(&graph.producer(node.operands[0]).op) {
                        self.leave_unreduced(operands[0], results[0]);
                    }
                    let (count, arrays) = (operands.len(), [operands, results].concat());
                    let mut precedence = (count..arrays.len()).chain(0..count).collect_vec();
                    let priority = match op {
                        Op::Broadcast { .. }
                            if graph.ty(node.result()).count() > graph.ty(node.operands[0]).count() =>
                        {
                            Priority::Broadcast
                        }
                        Op::Shard(_) | Op::Broadcast { .. } | Op::Reshape(_) | Op::Transpose(_) | Op::Barrier => {
                            Priority::SameElements
                        }
                        _ if op.is_elementwise() || op.places_an_array() => Priority::SameElements,
                        _ => Priority::Other,
                    };
                    if matches!(op, Op::Gather { .. }) {
                        // Its result follows the batch of indices, sooner than the table.
                        precedence.swap(1, 2);
                    }
                    if let Op::Dot(dot) = op {
                        // Attention over a cut sequence should share out its queries, and keep each softmax whole.
                        let of_lhs = dot.lhs_batch.len()..graph.ty(node.operands[0]).rank() - dot.lhs_contracting.len();
                        if softmax_axes[node.result()].iter().any(|axis| of_lhs.contains(axis)) {
                            precedence.swap(1, 2);
                        }
                    }
                    let rule = Rc::new(Rule::of(graph, node));
                    scope.rules.insert(id, rule.clone());
                    self.link(rule, arrays, precedence, priority);
                }
            }
        }
        for (position, &value) in graph.results().iter().enumerate() {
            let array = self.operand(graph, &scope, value);
            self.tie(&graph.ty(value).dims, array, scope.results[position]);
        }
        scope
    }

    /// Equal constants are one value, which must not tie its users to each other.
    fn operand(&mut self, graph: &Graph, scope: &Scope, value: Value) -> ArrayId {
        if is_made_anywhere(graph, value) {
            self.open(graph.ty(value).rank(), &scope.manual)
        } else {
            scope.array(value)
        }
    }

    fn control_flow(
        &mut self,
        graph: &Graph,
        node: &Node,
        operands: &[ArrayId],
        results: &[ArrayId],
        manual: &Arc<[MeshAxis]>,
    ) -> Vec<Scope> {
        let is_loop = node.op.is_loop();
        let mut parameters = operands[usize::from(!is_loop)..].to_vec();
        if is_loop {
            for ((parameter, &carry), &value) in parameters.iter_mut().zip(results).zip(&node.operands) {
                self.leave_unreduced(carry, *parameter);
                self.tie(&graph.ty(value).dims, std::mem::replace(parameter, carry), carry);
            }
        }
        let scope = |(position, region): (usize, &Arc<Graph>)| {
            let is_condition = position == 0 && matches!(node.op, Op::While { .. });
            let results = if is_condition { vec![self.open(0, manual)] } else { results.to_vec() };
            self.scope(region, &parameters, results, manual)
        };
        node.op.regions().into_iter().enumerate().map(scope).collect()
    }

    fn manual(&mut self, boundary: &Manual, body: &Graph, outside: [&[ArrayId]; 2], outer: &Arc<[MeshAxis]>) -> Scope {
        let inner: Arc<[_]> = outer.iter().copied().chain(self.mesh.within(&boundary.axes)).collect();
        let sides = [(body.parameters(), &boundary.operands), (body.results(), &boundary.results)];
        let [parameters, results] = [0, 1].map(|side| {
            let inside = |((&value, sharding), &whole): ((&Value, &Sharding), &ArrayId)| {
                // Each axis outside runs over the manual cuts, which a small array stands for, and then over a part.
                let (dims, cuts) = (&body.ty(value).dims, self.mesh.refined(&boundary.cuts(sharding)));
                let mut rule = Rule::new([dims.len(); 3]);
                for (axis, (&size, parts)) in dims.iter().zip(cuts.parts()).enumerate() {
                    rule.add(parts, [(0, axis), (2, axis)]);
                    rule.add(size, [(1, axis), (2, axis)]);
                }
                let arrays = vec![self.fixed(cuts, outer), self.stated(sharding, dims, &inner), whole];
                self.link(rule.into(), arrays.clone(), vec![0, 1, 2], Priority::SameElements);
                arrays[1]
            };
            sides[side].0.iter().zip(sides[side].1).zip(outside[side]).map(inside).collect_vec()
        });
        self.scope(body, &parameters, results, &inner)
    }

    /// PartitionSpecs only grow, so each link is followed a few times at most.
    fn spread(&mut self) {
        let Self { arrays, links, .. } = self;
        let mut pending: BTreeSet<_> = links.iter().enumerate().map(|(index, link)| (link.priority, index)).collect();
        while let Some((_, index)) = pending.pop_first() {
            let link = &links[index];
            let sources =
                link.precedence.iter().map(|&position| (position, &arrays[link.arrays[position]].sharding.spec));
            let assignment = Assignment::following(&link.rule, sources);
            for (position, &array) in link.arrays.iter().enumerate() {
                if arrays[array].extend(&assignment.spec(position)) {
                    pending.extend(arrays[array].links.iter().map(|&index| (links[index].priority, index)));
                }
            }
        }
    }
}

impl Array {
    /// Takes what it can of `offered` without undoing any cut, and says whether that was anything.
    fn extend(&mut self, offered: &PartitionSpec) -> bool {
        let (Sharding { spec, is_open, unreduced }, mut has_grown) = (&mut self.sharding, false);
        for (axis, offered) in offered.0.iter().enumerate().filter(|&(axis, _)| is_open[axis]) {
            for cut in offered.strip_prefix(&spec.0[axis][..]).unwrap_or_default() {
                if self.manual.contains(cut) || spec.0.iter().chain([&*unreduced]).any(|cuts| cuts.contains(cut)) {
                    break;
                }
                spec.0[axis].push(*cut);
                has_grown = true;
            }
        }
        has_grown
    }
}
