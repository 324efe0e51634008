//! Expands scatter so that every run gives the same bits.
//!
//! A scatter of one window becomes a select or an update of a slice (`single`), and one with constant indices becomes
//! gathers (`inverse`). Any other is seen as updates to the rows of a matrix (`rows`). Unique indices are then written
//! in parallel, and so are a few rows that overwrite, once those that a later one replaces have been dropped. A GPU
//! finds those among many rows, and combines integers and extrema, by atomics (`atomic`). It sums f32 in the same way
//! if the target is small (`exact`). Other updates that may collide are either applied in order, or sorted by row and
//! combined by a segmented reduction (`segments`).

mod atomic;
mod exact;
mod inverse;
mod rows;
mod segments;
mod single;

use ferrox_ir::formula::formula;
use ferrox_ir::{
    BinaryOp, Builder, Dims, ElementType, Indexing, Literal, Monoid, Op, Region, Value, Values, other_axes,
};
use itertools::Itertools;
use smallvec::smallvec;

use self::exact::Limbs;
use self::inverse::Inverse;
use self::rows::Rows;
use crate::Options;
use crate::reduce::accumulating;
use crate::shorthand::product;

/// So many dependent steps take about as long as the kernels of a sort.
const FEW_STEPS: usize = 32;
/// Up to this many rows, such as those of a batch's new tokens in a KV cache, every pair of indices can be compared
/// within the time of a launch.
const MOST_COMPARED_ROWS: usize = 512;
/// So many independent batch slices keep a GPU busy without a sort.
const MANY_SLICES: usize = 8192;
/// A pass over a target at most this many times the size of the updates costs about what an update in place does.
const DENSE_RATIO: usize = 4;
/// A table of so many rows is made and read within the time of a launch, however few of them are updated.
const FEW_ROWS: usize = 1 << 16;
/// On a CPU a sort lets threads share out the target's rows, and saves storing the updates. That pays for rows this
/// wide, in a slice with so many updates that they would leave the cache.
const WIDE_ROW: usize = 16;
const MANY_UPDATES: usize = 1 << 18;
/// Fewer columns are not worth a CPU's vector, and one pass takes them all in the order in which they lie.
const NARROW_ROW: usize = 4;
/// An exact sum takes an atomic for each element, where a sort moves one key for each row. So it suits rows up to this
/// wide, and any row if there are so few updates that the launches of a sort take longer.
const MOST_ATOMIC_COLUMNS: usize = 4;
const FEW_UPDATES: usize = 1 << 18;
/// So many limbs are cleared and read within the time of those launches. Each update then repays a few more.
const FEW_LIMBS: usize = 1 << 20;
const LIMBS_FOR_AN_UPDATE: usize = 4;

/// What is known of a scatter's indices.
#[derive(Clone, Copy)]
pub(crate) struct Indices {
    pub are_unique: bool,
    /// Whether a loop uses the same ones in each iteration, so that they can be sorted once before it.
    pub are_reused: bool,
}

/// A scatter whose indices and updates have been brought into one layout.
struct Scatter<'a> {
    body: &'a Region,
    targets: &'a [Value],
    /// The targets' shape.
    dims: Dims,
    /// The window's size along each of the targets' axes.
    window: Dims,
    batch_axes: &'a [usize],
    batch_dims: Dims,
    /// How many windows each batch slice has.
    count: usize,
    /// The indexed axes, with the windows' starts along them: s32 or s64 `[batch.., count]`.
    starts: Vec<(usize, Value)>,
    /// `[batch.., count, window..]`, where the window has every axis but the batch axes.
    updates: Values,
}

