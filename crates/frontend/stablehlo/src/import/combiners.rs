//! Imports reductions and scatters whose region holds arrays or loops, or reads values from outside.
//!
//! A kernel can apply only a region of scalar ops to each element. Any other is instead [batched](Builder::vmap) over
//! whole arrays, and the reduction or scatter is built from simpler ops around it.

use ferrox_ir::Batching::{Shared, Stacked};
use ferrox_ir::formula::{formula, formulas};
use ferrox_ir::{
    BinaryOp, Builder, Dims, Direction, ElementType, Graph, Indexing, Literal, Node, Op, Region, SliceAxis,
};
use ferrox_ir::{TensorType, Value, Values, other_axes, region};
use itertools::{Itertools, chain};
use smallvec::smallvec;

/// A region that takes scalars, and then the arrays that it reads from outside.
pub(super) struct Combiner<'a> {
    pub body: &'a Graph,
    pub captured: &'a [Value],
}

impl Combiner<'_> {
    /// What `node` gives with this as its region. It is a well-typed reduction, windowed reduction or scatter.
    pub fn expand(&self, b: &mut Builder, node: &Node) -> Values {
        let (arrays, others) = node.operands.split_at(node.operands.len() / 2);
        match &node.op {
            Op::Reduce { axes, .. } => self.reduce(b, axes, arrays, others),
            Op::ReduceWindow { window, .. } => {
                let views: Values =
                    arrays.iter().zip(others).map(|(&x, &filler)| b.windows(x, filler, window)).collect();
                self.reduce(b, &Dims::from_iter(window.len()..2 * window.len()), &views, others)
            }
            Op::Scatter { indexing, .. } => self.scatter(b, indexing, arrays, others[0], &others[1..]),
            op => unreachable!("a {} combines nothing", op.name()),
        }
    }

    /// Applies the region to each element of `arrays`, which have one shape.
    pub fn map(&self, b: &mut Builder, arrays: &[Value]) -> Values {
        let dims = b.dims(arrays[0]);
        let count = dims.iter().product();
        let elements = arrays.iter().map(|&array| Stacked(b.reshape(array, &[count]))).collect_vec();
        let arguments = chain!(elements, self.captured.iter().copied().map(Shared)).collect_vec();
        let all = b.filled(Literal::integer(ElementType::Bool, 1), &[count]);
        b.vmap(self.body, &arguments, all).into_iter().map(|result| b.reshape(result, &dims)).collect()
    }

    /// Combines neighbours in pairs, which halves the length, until one element is left.
    fn reduce(&self, b: &mut Builder, axes: &[usize], inputs: &[Value], initial: &[Value]) -> Values {
        let ty = b.ty(inputs[0]).clone();
        let kept = other_axes(ty.rank(), &[axes]);
        let [rows, mut length] = [&kept[..], axes].map(|axes| ty.sizes_of(axes).iter().product::<usize>());
        let columns = |b: &mut Builder, arrays: &[Value], start: usize, limit: usize, stride: usize| -> Values {
            let slice = vec![SliceAxis::range(0, rows), SliceAxis { start, limit, stride }];
            arrays.iter().map(|&array| b.op(Op::Slice(slice.clone()), &[array])).collect()
        };
        let arrange = |&input: &Value| {
            let ordered = b.transpose(input, &[&kept[..], axes].concat());
            b.reshape(ordered, &[rows, length])
        };
        let mut totals: Values = inputs.iter().map(arrange).collect();
        while length > 1 {
            let paired = length / 2 * 2;
            let sides = [0, 1].map(|start| columns(b, &totals, start, paired, 2));
            let (mut combined, odd) = (self.map(b, &sides.concat()), columns(b, &totals, paired, length, 1));
            if paired < length {
                combined.iter_mut().zip(odd).for_each(|(pairs, odd)| *pairs = b.concatenate(&[*pairs, odd], 1));
            }
            (totals, length) = (combined, length.div_ceil(2));
        }
        let starts: Values = initial.iter().map(|&start| b.broadcast(start, &[rows, 1], &[])).collect();
        let results = if length == 0 { starts } else { self.map(b, &[starts, totals].concat()) };
        results.into_iter().map(|result| b.reshape(result, &ty.sizes_of(&kept))).collect()
    }

    /// Sorts the updates by the element that they change. The first of each run then reduces the whole run, in order.
    fn scatter(
        &self,
        b: &mut Builder,
        indexing: &Indexing,
        targets: &[Value],
        indices: Value,
        updates: &[Value],
    ) -> Values {
        let (target, update) = (b.ty(targets[0]).clone(), b.ty(updates[0]).clone());
        let (nowhere, count) = (target.count(), update.count());
        if nowhere == 0 || count == 0 {
            return targets.into();
        }
        let places = places_of_updates(b, indexing, &target.dims, indices, &update.dims);
        // With the windows' axes last, updates that collide lie in the order of their indices.
        let order = [other_axes(update.rank(), &[&indexing.window_axes]), indexing.window_axes.clone()].concat();
        let flatten = |&array: &Value| {
            let ordered = b.transpose(array, &order);
            b.reshape(ordered, &[count])
        };
        let columns: Values = chain!([&places], updates).map(flatten).collect();
        let pairs = columns.iter().flat_map(|&column| [b.element(column); 2]).map(TensorType::scalar).collect_vec();
        let comparator = region(pairs, |b, pairs| smallvec![b.compare(Direction::Lt, pairs[0], pairs[1])]);
        let sorted = b.push(Op::Sort { axis: 0, comparator }, &columns);

        let (places, rows) = (sorted[0], b.iota(ElementType::index_for(count + 1), &[count], 0));
        let [previous, next] = [-1.0, 1.0].map(|step| {
            let neighbours = b.binary_with(BinaryOp::Add, rows, step);
            b.take(places, neighbours)
        });
        let [is_first, goes_on, written] =
            formulas(b, [places, previous, next, rows], |[place, previous, next, row]| {
                let is_first = (row.eq(0) | place.ne(previous)) & place.lt(nowhere);
                [is_first, row.lt(count - 1) & place.eq(next), is_first.select(place, nowhere)]
            });
        let flat: Values = targets.iter().map(|&target| b.reshape(target, &[nowhere])).collect();
        let old: Values = flat.iter().map(|&target| b.take(target, places)).collect();
        let own = chain!([is_first, rows], old).map(Stacked).collect_vec();
        let shared = chain!([&goes_on], &sorted[1..], self.captured).copied().collect_vec();
        let scalars = own.iter().map(|column| TensorType::scalar(b.element(column.value())));
        let run = self.loop_over_a_run(chain!(scalars, b.types(&shared)).collect(), targets.len());
        let new = b.vmap(&run, &chain!(own, shared.into_iter().map(Shared)).collect_vec(), is_first);

        let first_axis = Dims::from_slice(&[0]);
        let indexing = Indexing {
            collapsed_axes: first_axis.clone(),
            indexed_axes: first_axis,
            index_vector_axis: 1,
            ..Indexing::default()
        };
        let scalars = new.iter().map(|&values| TensorType::scalar(b.element(values))).collect_vec();
        let body = region([&scalars[..], &scalars].concat(), |_, pairs| pairs[new.len()..].into());
        let op = Op::Scatter { indexing: Box::new(indexing), unique: true, body };
        let results = b.push(op, &[&flat[..], &[written], &new].concat());
        results.into_iter().map(|result| b.reshape(result, &target.dims)).collect()
    }

    /// A graph that applies one run of sorted updates to `arity` elements, and gives those.
    ///
    /// It takes whether there is an update to apply, its row, and the elements. Then come whole arrays: for each row,
    /// whether its run goes on after it; the updates; and what the region captures.
    fn loop_over_a_run(&self, types: Vec<TensorType>, arity: usize) -> Region {
        let condition = region(types.clone(), |_, state| state[..1].into());
        let body = region(types.clone(), |b, state| {
            let (row, (elements, arrays)) = (state[1], state[2..].split_at(arity));
            let (columns, captured) = arrays.split_at(1 + arity);
            let in_row = |&column: &Value| {
                let part = b.op(Op::DynamicSlice(smallvec![1]), &[column, row]);
                b.reshape(part, &[])
            };
            let values: Values = columns.iter().map(in_row).collect();
            let next_row = b.binary_with(BinaryOp::Add, row, 1.0);
            chain!([values[0], next_row], b.inline(self.body, &[elements, &values[1..], captured].concat())).collect()
        });
        region(types, |b, state| b.push(Op::While { condition, body }, state)[2..].into())
    }
}

