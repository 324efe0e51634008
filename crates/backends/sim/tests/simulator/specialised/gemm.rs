//! A small GEMM with specialised warps, which can be built with a flaw. The PTX emitter's tests use it too.
//!
//! A producer warpgroup fills two stages by turns, a consumer multiplies them and stages its accumulator, and a third
//! warpgroup stores that. Each block takes every so many tiles of 64 rows, and all multiply by the same `rhs`. Neither
//! matrix fills its last tile, and K starts before the matrices and ends after them.

use ferrox_kernel_ir::WarpStatement::*;
use ferrox_kernel_ir::{Access, Address, Array, BarrierObject, Binary, Builder, Comparison, Kernel, Lhs, MmaInput};
use ferrox_kernel_ir::{Reg, SharedTile, Storage, TensorCopy, TensorMap, Type};

pub const BLOCKS: usize = 6;
pub const TILES: usize = 2 * BLOCKS;
/// The rows and columns of a tile of the result.
pub const SIDE: usize = 64;
/// The rows and columns of the result that are not padding.
pub const LINES: [usize; 2] = [TILES * SIDE - 16, 48];
/// What lies before each matrix in its buffer.
pub const ORIGIN_BYTES: usize = 32;
const STAGES: i64 = 2;
const K_TILES: i64 = 3;
const PANEL: i64 = 64 * 32;
const STAGING_STRIDE: i64 = 72;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fill {
    Tensor,
    /// In clusters of two blocks, each of which copies half of `rhs` for both.
    Multicast,
    Stores,
    Copies,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    ProducerDoesNotWait,
    ConsumerDoesNotWait,
    EpilogueDoesNotWait,
    StagingIsNotAwaited,
    ReleasesUnfinishedStage,
    ReleasesOnlyInOwnBlock,
    KeepsLastStage,
    NoFence,
    FenceBeforeWait,
    ExpectsTooLittle,
    ExpectsTooMuch,
    TooFewArrivalsDeclared,
    IdleWarpsWait,
    ReadsUnfinishedAccumulator,
    LanesShareStaging,
    StagesWithoutRelease,
    BlocksShareResults,
    ParityDiffersByLane,
    OneWarpSkipsMatmul,
    CopiesOneStageMore,
    MisalignedColumn,
    MisalignedStage,
    OriginTooLate,
}

#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub fill: Fill,
    pub formats: [MmaInput; 2],
    pub rows_are_k: [bool; 2],
    pub flaw: Option<Flaw>,
}

impl Gemm {
    pub fn new(fill: Fill, formats: [MmaInput; 2]) -> Self {
        Self { fill, formats, rows_are_k: [false; 2], flaw: None }
    }

    /// The matrices lack 16 bytes at each end of the K tiles.
    pub fn k(&self) -> usize {
        (K_TILES as usize * 128 - 32) / self.formats[0].bytes()
    }

    /// An operand's rows and columns.
    pub fn shape(&self, side: usize) -> [usize; 2] {
        if self.rows_are_k[side] { [self.k(), LINES[side]] } else { [LINES[side], self.k()] }
    }

    pub fn kernel(self) -> Kernel {
        let mut b = Builder::new("gemm", 384, true);
        let cluster = if self.fill == Fill::Multicast { 2 } else { 1 };
        b.specialise(cluster);
        let (narrow, is_integer) = ([Storage::U8, Storage::U16], self.formats[0].accumulator() == Type::I32);
        let storage = narrow.into_iter().find(|it| it.bytes() == self.formats[0].bytes() && self.fill != Fill::Stores);
        let inputs = [(); 2].map(|()| b.buffer(storage.unwrap_or(Storage::I32), Access::Read));
        let sums = if is_integer { Storage::I32 } else { Storage::F32 };
        let out = b.buffer(sums, Access::ReadWrite);
        let stages = b.shared(Storage::I32, (2 * STAGES * PANEL) as u32);
        let staging = b.shared(sums, (SIDE as i64 * STAGING_STRIDE) as u32);
        let fillers = match self.fill {
            Fill::Tensor | Fill::Multicast => 1,
            Fill::Stores => 4,
            Fill::Copies => 128,
        };
        let releasers = match self.flaw {
            Some(Flaw::TooFewArrivalsDeclared) => 3,
            Some(Flaw::ReleasesOnlyInOwnBlock) => 4,
            _ => 4 * cluster as usize,
        };
        let [full, empty] = [fillers, releasers].map(|arrivals| b.barrier_objects(STAGES as usize, arrivals));
        let [staged, drained] = [(); 2].map(|()| b.barrier_objects(1, 4));
        let thread = b.thread();
        let group = b.binary_with(Binary::Div, thread, 128);
        let thread = b.binary_with(Binary::Rem, thread, 128);
        let mut roles = Roles { gemm: self, b, inputs, out, stages, staging, full, empty, staged, drained, thread };
        let bodies: [fn(&mut Roles); 3] = [Roles::produce, Roles::consume, Roles::store];
        for (index, body) in (0..).zip(bodies) {
            roles.when(Comparison::Eq, group, index, body);
        }
        roles.b.finish()
    }
}

