//! Asynchronous copies from a matrix in global memory to tiles in shared memory.

use ferrox_kernel_ir::{Address, Array, BarrierObject, Binary, Builder, Comparison, MmaInput, ORIGIN_BYTES};
use ferrox_kernel_ir::{PANEL_WORDS, Reg, SharedTile, TensorCopy, TensorMap, Type, WarpStatement};

use crate::shared::{PANEL_PIECES, PIECE_WORDS, Pieces};
use crate::{Digit, Layout};

/// A matrix whose rows are dense, and whole [vectors](ORIGIN_BYTES).
#[derive(Clone, Copy)]
pub struct StridedMatrix {
    /// A buffer of I32s, and where in it the matrix starts, in vectors.
    pub buffer: Array,
    pub origin: Reg,
    pub format: MmaInput,
    pub shape: [usize; 2],
    pub row_bytes: usize,
}

#[derive(Clone, Copy)]
pub enum Copier {
    /// One warp starts the TMA, which gives its bytes to this barrier object.
    Tensor(BarrierObject),
    /// This many neighbouring threads each copy some pieces. A tile must have at least a row for every eight.
    Threads(usize),
}

impl StridedMatrix {
    /// Starts to copy the part that begins at the row and the column `first` to `rows` rows of `tile`, which have
    /// `words` each. What the matrix lacks, on any side, becomes zeros.
    pub fn copy(&self, b: &mut Builder, copier: Copier, first: [Reg; 2], tile: SharedTile, shape: [usize; 2]) {
        match copier {
            Copier::Tensor(barrier) => self.copy_boxes(b, barrier, first, tile, shape),
            Copier::Threads(threads) => self.copy_pieces(b, threads, first, tile, shape),
        }
    }

    fn copy_boxes(
        &self,
        b: &mut Builder,
        barrier: BarrierObject,
        [row, column]: [Reg; 2],
        tile: SharedTile,
        [rows, words]: [usize; 2],
    ) {
        let (&Self { origin, format, shape, .. }, Array::Global(buffer)) = (self, self.buffer) else {
            unreachable!("a strided matrix is in global memory")
        };
        let ([height, width], row_bytes) = (shape.map(|size| size as u32), self.row_bytes as u64);
        let map =
            b.tensor_map(TensorMap { buffer, format, rows: height, columns: width, row_bytes, box_rows: rows as u32 });
        for word in (0..words).step_by(PANEL_WORDS) {
            let column = b.binary_with(Binary::Add, column, (word * format.per_fragment()) as i64);
            let to = Address { offset: tile.start.offset + tile.position(0, word) as i32, ..tile.start };
            b.warp(WarpStatement::CopyTensor(TensorCopy { map, origin, row, column, to, barrier, multicasts: false }));
        }
    }

    fn copy_pieces(
        &self,
        b: &mut Builder,
        threads: usize,
        first: [Reg; 2],
        tile: SharedTile,
        [rows, words]: [usize; 2],
    ) {
        let (together, packing, thread) = (threads / PANEL_PIECES, self.format.per_fragment(), b.thread());
        let layout = Layout {
            threads: vec![Digit::columns(PANEL_PIECES, PIECE_WORDS), Digit::rows(together, 1)],
            registers: vec![Digit::columns(words / PANEL_WORDS, PANEL_WORDS), Digit::rows(rows / together, together)],
        };
        let (own, offsets) = (Digit::place(b, &layout.threads, thread), layout.offsets());
        let place = [b.int(Type::I32, 0), own[0].register(b), own[1].in_units_of(b, PIECE_WORDS)];
        let pieces = Pieces::new(b, tile, place, &offsets);

        // From here on, columns are counted in words.
        let (first_word, own_word) =
            (b.binary_with(Binary::ShiftRight, first[1], packing.ilog2().into()), own[1].register(b));
        let corner = [b.add(first[0], place[1]), b.add(first_word, own_word)];
        let (shape, stride) = ([self.shape[0], self.shape[1] / packing], self.row_bytes / 4);
        let moves = [(self.origin, ORIGIN_BYTES / 4), (corner[0], stride), (corner[1], 1)];
        let (moves, zero) =
            (moves.map(|(index, stride)| (b.convert(index, Type::I64, true), stride)), b.int(Type::I64, 0));
        let index = crate::offset(b, zero, &moves);
        let locate = |offset: &[usize; 2]| {
            let [has_row, has_word] = [0, 1].map(|axis| {
                let position = b.binary_with(Binary::Add, corner[axis], offset[axis] as i64);
                b.compare_with(Comparison::LtUnsigned, position, shape[axis] as i64)
            });
            (
                Address { array: self.buffer, index, offset: (offset[0] * stride + offset[1]) as i32 },
                b.and(has_row, has_word),
            )
        };
        let (sources, exist) = offsets.iter().map(locate).unzip();
        pieces.copy(b, sources, exist);
    }
}
