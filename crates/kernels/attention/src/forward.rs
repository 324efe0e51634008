//! The forward kernel: an online softmax, which rescales its accumulators whenever a row's maximum rises.
//!
//! The weights of one tile are multiplied with the values while the exponentials of the next are computed.

use std::f64::consts::LOG2_E;

use ferrox_ir::{Attention, ElementType, Matrix, Op};
use ferrox_kernel_ir::{Binary, Builder, Comparison, Reg, Type, Unary};

use crate::block::{Block, position};
use crate::pipeline::Pipeline;
use crate::scores::{Masks, Terms};

/// The running maximum of a row is updated only once the true one exceeds it by this much, so that most tiles rescale
/// nothing. The exponentials stay far within the range of f16.
const MAXIMUM_SLACK: f64 = 4.0;

pub fn emit(block: &mut Block) {
    let op = block.op;
    let pipeline = Pipeline::start(block, Some(op.summed_role(Matrix::Value)));
    let masks = Masks::new(block, pipeline.range[0]);
    let (zero, no_bits, accumulators) = (block.float(0.0), block.int(0), block.accumulators(Matrix::Value));
    // A finite start keeps a tile of nothing but minus infinity from making NaNs.
    let (least, scale) = (block.float(f32::MIN.into()), block.float(op.scale.0 * LOG2_E));
    let headroom = block.float(-headroom_bits(op));
    let (row_maxima, row_sums) = ([(); 2].map(|()| block.b.variable(least)), [(); 2].map(|()| block.b.variable(zero)));
    let weights: Vec<_> =
        (0..block.tiling.columns / 2 / block.format.per_fragment()).map(|_| block.b.variable(no_bits)).collect();

    let (counter, tile) = block.b.begin_range(pipeline.range[0], pipeline.range[1]);
    let stage = pipeline.await_stage(block);
    let earlier_weights = block.values(&weights);
    let scores = pipeline.start_scores(block, stage).remove(0);
    pipeline.advance(block, stage, tile);
    pipeline.start_accumulating(block, stage, Matrix::Value, earlier_weights, &accumulators);
    let terms = Terms::load(block, &masks, tile);

    block.b.await_matmuls(1);
    let scores = block.values(&scores);
    let mut powers = terms.logits(block, &scores);
    let b = &mut block.b;
    let decays = [0, 1].map(|half| {
        let own = || (0..scores.len()).filter(move |&index| position(index).0 == half);
        let (old_max, old_sum) = (b.get(row_maxima[half]), b.get(row_sums[half]));
        let row_max = reduce_in_chains(b, Binary::Max, own().map(|index| powers[index]).chain([old_max]));
        let row_max = across_row(b, Binary::Max, row_max);
        let (rise, slack) = (b.sub(row_max, old_max), b.float(Type::F32, MAXIMUM_SLACK / op.scale.0));
        let stays = b.compare(Comparison::Lt, rise, slack);
        let row_max = b.select(stays, old_max, row_max);
        let mut power = |logit, shift| {
            let below = b.sub(logit, row_max);
            let exponent = b.fma(below, scale, shift);
            b.unary(Unary::Exp2Approx, exponent)
        };
        let decay = power(old_max, zero);
        own().for_each(|index| powers[index] = power(powers[index], headroom));
        let added = reduce_in_chains(b, Binary::Add, own().map(|index| powers[index]));
        let row_sum = b.fma(old_sum, decay, added);
        b.set(row_maxima[half], row_max);
        b.set(row_sums[half], row_sum);
        decay
    });
    let new_weights = terms.weigh(block, &op.weights, &powers, &scores);
    masks.advance(block, tile);

    block.b.await_matmuls(0);
    let (greatest_decay, one) = (block.b.min(decays[0], decays[1]), block.float(1.0));
    let has_risen = block.b.compare(Comparison::Ne, greatest_decay, one);
    block.b.when(has_risen, |b| {
        for (index, &accumulator) in accumulators.iter().enumerate() {
            let before = b.get(accumulator);
            let after = b.mul(before, decays[position(index).0]);
            b.set(accumulator, after);
        }
    });
    for (&variable, word) in weights.iter().zip(block.pack(&new_weights)) {
        block.b.set(variable, word);
    }
    block.b.end_range(counter, 1);

    let (stage, last_weights) = (pipeline.await_stage(block), block.values(&weights));
    pipeline.start_accumulating(block, stage, Matrix::Value, last_weights, &accumulators);
    let b = &mut block.b;
    let row_sums = row_sums.map(|row_sum| {
        let own = b.get(row_sum);
        across_row(b, Binary::Add, own)
    });
    // The softmax of a row of minus infinity is NaN, unless the program then masks it.
    let masks_weights = op.weights.any_node(&|_, node| node.op == Op::Select);
    let least_sum = b.float(Type::F32, if masks_weights { f32::MIN_POSITIVE.into() } else { 0.0 });
    let factors = row_sums.map(|row_sum| {
        let row_sum = b.max(row_sum, least_sum);
        let (reciprocal, scale) = (b.unary(Unary::RecipApprox, row_sum), b.float(Type::F32, op.outputs[0].scale.0));
        b.mul(reciprocal, scale)
    });
    let log_sums = row_sums.map(|row_sum| {
        let lowered = b.unary(Unary::Log2Approx, row_sum);
        b.sub(lowered, headroom)
    });
    let statistics = [row_maxima.map(|row_max| b.get(row_max)), log_sums];
    b.await_matmuls(0);
    block.store_output(0, &accumulators, factors);
    block.store_statistics(statistics);
}

/// The exponentials are divided by two to this power, so that a row's sum stays below one. The accumulators then never
/// exceed the greatest of the values, as they would not with a softmax that is normalised first. Values in f16 cannot
/// overflow an f32 accumulator, and small weights in f16 would underflow.
fn headroom_bits(op: &Attention) -> f64 {
    if op.element == ElementType::F16 { 0.0 } else { ((op.keys as f64).log2() + MAXIMUM_SLACK * LOG2_E).ceil() }
}

/// Reduces `values` in four chains, so that no instruction waits for the one before.
fn reduce_in_chains(b: &mut Builder, op: Binary, values: impl Iterator<Item = Reg>) -> Reg {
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
