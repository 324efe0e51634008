//! What threads need in order to fill a [`SharedTile`]. They write it in *pieces*: 16 aligned bytes of one row.

use ferrox_kernel_ir::{Address, Binary, Builder, MmaInput, PANEL_WORDS, Reg, SharedTile, Type, VECTOR_BYTES, WARP};

use crate::{divide, offset};

pub(crate) const PIECE_WORDS: usize = VECTOR_BYTES / 4;
pub(crate) const PANEL_PIECES: usize = PANEL_WORDS / PIECE_WORDS;
/// The swizzle repeats after this many rows.
const SWIZZLED_ROWS: usize = 8;

/// Where a piece lies, which is `below` rows under `row`. This is [`SharedTile::position`], computed at run time.
pub fn piece_address(b: &mut Builder, tile: SharedTile, (row, below): (Reg, usize), piece: Reg) -> Address {
    let row = b.binary_with(Binary::Add, row, (below % SWIZZLED_ROWS) as i64);
    let ((panel, piece), phase) = (divide(b, piece, PANEL_PIECES), divide(b, row, SWIZZLED_ROWS).1);
    let (swizzled, zero) = (b.xor(piece, phase), b.int(Type::I32, 0));
    let inside = offset(b, zero, &[(panel, tile.height * PANEL_WORDS), (row, PANEL_WORDS), (swizzled, PIECE_WORDS)]);
    let offset = tile.start.offset + tile.position(below - below % SWIZZLED_ROWS, 0) as i32;
    Address { array: tile.start.array, index: b.add(tile.start.index, inside), offset }
}

/// The word that holds as many `values` as a fragment does. They are F32 for TF32 and bf16, and otherwise encodings.
pub fn pack(b: &mut Builder, format: MmaInput, values: &[Reg]) -> Reg {
    if format.bytes() > 1 {
        return b.fragment(format, values);
    }
    let zero = b.int(Type::I32, 0);
    values.iter().zip(0..).fold(zero, |word, (&value, position)| {
        let byte = b.binary_with(Binary::And, value, 0xff);
        let moved = b.binary_with(Binary::ShiftLeft, byte, 8 * position);
        b.or(word, moved)
    })
}

/// The index of the thread's warp in its block.
///
/// The shuffle tells the assembler that a warp's threads agree, so that what follows from it stays in uniform registers.
pub fn warp_index(b: &mut Builder) -> Reg {
    let (thread, first) = (b.thread(), b.int(Type::I32, 0));
    let warp = divide(b, thread, WARP).0;
    b.shuffle_from(warp, first)
}
