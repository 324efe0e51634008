//! Reduces windows that are wide, or mostly empty, without visiting each of their taps. The reducer is a monoid, and the
//! initial value its identity.

use ferrox_ir::formula::{formula, formulas};
use ferrox_ir::{Builder, ElementType, Monoid, Op, PadAxis, Value, WindowAxis};
use itertools::Itertools;

use super::reduce_each_window;

/// A wide window is made of runs of this many taps, which a thread reduces without a loop.
const RUN: usize = 8;
/// Runs are shared once an element lies in this many windows along one axis. Up to there, sliding a window through
/// registers takes less time than another pass over memory.
const LEAST_SHARING: usize = 24;
/// An axis is sparse if under one in this many of a window's taps can meet an element.
const LEAST_SPARSITY: usize = 3;

/// `None` if visiting each tap is as good.
pub(super) fn reduce(
    b: &mut Builder,
    monoid: Monoid,
    window: &[WindowAxis],
    [input, identity]: [Value; 2],
) -> Option<Value> {
    let (window, input) = with_own_padding(b, window, input, identity);
    let dims = b.dims(input);
    if dims.contains(&0) || !window.iter().zip(&dims).any(|(axis, &size)| is_sparse(axis, size) || is_wide(axis)) {
        return None;
    }
    let windows = Windows { monoid, identity };
    // Axes that shrink go first, and those that grow last.
    let growth = |&place: &usize| window[place].positions(dims[place]) as f64 / dims[place] as f64;
    let order = (0..dims.len()).sorted_by(|a, b| growth(a).total_cmp(&growth(b)));
    Some(order.fold(input, |array, place| windows.along(b, array, place, window[place])))
}

/// JAX writes the gradient of a sum over windows as windows over a padded array.
fn with_own_padding(b: &Builder, window: &[WindowAxis], input: Value, identity: Value) -> (Vec<WindowAxis>, Value) {
    let node = b.producer(input);
    match &node.op {
        Op::Pad(padding)
            if b.splat(node.operands[1]) == b.splat(identity)
                && window.iter().all(|axis| axis.padding == PadAxis::default()) =>
        {
            (
                window.iter().zip(padding).map(|(&axis, &padding)| WindowAxis { padding, ..axis }).collect(),
                node.operands[0],
            )
        }
        _ => (window.to_vec(), input),
    }
}

fn is_wide(axis: &WindowAxis) -> bool {
    axis.size / axis.stride >= LEAST_SHARING
}

/// The most elements of an axis of this `size` that one window can hold.
fn most_met(axis: &WindowAxis, size: usize) -> usize {
    axis.size.div_ceil(axis.padding.interior + 1).min(size)
}

fn is_sparse(axis: &WindowAxis, size: usize) -> bool {
    axis.dilation == 1 && most_met(axis, size) * LEAST_SPARSITY <= axis.size && most_met(axis, size) < LEAST_SHARING
}

struct Windows {
    monoid: Monoid,
    identity: Value,
}

impl Windows {
    fn along(&self, b: &mut Builder, array: Value, place: usize, axis: WindowAxis) -> Value {
        match axis {
            _ if axis == WindowAxis::sliding(1) => array,
            _ if is_sparse(&axis, b.dims(array)[place]) => self.sparse(b, array, place, axis),
            _ if is_wide(&axis) => self.in_runs(b, array, place, axis),
            _ => self.each_tap(b, array, place, axis),
        }
    }

    fn each_tap(&self, b: &mut Builder, array: Value, place: usize, axis: WindowAxis) -> Value {
        let mut window = vec![WindowAxis::sliding(1); b.ty(array).rank()];
        window[place] = axis;
        reduce_each_window(b, &window, &self.monoid.region(), &[array], &[self.identity])[0]
    }

    /// Reduces every run of taps once. A window is then a few of those runs, and the taps that they leave over. Nothing is
    /// subtracted, so a sum is as accurate as one taken in a tree, and an infinity stays within its windows.
    fn in_runs(&self, b: &mut Builder, array: Value, place: usize, axis: WindowAxis) -> Value {
        let WindowAxis { size, dilation, padding, .. } = axis;
        let positions = axis.positions(b.dims(array)[place]);
        let runs = self.each_tap(b, array, place, WindowAxis { size: RUN, stride: 1, ..axis });
        let of_runs = WindowAxis { size: size / RUN, dilation: dilation * RUN, padding: PadAxis::default(), ..axis };
        let whole = self.along(b, runs, place, of_runs);
        let whole = b.slice_axis(whole, place, 0, positions);
        if size.is_multiple_of(RUN) {
            return whole;
        }
        let padding = PadAxis { low: padding.low - (size / RUN * RUN * dilation) as i64, ..padding };
        let rest = self.each_tap(b, array, place, WindowAxis { size: size % RUN, padding, ..axis });
        b.binary(self.monoid.op, whole, rest)
    }

    /// Looks up the few elements that each window can hold.
    fn sparse(&self, b: &mut Builder, array: Value, place: usize, axis: WindowAxis) -> Value {
        let (size, spacing) = (b.dims(array)[place], axis.padding.interior + 1);
        let (shape, low) = ([axis.positions(size), most_met(&axis, size)], axis.padding.low as f64);
        let reach = (shape[0] * axis.stride).max(size * spacing) + axis.size + axis.padding.low.unsigned_abs() as usize;
        let counters = [0, 1].map(|along| b.iota(ElementType::index_for(2 * reach), &shape, along));
        let [elements, are_held] = formulas(b, counters, |[position, number]| {
            let start = position * axis.stride - low;
            let element = start.max(0).div_ceil(spacing) + number;
            [element, element.lt(size) & (element * spacing).lt(start + axis.size)]
        });
        let found = b.take_along(array, elements, place);
        let are_held = b.broadcast(are_held, &b.dims(found), &[place, place + 1]);
        let held =
            formula(b, [are_held, found, self.identity], |[is_held, found, nothing]| is_held.select(found, nothing));
        b.reduce(self.monoid.op, held, &[place + 1])
    }
}
