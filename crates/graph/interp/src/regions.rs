//! Evaluates the ops that apply a region of scalars to elements: reductions, scatters and sorts.

use cranelift_entity::EntityRef;
use ferrox_ir::{BinaryOp, Dims, Graph, Indexing, Literal, Monoid, Op, TensorType, WindowAxis, other_axes};
use itertools::Itertools;

use crate::array::{all_bits, for_each_index, offset, offsets_along, try_offset, under_window};
use crate::elementwise::{apply, float_binary, total_order};
use crate::movement::IndexedWindows;
use crate::number::{Bits, Number};

/// A region of scalars, and room for its values.
pub(crate) struct Function<'a> {
    graph: &'a Graph,
    values: Vec<Bits>,
}

impl<'a> Function<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        Self { graph, values: vec![0; graph.value_count()] }
    }

    pub fn call(&mut self, argument: impl Fn(usize) -> Bits) {
        for (_, node) in self.graph.nodes() {
            let operand = |index: usize| self.values[node.operands[index].index()];
            self.values[node.result().index()] = match &node.op {
                Op::Parameter(index, _) => argument(*index),
                Op::Constant(literal) => literal.bits_at(0),
                Op::Broadcast { .. } | Op::Reshape(_) => operand(0),
                op => apply(op, self.graph.ty(node.operands[0]).element, self.graph.ty(node.result()).element, operand),
            };
        }
    }

    pub fn result(&self, index: usize) -> Bits {
        self.values[self.graph.results()[index].index()]
    }

    fn holds(&mut self, argument: impl Fn(usize) -> Bits) -> bool {
        self.call(argument);
        self.result(0) != 0
    }
}

/// Arrays of one shape whose elements are being combined with new values.
struct Accumulators<'a> {
    body: Function<'a>,
    arrays: Vec<Vec<Bits>>,
}

impl<'a> Accumulators<'a> {
    fn new(body: &'a Graph, arrays: impl Iterator<Item = Vec<Bits>>) -> Self {
        Self { body: Function::new(body), arrays: arrays.collect() }
    }

    fn combine(&mut self, place: usize, inputs: &[Literal], source: usize) {
        let Self { body, arrays } = self;
        body.call(|index| arrays.get(index).map_or_else(|| inputs[index - arrays.len()].bits_at(source), |a| a[place]));
        arrays.iter_mut().enumerate().for_each(|(index, array)| array[place] = body.result(index));
    }

    fn finish<'t>(self, types: impl IntoIterator<Item = &'t TensorType>) -> Vec<Literal> {
        self.arrays.into_iter().zip(types).map(|(array, ty)| Literal::from_bits(ty.clone(), array)).collect()
    }
}

/// Reduces, for each element of the results, the inputs at the offsets that `sources` lists. `None` is padding.
fn reduce_sources(
    body: &Graph,
    operands: &[Literal],
    results: &[TensorType],
    sources: impl Fn(&[usize]) -> Vec<Option<usize>>,
) -> Vec<Literal> {
    let (inputs, initial) = operands.split_at(results.len());
    let in_f64 = Monoid::of(body).filter(|m| m.element.is_float() && matches!(m.op, BinaryOp::Add | BinaryOp::Mul));
    let mut totals = Accumulators::new(body, initial.iter().map(|value| vec![value.bits_at(0); results[0].count()]));
    for_each_index(&results[0].dims, |index| {
        let place = offset(&results[0].dims, |axis| index[axis]);
        let terms = sources(index).into_iter().map(|source| source.map_or((initial, 0), |source| (inputs, source)));
        if let Some(Monoid { op, element }) = in_f64 {
            let terms = terms.map(|(arrays, source)| Number::at(&arrays[0], source).real());
            let total = terms.fold(initial[0].f64_at(0), |total, term| float_binary(op, total, term));
            totals.arrays[0][place] = Number::Float(total).encode(element);
        } else {
            terms.for_each(|(arrays, source)| totals.combine(place, arrays, source));
        }
    });
    totals.finish(results)
}

pub(crate) fn reduce(axes: &[usize], body: &Graph, operands: &[Literal], results: &[TensorType]) -> Vec<Literal> {
    let input = operands[0].ty();
    let reduced = offsets_along(input, &axes.iter().copied().sorted().collect_vec());
    let firsts = offsets_along(input, &other_axes(input.rank(), &[axes]));
    reduce_sources(body, operands, results, |index| {
        let first = firsts[offset(&results[0].dims, |axis| index[axis])];
        reduced.iter().map(|step| Some(first + step)).collect()
    })
}

fn window_offsets(window: &[WindowAxis], dims: &[usize], position: &[usize]) -> Vec<Option<usize>> {
    let mut offsets = Vec::new();
    for_each_index(&window.iter().map(|axis| axis.size).collect::<Dims>(), |tap| {
        offsets.push(try_offset(dims, |axis| under_window(&window[axis], dims[axis], position[axis], tap[axis])));
    });
    offsets
}

pub(crate) fn reduce_window(
    window: &[WindowAxis],
    body: &Graph,
    operands: &[Literal],
    results: &[TensorType],
) -> Vec<Literal> {
    reduce_sources(body, operands, results, |position| window_offsets(window, &operands[0].ty().dims, position))
}