pub(crate) fn expand(
    b: &mut Builder,
    indexing: &Indexing,
    indices: Indices,
    body: &Region,
    operands: &[Value],
    options: &Options,
) -> Values {
    let (targets, rest) = operands.split_at(operands.len() / 2);
    let update_count = b.ty(rest[1]).count();
    if update_count == 0 {
        return targets.into();
    }
    let scatter = Scatter::new(b, indexing, body, targets, rest[0], &rest[1..]);
    // A target that is one constant has to be written whole in any case.
    let dense =
        targets.iter().all(|&target| b.splat(target).is_some()) || product(&scatter.dims) <= DENSE_RATIO * update_count;
    if scatter.count == 1 && dense && scatter.is_point_or_whole() {
        return scatter.by_selection(b);
    } else if scatter.count == 1 && scatter.batch_axes.is_empty() {
        return scatter.by_slice(b);
    }

    if dense && let Some(inverse) = Inverse::of(b, &scatter, rest[0]) {
        let arrays = [targets, &inverse.stacked_updates(b, &scatter)].concat();
        return rounding_once_if_many(b, &scatter, &arrays, |b, body, arrays| inverse.apply(b, body, arrays));
    }

    let rows = Rows::new(b, &scatter);
    let [slices, steps, width] = rows.shape;
    if indices.are_unique || scatter.count == 1 {
        let offsets = rows.offsets(b, rows.keys);
        return update(b, body, targets, offsets, &rows.values, [update_count, 1]);
    }
    let overwrites = body.results() == &body.parameters()[targets.len()..];
    if overwrites && !options.few_threads && slices * steps <= MOST_COMPARED_ROWS {
        let keys = rows.surviving_keys(b);
        let offsets = rows.offsets(b, keys);
        return update(b, body, targets, offsets, &rows.values, [update_count, 1]);
    }
    let has_table = has_small_table(rows.count, update_count);
    let sortable = slices * steps < i32::MAX as usize / 2;
    if !options.few_threads && steps > FEW_STEPS && sortable {
        if let Some(result) = Monoid::of(body).and_then(|monoid| by_atomics(b, monoid, &scatter, &rows, indices)) {
            return smallvec![result];
        } else if overwrites && has_table {
            return atomic::overwrite(b, &scatter, &rows, dense);
        }
    }
    let gains_by_sorting = match options.few_threads {
        true => dense && width >= WIDE_ROW && steps * width >= MANY_UPDATES,
        false => slices < MANY_SLICES,
    };
    if gains_by_sorting && steps > FEW_STEPS && sortable {
        return segments::expand(b, &scatter, &rows, dense && has_table, options);
    }
    let offsets = rows.offsets(b, rows.keys);
    let in_order = |b: &mut Builder, body: &Region, arrays: &[Value]| {
        let (targets, values) = arrays.split_at(targets.len());
        if options.few_threads && width < NARROW_ROW {
            return update(b, body, targets, offsets, values, [slices, steps * width]);
        }
        let by_lane: Values = [offsets].iter().chain(values).map(|&array| b.transpose(array, &[0, 2, 1])).collect();
        update(b, body, targets, by_lane[0], &by_lane[1..], [slices * width, steps])
    };
    rounding_once_if_many(b, &scatter, &[targets, &rows.values].concat(), in_order)
}

/// The result on a GPU, if atomics can compute it in less time than a sort.
fn by_atomics(b: &mut Builder, monoid: Monoid, scatter: &Scatter, rows: &Rows, indices: Indices) -> Option<Value> {
    let (target, [_, steps, width]) = (scatter.targets[0], rows.shape);
    let (size, count, limbs) = (b.ty(target).count(), product(&rows.shape), Limbs::for_updates(steps));
    let updates = [rows.offsets(b, rows.keys), rows.values[0]];
    let is_narrow = width <= MOST_ATOMIC_COLUMNS || count <= FEW_UPDATES;
    let is_single_sum = monoid.op == BinaryOp::Add && monoid.element.is_float() && monoid.element.bits() <= 32;
    if monoid.is_atomic() {
        Some(atomic::combine(b, monoid, target, updates))
    } else if indices.are_reused || !is_narrow {
        None
    } else if atomic::has_integer_form(monoid) && has_small_table(size, count) {
        Some(atomic::combine_as_integers(b, monoid, target, updates))
    } else if is_single_sum && limbs.count().saturating_mul(size) <= FEW_LIMBS.max(LIMBS_FOR_AN_UPDATE * count) {
        let add =
            |b: &mut Builder, _: &Region, arrays: &[Value]| smallvec![limbs.add(b, arrays[0], [updates[0], arrays[1]])];
        Some(accumulating(b, scatter.body, &[target, updates[1]], add)[0])
    } else {
        None
    }
}

/// Runs `apply` with [wide sums](accumulating), unless the windows are few. Each of those rounds, as in the
/// specification.
fn rounding_once_if_many(
    b: &mut Builder,
    scatter: &Scatter,
    arrays: &[Value],
    apply: impl FnOnce(&mut Builder, &Region, &[Value]) -> Values,
) -> Values {
    match scatter.count > FEW_STEPS {
        true => accumulating(b, scatter.body, arrays, apply),
        false => apply(b, scatter.body, arrays),
    }
}

