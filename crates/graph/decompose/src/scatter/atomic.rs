//! Expands a GPU's scatters into updates whose lanes may collide, where the order cannot change the result.
//!
//! Integers are [combined](Monoid::is_atomic) as they arrive, and so are the extrema of floats, as integers of the same
//! order. A scatter that overwrites first finds the last update of each row, as the maximum of their positions.
//!
//! ```text
//! before:  y = scatter-set x, indices [2, 0, 2], updates u
//! after:   last = scatter-max [-1, -1, -1], indices [2, 0, 2], updates [0, 1, 2]
//!          y = select(last < 0, x, u[last])
//! ```

use ferrox_ir::formula::formula;
use ferrox_ir::{BinaryOp, Builder, Direction, ElementType, Literal, Monoid, Value, Values};
use itertools::Itertools;

use super::{Rows, Scatter, update};

/// Atomics on one sector of the cache take turns. So a smaller target gets copies of up to this many elements in all,
/// which spread over the cache and fill it no more than a launch takes to clear them.
const SPREAD_ELEMENTS: usize = 1 << 18;
/// Each element of the copies must get this many updates on average, to repay its initialisation and its reduction.
const LEAST_UPDATES_EACH: usize = 4;
/// So many neighbouring updates go to the same copy: those of a warp.
const NEIGHBOURS: usize = 32;
/// An update is dropped at once if one of so many after it has the same row. Programs send all that they have masked to
/// one spare row, and those updates would take turns.
const LOOKAHEAD: usize = 4;
/// An extremum of many updates first takes one in this many. Few of the others then beat it, and only those need an
/// atomic.
const SAMPLED: usize = 16;
/// Each element must get this many updates on average for that, and all of them must outlast the launches that it adds.
const LEAST_SAMPLED_EACH: usize = 4 * SAMPLED;
const LEAST_SAMPLED_UPDATES: usize = 1 << 20;

/// Whether [`combine_as_integers`] takes the monoid.
pub(super) fn has_integer_form(Monoid { op, element }: Monoid) -> bool {
    match op {
        BinaryOp::Max | BinaryOp::Min => true,
        BinaryOp::Mul => false,
        _ => element.is_integer() || element == ElementType::Bool && op != BinaryOp::Add,
    }
}

/// As [`combine`], for floats and narrow integers. It converts the whole target, and converts it back.
pub(super) fn combine_as_integers(
    b: &mut Builder,
    monoid: Monoid,
    target: Value,
    [offsets, values]: [Value; 2],
) -> Value {
    let Monoid { op, element } = monoid;
    let (float, integer) = match element.bits() {
        64 => (ElementType::F64, ElementType::I64),
        _ => (ElementType::F32, ElementType::I32),
    };
    let [greatest, winner] = [BinaryOp::Min, if op == BinaryOp::Max { BinaryOp::Min } else { BinaryOp::Max }]
        .map(|op| b.constant(Monoid { op, element: integer }.identity()));
    // Flipping all but the sign of a negative float's bits gives integers in the floats' order, and flips them back.
    let flipped =
        |b: &mut Builder, bits| formula(b, [bits, greatest], |[bits, all]| bits.lt(0).select(bits ^ all, bits));
    let [keys, updates] = [target, values].map(|array| {
        if !element.is_float() {
            return b.convert(array, integer);
        }
        let bits = formula(b, [array], |[number]| number.convert(float).bitcast(integer));
        let key = flipped(b, bits);
        formula(b, [array, key, winner], |[number, key, nan]| number.eq(number).select(key, nan))
    });
    let mut combined = combine(b, Monoid { op, element: integer }, keys, [offsets, updates]);
    if element.is_float() {
        let bits = flipped(b, combined);
        combined = b.bitcast(bits, float);
    }
    b.convert(combined, element)
}