/// As in XLA, padding is never selected.
pub(crate) fn select_and_scatter(
    window: &[WindowAxis],
    select: &Graph,
    scatter: &Graph,
    operands: &[Literal],
) -> Literal {
    let (operand, positions, mut select) = (&operands[0], &operands[1].ty().dims, Function::new(select));
    let mut result = Accumulators::new(scatter, [vec![operands[2].bits_at(0); operand.ty().count()]].into_iter());
    for_each_index(positions, |position| {
        let candidates = window_offsets(window, &operand.ty().dims, position).into_iter().flatten();
        let better = |best, next| if select.holds(|side| operand.bits_at([best, next][side])) { best } else { next };
        if let Some(winner) = candidates.reduce(better) {
            result.combine(winner, &operands[1..2], offset(positions, |axis| position[axis]));
        }
    });
    result.finish([operand.ty()]).remove(0)
}

/// As in XLA, a window that is partly out of bounds is skipped whole.
pub(crate) fn scatter(indexing: &Indexing, body: &Graph, operands: &[Literal]) -> Vec<Literal> {
    let (targets, rest) = operands.split_at(operands.len() / 2);
    let (dims, updates, update_dims) = (&targets[0].ty().dims, &rest[1..], &rest[1].ty().dims);
    let windows = IndexedWindows::new(indexing, &rest[0], dims.len(), update_dims.len());
    let order = [other_axes(update_dims.len(), &[&indexing.window_axes]), indexing.window_axes.clone()].concat();
    let mut results = Accumulators::new(body, targets.iter().map(all_bits));
    let mut index = update_dims.clone();
    for_each_index(&updates[0].ty().sizes_of(&order), |in_order| {
        order.iter().zip(in_order).for_each(|(&axis, &coordinate)| index[axis] = coordinate);
        let place = try_offset(dims, |axis| {
            let start = usize::try_from(windows.start(&index, axis)).ok()?;
            let size = windows.window_axis(axis).map_or(1, |axis| update_dims[axis]);
            (start.checked_add(size)? <= dims[axis]).then(|| start + windows.within(&index, axis))
        });
        if let Some(place) = place {
            results.combine(place, updates, offset(update_dims, |axis| index[axis]));
        }
    });
    results.finish(targets.iter().map(Literal::ty))
}

pub(crate) fn update(body: &Graph, operands: &[Literal]) -> Vec<Literal> {
    let (targets, rest) = operands.split_at(operands.len() / 2);
    let mut results = Accumulators::new(body, targets.iter().map(all_bits));
    for source in 0..rest[0].ty().count() {
        let place = rest[0].integer_at(source);
        if (0..targets[0].ty().count() as i128).contains(&place) {
            results.combine(place as usize, &rest[1..], source);
        }
    }
    results.finish(targets.iter().map(Literal::ty))
}

pub(crate) fn segmented_reduce(body: &Graph, operands: &[Literal]) -> Vec<Literal> {
    let (arrays, bounds) = operands.split_at(operands.len() - 2);
    let (initial, inputs) = arrays.split_at(arrays.len() / 2);
    let (rows, width) = (inputs[0].ty().dims[0], inputs[0].ty().dims[1]);
    let mut results = Accumulators::new(body, initial.iter().map(all_bits));
    for segment in 0..bounds[0].ty().count() {
        let [start, end] = [0, 1].map(|side| bounds[side].integer_at(segment).clamp(0, rows as i128) as usize);
        for (row, column) in (start..end).cartesian_product(0..width) {
            results.combine(segment * width + column, inputs, row * width + column);
        }
    }
    results.finish(initial.iter().map(Literal::ty))
}

/// A stable sort that, unlike the standard library's, accepts a comparator that is no order, as `<` with NaNs is.
fn merge_sort(items: &[usize], precedes: &mut impl FnMut(usize, usize) -> bool) -> Vec<usize> {
    if items.len() <= 1 {
        return items.to_vec();
    }
    let (left, right) = items.split_at(items.len() / 2);
    let (left, right) = (merge_sort(left, precedes), merge_sort(right, precedes));
    left.into_iter().merge_by(right, |&left, &right| !precedes(right, left)).collect()
}

pub(crate) fn sort(axis: usize, comparator: &Graph, operands: &[Literal]) -> Vec<Literal> {
    let (ty, mut comparator) = (operands[0].ty(), Function::new(comparator));
    let mut precedes = |a, b| comparator.holds(|index| operands[index / 2].bits_at([a, b][index % 2]));
    let (steps, mut sources) = (offsets_along(ty, &[axis]), vec![0; ty.count()]);
    for first in offsets_along(ty, &other_axes(ty.rank(), &[&[axis]])) {
        let line = steps.iter().map(|step| first + step).collect_vec();
        line.iter().zip(merge_sort(&line, &mut precedes)).for_each(|(&place, source)| sources[place] = source);
    }
    operands
        .iter()
        .map(|array| Literal::from_bits(array.ty().clone(), sources.iter().map(|&s| array.bits_at(s))))
        .collect()
}

pub(crate) fn top_k(k: usize, operand: &Literal, results: &[TensorType]) -> Vec<Literal> {
    let (ty, length) = (operand.ty(), operand.ty().dims[operand.ty().rank() - 1]);
    let mut greater = |a, b| total_order(ty.element, operand.bits_at(a), operand.bits_at(b)).is_some_and(|o| o.is_gt());
    let mut sources = Vec::new();
    for row in (0..ty.count()).collect_vec().chunks(length.max(1)) {
        sources.extend_from_slice(&merge_sort(row, &mut greater)[..k]);
    }
    vec![
        Literal::from_bits(results[0].clone(), sources.iter().map(|&source| operand.bits_at(source))),
        Literal::from_bits(results[1].clone(), sources.iter().map(|&source| (source % length) as Bits)),
    ]
}
