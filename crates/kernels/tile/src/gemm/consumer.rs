//! The consumers, which multiply the stages. Each warpgroup takes its own rows of the tile, and all of its columns.

use ferrox_kernel_ir::{Binary, Builder, Comparison, Lhs, MmaInput, PANEL_WORDS, Reg, STEP_WORDS, Type, Variable};
use ferrox_kernel_ir::{WARP, WARPGROUP_ROWS, WarpStatement};
use itertools::Itertools;

use super::conversion::Conversion;
use super::{Block, Client, Patch, SourceKind, WARPGROUP_WARPS};
use crate::order::Work;
use crate::registers::pack_within_k;
use crate::ring::{Cursor, Turn};
use crate::{Coordinate, Layout, divide};

const STAGE_STEPS: usize = PANEL_WORDS / STEP_WORDS;
/// The registers of the A operand in one step of a matmul.
const STEP_FRAGMENTS: usize = 4;

/// A warpgroup's state.
struct Consumer {
    cursor: Cursor,
    /// In the tile.
    first_row: Coordinate,
}

/// One for each 64 of a warpgroup's rows.
type Accumulators = Vec<Vec<Variable>>;

impl Block<'_> {
    pub(super) fn consume(&self, client: &mut impl Client, warp: Reg) {
        let (b, tiling) = (client.builder(), self.tiling);
        let (index, zero) = (divide(b, warp, WARPGROUP_WARPS).0, b.int(Type::I32, 0));
        let first_row = Coordinate::new(index, tiling.consumers, tiling.consumer_rows());
        let (consumer, parity) = (Consumer { cursor: self.ring.cursor(b), first_row }, b.variable(zero));
        let layout = tiling.with_lines(self.gemm, Layout::accumulator(1, self.columns()));
        self.order.for_each_tile(client, |client, work| {
            let mut accumulators = self.zeros(client.builder());
            for segment in self.segments() {
                if segment.gemm.is_chained() {
                    let fragments = segment.activate(client, &consumer, work, &accumulators);
                    accumulators = self.zeros(client.builder());
                    segment.accumulate_fragments(client.builder(), &consumer, &fragments, &accumulators);
                } else if let Some(boxes) = tiling.boxes(self.gemm) {
                    let conversion = Conversion::new(client, &segment, boxes, work, consumer.first_row);
                    segment.accumulate_raw(client, &consumer, &conversion, &accumulators);
                } else {
                    segment.accumulate(client.builder(), &consumer, work, &accumulators);
                }
            }
            let b = client.builder();
            for pass in 0..tiling.passes() {
                let turn = Turn { stage: index, parity: b.get(parity) };
                self.staging.fill(b, turn, pass, &layout, &accumulators);
                let flipped = b.binary_with(Binary::Xor, turn.parity, 1);
                b.set(parity, flipped);
            }
        });
    }

    fn columns(&self) -> usize {
        self.gemm.matrices() * self.tiling.columns
    }

    fn zeros(&self, b: &mut Builder) -> Accumulators {
        let zero = b.constant(self.gemm.formats[0].accumulator(), 0);
        (0..self.tiling.row_blocks).map(|_| (0..self.columns() / 2).map(|_| b.variable(zero)).collect()).collect()
    }

    /// Multiplies the stages of a segment.
    fn accumulate(&self, b: &mut Builder, consumer: &Consumer, work: Work, accumulators: &Accumulators) {
        let (gemm, tiling) = (self.gemm, self.tiling);
        let (steps, first_row) = (self.steps(b, work), consumer.first_row.register(b));
        // An asynchronous matmul's stage is released one step late, so that the tensor cores always have work queued.
        let lags = tiling.tensor_cores.is_asynchronous && !tiling.promotes(gemm);
        let zero = b.int(Type::I32, 0);
        let previous = b.variable(zero);
        let release_previous = |b: &mut Builder, steps_done: Reg| {
            let (exists, stage) = (b.compare(Comparison::Lt, zero, steps_done), b.get(previous));
            b.when(exists, |b| self.release(b, stage));
        };

        let (counter, step) = b.begin_range(zero, steps);
        let (stage, mut partial_sums) = (self.acquire(b, consumer), Vec::new());
        let rhs = self.tile(b, 1, stage, (zero, 0));
        for (block, accumulator) in accumulators.iter().enumerate() {
            let lhs = self.tile(b, 0, stage, (first_row, block * WARPGROUP_ROWS));
            match tiling.promotes(gemm) {
                true => partial_sums.extend(b.start_matmul(gemm.formats, STAGE_STEPS, [lhs, rhs], self.columns())),
                false => b.start_accumulation(gemm.formats, STAGE_STEPS, (Lhs::Shared(lhs), rhs), accumulator),
            }
        }
        b.await_matmuls(if lags { accumulators.len() } else { 0 });
        if lags {
            release_previous(b, step);
            b.set(previous, stage);
        } else {
            self.release(b, stage);
        }
        for (&total, partial) in accumulators.iter().flatten().zip(partial_sums) {
            let (before, partial) = (b.get(total), b.get(partial));
            let after = b.add(before, partial);
            b.set(total, after);
        }
        b.end_range(counter, 1);
        if lags {
            b.await_matmuls(0);
            release_previous(b, steps);
        }
    }

    /// The same for a raw operand. Each instruction's part of it is converted while the tensor cores multiply the one before.
    fn accumulate_raw(
        &self,
        client: &mut impl Client,
        consumer: &Consumer,
        conversion: &Conversion,
        accumulators: &Accumulators,
    ) {
        let (gemm, b) = (self.gemm, client.builder());
        let [zero, steps] = [0, conversion.steps()].map(|count| b.int(Type::I32, count as i64));
        let (counter, step) = b.begin_range(zero, steps);
        // After the wait for the stage, the assembler would move these loads down to the end of the step.
        let (next_scales, b) = (conversion.load_next_scales(client, step), client.builder());
        let stage = self.acquire(b, consumer);
        let rhs = self.tile(b, 1, stage, (zero, 0));
        for part in 0..STAGE_STEPS {
            for (block, accumulator) in accumulators.iter().enumerate() {
                let first = [block * WARPGROUP_ROWS, part * gemm.stage_k() / STAGE_STEPS];
                let operands = (Lhs::Registers(conversion.convert(client, [step, stage], first)), rhs.skipping(part));
                client.builder().start_accumulation(gemm.formats, 1, operands, accumulator);
            }
            // The assembler serialises matmuls that read registers if one is still running at a branch.
            client.builder().await_matmuls(if part + 1 < STAGE_STEPS { accumulators.len() } else { 0 });
        }
        let b = client.builder();
        conversion.keep_scales(b, &next_scales);
        self.release(b, stage);
        b.end_range(counter, 1);
    }

    /// The A operand of a chained segment, which the client computes from the accumulators of the one before.
    fn activate(
        &self,
        client: &mut impl Client,
        consumer: &Consumer,
        work: Work,
        sums: &Accumulators,
    ) -> Vec<Vec<Reg>> {
        let (format, b) = (self.gemm.formats[0], client.builder());
        let step_k = STEP_WORDS * format.per_fragment();
        let (layout, zero) = (Layout::accumulator(1, self.gemm.k.next_multiple_of(step_k)), Coordinate::zero(b));
        let [row, k] = layout.corner(b);
        let row = work.corner[0].plus(b, consumer.first_row).plus(b, row);
        let fragments = |(block, sums): (usize, &Vec<Variable>)| {
            let offsets = layout.offsets().into_iter().map(|[row, k]| [block * WARPGROUP_ROWS + row, k]).collect_vec();
            let sums = sums[..offsets.len()].iter().map(|&sum| client.builder().get(sum)).collect_vec();
            let patch = Patch { sums: &sums, ..self.patch(work, 0, [row, k], &offsets) };
            let (mut values, b) = (client.evaluate(patch), client.builder());
            // In 16 bits, the accumulators are in the operand's order already.
            if format == MmaInput::Tf32 {
                values = values.chunks(STEP_FRAGMENTS).flat_map(|four| in_tf32_order(b, four)).collect();
            }
            let steps = values.chunks(STEP_FRAGMENTS * format.per_fragment()).zip((0..).step_by(step_k));
            steps.flat_map(|(values, beyond)| self.left_operand(b, work, (zero, beyond), values)).collect()
        };
        sums.iter().enumerate().map(fragments).collect()
    }

    /// Packs the `values` of one instruction's A operand, which starts `beyond` after `first_k`. Those past the end of K
    /// become zeros.
    pub(super) fn left_operand(
        &self,
        b: &mut Builder,
        work: Work,
        (first_k, beyond): (Coordinate, usize),
        values: &[Reg],
    ) -> Vec<Reg> {
        let format = self.gemm.formats[0];
        let layout = Layout::left_operand(format.per_fragment());
        let own = layout.corner(b)[1];
        let k = first_k.plus(b, own);
        let exists = layout.offsets().into_iter().map(|[_, offset]| self.is_within_k(b, work, k, beyond + offset));
        let elements = values.iter().copied().zip(exists).collect_vec();
        elements.chunks(format.per_fragment()).map(|word| pack_within_k(b, format, word)).collect()
    }

    fn accumulate_fragments(
        &self,
        b: &mut Builder,
        consumer: &Consumer,
        lhs: &[Vec<Reg>],
        accumulators: &Accumulators,
    ) {
        let (zero, in_stage) = (b.int(Type::I32, 0), STAGE_STEPS * STEP_FRAGMENTS);
        for first in (0..lhs[0].len()).step_by(in_stage) {
            let stage = self.acquire(b, consumer);
            let rhs = self.tile(b, 1, stage, (zero, 0));
            for (fragments, accumulator) in lhs.iter().zip(accumulators) {
                let fragments = fragments[first..].iter().copied().take(in_stage).collect_vec();
                let steps = fragments.len() / STEP_FRAGMENTS;
                b.start_accumulation(self.gemm.formats, steps, (Lhs::Registers(fragments), rhs), accumulator);
            }
            b.await_matmuls(0);
            self.release(b, stage);
        }
    }

    /// Waits for the next stage to be full, and returns it.
    fn acquire(&self, b: &mut Builder, consumer: &Consumer) -> Reg {
        let turn = consumer.cursor.take(b);
        self.ring.await_full(b, turn);
        if self.tiling.kinds(self.gemm).contains(&SourceKind::Gathered) {
            b.warp(WarpStatement::FenceTiles);
        }
        turn.stage
    }

    /// Every block of a cluster writes to the stage, so each must hear that it is free.
    fn release(&self, b: &mut Builder, stage: Reg) {
        let arrive =
            if self.order.cluster_blocks() > 1 { WarpStatement::ArriveInCluster } else { WarpStatement::Arrive };
        b.warp(arrive(self.ring.empty(stage)));
    }
}

