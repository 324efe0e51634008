//! [`Builder`] is the only way to make a graph. It infers each new node's types, reuses an equal node if there is one,
//! and drops dead nodes when it finishes.

use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use cranelift_entity::{EntityRef, EntitySet};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHasher};

use crate::infer::infer;
use crate::{Graph, Location, Node, NodeId, Op, Region, TensorType, TypeError, Value, Values};

/// A graph under construction; it dereferences to what has been built so far.
#[derive(Default)]
pub struct Builder {
    graph: Graph,
    interned: FxHashMap<u64, NodeId>,
    location: Option<Arc<Location>>,
}

impl Deref for Builder {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

impl Builder {
    pub fn new() -> Self {
        Self::default()
    }

    /// A builder whose graph takes arguments of `types`, and those arguments.
    pub fn with_parameters(types: impl IntoIterator<Item = TensorType>) -> (Self, Vec<Value>) {
        let mut builder = Self::new();
        let parameters = types.into_iter().map(|ty| builder.parameter(ty)).collect();
        (builder, parameters)
    }

    /// Sets the location of the nodes that follow.
    pub fn locate(&mut self, location: Option<Arc<Location>>) {
        self.location = location;
    }

    /// The location that new nodes get.
    pub fn location(&self) -> Option<Arc<Location>> {
        self.location.clone()
    }

    pub fn parameter(&mut self, ty: TensorType) -> Value {
        let op = Op::Parameter(self.graph.parameters.len(), ty.clone());
        let value = self.append(op, &[], [ty]).result();
        self.graph.parameters.push(value);
        value
    }

    /// Adds a node, or finds its twin, and returns its results.
    pub fn try_push(&mut self, op: Op, operands: &[Value]) -> Result<Values, TypeError> {
        let key = FxBuildHasher.hash_one((&op, operands));
        if let Some(twin) = self.interned.get(&key).map(|&id| self.graph.node(id))
            && twin.op == op
            && twin.operands[..] == *operands
        {
            return Ok(twin.results().collect());
        }
        let types = infer(&self.graph, &op, operands)?;
        if op.has_effects() {
            self.graph.has_effects = true;
        } else if !matches!(op, Op::Barrier | Op::Undefined(_)) && !op.places_an_array() {
            self.interned.insert(key, self.graph.nodes.next_key());
        }
        Ok(self.append(op, operands, types).results().collect())
    }

    /// Like [`Builder::try_push`], for passes, in which an ill-typed node is a bug.
    #[track_caller]
    pub fn push(&mut self, op: Op, operands: &[Value]) -> Values {
        match self.try_push(op, operands) {
            Ok(results) => results,
            Err(error) => panic!("{error}"),
        }
    }

    /// Like [`Builder::push`], for an op with one result.
    #[track_caller]
    pub fn op(&mut self, op: Op, operands: &[Value]) -> Value {
        self.push(op, operands)[0]
    }

    /// Ends the graph, and drops the nodes that neither `results` nor an effect needs.
    pub fn finish(mut self, results: &[Value]) -> Graph {
        self.graph.results = results.to_vec();
        let mut graph = without_dead_nodes(self.graph);
        let mut hasher = FxHasher::default();
        for node in graph.nodes.values() {
            (&node.op, &node.operands).hash(&mut hasher);
        }
        graph.results.hash(&mut hasher);
        graph.fingerprint = hasher.finish();
        graph
    }

    fn append(&mut self, op: Op, operands: &[Value], types: impl IntoIterator<Item = TensorType>) -> &Node {
        let Graph { nodes, values, .. } = &mut self.graph;
        let (id, first_result) = (nodes.next_key(), values.len() as u32);
        for ty in types {
            values.push((ty, id));
        }
        let result_count = values.len() as u32 - first_result;
        nodes.push(Node { op, operands: operands.into(), location: self.location.clone(), first_result, result_count });
        &nodes[id]
    }
}

/// The region that takes arguments of `types`, and returns what `build` makes of them.
pub fn region(
    types: impl IntoIterator<Item = TensorType>,
    build: impl FnOnce(&mut Builder, &[Value]) -> Values,
) -> Region {
    let (mut builder, parameters) = Builder::with_parameters(types);
    let results = build(&mut builder, &parameters);
    Arc::new(builder.finish(&results))
}

fn without_dead_nodes(graph: Graph) -> Graph {
    let mut live = EntitySet::with_capacity(graph.nodes.len());
    live.extend(graph.results.iter().chain(&graph.parameters).map(|&value| graph.producer_id(value)));
    for (id, node) in graph.nodes().rev() {
        if live.contains(id) || (graph.has_effects && node.op.has_effects()) {
            live.insert(id);
            live.extend(node.operands.iter().map(|&value| graph.producer_id(value)));
        }
    }
    if graph.nodes.keys().all(|id| live.contains(id)) {
        return graph;
    }

    let mut kept = Graph { has_effects: graph.has_effects, ..Graph::default() };
    let mut renamed = vec![Value::new(0); graph.values.len()];
    for (_, mut node) in graph.nodes.into_iter().filter(|(id, _)| live.contains(*id)) {
        let first_result = kept.values.len() as u32;
        for value in node.results() {
            renamed[value.index()] = kept.values.push((graph.values[value].0.clone(), kept.nodes.next_key()));
        }
        node.first_result = first_result;
        node.operands.iter_mut().for_each(|operand| *operand = renamed[operand.index()]);
        kept.nodes.push(node);
    }
    kept.parameters = graph.parameters.iter().map(|value| renamed[value.index()]).collect();
    kept.results = graph.results.iter().map(|value| renamed[value.index()]).collect();
    kept
}
