//! Expands random bits into integer ops. The generators are Threefry and Philox (Salmon et al., 2011), with their words
//! laid out as in XLA.

use std::cmp::Reverse;

use ferrox_ir::ElementType::{U32, U64};
use ferrox_ir::formula::{Expr, formula, formulas};
use ferrox_ir::{BinaryOp, Builder, Dims, Literal, RngAlgorithm, TensorType, Value, Values, other_axes};
use itertools::Itertools;
use smallvec::smallvec;

use crate::bitcast::unsigned;
use crate::shorthand::product;

/// The state is a key and then a counter. Types narrower than 32 bits take the low bits of a word each.
pub(crate) fn bits(b: &mut Builder, algorithm: RngAlgorithm, state: Value, ty: &TensorType) -> Values {
    let mut words = (0..b.ty(state).count()).map(|index| b.slice_axis(state, 0, index, index + 1)).collect_vec();
    let random = match algorithm {
        RngAlgorithm::ThreeFry => three_fry_array(b, &mut words, ty),
        RngAlgorithm::Philox => philox_array(b, &mut words, ty),
    };
    let random = match ty.element.bits() {
        // No integer type has this width, so the value is looked up by its bits.
        6 => {
            let table = b.constant(Literal::from_bits(TensorType::new(ty.element, &[64]), 0..64));
            let index = b.binary_with(BinaryOp::And, random, 63.0);
            b.take(table, index)
        }
        _ => formula(b, [random], |[random]| random.convert(unsigned(ty.element)).bitcast(ty.element)),
    };
    smallvec![b.concatenate(&words, 0), random]
}

fn three_fry_array(b: &mut Builder, state: &mut [Value], ty: &TensorType) -> Value {
    let mut blocks: Dims = if ty.rank() == 0 { smallvec![1] } else { ty.dims.clone() };
    // The two words of a block are neighbours along the first even axis, or else the first of the longest.
    let longest = blocks.iter().position_min_by_key(|&&size| Reverse(size));
    let paired = blocks.iter().position(|size| size % 2 == 0).or(longest).unwrap_or(0);
    let (length, wide) = (blocks[paired], ty.element.bits() == 64);
    if !wide {
        blocks[paired] = length.div_ceil(2);
    }
    let inputs = [spread(b, state[0], &blocks), spread(b, state[1], &blocks), b.offsets(U64, &blocks)];
    let words = formulas(b, inputs, |[key, counter, index]| three_fry(halves(key), halves(counter + index)));
    state[1] = b.binary_with(BinaryOp::Add, state[1], product(&blocks) as f64);
    let random = if wide { formula(b, words, joined) } else { interleaved(b, &words, paired, length) };
    b.reshape(random, &ty.dims)
}

fn philox_array(b: &mut Builder, state: &mut [Value], ty: &TensorType) -> Value {
    let wide = ty.element.bits() == 64;
    let blocks = [ty.count().div_ceil(if wide { 2 } else { 4 })];
    // A state of two words borrows its key for the counter's high half.
    let (key, low, high) = (state[0], state[1], state[2 % state.len()]);
    let inputs = [spread(b, key, &blocks), spread(b, low, &blocks), spread(b, high, &blocks), b.offsets(U64, &blocks)];
    let words = formulas(b, inputs, |[key, low, high, index]| {
        let [[x0, x1], [x2, x3]] = advanced([low, high], index).map(halves);
        philox(halves(key), [x0, x1, x2, x3])
    });
    let next = formulas(b, [low, high], |counter| advanced(counter, counter[0].like(blocks[0] as f64)));
    state[1..].iter_mut().zip(next).for_each(|(word, half)| *word = half);
    let pairs = formulas(b, words, |[x0, x1, x2, x3]| [joined([x0, x1]), joined([x2, x3])]);
    let random = interleaved(b, if wide { &pairs } else { &words }, 0, ty.count());
    b.reshape(random, &ty.dims)
}

fn spread(b: &mut Builder, word: Value, dims: &[usize]) -> Value {
    let scalar = b.reshape(word, &[]);
    b.broadcast(scalar, dims, &[])
}

/// The first `length` elements along `axis`, taken from each array in turn. By selecting rather than concatenating,
/// a fused kernel holds the generator's code once.
fn interleaved(b: &mut Builder, arrays: &[Value], axis: usize, length: usize) -> Value {
    let (mut dims, mut merged) = (b.dims(arrays[0]), b.dims(arrays[0]));
    dims.insert(axis + 1, arrays.len());
    merged[axis] *= arrays.len();
    let (axes, turn) = (other_axes(dims.len(), &[&[axis + 1]]), b.iota(U32, &dims, axis + 1));
    let mut result = b.broadcast(arrays[0], &dims, &axes);
    for (index, &array) in arrays.iter().enumerate().skip(1) {
        let array = b.broadcast(array, &dims, &axes);
        result = formula(b, [turn, array, result], |[turn, array, others]| turn.eq(index).select(array, others));
    }
    let result = b.reshape(result, &merged);
    b.slice_axis(result, axis, 0, length)
}

fn halves(word: Expr<'_>) -> [Expr<'_>; 2] {
    [word.convert(U32), (word >> 32).convert(U32)]
}

fn joined([low, high]: [Expr<'_>; 2]) -> Expr<'_> {
    low.convert(U64) | high.convert(U64) << 32
}

/// A 128-bit counter plus a 64-bit step.
fn advanced<'a>([low, high]: [Expr<'a>; 2], step: Expr<'a>) -> [Expr<'a>; 2] {
    [low + step, high + (low + step).lt(low).convert(U64)]
}

fn three_fry<'a>(key: [Expr<'a>; 2], counter: [Expr<'a>; 2]) -> [Expr<'a>; 2] {
    let keys = [key[0], key[1], key[0] ^ key[1] ^ 0x1BD1_1BDA];
    let (mut low, mut high) = (counter[0] + keys[0], counter[1] + keys[1]);
    for group in 1..=5 {
        for rotation in if group % 2 == 1 { [13, 15, 26, 6] } else { [17, 29, 16, 24] } {
            low = low + high;
            high = (high << rotation | high >> (32 - rotation)) ^ low;
        }
        low = low + keys[group % 3];
        high = high + (keys[(group + 1) % 3] + group);
    }
    [low, high]
}

fn philox<'a>(mut key: [Expr<'a>; 2], mut x: [Expr<'a>; 4]) -> [Expr<'a>; 4] {
    for _ in 0..10 {
        let (p, q) = (halves(x[0].convert(U64) * 0xD251_1F53), halves(x[2].convert(U64) * 0xCD9E_8D57));
        x = [q[1] ^ x[1] ^ key[0], q[0], p[1] ^ x[3] ^ key[1], p[0]];
        key = [key[0] + 0x9E37_79B9, key[1] + 0xBB67_AE85];
    }
    x
}
