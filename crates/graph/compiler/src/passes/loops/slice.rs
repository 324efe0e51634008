//! Undoes `vmap`: the graph of one slice, in which every cut axis has size 1.

use std::sync::Arc;

use ferrox_ir::{Builder, Dims, Graph, Op, SliceAxis, Slicing, TensorType, Value};

use super::axes::{AxisClasses, Class, Numbering};
use super::guards::speculate;
use super::predicate::{BatchedTerm, assuming};

/// How `graph` is cut along `cut`, and what each slice computes.
pub fn one_of(graph: &Graph, classes: &AxisClasses, cut: &[Class]) -> (Slicing, Graph) {
    let axes = |values: &[Value]| {
        values
            .iter()
            .map(|&value| cut.iter().map(|&class| classes.axis(graph, &classes.top, value, class)).collect())
            .collect()
    };
    let size =
        |&class: &Class| graph.results().iter().map(|&value| classes.size(graph, value, class)).max().unwrap_or(1);
    let slicing = Slicing {
        counts: cut.iter().map(size).collect(),
        operand_axes: axes(graph.parameters()),
        result_axes: axes(graph.results()),
        threads: 1,
    };
    (slicing, shrink(graph, classes, &classes.top, cut))
}

fn shrink(graph: &Graph, classes: &AxisClasses, numbering: &Numbering, cut: &[Class]) -> Graph {
    let cut_axes = |value: Value| cut.iter().filter_map(move |&class| classes.axis(graph, numbering, value, class));
    let shrunk = |value: Value| {
        let mut dims: Dims = graph.ty(value).dims.clone();
        cut_axes(value).for_each(|axis| dims[axis] = 1);
        TensorType { element: graph.ty(value).element, dims }
    };
    let (mut b, parameters) = Builder::with_parameters(graph.parameters().iter().map(|&value| shrunk(value)));
    let mut inner_numberings = graph.nodes().filter_map(|(id, _)| numbering.regions.get(&id));
    let results = b.inline_with(graph, &parameters, |b, node, operands| {
        let mut op = node.op.clone();
        if op.is_control_flow() {
            let inner = inner_numberings.next().expect("all control flow is numbered");
            for (region, numbering) in op.regions_mut().into_iter().zip(inner) {
                *region = Arc::new(shrink(region, classes, numbering, cut));
            }
        }
        match &mut op {
            Op::Broadcast { dims, .. } | Op::Reshape(dims) | Op::DynamicSlice(dims) => {
                *dims = shrunk(node.result()).dims
            }
            Op::Iota { ty, .. } => *ty = shrunk(node.result()),
            Op::Slice(axes) => cut_axes(node.result()).for_each(|axis| axes[axis] = SliceAxis::range(0, 1)),
            Op::Gather { sizes, .. } => cut_axes(node.operands[0]).for_each(|axis| sizes[axis] = sizes[axis].min(1)),
            Op::While { condition, body } if body.has_effects() && has_cut_tests(&node.op, condition) => {
                return speculate::with_idle_iteration(b, condition, body, operands);
            }
            Op::While { condition, body } => *body = assuming(condition, body),
            _ => {}
        }
        b.push(op, operands)
    });
    b.finish(&results)
}

/// Whether a slice's `condition` tests only that slice, where the `whole` loop tested a batch.
fn has_cut_tests(whole: &Op, condition: &Graph) -> bool {
    let count = |condition: &Graph| BatchedTerm::of(condition).map(|term| condition.ty(term.tests).count());
    count(condition).is_some_and(|own| Some(own) != count(whole.regions()[0]))
}
