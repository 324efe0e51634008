//! How threads fill a [`SharedTile`]. They write it in *pieces*: 16 aligned bytes of one row.

use ferrox_kernel_ir::{Address, Binary, Builder, MmaInput, PANEL_WORDS, Reg, SharedTile};
use ferrox_kernel_ir::{Type, VECTOR_BYTES};
use itertools::{Itertools, izip};

use crate::registers::pack_within_k;
use crate::{divide, offset};

pub(crate) const PIECE_WORDS: usize = VECTOR_BYTES / 4;
pub(crate) const PANEL_PIECES: usize = PANEL_WORDS / PIECE_WORDS;
/// The swizzle repeats after this many rows.
pub(crate) const SWIZZLED_ROWS: usize = 8;

/// Where the pieces lie that one thread fills.
pub(crate) struct Pieces(Vec<Address>);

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

/// Stores the [fragments](crate::RegisterTile::fragments) of a thread's two rows, of which the first is `row`, to a tile
/// in a 16-bit format. No two threads of a warp meet in a bank.
pub fn store_fragments(b: &mut Builder, tile: SharedTile, row: Reg, fragments: &[Reg]) {
    let (thread, phase) = (b.thread(), divide(b, row, SWIZZLED_ROWS).1);
    let word = divide(b, thread, PIECE_WORDS).1;
    let first = offset(b, tile.start.index, &[(row, PANEL_WORDS), (phase, PIECE_WORDS), (word, 1)]);
    for (position, &fragment) in fragments.iter().enumerate() {
        let (below, piece) = (position % 2 * SWIZZLED_ROWS, position / 2);
        let index = b.binary_with(Binary::Xor, first, (piece % PANEL_PIECES * PIECE_WORDS) as i64);
        let distance = tile.position(below, piece / PANEL_PIECES * PANEL_WORDS) as i32;
        b.store(Address { index, offset: tile.start.offset + distance, ..tile.start }, &[fragment]);
    }
}
