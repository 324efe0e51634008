//! Expands top-k so that it reads a row once, and orders only a small part of it.
//!
//! The greatest `k` elements lie in the `k` chunks whose maxima are greatest, and earliest among equals.

use ferrox_ir::formula::formula;
use ferrox_ir::{BinaryOp, Builder, Direction, ElementKind, ElementType, Literal, Op, Value, Values};
use itertools::Itertools;
use smallvec::smallvec;

use crate::Options;
use crate::shorthand::{Shorthand, product, scalar_region};

/// Fewer elements are sorted in less time than the kernels that select take to compile.
const LEAST_COUNT: usize = 1 << 14;
/// Up to this many maxima are found one after another, each by a pass over the row.
const MOST_ROUNDS: usize = 4;
/// The shortest chunks that gain on a sort, and on those passes.
const LEAST_SORTED_CHUNK: usize = 4;
const LEAST_SCANNED_CHUNK: usize = 32;
/// On a GPU, a row that is shorter is sorted by one launch.
const LEAST_GPU_LENGTH: usize = 4096;
/// The most pairs of keys that a GPU compares, to rank them by counting. On an H100, the top 50 of a vocabulary took
/// twice as long at batch 1 with a limit of 2²⁰, and at batch 16 with one of 2²⁹.
const MOST_PAIRS: usize = 1 << 26;

/// Takes keys and their labels, and gives the labels of each row's `k` greatest keys, from the greatest down.
type Method = fn(&mut Builder, usize, Value, Value) -> Value;

/// `None` if sorting is as good.
pub(crate) fn top_k(b: &mut Builder, k: usize, operand: Value, options: &Options) -> Option<Values> {
    let (mut dims, element) = (b.dims(operand), b.element(operand));
    let length = dims.pop()?;
    let (rows, chunk) = (product(&dims), 1 << (length / k).isqrt().ilog2());
    let in_rounds = options.few_threads && k <= MOST_ROUNDS && element.bits() <= 32;
    let is_thinned = chunk >= if in_rounds { LEAST_SCANNED_CHUNK } else { LEAST_SORTED_CHUNK };
    let is_short = rows * length < LEAST_COUNT || !options.few_threads && length < LEAST_GPU_LENGTH;
    if is_short || element.bits() < 16 || !(in_rounds || is_thinned) {
        return None;
    }
    // The method for so many keys in each row, and whether it needs their labels to rise.
    let method = |keys: usize| -> (Method, bool) {
        let pairs = rows.saturating_mul(keys).saturating_mul(keys);
        match options.few_threads {
            _ if in_rounds => (by_rounds, false),
            false if pairs <= MOST_PAIRS => (by_counting, false),
            false => (by_top_k, true),
            true => (by_sorting, true),
        }
    };
    let matrix = b.reshape(operand, &[rows, length]);
    let mut positions = b.iota(ElementType::I32, &[rows, length], 1);
    let mut candidates = matrix;
    let (last_method, needs_order) = method(if is_thinned { k * chunk + length % chunk } else { length });
    if is_thinned {
        let (chunks, keys) = (length / chunk, ordered(b, matrix));
        let keys = b.slice_axis(keys, 1, 0, chunks * chunk);
        let keys = b.split_axis(keys, 1, &[chunks, chunk]);
        let (maxima, numbers) = (b.reduce(BinaryOp::Max, keys, &[2]), b.iota(ElementType::I32, &[rows, chunks], 1));
        let mut chosen = method(chunks).0(b, k, maxima, numbers);
        if needs_order {
            // A sort keeps the earliest of equals first only if it gets them in order.
            chosen = sort(b, Direction::Lt, &[chosen])[0];
        }
        let inputs = [b.split_axis(chosen, 1, &[k, 1]), b.iota(ElementType::I32, &[rows, k, chunk], 2)];
        let inside = formula(b, inputs, |[number, within]| number * chunk + within);
        let (inside, rest) = (b.reshape(inside, &[rows, k * chunk]), chunks * chunk);
        positions = if rest == length {
            inside
        } else {
            let rest = b.slice_axis(positions, 1, rest, length);
            b.concatenate(&[inside, rest], 1)
        };
        candidates = pick(b, matrix, positions);
    }
    let keys = ordered(b, candidates);
    let positions = last_method(b, k, keys, positions);
    dims.push(k);
    Some([pick(b, matrix, positions), positions].map(|array| b.reshape(array, &dims))[..].into())
}

