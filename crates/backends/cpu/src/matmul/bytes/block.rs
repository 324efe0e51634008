//! One thread's block of an 8-bit matmul, written once for all instruction sets.
//!
//! A *word* is four neighbouring elements along K, which one lane of a dot instruction multiplies and sums. Both
//! operands are packed into words, a slab of K at a time, and stay 8-bit throughout.
//!
//! An instruction fixes whether each of its operands is signed. An operand of the other kind is packed with its top
//! bits flipped, which shifts it by 128. If the true elements are `a + α` and `b + β`, the missing terms are added back:
//!
//! ```text
//! Σ (a + α)(b + β)  =  Σ ab  +  α Σ b  +  β Σ (a + α)
//! ```
//!
//! The second is one number for each column, and the third one for each row.

use std::slice;

use super::instructions::Words;

/// Every tile's height divides the first, and its width the second.
pub const TALLEST_TILE: usize = 12;
pub const WIDEST_TILE: usize = 64;
/// A packed slab of the right operand takes 256 KiB, as the narrower of the floats' slabs does.
pub const MOST_COLUMNS: usize = 256;
const SLAB_K: usize = 1024;
/// How many rows of the left operand are packed at a time.
const PACKED_ROWS: usize = 4 * TALLEST_TILE;
/// The words in a cache line.
const LINE_WORDS: usize = 16;
/// Room for both operands, and to align them.
pub const SCRATCH_WORDS: usize = (MOST_COLUMNS + PACKED_ROWS) * SLAB_K / 4 + LINE_WORDS;

/// Rows of the left operand, or columns of the right one. Either `apart` or `step` is 1.
#[derive(Clone, Copy)]
pub struct Lines {
    pub start: *const u8,
    pub count: usize,
    pub apart: usize,
    /// From one index of K to the next.
    pub step: usize,
    pub are_signed: bool,
}

pub struct Block {
    pub lhs: Lines,
    /// At most [`MOST_COLUMNS`].
    pub rhs: Lines,
    pub k: usize,
    pub result: *mut u32,
    /// Between rows, and between columns.
    pub result_strides: [usize; 2],
}

/// Packed rows of the left operand, and packed columns of the right one.
struct Tile<const HEIGHT: usize> {
    lhs: [*const u32; HEIGHT],
    lhs_step: usize,
    rhs: *const u32,
    rhs_step: usize,
    words: usize,
}

/// Fills the block's results, by tiles of `HEIGHT` rows of `VECTORS` vectors.
///
/// # Safety
///
/// It is inlined into a function that has `V`'s instructions. The block lies within its arrays, and no one else uses
/// its results. `scratch` has [`SCRATCH_WORDS`].
#[inline(always)]
pub unsafe fn compute<V: Words, const HEIGHT: usize, const VECTORS: usize>(block: &Block, scratch: &mut [u32]) {
    let (&Block { lhs, rhs, result_strides: strides, .. }, width) = (block, VECTORS * V::LANES);
    let [alpha, beta] = [shift(lhs.are_signed, V::LHS_IS_SIGNED), shift(rhs.are_signed, true)];
    let aligned = scratch.as_ptr().align_offset(4 * LINE_WORDS);
    let (packed_rhs, packed_lhs) = scratch[aligned..].split_at_mut(MOST_COLUMNS * SLAB_K / 4);
    // The left operand is only broadcast, so it keeps the order that it has.
    let lhs_width = if lhs.step == 1 { 1 } else { PACKED_ROWS };
    for first_k in (0..block.k).step_by(SLAB_K) {
        let k = SLAB_K.min(block.k - first_k);
        let (words, mut column_terms) = (k.div_ceil(4), [0; MOST_COLUMNS]);
        let lhs_apart = if lhs.step == 1 { words } else { 1 };
        // SAFETY: the caller vouches for the instructions and the block. Every tile reads whole packed panels, and
        // writes only the results that the block has.
        unsafe {
            pack(rhs.from(0, first_k), k, beta != 0, width, packed_rhs);
            if alpha != 0 {
                for (panel, terms) in column_terms[..rhs.count].chunks_mut(width).enumerate() {
                    let rhs = packed_rhs.as_ptr().add(panel * words * width);
                    let ones = Tile { lhs: [&raw const ONES], lhs_step: 0, rhs, rhs_step: width, words };
                    let [sums] = ones.sums::<V, VECTORS>();
                    terms.iter_mut().zip(lanes(&sums)).for_each(|(term, sum)| *term = sum.wrapping_mul(alpha));
                }
            }
            for first_row in (0..lhs.count).step_by(PACKED_ROWS) {
                let rows = Lines { count: PACKED_ROWS.min(lhs.count - first_row), ..lhs.from(first_row, first_k) };
                pack(rows, k, alpha != 0, lhs_width, packed_lhs);
                let row_terms =
                    if beta == 0 { [0; PACKED_ROWS] } else { rows.sums(k).map(|sum| sum.wrapping_mul(beta)) };
                for top in (0..rows.count).step_by(HEIGHT) {
                    let mut left = 0;
                    while left < rhs.count {
                        let tile = Tile::<HEIGHT> {
                            lhs: std::array::from_fn(|row| packed_lhs.as_ptr().add((top + row) * lhs_apart)),
                            lhs_step: lhs_width,
                            rhs: packed_rhs.as_ptr().add(left / width * words * width + left % width),
                            rhs_step: width,
                            words,
                        };
                        let place = Place {
                            start: block.result.add((first_row + top) * strides[0] + left * strides[1]),
                            strides,
                            row_terms: &row_terms[top..rows.count],
                            column_terms: &column_terms[left..rhs.count],
                            accumulates: first_k > 0,
                        };
                        // The last few columns take one vector at a time.
                        left += match rhs.count - left > width - V::LANES {
                            true => place.deliver(&tile.sums::<V, VECTORS>()),
                            false => place.deliver(&tile.sums::<V, 1>()),
                        };
                    }
                }
            }
        }
    }
}

