//! The forward kernel: an online softmax, which rescales its accumulators whenever a row's maximum rises.
//!
//! If it lags, the weights of one tile are multiplied with the values while the exponentials of the next are computed.

use std::f64::consts::LOG2_E;

use ferrox_ir::{Attention, ElementType, Op};
use ferrox_kernel_ir::{Binary, Builder, Comparison, Reg, Type, Unary, Variable};
use ferrox_tile::{Accumulator, RegisterTile};

use crate::block::Block;
use crate::live::LiveTiles;
use crate::pipeline::{Operands, Pipeline};
use crate::scores::Terms;

/// A row's exponentials are shifted anew only once the greatest would exceed two to this power, so that most tiles
/// rescale nothing. They stay far within the range of f16.
const SLACK_BITS: f64 = 6.0;
/// Up to this size, a shift is exact to 2⁻¹⁶ in f32, and one multiply-add both scales a logit and shifts it.
const GREATEST_SHIFT: f64 = 256.0;

/// The state of the softmax for one of a thread's rows. Its exponentials are `2^(scale · (logit - base) + shift)`.
#[derive(Clone, Copy)]
struct Row {
    maximum: Variable,
    /// Zero, unless the logits are huge, as in a row that has been masked so far.
    base: Variable,
    shift: Variable,
    /// The thread's own part of the sum of exponentials.
    sum: Variable,
}

pub fn emit(block: &mut Block) {
    Pipeline::new(block).run(block, |block, heads| heads.for_each(block, attend));
}

fn attend(block: &mut Block, operands: &Operands) {
    let (op, lags, no_bits) = (block.op, block.op.tiling.lags, block.int(0));
    let (accumulator, rows) = (block.accumulator(op.value_features), [(); 2].map(|()| Row::new(&mut block.b)));
    let values = op.summed_role(&op.outputs[0]).expect("O is a weighted sum");
    let count = usize::from(lags) * op.tiling.tile[1] / 2 / block.format.per_fragment();
    let earlier: Vec<_> = (0..count).map(|_| block.b.variable(no_bits)).collect();
    let earlier_weights = |b: &mut Builder| earlier.iter().map(|&word| b.get(word)).collect::<Vec<_>>();

    LiveTiles::for_each(block, |block, tile| {
        let (stage, weights) = (operands.await_stage(block), earlier_weights(&mut block.b));
        let scores = operands.start_scores(block, stage).remove(0);
        if lags {
            operands.start_summing(block, stage, values, weights, &accumulator);
        }
        let terms = Terms::load(block, tile);
        block.b.await_matmuls(usize::from(lags));
        let scores = scores.get(&mut block.b);
        let logits = terms.logits(block, &scores);
        let (powers, decays) = exponentials(block, rows, logits);
        let weights = terms.weigh(block, &op.weights, &powers, &scores);
        if lags {
            block.b.await_matmuls(0);
            operands.release(block, stage);
        }
        rescale(&mut block.b, &accumulator, decays);
        let weights = weights.fragments(&mut block.b, block.format);
        earlier.iter().zip(&weights).for_each(|(&variable, &word)| block.b.set(variable, word));
        if !lags {
            operands.start_summing(block, stage, values, weights, &accumulator);
            block.b.await_matmuls(0);
            operands.release(block, stage);
        }
    });
    let last_stage = lags.then(|| {
        let (stage, weights) = (operands.await_stage(block), earlier_weights(&mut block.b));
        operands.start_summing(block, stage, values, weights, &accumulator);
        stage
    });
    let [first, second] = rows.map(|row| row.finish(block));
    if let Some(stage) = last_stage {
        block.b.await_matmuls(0);
        operands.release(block, stage);
    }
    let sums = accumulator.get(&mut block.b);
    block.store_rows(0, &sums, [first[0], second[0]]);
    (1..3).for_each(|result| block.store_numbers(result, [first[result], second[result]]));
}

/// The exponentials of a tile, and for each row the factor by which all earlier ones must shrink.
fn exponentials(block: &mut Block, rows: [Row; 2], logits: RegisterTile) -> (RegisterTile, [Reg; 2]) {
    let (op, zero, scale) = (block.op, block.float(0.0), block.float(block.op.scale.0 * LOG2_E));
    let decays = [0, 1].map(|own| {
        let before = block.b.get(rows[own].maximum);
        let maximum = logits.reduce_in_thread(&mut block.b, Binary::Max, own, Some(before));
        let maximum = block.layout.reduce_across_row(&mut block.b, Binary::Max, maximum);
        rows[own].rise(&mut block.b, op, maximum)
    });
    let b = &mut block.b;
    let (bases, shifts) = (rows.map(|row| b.get(row.base)), rows.map(|row| b.get(row.shift)));
    let has_base = bases.map(|base| b.compare(Comparison::Ne, base, zero));
    let has_base = b.or(has_base[0], has_base[1]);
    let powers = logits.map_when(b, has_base, |b, logit, at| b.sub(logit, bases[at.row])).map(|logit, at| {
        let exponent = b.fma(logit, scale, shifts[at.row]);
        b.unary(Unary::Exp2Approx, exponent)
    });
    for (own, row) in rows.into_iter().enumerate() {
        let (before, added) = (b.get(row.sum), powers.reduce_in_thread(b, Binary::Add, own, None));
        let sum = b.fma(before, decays[own], added);
        b.set(row.sum, sum);
    }
    (powers, decays)
}

