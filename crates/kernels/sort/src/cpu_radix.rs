//! A radix sort for the CPU, from the lowest digit up.
//!
//! A block takes whole rows through every pass, in scratch memory that stays in its core's cache. Rows that are too
//! few for that are cut into pieces, and each step of each pass is then a launch.

use std::sync::Arc;

use ferrox_device_model::{Chooser, SortCycles};
use ferrox_kernel_ir::{Access, Binary, Builder, Comparison, Kernel, Reg, Sequence, Slot, Step, Storage, Type};

use crate::cpu_items::{Arrays, Digit, Place, WORD_BITS, Word, rank};
use crate::key::Key;
use crate::merge::{Run, set_all};
use crate::problem::{Problem, divide};

/// The counters, and a line of the cache for each value, then fit in the caches of one core.
const MOST_DIGIT_BITS: u32 = 11;
/// Enough to be worth handing to another thread.
const LEAST_BLOCK: usize = 1 << 13;
/// The same for a piece, which is handed over for each step.
const LEAST_PIECE: usize = 1 << 16;
/// Each block has scratch memory of its own, and each piece reads the counts of all.
const MOST_BLOCKS: usize = 32;
const MOST_PIECES: usize = 16;
/// Only fewer rows than this are cut into pieces.
const FEW_ROWS: usize = 8;
/// Ranking takes quadratic time, so it is not even a candidate for longer rows.
const LONGEST_RANKED: usize = 1024;
/// Each word lengthens the kernel.
const MOST_WORDS: usize = 8;

struct Plan<'a> {
    problem: &'a Problem<'a>,
    words: Vec<Word<'a>>,
    digit_bits: u32,
    /// Whether rows are sorted by [`rank`], and not by digits.
    by_rank: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Digits,
    Rank,
    Merging,
}

/// `None` if merging is quicker.
pub(crate) fn sequence(problem: &Problem, keys: &[Key], cycles: SortCycles, chooser: &Chooser) -> Option<Sequence> {
    let (words, length) = (Word::all(keys), problem.length);
    if words.len() > MOST_WORDS || length > i32::MAX as usize {
        return None;
    }
    let by_digits = |bits: u32| {
        let passes: u32 = words.iter().map(|word| word.bits.div_ceil(bits)).sum();
        passes as usize * (cycles.radix_element * length + (cycles.radix_bucket << bits))
    };
    let digit_bits = chooser.cheapest(1..=MOST_DIGIT_BITS, |&bits| by_digits(bits) as f64)?;
    let can_rank = words.len() == 1 && length <= LONGEST_RANKED;
    let levels = length.next_power_of_two().ilog2() as usize;
    let fastest = match by_digits(digit_bits) {
        digits if can_rank && cycles.ranked_pair * length * length < digits => Method::Rank,
        digits if cycles.merged_element * length * levels < digits => Method::Merging,
        _ => Method::Digits,
    };
    let others = [Method::Digits, Method::Merging].into_iter().chain(can_rank.then_some(Method::Rank));
    let method = chooser.usually(fastest, others);
    if method == Method::Merging {
        return None;
    }
    let plan = Plan { problem, words, digit_bits, by_rank: method == Method::Rank };
    Some(match chooser.usually((length / LEAST_PIECE).min(MOST_PIECES), [1, 2, 5]) {
        pieces @ 2.. if problem.rows < FEW_ROWS => plan.in_pieces(pieces),
        _ => plan.in_rows(),
    })
}

