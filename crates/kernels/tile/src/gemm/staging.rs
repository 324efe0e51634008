//! The staging area, through which results pass from the consumers' accumulators to the epilogue warps.
//!
//! Each consumer has a buffer for its own rows. If that cannot hold all the tile's columns, they go in several *passes*.

use ferrox_kernel_ir::{Address, Array, Binary, Builder, Comparison, Reg, Regs, Storage, Type, Unary};
use ferrox_kernel_ir::{VECTOR_BYTES, Variable, WARPGROUP_ROWS, WarpStatement};
use itertools::Itertools;

use super::{Block, Client, Gemm, Tiling, WARPGROUP_WARPS};
use crate::ring::{Ring, Turn};
use crate::{Coordinate, Digit, Layout, divide, offset};

/// The columns of a unit, and the most rows.
pub const UNIT: usize = 64;
/// The elements that each row of a buffer is padded by. A warp's accumulators then fall in different banks.
const PADDING: usize = 8;

/// The type in which results are staged. Those of 16 bits are rounded from the accumulators.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Staged {
    Bf16,
    F16,
    F32,
    I32,
}

#[derive(Clone, Copy)]
pub(super) struct Staging {
    /// Its stages are the consumers' buffers.
    ring: Ring,
    array: Array,
    staged: Staged,
    /// The rows of one buffer.
    rows: usize,
    /// For each matrix, the columns of a tile and those of a pass.
    tile_columns: usize,
    pass_columns: usize,
    /// The distances between the tile's rows and between its columns. The client's own columns are neighbours.
    strides: [usize; 2],
}

/// The results that one epilogue warp takes at a time: [`UNIT`] columns of some rows, of each matrix.
#[derive(Clone, Copy)]
pub struct Unit {
    pub batch: Reg,
    /// Its first row and column in the result. Neither is beyond the last.
    pub corner: [Coordinate; 2],
    pub rows: usize,
    /// The row at which its tile ends, or its group of ragged rows, if that may be inside it.
    pub row_end: Option<Reg>,
    /// How many of its rows, and of its columns, belong to the tile, unless all do.
    pub filled: [Option<Reg>; 2],
    staging: Staging,
    turn: Turn,
    /// Where it starts in the array.
    start: Coordinate,
    /// Whether its rows are the columns of the array.
    is_mirrored: bool,
}

impl Staged {
    pub fn bytes(self) -> usize {
        self.storage().bytes()
    }

    fn storage(self) -> Storage {
        match self {
            Self::Bf16 => Storage::Bf16,
            Self::F16 => Storage::U16,
            Self::F32 => Storage::F32,
            Self::I32 => Storage::I32,
        }
    }

    fn round(self, b: &mut Builder, sum: Reg) -> Reg {
        match self {
            Self::Bf16 => b.unary(Unary::RoundToBf16, sum),
            Self::F16 => b.unary(Unary::EncodeF16, sum),
            Self::F32 | Self::I32 => sum,
        }
    }
}

impl Staging {
    pub fn new(b: &mut Builder, gemm: &Gemm, tiling: &Tiling) -> Self {
        let [_, pitch] = Self::shape(gemm, tiling);
        let units = tiling.consumer_rows() / tiling.unit_rows * (tiling.pass_columns / UNIT);
        Self {
            ring: Ring::new(b, tiling.consumers, [WARPGROUP_WARPS, units]),
            array: b.shared(gemm.staged.storage(), (Self::bytes(gemm, tiling) / gemm.staged.bytes()) as u32),
            staged: gemm.staged,
            rows: tiling.consumer_rows(),
            tile_columns: tiling.columns,
            pass_columns: tiling.pass_columns,
            strides: if tiling.swaps { [1, pitch] } else { [pitch, 1] },
        }
    }

    pub fn bytes(gemm: &Gemm, tiling: &Tiling) -> usize {
        Self::shape(gemm, tiling).iter().product::<usize>() * gemm.staged.bytes()
    }

