//! Axes with names, which keep their identity through transposes, reshapes, broadcasts and products.

use ferrox_ir::{Builder, Dims, Dot, Graph, Op, Value, other_axes, row_major_strides};
use smallvec::SmallVec;

/// An axis of the scores, or the features. None has size 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub name: usize,
    pub size: usize,
}

pub type Order = SmallVec<[Axis; 6]>;

/// A value whose elements, whatever its shape, lie in the order of these axes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array {
    pub value: Value,
    pub order: Order,
}

impl Axis {
    pub fn features(size: usize) -> Self {
        Self { name: usize::MAX, size }
    }

    pub fn is_features(&self) -> bool {
        self.name == usize::MAX
    }
}

pub fn sizes(axes: &[Axis]) -> Dims {
    axes.iter().map(|axis| axis.size).collect()
}

/// The run of `order` that each of `dims` covers, unless one cuts an axis.
pub fn groups(dims: &[usize], order: &[Axis]) -> Option<Vec<Order>> {
    let mut axes = order.iter().copied();
    let cover = |&size: &usize| {
        let (mut group, mut covered) = (Order::new(), 1);
        while covered < size {
            group.push(axes.next()?);
            covered *= group[group.len() - 1].size;
        }
        (covered == size).then_some(group)
    };
    dims.iter().map(cover).collect()
}

pub fn joined<'a>(groups: impl IntoIterator<Item = &'a Order>) -> Order {
    groups.into_iter().flatten().copied().collect()
}

impl Array {
    pub fn groups(&self, graph: &Graph) -> Option<Vec<Order>> {
        groups(&graph.ty(self.value).dims, &self.order)
    }

    pub fn has(&self, axis: Axis) -> bool {
        self.order.contains(&axis)
    }

    pub fn features(&self) -> Option<Axis> {
        self.order.iter().copied().find(Axis::is_features)
    }

    /// What this is a transpose, a reshape or a broadcast of.
    pub fn origin(&self, graph: &Graph) -> Self {
        let node = graph.producer(self.value);
        let order = match (&node.op, self.groups(graph)) {
            (Op::Reshape(_), _) => self.order.clone(),
            (Op::Transpose(permutation), Some(groups)) => {
                let mut unpermuted = groups.clone();
                permutation.iter().zip(groups).for_each(|(&axis, group)| unpermuted[axis] = group);
                joined(&unpermuted)
            }
            (Op::Broadcast { axes, .. }, Some(groups)) => {
                let kept = axes.iter().zip(&graph.ty(node.operands[0]).dims).filter(|(_, size)| **size > 1);
                joined(kept.map(|(&axis, _)| &groups[axis]))
            }
            _ => return self.clone(),
        };
        Self { value: node.operands[0], order }.origin(graph)
    }

    /// The origins of the operands of the product that this is, which must sum over one axis: their features.
    pub fn factors(&self, graph: &Graph) -> Option<[Self; 2]> {
        let node = graph.producer(self.value);
        let Op::Dot(dot) = &node.op else { return None };
        let groups = self.groups(graph)?;
        let (batch, free) = groups.split_at(dot.lhs_batch.len());
        let mut free = free.iter();
        let [lhs, rhs] = [0, 1].map(|side| {
            let (value, [batch_axes, summed, free_axes]) =
                (node.operands[side], dot_axes(graph, dot, node.operands[side], side));
            let mut own = vec![Order::new(); graph.ty(value).rank()];
            let named = batch_axes.iter().zip(batch).chain(free_axes.iter().zip(&mut free));
            named.for_each(|(&axis, group)| own[axis] = group.clone());
            own[only_large(graph, value, &summed)?]
                .push(Axis::features(graph.ty(value).sizes_of(&summed).iter().product()));
            Some(Self { value, order: joined(&own) }.origin(graph))
        });
        Some([lhs?, rhs?])
    }

    /// For a product of which this is the operand on `side`: the origin of the other, whose one free axis is its
    /// features, and the order of the result.
    pub fn partner(&self, graph: &Graph, dot: &Dot, side: usize, other: Value) -> Option<(Self, Order)> {
        let groups = self.groups(graph)?;
        let [batch, summed, free] = dot_axes(graph, dot, self.value, side);
        let [other_batch, other_summed, other_free] = dot_axes(graph, dot, other, 1 - side);
        let mut others = vec![Order::new(); graph.ty(other).rank()];
        for (&own, &axis) in batch.iter().chain(&summed).zip(other_batch.iter().chain(&other_summed)) {
            others[axis] = groups[own].clone();
        }
        let features = only_large(graph, other, &other_free)?;
        others[features].push(Axis::features(graph.ty(other).dims[features]));
        let mut kept = [joined(free.iter().map(|&axis| &groups[axis])), others[features].clone()];
        kept.rotate_left(side);
        let result = joined(batch.iter().map(|&axis| &groups[axis]).chain(&kept));
        Some((Self { value: other, order: joined(&others) }.origin(graph), result))
    }

    /// The array, with one dimension for each of `axes`, which include its own.
    pub fn spread(&self, b: &mut Builder, axes: &[Axis]) -> Value {
        let places = |of: &[Axis], within: &[Axis]| -> Dims {
            of.iter().filter_map(|axis| within.iter().position(|other| other == axis)).collect()
        };
        let separate = b.reshape(self.value, &sizes(&self.order));
        match axes.len() == self.order.len() {
            true => b.transpose(separate, &places(axes, &self.order)),
            false => b.broadcast(separate, &sizes(axes), &places(&self.order, axes)),
        }
    }

    /// The array that holds this one, through any slice; where this starts in it; and the stride of each of `axes`.
    pub fn located(&self, graph: &Graph, axes: &[Axis]) -> (Value, usize, Dims) {
        let node = graph.producer(self.value);
        let (holder, offset, strides) = match (&node.op, self.groups(graph)) {
            (Op::Slice(slice), Some(groups)) if graph.ty(node.operands[0]).count() <= i32::MAX as usize => {
                let whole = row_major_strides(&graph.ty(node.operands[0]).dims);
                let strides = itertools::izip!(&groups, slice, &whole).flat_map(|(group, axis, whole)| {
                    row_major_strides(&sizes(group)).into_iter().map(move |stride| stride * axis.stride * whole)
                });
                (
                    node.operands[0],
                    slice.iter().zip(&whole).map(|(axis, whole)| axis.start * whole).sum(),
                    strides.collect(),
                )
            }
            _ => (self.value, 0, row_major_strides(&sizes(&self.order))),
        };
        (holder, offset, self.strides(&strides, axes))
    }

    /// The stride of each of `axes`, given those of the array's own.
    pub fn strides(&self, own: &[usize], axes: &[Axis]) -> Dims {
        axes.iter()
            .map(|axis| self.order.iter().position(|other| other == axis).map_or(0, |position| own[position]))
            .collect()
    }
}

/// An operand's axes: of the batch, summed, and free.
fn dot_axes(graph: &Graph, dot: &Dot, operand: Value, side: usize) -> [Dims; 3] {
    let (batch, summed) = [(&dot.lhs_batch, &dot.lhs_contracting), (&dot.rhs_batch, &dot.rhs_contracting)][side];
    [batch.clone(), summed.clone(), other_axes(graph.ty(operand).rank(), &[batch, summed])]
}

/// The one of `axes` whose size is above 1.
fn only_large(graph: &Graph, value: Value, axes: &[usize]) -> Option<usize> {
    let mut large = axes.iter().copied().filter(|&axis| graph.ty(value).dims[axis] > 1);
    large.next().filter(|_| large.next().is_none())
}
