//! Finds the axes along which a graph is a batch of independent computations, as `vmap` makes them.
//!
//! Axes that an op pairs element by element fall into one class. A class is independent unless some op moves data
//! along one of its axes, or an array has two of them.

use cranelift_entity::SecondaryMap;
use ferrox_ir::{Graph, Indexing, Linalg, Node, NodeId, Op, PadAxis, SliceAxis, Value, WindowAxis, other_axes};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::predicate::batched_test;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Class(usize);

/// The class of every axis along which data moves.
const MIXED: usize = 0;

/// The numbers of the axes of one graph's values, and of the graphs inside it.
#[derive(Default)]
pub struct Numbering {
    first_axes: SecondaryMap<Value, usize>,
    pub regions: FxHashMap<NodeId, Vec<Numbering>>,
}

/// A union-find forest over axes.
pub struct AxisClasses {
    parents: Vec<usize>,
    pub top: Numbering,
}

/// The axes of one array: the number of its first, and its sizes.
#[derive(Clone, Copy)]
struct Axes<'a> {
    first: usize,
    dims: &'a [usize],
}

impl AxisClasses {
    pub fn of(graph: &Graph) -> Self {
        let mut classes = Self { parents: vec![MIXED], top: Numbering::default() };
        let top = classes.number(graph, None);
        classes.separate(graph, &top);
        // After this no lookup is longer than one step.
        (0..classes.parents.len()).for_each(|axis| classes.parents[axis] = classes.parents[classes.parents[axis]]);
        Self { top, ..classes }
    }

    /// The independent classes of the largest result that has any.
    pub fn independent(&self, graph: &Graph) -> Vec<Class> {
        let of = |value: Value| {
            let large = graph.ty(value).dims.iter().positions(|&size| size > 1);
            large.map(|axis| self.class(&self.top, value, axis)).filter(|class| class.0 != MIXED).collect_vec()
        };
        let slices = |classes: &Vec<Class>, value| {
            classes.iter().map(|&class| self.size(graph, value, class)).product::<usize>()
        };
        graph
            .results()
            .iter()
            .map(|&value| (of(value), value))
            .max_by_key(|(classes, value)| slices(classes, *value))
            .map_or(Vec::new(), |best| best.0)
    }

    /// The size of the class's axis in a value of the top graph, or 1 if it has none.
    pub fn size(&self, graph: &Graph, value: Value, class: Class) -> usize {
        self.axis(graph, &self.top, value, class).map_or(1, |axis| graph.ty(value).dims[axis])
    }

    pub fn axis(&self, graph: &Graph, numbering: &Numbering, value: Value, class: Class) -> Option<usize> {
        (0..graph.ty(value).rank()).find(|&axis| self.class(numbering, value, axis) == class)
    }

    fn class(&self, numbering: &Numbering, value: Value, axis: usize) -> Class {
        Class(self.parents[numbering.first_axes[value] + axis])
    }

    fn root(&mut self, mut axis: usize) -> usize {
        while self.parents[axis] != axis {
            self.parents[axis] = self.parents[self.parents[axis]];
            axis = self.parents[axis];
        }
        axis
    }

    fn join(&mut self, a: usize, b: usize) {
        let (a, b) = (self.root(a), self.root(b));
        self.parents[a.max(b)] = a.min(b);
    }

    /// Axes of size 1 tie nothing, since a broadcast may stretch them.
    fn pair(&mut self, a: Axes, b: Axes, axes: impl IntoIterator<Item = (usize, usize)>) {
        axes.into_iter()
            .filter(|&(i, j)| a.dims[i] > 1 && b.dims[j] > 1)
            .for_each(|(i, j)| self.join(a.first + i, b.first + j));
    }

    fn mix(&mut self, array: Axes, axes: impl IntoIterator<Item = usize>) {
        axes.into_iter().for_each(|axis| self.join(MIXED, array.first + axis));
    }

    /// Pairs the axes of `arrays` that `is_kept` picks by position, and mixes their others.
    fn align(&mut self, arrays: &[Axes], is_kept: impl Fn(usize) -> bool) {
        for &array in arrays {
            let (kept, moved): (Vec<_>, Vec<_>) = (0..array.dims.len()).partition(|&axis| is_kept(axis));
            self.pair(arrays[0], array, kept.into_iter().map(|axis| (axis, axis)));
            self.mix(array, moved);
        }
    }

