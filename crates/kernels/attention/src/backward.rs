//! The kernels for gradients. They recompute each tile of the softmax from the statistics of the forward kernel.

use std::f64::consts::LOG2_E;

use ferrox_ir::{Attention, AttentionOutput, AttentionPart, ElementType, Matrix, Role};
use ferrox_kernel_ir::{Binary, Reg, Unary, Variable};
use ferrox_tile::{Accumulator, RegisterTile};

use crate::across::{Across, Exchange};
use crate::block::Block;
use crate::live::{LiveTiles, Tile};
use crate::pipeline::{Operands, Pipeline};
use crate::scores::Terms;

/// Where an output is summed.
enum Sums {
    /// A matrix of the rows, or a tile of scores.
    Tile(Accumulator),
    Rows([Variable; 2]),
    /// See [`Across`].
    Across,
}

/// What stays the same for all the tiles of one head.
struct Head<'h> {
    operands: &'h Operands<'h>,
    /// One for each output.
    sums: Vec<Sums>,
    /// Those of the thread's rows, if the rows are queries.
    statistics: Vec<(Role, [Reg; 2])>,
    across: Option<Across<'h>>,
}

pub fn emit(block: &mut Block) {
    let (op, exchange, pipeline) = (block.op, Exchange::new(block), Pipeline::new(block));
    pipeline.run(block, |block, heads| {
        let is_of_run = |output: &AttentionOutput| matches!(output.part, AttentionPart::RunSums(_));
        let of_run: Vec<_> =
            op.outputs.iter().map(|output| is_of_run(output).then(|| block.accumulator(op.tiling.tile[1]))).collect();
        let cursors = exchange.as_ref().map(|exchange| exchange.cursors(block));
        heads.for_each(block, |block, operands| {
            let sums = op.outputs.iter().zip(&of_run).map(|(output, of_run)| match (of_run, output.part.summed()) {
                (Some(sums), _) => Sums::Tile(sums.clone()),
                _ if op.is_across(output) => Sums::Across,
                (_, Some(matrix)) => Sums::Tile(block.accumulator(op.features(matrix))),
                _ => Sums::Rows([block.float(0.0); 2].map(|zero| block.b.variable(zero))),
            });
            let (sums, rows) = (sums.collect(), block.clamped_rows());
            let own = op.statistics().iter().filter(|_| !op.rows_are_keys);
            let statistics = own.map(|&role| (role, rows.map(|row| block.load(block.input(role), &[row])))).collect();
            let across = exchange.as_ref().zip(cursors.as_ref());
            let across = across.map(|(exchange, cursors)| Across::new(block, exchange, cursors, operands));
            let head = Head { operands, sums, statistics, across };
            LiveTiles::for_each(block, |block, tile| head.add_tile(block, tile));
            head.across.iter().for_each(|across| across.drain(block));
            let own = head.sums.iter().enumerate().filter(|(result, _)| of_run[*result].is_none());
            own.for_each(|(result, sums)| sums.store(block, result));
            head.across.iter().for_each(|across| across.end_turn(block));
        });
        for (result, sums) in of_run.into_iter().enumerate() {
            sums.into_iter().for_each(|sums| Sums::Tile(sums).store(block, result));
        }
    });
}

