//! Conversions to and from the two 8-bit floats that the hardware knows.
//!
//! From sm_89 on, one `cvt` encodes two values. It saturates, where the kernel IR overflows to a NaN or an infinity. In
//! both formats that is the encoding right after the greatest finite one, so an overflow is put right by adding 1.

use ferrox_kernel_ir::{Binary, Expr, Reg, Unary};

use crate::halves::{Format, Halves, Step};
use crate::operand::{Class, Operand};
use crate::uses::Uses;
use crate::writer::Writer;

#[derive(Clone, Copy, PartialEq)]
struct Float8 {
    name: &'static str,
    mantissa_bits: u32,
    bias: u32,
    greatest: f32,
    /// The greatest F32 that does not overflow. It is the tie above `greatest`, unless that rounds up.
    limit: f32,
    /// The value that the encoding of an overflow would have, if it were a number.
    overflow: f32,
}

const E4M3: Float8 = Float8 { name: "e4m3", mantissa_bits: 3, bias: 7, greatest: 448.0, limit: 464.0, overflow: 480.0 };
const E5M2: Float8 = Float8 {
    name: "e5m2",
    mantissa_bits: 2,
    bias: 15,
    greatest: 57344.0,
    limit: 61440f32.next_down(),
    overflow: 65536.0,
};

/// The encoding of 256 in f16, which is the ratio between the numbers that f16 and e4m3 give to the same exponent.
const E4M3_REBIAS: u32 = 0x5c00;

/// An `EncodeE4m3` or an `EncodeE5m2`, with what is known of its operand.
#[derive(Clone, Copy)]
pub(crate) struct Encoding {
    format: Float8,
    operand: Reg,
    /// What `cvt` reads. This is the operand before it was clamped, if saturation does the same.
    pub source: Reg,
    may_overflow: bool,
}

impl Encoding {
    pub fn of(uses: &Uses, halves: &Halves, expr: Expr) -> Option<Self> {
        let (format, operand) = match expr {
            Expr::Unary(Unary::EncodeE4m3, operand) => (E4M3, operand),
            Expr::Unary(Unary::EncodeE5m2, operand) => (E5M2, operand),
            _ => return None,
        };
        let unknown = Self { format, operand, source: operand, may_overflow: true };
        Some(match clamp(uses, halves, operand) {
            Some((source, bounds)) if bounds == [-format.greatest, format.greatest] => {
                Self { source, may_overflow: false, ..unknown }
            }
            Some((_, bounds)) if bounds.iter().all(|bound| bound.abs() <= format.limit) => {
                Self { may_overflow: false, ..unknown }
            }
            _ => unknown,
        })
    }
}

/// If the F32 `value` is another one clamped between constants: that one, and the lower and the upper bound.
fn clamp(uses: &Uses, halves: &Halves, value: Reg) -> Option<(Reg, [f32; 2])> {
    let extremum = |mut value| {
        // The lesser or greater of two f16 is not changed by its encoding and decoding.
        if let Expr::Unary(Unary::DecodeF16, half) = uses.definition(value)?
            && let Some(Step::Arithmetic(Binary::Min | Binary::Max, _)) = halves.step(half)
        {
            value = uses.definition(half)?.operands()[0];
        }
        let Expr::Binary(op, a, b) = uses.definition(value)? else { return None };
        let (bound, other) = [(a, b), (b, a)].into_iter().find_map(|(a, b)| Some((uses.constant(a)?, b)))?;
        Some((op, f32::from_bits(bound as u32), other))
    };
    let (outer, outer_bound, inner) = extremum(value)?;
    match (outer, extremum(inner)?) {
        (Binary::Min, (Binary::Max, lower, source)) => Some((source, [lower, outer_bound])),
        (Binary::Max, (Binary::Min, upper, source)) => Some((source, [outer_bound, upper])),
        _ => None,
    }
}