    fn shape(gemm: &Gemm, tiling: &Tiling) -> [usize; 2] {
        let (rows, columns) = (tiling.rows(), gemm.matrices() * tiling.pass_columns);
        if tiling.swaps { [columns, rows + PADDING] } else { [rows, columns + PADDING] }
    }

    fn pitch(&self) -> usize {
        self.strides[0].max(self.strides[1])
    }

    /// Makes a consumer leave one pass of its `accumulators` in its buffer, which is the stage of `turn`.
    pub fn fill(&self, b: &mut Builder, turn: Turn, pass: usize, layout: &Layout, accumulators: &[Vec<Variable>]) {
        let ([down, across], zero) = (self.strides, b.int(Type::I32, 0));
        let [row, column] = layout.corner(b).map(|coordinate| coordinate.register(b));
        let index = offset(b, zero, &[(turn.stage, self.rows * down), (row, down), (column, across)]);
        self.ring.await_empty(b, turn);
        for (block, accumulator) in accumulators.iter().enumerate() {
            let in_pass = accumulator.iter().zip(layout.offsets()).filter_map(|(&variable, [row, column])| {
                let (matrix, column) = (column / self.tile_columns, column % self.tile_columns);
                let in_buffer = matrix * self.pass_columns + column % self.pass_columns;
                let place = (block * WARPGROUP_ROWS + row) * down + in_buffer * across;
                (column / self.pass_columns == pass).then_some((place, variable))
            });
            let in_pass = in_pass.sorted_by_key(|&(place, _)| place).collect_vec();
            for neighbours in in_pass.chunk_by(|before, after| before.0 + 1 == after.0) {
                let sums = neighbours.iter().map(|&(_, variable)| b.get(variable)).collect_vec();
                let values = sums.into_iter().map(|sum| self.staged.round(b, sum)).collect_vec();
                b.store(Address { array: self.array, index, offset: neighbours[0].0 as i32 }, &values);
            }
        }
        b.warp(WarpStatement::Arrive(self.ring.full(turn.stage)));
    }
}

impl Unit {
    pub fn await_results(&self, b: &mut Builder) {
        self.staging.ring.await_full(b, self.turn);
    }

    /// `count` neighbouring results of a matrix, from an aligned `place` in the unit, and `below` rows under that.
    pub fn load(&self, b: &mut Builder, matrix: usize, place: [Reg; 2], below: usize, count: usize) -> Regs {
        let (staging, [mut row, mut column], mut below) = (&self.staging, place, below);
        if let Some(rows) = self.filled[0] {
            let (wanted, last) = (b.binary_with(Binary::Add, row, below as i64), b.binary_with(Binary::Sub, rows, 1));
            (row, below) = (b.min(wanted, last), 0);
        }
        if let Some(columns) = self.filled[1] {
            let last = b.binary_with(Binary::Sub, columns, count as i64);
            column = b.min(column, last);
        }
        let ([down, across], width) = match self.is_mirrored {
            true => ([1, staging.pitch()], 1),
            false => ([staging.pitch(), 1], count.min(VECTOR_BYTES / staging.staged.bytes())),
        };
        let (start, first) = (self.start.register(b), below * down + matrix * staging.pass_columns);
        let index = offset(b, start, &[(column, across), (row, down)]);
        let vector = |column: usize| {
            b.load(Address { array: staging.array, index, offset: (first + column * across) as i32 }, width)
        };
        (0..count).step_by(width).flat_map(vector).collect()
    }

    /// For an epilogue that reads a [window](super::Epilogue::window): the array, where the unit starts in it, and the
    /// distance between its rows.
    pub fn memory(&self) -> (Array, Coordinate, usize) {
        (self.staging.array, self.start, self.staging.pitch())
    }
}

