//! Instructions on words that hold two 16-bit floats, for the pairs that [`crate::pairs`] has chosen.
//!
//! Each member of a pair is also taken out of its word, into its own register. The assembler drops that, and the F32
//! arithmetic that the pair replaces, wherever only the word is read.

use std::collections::BTreeSet;

use ferrox_kernel_ir::{Binary, Expr, Reg, Regs, Statement, Storage, Unary};
use rustc_hash::FxHashMap;

use crate::halves::{Field, Format, Input, Step};
use crate::operand::{Class, Operand};
use crate::pairs::Pair;
use crate::writer::Writer;

/// The encodings of 1, of -1 and of -0, in both halves of a word of bfloat16.
const ONES: u32 = 0x3f80_3f80;
const MINUS_ONES: u32 = 0xbf80_bf80;
const MINUS_ZEROS: u32 = 0x8000_8000;

/// The truth tables of `(a & b) ^ c` and `(a & b) | c`, for `lop3`.
const MASK_AND_FLIP: u8 = 0x6a;
const MASK_AND_SET: u8 = 0xea;

/// Statements that may be reordered, while they are being written.
struct Run<'a> {
    statements: &'a [&'a Statement],
    /// The statement that defines each register.
    positions: FxHashMap<Reg, usize>,
    states: Vec<State>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Unwritten,
    /// It is half of a pair, whose operands are being written.
    Waiting,
    Written,
}

impl Run<'_> {
    /// The unwritten statements that the one at `position` depends on. `None` if it depends on one that is waiting.
    fn prerequisites(&self, position: usize) -> Option<BTreeSet<usize>> {
        let (mut found, mut pending) = (BTreeSet::new(), vec![position]);
        while let Some(position) = pending.pop() {
            let operands: Regs = match self.statements[position] {
                Statement::Let(_, expr) => expr.operands(),
                Statement::Load(_, address) => [address.index][..].into(),
                _ => unreachable!("a run has only movable statements"),
            };
            for &source in operands.iter().filter_map(|operand| self.positions.get(operand)) {
                match self.states[source] {
                    State::Waiting => return None,
                    State::Unwritten if found.insert(source) => pending.push(source),
                    _ => {}
                }
            }
        }
        Some(found)
    }
}

