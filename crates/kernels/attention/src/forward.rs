//! The forward kernel: an online softmax, which rescales its accumulators whenever a row's maximum rises.
//!
//! The weights of one tile are multiplied with the values while the exponentials of the next are computed.

use std::f64::consts::LOG2_E;

use ferrox_ir::{Attention, ElementType, Matrix, Op};
use ferrox_kernel_ir::{Binary, Comparison, Type, Unary};

use crate::block::Block;
use crate::operands::Operands;
use crate::scores::{Masks, Terms};

/// The running maximum of a row is updated only once the true one exceeds it by this much, so that most tiles rescale
/// nothing. The exponentials stay far within the range of f16.
const MAXIMUM_SLACK: f64 = 4.0;

pub fn emit(block: &mut Block) {
    let op = block.op;
    let operands = Operands::start(block, Some(op.summed_role(Matrix::Value)));
    let masks = Masks::new(block, operands.range[0]);
    let (zero, no_bits, accumulator) = (block.float(0.0), block.int(0), block.accumulator(Matrix::Value));
    // A finite start keeps a tile of nothing but minus infinity from making NaNs.
    let (least, scale) = (block.float(f32::MIN.into()), block.float(op.scale.0 * LOG2_E));
    let headroom = block.float(-headroom_bits(op));
    let (row_maxima, row_sums) = ([(); 2].map(|()| block.b.variable(least)), [(); 2].map(|()| block.b.variable(zero)));
    let exact_maxima = [(); 2].map(|()| block.b.variable(least));
    let weights: Vec<_> =
        (0..block.tiling.columns / 2 / block.format.per_fragment()).map(|_| block.b.variable(no_bits)).collect();

    let (counter, tile) = block.b.begin_range(operands.range[0], operands.range[1]);
    let stage = operands.columns.await_stage(&mut block.b);
    let earlier_weights = block.values(&weights);
    let scores = operands.start_scores(block, stage).remove(0);
    operands.columns.advance(&mut block.b, stage, tile);
    operands.start_summing(block, stage, Matrix::Value, earlier_weights, &accumulator);
    let terms = Terms::load(block, &masks, tile);

    block.b.await_matmuls(1);
    let scores = scores.get(&mut block.b);
    let mut powers = terms.logits(block, &scores);
    let b = &mut block.b;
    let decays = [0, 1].map(|row| {
        let (old_max, old_sum) = (b.get(row_maxima[row]), b.get(row_sums[row]));
        let old_exact = b.get(exact_maxima[row]);
        let row_max = powers.reduce_in_thread(b, Binary::Max, row, Some(old_exact));
        let row_max = block.layout.reduce_across_row(b, Binary::Max, row_max);
        b.set(exact_maxima[row], row_max);
        let (rise, slack) = (b.sub(row_max, old_max), b.float(Type::F32, MAXIMUM_SLACK / op.scale.0));
        let stays = b.compare(Comparison::Lt, rise, slack);
        let row_max = b.select(stays, old_max, row_max);
        let mut power = |logit, shift| {
            let below = b.sub(logit, row_max);
            let exponent = b.fma(below, scale, shift);
            b.unary(Unary::Exp2Approx, exponent)
        };
        let decay = power(old_max, zero);
        powers.update_row(row, |logit| power(logit, headroom));
        let added = powers.reduce_in_thread(b, Binary::Add, row, None);
        let row_sum = b.fma(old_sum, decay, added);
        b.set(row_maxima[row], row_max);
        b.set(row_sums[row], row_sum);
        decay
    });
    let new_weights = terms.weigh(block, &op.weights, &powers, &scores);
    masks.advance(block, tile);

    block.b.await_matmuls(0);
    let (greatest_decay, one) = (block.b.min(decays[0], decays[1]), block.float(1.0));
    let has_risen = block.b.compare(Comparison::Ne, greatest_decay, one);
    accumulator.update_when(&mut block.b, has_risen, |b, sum, at| b.mul(sum, decays[at.row]));
    for (&variable, word) in weights.iter().zip(new_weights.fragments(&mut block.b, block.format)) {
        block.b.set(variable, word);
    }
    block.b.end_range(counter, 1);

    let (stage, last_weights) = (operands.columns.await_stage(&mut block.b), block.values(&weights));
    operands.start_summing(block, stage, Matrix::Value, last_weights, &accumulator);
    let b = &mut block.b;
    let row_sums = row_sums.map(|row_sum| {
        let own = b.get(row_sum);
        block.layout.reduce_across_row(b, Binary::Add, own)
    });
    // The softmax of a row of minus infinity is NaN, unless the program then masks it.
    let masks_weights = op.weights.any_node(&|_, node| node.op == Op::Select);
    let least_sum = b.float(Type::F32, if masks_weights { f32::MIN_POSITIVE.into() } else { 0.0 });
    let factors = row_sums.map(|row_sum| {
        let row_sum = b.max(row_sum, least_sum);
        let (reciprocal, scale) = (b.unary(Unary::RecipApprox, row_sum), b.float(Type::F32, op.outputs[0].scale.0));
        b.mul(reciprocal, scale)
    });
    let log_sums = [0, 1].map(|row| {
        let lowered = b.unary(Unary::Log2Approx, row_sums[row]);
        let (used, exact) = (b.get(row_maxima[row]), b.get(exact_maxima[row]));
        let (log_sum, lag) = (b.sub(lowered, headroom), b.sub(used, exact));
        b.fma(lag, scale, log_sum)
    });
    let statistics = [exact_maxima.map(|row_max| b.get(row_max)), log_sums];
    b.await_matmuls(0);
    block.store_output(0, &accumulator, factors);
    block.store_statistics(statistics);
}

/// The exponentials are divided by two to this power, so that a row's sum stays below one. The accumulators then never
/// exceed the greatest of the values, as they would not with a softmax that is normalised first. Values in f16 cannot
/// overflow an f32 accumulator, and small weights in f16 would underflow.
fn headroom_bits(op: &Attention) -> f64 {
    if op.element == ElementType::F16 { 0.0 } else { ((op.keys as f64).log2() + MAXIMUM_SLACK * LOG2_E).ceil() }
}
