//! Turns the scatter that puts an updated layer back in its stack into a dynamic update, which `caches` can remove.
//!
//! A scatter drops a window that is out of bounds, where a dynamic update moves it. So the position must be known to be
//! in bounds: it is a constant, or follows from a loop's counter.
//!
//! ```text
//! stack = scatter stack, [i], own      =>      stack = dynamic-update-slice stack, (reshape own), i, 0, 0
//! ```

use cranelift_entity::SecondaryMap;
use ferrox_fusion::strip_reshapes;
use ferrox_ir::{Builder, Dims, ElementType, Graph, Literal, Node, Op, Value, other_axes, rewrite_graph};
use smallvec::smallvec;

use crate::Context;
use crate::passes::scans::form::{Progressions, progressions};

/// The loop of which a graph is the body: its trip count, and the integers that follow from its counters.
type Counters = (usize, Progressions);

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if graph.any_node(&puts_back) { within(graph, None, cx) } else { graph.clone() }
}

fn within(graph: &Graph, counters: Option<&Counters>, cx: &Context) -> Graph {
    let mut built = SecondaryMap::<Value, Option<Value>>::new();
    rewrite_graph(graph, |b, node, operands| {
        let results = match starts_in_bounds(graph, node, counters) {
            Some((sizes, starts)) if cx.allows("store a layer as a slice", node) => {
                let start = |start: Start| match start {
                    Start::Known(at) => index(b, at),
                    Start::Counted(value) => {
                        let value = built[value].or_else(|| Some(b.parameters()[graph.parameter_position(value)?]));
                        b.reshape(value.expect("an index precedes its scatter"), &[])
                    }
                };
                let starts: Vec<_> = starts.into_iter().map(start).collect();
                let widest = starts.iter().map(|&start| b.element(start)).max_by_key(|element| element.bits());
                let mut update = vec![operands[0], b.reshape(operands[2], &sizes)];
                update.extend(starts.into_iter().map(|start| b.convert(start, widest.unwrap_or(ElementType::I32))));
                smallvec![b.op(Op::DynamicUpdateSlice, &update)]
            }
            _ => {
                let inner = match &node.op {
                    Op::Repeat { count, body } => usize::try_from(*count)
                        .ok()
                        .map(|count| (count, progressions(graph, count, body, &node.operands))),
                    _ => None,
                };
                b.push(node.op.with_bodies(|body| within(body, inner.as_ref(), cx)), operands)
            }
        };
        node.results().zip(&results).for_each(|(old, &new)| built[old] = Some(new));
        results
    })
}

#[derive(Clone, Copy)]
enum Start {
    Known(i128),
    /// An integer of one element.
    Counted(Value),
}

fn index(b: &mut Builder, at: i128) -> Value {
    b.constant(Literal::integer(ElementType::index_for(at as usize + 1), at))
}

/// Whether the node is a scatter that overwrites its target with an array that has itself been updated.
fn puts_back(graph: &Graph, node: &Node) -> bool {
    let (Op::Scatter { body, .. }, &[_, _, new]) = (&node.op, &node.operands[..]) else { return false };
    let source = &graph.producer(strip_reshapes(graph, new)).op;
    body.results() == &body.parameters()[1..]
        && matches!(source, Op::Scatter { .. } | Op::DynamicUpdateSlice | Op::Concatenate(_))
}

/// The sizes and starts of the window, if the node puts back just one, and that is in bounds.
fn starts_in_bounds(graph: &Graph, node: &Node, counters: Option<&Counters>) -> Option<(Dims, Vec<Start>)> {
    let Op::Scatter { indexing, .. } = &node.op else { return None };
    let [stack, indices, new] = node.operands[..].try_into().ok().filter(|_| puts_back(graph, node))?;
    let dims = &graph.ty(stack).dims;
    if graph.ty(indices).count() != indexing.indexed_axes.len() || !indexing.operand_batch_axes.is_empty() {
        return None;
    }
    let (mut sizes, mut starts) = (Dims::from_elem(1, dims.len()), vec![Start::Known(0); dims.len()]);
    for (axis, &source) in other_axes(dims.len(), &[&indexing.collapsed_axes]).into_iter().zip(&indexing.window_axes) {
        sizes[axis] = graph.ty(new).dims[source];
    }
    for (position, &axis) in indexing.indexed_axes.iter().enumerate() {
        starts[axis] = component(graph, indices, position)?;
        let ends = match starts[axis] {
            Start::Known(at) => [at; 2],
            Start::Counted(value) => counters.and_then(|(count, known)| Some(known[value]?.ends(*count)))?,
        };
        ends.iter().all(|end| (0..=(dims[axis] - sizes[axis]) as i128).contains(end)).then_some(())?;
    }
    (graph.ty(new).count() == sizes.iter().product::<usize>()).then_some((sizes, starts))
}

/// One element of a vector of indices.
fn component(graph: &Graph, indices: Value, position: usize) -> Option<Start> {
    let indices = strip_reshapes(graph, indices);
    let node = graph.producer(indices);
    match &node.op {
        Op::Constant(literal) => Some(Start::Known(literal.integer_at(position))),
        Op::Broadcast { .. } if graph.ty(node.operands[0]).count() == 1 => component(graph, node.operands[0], 0),
        Op::Concatenate(_) if node.operands.len() == graph.ty(indices).count() => {
            component(graph, node.operands[position], 0)
        }
        _ => (graph.ty(indices).count() == 1).then_some(Start::Counted(indices)),
    }
}
