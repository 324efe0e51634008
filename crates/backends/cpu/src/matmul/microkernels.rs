//! The inner loops of a matmul, written once for all vectors: a tile of accumulators in registers, dot products, and
//! two ways to pack.

use half::{bf16, f16};

#[cfg(target_arch = "x86_64")]
use super::vector::x86;
use super::vector::{Element, Load, Vector, prefetch};
use super::walk::Run;

/// The rows of a tile. With four vectors in each, its accumulators take 24 of 32 registers, and with two 12 of 16.
pub const ROWS: usize = 6;
/// The rows of the left operand that share one pass of dot products.
pub const DOT_ROWS: usize = 4;
/// The f32s in a 512-bit vector.
pub const MOST_LANES: usize = 16;

pub struct Microkernels<E: Element> {
    pub lanes: usize,
    /// The columns of a whole tile.
    pub width: usize,
    pub multiply: unsafe fn(&MicroTile<E::Accumulator>),
    /// For a right operand that is not packed, and so has elements of type `E`.
    pub multiply_unpacked: unsafe fn(&MicroTile<E::Accumulator>),
    pub dot: unsafe fn(&Dots<E>),
    pub copy: unsafe fn(&Packing<E>, &[Piece]),
    pub transpose: unsafe fn(&Packing<E>, &[Run]),
}

pub struct MicroTile<'a, T> {
    pub rows: usize,
    pub vectors: usize,
    /// Beyond `rows`, these repeat a valid row.
    pub lhs: [*const T; ROWS],
    /// Where the K dimension lies in each of those, with `lhs_step` between the elements of a run.
    pub runs: &'a [Run],
    pub lhs_step: isize,
    pub rhs: *const u8,
    /// In bytes.
    pub rhs_step: isize,
    pub result: [*mut T; ROWS],
    pub accumulates: bool,
}

/// The dot products of a few dense rows with each of many lines, which lie along the K dimension.
pub struct Dots<'a, E: Element> {
    pub rows: usize,
    /// Beyond `rows`, these repeat a valid row.
    pub lhs: [*const E::Accumulator; DOT_ROWS],
    pub rhs: *const E,
    pub lines: &'a [isize],
    pub runs: &'a [Run],
    pub result: [*mut E::Accumulator; DOT_ROWS],
    pub accumulates: bool,
}

/// Lines of an operand on their way to scratch memory. They move in whole vectors, in order, so that what one writes
/// beyond its end is overwritten by the next, or falls in a margin.
pub struct Packing<'a, E: Element> {
    pub source: *const E,
    pub end: *const E,
    pub lines: &'a [isize],
    pub destination: *mut E::Accumulator,
    /// Between the destination's rows.
    pub stride: usize,
}

/// A part of each line, and where in the destination that of the first goes.
pub struct Piece {
    pub run: Run,
    pub place: usize,
}

impl<E: Element> Microkernels<E> {
    pub const fn new<V: Vector<Lane = E::Accumulator> + Load<E> + Load<E::Accumulator>>() -> Self {
        Self {
            lanes: V::LANES,
            width: V::REGISTERS / 8 * V::LANES,
            multiply: multiply::<V, E::Accumulator>,
            multiply_unpacked: multiply::<V, E>,
            dot: dot::<V, E>,
            copy: copy::<V, E>,
            transpose: transpose::<V, E>,
        }
    }
}

/// An element type that has microkernels.
pub trait Dispatch: Element {
    /// Those that this processor can run, from the fastest.
    fn microkernels() -> impl Iterator<Item = &'static Microkernels<Self>>;
}

macro_rules! dispatch {
    ($element:ty, $accumulator:ty, $avx512:ident, $avx2:ident) => {
        impl Dispatch for $element {
            fn microkernels() -> impl Iterator<Item = &'static Microkernels<Self>> {
                #[cfg(target_arch = "x86_64")]
                let wide = [
                    x86::has_avx512().then_some(&const { Microkernels::new::<std::arch::x86_64::$avx512>() }),
                    x86::has_avx2().then_some(&const { Microkernels::new::<std::arch::x86_64::$avx2>() }),
                ];
                #[cfg(not(target_arch = "x86_64"))]
                let wide = [None];
                wide.into_iter()
                    .flatten()
                    .chain([&const { Microkernels::new::<[$accumulator; 16 / size_of::<$accumulator>()]>() }])
            }
        }
    };
}