/// Rearranges the accumulators of eight columns as a TF32 A operand. Thread `c` of four has columns `2c` and `2c + 1`
/// of two rows, and needs `c` and `c + 4`. Two shuffles do for each row, if the last two threads give their pair reversed.
fn in_tf32_order(b: &mut Builder, accumulators: &[Reg]) -> [Reg; STEP_FRAGMENTS] {
    let thread = b.thread();
    let ((quad, place), odd) = (divide(b, thread, 4), b.binary_with(Binary::And, thread, 1));
    let (is_in_first_half, is_odd) = (b.compare_with(Comparison::Lt, place, 2), b.compare_with(Comparison::Ne, odd, 0));
    let (zero, half, quad) = (b.int(Type::I32, 0), divide(b, place, 2).0, divide(b, quad, WARP / 4).1);
    let source = crate::offset(b, zero, &[(quad, 4), (odd, 2), (half, 1)]);
    let sources = [source, b.binary_with(Binary::Xor, source, 2)];
    let [upper, lower] = [0, 2].map(|row| {
        let received = [0, 1].map(|round| {
            let given = b.select(is_in_first_half, accumulators[row + round], accumulators[row + 1 - round]);
            b.shuffle_from(given, sources[round])
        });
        [0, 1].map(|part| b.select(is_odd, received[1 - part], received[part]))
    });
    [upper[0], lower[0], upper[1], lower[1]]
}
