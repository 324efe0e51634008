//! Which elements of its operands an op reads for one element of its result. Every index returned is in bounds.

use ferrox_ir::{
    Dims, Graph, Indexing, Node, NodeId, Op, PadAxis, Value, inverse_permutation, other_axes, row_major_strides,
};
use itertools::izip;
use num_integer::Integer;
use smallvec::{SmallVec, smallvec};

use crate::group::strip_reshapes;
use crate::index::{Frequency, Index, Indices};

/// The condition that `index` is in `0..size`.
#[derive(Clone, Copy)]
pub struct Within {
    pub index: Index,
    pub size: usize,
}

/// An element that is the result if all of `conditions` hold.
pub struct Choice {
    pub value: Value,
    pub index: Index,
    pub conditions: SmallVec<[Within; 2]>,
}

/// An integer element that is clamped to `0..=greatest` and used as a coordinate.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Start {
    pub value: Value,
    pub index: Index,
    pub greatest: usize,
}

/// Where the elements of an array lie in another, the `holder`.
pub struct StridedView {
    pub holder: Value,
    pub offset: usize,
    pub strides: Dims,
}

type Strides = SmallVec<[i64; 4]>;

fn strides_of(dims: &[usize]) -> Strides {
    row_major_strides(dims).into_iter().map(|stride| stride as i64).collect()
}

/// How `value`, reshaped to `dims`, lies in each array that it is a reshape, a transpose or a slice of, nearest first.
/// Those in which an axis has no single stride are left out, and so is all that lies behind a long chain of those.
pub fn strided_views(graph: &Graph, mut value: Value, dims: &[usize]) -> Vec<StridedView> {
    let (mut indices, mut views) = (Indices::new(), Vec::new());
    let coordinates: Vec<_> = dims.iter().map(|&size| indices.variable(size, Frequency::ONCE)).collect();
    let mut index = indices.sum(coordinates.iter().copied().zip(strides_of(dims)));
    while let node @ Node { op: Op::Reshape(_) | Op::Transpose(_) | Op::Slice(_), .. } = graph.producer(value) {
        (value, index) = (node.operands[0], indices.view_source(graph, node, index));
        if indices.is_too_long(index) {
            break;
        }
        let offset = indices.evaluate(index, &|_| 0);
        let step = |axis| indices.evaluate(index, &|number| i64::from(number == axis)) - offset;
        let strides: Strides = (0..dims.len()).map(step).collect();
        if indices.sum(coordinates.iter().copied().zip(strides.clone())).plus(offset) == index {
            let strides = strides.into_iter().map(|stride| stride as usize).collect();
            views.push(StridedView { holder: value, offset: offset as usize, strides });
        }
    }
    views
}

impl Indices {
    pub fn view_source(&mut self, graph: &Graph, node: &Node, index: Index) -> Index {
        let (source, dims) = (&graph.ty(node.operands[0]).dims, &graph.ty(node.result()).dims);
        let from = strides_of(source);
        let mut offset = 0;
        let strides: Strides = match &node.op {
            Op::Reshape(_) => return index,
            Op::Broadcast { axes, .. } => {
                let mut strides = smallvec![0; dims.len()];
                izip!(axes, source, from)
                    .filter(|(_, size, _)| **size > 1)
                    .for_each(|(&axis, _, from)| strides[axis] = from);
                strides
            }
            Op::Transpose(permutation) => permutation.iter().map(|&axis| from[axis]).collect(),
            Op::Slice(axes) => {
                offset = axes.iter().zip(&from).map(|(axis, from)| axis.start as i64 * from).sum();
                izip!(axes, source, from).map(|(axis, &size, from)| axis.stride.min(size) as i64 * from).collect()
            }
            Op::Reverse(axes) => {
                offset = axes.iter().map(|&axis| (dims[axis] as i64 - 1) * from[axis]).sum();
                from.iter().enumerate().map(|(axis, from)| if axes.contains(&axis) { -from } else { *from }).collect()
            }
            Op::Windows(axes) => {
                let steps = axes.iter().map(|axis| axis.stride).chain(axes.iter().map(|axis| axis.dilation));
                steps
                    .zip(source.iter().zip(&from).cycle())
                    .map(|(step, (&size, from))| step.min(size) as i64 * from)
                    .collect()
            }
            op => unreachable!("{} is not a view", op.name()),
        };
        self.strided(index, dims.iter().copied().zip(strides)).plus(offset)
    }

    /// The coordinate along `axis` of an element.
    pub fn coordinate(&mut self, index: Index, dims: &[usize], axis: usize) -> Index {
        self.strided(index, dims.iter().enumerate().map(|(other, &size)| (size, i64::from(other == axis))))
    }