struct Roles {
    gemm: Gemm,
    b: Builder,
    inputs: [Array; 2],
    out: Array,
    stages: Array,
    staging: Array,
    full: u32,
    empty: u32,
    staged: u32,
    drained: u32,
    /// The thread's place in its warpgroup.
    thread: Reg,
}

impl Roles {
    fn produce(&mut self) {
        let producers = if self.uses_tma() && !self.has(Flaw::IdleWarpsWait) { 32 } else { 128 };
        self.when(Comparison::Lt, self.thread, producers, |r| {
            r.for_each_tile(|r, round, tile| {
                r.repeat(K_TILES, |r, k_tile| r.fill_stage(round, tile, k_tile));
            });
            if r.has(Flaw::CopiesOneStageMore) {
                let [round, zero] = [(TILES / BLOCKS) as i64, 0].map(|value| r.int(value));
                r.fill_stage(round, zero, zero);
            }
        });
    }

    fn fill_stage(&mut self, round: Reg, tile: Reg, k_tile: Reg) {
        let step = self.sum(0, &[(round, K_TILES), (k_tile, 1)]);
        let (empty, full) = (self.barrier(self.empty, step), self.barrier(self.full, step));
        if !self.has(Flaw::ProducerDoesNotWait) {
            self.wait(empty, step, STAGES, 1);
        }
        let per_piece = 16 / self.gemm.formats[0].bytes() as i64;
        let k = self.sum(i64::from(self.has(Flaw::MisalignedColumn)) - per_piece, &[(k_tile, 8 * per_piece)]);
        let lines = [self.sum(0, &[(tile, SIDE as i64)]), self.int(0)];
        let corners = [0, 1].map(|side| if self.gemm.rows_are_k[side] { [k, lines[side]] } else { [lines[side], k] });
        if self.uses_tma() {
            let error = i64::from(self.has(Flaw::ExpectsTooMuch)) - i64::from(self.has(Flaw::ExpectsTooLittle));
            return self.when(Comparison::Lt, self.thread, 32, |r| {
                r.b.warp(ArriveExpecting(full, (8 * PANEL + 128 * error) as u32));
                (0..2).for_each(|side| r.copy_box(side, corners[side], full));
            });
        }
        (0..2).for_each(|side| self.fill_by_threads(side, corners[side], full.index));
        if self.gemm.fill == Fill::Copies {
            return self.b.warp(ArriveAfterCopies(full));
        }
        if !self.has(Flaw::NoFence) {
            self.b.warp(FenceTiles);
        }
        self.b.warp(Arrive(full));
    }

    fn copy_box(&mut self, side: usize, [row, column]: [Reg; 2], barrier: BarrierObject) {
        let (format, [rows, columns]) = (self.gemm.formats[side], self.gemm.shape(side).map(|size| size as u32));
        let (multicasts, row_bytes) =
            (self.gemm.fill == Fill::Multicast && side == 1, u64::from(columns) * format.bytes() as u64);
        let box_rows = if multicasts { 32 } else { 64 };
        let map = self.b.tensor_map(TensorMap { buffer: side as u32, format, rows, columns, row_bytes, box_rows });
        let block = self.b.block();
        let half = self.b.binary_with(Binary::And, block, multicasts.into());
        let (row, mut to) = (self.sum(0, &[(row, 1), (half, 32)]), self.panel(side, barrier.index).start);
        to.index = self.sum(32 * i64::from(self.has(Flaw::MisalignedStage)), &[(to.index, 1), (half, PANEL / 2)]);
        let origin = self.int(ORIGIN_BYTES as i64 / 16 + i64::from(self.has(Flaw::OriginTooLate)));
        self.b.warp(CopyTensor(TensorCopy { map, origin, row, column, to, barrier, multicasts }));
    }

