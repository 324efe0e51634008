//! The kernels for gradients. They recompute each tile of the softmax from the statistics of the forward kernel.

use std::f64::consts::LOG2_E;

use ferrox_ir::{Attention, AttentionOutput, ElementType, Matrix, Role};
use ferrox_kernel_ir::{Reg, Unary};

use crate::block::{Block, position};
use crate::pipeline::Pipeline;
use crate::scores::{Masks, Terms};

pub fn emit(block: &mut Block) {
    let op = block.op;
    let pipeline = Pipeline::start(block, None);
    let masks = Masks::new(block, pipeline.range[0]);
    let accumulators: Vec<_> = op.outputs.iter().map(|output| block.accumulators(output.summed())).collect();
    let (rows, scale) = (block.clamped_rows(), block.float(op.scale.0 * LOG2_E));
    let own_statistics = if op.rows_are_keys() { &[] } else { op.statistics() };
    let own_statistics: Vec<_> = own_statistics.iter().map(|&role| (role, block.load_each(role, rows))).collect();

    let (counter, tile) = block.b.begin_range(pipeline.range[0], pipeline.range[1]);
    let stage = pipeline.await_stage(block);
    let statistic = |block: &mut Block, role: Role| match own_statistics.iter().find(|(own, _)| *own == role) {
        Some((_, values)) => (0..block.tiling.columns / 2).map(|index| values[position(index).0]).collect(),
        None => pipeline.statistic(block, role, stage),
    };
    let score_tiles = pipeline.start_scores(block, stage);
    pipeline.advance(block, stage, tile);
    let terms = Terms::load(block, &masks, tile);

    block.b.await_matmuls(score_tiles.len() - 1);
    let scores = block.values(&score_tiles[0]);
    let logits = terms.logits(block, &scores);
    let (row_maxima, log_sums) = (statistic(block, Role::RowMax), statistic(block, Role::LogSum));
    let probability = |index: usize| {
        let (below, lowering) =
            (block.b.sub(logits[index], row_maxima[index]), block.b.unary(Unary::Neg, log_sums[index]));
        let exponent = block.b.fma(below, scale, lowering);
        block.b.unary(Unary::Exp2Approx, exponent)
    };
    let probabilities: Vec<Reg> = (0..scores.len()).map(probability).collect();
    let weigh = |output: &AttentionOutput| {
        if output.gradient_of == Some(Matrix::Value) {
            let weights = terms.weigh(block, &op.weights, &probabilities, &scores);
            return block.pack(&weights);
        }
        block.b.await_matmuls(0);
        let cotangents = block.values(&score_tiles[1]);
        let cotangents = terms.weigh(block, &op.weights, &cotangents, &scores);
        let corrections = statistic(block, Role::Correction);
        let gradient = |index: usize| {
            let corrected = block.b.sub(cotangents[index], corrections[index]);
            block.b.mul(probabilities[index], corrected)
        };
        let gradients: Vec<_> = (0..scores.len()).map(gradient).collect();
        let mut gradients = terms.weigh(block, &op.gradient, &gradients, &scores);
        if scales_before_rounding(op, output) {
            let scale = block.float(output.scale.0);
            gradients.iter_mut().for_each(|gradient| *gradient = block.b.mul(*gradient, scale));
        }
        block.pack(&gradients)
    };
    let weights: Vec<_> = op.outputs.iter().map(weigh).collect();
    for ((output, weights), accumulators) in op.outputs.iter().zip(weights).zip(&accumulators) {
        pipeline.start_accumulating(block, stage, output.summed(), weights, accumulators);
    }
    masks.advance(block, tile);
    block.b.await_matmuls(0);
    block.b.end_range(counter, 1);

    // Keys that no query sees leave the loop with their rows still on the way.
    block.b.await_copies(0);
    for (result, (output, accumulators)) in op.outputs.iter().zip(&accumulators).enumerate() {
        let factor = block.float(if scales_before_rounding(op, output) { 1.0 } else { output.scale.0 });
        block.store_output(result, accumulators, [factor; 2]);
    }
}

/// A program scales the gradient of its scores before it rounds that to f16, whose range is narrow. Scaling the output
/// instead would save a multiplication for each score, but could overflow or underflow where the program does not.
fn scales_before_rounding(op: &Attention, output: &AttentionOutput) -> bool {
    op.element == ElementType::F16 && output.gradient_of != Some(Matrix::Value)
}
