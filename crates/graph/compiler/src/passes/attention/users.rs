//! Lists the nodes that use each value of a graph.

use std::ops::Index;

use cranelift_entity::SecondaryMap;
use ferrox_ir::{Graph, NodeId, Value};
use smallvec::SmallVec;

/// `None` stands for the graph's results.
pub struct Users(SecondaryMap<Value, SmallVec<[Option<NodeId>; 2]>>);

impl Users {
    pub fn of(graph: &Graph) -> Self {
        let mut users = Self(SecondaryMap::new());
        for (id, node) in graph.nodes() {
            node.operands.iter().for_each(|&operand| users.0[operand].push(Some(id)));
        }
        graph.results().iter().for_each(|&result| users.0[result].push(None));
        users
    }
}

impl Index<Value> for Users {
    type Output = [Option<NodeId>];

    fn index(&self, value: Value) -> &Self::Output {
        &self.0[value]
    }
}
