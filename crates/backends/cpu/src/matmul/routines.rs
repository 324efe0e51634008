//! The inner loops of a product, written once for all vectors: a tile of sums in registers, dot products, and
//! two ways to pack.

use super::vector::{Element, Load, Vector, prefetch};
use super::walk::Run;

/// Of a tile. With four vectors in each its sums take 24 of 32 registers, and with two 12 of 16.
pub const ROWS: usize = 6;
pub const DOT_ROWS: usize = 4;
pub const MOST_LANES: usize = 16;

pub struct Routines<E: Element> {
    pub lanes: usize,
    /// The columns of a whole tile.
    pub width: usize,
    pub multiply: unsafe fn(&MicroTile<E::Sum>),
    /// For a right operand that is not packed, and so has elements of type `E`.
    pub multiply_unpacked: unsafe fn(&MicroTile<E::Sum>),
    pub dot: unsafe fn(&Dots<E>),
    pub copy: unsafe fn(&Packing<E>, &[Piece]),
    pub transpose: unsafe fn(&Packing<E>, &[Run]),
}

pub struct MicroTile<'a, T> {
    pub rows: usize,
    pub vectors: usize,
    /// Beyond `rows`, these repeat a valid row.
    pub lhs: [*const T; ROWS],
    /// Where the depth lies in each of those, with `lhs_step` between the elements of a run.
    pub runs: &'a [Run],
    pub lhs_step: isize,
    pub rhs: *const u8,
    /// In bytes.
    pub rhs_step: isize,
    pub result: [*mut T; ROWS],
    pub accumulates: bool,
}

/// The products of a few dense rows with each of many lines, which lie along the depth.
pub struct Dots<'a, E: Element> {
    pub rows: usize,
    /// Beyond `rows`, these repeat a valid row.
    pub lhs: [*const E::Sum; DOT_ROWS],
    pub rhs: *const E,
    pub lines: &'a [isize],
    pub runs: &'a [Run],
    pub result: [*mut E::Sum; DOT_ROWS],
    pub accumulates: bool,
}

/// Lines of an operand on their way to scratch memory. They move in whole vectors, in order, so that what one writes
/// beyond its end is overwritten by the next, or falls in a margin.
pub struct Packing<'a, E: Element> {
    pub source: *const E,
    pub end: *const E,
    pub lines: &'a [isize],
    pub destination: *mut E::Sum,
    /// Between the destination's rows.
    pub stride: usize,
}

/// A part of each line, and where in the destination that of the first goes.
pub struct Piece {
    pub run: Run,
    pub place: usize,
}

impl<E: Element> Routines<E> {
    pub const fn new<V: Vector<Lane = E::Sum> + Load<E> + Load<E::Sum>>() -> Self {
        Self {
            lanes: V::LANES,
            width: V::REGISTERS / 8 * V::LANES,
            multiply: multiply::<V, E::Sum>,
            multiply_unpacked: multiply::<V, E>,
            dot: dot::<V, E>,
            copy: copy::<V, E>,
            transpose: transpose::<V, E>,
        }
    }
}

unsafe fn multiply<V: Load<<V as Vector>::Lane> + Load<E>, E>(tile: &MicroTile<V::Lane>) {
    // SAFETY: the caller's promises are passed on.
    unsafe {
        match tile.vectors {
            1 => with_vectors::<V, E, 1>(tile),
            3 if const { V::REGISTERS == 32 } => with_vectors::<V, E, 3>(tile),
            4 if const { V::REGISTERS == 32 } => with_vectors::<V, E, 4>(tile),
            _ => with_vectors::<V, E, 2>(tile),
        }
    }
}

unsafe fn with_vectors<V: Load<<V as Vector>::Lane> + Load<E>, E, const VECTORS: usize>(tile: &MicroTile<V::Lane>) {
    // SAFETY: the caller's promises are passed on.
    unsafe {
        match tile.rows {
            1 => V::enabled(
                #[inline(always)]
                || sum::<V, E, 1, VECTORS>(tile),
            ),
            2 => V::enabled(
                #[inline(always)]
                || sum::<V, E, 2, VECTORS>(tile),
            ),
            3 | 4 => V::enabled(
                #[inline(always)]
                || sum::<V, E, 4, VECTORS>(tile),
            ),
            _ => V::enabled(
                #[inline(always)]
                || sum::<V, E, ROWS, VECTORS>(tile),
            ),
        }
    }
}