impl Block<'_> {
    /// A warp takes the same units in every pass, so that it sees every phase of their barrier objects.
    pub(super) fn run_epilogues(&self, client: &mut impl Client, warp: Reg) {
        let (gemm, tiling, staging) = (self.gemm, self.tiling, self.staging);
        let digits = [
            Digit::columns(tiling.pass_columns / UNIT, UNIT),
            Digit::rows(tiling.rows() / tiling.unit_rows, tiling.unit_rows),
        ];
        let b = client.builder();
        let [zero, passes, units] = [0, tiling.passes(), tiling.units()].map(|count| b.int(Type::I32, count as i64));
        let parity = b.variable(zero);
        self.order.for_each_tile(client, |client, work| {
            let b = client.builder();
            let (pass_counter, pass) = b.begin_range(zero, passes);
            let (unit_counter, number) = b.begin_range(warp, units);
            let [row, column] = Digit::place(b, &digits, number);
            let in_tile = [row, column.plus(b, Coordinate::new(pass, tiling.passes(), tiling.pass_columns))];
            let corner = [0, 1].map(|side| work.corner[side].plus(b, in_tile[side]));
            let [down, across] = [(row, staging.strides[0]), (column, staging.strides[1])].map(|(line, stride)| {
                Coordinate { step: line.step * stride, greatest: line.greatest * stride, ..line }
            });
            let start = down.plus(b, across);
            let row = row.register(b);
            let turn = Turn { stage: divide(b, row, tiling.consumer_rows()).0, parity: b.get(parity) };
            let columns = (!tiling.columns.is_multiple_of(UNIT)).then(|| {
                let (all, before) = (b.int(Type::I32, tiling.columns as i64), in_tile[1].register(b));
                b.sub(all, before)
            });

            let mut exists = b.truth(true);
            let ends = [work.row_end, None];
            for side in (0..2).filter(|&side| ends[side].is_some() || corner[side].greatest >= gemm.lines[side]) {
                let (first, all) = (corner[side].register(b), b.int(Type::I32, gemm.lines[side] as i64));
                let is_inside = b.compare(Comparison::Lt, first, ends[side].unwrap_or(all));
                exists = b.and(exists, is_inside);
            }
            let [first_row, first_column] = corner.map(|coordinate| coordinate.register(b));
            if tiling.mirrors {
                let is_in_triangle = b.compare(Comparison::Le, first_column, first_row);
                exists = b.and(exists, is_in_triangle);
            }
            let corner = [0, 1].map(|side| {
                let Coordinate { step, greatest, .. } = corner[side];
                Coordinate { greatest: greatest.min((gemm.lines[side] - 1) / step * step), ..corner[side] }
            });
            let (corner, filled, row_end) = match tiling.swaps {
                true => ([corner[1], corner[0]], [columns, None], columns.map(|count| b.add(first_column, count))),
                false => (corner, [None, columns], work.row_end),
            };
            let (batch, rows) = (work.batch, tiling.unit_rows);
            let unit = Unit { batch, corner, rows, row_end, filled, staging, turn, start, is_mirrored: false };
            b.begin_if();
            client.epilogue(&unit);
            if tiling.mirrors {
                let is_below_diagonal = client.builder().compare(Comparison::Lt, first_column, first_row);
                client.builder().begin_if();
                client.epilogue(&Unit { corner: [corner[1], corner[0]], is_mirrored: true, ..unit });
                client.builder().end_if(is_below_diagonal);
            }
            let b = client.builder();
            let then = b.begin_else();
            unit.await_results(b);
            b.end_else(exists, then);
            b.warp(WarpStatement::Arrive(staging.ring.empty(turn.stage)));
            b.end_range(unit_counter, tiling.epilogue_warps() as i64);
            let before = b.get(parity);
            let flipped = b.binary_with(Binary::Xor, before, 1);
            b.set(parity, flipped);
            b.end_range(pass_counter, 1);
        });
    }
}