dispatch!(f64, f64, __m512d, __m256d);
dispatch!(f32, f32, __m512, __m256);
dispatch!(bf16, f32, __m512, __m256);
dispatch!(f16, f32, __m512, __m256);
dispatch!(i8, f32, __m512, __m256);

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

/// Each accumulator adds its terms in order, so it is the same in a tile of any size.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "counted loops unroll, and so keep the arrays in registers")]
unsafe fn sum<V: Load<<V as Vector>::Lane> + Load<E>, E, const HEIGHT: usize, const VECTORS: usize>(
    tile: &MicroTile<V::Lane>,
) {
    // SAFETY: the caller has found the instructions, and vouches for every address that the tile describes.
    unsafe {
        let zero = V::splat(V::Lane::default());
        let (mut accumulators, mut rhs) = ([[zero; VECTORS]; HEIGHT], tile.rhs.cast::<E>());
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
                        accumulators[row][vector] = element.mul_add(factors[vector], accumulators[row][vector]);
                    }
                }
                (offset, rhs) = (offset + tile.lhs_step, rhs.wrapping_byte_offset(tile.rhs_step));
            }
        }
        let (rows, result, accumulates) = (tile.rows, tile.result, tile.accumulates);
        for row in 0..HEIGHT {
            if row < rows {
                for vector in 0..VECTORS {
                    let (place, sum) = (result[row].add(vector * V::LANES), accumulators[row][vector]);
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

unsafe fn dot<V: Vector<Lane = E::Accumulator> + Load<E> + Load<E::Accumulator>, E: Element>(dots: &Dots<E>) {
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
unsafe fn sum_along<
    V: Vector<Lane = E::Accumulator> + Load<E> + Load<E::Accumulator>,
    E: Element,
    const HEIGHT: usize,
>(
    dots: &Dots<E>,
) {
    const LINES: usize = 3;
    // SAFETY: the caller has found the instructions, and vouches for every address that `dots` describes.
    unsafe {
        for (group, lines) in dots.lines.chunks(LINES).enumerate() {
            let starts: [_; LINES] = std::array::from_fn(|line| dots.rhs.offset(lines[line.min(lines.len() - 1)]));
            let mut accumulators = [[V::splat(E::Accumulator::default()); LINES]; HEIGHT];
            let (mut tails, mut k) = ([[E::Accumulator::default(); LINES]; HEIGHT], 0);
            for run in dots.runs {
                let whole = run.length / V::LANES;
                for done in (0..whole).map(|vector| vector * V::LANES) {
                    for line in 0..LINES {
                        let factors = V::load(starts[line].offset(run.offset).add(done));
                        for row in 0..HEIGHT {
                            accumulators[row][line] =
                                V::load(dots.lhs[row].add(k + done)).mul_add(factors, accumulators[row][line]);
                        }
                    }
                }
                for done in whole * V::LANES..run.length {
                    for line in 0..LINES {
                        let factor = (*starts[line].offset(run.offset).add(done)).widen();
                        for row in 0..HEIGHT {
                            tails[row][line] = tails[row][line] + *dots.lhs[row].add(k + done) * factor;
                        }
                    }
                }
                k += run.length;
            }
            for row in 0..HEIGHT {
                for line in 0..LINES {
                    let mut sum = accumulators[row][line];
                    for _ in 0..V::LANES.ilog2() {
                        let [low, high] = sum.zip(sum);
                        sum = low.add(high);
                    }
                    tails[row][line] = tails[row][line] + std::mem::transmute_copy::<V, E::Accumulator>(&sum);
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
unsafe fn copy<V: Vector<Lane = E::Accumulator> + Load<E>, E: Element>(packing: &Packing<E>, pieces: &[Piece]) {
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
unsafe fn transpose<V: Vector<Lane = E::Accumulator> + Load<E>, E: Element>(packing: &Packing<E>, runs: &[Run]) {
    /// Each line is prefetched three cache lines ahead.
    const BYTES_AHEAD: usize = 192;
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
                            let mut square = [V::splat(E::Accumulator::default()); MOST_LANES];
                            if from.wrapping_offset(last).wrapping_add(V::LANES) <= end {
                                for lane in 0..V::LANES {
                                    prefetch(from.wrapping_offset(starts[lane]).wrapping_byte_add(BYTES_AHEAD));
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
