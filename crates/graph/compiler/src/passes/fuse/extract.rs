//! Builds the fuser's output: a graph in which each cluster that is a kernel has become one fusion op.

use ferrox_fusion::Group;
use ferrox_ir::{Builder, Graph, NodeId, Op, Value, Values};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::clusters::{ClusterId, Clusters};
use crate::Context;

impl Clusters<'_> {
    pub fn into_graph(mut self, cx: &Context) -> Graph {
        let graph = self.graph;
        let (mut b, parameters) = Builder::with_parameters(graph.types(graph.parameters()));
        let mut stored: FxHashMap<Value, Value> = graph.parameters().iter().copied().zip(parameters).collect();
        let operand = |b: &mut Builder, stored: &FxHashMap<Value, Value>, value: Value| {
            b.reshape(stored[&ferrox_fusion::strip_reshapes(graph, value)], &graph.ty(value).dims)
        };
        let usual = self.final_order();
        for id in self.with_low_peak(usual, cx) {
            let node = graph.node(self.all[id].roots[0]);
            if self.all[id].kernel.is_some() {
                let outputs = self.outputs(&[id]);
                if !outputs.is_empty() {
                    let results = self.push_fusion(&mut b, id, &outputs, &stored);
                    stored.extend(outputs.into_iter().zip(results));
                }
            } else if !matches!(node.op, Op::Parameter(..)) {
                b.locate(node.location.clone());
                let operands: Values = node.operands.iter().map(|&value| operand(&mut b, &stored, value)).collect();
                stored.extend(node.results().zip(b.push(node.op.clone(), &operands)));
            }
        }
        let results: Values = graph.results().iter().map(|&value| operand(&mut b, &stored, value)).collect();
        b.finish(&results)
    }

    fn push_fusion(
        &self,
        outer: &mut Builder,
        id: ClusterId,
        outputs: &[Value],
        stored: &FxHashMap<Value, Value>,
    ) -> Values {
        let graph = self.graph;
        let is_input = |value| self.is_input(value, &[id]);
        let group = Group { graph, outputs, is_input: &is_input };
        let ((body, inputs), nodes) = (group.extract(), group.contents().0);
        let work = |id: &&NodeId| {
            graph.node(**id).operands.first().filter(|_| !graph.node(**id).op.is_view()).map(|&v| graph.ty(v).count())
        };
        let located = nodes.iter().filter(|&&id| graph.node(id).location.is_some());
        outer.locate(located.max_by_key(work).and_then(|&id| graph.node(id).location.clone()));
        outer.push(Op::Fusion(body.into()), &inputs.iter().map(|input| stored[input]).collect_vec())
    }
}
