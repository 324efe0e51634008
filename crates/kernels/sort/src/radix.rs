//! A radix sort of long rows, from the lowest digit up.
//!
//! Each pass counts the digits of every tile, sums those counts, and moves the tiles. A block has a thread for each
//! value of a digit. It orders its tile in shared memory first, so that neighbouring threads store neighbours.

use std::sync::Arc;

use ferrox_device_model::{Capability, SortTimes};
use ferrox_elementwise::{apply, constant, from_storage, storage};
use ferrox_ir::TensorType;
use ferrox_kernel_ir::{Access, Address, Array, Binary, Builder, Comparison, Kernel, Reg, Sequence, Slot, Step, WARP};
use ferrox_kernel_ir::{Storage, Type, Unary};

use crate::key::Key;
use crate::launch::slots;
use crate::prefix_sum::prefix_sum;
use crate::problem::{Problem, divide, load, store};

/// A block has a thread for each value of a digit, but no fewer than `LEAST_THREADS`.
const MOST_DIGIT_BITS: u32 = 9;
const LEAST_THREADS: usize = 256;
/// The elements of a tile if some have 64 bits, and so take twice the shared memory.
const WIDE_TILE: usize = 2048;
/// Elements for each thread. More sort faster, but take longer to assemble, so only `MANY_ELEMENTS` get longer tiles.
const ITEMS: usize = 8;
const MANY_ELEMENTS: usize = 1 << 22;
/// The best of 2,048, 3,072 and 4,096 on an H100: they sort 2²⁴ keys 24% faster, and 2²³ pairs 15% faster.
const LONG_TILE: usize = 4096;
const LONG_TILE_WITH_PAYLOAD: usize = 3072;
/// Up to this many tiles in a row, each block sums their counts itself, which saves a launch in every pass.
const FEW_TILES: usize = 32;
/// The same for all rows together, which is a vocabulary of 128k at batch 1. Its sort then takes 4 µs less on an H100.
const FEW_TILES_IN_ALL: usize = 64;
/// How a pass's time divides between counting, summing if that has a launch, and moving. These are rounded from
/// profiles of long sorts on an H100.
const PASS_SHARES: [f64; 2] = [0.3, 0.7];
const LONG_PASS_SHARES: [f64; 3] = [0.2, 0.05, 0.75];

pub struct Radix<'a> {
    problem: &'a Problem<'a>,
    key: Key,
    passes: usize,
    digit_bits: u32,
    threads: usize,
    /// Elements for each thread.
    items: usize,
    /// In each row.
    tiles: usize,
    /// How elements of any operand lie in shared memory.
    staging: Storage,
}

/// A block's tile.
struct RadixTile {
    row: Reg,
    number: Reg,
    /// The offset of its first element, and how many are left in the row from there.
    start: Reg,
    remaining: Reg,
}

impl<'a> Radix<'a> {
    pub fn new(problem: &'a Problem<'a>, key: Key) -> Option<Self> {
        let passes = key.bits.div_ceil(MOST_DIGIT_BITS);
        let digit_bits = key.bits.div_ceil(passes);
        let threads = 1 << digit_bits.max(LEAST_THREADS.ilog2());
        let is_wide = problem.elements.iter().any(|element| element.bytes() > 4);
        let length = match (problem.rows * problem.length >= MANY_ELEMENTS, problem.elements.len()) {
            _ if is_wide => WIDE_TILE,
            (false, _) => ITEMS * threads,
            (true, 1) => LONG_TILE,
            (true, _) => LONG_TILE_WITH_PAYLOAD.max(ITEMS * threads),
        };
        (problem.stride == 1 && problem.index == Type::I32).then(|| Self {
            problem,
            key,
            passes: passes as usize,
            digit_bits,
            threads,
            items: length / threads,
            tiles: problem.length.div_ceil(length),
            staging: if is_wide { Storage::I64 } else { Storage::I32 },
        })
    }

    /// The predicted time of each launch.
    pub fn seconds(&self, times: &SortTimes) -> Vec<f64> {
        let (pass, shares) = match self.has_many_tiles() {
            true => (times.long_radix_pass, &LONG_PASS_SHARES[..]),
            false => (times.radix_pass, &PASS_SHARES[..]),
        };
        let pass = pass.seconds(self.problem.rows * self.tiles * self.length());
        shares.repeat(self.passes).into_iter().map(|share| share * pass).collect()
    }

