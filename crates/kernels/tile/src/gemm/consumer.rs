//! The consumers, which multiply the stages. Each warpgroup takes its own rows of the tile, and all of its columns.

use ferrox_kernel_ir::{Binary, Builder, Comparison, Lhs, MmaInput, PANEL_WORDS, Reg, STEP_WORDS, Type, Variable};
use ferrox_kernel_ir::{WARP, WARPGROUP_ROWS, WarpStatement};
use itertools::Itertools;

use super::raw::Boxes;
use super::{Block, Client, Patch, SourceKind, WARPGROUP_WARPS};
use crate::order::Work;
use crate::ring::{Cursor, Turn};
use crate::{Coordinate, Layout, divide, pack};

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
                } else {
                    segment.accumulate(client, &consumer, work, &accumulators);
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
    fn accumulate(&self, client: &mut impl Client, consumer: &Consumer, work: Work, accumulators: &Accumulators) {
        let (gemm, tiling, b) = (self.gemm, self.tiling, client.builder());
        let (steps, first_row) = (self.steps(b, work), consumer.first_row.register(b));
        // An asynchronous matmul's stage is released one step late, so that the tensor cores always have work queued.
        // But the assembler serialises matmuls that read registers if one is still running at a branch.
        let lags = tiling.tensor_cores.is_asynchronous && !tiling.promotes(gemm) && !tiling.reads_raw;
        let zero = b.int(Type::I32, 0);
        let previous = b.variable(zero);
        let release_previous = |b: &mut Builder, steps_done: Reg| {
            let (exists, stage) = (b.compare(Comparison::Lt, zero, steps_done), b.get(previous));
            b.when(exists, |b| self.release(b, stage));
        };

        let (counter, step) = b.begin_range(zero, steps);
        let (stage, mut partial_sums) = (self.acquire(b, consumer), Vec::new());
        let rhs = self.tile(b, 1, stage, (zero, 0));
        // A raw operand is converted in parts, each while the tensor cores multiply the one before.
        let parts = if tiling.reads_raw { STAGE_STEPS } else { 1 };
        for part in 0..parts {
            for (block, accumulator) in accumulators.iter().enumerate() {
                let first = [block * WARPGROUP_ROWS, part * gemm.stage_k() / parts];
                if let Some(boxes) = tiling.boxes(gemm) {
                    let fragments = self.convert(client, consumer, work, boxes, [step, stage], first);
                    let operands = (Lhs::Registers(fragments), rhs.skipping(part));
                    client.builder().start_accumulation(gemm.formats, 1, operands, accumulator);
                    continue;
                }
                let b = client.builder();
                let lhs = self.tile(b, 0, stage, (first_row, first[0]));
                match tiling.promotes(gemm) {
                    true => partial_sums.extend(b.start_matmul(gemm.formats, STAGE_STEPS, [lhs, rhs], self.columns())),
                    false => b.start_accumulation(gemm.formats, STAGE_STEPS, (Lhs::Shared(lhs), rhs), accumulator),
                }
            }
            client.builder().await_matmuls(if lags || part + 1 < parts { accumulators.len() } else { 0 });
        }
        let b = client.builder();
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

    /// The A operand of one instruction, from the raw elements of the tile's `step`, which are in `stage`. `first` is
    /// its first row among the consumer's, and its first position along K in the stage.
    fn convert(
        &self,
        client: &mut impl Client,
        consumer: &Consumer,
        work: Work,
        boxes: Boxes,
        [step, stage]: [Reg; 2],
        first: [usize; 2],
    ) -> Vec<Reg> {
        let (gemm, format, b) = (self.gemm, self.gemm.formats[0], client.builder());
        let layout = self.tiling.with_lines(gemm, Layout::left_operand(format.per_fragment()));
        let [row, k] = layout.corner(b);
        let row = consumer.first_row.plus(b, row);
        let offsets = layout.offsets().into_iter().map(|[row, k]| [first[0] + row, first[1] + k]).collect_vec();
        let raw = self.load_raw(b, boxes, stage, [row, k], &offsets);
        let first_k = Coordinate::new(step, gemm.k.div_ceil(gemm.stage_k()), gemm.stage_k());
        let corner = [work.corner[0].plus(b, row), first_k.plus(b, k)];
        let values = self.evaluate_within_k(client, work, Patch { raw: &raw, ..self.patch(work, 0, corner, &offsets) });
        values.chunks(format.per_fragment()).map(|values| pack(client.builder(), format, values)).collect()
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
        let layout = Layout::accumulator(1, self.gemm.k.next_multiple_of(STEP_WORDS * format.per_fragment()));
        let [row, k] = layout.corner(b);
        let row = work.corner[0].plus(b, consumer.first_row).plus(b, row);
        let fragments = |(block, sums): (usize, &Vec<Variable>)| {
            let offsets = layout.offsets().into_iter().map(|[row, k]| [block * WARPGROUP_ROWS + row, k]).collect_vec();
            let sums = sums[..offsets.len()].iter().map(|&sum| client.builder().get(sum)).collect_vec();
            let patch = Patch { sums: &sums, ..self.patch(work, 0, [row, k], &offsets) };
            let (mut values, b) = (self.evaluate_within_k(client, work, patch), client.builder());
            if format == MmaInput::Tf32 {
                values = values.chunks(STEP_FRAGMENTS).flat_map(|four| in_tf32_order(b, four)).collect();
            }
            values.chunks(format.per_fragment()).map(|values| pack(b, format, values)).collect()
        };
        sums.iter().enumerate().map(fragments).collect()
    }

    /// The elements of a patch, with zeros past the end of K.
    fn evaluate_within_k(&self, client: &mut impl Client, work: Work, patch: Patch) -> Vec<Reg> {
        let (k, offsets) = (patch.corner[1], patch.offsets);
        let (values, b) = (client.evaluate(patch), client.builder());
        let within_k = |(value, &[_, beyond]): (Reg, &[usize; 2])| {
            let (exists, zero) = (self.is_within_k(b, work, k, beyond), b.constant(b.ty(value), 0));
            b.select(exists, value, zero)
        };
        values.into_iter().zip(offsets).map(within_k).collect()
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