    /// The input element of a reduction that is at `position` among those that make the result at `index`.
    pub fn reduction_source(&mut self, graph: &Graph, node: &Node, index: Index, position: Index) -> Index {
        let Op::Reduce { axes, .. } = &node.op else { unreachable!("only a reduction has one") };
        let dims = &graph.ty(node.operands[0]).dims;
        let strides = strides_of(dims);
        let part = |reduced: bool| {
            let strides = &strides;
            (0..dims.len())
                .filter(move |axis| axes.contains(axis) == reduced)
                .map(move |axis| (dims[axis], strides[axis]))
        };
        let parts = [(self.strided(index, part(false)), 1), (self.strided(position, part(true)), 1)];
        self.sum(parts)
    }

    /// The element of a wide `output` that a kernel takes at a `row` and a `column`, if it goes in the order of the inputs
    /// of `reduction`. A transpose after that, such as the window partition of a normalised image, is applied to the
    /// address of the store, since each row's total is at hand only in that row.
    pub fn in_order_of(&mut self, graph: &Graph, reduction: NodeId, output: Value, [row, column]: [Index; 2]) -> Index {
        if let Op::Dft(_) = graph.node(reduction).op {
            // The output may have more or fewer positions than the transform, and both parts of each complex number.
            let (lines, ty) = (&graph.ty(graph.node(reduction).result()).dims, graph.ty(output));
            let extent = ty.count() / (lines[0] * lines[2]);
            let parts = if ty.dims.last() == Some(&2) && lines[2] != 2 { 2.gcd(&extent) } else { 1 };
            let (position, part) = (self.div(column, parts as i64), self.rem(column, parts as i64));
            let number = self.in_line(&[lines[0], extent / parts, lines[2]], [row, position]);
            return self.join(number, parts, part);
        }
        let (index, view) =
            (self.reduction_source(graph, graph.node(reduction), row, column), strip_reshapes(graph, output));
        match &graph.producer(view).op {
            Op::Transpose(order) if order.last() == Some(&(order.len() - 1)) && graph.producer_id(view) > reduction => {
                let (dims, to) = (&graph.ty(graph.producer(view).operands[0]).dims, strides_of(&graph.ty(view).dims));
                self.strided(index, dims.iter().copied().zip(inverse_permutation(order).iter().map(|&axis| to[axis])))
            }
            _ => index,
        }
    }

    /// The element at a position of a line, in an array of three axes whose lines run along the middle one.
    pub fn in_line(&mut self, dims: &[usize], [line, position]: [Index; 2]) -> Index {
        let start = self.strided(line, [(dims[0], (dims[1] * dims[2]) as i64), (dims[2], 1)]);
        self.sum([(start, 1), (position, dims[2] as i64)])
    }

    /// The reverse of that.
    pub fn line_and_position(&mut self, dims: &[usize], index: Index) -> (Index, Index) {
        let coordinates = self.coordinates(index, dims);
        (self.join(coordinates[0], dims[2], coordinates[2]), coordinates[1])
    }

    /// The run-time coordinates that a dynamic slice, dynamic update or gather needs for the element at `index`.
    pub fn starts(&mut self, graph: &Graph, node: &Node, index: Index) -> SmallVec<[Start; 4]> {
        let dims = &graph.ty(node.operands[0]).dims;
        let scalars = |values: &[Value], sizes: &[usize]| {
            let start = |(&value, size, limit)| Start { value, index: Index::constant(0), greatest: limit - size };
            izip!(values, sizes, dims).map(start).collect()
        };
        match &node.op {
            Op::DynamicSlice(sizes) => scalars(&node.operands[1..], sizes),
            Op::DynamicUpdateSlice => scalars(&node.operands[2..], &graph.ty(node.operands[1]).dims),
            Op::Gather { indexing, sizes } => {
                let value = node.operands[1];
                let from = strides_of(&graph.ty(value).dims);
                let result = &graph.ty(node.result()).dims;
                let mut strides: Strides = smallvec![0; result.len()];
                gather_batch_axes(indexing, result.len()).for_each(|(axis, source)| strides[axis] = from[source]);
                let first = self.strided(index, result.iter().copied().zip(strides));
                let step = from.get(indexing.index_vector_axis).copied().unwrap_or(0);
                let start = |(component, &axis): (usize, &usize)| Start {
                    value,
                    index: first.plus(component as i64 * step),
                    greatest: dims[axis] - sizes[axis].max(1),
                };
                indexing.indexed_axes.iter().enumerate().map(start).collect()
            }
            op => unreachable!("{} has no run-time coordinates", op.name()),
        }
    }