/// Each sum takes its products in order, so it is the same in a tile of any size.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "counted loops unroll, and so keep the arrays in registers")]
unsafe fn sum<V: Load<<V as Vector>::Lane> + Load<E>, E, const HEIGHT: usize, const VECTORS: usize>(
    tile: &MicroTile<V::Lane>,
) {
    // SAFETY: the caller has found the instructions, and vouches for every address that the tile describes.
    unsafe {
        let zero = V::splat(V::Lane::default());
        let (mut sums, mut rhs) = ([[zero; VECTORS]; HEIGHT], tile.rhs.cast::<E>());
        for row in 0..HEIGHT {
            for vector in 0..VECTORS {
                prefetch(tile.result[row].add(vector * V::LANES));
            }
        }
        for run in tile.runs {
            let mut offset = run.offset;
            for _ in 0..run.length {
                let mut factors = [zero; VECTORS];
                for vector in 0..VECTORS {
                    factors[vector] = V::load(rhs.add(vector * V::LANES));
                }
                for row in 0..HEIGHT {
                    let element = V::splat(*tile.lhs[row].offset(offset));
                    for vector in 0..VECTORS {
                        sums[row][vector] = element.mul_add(factors[vector], sums[row][vector]);
                    }
                }
                (offset, rhs) = (offset + tile.lhs_step, rhs.wrapping_byte_offset(tile.rhs_step));
            }
        }
        let (rows, result, accumulates) = (tile.rows, tile.result, tile.accumulates);
        for row in 0..HEIGHT {
            if row < rows {
                for vector in 0..VECTORS {
                    let (place, sum) = (result[row].add(vector * V::LANES), sums[row][vector]);
                    place.cast::<V>().write_unaligned(if accumulates {
                        V::load(place.cast_const()).add(sum)
                    } else {
                        sum
                    });
                }
            }
        }
    }
}

unsafe fn dot<V: Vector<Lane = E::Sum> + Load<E> + Load<E::Sum>, E: Element>(dots: &Dots<E>) {
    // SAFETY: the caller's promises are passed on.
    unsafe {
        match dots.rows {
            1 => V::enabled(
                #[inline(always)]
                || sum_along::<V, E, 1>(dots),
            ),
            _ => V::enabled(
                #[inline(always)]
                || sum_along::<V, E, DOT_ROWS>(dots),
            ),
        }
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "counted loops unroll, and so keep the arrays in registers")]
unsafe fn sum_along<V: Vector<Lane = E::Sum> + Load<E> + Load<E::Sum>, E: Element, const HEIGHT: usize>(
    dots: &Dots<E>,
) {
    const LINES: usize = 3;
    // SAFETY: the caller has found the instructions, and vouches for every address that `dots` describes.
    unsafe {
        for (group, lines) in dots.lines.chunks(LINES).enumerate() {
            let starts: [_; LINES] = std::array::from_fn(|line| dots.rhs.offset(lines[line.min(lines.len() - 1)]));
            let mut sums = [[V::splat(E::Sum::default()); LINES]; HEIGHT];
            let (mut tails, mut depth) = ([[E::Sum::default(); LINES]; HEIGHT], 0);
            for run in dots.runs {
                let whole = run.length / V::LANES;
                for done in (0..whole).map(|vector| vector * V::LANES) {
                    for line in 0..LINES {
                        let factors = V::load(starts[line].offset(run.offset).add(done));
                        for row in 0..HEIGHT {
                            sums[row][line] =
                                V::load(dots.lhs[row].add(depth + done)).mul_add(factors, sums[row][line]);
                        }
                    }
                }
                for done in whole * V::LANES..run.length {
                    for line in 0..LINES {
                        let factor = (*starts[line].offset(run.offset).add(done)).widen();
                        for row in 0..HEIGHT {
                            tails[row][line] = tails[row][line] + *dots.lhs[row].add(depth + done) * factor;
                        }
                    }
                }
                depth += run.length;
            }
            for row in 0..HEIGHT {
                for line in 0..LINES {
                    let mut sum = sums[row][line];
                    for _ in 0..V::LANES.ilog2() {
                        let [low, high] = sum.zip(sum);
                        sum = low.add(high);
                    }
                    tails[row][line] = tails[row][line] + std::mem::transmute_copy::<V, E::Sum>(&sum);
                }
            }
            for (result, totals) in dots.result.iter().zip(tails).take(dots.rows) {
                for (line, &total) in totals[..lines.len()].iter().enumerate() {
                    let place = result.add(group * LINES + line);
                    *place = if dots.accumulates { *place + total } else { total };
                }
            }
        }
    }
}