    /// `exempt` is a reduction whose result each slice may take from its own elements alone.
    fn number(&mut self, graph: &Graph, exempt: Option<NodeId>) -> Numbering {
        let mut numbering = Numbering::default();
        for (id, node) in graph.nodes() {
            for result in node.results() {
                numbering.first_axes[result] = self.parents.len();
                self.parents.extend(self.parents.len()..self.parents.len() + graph.ty(result).rank());
            }
            let (operands, results) =
                (numbering.all(graph, node.operands.iter().copied()), numbering.all(graph, node.results()));
            if node.op.is_control_flow() {
                let regions = self.control_flow(node, &operands, &results);
                numbering.regions.insert(id, regions);
            } else if Some(id) != exempt {
                self.relate(&node.op, &operands, &results);
            }
        }
        numbering
    }

    fn control_flow(&mut self, node: &Node, operands: &[Axes], results: &[Axes]) -> Vec<Numbering> {
        let mut numberings = Vec::new();
        let is_case = matches!(node.op, Op::Case(_));
        let tie = |classes: &mut Self, a: &[Axes], b: &[Axes]| {
            a.iter().zip(b).for_each(|(&a, &b)| classes.align(&[a, b], |_| true))
        };
        for (position, region) in node.op.regions().into_iter().enumerate() {
            let test = match &node.op {
                Op::While { condition, body } if position == 0 => Some(batched_test(condition, body)),
                _ => None,
            };
            let numbering = self.number(region, test.flatten());
            tie(self, &operands[usize::from(is_case)..], &numbering.all(region, region.parameters().iter().copied()));
            if test.is_none() {
                tie(self, results, &numbering.all(region, region.results().iter().copied()));
            }
            numberings.push(numbering);
        }
        if !is_case {
            tie(self, operands, results);
        }
        numberings
    }

    fn relate(&mut self, op: &Op, operands: &[Axes], results: &[Axes]) {
        let (result, all) = (results[0], [operands, results].concat());
        let operand = operands.first().copied().unwrap_or(result);
        let same_size = |axis: usize| operand.dims[axis] == result.dims[axis];
        match op {
            Op::Parameter(..) => {}
            Op::Iota { axis, .. } => self.mix(result, [*axis]),
            Op::Barrier => operands.iter().zip(results).for_each(|(&a, &b)| self.align(&[a, b], |_| true)),
            _ if op.is_elementwise() => self.align(&all, |axis| axis < operand.dims.len().min(result.dims.len())),
            Op::Broadcast { axes, .. } => self.pair(operand, result, axes.iter().copied().enumerate()),
            Op::Transpose(order) => self.pair(result, operand, order.iter().copied().enumerate()),
            Op::Reshape(_) => {
                let spans = |array: Axes| {
                    (0..array.dims.len())
                        .map(|axis| (array.dims[..axis].iter().product::<usize>(), array.dims[axis]))
                        .collect_vec()
                };
                for (from, to) in [(operand, result), (result, operand)] {
                    for (axis, span) in spans(from).into_iter().enumerate() {
                        match spans(to).iter().position(|other| *other == span) {
                            Some(other) => self.pair(from, to, [(axis, other)]),
                            None => self.mix(from, [axis]),
                        }
                    }
                }
            }
            Op::Slice(axes) => self.align(&all, |axis| axes[axis] == SliceAxis::range(0, operand.dims[axis])),
            Op::Reverse(axes) => self.align(&all, |axis| !axes.contains(&axis)),
            Op::Pad(axes) => self.align(&all, |axis| axes[axis] == PadAxis::default()),
            Op::Concatenate(along) | Op::Sort { axis: along, .. } => self.align(&all, |axis| axis != *along),
            Op::Fft { lengths, .. } => self.align(&all, |axis| axis + lengths.len() < operand.dims.len()),
            Op::TopK(_) | Op::Linalg(Linalg::Permutation { .. } | Linalg::TridiagonalSolve) => {
                self.align(&all, |axis| axis + 1 < operand.dims.len())
            }
            Op::ReduceWindow { window, .. } => self.align(&all, |axis| window[axis] == WindowAxis::sliding(1)),
            Op::DynamicSlice(_) => self.align(&all, same_size),
            Op::DynamicUpdateSlice => self.align(&all, |axis| operands[1].dims[axis] == operand.dims[axis]),
            Op::Cholesky { .. } | Op::TriangularSolve(_) | Op::Linalg(_) => {
                self.align(&all, |axis| axis + 2 < operand.dims.len())
            }
            Op::Reduce { axes, .. } => {
                self.align(&operands[..results.len()], |axis| !axes.contains(&axis));
                let kept = other_axes(operand.dims.len(), &[axes]);
                results.iter().for_each(|&result| self.pair(result, operand, kept.iter().copied().enumerate()));
            }
            Op::Dot(dot) => {
                let mut next = dot.lhs_batch.len();
                for (factor, batch, summed) in [
                    (operand, &dot.lhs_batch, &dot.lhs_contracting),
                    (operands[1], &dot.rhs_batch, &dot.rhs_contracting),
                ] {
                    let free = other_axes(factor.dims.len(), &[batch, summed]);
                    self.mix(factor, summed.iter().copied());
                    self.pair(
                        result,
                        factor,
                        batch.iter().copied().enumerate().chain((next..).zip(free.iter().copied())),
                    );
                    next += free.len();
                }
            }
            Op::Gather { indexing, .. } => self.indexed(indexing, operand, operands[1], result, false),
            Op::Scatter { indexing, .. } => {
                let (indices, updates) = (operands[results.len()], &operands[results.len() + 1..]);
                self.align(&[&operands[..results.len()], results].concat(), |_| true);
                self.align(updates, |_| true);
                self.indexed(indexing, operand, indices, updates[0], true);
            }
            _ => self.align(&all, |_| false),
        }
    }