fn rescale(b: &mut Builder, accumulator: &Accumulator, decays: [Reg; 2]) {
    let (greatest_decay, one) = (b.min(decays[0], decays[1]), b.float(Type::F32, 1.0));
    let has_risen = b.compare(Comparison::Ne, greatest_decay, one);
    accumulator.update_when(b, has_risen, |b, sum, at| b.mul(sum, decays[at.row]));
}

impl Row {
    /// The start is finite, so that a tile of nothing but minus infinity makes no NaN.
    fn new(b: &mut Builder) -> Self {
        let [maximum, base, shift, sum] = [f32::MIN, f32::MIN, f32::MAX, 0.0].map(|start| {
            let start = b.float(Type::F32, start.into());
            b.variable(start)
        });
        Self { maximum, base, shift, sum }
    }

    /// The base-2 logarithm of the exponential of `logit`.
    fn exponent(self, b: &mut Builder, op: &Attention, logit: Reg) -> Reg {
        let (base, shift, scale) = (b.get(self.base), b.get(self.shift), b.float(Type::F32, op.scale.0 * LOG2_E));
        let above = b.sub(logit, base);
        b.fma(above, scale, shift)
    }

    /// Takes a new maximum, and gives the decay.
    fn rise(self, b: &mut Builder, op: &Attention, maximum: Reg) -> Reg {
        let headroom = headroom_bits(op);
        let [zero, lowering, ceiling, greatest, scale] =
            [0.0, -headroom, SLACK_BITS - headroom, GREATEST_SHIFT, -op.scale.0 * LOG2_E]
                .map(|x| b.float(Type::F32, x));
        let (before, shift) = (self.exponent(b, op, maximum), b.fma(maximum, scale, lowering));
        let (stays, size) = (b.compare(Comparison::Lt, before, ceiling), b.unary(Unary::Abs, shift));
        let is_moderate = b.compare(Comparison::Le, size, greatest);
        for (variable, moderate, huge) in [(self.base, zero, maximum), (self.shift, shift, lowering)] {
            let (old, new) = (b.get(variable), b.select(is_moderate, moderate, huge));
            let value = b.select(stays, old, new);
            b.set(variable, value);
        }
        b.set(self.maximum, maximum);
        let after = self.exponent(b, op, maximum);
        let change = b.sub(after, before);
        b.unary(Unary::Exp2Approx, change)
    }

    /// The factor for the accumulators, and the two statistics.
    fn finish(self, block: &mut Block) -> [Reg; 3] {
        let (op, b) = (block.op, &mut block.b);
        let (own, maximum) = (b.get(self.sum), b.get(self.maximum));
        let sum = block.layout.reduce_across_row(b, Binary::Add, own);
        // The softmax of a row of minus infinity is NaN, unless the program then masks it or this is only a part of it.
        let may_be_empty = op.segments() > 1 || op.weights.any_node(&|_, node| node.op == Op::Select);
        let least_sum = b.float(Type::F32, if may_be_empty { f32::MIN_POSITIVE.into() } else { 0.0 });
        let divisor = b.max(sum, least_sum);
        let (reciprocal, scale) = (b.unary(Unary::RecipApprox, divisor), b.float(Type::F32, op.outputs[0].scale.0));
        let (log_sum, of_maximum) = (b.unary(Unary::Log2Approx, sum), self.exponent(b, op, maximum));
        [b.mul(reciprocal, scale), maximum, b.sub(log_sum, of_maximum)]
    }
}

/// The exponentials are divided by two to this power, so that a row's sum stays below one. The accumulators then never
/// exceed the greatest of the values, as they would not with a softmax that is normalised first. Values in f16 cannot
/// overflow an f32 accumulator, and small weights in f16 would underflow.
fn headroom_bits(op: &Attention) -> f64 {
    if op.element == ElementType::F16 { 0.0 } else { ((op.keys as f64).log2() + SLACK_BITS).ceil() }
}