/// Integers in the total order of `values`.
fn ordered(b: &mut Builder, values: Value) -> Value {
    let element = b.element(values);
    if !element.is_float() {
        return values;
    }
    let integer = ElementType::with_kind_and_bits(ElementKind::Signed, element.bits()).expect("it fills whole bytes");
    let magnitude = b.constant(Literal::integer(integer, integer.integer_range().1));
    formula(b, [values, magnitude], |[values, magnitude]| {
        let bits = values.bitcast(integer);
        bits.lt(0).select(bits ^ magnitude, bits)
    })
}

/// From each row of `matrix`, the elements at that row's `positions`.
fn pick(b: &mut Builder, matrix: Value, positions: Value) -> Value {
    let (count, length) = (b.ty(matrix).count(), b.dims(matrix)[1]);
    let index = ElementType::index_for(count);
    let (flat, rows) = (b.reshape(matrix, &[count]), b.iota(index, &b.dims(positions), 0));
    let offsets = formula(b, [rows, positions], |[row, position]| row * length + position.convert(index));
    b.take(flat, offsets)
}

/// The `labels`, which rise along each row, of its `k` greatest keys.
fn by_sorting(b: &mut Builder, k: usize, keys: Value, labels: Value) -> Value {
    let labels = sort(b, Direction::Gt, &[keys, labels])[1];
    b.slice_axis(labels, 1, 0, k)
}

/// The same on a GPU, where the keys may be thinned again.
fn by_top_k(b: &mut Builder, k: usize, keys: Value, labels: Value) -> Value {
    let places = crate::top_k::expand(b, k, keys, &Options::default())[1];
    pick(b, labels, places)
}

/// The same, for labels in any order. A key's rank is the number of those that come before it.
fn by_counting(b: &mut Builder, k: usize, keys: Value, labels: Value) -> Value {
    let [rows, count] = [0, 1].map(|axis| b.dims(keys)[axis]);
    let sides = [(keys, 1), (keys, 2), (labels, 1), (labels, 2)];
    let sides = sides.map(|(array, axis)| b.broadcast(array, &[rows, count, count], &[0, axis]));
    let precedes = formula(b, sides, |[key, other, label, other_label]| {
        (other.gt(key) | other.eq(key) & other_label.lt(label)).convert(ElementType::I32)
    });
    let ranks = b.reduce(BinaryOp::Add, precedes, &[2]);
    let [ranks, labels] = [ranks, labels].map(|array| b.broadcast(array, &[rows, k, count], &[0, 2]));
    let wanted = b.iota(ElementType::I32, &[rows, k, count], 1);
    let found = formula(b, [ranks, wanted, labels], |[rank, wanted, label]| rank.eq(wanted).select(label, 0));
    b.reduce(BinaryOp::Add, found, &[2])
}

/// The same again. With its label below it no key equals another, so each round takes the greatest
/// that is less than the last.
fn by_rounds(b: &mut Builder, k: usize, keys: Value, labels: Value) -> Value {
    const LAST_LABEL: usize = i32::MAX as usize;
    let wide = ElementType::I64;
    let ranks =
        formula(b, [keys, labels], |[key, label]| (key.convert(wide) << 31) | (label ^ LAST_LABEL).convert(wide));
    let (least, mut remaining) = (b.constant(Literal::integer(wide, i64::MIN.into())), ranks);
    let round = |_| {
        let greatest = b.reduce(BinaryOp::Max, remaining, &[1]);
        let greatest = b.reshape(greatest, &[b.dims(keys)[0], 1]);
        remaining = formula(b, [ranks, greatest, least], |[rank, last, least]| rank.lt(last).select(rank, least));
        formula(b, [greatest], |[rank]| (rank & LAST_LABEL).convert(ElementType::I32) ^ LAST_LABEL)
    };
    let columns = (0..k).map(round).collect_vec();
    b.concatenate(&columns, 1)
}

/// Sorts rows by the first of `arrays`.
fn sort(b: &mut Builder, direction: Direction, arrays: &[Value]) -> Values {
    let elements = arrays.iter().flat_map(|&array| [b.element(array); 2]).collect_vec();
    let comparator = scalar_region(&elements, |b, pairs| smallvec![b.compare(direction, pairs[0], pairs[1])]);
    b.push(Op::Sort { axis: 1, comparator }, arrays)
}