/// Whether a table with an entry for each of the target's rows costs little beside the updates themselves.
fn has_small_table(rows: usize, update_count: usize) -> bool {
    rows <= FEW_ROWS.max(DENSE_RATIO * update_count)
}

/// [`Op::Update`], with the offsets and values reshaped to `lanes_and_steps`.
fn update(
    b: &mut Builder,
    body: &Region,
    targets: &[Value],
    offsets: Value,
    values: &[Value],
    lanes_and_steps: [usize; 2],
) -> Values {
    let mut operands = targets.to_vec();
    operands.extend([offsets].iter().chain(values).map(|&array| b.reshape(array, &lanes_and_steps)));
    b.push(Op::Update(body.clone()), &operands)
}

impl<'a> Scatter<'a> {
    fn new(
        b: &mut Builder,
        indexing: &'a Indexing,
        body: &'a Region,
        targets: &'a [Value],
        indices: Value,
        updates: &[Value],
    ) -> Self {
        let Indexing { window_axes, collapsed_axes, operand_batch_axes, index_batch_axes, .. } = indexing;
        let (dims, update_dims, vector_axis) = (b.dims(targets[0]), b.dims(updates[0]), indexing.index_vector_axis);
        let mut window = Dims::from_elem(1, dims.len());
        for (axis, &source) in
            other_axes(dims.len(), &[collapsed_axes, operand_batch_axes]).into_iter().zip(window_axes)
        {
            window[axis] = update_dims[source];
        }

        // Without their vector axis, the indices have the axes of the updates that no window runs along.
        let index_axes = other_axes(update_dims.len(), &[window_axes]);
        let index_dims = b.ty(updates[0]).sizes_of(&index_axes);
        let batch: Dims = index_batch_axes.iter().map(|&axis| axis - usize::from(axis > vector_axis)).collect();
        let order = [&batch[..], &other_axes(index_axes.len(), &[&batch])].concat();
        let batch_dims = b.ty(targets[0]).sizes_of(operand_batch_axes);
        let count = product(&index_dims) / product(&batch_dims);
        let starts_dims = [&batch_dims[..], &[count]].concat();

        // An unsigned index that wraps to a negative one was out of bounds already.
        let wide = if b.element(indices).bits() == 64 { ElementType::I64 } else { offset_type(&dims) };
        let indices = b.convert(indices, wide);
        let starts = indexing.indexed_axes.iter().enumerate().map(|(component, &axis)| {
            let implicit = vector_axis == b.ty(indices).rank();
            let start = if implicit { indices } else { b.slice_axis(indices, vector_axis, component, component + 1) };
            let start = b.reshape(start, &index_dims);
            let start = b.transpose(start, &order);
            (axis, b.reshape(start, &starts_dims))
        });
        let starts = starts.collect();

        let order = order.iter().map(|&axis| index_axes[axis]).chain(window_axes.iter().copied()).collect_vec();
        let sizes = other_axes(dims.len(), &[operand_batch_axes]).into_iter().map(|axis| window[axis]);
        let shape = starts_dims.iter().copied().chain(sizes).collect_vec();
        let updates = updates.iter().map(|&update| {
            let update = b.transpose(update, &order);
            b.reshape(update, &shape)
        });
        let updates = updates.collect();
        Self { body, targets, dims, window, batch_axes: operand_batch_axes, batch_dims, count, starts, updates }
    }

    fn start(&self, axis: usize) -> Option<Value> {
        self.starts.iter().find(|(indexed, _)| *indexed == axis).map(|&(_, start)| start)
    }

    fn window_axes(&self) -> Dims {
        other_axes(self.dims.len(), &[self.batch_axes])
    }

    /// Whether each window lies within the targets: `[batch.., count]`.
    fn in_bounds(&self, b: &mut Builder) -> Value {
        let always = b.filled(Literal::integer(ElementType::Bool, 1), &[&self.batch_dims[..], &[self.count]].concat());
        let checks = self.starts.iter().map(|&(axis, start)| {
            formula(b, [start], |[start]| start.ge(0) & start.le(self.dims[axis] - self.window[axis]))
        });
        checks.collect_vec().into_iter().reduce(|all, check| b.and(all, check)).unwrap_or(always)
    }
}

/// A type for the offsets into `dims`, and two past them.
fn offset_type(dims: &[usize]) -> ElementType {
    ElementType::index_for(product(dims) + 2)
}