impl Plan<'_> {
    fn step(&self, kernel: Kernel, blocks: usize, scratch: usize) -> Step {
        let operands = 0..self.problem.elements.len();
        let arrays = operands.clone().map(Slot::Input).chain(operands.map(Slot::Output));
        let buffers = arrays.chain((0..scratch).map(Slot::Scratch)).collect();
        Step { kernel: Arc::new(kernel), blocks: blocks as u32, buffers, scalars: Vec::new() }
    }

    /// For `count` pairs of lists. A pass moves a row's items from one of a pair to the other.
    fn list_bytes(&self, count: usize) -> usize {
        count * 2 * self.problem.length * Storage::I64.bytes()
    }

    /// Where the two lists of items that have this number start.
    fn lists(&self, b: &mut Builder, number: Reg) -> [Reg; 2] {
        let first = b.binary_with(Binary::Mul, number, 2 * self.problem.length as i64);
        [first, b.binary_with(Binary::Add, first, self.problem.length as i64)]
    }

    fn counters(&self, b: &mut Builder) -> Place {
        Place { array: b.shared(Storage::I32, 1 << self.digit_bits), start: b.int(Type::I64, 0) }
    }

    fn in_rows(&self) -> Sequence {
        let Problem { rows, length, .. } = *self.problem;
        let rows_per_block = rows.div_ceil(MOST_BLOCKS).max(LEAST_BLOCK.div_ceil(length));
        let (mut builder, arrays) = Arrays::begin_kernel(self.problem, "sort");
        let b = &mut builder;
        let block = block(b);
        let (lists, own_rows) = (self.lists(b, block), share(b, block, rows_per_block, rows));
        let whole = Run { start: b.int(Type::I64, 0), end: b.int(Type::I64, length as i64) };
        b.for_range(own_rows.start, own_rows.end, 1, |b, row| {
            let mut lists = lists.map(|start| Place { array: arrays.items, start });
            if self.by_rank {
                arrays.fill(b, row, whole, lists[0], self.words[0], true);
                rank(b, length, lists);
                return arrays.gather(b, row, whole, lists[1]);
            }
            let counters = self.counters(b);
            for (index, &word) in self.words.iter().enumerate() {
                arrays.fill(b, row, whole, lists[0], word, index == 0);
                lists = self.passes(b, word, whole, lists, counters);
            }
            arrays.gather(b, row, whole, lists[0]);
        });
        let blocks = rows.div_ceil(rows_per_block);
        Sequence { steps: vec![self.step(builder.finish(), blocks, 1)], scratch_bytes: vec![self.list_bytes(blocks)] }
    }

    /// Sorts the first of `lists` by `word`, and gives them with the sorted one first.
    fn passes(&self, b: &mut Builder, word: Word, whole: Run, lists: [Place; 2], counters: Place) -> [Place; 2] {
        let starts = lists.map(|list| b.variable(list.start));
        let current = |b: &mut Builder| starts.map(|start| Place { start: b.get(start), ..lists[0] });
        let [low, high] = [0, word.bits].map(|bits| b.int(Type::I32, (WORD_BITS + bits).into()));
        b.for_range(low, high, self.digit_bits.into(), |b, shift| {
            let (digit, [from, to]) = (Digit { shift, bits: self.digit_bits }, current(b));
            digit.count(b, whole, from, counters);
            // Small integers agree in their high digits.
            let first = from.load(b, whole.start);
            let value = digit.of(b, first);
            let alike = counters.load(b, value);
            let differ = b.compare_with(Comparison::Ne, alike, self.problem.length as i64);
            b.when(differ, |b| {
                set_cursors(b, digit, counters, |b, value| [b.int(Type::I32, 0), counters.load(b, value)]);
                digit.distribute(b, whole, [from, to], counters);
                set_all(b, &starts, &[to.start, from.start]);
            });
        });
        current(b)
    }

    fn in_pieces(&self, pieces: usize) -> Sequence {
        let rows = self.problem.rows;
        let step = |name: &str, body: &dyn Fn(&mut Builder, &Piece)| {
            let (mut b, piece) = Piece::begin_kernel(self, name, pieces);
            body(&mut b, &piece);
            self.step(b.finish(), rows * pieces, 2)
        };
        let count = step("sort_count", &|b, piece| {
            let counts = piece.counts_of(b, piece.number);
            piece.digit.count(b, piece.run, piece.lists[0], counts);
        });
        let distribute = step("sort_move", &|b, piece| {
            let cursors = self.counters(b);
            set_cursors(b, piece.digit, cursors, |b, value| piece.tally(b, value, pieces));
            piece.digit.distribute(b, piece.run, piece.lists, cursors);
        });
        let gather = step("sort_gather", &|b, piece| piece.arrays.gather(b, piece.row, piece.run, piece.lists[0]));

        let (mut steps, mut side) = (Vec::new(), 0);
        let mut push = |step: &Step, side: i64, shift: u32| {
            steps.push(Step { scalars: vec![side, (WORD_BITS + shift).into()], ..step.clone() });
        };
        for (index, &word) in self.words.iter().enumerate() {
            let fill = |b: &mut Builder, piece: &Piece| {
                piece.arrays.fill(b, piece.row, piece.run, piece.lists[0], word, index == 0);
            };
            push(&step("sort_keys", &fill), side, 0);
            for shift in (0..word.bits).step_by(self.digit_bits as usize) {
                push(&count, side, shift);
                push(&distribute, side, shift);
                side ^= 1;
            }
        }
        push(&gather, side, 0);
        let counters = (rows * pieces) << self.digit_bits;
        Sequence { steps, scratch_bytes: vec![self.list_bytes(rows), counters * Storage::I32.bytes()] }
    }
}