impl Writer<'_> {
    pub fn encode_float8(&mut self, d: Operand, expr: Expr) {
        let encoding = Encoding::of(&self.uses, &self.halves, expr).expect("it encodes an 8-bit float");
        if self.isa.has_float8() { self.encode_together(d, &[encoding]) } else { self.encode_by_addition(d, encoding) }
    }

    /// A word whose low bytes hold the two or four `values`, if they can be encoded straight into it.
    pub fn encoded_word(&mut self, values: &[Reg]) -> Option<Operand> {
        let encoding = |&value: &Reg| Encoding::of(&self.uses, &self.halves, self.uses.definition(value)?);
        let encodings: Vec<_> = values.iter().map(encoding).collect::<Option<_>>()?;
        (self.isa.has_float8() && encodings.iter().all(|encoding| encoding.format == encodings[0].format)).then(|| {
            let word = self.temporary(Class::B32);
            self.encode_together(word, &encodings);
            word
        })
    }

    fn encode_together(&mut self, d: Operand, encodings: &[Encoding]) {
        let Float8 { name, limit, .. } = encodings[0].format;
        let convert = |pair: &[Encoding]| {
            let (half, low) = (self.temporary(Class::B16), self.operand(pair[0].source));
            let high = pair.get(1).map_or(Operand::single(0.0), |high| self.operand(high.source));
            put!(self, "cvt.rn.satfinite.{name}x2.f32 {half}, {high}, {low}");
            half
        };
        match encodings.chunks(2).map(convert).collect::<Vec<_>>()[..] {
            [low, high] => put!(self, "mov.b32 {d}, {{{low}, {high}}}"),
            [low] => put!(self, "cvt.u32.u16 {d}, {low}"),
            _ => unreachable!("a word has four bytes"),
        }
        for (byte, encoding) in encodings.iter().enumerate().filter(|(_, encoding)| encoding.may_overflow) {
            let (size, overflows) = (self.temporary(Class::B32), self.temporary(Class::Pred));
            let a = self.operand(encoding.source);
            put!(self, "abs.f32 {size}, {a}");
            put!(self, "setp.gt.f32 {overflows}, {size}, {}", Operand::single(limit));
            put!(self, "@{overflows} add.u32 {d}, {d}, {:#x}", 1 << (8 * byte));
        }
    }

    /// For cards without the instruction. Adding a power of two whose last place is the result's last place rounds the
    /// magnitude. Scaling it into the lowest exponents of F32 then lines up the two encodings, subnormals included.
    fn encode_by_addition(&mut self, d: Operand, Encoding { format, operand, .. }: Encoding) {
        let Float8 { mantissa_bits, bias, overflow, .. } = format;
        let (a, dropped) = (self.operand(operand), 23 - mantissa_bits);
        let [size, anchor, sign] = [(); 3].map(|_| self.temporary(Class::B32));
        put!(self, "abs.f32 {size}, {a}");
        // This makes an overflow of a NaN too, which is right for e4m3.
        put!(self, "min.f32 {size}, {size}, {}", Operand::single(overflow));
        put!(self, "and.b32 {anchor}, {size}, 0x7f800000");
        put!(self, "max.u32 {anchor}, {anchor}, {:#x}", (128 - bias) << 23);
        put!(self, "add.u32 {anchor}, {anchor}, {:#x}", dropped << 23);
        put!(self, "add.rn.f32 {size}, {size}, {anchor}");
        put!(self, "sub.rn.f32 {size}, {size}, {anchor}");
        put!(self, "mul.rn.f32 {size}, {size}, {}", Operand::single(f32::from_bits(bias << 23)));
        put!(self, "shr.u32 {size}, {size}, {dropped}");
        if format == E5M2 {
            let is_nan = self.temporary(Class::Pred);
            put!(self, "setp.nan.f32 {is_nan}, {a}, {a}");
            put!(self, "selp.b32 {size}, 0x7f, {size}, {is_nan}");
        }
        put!(self, "shr.u32 {sign}, {}, 24", a.bits());
        put!(self, "and.b32 {sign}, {sign}, 0x80");
        put!(self, "or.b32 {d}, {size}, {sign}");
    }

    pub fn e4m3_to_f16(&mut self, d: Operand, byte: Reg) {
        let (pair, (word, at)) = (self.temporary(Class::B32), self.byte_of(byte));
        if self.isa.has_float8() {
            // The byte's neighbour is converted too, so that the assembler can use one instruction for both.
            let bytes = self.half_of(word, at / 2);
            put!(self, "cvt.rn.f16x2.e4m3x2 {pair}, {bytes}");
        } else {
            self.pair_from_e4m3(pair, [byte; 2]);
        }
        let half = self.half_of(pair, at % 2);
        put!(self, "cvt.u32.u16 {d}, {half}");
    }

    pub fn pair_from_e4m3(&mut self, d: Operand, bytes: [Reg; 2]) {
        if self.isa.has_float8() {
            let [(first, from), (second, to)] = bytes.map(|byte| self.byte_of(byte));
            let are_neighbours = first == second && from.is_multiple_of(2) && to == from + 1;
            let (word, half) = match are_neighbours {
                true => (first, from / 2),
                false => (self.permute_bytes(bytes, |low, high| low + 0x10 * high), 0),
            };
            let half = self.half_of(word, half);
            return put!(self, "cvt.rn.f16x2.e4m3x2 {d}, {half}");
        }
        // Each byte becomes the sign and the low exponent bits of an f16. Adding 1 to the magnitude of a NaN, and of
        // nothing else, carries into the bit above it, which then completes an exponent of all ones.
        let high = self.permute_bytes(bytes, |low, high| 0x11 * low + 0x1100 * high);
        let [magnitude, carry, sign] = [(); 3].map(|_| self.temporary(Class::B32));
        put!(self, "shr.u32 {magnitude}, {high}, 1");
        put!(self, "and.b32 {magnitude}, {magnitude}, 0x3f803f80");
        put!(self, "add.u32 {carry}, {magnitude}, 0x00800080");
        put!(self, "and.b32 {carry}, {carry}, 0x40004000");
        put!(self, "and.b32 {sign}, {high}, 0x80008000");
        put!(self, "or.b32 {magnitude}, {magnitude}, {carry}");
        put!(self, "or.b32 {magnitude}, {magnitude}, {sign}");
        let rebias = self.constant_word(E4M3_REBIAS * 0x1_0001);
        self.packed_arithmetic(Binary::Mul, Format::F16, d, magnitude, rebias);
    }

    /// An e5m2 is the high byte of the f16 that has its value.
    pub fn pair_from_e5m2(&mut self, d: Operand, bytes: [Reg; 2]) {
        let [(first, from), (second, to)] = bytes.map(|byte| self.byte_of(byte));
        if first == second {
            return put!(self, "prmt.b32 {d}, {first}, 0, {:#06x}", 0x0404 + 0x10 * from + 0x1000 * to);
        }
        let both = self.permute_bytes(bytes, |low, high| 0x10 * low + 0x1000 * high);
        put!(self, "and.b32 {d}, {both}, 0xff00ff00");
    }
}
