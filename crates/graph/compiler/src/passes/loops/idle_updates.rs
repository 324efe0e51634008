//! Drops the updates that leave their targets as they are, which is what remains of a masked update in a slice that is
//! done.
//!
//! With 64-bit indices, JAX narrows the index of a write but not always that of the read beside it. The two are taken
//! to be the same, as the program means them to be. They differ only for an index that does not fit in 32 bits.

use ferrox_fusion::strip_reshapes;
use ferrox_ir::{BinaryOp, Dims, Direction, ElementType, Graph, Indexing, Op, Value, other_axes, rewrite};
use itertools::Itertools;

use crate::passes::updates::update::{Combiner, Update, exact_identity};

/// Where in an array each element of a gather, or each value of a scatter, lies. Axes of one element are left out, since
/// JAX spells them differently for a read and for a write.
#[derive(PartialEq)]
struct Footprint {
    window: Dims,
    /// For each axis of the array, where the windows start, unless that is always zero.
    starts: Vec<Option<Start>>,
    /// For each axis of the elements: the array's axis that it runs along, or `None` if it only counts windows.
    axes: Vec<(usize, Option<usize>)>,
}

#[derive(Clone, PartialEq)]
struct Start {
    indices: Value,
    /// If each index is a vector, the axis of those vectors and the component.
    component: Option<(usize, usize)>,
    /// What is added to a negative index, as in `x[-1]`.
    wrap: i128,
}

pub fn without(graph: &Graph) -> Graph {
    rewrite(graph, &mut |b, op, operands| {
        let result = matches!(op, Op::Scatter { .. } | Op::DynamicUpdateSlice).then(|| b.op(op.clone(), operands))?;
        Some([unchanged_target(b, result)?][..].into())
    })
}

fn unchanged_target(graph: &Graph, result: Value) -> Option<Value> {
    let update = Update::of(graph, result)?;
    let is_idle = match update.combiner()? {
        Combiner::Monoid(monoid) => {
            graph.splat(update.values).is_some_and(|all| Some(all) == exact_identity(monoid).as_ref())
        }
        Combiner::Overwrite => {
            let read = graph.producer(strip_reshapes(graph, update.values));
            let (indexing, window) = match &read.op {
                Op::Gather { indexing, sizes } => (Some(&**indexing), sizes),
                Op::DynamicSlice(sizes) => (None, sizes),
                _ => return None,
            };
            read.operands[0] == update.target
                && Footprint::of(graph, update.target, indexing, window, &read.operands[1..], read.result())
                    == Footprint::of(
                        graph,
                        update.target,
                        update.indexing(),
                        &update.window(graph),
                        &update.places,
                        update.values,
                    )
        }
    };
    is_idle.then_some(update.target)
}

impl Footprint {
    /// `places` are the indices if there is an `indexing`, and else a start for each axis.
    fn of(
        graph: &Graph,
        array: Value,
        indexing: Option<&Indexing>,
        window: &Dims,
        places: &[Value],
        elements: Value,
    ) -> Self {
        let (dims, sizes) = (&graph.ty(array).dims, &graph.ty(elements).dims);
        let mut starts = vec![None; dims.len()];
        let mut along = (0..sizes.len()).map(Some).collect_vec();
        match indexing {
            None => starts = places.iter().map(|&start| Some(Start::of(graph, start))).collect(),
            Some(indexing) => {
                for (position, &axis) in indexing.indexed_axes.iter().enumerate() {
                    starts[axis] = Some(component(graph, places[0], indexing, position));
                }
                along.fill(None);
                let kept = other_axes(dims.len(), &[&indexing.collapsed_axes, &indexing.operand_batch_axes]);
                indexing.window_axes.iter().zip(kept).for_each(|(&own, axis)| along[own] = Some(axis));
                let index_axes = other_axes(sizes.len(), &[&indexing.window_axes]);
                for (&batch, &axis) in indexing.index_batch_axes.iter().zip(&indexing.operand_batch_axes) {
                    along[index_axes[batch - usize::from(batch > indexing.index_vector_axis)]] = Some(axis);
                }
            }
        }
        // A window that fills its axis starts at zero, or is dropped by the scatter.
        (0..dims.len()).filter(|&axis| window[axis] == dims[axis]).for_each(|axis| starts[axis] = None);
        let axes = sizes.iter().copied().zip(along).filter(|&(size, _)| size > 1).collect();
        Self { window: window.clone(), starts, axes }
    }
}

fn component(graph: &Graph, indices: Value, indexing: &Indexing, position: usize) -> Start {
    let (node, components) = (graph.producer(indices), indexing.indexed_axes.len());
    match node.op {
        _ if components == 1 => Start::of(graph, indices),
        Op::Concatenate(axis) if axis == indexing.index_vector_axis && node.operands.len() == components => {
            Start::of(graph, node.operands[position])
        }
        _ => Start { indices, component: Some((indexing.index_vector_axis, position)), wrap: 0 },
    }
}

impl Start {
    fn of(graph: &Graph, indices: Value) -> Self {
        let indices = unconverted(graph, indices);
        let (indices, wrap) = unwrapped(graph, indices).unwrap_or((indices, 0));
        Self { indices: unconverted(graph, indices), component: None, wrap }
    }
}

fn unconverted(graph: &Graph, indices: Value) -> Value {
    let (indices, is_index) =
        (strip_reshapes(graph, indices), |element| matches!(element, ElementType::I32 | ElementType::I64));
    let node = graph.producer(indices);
    match node.op {
        Op::Convert(to) if is_index(to) && is_index(graph.ty(node.operands[0]).element) => {
            unconverted(graph, node.operands[0])
        }
        _ => indices,
    }
}

/// The `i` and the `n` of `select(i < 0, i + n, i)`.
fn unwrapped(graph: &Graph, indices: Value) -> Option<(Value, i128)> {
    let &[is_negative, moved, index] = graph.operands_of(indices, &Op::Select)? else { return None };
    let constant = |value, op| {
        let sides = graph.operands_of(value, &op).filter(|sides| sides[0] == index)?;
        Some(graph.splat(sides[1])?.integer_at(0))
    };
    let limit = constant(is_negative, Op::Compare { direction: Direction::Lt, total_order: false })?;
    (limit == 0).then_some((index, constant(moved, Op::Binary(BinaryOp::Add))?))
}
