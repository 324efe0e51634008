//! The body of a kernel that transposes through a [`SharedTile`]. A CPU transposes the tile in its vectors instead.

use ferrox_ir::Value;
use ferrox_kernel_ir::{Array, Binary, Comparison, Reg};
use itertools::Itertools;

use super::RowKernel;
use crate::index::Index;
use crate::schedule::SharedTile;
use crate::survey::Survey;

/// Neighbouring elements of the tile that a thread takes together.
struct Run {
    /// Where in the tile the first is, down and across.
    start: [Index; 2],
    rows: Vec<Index>,
    /// False where the run is outside the matrix, and only repeats another of the same tile.
    exists: Reg,
}

/// Where a value's tile is between the two directions.
enum InTransit {
    Shared(Array),
    /// Each thread has its element of every run across.
    Registers(Vec<Reg>),
}

impl RowKernel<'_, '_> {
    /// `values` are those that pass through the tile.
    pub(super) fn transpose(&mut self, survey: &Survey, tile: SharedTile, values: &[Value], block: Index) {
        let [down, across] = [0, 1].map(|direction| self.runs(tile, block, direction));
        let computed = values
            .iter()
            .map(|&value| down.iter().flat_map(|run| &run.rows).map(|&row| self.e.element(value, row)).collect_vec());
        let in_transit =
            values.iter().zip(computed.collect_vec()).map(|(&value, computed)| match self.schedule.in_lockstep {
                true => InTransit::Registers(self.transposed_square(computed)),
                false => InTransit::Shared(self.store_going_down(tile, value, &down, computed)),
            });
        let in_transit = in_transit.collect_vec();
        self.e.b.barrier();

        let compute = |(number, run): (usize, Run)| {
            for (&value, in_transit) in values.iter().zip(&in_transit) {
                match in_transit {
                    InTransit::Registers(square) => _ = self.e.elements.insert((value, run.rows[0]), square[number]),
                    InTransit::Shared(array) => {
                        let place = self.place_in_shared_tile(tile, value, &run);
                        self.recall(value, &run.rows, *array, place);
                    }
                }
            }
            (self.rows, self.has_rows) = (run.rows, run.exists);
            self.narrow_outputs(survey)
        };
        let stores = across.into_iter().enumerate().map(compute).collect_vec();
        // An output may overwrite an input, whose edge the threads outside the matrix read too.
        if !tile.is_exact() {
            self.e.b.barrier();
        }
        stores.into_iter().flatten().for_each(|stores| self.e.flush(stores));
    }

    fn store_going_down(&mut self, tile: SharedTile, value: Value, runs: &[Run], computed: Vec<Reg>) -> Array {
        let element = self.e.graph.ty(value).element;
        let array = self.e.b.shared(ferrox_elementwise::storage(element), tile.length(element.bytes()) as u32);
        let starts = runs.iter().map(|run| self.place_in_shared_tile(tile, value, run));
        let places = starts.flat_map(|start| (0..tile.runs[0]).map(move |i| start.plus((i * tile.sides[1]) as i64)));
        let elements = places.zip(computed).collect();
        self.e.store_to(array, element, elements);
        array
    }

    /// Gives register `j` of thread `t` what register `t` of thread `j` had. Each step swaps one bit of the two
    /// numbers.
    fn transposed_square(&mut self, mut square: Vec<Reg>) -> Vec<Reg> {
        let (b, side) = (&mut self.e.b, square.len());
        for bit in (0..side.ilog2()).map(|power| 1 << power) {
            let thread = b.thread();
            let own_bit = b.binary_with(Binary::And, thread, bit as i64);
            let is_low = b.compare_with(Comparison::Eq, own_bit, 0);
            for low in (0..side).filter(|register| register & bit == 0) {
                let sent = b.select(is_low, square[low + bit], square[low]);
                let received = b.shuffle_xor(sent, bit as u32);
                square[low] = b.select(is_low, square[low], received);
                square[low + bit] = b.select(is_low, received, square[low + bit]);
            }
        }
        square
    }

    /// The thread's runs when neighbouring threads go down the tile (0) or across it (1).
    fn runs(&mut self, tile: SharedTile, block: Index, direction: usize) -> Vec<Run> {
        // Blocks that run together cover the shorter side, so that they touch fewer pages of memory.
        let [batches, down, across] = tile.grid(self.schedule.rows);
        let (batch, corner) = if down < across {
            let [batch, across, down] = self.e.unravel(block, [batches, across, down]);
            (batch, [down, across])
        } else {
            let [batch, down, across] = self.e.unravel(block, [batches, down, across]);
            (batch, [down, across])
        };
        let (threads, length) = (self.schedule.threads(), tile.runs[direction]);
        let run = |step: usize| {
            let number = self.slot.plus((step * threads) as i64);
            let [line, run] = self.e.unravel(number, [tile.sides[1 - direction], tile.sides[direction] / length]);
            let (mut start, mut exists, mut first) = ([line; 2], self.e.always, batch);
            start[direction] = self.e.indices.join(run, length, Index::constant(0));
            for (side, corner) in corner.into_iter().enumerate() {
                let (unit, in_tile) = if side == direction { (length, run) } else { (1, line) };
                let (index, size) =
                    (self.e.indices.join(corner, tile.sides[side] / unit, in_tile), tile.matrix[side] / unit);
                let (inside, holds) = self.clamped(index, size);
                first = self.e.indices.sum([(first, tile.matrix[side] as i64), (inside, unit as i64)]);
                exists = self.e.b.and(exists, holds);
            }
            let spacing = [tile.matrix[1], 1][direction];
            Run { start, rows: (0..length).map(|i| first.plus((i * spacing) as i64)).collect(), exists }
        };
        (0..tile.area() / (threads * length)).map(run).collect()
    }

    fn place_in_shared_tile(&mut self, tile: SharedTile, value: Value, run: &Run) -> Index {
        let ([down, across], padding) = (run.start, tile.padding(self.e.graph.ty(value).element.bytes()));
        let paddings = self.e.indices.div(down, tile.runs[0] as i64);
        self.e.indices.sum([(down, tile.sides[1] as i64), (paddings, padding as i64), (across, 1)])
    }
}
