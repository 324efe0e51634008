//! Defines graphs, their nodes and values, and the [`Module`] that holds a whole program.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use cranelift_entity::{EntityRef, PrimaryMap, SecondaryMap, entity_impl};
use smallvec::SmallVec;

use crate::{Formats, Literal, Location, Op, Partitioning, TensorType};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(u32);
entity_impl!(NodeId, "node");

/// One result of a node.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(u32);
entity_impl!(Value, "%");

pub type Values = SmallVec<[Value; 4]>;
pub type Region = Arc<Graph>;

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub operands: Values,
    pub location: Option<Arc<Location>>,
    pub(crate) first_result: u32,
    pub(crate) result_count: u32,
}

impl Node {
    pub fn results(&self) -> impl ExactSizeIterator<Item = Value> + DoubleEndedIterator + Clone + use<> {
        (self.first_result..self.first_result + self.result_count).map(Value)
    }

    /// The first result, which for most ops is the only one. A loop or a branch that runs only for its effects has none.
    pub fn result(&self) -> Value {
        debug_assert!(self.result_count > 0, "this {} has no result", self.op.name());
        Value(self.first_result)
    }
}

/// Nodes in topological order, none of them dead. Equality is structural, and ignores locations.
#[derive(Clone, Default)]
pub struct Graph {
    pub(crate) nodes: PrimaryMap<NodeId, Node>,
    pub(crate) values: PrimaryMap<Value, (TensorType, NodeId)>,
    pub(crate) parameters: Vec<Value>,
    pub(crate) results: Vec<Value>,
    pub(crate) has_effects: bool,
    pub(crate) fingerprint: u64,
}

impl Graph {
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = (NodeId, &Node)> + DoubleEndedIterator {
        self.nodes.iter()
    }

    #[inline]
    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }

    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    pub fn parameters(&self) -> &[Value] {
        &self.parameters
    }

    pub fn results(&self) -> &[Value] {
        &self.results
    }

    #[inline]
    pub fn ty(&self, value: Value) -> &TensorType {
        &self.values[value].0
    }

    pub fn types(&self, values: &[Value]) -> Vec<TensorType> {
        values.iter().map(|&value| self.ty(value).clone()).collect()
    }

    #[inline]
    pub fn producer_id(&self, value: Value) -> NodeId {
        self.values[value].1
    }

    #[inline]
    pub fn producer(&self, value: Value) -> &Node {
        &self.nodes[self.producer_id(value)]
    }

    /// Which of its producer's results `value` is.
    pub fn result_index(&self, value: Value) -> usize {
        value.index() - self.producer(value).result().index()
    }

    /// Which of the graph's parameters `value` is, if it is one.
    pub fn parameter_position(&self, value: Value) -> Option<usize> {
        if let Op::Parameter(position, _) = self.producer(value).op { Some(position) } else { None }
    }

    /// The operands of `value`'s producer, if that is `op`.
    pub fn operands_of(&self, value: Value, op: &Op) -> Option<&[Value]> {
        let node = self.producer(value);
        (node.op == *op).then_some(&node.operands)
    }

    pub fn has_effects(&self) -> bool {
        self.has_effects
    }

    /// The scalar that fills `value`, if it is a scalar constant or a broadcast of one.
    pub fn splat(&self, value: Value) -> Option<&Literal> {
        let node = self.producer(value);
        match &node.op {
            Op::Constant(literal) if literal.ty().rank() == 0 => Some(literal),
            Op::Broadcast { .. } => self.splat(node.operands[0]),
            _ => None,
        }
    }

    /// How often each value is an operand or a result.
    pub fn use_counts(&self) -> SecondaryMap<Value, u32> {
        let mut counts = SecondaryMap::with_capacity(self.values.len());
        for &value in self.nodes.values().flat_map(|node| &node.operands).chain(&self.results) {
            counts[value] += 1;
        }
        counts
    }

    /// Whether `test` holds for a node of this graph or of any region inside it.
    pub fn any_node(&self, test: &impl Fn(&Graph, &Node) -> bool) -> bool {
        self.nodes.values().any(|node| test(self, node) || node.op.regions().iter().any(|region| region.any_node(test)))
    }
}

impl PartialEq for Graph {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
            && self.results == other.results
            && self.nodes.values().map(|n| (&n.op, &n.operands)).eq(other.nodes.values().map(|n| (&n.op, &n.operands)))
    }
}

impl Eq for Graph {}

impl Hash for Graph {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.fingerprint);
    }
}

/// What a program may do with the memory of one of its arguments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Donation {
    #[default]
    Kept,
    /// It may hold any result of its size.
    Donated,
    /// It should hold this result.
    AliasedTo(usize),
}

/// A whole program, with every call inlined.
#[derive(Clone, Debug)]
pub struct Module {
    pub name: String,
    pub main: Graph,
    /// One for each parameter of `main`.
    pub donations: Vec<Donation>,
    pub formats: Formats,
    /// `None` for one device.
    pub partitioning: Option<Partitioning>,
}
