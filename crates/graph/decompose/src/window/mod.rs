//! Expands reductions over sliding windows (pooling), cumulative reductions such as `cumsum`, and select-and-scatter,
//! which is the gradient of max pooling.

mod wide;

use ferrox_ir::formula::{formula, formulas};
use ferrox_ir::{Builder, ElementType, Literal, Monoid, Op, PadAxis, Region, Value, Values, WindowAxis};
use itertools::Itertools;
use smallvec::smallvec;

use crate::Options;
use crate::reduce::{accumulating, reduce};
use crate::shorthand::{Shorthand, product, scalar_region};

/// Every element of a scan reduces one block, so the blocks of the full-size level are short enough to be unrolled.
const FIRST_BLOCK: usize = 8;
/// The totals of blocks are few, and longer blocks make fewer levels of them.
const LATER_BLOCK: usize = 32;
/// A CPU's vector. Where an axis has a smaller stride, the lanes lie along it.
const VECTOR: usize = 16;
/// Fewer elements are scanned in the way that takes the fewest kernels.
const LEAST_SLIDING: usize = 4096;

pub(crate) fn reduce_window(
    b: &mut Builder,
    window: &[WindowAxis],
    body: &Region,
    operands: &[Value],
    options: &Options,
) -> Values {
    accumulating(b, body, operands, |b, body, operands| {
        let (inputs, initial) = operands.split_at(operands.len() / 2);
        match cumulative_axis(window, &b.dims(inputs[0])) {
            Some((axis, reverse)) => {
                Scan { body, initial, reverse, few_threads: options.few_threads }.along(b, inputs, axis, FIRST_BLOCK)
            }
            None => {
                let monoid = Monoid::of(body).filter(|monoid| is_identity(b, *monoid, initial[0]));
                let shortened = monoid.and_then(|monoid| wide::reduce(b, monoid, window, [inputs[0], initial[0]]));
                shortened
                    .map_or_else(|| reduce_each_window(b, window, body, inputs, initial), |result| smallvec![result])
            }
        }
    })
}

/// Whether the scalar is the monoid's identity, perhaps in a narrower type.
fn is_identity(b: &Builder, monoid: Monoid, scalar: Value) -> bool {
    let source = b.operands_of(scalar, &Op::Convert(monoid.element)).map_or(scalar, |operands| operands[0]);
    b.splat(source).zip(Monoid::new(monoid.op, b.element(source))).is_some_and(|(value, own)| *value == own.identity())
}

fn reduce_each_window(
    b: &mut Builder,
    window: &[WindowAxis],
    body: &Region,
    inputs: &[Value],
    initial: &[Value],
) -> Values {
    let views = inputs.iter().zip(initial).map(|(&input, &filler)| b.windows(input, filler, window)).collect_vec();
    reduce(b, &(window.len()..2 * window.len()).collect_vec(), body, &[&views, initial].concat())
}

/// The window that holds an element and all those before it along `axis`, or after it if `reverse`.
fn cumulative_window(dims: &[usize], axis: usize, reverse: bool) -> Vec<WindowAxis> {
    let mut window = vec![WindowAxis::sliding(1); dims.len()];
    let WindowAxis { size, padding: PadAxis { low, high, .. }, .. } = &mut window[axis];
    *size = dims[axis];
    *(if reverse { high } else { low }) = dims[axis] as i64 - 1;
    window
}

/// The axis of a cumulative window, and whether it runs in reverse.
pub(crate) fn cumulative_axis(window: &[WindowAxis], dims: &[usize]) -> Option<(usize, bool)> {
    let axis = window.iter().position(|axis| axis.size > 1)?;
    let reverse = window[axis].padding.low == 0;
    (window == cumulative_window(dims, axis, reverse)).then_some((axis, reverse))
}

/// A cumulative reduction in linear time: each block is scanned alone, and joined to a scan of the blocks' totals.
struct Scan<'a> {
    body: &'a Region,
    initial: &'a [Value],
    reverse: bool,
    few_threads: bool,
}