/// `target`, with each of `values` combined into the element at its offset.
pub(super) fn combine(b: &mut Builder, monoid: Monoid, target: Value, updates: [Value; 2]) -> Value {
    let (size, count) = (b.ty(target).count(), b.ty(updates[0]).count());
    if !matches!(monoid.op, BinaryOp::Max | BinaryOp::Min)
        || count < LEAST_SAMPLED_UPDATES.max(LEAST_SAMPLED_EACH * size)
    {
        return combine_all(b, monoid, target, updates);
    }
    let flat = updates.map(|array| b.reshape(array, &[count]));
    let [sample, [offsets, values]] = [(0, count / SAMPLED), (count / SAMPLED, count)]
        .map(|(start, limit)| flat.map(|array| b.slice_axis(array, 0, start, limit)));
    let sampled = combine_all(b, monoid, target, sample);
    let to_beat = b.reshape(sampled, &[size]);
    let to_beat = b.take(to_beat, offsets);
    let better = if monoid.op == BinaryOp::Max { Direction::Gt } else { Direction::Lt };
    let offsets =
        formula(b, [offsets, values, to_beat], |[offset, value, old]| value.compare(better, old).select(offset, -1.0));
    combine_all(b, monoid, sampled, [offsets, values])
}

fn combine_all(b: &mut Builder, monoid: Monoid, target: Value, [offsets, values]: [Value; 2]) -> Value {
    let (size, count, body) = (b.ty(target).count(), b.ty(values).count(), monoid.region());
    let copies = SPREAD_ELEMENTS.min(count / LEAST_UPDATES_EACH) / size.max(1);
    if copies < 2 {
        return update(b, &body, &[target], offsets, &[values], [count, 1])[0];
    }
    let offsets = b.reshape(offsets, &[count]);
    let positions = b.iota(ElementType::index_for(count), &[count], 0);
    let starts = formula(b, [positions], |[position]| position / NEIGHBOURS % copies * size);
    let starts = b.convert(starts, b.element(offsets));
    let offsets = formula(b, [offsets, starts], |[offset, start]| offset.ge(0).select(start + offset, -1.0));
    let empty = b.filled(monoid.identity(), &[copies, size]);
    let partial = update(b, &body, &[empty], offsets, &[values], [count, 1])[0];
    let totals = b.reduce(monoid.op, partial, &[0]);
    let totals = b.reshape(totals, &b.dims(target));
    b.binary(monoid.op, target, totals)
}

/// For a scatter whose body gives the update. It has fewer than 2³¹ rows of them.
pub(super) fn overwrite(b: &mut Builder, scatter: &Scatter, rows: &Rows, dense: bool) -> Values {
    let (length, width) = (rows.shape[0] * rows.shape[1], rows.shape[2]);
    let (keys, positions) = (b.reshape(rows.keys, &[length]), b.iota(ElementType::I32, &[length], 0));
    let past_the_end = b.constant(Literal::integer(b.element(keys), rows.count as i128));
    let padded = b.pad_axis(keys, past_the_end, 0, 0, LOOKAHEAD);
    let contenders = (1..=LOOKAHEAD).fold(keys, |kept, ahead| {
        let later = b.slice_axis(padded, 0, ahead, ahead + length);
        formula(b, [keys, later, kept], |[key, later, kept]| key.ne(later).select(kept, rows.count))
    });
    let none = b.filled(Literal::integer(ElementType::I32, -1), &[rows.count]);
    let latest = Monoid { op: BinaryOp::Max, element: ElementType::I32 }.region();
    let last = update(b, &latest, &[none], contenders, &[positions], [length, 1])[0];

    if dense && rows.are_whole(scatter) {
        let is_hit = b.compare_with(Direction::Ge, last, 0.0);
        let is_hit = b.broadcast(is_hit, &[rows.count, width], &[0]);
        return rows.on_matrices(b, scatter, |b, targets| {
            let replaced = |(&target, &values)| {
                let values = b.reshape(values, &[length, width]);
                let new = b.take(values, last);
                b.select(is_hit, new, target)
            };
            targets.iter().zip_eq(&rows.values).map(replaced).collect()
        });
    }
    let winners = b.take(last, keys);
    let keys = formula(b, [winners, positions, keys], |[winner, own, key]| winner.eq(own).select(key, rows.count));
    let offsets = rows.offsets(b, keys);
    update(b, scatter.body, scatter.targets, offsets, &rows.values, [length * width, 1])
}
