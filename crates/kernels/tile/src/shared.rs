//! How threads fill a [`SharedTile`]. They write it in *pieces*: 16 aligned bytes of one row.

use ferrox_kernel_ir::{Address, Binary, Builder, Comparison, MmaInput, PANEL_WORDS, Reg, SharedTile};
use ferrox_kernel_ir::{Type, VECTOR_BYTES};
use itertools::{Itertools, izip};

use crate::registers::pack_within_k;
use crate::{Coordinate, Digit, Layout, divide, offset};

const PIECE_WORDS: usize = VECTOR_BYTES / 4;
pub(crate) const PANEL_PIECES: usize = PANEL_WORDS / PIECE_WORDS;
/// The swizzle repeats after this many rows.
pub(crate) const SWIZZLED_ROWS: usize = 8;

/// Where the pieces lie that one thread fills.
pub(crate) struct Pieces(Vec<Address>);

/// A matrix of words in global memory. Its rows must be contiguous and aligned to pieces, unless it has only one.
#[derive(Clone, Copy)]
pub struct StridedMatrix {
    pub start: Address,
    pub shape: [usize; 2],
    pub strides: [usize; 2],
}

impl Pieces {
    /// The pieces at `offsets` from one whose place is given. An offset is in rows and in words, which must make whole
    /// panels. This is [`SharedTile::position`], computed at run time.
    pub fn new(b: &mut Builder, tile: SharedTile, [panel, row, piece]: [Reg; 3], offsets: &[[usize; 2]]) -> Self {
        let address = |&[below, words]: &[usize; 2]| {
            let row = b.binary_with(Binary::Add, row, (below % SWIZZLED_ROWS) as i64);
            let (phase, zero) = (divide(b, row, SWIZZLED_ROWS).1, b.int(Type::I32, 0));
            let moves = [(panel, tile.height * PANEL_WORDS), (row, PANEL_WORDS), (b.xor(piece, phase), PIECE_WORDS)];
            let (inside, distance) =
                (offset(b, zero, &moves), tile.position(below - below % SWIZZLED_ROWS, words) as i32);
            Address { index: b.add(tile.start.index, inside), offset: tile.start.offset + distance, ..tile.start }
        };
        Self(offsets.iter().map(address).collect())
    }

    /// Starts to copy each piece from global memory. One that does not exist becomes zeros.
    pub fn copy(self, b: &mut Builder, sources: Vec<Address>, exist: Vec<Reg>) {
        izip!(self.0, sources, exist).for_each(|(to, from, exists)| b.start_copy(to, from, PIECE_WORDS, exists));
    }

    /// Stores the elements of one piece after another, as [`pack_within_k`] takes them.
    pub fn store(self, b: &mut Builder, format: MmaInput, elements: &[(Reg, Reg)]) {
        let words = elements.chunks(format.per_fragment()).map(|word| pack_within_k(b, format, word)).collect_vec();
        self.0.into_iter().zip(words.chunks(PIECE_WORDS)).for_each(|(to, words)| b.store(to, words));
    }
}

impl StridedMatrix {
    /// Makes the whole block start to copy the part that begins at `first`, to a tile whose rows have `words`. What
    /// the matrix lacks becomes zeros, and so does everything unless `is_read` holds.
    pub fn copy(&self, b: &mut Builder, first: [Coordinate; 2], (tile, words): (SharedTile, usize), is_read: Reg) {
        let rows = b.threads() / PANEL_PIECES;
        let layout = Layout {
            threads: vec![Digit::columns(PANEL_PIECES, PIECE_WORDS), Digit::rows(rows, 1)],
            registers: vec![Digit::columns(words / PANEL_WORDS, PANEL_WORDS), Digit::rows(tile.height / rows, rows)],
        };
        let (own, offsets) = (layout.corner(b), layout.offsets());
        let place = [b.int(Type::I32, 0), own[0].register(b), own[1].in_units_of(b, PIECE_WORDS)];
        let pieces = Pieces::new(b, tile, place, &offsets);
        let (sources, exist) = self.locate(b, [own, first], &offsets, is_read);
        pieces.copy(b, sources, exist);
    }

    /// The same for `words` of a matrix that has one row. Each thread takes one word, so they need no alignment.
    pub(crate) fn copy_row(
        &self,
        b: &mut Builder,
        first: [Coordinate; 2],
        (to, words): (Address, usize),
        is_read: Reg,
    ) {
        let thread = b.thread();
        let own = [Coordinate::zero(b), Coordinate::new(thread, words, 1)];
        let (sources, exist) = self.locate(b, [own, first], &[[0; 2]], is_read);
        let to = Address { index: b.add(to.index, thread), ..to };
        let has_word = b.compare_with(Comparison::Lt, thread, words as i64);
        b.when(has_word, |b| b.start_copy(to, sources[0], 1, exist[0]));
    }

    /// The address of the word at each offset from the sum of `places`, and whether it is to be read. The place that
    /// changes in a loop comes last, so that the rest of the sum can be hoisted.
    fn locate(
        &self,
        b: &mut Builder,
        places: [[Coordinate; 2]; 2],
        offsets: &[[usize; 2]],
        is_read: Reg,
    ) -> (Vec<Address>, Vec<Reg>) {
        let moves = places.iter().flat_map(|place| place.iter().zip(self.strides));
        let moves = moves.map(|(coordinate, stride)| (coordinate.register(b), stride)).collect_vec();
        let index = offset(b, self.start.index, &moves);
        let corner = [0, 1].map(|axis| places[0][axis].plus(b, places[1][axis]));
        let locate = |offset: &[usize; 2]| {
            let exists = (0..2).fold(is_read, |exists, axis| {
                let is_inside = corner[axis].is_below(b, offset[axis], self.shape[axis]);
                b.and(exists, is_inside)
            });
            let distance = (offset[0] * self.strides[0] + offset[1] * self.strides[1]) as i32;
            (Address { index, offset: self.start.offset + distance, ..self.start }, exists)
        };
        offsets.iter().map(locate).unzip()
    }
}