    pub fn sequence(&self, operands: &[TensorType]) -> Sequence {
        let (rows, blocks) = (self.problem.rows, self.problem.rows * self.tiles);
        let mut scratch_bytes: Vec<_> = operands.iter().filter(|_| self.passes > 1).map(TensorType::bytes).collect();
        let counts = Slot::Scratch(scratch_bytes.len());
        scratch_bytes.push(4 * rows * self.threads * (self.tiles + 1));

        let [count, scatter] = [self.count_kernel(), self.move_kernel()].map(Arc::new);
        let sum = self.has_many_tiles().then(|| Arc::new(self.sum_kernel()));
        let mut steps = Vec::new();
        for pass in 0..self.passes {
            let [sources, destinations] = [pass, pass + 1].map(|done| slots(operands, done, self.passes));
            let step = |kernel: &Arc<Kernel>, blocks: usize, buffers: Vec<Slot>| Step {
                kernel: kernel.clone(),
                blocks: blocks as u32,
                buffers: [buffers, vec![counts]].concat(),
                scalars: vec![pass as i64 * i64::from(self.digit_bits); kernel.scalars as usize],
            };
            steps.push(step(&count, blocks, sources.clone().collect()));
            steps.extend(sum.iter().map(|sum| step(sum, rows * self.threads, Vec::new())));
            steps.push(step(&scatter, blocks, sources.chain(destinations).collect()));
        }
        Sequence { steps, scratch_bytes }
    }

    fn has_many_tiles(&self) -> bool {
        self.tiles > FEW_TILES && self.problem.rows * self.tiles > FEW_TILES_IN_ALL
    }

    fn length(&self) -> usize {
        self.threads * self.items
    }

    fn tile(&self, b: &mut Builder) -> RadixTile {
        let block = b.block();
        let (row, number) = divide(b, block, self.tiles);
        let (before, length) = (b.binary_with(Binary::Mul, number, self.length() as i64), self.problem.length);
        let length_register = b.int(Type::I32, length as i64);
        RadixTile { row, number, start: join(b, row, length, before), remaining: b.sub(length_register, before) }
    }

    /// Where the count of this thread's digit in a tile is. One more tile holds the total of the row.
    fn count_index(&self, b: &mut Builder, row: Reg, tile: Reg) -> Reg {
        let digit = b.thread();
        let [(major, _), (minor, size)] = match self.has_many_tiles() {
            true => [(digit, self.threads), (tile, self.tiles + 1)],
            false => [(tile, self.tiles + 1), (digit, self.threads)],
        };
        let inside = join(b, major, size, minor);
        join(b, row, self.threads * (self.tiles + 1), inside)
    }

    /// For each of the thread's elements, its position in the tile. A warp has a run of them, which keeps their order.
    fn positions(&self, b: &mut Builder) -> Vec<Reg> {
        let thread = b.thread();
        let (warp, lane) = divide(b, thread, WARP);
        let first = join(b, warp, WARP * self.items, lane);
        (0..self.items).map(|item| b.binary_with(Binary::Add, first, (item * WARP) as i64)).collect()
    }

    /// The thread's elements of an array. Past the end of the row, the last is repeated.
    fn elements(&self, b: &mut Builder, tile: &RadixTile, array: Array) -> Vec<Reg> {
        let last = b.binary_with(Binary::Sub, tile.remaining, 1);
        let positions = self.positions(b);
        let element = |position| {
            let position = b.min(position, last);
            let index = b.add(tile.start, position);
            load(b, array, index)
        };
        positions.into_iter().map(element).collect()
    }

    /// The thread's elements of the operands that keys are made of, and their digits.
    fn digits(&self, b: &mut Builder, tile: &RadixTile, sources: &[Array]) -> (Vec<Option<Vec<Reg>>>, Vec<Reg>) {
        let shift = b.scalar();
        let shift = b.convert(shift, Type::I32, true);
        let read = |(operand, &array)| self.problem.keys.contains(&operand).then(|| self.elements(b, tile, array));
        let values: Vec<_> = sources.iter().enumerate().map(read).collect();
        let digits = (0..self.items).map(|item| {
            let arguments = self.problem.elements.iter().zip(&values).map(|(&element, values)| match values {
                Some(values) => from_storage(b, element, values[item]),
                None => constant(b, element, 0),
            });
            let arguments: Vec<_> = arguments.collect();
            let key = apply(b, &self.key.function, &arguments)[0];
            let high = b.binary(Binary::ShiftRightUnsigned, key, shift);
            let high = b.convert(high, Type::I32, false);
            b.binary_with(Binary::And, high, (1 << self.digit_bits) - 1)
        });
        let digits = digits.collect();
        (values, digits)
    }