/// A block's part of a row. The launch's scalars say which list holds the items, and where the digit lies.
struct Piece<'a> {
    arrays: Arrays<'a>,
    row: Reg,
    number: Reg,
    run: Run,
    lists: [Place; 2],
    digit: Digit,
    /// Those of the row, piece by piece.
    counts: Place,
}

impl<'a> Piece<'a> {
    fn begin_kernel(plan: &Plan<'a>, name: &str, pieces: usize) -> (Builder, Self) {
        let (mut b, arrays) = Arrays::begin_kernel(plan.problem, name);
        let (block, side, shift, length) = (block(&mut b), b.scalar(), b.scalar(), plan.problem.length);
        let (row, number) = divide(&mut b, block, pieces);
        let ([even, odd], is_even) = (plan.lists(&mut b, row), b.compare_with(Comparison::Eq, side, 0));
        let starts = [b.select(is_even, even, odd), b.select(is_even, odd, even)];
        let piece = Self {
            row,
            number,
            run: share(&mut b, number, length.div_ceil(pieces), length),
            lists: starts.map(|start| Place { array: arrays.items, start }),
            digit: Digit { shift: b.convert(shift, Type::I32, false), bits: plan.digit_bits },
            counts: Place {
                array: b.buffer(Storage::I32, Access::ReadWrite),
                start: b.binary_with(Binary::Mul, row, (pieces << plan.digit_bits) as i64),
            },
            arrays,
        };
        (b, piece)
    }

    fn counts_of(&self, b: &mut Builder, piece: Reg) -> Place {
        let offset = b.binary_with(Binary::Mul, piece, 1 << self.digit.bits);
        Place { start: b.add(self.counts.start, offset), ..self.counts }
    }

    /// How many items have the digit `value` in earlier pieces, and in the whole row.
    fn tally(&self, b: &mut Builder, value: Reg, pieces: usize) -> [Reg; 2] {
        let ([first, end], zero) = ([0, pieces as i64].map(|piece| b.int(Type::I64, piece)), b.int(Type::I32, 0));
        let total = b.variable(zero);
        [[first, self.number], [self.number, end]].map(|[start, end]| {
            b.for_range(start, end, 1, |b, piece| {
                let (count, so_far) = (self.counts_of(b, piece).load(b, value), b.get(total));
                let sum = b.add(so_far, count);
                b.set(total, sum);
            });
            b.get(total)
        })
    }
}

/// `tally` gives, for a value of the digit, how many items with it come before this block's, and how many there are.
fn set_cursors(b: &mut Builder, digit: Digit, cursors: Place, tally: impl FnOnce(&mut Builder, Reg) -> [Reg; 2]) {
    let zero = b.int(Type::I32, 0);
    let lesser = b.variable(zero);
    digit.for_each_value(b, |b, value| {
        let (counts, start) = (tally(b, value), b.get(lesser));
        let [cursor, next] = counts.map(|count| b.add(start, count));
        cursors.store(b, value, cursor);
        b.set(lesser, next);
    });
}

fn block(b: &mut Builder) -> Reg {
    let block = b.block();
    b.convert(block, Type::I64, false)
}

/// The run of that `number`, when `total` things are cut into runs of `size`.
fn share(b: &mut Builder, number: Reg, size: usize, total: usize) -> Run {
    let [size, total] = [size, total].map(|value| b.int(Type::I64, value as i64));
    let start = b.mul(number, size);
    Run::within(b, start, size, total)
}