    /// Eight threads take each row, and each of them 16 bytes.
    fn fill_by_threads(&mut self, side: usize, [first_row, first_column]: [Reg; 2], stage: Reg) {
        let (bytes, [rows, columns]) = (self.gemm.formats[0].bytes() as i64, self.gemm.shape(side).map(|n| n as i64));
        let [own_row, piece] = [Binary::Div, Binary::Rem].map(|op| self.b.binary_with(op, self.thread, 8));
        let (pattern, start) = (self.b.binary_with(Binary::Rem, own_row, 8), self.panel(side, stage).start);
        let swizzled = self.b.xor(piece, pattern);
        let target = self.sum(0, &[(start.index, 1), (own_row, 32), (swizzled, 4)]);
        let column = self.sum(0, &[(first_column, 1), (piece, 16 / bytes)]);
        for rows_before in (0..64).step_by(16) {
            let row = self.sum(rows_before, &[(first_row, 1), (own_row, 1)]);
            let [has_row, has_column] = [(row, rows), (column, columns)]
                .map(|(index, size)| self.b.compare_with(Comparison::LtUnsigned, index, size));
            let valid = self.b.and(has_row, has_column);
            let index = self.sum(ORIGIN_BYTES as i64 / bytes, &[(row, columns), (column, 1)]);
            let to = Address { index: target, offset: start.offset + 32 * rows_before as i32, ..start };
            let from = Address { array: self.inputs[side], index, offset: 0 };
            if self.gemm.fill == Fill::Copies {
                self.b.start_copy(to, from, 4, valid);
                continue;
            }
            let (index, zero) = (self.b.binary_with(Binary::Div, index, 4 / bytes), self.int(0));
            let words = self.b.choose(valid, |b| b.load(Address { index, ..from }, 4), |_| [zero; 4].into());
            self.b.store(to, &words);
        }
    }

    fn consume(&mut self) {
        self.for_each_tile(|r, round, _| {
            let zero = r.b.constant(r.gemm.formats[0].accumulator(), 0);
            let accumulator: Vec<_> = (0..SIDE / 2).map(|_| r.b.variable(zero)).collect();
            r.repeat(K_TILES, |r, k_tile| {
                let step = r.sum(0, &[(round, K_TILES), (k_tile, 1)]);
                let full = r.barrier(r.full, step);
                if r.has(Flaw::FenceBeforeWait) {
                    r.b.warp(FenceTiles);
                }
                if !r.has(Flaw::ConsumerDoesNotWait) {
                    r.wait(full, step, STAGES, 0);
                }
                if r.gemm.fill == Fill::Copies && !r.has(Flaw::NoFence) && !r.has(Flaw::FenceBeforeWait) {
                    r.b.warp(FenceTiles);
                }
                let operands = (Lhs::Shared(r.panel(0, full.index)), r.panel(1, full.index));
                let multipliers = if r.has(Flaw::OneWarpSkipsMatmul) { 96 } else { 128 };
                r.when(Comparison::Lt, r.thread, multipliers, |r| {
                    r.b.start_accumulation(r.gemm.formats, 4, operands, &accumulator);
                });
                r.b.await_matmuls(if r.has(Flaw::ReleasesUnfinishedStage) { 2 } else { 1 });
                let previous = r.sum(-1, &[(step, 1)]);
                r.when(Comparison::Ne, k_tile, 0, |r| r.release(previous));
            });
            r.b.await_matmuls(r.has(Flaw::ReadsUnfinishedAccumulator).into());
            let sums: Vec<_> = accumulator.iter().map(|&variable| r.b.get(variable)).collect();
            if !r.has(Flaw::KeepsLastStage) {
                let last = r.sum(K_TILES - 1, &[(round, K_TILES)]);
                r.release(last);
            }
            r.stage_sums(round, &sums);
        });
    }

    fn release(&mut self, step: Reg) {
        let empty = self.barrier(self.empty, step);
        let tells_peer = self.gemm.fill == Fill::Multicast && !self.has(Flaw::ReleasesOnlyInOwnBlock);
        self.b.warp(if tells_peer { ArriveInCluster(empty) } else { Arrive(empty) });
    }