    /// A gather's or a scatter's `windows` of `array`. Scattered windows may collide, unless a batch axis parts them.
    fn indexed(&mut self, indexing: &Indexing, array: Axes, indices: Axes, windows: Axes, may_collide: bool) {
        let index_axes = other_axes(indices.dims.len(), &[&[indexing.index_vector_axis]]);
        self.pair(
            windows,
            indices,
            other_axes(windows.dims.len(), &[&indexing.window_axes]).into_iter().zip(index_axes.iter().copied()),
        );
        self.pair(
            array,
            indices,
            indexing.operand_batch_axes.iter().copied().zip(indexing.index_batch_axes.iter().copied()),
        );
        self.mix(
            indices,
            other_axes(indices.dims.len(), &[if may_collide { &indexing.index_batch_axes } else { &index_axes }]),
        );
        self.mix(array, indexing.collapsed_axes.iter().copied());
        let kept = other_axes(array.dims.len(), &[&indexing.collapsed_axes, &indexing.operand_batch_axes]);
        for (axis, &window_axis) in kept.into_iter().zip(&indexing.window_axes) {
            self.pair(array, windows, [(axis, window_axis)]);
            if indexing.indexed_axes.contains(&axis) || array.dims[axis] != windows.dims[window_axis] {
                self.mix(array, [axis]);
            }
        }
    }

    /// Mixes each class of which some array has two axes.
    fn separate(&mut self, graph: &Graph, numbering: &Numbering) {
        for (id, node) in graph.nodes() {
            for array in numbering.all(graph, node.results()) {
                let roots = (0..array.dims.len()).map(|axis| self.root(array.first + axis)).collect_vec();
                roots.into_iter().duplicates().for_each(|root| self.join(MIXED, root));
            }
            let inner = numbering.regions.get(&id).into_iter().flatten();
            node.op.regions().into_iter().zip(inner).for_each(|(region, numbering)| self.separate(region, numbering));
        }
    }
}

impl Numbering {
    fn all<'a>(&self, graph: &'a Graph, values: impl Iterator<Item = Value>) -> Vec<Axes<'a>> {
        values.map(|value| Axes { first: self.first_axes[value], dims: &graph.ty(value).dims }).collect()
    }
}
