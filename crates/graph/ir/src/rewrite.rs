//! Copies a graph into a builder while replacing some of its nodes. Nearly every pass is written with
//! [`rewrite_graph`].

use std::sync::Arc;

use cranelift_entity::EntityRef;
use smallvec::smallvec;

use crate::{Builder, Graph, Node, Op, Value, Values};

impl Builder {
    /// Adds the nodes of `graph`, applied to `arguments`, and returns its results.
    pub fn inline(&mut self, graph: &Graph, arguments: &[Value]) -> Values {
        self.inline_with(graph, arguments, |builder, node, operands| builder.push(node.op.clone(), operands))
    }

    /// Like [`Builder::inline`], but `translate` builds each node from its already translated operands.
    pub fn inline_with(
        &mut self,
        graph: &Graph,
        arguments: &[Value],
        mut translate: impl FnMut(&mut Builder, &Node, &[Value]) -> Values,
    ) -> Values {
        let own_location = self.location();
        let mut translated: Vec<Value> = Vec::with_capacity(graph.value_count());
        for (_, node) in graph.nodes() {
            if let Op::Parameter(index, _) = node.op {
                translated.push(arguments[index]);
                continue;
            }
            let operands: Values = node.operands.iter().map(|operand| translated[operand.index()]).collect();
            if node.location.is_some() {
                self.locate(node.location.clone());
            }
            let results = translate(self, node, &operands);
            assert_eq!(results.len(), node.results().len(), "a rewrite of {} lost a result", node.op.name());
            translated.extend(results);
        }
        self.locate(own_location);
        graph.results().iter().map(|result| translated[result.index()]).collect()
    }

    /// Applies a region of scalars to each element of `arguments`, which have one shape.
    pub fn map(&mut self, region: &Graph, arguments: &[Value]) -> Values {
        let dims = self.dims(arguments[0]);
        self.inline_with(region, arguments, |builder, node, operands| match &node.op {
            Op::Constant(literal) => smallvec![builder.filled(literal.clone(), &dims)],
            Op::Broadcast { .. } | Op::Reshape(_) => operands.into(),
            op => builder.push(op.clone(), operands),
        })
    }
}

impl Op {
    /// The op, with `pass` applied to the regions that it runs as programs of their own.
    pub fn with_bodies(&self, mut pass: impl FnMut(&Graph) -> Graph) -> Self {
        let mut op = self.clone();
        if op.is_control_flow() {
            op.regions_mut().into_iter().for_each(|region| *region = pass(region).into());
        }
        op
    }
}

impl Graph {
    /// The graph, with `pass` applied to the bodies of its loops and branches.
    pub fn with_bodies(&self, mut pass: impl FnMut(&Graph) -> Graph) -> Self {
        rewrite_graph(self, |builder, node, operands| builder.push(node.op.with_bodies(&mut pass), operands))
    }
}

/// Rebuilds one graph, with the same parameters, leaving its regions to `translate`.
pub fn rewrite_graph(graph: &Graph, translate: impl FnMut(&mut Builder, &Node, &[Value]) -> Values) -> Graph {
    let (mut builder, parameters) = Builder::with_parameters(graph.types(graph.parameters()));
    let results = builder.inline_with(graph, &parameters, translate);
    builder.finish(&results)
}

/// Rebuilds a graph and all its regions, innermost first. `rule` returns a node's replacement, or `None` to keep it.
pub fn rewrite(graph: &Graph, rule: &mut impl FnMut(&mut Builder, &Op, &[Value]) -> Option<Values>) -> Graph {
    rewrite_graph(graph, |builder, node, operands| {
        let mut op = node.op.clone();
        for region in op.regions_mut() {
            *region = Arc::new(rewrite(region, rule));
        }
        rule(builder, &op, operands).unwrap_or_else(|| builder.push(op, operands))
    })
}