static ONES: u32 = 0x0101_0101;

/// What must be added to a packed element to give the true one.
fn shift(is_signed: bool, is_taken_as_signed: bool) -> u32 {
    (128 * (i32::from(is_taken_as_signed) - i32::from(is_signed))).cast_unsigned()
}

#[inline(always)]
fn lanes<V: Words>(vectors: &[V]) -> &[u32] {
    // SAFETY: a vector is nothing but its lanes.
    unsafe { slice::from_raw_parts(vectors.as_ptr().cast(), vectors.len() * V::LANES) }
}

impl Lines {
    #[inline(always)]
    fn from(self, line: usize, k: usize) -> Self {
        Self { start: self.start.wrapping_add(line * self.apart + k * self.step), ..self }
    }

    /// The sum of the first `k` elements of each line.
    #[inline(always)]
    unsafe fn sums(self, k: usize) -> [u32; PACKED_ROWS] {
        let flip = if self.are_signed { 0x80 } else { 0 };
        let mut sums = [shift(self.are_signed, false).wrapping_mul(k as u32); PACKED_ROWS];
        let add = |sum: u32, byte: &u8| sum.wrapping_add(u32::from(byte ^ flip));
        // SAFETY: the caller vouches for the lines.
        unsafe {
            if self.step == 1 {
                for (line, sum) in sums[..self.count].iter_mut().enumerate() {
                    *sum = slice::from_raw_parts(self.from(line, 0).start, k).iter().fold(*sum, add);
                }
            } else {
                for at in 0..k {
                    let bytes = slice::from_raw_parts(self.from(0, at).start, self.count);
                    sums.iter_mut().zip(bytes).for_each(|(sum, byte)| *sum = add(*sum, byte));
                }
            }
        }
        sums
    }
}