impl Head<'_> {
    fn add_tile(&self, block: &mut Block, tile: Tile) {
        let (op, stage) = (block.op, self.operands.await_stage(block));
        let score_tiles = self.operands.start_scores(block, stage);
        let (terms, due) = (Terms::load(block, tile), self.across.as_ref().map(|across| across.due(block, tile)));

        block.b.await_matmuls(score_tiles.len() - 1);
        let scores = score_tiles[0].get(&mut block.b);
        let (logits, scale) = (terms.logits(block, &scores), block.float(op.scale.0 * LOG2_E));
        let [row_maxima, log_sums] = [Role::RowMax, Role::LogSum].map(|role| self.statistic(block, role, stage));
        let probabilities = logits.map(|logit, at| {
            let (below, lowering) = (block.b.sub(logit, row_maxima[at]), block.b.unary(Unary::Neg, log_sums[at]));
            let exponent = block.b.fma(below, scale, lowering);
            block.b.unary(Unary::Exp2Approx, exponent)
        });
        block.b.await_matmuls(0);
        let gradients = score_tiles.get(1).map(|cotangents| {
            let cotangents = cotangents.get(&mut block.b);
            let cotangents = terms.weigh(block, &op.weights, &cotangents, &scores);
            let corrections = self.statistic(block, Role::Correction, stage);
            cotangents.map(|cotangent, at| {
                let corrected = block.b.sub(cotangent, corrections[at]);
                block.b.mul(probabilities[at], corrected)
            })
        });
        let (mut of_scores, mut matmuls) = (None, Vec::new());
        for (output, sums) in op.outputs.iter().zip(&self.sums) {
            let mut gradients = |region| terms.weigh(block, region, gradients.as_ref().expect("it has dl"), &scores);
            let weights = match &output.part {
                AttentionPart::RowSums(factor) | AttentionPart::RunSums(factor) => {
                    let addends = gradients(factor);
                    sums.add(block, &addends);
                    continue;
                }
                AttentionPart::Gradient(Matrix::Value) => {
                    terms.weigh(block, &op.weights, &probabilities, &scores).fragments(&mut block.b, block.format)
                }
                _ if let Some(fragments) = &of_scores => Vec::clone(fragments),
                _ => {
                    let mut gradients = gradients(&op.gradient);
                    if op.element == ElementType::F16 {
                        let scale = block.float(early_scale(op));
                        gradients = gradients.map(|gradient, _| block.b.mul(gradient, scale));
                    }
                    of_scores.insert(gradients.fragments(&mut block.b, block.format)).clone()
                }
            };
            if let (Sums::Tile(sums), Some(role)) = (sums, op.summed_role(output)) {
                matmuls.push((role, weights, sums));
            }
        }
        let count = matmuls.len();
        let start = |block: &mut Block| {
            matmuls
                .into_iter()
                .for_each(|(role, weights, sums)| self.operands.start_summing(block, stage, role, weights, sums));
        };
        match (&self.across, of_scores, due) {
            (Some(across), Some(fragments), Some(due)) => across.add_tile(block, &fragments, due, (count, start)),
            _ => start(block),
        }
        block.b.await_matmuls(0);
        self.operands.release(block, stage);
    }

    fn statistic(&self, block: &mut Block, role: Role, stage: Reg) -> RegisterTile {
        match self.statistics.iter().find(|(own, _)| *own == role) {
            Some((_, values)) => RegisterTile::from_fn(&block.layout, |at| values[at.row]),
            None => self.operands.statistic(block, role, stage),
        }
    }
}

impl Sums {
    fn add(&self, block: &mut Block, addends: &RegisterTile) {
        let b = &mut block.b;
        match self {
            Self::Tile(sums) => {
                let always = b.truth(true);
                sums.update_when(b, always, |b, sum, at| b.add(sum, addends[at]));
            }
            Self::Rows(sums) => {
                for (row, &variable) in sums.iter().enumerate() {
                    let before = b.get(variable);
                    let sum = addends.reduce_in_thread(b, Binary::Add, row, Some(before));
                    b.set(variable, sum);
                }
            }
            Self::Across => unreachable!("only a matmul adds to dQ"),
        }
    }

    fn store(&self, block: &mut Block, result: usize) {
        let factor = block.float(late_scale(block.op, &block.op.outputs[result]));
        match self {
            Self::Tile(sums) => {
                let sums = sums.get(&mut block.b);
                block.store_rows(result, &sums, [factor; 2]);
            }
            Self::Rows(sums) => {
                let sums = sums.map(|variable| {
                    let own = block.b.get(variable);
                    let sum = block.layout.reduce_across_row(&mut block.b, Binary::Add, own);
                    block.b.mul(sum, factor)
                });
                block.store_numbers(result, sums);
            }
            Self::Across => {}
        }
    }
}

/// A program scales the gradient of its scores before it rounds that to f16, whose range is narrow. Scaling the output
/// instead saves a multiplication for each score, but in f16 could overflow or underflow where the program does not.
fn early_scale(op: &Attention) -> f64 {
    let first = op.outputs.iter().find(|output| sums_score_gradients(output));
    first.filter(|_| op.element == ElementType::F16).map_or(1.0, |output| output.scale.0)
}

/// What is left of an output's scale.
pub fn late_scale(op: &Attention, output: &AttentionOutput) -> f64 {
    output.scale.0 / if sums_score_gradients(output) { early_scale(op) } else { 1.0 }
}

fn sums_score_gradients(output: &AttentionOutput) -> bool {
    matches!(output.part, AttentionPart::Gradient(Matrix::Query | Matrix::Key))
}
