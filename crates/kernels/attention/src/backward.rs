//! The kernels for gradients. They recompute each tile of the softmax from the statistics of the forward kernel.

use std::f64::consts::LOG2_E;

use ferrox_ir::{Attention, AttentionOutput, ElementType, Matrix, Role};
use ferrox_kernel_ir::Unary;
use ferrox_tile::RegisterTile;

use crate::block::Block;
use crate::operands::Operands;
use crate::scores::{Masks, Terms};

pub fn emit(block: &mut Block) {
    let op = block.op;
    let operands = Operands::start(block, None);
    let masks = Masks::new(block, operands.range[0]);
    let accumulators: Vec<_> = op.outputs.iter().map(|output| block.accumulator(output.summed())).collect();
    let (rows, scale) = (block.clamped_rows(), block.float(op.scale.0 * LOG2_E));
    let own_statistics = if op.rows_are_keys() { &[] } else { op.statistics() };
    let own_statistics: Vec<_> = own_statistics.iter().map(|&role| (role, block.load_each(role, rows))).collect();

    let (counter, tile) = block.b.begin_range(operands.range[0], operands.range[1]);
    let stage = operands.columns.await_stage(&mut block.b);
    let statistic = |block: &mut Block, role: Role| match own_statistics.iter().find(|(own, _)| *own == role) {
        Some((_, values)) => RegisterTile::from_fn(&block.layout, |at| values[at.row]),
        None => operands.statistic(block, role, stage),
    };
    let score_tiles = operands.start_scores(block, stage);
    operands.columns.advance(&mut block.b, stage, tile);
    let terms = Terms::load(block, &masks, tile);

    block.b.await_matmuls(score_tiles.len() - 1);
    let scores = score_tiles[0].get(&mut block.b);
    let logits = terms.logits(block, &scores);
    let (row_maxima, log_sums) = (statistic(block, Role::RowMax), statistic(block, Role::LogSum));
    let probabilities = logits.map(|logit, at| {
        let (below, lowering) = (block.b.sub(logit, row_maxima[at]), block.b.unary(Unary::Neg, log_sums[at]));
        let exponent = block.b.fma(below, scale, lowering);
        block.b.unary(Unary::Exp2Approx, exponent)
    });
    let weigh = |output: &AttentionOutput| {
        if output.gradient_of == Some(Matrix::Value) {
            return terms.weigh(block, &op.weights, &probabilities, &scores).fragments(&mut block.b, block.format);
        }
        block.b.await_matmuls(0);
        let cotangents = score_tiles[1].get(&mut block.b);
        let cotangents = terms.weigh(block, &op.weights, &cotangents, &scores);
        let corrections = statistic(block, Role::Correction);
        let gradients = cotangents.map(|cotangent, at| {
            let corrected = block.b.sub(cotangent, corrections[at]);
            block.b.mul(probabilities[at], corrected)
        });
        let mut gradients = terms.weigh(block, &op.gradient, &gradients, &scores);
        if scales_before_rounding(op, output) {
            let scale = block.float(output.scale.0);
            gradients = gradients.map(|gradient, _| block.b.mul(gradient, scale));
        }
        gradients.fragments(&mut block.b, block.format)
    };
    let weights: Vec<_> = op.outputs.iter().map(weigh).collect();
    for ((output, weights), accumulator) in op.outputs.iter().zip(weights).zip(&accumulators) {
        operands.start_summing(block, stage, output.summed(), weights, accumulator);
    }
    masks.advance(block, tile);
    block.b.await_matmuls(0);
    block.b.end_range(counter, 1);

    // Keys that no query sees leave the loop with their rows still on the way.
    block.b.await_copies(0);
    for (result, (output, accumulator)) in op.outputs.iter().zip(&accumulators).enumerate() {
        let factor = block.float(if scales_before_rounding(op, output) { 1.0 } else { output.scale.0 });
        block.store_output(result, accumulator, [factor; 2]);
    }
}

/// A program scales the gradient of its scores before it rounds that to f16, whose range is narrow. Scaling the output
/// instead would save a multiplication for each score, but could overflow or underflow where the program does not.
fn scales_before_rounding(op: &Attention, output: &AttentionOutput) -> bool {
    op.element == ElementType::F16 && output.gradient_of != Some(Matrix::Value)
}