    fn count_kernel(&self) -> Kernel {
        let mut builder = Builder::new("sort_count", self.threads as u32, true);
        let b = &mut builder;
        let sources: Vec<_> =
            self.problem.elements.iter().map(|&element| b.buffer(storage(element), Access::Read)).collect();
        let (counts, tallies) =
            (b.buffer(Storage::I32, Access::ReadWrite), b.shared(Storage::I32, self.threads as u32));
        let (tile, thread, zero) = (self.tile(b), b.thread(), b.int(Type::I32, 0));
        let (_, digits) = self.digits(b, &tile, &sources);
        store(b, tallies, thread, zero);
        b.barrier();
        for (position, index) in self.positions(b).into_iter().zip(digits) {
            let exists = b.compare(Comparison::Lt, position, tile.remaining);
            let one = b.int(Type::I32, 1);
            b.when(exists, |b| b.atomic(Binary::Add, Address { array: tallies, index, offset: 0 }, one));
        }
        b.barrier();
        let (index, count) = (self.count_index(b, tile.row, tile.number), load(b, tallies, thread));
        store(b, counts, index, count);
        builder.finish()
    }

    /// A block replaces each count of one digit by the sum of those before it.
    fn sum_kernel(&self) -> Kernel {
        let length = self.tiles + 1;
        let threads = length.div_ceil(4).next_power_of_two().clamp(WARP, Capability::MOST_THREADS as usize);
        let mut builder = Builder::new("sort_sum", threads as u32, true);
        let b = &mut builder;
        let counts = b.buffer(Storage::I32, Access::ReadWrite);
        let (block, thread, zero) = (b.block(), b.thread(), b.int(Type::I32, 0));
        let (mut total, mut places) = (zero, Vec::new());
        for item in 0..length.div_ceil(threads) {
            let item_register = b.int(Type::I32, item as i64);
            let tile = join(b, thread, length.div_ceil(threads), item_register);
            let counted = b.binary_with(Binary::Min, tile, self.tiles as i64 - 1);
            let index = join(b, block, length, counted);
            let (count, is_counted) = (load(b, counts, index), b.compare(Comparison::Eq, tile, counted));
            places.push((tile, total));
            let count = b.select(is_counted, count, zero);
            total = b.add(total, count);
        }
        let (before, _) = prefix_sum(b, total, threads);
        for (tile, sum) in places {
            let (index, sum) = (join(b, block, length, tile), b.add(before, sum));
            let exists = b.compare_with(Comparison::Lt, tile, length as i64);
            b.when(exists, |b| store(b, counts, index, sum));
        }
        builder.finish()
    }

    /// Where in its row the tile's first element with this thread's digit goes.
    fn first_destination(&self, b: &mut Builder, tile: &RadixTile, counts: Array) -> Reg {
        let count_of = |b: &mut Builder, number: Reg| {
            let index = self.count_index(b, tile.row, number);
            load(b, counts, index)
        };
        let (zero, past_last) = (b.int(Type::I32, 0), b.int(Type::I32, self.tiles as i64));
        let (earlier, total) = match self.has_many_tiles() {
            true => (count_of(b, tile.number), count_of(b, past_last)),
            false => (0..self.tiles).fold((zero, zero), |(earlier, total), number| {
                let number = b.int(Type::I32, number as i64);
                let (count, is_own) = (count_of(b, number), b.compare(Comparison::Eq, number, tile.number));
                (b.select(is_own, total, earlier), b.add(total, count))
            }),
        };
        let (lesser, _) = prefix_sum(b, total, self.threads);
        b.add(lesser, earlier)
    }

    /// The threads of the warp that have the same digit, as bits.
    fn peers(&self, b: &mut Builder, digit: Reg) -> Reg {
        (0..self.digit_bits).fold(b.int(Type::I32, -1), |peers, bit| {
            let bit = b.binary_with(Binary::And, digit, 1 << bit);
            let is_set = b.compare_with(Comparison::Ne, bit, 0);
            let set = b.ballot(is_set);
            let clear = b.unary(Unary::Not, set);
            let alike = b.select(is_set, set, clear);
            b.and(peers, alike)
        })
    }

