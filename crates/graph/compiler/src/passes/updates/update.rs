//! A scatter of one array or a dynamic update, seen as values that go into some windows of a target.

use std::iter::successors;

use ferrox_ir::{BinaryOp, Builder, Dims, Graph, Indexing, Literal, Monoid, Op, Region, TensorType, Value, Values};
use ferrox_ir::{other_axes, region};

#[derive(Clone)]
pub struct Update {
    op: Op,
    pub result: Value,
    pub target: Value,
    pub values: Value,
    /// A scatter's indices, or a dynamic update's starts.
    pub places: Values,
}

/// How a value is combined with the element that it lands on.
#[derive(Clone, Copy, PartialEq)]
pub enum Combiner {
    Overwrite,
    Monoid(Monoid),
}

impl Update {
    /// The update that gives `result`, if one does.
    pub fn of(graph: &Graph, result: Value) -> Option<Self> {
        let node = graph.producer(result);
        let (target, values, places) = match (&node.op, &node.operands[..]) {
            (Op::DynamicUpdateSlice, [target, values, starts @ ..]) => (*target, *values, starts.into()),
            (Op::Scatter { .. }, &[target, indices, values]) => (target, values, [indices][..].into()),
            _ => return None,
        };
        Some(Self { op: node.op.clone(), result, target, values, places })
    }

    /// The updates that lead to `result`, the last one first.
    pub fn chain(graph: &Graph, result: Value) -> impl Iterator<Item = Self> {
        successors(Self::of(graph, result), |update| Self::of(graph, update.target))
    }

    /// `None` for a scatter with any other body.
    pub fn combiner(&self) -> Option<Combiner> {
        match &self.op {
            Op::Scatter { body, .. } if body.results() != &body.parameters()[1..] => {
                Monoid::of(body).map(Combiner::Monoid)
            }
            _ => Some(Combiner::Overwrite),
        }
    }

    /// `None` for a dynamic update.
    pub fn indexing(&self) -> Option<&Indexing> {
        if let Op::Scatter { indexing, .. } = &self.op { Some(indexing) } else { None }
    }

    /// Whether two values may land on one element.
    pub fn may_collide(&self, graph: &Graph) -> bool {
        let Op::Scatter { indexing, unique: false, .. } = &self.op else { return false };
        let window = graph.ty(self.values).sizes_of(&indexing.window_axes);
        let batch = graph.ty(self.target).sizes_of(&indexing.operand_batch_axes);
        graph.ty(self.values).count() > window.iter().chain(&batch).product()
    }

    /// A window's size along each axis of the target.
    pub fn window(&self, graph: &Graph) -> Dims {
        let size = |axis| self.window_axis(graph, axis).map_or(1, |axis| graph.ty(self.values).dims[axis]);
        (0..graph.ty(self.target).rank()).map(size).collect()
    }

    /// The axis of the values that runs through a window along the target's `axis`, unless they have none.
    fn window_axis(&self, graph: &Graph, axis: usize) -> Option<usize> {
        let Some(indexing) = self.indexing() else { return Some(axis) };
        let kept = other_axes(graph.ty(self.target).rank(), &[&indexing.collapsed_axes, &indexing.operand_batch_axes]);
        Some(indexing.window_axes[kept.iter().position(|&other| other == axis)?])
    }

    /// The axis of the values that lines up with all of the target's `axis`, wherever the windows are.
    pub fn parallel_axis(&self, graph: &Graph, axis: usize) -> Option<usize> {
        let values = graph.ty(self.values);
        let batch_axis = self.indexing().and_then(|indexing| {
            let batch = indexing.index_batch_axes[indexing.operand_batch_axes.iter().position(|&at| at == axis)?];
            let index_axes = other_axes(values.rank(), &[&indexing.window_axes]);
            Some(index_axes[batch - usize::from(batch > indexing.index_vector_axis)])
        });
        let is_whole = |&along: &usize| values.dims[along] == graph.ty(self.target).dims[axis];
        batch_axis.or_else(|| self.window_axis(graph, axis).filter(is_whole))
    }

    /// What `array` holds in the windows, in the shape of the values. For a window out of bounds, which a scatter
    /// drops, it is whatever a gather finds.
    pub fn read(&self, b: &mut Builder, array: Value) -> Value {
        let sizes = self.window(b);
        let op = match self.indexing() {
            Some(indexing) => Op::Gather { indexing: Box::new(indexing.clone()), sizes },
            None => Op::DynamicSlice(sizes),
        };
        b.op(op, &[&[array], &self.places[..]].concat())
    }

    /// The same update of another target, with other values.
    pub fn apply(&self, b: &mut Builder, target: Value, values: Value) -> Value {
        match self.op {
            Op::DynamicUpdateSlice => b.op(self.op.clone(), &[&[target, values], &self.places[..]].concat()),
            _ => b.op(self.op.clone(), &[target, self.places[0], values]),
        }
    }

    /// `target`, with `values` in the windows.
    pub fn overwrite(&self, b: &mut Builder, target: Value, values: Value) -> Value {
        let scalars = vec![TensorType::scalar(b.element(target)); 2];
        self.with_body(region(scalars, |_, pair| pair[1..].into())).apply(b, target, values)
    }

    /// `target`, with the values added to what its windows hold.
    pub fn add_to(&self, b: &mut Builder, target: Value) -> Value {
        let mut values = self.values;
        if self.op == Op::DynamicUpdateSlice {
            let old = self.read(b, target);
            values = b.add(old, values);
        }
        self.with_body(Monoid { op: BinaryOp::Add, element: b.element(target) }.region()).apply(b, target, values)
    }

    fn with_body(&self, new: Region) -> Self {
        let mut update = self.clone();
        if let Op::Scatter { body, .. } = &mut update.op {
            *body = new;
        }
        update
    }
}

/// The operand that leaves every other one as it is, down to the sign of a zero.
pub fn exact_identity(monoid: Monoid) -> Option<Literal> {
    match monoid.op {
        _ if monoid.element.is_complex() => None,
        BinaryOp::Add => Some(Literal::scalar(monoid.element, -0.0)),
        _ => Some(monoid.identity()),
    }
}