    /// The element of the first operand that is at `index` in the window of a dynamic slice, dynamic update or gather.
    pub fn window_source(&mut self, graph: &Graph, node: &Node, index: Index, starts: &[Index]) -> Index {
        let from = strides_of(&graph.ty(node.operands[0]).dims);
        let window = if node.op == Op::DynamicUpdateSlice { node.operands[1] } else { node.result() };
        let dims = &graph.ty(window).dims;
        let (strides, start_strides): (Strides, Strides) = match &node.op {
            Op::Gather { indexing, .. } => {
                let mut strides: Strides = smallvec![0; dims.len()];
                let kept = other_axes(from.len(), &[&indexing.collapsed_axes, &indexing.operand_batch_axes]);
                indexing.window_axes.iter().zip(kept).for_each(|(&axis, source)| strides[axis] = from[source]);
                for (axis, source) in gather_batch_axes(indexing, dims.len()) {
                    if let Some(pair) = indexing.index_batch_axes.iter().position(|&batch| batch == source) {
                        strides[axis] = from[indexing.operand_batch_axes[pair]];
                    }
                }
                (strides, indexing.indexed_axes.iter().map(|&axis| from[axis]).collect())
            }
            _ => (from.clone(), from),
        };
        let inside = self.strided(index, dims.iter().copied().zip(strides));
        self.sum(starts.iter().copied().zip(start_strides).chain([(inside, 1)]))
    }

    /// The elements that a pad, a concatenation or a dynamic update chooses among. The first whose conditions hold is
    /// the result, and the last has none.
    pub fn choices(&mut self, graph: &Graph, node: &Node, index: Index, starts: &[Index]) -> Vec<Choice> {
        let dims = &graph.ty(node.result()).dims;
        let always = |value, index| Choice { value, index, conditions: SmallVec::new() };
        let mut choices = Vec::new();
        match &node.op {
            Op::Pad(padding) => {
                let place = |axis: &PadAxis| (Index::constant(axis.low), axis.interior as i64 + 1);
                choices.extend(self.placed(graph, node.operands[0], dims, index, padding.iter().map(place)));
                choices.push(always(node.operands[1], Index::constant(0)));
            }
            Op::DynamicUpdateSlice => {
                choices.extend(self.placed(
                    graph,
                    node.operands[1],
                    dims,
                    index,
                    starts.iter().map(|&start| (start, 1)),
                ));
                choices.push(always(node.operands[0], index));
            }
            Op::Concatenate(axis) => {
                let mut start = 0;
                for &operand in &node.operands {
                    let places =
                        (0..dims.len()).map(|other| (Index::constant(if other == *axis { start } else { 0 }), 1));
                    choices.extend(self.placed(graph, operand, dims, index, places));
                    start += graph.ty(operand).dims[*axis] as i64;
                }
                choices.last_mut().expect("the pieces cover the result").conditions.clear();
            }
            op => unreachable!("{} does not choose", op.name()),
        }
        choices.truncate(1 + choices.iter().take_while(|choice| !choice.conditions.is_empty()).count());
        choices
    }

    /// The element of `value` at `index` of an array of `dims`, in which each of its axes has a start and a spacing.
    /// `None` if `index` is never one of its elements.
    fn placed(
        &mut self,
        graph: &Graph,
        value: Value,
        dims: &[usize],
        index: Index,
        places: impl Iterator<Item = (Index, i64)>,
    ) -> Option<Choice> {
        let sizes = &graph.ty(value).dims;
        let mut conditions = SmallVec::<[Within; 2]>::new();
        let (mut strides, mut moved) = (strides_of(sizes), SmallVec::<[(Index, i64); 4]>::new());
        for (axis, (start, spacing)) in places.enumerate() {
            if start == Index::constant(0) && spacing == 1 && sizes[axis] == dims[axis] {
                continue;
            }
            let coordinate = self.coordinate(index, dims, axis);
            let shifted = self.sum([(coordinate, 1), (start, -1)]);
            let (position, gap) = (self.div(shifted, spacing), self.rem(shifted, spacing));
            conditions.extend([Within { index: position, size: sizes[axis] }, Within { index: gap, size: 1 }]);
            moved.push((self.confine(position, sizes[axis]), std::mem::take(&mut strides[axis])));
        }
        let range = |condition: &Within| (self.range(condition.index), condition.size as i64);
        if conditions.iter().map(range).any(|((least, greatest), size)| greatest < 0 || least >= size) {
            return None;
        }
        conditions
            .retain(|condition| matches!(range(condition), ((least, greatest), size) if least < 0 || greatest >= size));
        moved.push((self.strided(index, dims.iter().copied().zip(strides)), 1));
        Some(Choice { value, index: self.sum(moved), conditions })
    }
}

/// Each axis of a gather's result that is not in the window, with the axis of the indices that it runs along.
fn gather_batch_axes(indexing: &Indexing, rank: usize) -> impl Iterator<Item = (usize, usize)> {
    let sources = (0..).filter(|&axis| axis != indexing.index_vector_axis);
    (0..rank).filter(|axis| !indexing.window_axes.contains(axis)).zip(sources)
}