impl Scan<'_> {
    fn directly(&self, b: &mut Builder, inputs: &[Value], axis: usize) -> Values {
        reduce_each_window(
            b,
            &cumulative_window(&b.dims(inputs[0]), axis, self.reverse),
            self.body,
            inputs,
            self.initial,
        )
    }

    /// Scans each block by a window that slides along the whole axis, and ignores what it sees of other blocks. So
    /// neighbouring elements load neighbours.
    fn sliding(&self, b: &mut Builder, inputs: &[Value], axis: usize, block: usize) -> Values {
        let mut dims = b.dims(inputs[0]);
        dims[axis] = block;
        let (window, rank) = (cumulative_window(&dims, axis, self.reverse), dims.len());
        let views = inputs.iter().zip(self.initial).map(|(&input, &filler)| {
            let view = b.windows(input, filler, &window);
            let dims = b.dims(view);
            let [position, step] =
                [axis, rank + axis].map(|along| b.iota(ElementType::index_for(dims[axis]), &dims, along));
            formula(b, [position, step, view, filler], |[position, step, view, filler]| {
                let reach = (position & (block - 1)) + step;
                (if self.reverse { reach.lt(block) } else { reach.ge(block - 1) }).select(view, filler)
            })
        });
        let views = views.collect_vec();
        reduce(b, &(rank..2 * rank).collect_vec(), self.body, &[&views, self.initial].concat())
    }

    fn along(&self, b: &mut Builder, inputs: &[Value], axis: usize, block: usize) -> Values {
        let mut dims = b.dims(inputs[0]);
        let slides = self.few_threads && product(&dims[axis + 1..]) < VECTOR && product(&dims) >= LEAST_SLIDING;
        let block = if slides { FIRST_BLOCK } else { block };
        let (length, count) = (dims[axis], dims[axis].div_ceil(block));
        if count <= if slides { 1 } else { 4 } {
            return self.directly(b, inputs, axis);
        }
        dims[axis] = count * block;
        let blocks = inputs.iter().zip(self.initial).map(|(&input, &filler)| {
            let padded = b.pad_axis(input, filler, axis, 0, count * block - length);
            b.split_axis(padded, axis, &[count, block])
        });
        let blocks = blocks.collect_vec();
        let totals = reduce(b, &[axis + 1], self.body, &[&blocks, self.initial].concat());
        let running = self.along(b, &totals, axis, LATER_BLOCK);

        let (block_dims, shift) = (b.dims(blocks[0]), usize::from(self.reverse));
        let axes = (0..block_dims.len()).filter(|&other| other != axis + 1).collect_vec();
        let outside = running.into_iter().zip(self.initial).map(|(running, &filler)| {
            let padded = b.pad_axis(running, filler, axis, 1 - shift, shift);
            let exclusive = b.slice_axis(padded, axis, shift, shift + count);
            b.broadcast(exclusive, &block_dims, &axes)
        });
        let outside: Values = outside.collect();
        let unblocked = |b: &mut Builder, arrays: Values| -> Values {
            let whole = arrays.into_iter().map(|array| {
                let array = b.reshape(array, &dims);
                b.slice_axis(array, axis, 0, length)
            });
            whole.collect()
        };
        let mut sides = match slides {
            true => [unblocked(b, outside), self.sliding(b, inputs, axis, block)],
            false => [outside, self.directly(b, &blocks, axis + 1)],
        };
        sides.rotate_left(shift);
        let results = b.map(self.body, &sides.concat());
        if slides { results } else { unblocked(b, results) }
    }
}

/// Finds each window's winner; then each element combines the sources of those windows over it that it won.
pub(crate) fn select_and_scatter(
    b: &mut Builder,
    window: &[WindowAxis],
    select: &Region,
    scatter: &Region,
    operands: &[Value],
) -> Value {
    let (operand, source, initial) = (operands[0], operands[1], operands[2]);
    let (dims, positions) = (b.dims(operand), b.dims(source));
    if product(&positions) == 0 || window.iter().any(|axis| axis.size == 0) {
        return b.broadcast(initial, &dims, &[]);
    }
    let offset_type = ElementType::index_for(product(&dims));
    let (offsets, nowhere) = (b.offsets(offset_type, &dims), b.constant(Literal::integer(offset_type, -1)));
    let contest = contest(select, b.element(operand), offset_type);
    let winners = reduce_each_window(b, window, &contest, &[operand, offsets], &[initial, nowhere])[1];

    // With each position repeated `stride` times, the windows over an element lie in a window of their own. Along an
    // axis with fewer positions than that, each element looks at them all.
    let covering = window.iter().zip(&dims).zip(&positions).map(|((axis, &size), &positions)| {
        let count = ((axis.size - 1) * axis.dilation + 1).div_ceil(axis.stride);
        if positions < count {
            return WindowAxis::sliding(positions);
        }
        let (stride, reach) = (axis.padding.interior + 1, ((count - 1) * axis.stride) as i64);
        let high = ((size - 1) * stride + 1) as i64 + axis.padding.low - (positions * axis.stride) as i64;
        let padding = PadAxis { low: reach - axis.padding.low, high, interior: 0 };
        WindowAxis { size: count, stride, dilation: axis.stride, padding }
    });
    let covering = covering.collect_vec();
    let repeats = positions.iter().zip(&covering).flat_map(|(&count, axis)| [count, axis.dilation]).collect_vec();
    let [winners, sources] = [(winners, nowhere), (source, initial)].map(|(array, filler)| {
        let repeated = b.broadcast(array, &repeats, &(0..repeats.len()).step_by(2).collect_vec());
        let repeated = b.reshape(repeated, &repeats.chunks(2).map(product).collect_vec());
        let view = b.windows(repeated, filler, &covering);
        let whole = [&dims[..], &b.dims(view)[dims.len()..]].concat();
        b.broadcast(view, &whole, &(0..whole.len()).collect_vec())
    });
    let (view, rank) = (b.dims(winners), dims.len());
    let inputs =
        [winners, b.broadcast(offsets, &view, &(0..rank).collect_vec()), sources, b.broadcast(initial, &view, &[])];
    let won = formula(b, inputs, |[winner, own, source, nothing]| winner.eq(own).select(source, nothing));
    reduce(b, &(rank..2 * rank).collect_vec(), scatter, &[won, initial])[0]
}

/// Combines two (value, offset) pairs, in either order, as `select` would the earlier with the later. Padding, whose
/// offset is negative, always loses.
fn contest(select: &Region, element: ElementType, offset_type: ElementType) -> Region {
    scalar_region(&[element, offset_type, element, offset_type], |b, pairs| {
        let [early, early_at, late, late_at] = formulas(b, [pairs[0], pairs[1], pairs[2], pairs[3]], |[x, i, y, j]| {
            [i.lt(j).select(x, y), i.min(j), i.lt(j).select(y, x), i.max(j)]
        });
        let selected = b.inline(select, &[early, late])[0];
        let keep = formula(b, [selected, early_at], |[selected, offset]| selected & offset.ge(0));
        smallvec![b.select(keep, early, late), b.select(keep, early_at, late_at)]
    })
}
