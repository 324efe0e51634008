//! Stores a block's results, in the layouts that [`Attention::output_type`](ferrox_ir::Attention::output_type) gives.

use ferrox_ir::{AttentionPart, row_major_strides};
use ferrox_kernel_ir::{Address, Binary, Comparison, Reg, Type};
use ferrox_tile::{RegisterTile, offset};
use itertools::{Itertools, izip};

use crate::block::Block;

/// Where a thread's part of a tile lies in a matrix.
pub struct Place {
    /// Its two rows, and how many the matrix has.
    pub rows: [Reg; 2],
    pub length: usize,
    /// The tile's first column, and how many of its columns the matrix has.
    pub first_column: Reg,
    pub columns: usize,
}

impl Block<'_> {
    /// Stores a tile of the block's rows, times a factor for each of the thread's two.
    pub fn store_rows(&mut self, result: usize, tile: &RegisterTile, factors: [Reg; 2]) {
        let (op, zero) = (self.op, self.int(0));
        let (first_column, columns) = match op.outputs[result].part.summed() {
            Some(matrix) => (zero, op.features(matrix)),
            None => (offset(&mut self.b, zero, &[(self.segment, op.tiling.tile[1])]), op.tiling.tile[1]),
        };
        let place = Place { rows: self.rows, length: op.rows_and_columns()[0], first_column, columns };
        self.store_tile(result, tile, factors, &place);
    }

    pub fn store_tile(&mut self, result: usize, tile: &RegisterTile, factors: [Reg; 2], place: &Place) {
        let (op, output, array) = (self.op, &self.op.outputs[result], self.results[result]);
        let (packing, segment) =
            (4 / output.element.bytes(), if op.is_across(output) { self.int(0) } else { self.segment });
        let strides = row_major_strides(&op.output_type(output).dims);
        let scaled = tile.map(|sum, at| self.b.mul(sum, factors[at.row]));
        for (own, row) in place.rows.into_iter().enumerate() {
            let mut indices = vec![self.run, row];
            if !matches!(output.part, AttentionPart::RunSums(_)) {
                indices = output.index(segment, &self.coordinates(), row).collect();
            }
            let b = &mut self.b;
            let vectors = scaled.row_vectors(b, (own, place.columns), (packing > 1).then_some(self.format));
            let exists = b.compare_with(Comparison::Lt, row, place.length as i64);
            b.when(exists, |b| {
                let wide = izip!(indices, &strides)
                    .map(|(index, stride)| (b.convert(index, Type::I64, true), stride / packing));
                let moves = wide.collect_vec();
                for (lane, distance, values) in vectors {
                    let first = b.binary_with(Binary::ShiftRightUnsigned, place.first_column, packing.ilog2().into());
                    let first = b.add(first, lane);
                    let first = b.convert(first, Type::I64, true);
                    let index = offset(b, first, &moves);
                    b.store(Address { array, index, offset: distance as i32 }, &values);
                }
            });
        }
    }

    /// Stores a number for each of the thread's rows, on which the four threads of a row agree.
    pub fn store_numbers(&mut self, result: usize, numbers: [Reg; 2]) {
        let (length, array) = (self.op.rows_and_columns()[0], self.results[result]);
        let (b, moves) = (&mut self.b, [(self.segment, self.op.heads() * length), (self.head, length)]);
        let is_first = self.first_column.is_below(b, 0, 1);
        for (row, number) in izip!(self.rows, numbers) {
            let exists = b.compare_with(Comparison::Lt, row, length as i64);
            let (stores, index) = (b.and(exists, is_first), offset(b, row, &moves));
            b.when(stores, |b| b.store(Address { array, index, offset: 0 }, &[number]));
        }
    }
}
