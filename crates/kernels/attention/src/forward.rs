//! The forward kernel: a softmax that rescales its sums whenever a row's peak rises.
//!
//! The weights of one tile are multiplied with the values while the exponentials of the next are computed.

use std::f64::consts::LOG2_E;

use ferrox_ir::{Attention, ElementType, Matrix, Op};
use ferrox_kernel_ir::{Binary, Builder, Comparison, Reg, Type, Unary};

use crate::block::{Block, position};
use crate::pipeline::Pipeline;
use crate::scores::{Masks, Terms};

/// A peak follows its row only once that has risen by this much, so that most tiles rescale nothing. The exponentials
/// stay far within the range of f16.
const PEAK_SLACK: f64 = 4.0;

pub fn emit(block: &mut Block) {
    let op = block.op;
    let pipeline = Pipeline::start(block, Some(op.summed_role(Matrix::Value)));
    let masks = Masks::new(block, pipeline.range[0]);
    let (zero, no_bits, sums) = (block.float(0.0), block.int(0), block.sums(Matrix::Value));
    // A finite start keeps a tile of nothing but minus infinity from making NaNs.
    let (least, scale) = (block.float(f32::MIN.into()), block.float(op.scale.0 * LOG2_E));
    let headroom = block.float(-headroom_bits(op));
    let (peaks, totals) = ([(); 2].map(|()| block.b.variable(least)), [(); 2].map(|()| block.b.variable(zero)));
    let weights: Vec<_> =
        (0..block.tiling.columns / 2 / block.format.per_fragment()).map(|_| block.b.variable(no_bits)).collect();

    let (counter, tile) = block.b.begin_range(pipeline.range[0], pipeline.range[1]);
    let stage = pipeline.await_stage(block);
    let earlier_weights = block.values(&weights);
    let scores = pipeline.start_products(block, stage).remove(0);
    pipeline.advance(block, stage, tile);
    pipeline.start_sum(block, stage, Matrix::Value, earlier_weights, &sums);
    let terms = Terms::load(block, &masks, tile);

    block.b.await_products(1);
    let scores = block.values(&scores);
    let mut powers = terms.logits(block, &scores);
    let b = &mut block.b;
    let decays = [0, 1].map(|half| {
        let own = || (0..scores.len()).filter(move |&index| position(index).0 == half);
        let (old_peak, old_total) = (b.get(peaks[half]), b.get(totals[half]));
        let peak = fold(b, Binary::Max, own().map(|index| powers[index]).chain([old_peak]));
        let peak = across_row(b, Binary::Max, peak);
        let (rise, slack) = (b.sub(peak, old_peak), b.float(Type::F32, PEAK_SLACK / op.scale.0));
        let stays = b.compare(Comparison::Lt, rise, slack);
        let peak = b.select(stays, old_peak, peak);
        let mut power = |logit, shift| {
            let below = b.sub(logit, peak);
            let exponent = b.fma(below, scale, shift);
            b.unary(Unary::Exp2Approx, exponent)
        };
        let decay = power(old_peak, zero);
        own().for_each(|index| powers[index] = power(powers[index], headroom));
        let added = fold(b, Binary::Add, own().map(|index| powers[index]));
        let total = b.fma(old_total, decay, added);
        b.set(peaks[half], peak);
        b.set(totals[half], total);
        decay
    });
    let new_weights = terms.weigh(block, &op.weights, &powers, &scores);
    masks.advance(block, tile);

    block.b.await_products(0);
    let (greatest_decay, one) = (block.b.min(decays[0], decays[1]), block.float(1.0));
    let has_risen = block.b.compare(Comparison::Ne, greatest_decay, one);
    block.b.when(has_risen, |b| {
        for (index, &sum) in sums.iter().enumerate() {
            let before = b.get(sum);
            let after = b.mul(before, decays[position(index).0]);
            b.set(sum, after);
        }
    });
    for (&variable, word) in weights.iter().zip(block.pack(&new_weights)) {
        block.b.set(variable, word);
    }
    block.b.end_range(counter, 1);

    let (stage, last_weights) = (pipeline.await_stage(block), block.values(&weights));
    pipeline.start_sum(block, stage, Matrix::Value, last_weights, &sums);
    let b = &mut block.b;
    let totals = totals.map(|total| {
        let own = b.get(total);
        across_row(b, Binary::Add, own)
    });
    // The softmax of a row of minus infinity is NaN, unless the program then masks it.
    let masks_weights = op.weights.any_node(&|_, node| node.op == Op::Select);
    let least_total = b.float(Type::F32, if masks_weights { f32::MIN_POSITIVE.into() } else { 0.0 });
    let factors = totals.map(|total| {
        let total = b.max(total, least_total);
        let (reciprocal, scale) = (b.unary(Unary::RecipApprox, total), b.float(Type::F32, op.outputs[0].scale.0));
        b.mul(reciprocal, scale)
    });
    let log_sums = totals.map(|total| {
        let lowered = b.unary(Unary::Log2Approx, total);
        b.sub(lowered, headroom)
    });
    let statistics = [peaks.map(|peak| b.get(peak)), log_sums];
    b.await_products(0);
    block.store_output(0, &sums, factors);
    block.store_statistics(statistics);
}

/// The exponentials are divided by two to this power, so that a row's sum stays below one. The accumulators then never
/// exceed the greatest of the values, as they would not with a softmax that is normalised first. Values in f16 cannot
/// overflow an f32 accumulator, and small weights in f16 would underflow.
fn headroom_bits(op: &Attention) -> f64 {
    if op.element == ElementType::F16 { 0.0 } else { ((op.keys as f64).log2() + PEAK_SLACK * LOG2_E).ceil() }
}

/// In four chains, so that no instruction waits for the one before.
fn fold(b: &mut Builder, op: Binary, values: impl Iterator<Item = Reg>) -> Reg {
    let mut chains = Vec::new();
    for (index, value) in values.enumerate() {
        match chains.get_mut(index % 4) {
            Some(chain) => *chain = b.binary(op, *chain, value),
            None => chains.push(value),
        }
    }
    chains.into_iter().reduce(|lhs, rhs| b.binary(op, lhs, rhs)).expect("a row has scores")
}

/// Combines the values of the four threads that share a row.
fn across_row(b: &mut Builder, op: Binary, value: Reg) -> Reg {
    [1, 2].into_iter().fold(value, |value, mask| {
        let other = b.shuffle_xor(value, mask);
        b.binary(op, value, other)
    })
}
