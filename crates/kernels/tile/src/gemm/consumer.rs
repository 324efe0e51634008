//! The consumers, which multiply the stages. Each warpgroup takes its own rows of the tile, and all of its columns.

use ferrox_kernel_ir::{Binary, Builder, Comparison, Lhs, PANEL_WORDS, Reg, STEP_WORDS, Type, Variable};
use ferrox_kernel_ir::{WARPGROUP_ROWS, WarpStatement};
use itertools::Itertools;

use super::{Block, Client, SourceKind, WARPGROUP_WARPS};
use crate::divide;
use crate::ring::{Cursor, Turn};

const STAGE_STEPS: usize = PANEL_WORDS / STEP_WORDS;

impl Block<'_> {
    pub(super) fn consume(&self, client: &mut impl Client, warp: Reg) {
        let b = client.builder();
        let (consumer, cursor, zero) = (divide(b, warp, WARPGROUP_WARPS).0, self.ring.cursor(b), b.int(Type::I32, 0));
        let (first_row, parity) =
            (b.binary_with(Binary::Mul, consumer, self.tiling.consumer_rows() as i64), b.variable(zero));
        self.order.for_each_tile(client, |client, work| {
            let b = client.builder();
            let steps = self.steps(b, work);
            let accumulators = self.accumulate(b, &cursor, first_row, steps);
            for pass in 0..self.tiling.passes() {
                let turn = Turn { stage: consumer, parity: b.get(parity) };
                self.staging.fill(b, turn, pass, &accumulators);
                let flipped = b.binary_with(Binary::Xor, turn.parity, 1);
                b.set(parity, flipped);
            }
        });
    }

    /// Multiplies `steps` stages, and returns an accumulator for each 64 of the warpgroup's rows.
    fn accumulate(&self, b: &mut Builder, cursor: &Cursor, first_row: Reg, steps: Reg) -> Vec<Vec<Variable>> {
        let (gemm, tiling) = (self.gemm, self.tiling);
        let (columns, nothing) = (gemm.matrices() * tiling.columns, b.constant(gemm.formats[0].accumulator(), 0));
        let accumulators =
            (0..tiling.row_blocks).map(|_| (0..columns / 2).map(|_| b.variable(nothing)).collect_vec()).collect_vec();
        // An asynchronous matmul's stage is released one step late, so that the tensor cores always have work queued.
        let (lags, zero) = (tiling.tensor_cores.is_asynchronous && !tiling.promotes(gemm), b.int(Type::I32, 0));
        let previous = b.variable(zero);
        let release_previous = |b: &mut Builder, steps_done: Reg| {
            let (exists, stage) = (b.compare(Comparison::Lt, zero, steps_done), b.get(previous));
            b.when(exists, |b| self.release(b, stage));
        };

        b.for_range(zero, steps, 1, |b, step| {
            let turn = cursor.take(b);
            self.ring.await_full(b, turn);
            if (0..gemm.sources.len()).any(|source| tiling.kind(gemm, source) == SourceKind::Gathered) {
                b.warp(WarpStatement::FenceTiles);
            }
            let (rhs, mut partial_sums) = (self.tile(b, 1, turn.stage, (zero, 0)), Vec::new());
            for (block, accumulator) in accumulators.iter().enumerate() {
                let lhs = self.tile(b, 0, turn.stage, (first_row, block * WARPGROUP_ROWS));
                match tiling.promotes(gemm) {
                    true => partial_sums.extend(b.start_matmul(gemm.formats, STAGE_STEPS, [lhs, rhs], columns)),
                    false => b.start_accumulation(gemm.formats, STAGE_STEPS, (Lhs::Shared(lhs), rhs), accumulator),
                }
            }
            if lags {
                b.await_matmuls(accumulators.len());
                release_previous(b, step);
                b.set(previous, turn.stage);
            } else {
                b.await_matmuls(0);
                self.release(b, turn.stage);
            }
            for (&total, partial) in accumulators.iter().flatten().zip(partial_sums) {
                let (before, partial) = (b.get(total), b.get(partial));
                let after = b.add(before, partial);
                b.set(total, after);
            }
        });
        if lags {
            b.await_matmuls(0);
            release_previous(b, steps);
        }
        accumulators
    }

    /// Every block of a cluster writes to the stage, so each must hear that it is free.
    fn release(&self, b: &mut Builder, stage: Reg) {
        let arrive =
            if self.order.cluster_blocks() > 1 { WarpStatement::ArriveInCluster } else { WarpStatement::Arrive };
        b.warp(arrive(self.ring.empty(stage)));
    }
}