/// For each element of a scatter's updates, the flat offset of the element that it changes. That is one past the last
/// where its window does not fit.
fn places_of_updates(
    b: &mut Builder,
    indexing: &Indexing,
    target: &[usize],
    indices: Value,
    updates: &[usize],
) -> Value {
    let (mut sizes, nowhere) = (Dims::from_elem(1, target.len()), target.iter().product::<usize>());
    let spanned = other_axes(target.len(), &[&indexing.collapsed_axes, &indexing.operand_batch_axes]);
    spanned.into_iter().zip(&indexing.window_axes).for_each(|(axis, &source)| sizes[axis] = updates[source]);
    let offsets = b.offsets(ElementType::index_for(nowhere + 1), target);
    let gather = Op::Gather { indexing: Box::new(indexing.clone()), sizes: sizes.clone() };
    let mut places = b.op(gather, &[offsets, indices]);

    let (index_axes, vector_axis) = (other_axes(updates.len(), &[&indexing.window_axes]), indexing.index_vector_axis);
    // An unsigned index that wraps to a negative one was out of bounds already.
    let indices = b.convert(indices, ElementType::I64);
    for (component, &axis) in indexing.indexed_axes.iter().enumerate() {
        let is_implicit = vector_axis == b.ty(indices).rank();
        let starts = if is_implicit { indices } else { b.slice_axis(indices, vector_axis, component, component + 1) };
        let starts = b.reshape(starts, &index_axes.iter().map(|&axis| updates[axis]).collect_vec());
        let starts = b.broadcast(starts, updates, &index_axes);
        places = formula(b, [starts, places], |[start, place]| {
            (start.ge(0) & start.le(target[axis] - sizes[axis])).select(place, nowhere)
        });
    }
    places
}