/// Packs the first `k` elements of each line as `[panel][word][line]`, with `width` lines in a panel. The last word is
/// filled up with zeros, and the last panel with whatever was there.
#[inline(always)]
unsafe fn pack(lines: Lines, k: usize, flips: bool, width: usize, packed: &mut [u32]) {
    let (words, flip) = (k.div_ceil(4), if flips { 0x8080_8080 } else { 0 });
    let mask = |word: usize| u32::MAX >> (8 * (4 * word + 4).saturating_sub(k));
    if lines.step != 1 {
        for word in 0..words {
            // SAFETY: the caller vouches for the lines, which are neighbours.
            let row = |at: usize| unsafe { slice::from_raw_parts(lines.from(0, at.min(k - 1)).start, lines.count) };
            let (rows, mask) = ([row(4 * word), row(4 * word + 1), row(4 * word + 2), row(4 * word + 3)], mask(word));
            for first in (0..lines.count).step_by(width) {
                let count = width.min(lines.count - first);
                let (to, [a, b, c, d]) = (&mut packed[first * words + word * width..][..count], rows);
                let [a, b, c, d] =
                    [&a[first..][..count], &b[first..][..count], &c[first..][..count], &d[first..][..count]];
                for line in 0..count {
                    let [a, b, c, d] = [a[line] as u32, b[line] as u32, c[line] as u32, d[line] as u32];
                    to[line] = ((a | b << 8 | c << 16 | d << 24) ^ flip) & mask;
                }
            }
        }
        return;
    }
    // A transposition takes a cache line of each line at a time, so that what it writes stays in the cache.
    let stretch = if width == 1 { words } else { LINE_WORDS };
    for (panel, first) in (0..lines.count).step_by(width).enumerate() {
        for first_word in (0..words).step_by(stretch) {
            let length = (k - 4 * first_word).min(4 * stretch);
            for line in 0..width.min(lines.count - first) {
                // SAFETY: the caller vouches for the lines.
                let bytes = unsafe { slice::from_raw_parts(lines.from(first + line, 4 * first_word).start, length) };
                let ((whole, rest), to) =
                    (bytes.as_chunks::<4>(), &mut packed[(panel * words + first_word) * width + line..]);
                let word = |bytes: &[u8; 4]| u32::from_le_bytes(*bytes) ^ flip;
                if width == 1 {
                    to.iter_mut().zip(whole).for_each(|(to, bytes)| *to = word(bytes));
                } else {
                    whole.iter().enumerate().for_each(|(at, bytes)| to[at * width] = word(bytes));
                }
                if !rest.is_empty() {
                    to[whole.len() * width] = word(&std::array::from_fn(|at| rest[at % rest.len()])) & mask(words - 1);
                }
            }
        }
    }
}

impl<const HEIGHT: usize> Tile<HEIGHT> {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "counted loops unroll, and so keep the arrays in registers")]
    unsafe fn sums<V: Words, const VECTORS: usize>(&self) -> [[V; VECTORS]; HEIGHT] {
        // SAFETY: the caller has found the instructions, and vouches for every address that the tile describes.
        unsafe {
            let mut sums = [[V::splat(0); VECTORS]; HEIGHT];
            for word in 0..self.words {
                let mut columns = [V::splat(0); VECTORS];
                for vector in 0..VECTORS {
                    columns[vector] = self.rhs.add(word * self.rhs_step).cast::<V>().add(vector).read_unaligned();
                }
                for row in 0..HEIGHT {
                    let lhs = V::splat(*self.lhs[row].add(word * self.lhs_step));
                    for vector in 0..VECTORS {
                        sums[row][vector] = sums[row][vector].dot_add(lhs, columns[vector]);
                    }
                }
            }
            sums
        }
    }
}

/// The results from a tile's corner to the end of the packed rows and columns, with a term for each of those.
struct Place<'a> {
    start: *mut u32,
    strides: [usize; 2],
    row_terms: &'a [u32],
    column_terms: &'a [u32],
    accumulates: bool,
}

impl Place<'_> {
    /// Gives how many columns it has written.
    #[inline(always)]
    unsafe fn deliver<V: Words, const VECTORS: usize>(&self, sums: &[[V; VECTORS]]) -> usize {
        let columns = self.column_terms.len().min(VECTORS * V::LANES);
        for (row, (sums, &row_term)) in sums.iter().zip(self.row_terms).enumerate() {
            let start = self.start.wrapping_add(row * self.strides[0]);
            let terms = lanes(sums).iter().zip(self.column_terms);
            let write = |(result, (sum, &column_term)): (&mut u32, (&u32, &u32))| {
                let sum = sum.wrapping_add(row_term).wrapping_add(column_term);
                *result = if self.accumulates { result.wrapping_add(sum) } else { sum };
            };
            // SAFETY: the caller vouches for the results.
            unsafe {
                match self.strides[1] {
                    1 => slice::from_raw_parts_mut(start, columns).iter_mut().zip(terms).for_each(write),
                    step => (0..columns).map(|column| &mut *start.add(column * step)).zip(terms).for_each(write),
                }
            }
        }
        columns
    }
}