    /// Each element's place in the sorted tile, and the first place of this thread's digit.
    fn ranks(&self, b: &mut Builder, digits: &[Reg]) -> (Vec<Reg>, Reg) {
        let (warps, thread, zero) = (self.threads / WARP, b.thread(), b.int(Type::I32, 0));
        let (warp, lane) = divide(b, thread, WARP);
        let counters = b.shared(Storage::U16, (warps * self.threads) as u32);
        let own =
            (0..warps).map(|warp| Address { array: counters, index: thread, offset: (warp * self.threads) as i32 });
        own.clone().for_each(|address| b.store(address, &[zero]));
        b.barrier();

        let everyone = b.int(Type::I32, -1);
        let from_lane = b.binary(Binary::ShiftLeft, everyone, lane);
        let before_lane = b.unary(Unary::Not, from_lane);
        let in_warp = digits.iter().map(|&digit| {
            let (peers, counter) = (self.peers(b, digit), join(b, warp, self.threads, digit));
            let (seen, earlier) = (load(b, counters, counter), b.and(peers, before_lane));
            let [rank, count] = [earlier, peers].map(|threads| {
                let count = b.unary(Unary::Popcount, threads);
                b.add(seen, count)
            });
            b.warp_barrier();
            let is_first = b.compare_with(Comparison::Eq, earlier, 0);
            b.when(is_first, |b| store(b, counters, counter, count));
            b.warp_barrier();
            (counter, rank)
        });
        let in_warp: Vec<_> = in_warp.collect();
        b.barrier();

        let counts: Vec<_> = own.clone().map(|address| b.load(address, 1)[0]).collect();
        let total = counts.iter().fold(zero, |total, &count| b.add(total, count));
        let (first, _) = prefix_sum(b, total, self.threads);
        own.zip(counts).fold(first, |start, (address, count)| {
            b.store(address, &[start]);
            b.add(start, count)
        });
        b.barrier();
        let ranks = in_warp.into_iter().map(|(counter, rank)| {
            let start = load(b, counters, counter);
            b.add(start, rank)
        });
        (ranks.collect(), first)
    }

    fn move_kernel(&self) -> Kernel {
        let (mut builder, buffers) = self.problem.begin_kernel("sort_move", self.threads);
        let b = &mut builder;
        let counts = b.buffer(Storage::I32, Access::Read);
        let (tile, thread) = (self.tile(b), b.thread());
        let (keys, mut digits) = self.digits(b, &tile, &buffers.sources);
        // What is past the end of the row is ranked last.
        for (position, digit) in self.positions(b).into_iter().zip(&mut digits) {
            let exists = b.compare(Comparison::Lt, position, tile.remaining);
            let greatest = b.int(Type::I32, (1 << self.digit_bits) - 1);
            *digit = b.select(exists, *digit, greatest);
        }
        let first_destination = self.first_destination(b, &tile, counts);
        let (ranks, first_rank) = self.ranks(b, &digits);

        let distances = b.shared(Storage::I32, self.threads as u32);
        let distance = b.sub(first_destination, first_rank);
        let distance = join(b, tile.row, self.problem.length, distance);
        store(b, distances, thread, distance);
        let stage = b.shared(self.staging, self.length() as u32);
        let places: Vec<_> =
            (0..self.items).map(|item| b.binary_with(Binary::Add, thread, (item * self.threads) as i64)).collect();
        let reordered = |b: &mut Builder, values: Vec<Reg>| -> Vec<Reg> {
            let ty = b.ty(values[0]);
            let integer = if ty.bits() == 64 { Type::I64 } else { Type::I32 };
            for (&rank, value) in ranks.iter().zip(values) {
                let bits = b.bitcast(value, integer);
                let bits = b.convert(bits, self.staging.register(), false);
                store(b, stage, rank, bits);
            }
            b.barrier();
            let values = (0..self.items).map(|item| {
                let bits = b.load(Address { array: stage, index: thread, offset: (item * self.threads) as i32 }, 1)[0];
                let bits = b.convert(bits, integer, false);
                b.bitcast(bits, ty)
            });
            values.collect()
        };
        let destinations = reordered(b, digits).into_iter().zip(&places).map(|(digit, &place)| {
            let distance = load(b, distances, digit);
            (b.add(distance, place), b.compare(Comparison::Lt, place, tile.remaining))
        });
        let destinations: Vec<_> = destinations.collect();
        for ((values, source), array) in keys.into_iter().zip(buffers.sources).zip(buffers.destinations) {
            let values = values.unwrap_or_else(|| self.elements(b, &tile, source));
            b.barrier();
            for (value, &(index, exists)) in reordered(b, values).into_iter().zip(&destinations) {
                b.when(exists, |b| store(b, array, index, value));
            }
        }
        builder.finish()
    }
}

/// `major * size + minor`.
fn join(b: &mut Builder, major: Reg, size: usize, minor: Reg) -> Reg {
    let start = b.binary_with(Binary::Mul, major, size as i64);
    b.add(start, minor)
}