    fn stage_sums(&mut self, round: Reg, sums: &[Reg]) {
        let [staged, drained] = self.staging_barriers();
        if !self.has(Flaw::StagingIsNotAwaited) {
            self.wait(drained, round, 1, 1);
        }
        let [warp, lane] = [Binary::Div, Binary::Rem].map(|op| self.b.binary_with(op, self.thread, 32));
        let [row, pair] = [Binary::Div, Binary::Rem].map(|op| self.b.binary_with(op, lane, 4));
        let pair_stride = if self.has(Flaw::LanesShareStaging) { 0 } else { 2 };
        let index = self.sum(0, &[(warp, 16 * STAGING_STRIDE), (row, STAGING_STRIDE), (pair, pair_stride)]);
        for (i, pair) in (0..).zip(sums.chunks(2)) {
            let offset = i % 2 * 8 * STAGING_STRIDE as i32 + i / 2 * 8;
            self.b.store(Address { array: self.staging, index, offset }, pair);
        }
        self.b.warp(if self.has(Flaw::StagesWithoutRelease) { ArriveInCluster(staged) } else { Arrive(staged) });
    }

    fn store(&mut self) {
        self.for_each_tile(|r, round, tile| {
            let [staged, drained] = r.staging_barriers();
            if !r.has(Flaw::EpilogueDoesNotWait) {
                let phase = if r.has(Flaw::ParityDiffersByLane) { r.thread } else { round };
                r.wait(staged, phase, 1, 0);
            }
            let [row, piece] = [Binary::Div, Binary::Rem].map(|op| r.b.binary_with(op, r.thread, 16));
            let tile = if r.has(Flaw::BlocksShareResults) { round } else { tile };
            let from = r.sum(0, &[(row, STAGING_STRIDE), (piece, 4)]);
            let to = r.sum(0, &[(tile, (SIDE * SIDE) as i64), (r.thread, 4)]);
            for rows_before in (0..SIDE as i32).step_by(8) {
                let offset = rows_before * STAGING_STRIDE as i32;
                let values = r.b.load(Address { array: r.staging, index: from, offset }, 4);
                r.b.store(Address { array: r.out, index: to, offset: rows_before * SIDE as i32 }, &values);
            }
            r.b.warp(Arrive(drained));
        });
    }

    fn has(&self, flaw: Flaw) -> bool {
        self.gemm.flaw == Some(flaw)
    }

    fn uses_tma(&self) -> bool {
        matches!(self.gemm.fill, Fill::Tensor | Fill::Multicast)
    }

    fn panel(&mut self, side: usize, stage: Reg) -> SharedTile {
        let index = self.sum(0, &[(stage, 2 * PANEL)]);
        let start = Address { array: self.stages, index, offset: side as i32 * PANEL as i32 };
        SharedTile { start, height: 64, rows_are_k: self.gemm.rows_are_k[side] }
    }

    /// The object, of those from `offset` on, for the stage that `step` uses.
    fn barrier(&mut self, offset: u32, step: Reg) -> BarrierObject {
        BarrierObject { index: self.b.binary_with(Binary::Rem, step, STAGES), offset }
    }

    fn staging_barriers(&mut self) -> [BarrierObject; 2] {
        [self.staged, self.drained].map(|offset| BarrierObject { index: self.int(0), offset })
    }

    /// Waits for phase `step / stages - lag`.
    fn wait(&mut self, barrier: BarrierObject, step: Reg, stages: i64, lag: i64) {
        let phase = self.b.binary_with(Binary::Div, step, stages);
        let phase = self.sum(lag, &[(phase, 1)]);
        let parity = self.b.binary_with(Binary::And, phase, 1);
        self.b.warp(Wait(barrier, parity));
    }

    /// Gives `body` how many tiles the block has done, and the tile.
    fn for_each_tile(&mut self, body: impl FnOnce(&mut Self, Reg, Reg)) {
        self.repeat((TILES / BLOCKS) as i64, |r, round| {
            let block = r.b.block();
            let tile = r.sum(0, &[(round, BLOCKS as i64), (block, 1)]);
            body(r, round, tile);
        });
    }

    fn repeat(&mut self, count: i64, body: impl FnOnce(&mut Self, Reg)) {
        let [start, end] = [0, count].map(|value| self.int(value));
        let (counter, index) = self.b.begin_range(start, end);
        body(self, index);
        self.b.end_range(counter, 1);
    }

    fn when(&mut self, comparison: Comparison, lhs: Reg, rhs: i64, then: impl FnOnce(&mut Self)) {
        let condition = self.b.compare_with(comparison, lhs, rhs);
        self.b.begin_if();
        then(self);
        self.b.end_if(condition);
    }

    fn int(&mut self, value: i64) -> Reg {
        self.b.int(Type::I32, value)
    }

    fn sum(&mut self, constant: i64, terms: &[(Reg, i64)]) -> Reg {
        terms.iter().fold(self.int(constant), |sum, &(term, factor)| {
            let product = self.b.binary_with(Binary::Mul, term, factor);
            self.b.add(sum, product)
        })
    }
}