/// Lanes at or beyond `end` are zero.
#[inline(always)]
unsafe fn load_before<V: Load<E>, E: Element>(source: *const E, end: *const E) -> V {
    #[cold]
    unsafe fn padded<E: Element>(source: *const E, end: *const E) -> [E; MOST_LANES] {
        // SAFETY: these elements are in the caller's array.
        std::array::from_fn(|i| if source.wrapping_add(i) < end { unsafe { *source.add(i) } } else { E::default() })
    }

    // SAFETY: the caller has found the instructions, and its array reaches from `source` to `end`.
    unsafe {
        if source.wrapping_add(V::LANES) <= end { V::load(source) } else { V::load(padded(source, end).as_ptr()) }
    }
}

/// Each line becomes a row, which may spill by a vector.
unsafe fn copy<V: Vector<Lane = E::Sum> + Load<E>, E: Element>(packing: &Packing<E>, pieces: &[Piece]) {
    /// Lines lie too far apart for the processor to foresee them.
    const LINES_AHEAD: usize = 4;
    let &Packing { source, end, lines, destination, stride } = packing;
    // SAFETY: the caller has found the instructions, and vouches for the lines and for room with a margin.
    unsafe {
        V::enabled(
            #[inline(always)]
            move || {
                for (index, &line) in lines.iter().enumerate() {
                    let ahead = lines.get(index + LINES_AHEAD).map_or(0, |later| later - line);
                    for &Piece { run, place } in pieces {
                        let (from, to) = (source.offset(line + run.offset), destination.add(index * stride + place));
                        let mut done = 0;
                        while done < run.length {
                            prefetch(from.add(done).wrapping_offset(ahead));
                            to.add(done).cast::<V>().write_unaligned(load_before(from.add(done), end));
                            done += V::LANES;
                        }
                    }
                }
            },
        )
    }
}

/// Each line becomes a column, which may spill by as many rows as a vector has lanes.
#[expect(clippy::needless_range_loop, reason = "counted loops unroll, and so keep the arrays in registers")]
unsafe fn transpose<V: Vector<Lane = E::Sum> + Load<E>, E: Element>(packing: &Packing<E>, runs: &[Run]) {
    let &Packing { source, end, lines, destination, stride } = packing;
    // SAFETY: the caller has found the instructions, and vouches for the lines and for room with a margin.
    unsafe {
        V::enabled(
            #[inline(always)]
            move || {
                for (group, lines) in lines.chunks(V::LANES).enumerate() {
                    let starts: [_; MOST_LANES] = std::array::from_fn(|lane| lines[lane.min(lines.len() - 1)]);
                    let last = lines.iter().fold(isize::MIN, |last, &line| last.max(line));
                    let mut to = destination.add(group * V::LANES);
                    for run in runs {
                        for done in (0..run.length).step_by(V::LANES) {
                            let from = source.wrapping_offset(run.offset + done as isize);
                            let mut square = [V::splat(E::Sum::default()); MOST_LANES];
                            if from.wrapping_offset(last).wrapping_add(V::LANES) <= end {
                                for lane in 0..V::LANES {
                                    prefetch(from.wrapping_offset(starts[lane]).wrapping_byte_add(192));
                                    square[lane] = V::load(from.wrapping_offset(starts[lane]));
                                }
                            } else {
                                let mut edge = square;
                                for (vector, &line) in edge.iter_mut().zip(lines) {
                                    *vector = load_before(from.wrapping_offset(line), end);
                                }
                                square = edge;
                            }
                            for _ in 0..V::LANES.ilog2() {
                                let before = square;
                                for pair in 0..V::LANES / 2 {
                                    [square[2 * pair], square[2 * pair + 1]] =
                                        before[pair].zip(before[pair + V::LANES / 2]);
                                }
                            }
                            for lane in 0..V::LANES {
                                to.add((done + lane) * stride).cast::<V>().write_unaligned(square[lane]);
                            }
                        }
                        to = to.add(run.length * stride);
                    }
                }
            },
        )
    }
}