impl Writer<'_> {
    /// Writes [movable](crate::pairs::is_movable) statements. The later member of each pair, and all that it depends
    /// on, moves up to the earlier one.
    pub fn run_with_pairs(&mut self, statements: &[&Statement]) {
        let mut positions = FxHashMap::default();
        for (position, statement) in statements.iter().enumerate() {
            match statement {
                Statement::Let(result, _) => positions.extend([(*result, position)]),
                Statement::Load(results, _) => positions.extend(results.iter().map(|&result| (result, position))),
                _ => {}
            }
        }
        let mut run = Run { statements, positions, states: vec![State::Unwritten; statements.len()] };
        (0..statements.len()).for_each(|position| self.write_from_run(&mut run, position));
    }

    /// Everything that the statement at `position` depends on has been written.
    fn write_from_run(&mut self, run: &mut Run, position: usize) {
        if run.states[position] != State::Unwritten {
            return;
        }
        run.states[position] = State::Waiting;
        if let Statement::Let(result, _) = *run.statements[position]
            && let Some(&pair) = self.pairs.get(&result)
            && let Some(&partner) = run.positions.get(&pair[usize::from(pair[0] == result)])
            && run.states[partner] == State::Unwritten
            && let Some(prerequisites) = run.prerequisites(partner)
        {
            run.states[partner] = State::Waiting;
            prerequisites.into_iter().for_each(|position| self.write_from_run(run, position));
            self.pair(pair);
            run.states[partner] = State::Written;
        } else {
            self.statement(run.statements[position], None);
        }
        run.states[position] = State::Written;
    }

    fn pair(&mut self, pair: Pair) {
        let (format, d) = (Format::of(self.ty(pair[0])), self.temporary(Class::B32));
        let suffix = format.pair_suffix();
        match pair.map(|member| self.halves.step(member).expect("each member of a pair has a step")) {
            [Step::Arithmetic(op, low), Step::Arithmetic(_, high)] => {
                let [a, b] = [0, 1].map(|side| match (low[side], high[side]) {
                    (Input::Register(low), Input::Register(high)) => self.word(low, high),
                    (Input::Constant(low), Input::Constant(high)) => {
                        self.constant_word(u32::from(low) | u32::from(high) << 16)
                    }
                    _ => unreachable!("the members of a pair have their constants in the same places"),
                });
                self.packed_arithmetic(op, format, d, a, b);
            }
            [Step::Sign(op, low), Step::Sign(_, high)] => {
                // `neg` and `abs` fold into the arithmetic that uses them, but may replace a NaN with another.
                let on_bits = format == Format::F16 || pair.iter().any(|&member| self.uses.bits_matter(member));
                let a = self.word(low, high);
                match (op, on_bits) {
                    (Unary::Neg, true) => put!(self, "xor.b32 {d}, {a}, 0x80008000"),
                    (Unary::Neg, false) => put!(self, "neg.{suffix} {d}, {a}"),
                    (_, true) => put!(self, "and.b32 {d}, {a}, 0x7fff7fff"),
                    (_, false) => put!(self, "abs.{suffix} {d}, {a}"),
                }
            }
            [Step::Round(low), Step::Round(high)] => {
                let [low, high] = [low, high].map(|reg| self.operand(reg));
                put!(self, "cvt.rn.{suffix}.f32 {d}, {high}, {low}");
            }
            [Step::FromInteger(low, field), Step::FromInteger(high, _)] => {
                let bytes = match [low, high].map(|source| self.unshifted(source)) {
                    // Fields that lie half a word apart, such as the first and fifth of eight nibbles, are in place.
                    [(first, from), (second, to)]
                        if first == second && from + 16 == to && to + u64::from(field.bits) <= 32 =>
                    {
                        self.operand(low)
                    }
                    _ => self.permute_bytes([low, high], |low, high| 0x11 * low + 0x1100 * high),
                };
                self.pair_from_integers(format, d, bytes, field);
            }
            [Step::FromE4m3(low), Step::FromE4m3(high)] => self.pair_from_e4m3(d, [low, high]),
            [Step::FromE5m2(low), Step::FromE5m2(high)] => self.pair_from_e5m2(d, [low, high]),
            _ => unreachable!("the members of a pair take the same step"),
        }
        let storage = if format == Format::Bf16 { Storage::Bf16 } else { Storage::U16 };
        pair.into_iter().enumerate().for_each(|(position, member)| self.extract(storage, member, d, position));
    }

    /// The I32 whose bits from some place on are the low bits of `reg`, and that place.
    fn unshifted(&self, reg: Reg) -> (Reg, u64) {
        match self.uses.definition(reg) {
            Some(Expr::Binary(Binary::ShiftRight | Binary::ShiftRightUnsigned, word, count)) => {
                self.uses.constant(count).map_or((reg, 0), |count| (word, count))
            }
            _ => (reg, 0),
        }
    }

    /// Writes a bf16 sum, difference or product that has no partner, and returns whether `result` is one.
    ///
    /// An F32 that is a bfloat16 is also a pair of them, whose low half is zero, and those three ops keep that zero.
    pub fn lone_bf16(&mut self, result: Reg) -> bool {
        let Some(Step::Arithmetic(op @ (Binary::Add | Binary::Sub | Binary::Mul), inputs)) = self.halves.step(result)
        else {
            return false;
        };
        if !self.isa.is_hopper() || self.halves.format(result) != Some(Format::Bf16) {
            return false;
        }
        let d = self.operand(result);
        let [a, b] = inputs.map(|input| match input {
            Input::Register(reg) => self.operand(reg),
            Input::Constant(bits) => self.constant_word(u32::from(bits) << 16),
        });
        self.packed_arithmetic(op, Format::Bf16, d, a, b);
        true
    }

    pub fn packed_arithmetic(&mut self, op: Binary, format: Format, d: Operand, a: Operand, b: Operand) {
        let (suffix, has_instruction) = (format.pair_suffix(), format == Format::F16 || self.isa.is_hopper());
        // Before Hopper, the only bfloat16 instruction that rounds is the fused multiply-add.
        let [a, b, c] = match (op, has_instruction) {
            (Binary::Min, _) => return put!(self, "min.NaN.{suffix} {d}, {a}, {b}"),
            (Binary::Max, _) => return put!(self, "max.NaN.{suffix} {d}, {a}, {b}"),
            (Binary::Add, true) => return put!(self, "add.rn.{suffix} {d}, {a}, {b}"),
            (Binary::Sub, true) => return put!(self, "sub.rn.{suffix} {d}, {a}, {b}"),
            (_, true) => return put!(self, "mul.rn.{suffix} {d}, {a}, {b}"),
            (Binary::Add, false) => [a, self.constant_word(ONES), b],
            (Binary::Sub, false) => [b, self.constant_word(MINUS_ONES), a],
            (_, false) => [a, b, self.constant_word(MINUS_ZEROS)],
        };
        put!(self, "fma.rn.{suffix} {d}, {a}, {b}, {c}");
    }

    /// Packed instructions take no immediates.
    pub fn constant_word(&mut self, bits: u32) -> Operand {
        let word = self.temporary(Class::B32);
        put!(self, "mov.b32 {word}, {bits:#x}");
        word
    }

    /// Converts the integer in the low bits of each half of `bytes`.
    ///
    /// The last place of 128 in bf16, and of 1,024 in f16, is worth 1. So an integer that is written into the mantissa
    /// of that number is added to it, and a subtraction leaves the integer. A signed one is first made positive, by
    /// flipping its sign bit.
    fn pair_from_integers(&mut self, format: Format, d: Operand, bytes: Operand, Field { bits, is_signed }: Field) {
        let both = |half: u32| half * 0x1_0001;
        let base = if format == Format::Bf16 { 0x4300 } else { 0x6400 };
        let combine = |w: &mut Self, mask: u32, constant: u32, table: u8| {
            let word = w.temporary(Class::B32);
            put!(w, "lop3.b32 {word}, {bytes}, {:#x}, {:#x}, {table:#x}", both(mask), both(constant));
            word
        };
        if format == Format::F16 || bits < 8 {
            let zero = base | u32::from(is_signed) << (bits - 1);
            let (biased, zero) = (combine(self, (1 << bits) - 1, zero, MASK_AND_FLIP), self.constant_word(both(zero)));
            return self.packed_arithmetic(Binary::Sub, format, d, biased, zero);
        }
        // A bf16 has room for only seven bits. The eighth lands in the exponent, where it turns 128 into 256.
        let [low, top] = [0x7f, 0x80].map(|mask| combine(self, mask, base, MASK_AND_SET));
        if is_signed {
            return self.packed_arithmetic(Binary::Sub, format, d, low, top);
        }
        let (offset, twice_base) = (self.temporary(Class::B32), self.constant_word(both(base | 0x80)));
        self.packed_arithmetic(Binary::Sub, format, offset, top, twice_base);
        self.packed_arithmetic(Binary::Add, format, d, low, offset);
    }
}
