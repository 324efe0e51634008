//! Conversions of a run of vectors, whose number changes with the width of their lanes.

use ferrox_kernel_ir::Comparison::{Eq, Le, LtUnsigned};
use ferrox_kernel_ir::Type::{self, F32, F64, I32, I64};

use crate::arithmetic::{LOW_HALF, SHIFT_RIGHT};
use crate::builder::Builder;
use crate::ir::{Op, Rounding, Value, Values};

/// Adding this to a whole f64 of up to 51 bits leaves that number in the low bits of the sum.
const ALIGNER: f64 = (3u64 << 51) as f64;

impl Builder {
    /// As [`ferrox_kernel_ir::Expr::Convert`]. A lone vector that is narrowed fills both halves of the result.
    pub fn convert(&mut self, parts: &[Value], from: Type, to: Type, signed: bool) -> Values {
        let each = |b: &mut Self, convert: &dyn Fn(&mut Self, Value) -> Value| -> Values {
            parts.iter().map(|&part| convert(b, part)).collect()
        };
        let (halfway, through) = match (from, to) {
            _ if from == to => return parts.into(),
            (I32, I64) | (F32, F64) => return self.widen(parts, to, signed),
            (I64, I32) => return self.narrow(parts, 2),
            (F64, F32) => {
                let halves = each(self, &|b, x| b.op(Op::Demote, F32, &[x]));
                return self.narrow(&halves, 1);
            }
            (I32, F32) => return each(self, &|b, x| b.single_from_integer(x, signed)),
            (I64, F64) => return each(self, &|b, x| b.double_from_integer(x, signed)),
            (F32, I32) if signed => return each(self, &Self::integer_from_single),
            (I32, _) => (self.widen(parts, I64, signed), I64),
            (F32, _) => (self.widen(parts, F64, signed), F64),
            (F64, _) => (each(self, &|b, x| b.integer_from_double(x, to.bits(), signed)), I64),
            _ => (each(self, &|b, x| b.double_rounded_to_odd(x, signed)), F64),
        };
        self.convert(&halfway, through, to, signed)
    }

    /// The vector whose word `i` is word `source(i)` of `x`.
    pub fn permute(&mut self, x: Value, source: impl Fn(usize) -> usize) -> Value {
        let words = self.vector_bytes() / 4;
        let pattern = self.pattern(I32, |word| (source(word) % words) as u64);
        self.op(Op::Permute, I32, &[x, pattern])
    }

    fn widen(&mut self, parts: &[Value], to: Type, signed: bool) -> Values {
        let half = self.vector_bytes() / 8;
        let halves = |&part: &Value| {
            [part, self.permute(part, |word| word + half)].map(|low| self.op(Op::Widen { signed }, to, &[low]))
        };
        parts.iter().flat_map(halves).collect()
    }

    /// Makes one vector of each two, from their words that are `step` apart.
    fn narrow(&mut self, parts: &[Value], step: usize) -> Values {
        let half = self.vector_bytes() / 8;
        let is_low = self.pattern(I32, |word| if word < half { u64::MAX } else { 0 });
        let join = |pair: &[Value]| {
            let [low, high] = [pair[0], pair[pair.len() - 1]].map(|x| self.permute(x, |word| word % half * step));
            self.select(is_low, low, high)
        };
        parts.chunks(2).map(join).collect()
    }

    fn single_from_integer(&mut self, x: Value, signed: bool) -> Value {
        if signed {
            return self.op(Op::ToFloat, F32, &[x]);
        }
        let halves = [self.with(SHIFT_RIGHT, I32, x, 16), self.with(Op::And, I32, x, 0xffff)];
        let ([high, low], scale) = (halves.map(|half| self.op(Op::ToFloat, F32, &[half])), self.float(F32, 65536.0));
        self.op(Op::Fma, F32, &[high, scale, low])
    }

    /// Converts a 64-bit integer to an f64. Each half becomes the low bits of a float, so that only their sum rounds.
    fn double_from_integer(&mut self, x: Value, signed: bool) -> Value {
        let (low_bias, high_bias) = (2f64.powi(52), 2f64.powi(84) + if signed { 2f64.powi(63) } else { 0.0 });
        let (low, high) = (self.with(Op::And, I64, x, LOW_HALF), self.with(SHIFT_RIGHT, I64, x, 32));
        let low = self.with(Op::Or, I64, low, low_bias.to_bits());
        let high = self.with(Op::Xor, I64, high, high_bias.to_bits());
        let high = self.with(Op::Sub, F64, high, (high_bias + low_bias).to_bits());
        self.op(Op::Add, F64, &[high, low])
    }

    /// An f64 that rounds to the same f32 as the integer does.
    fn double_rounded_to_odd(&mut self, x: Value, signed: bool) -> Value {
        const DROPPED: u64 = (1 << 11) - 1;
        let dropped = self.with(Op::And, I64, x, DROPPED);
        let carry = self.with(Op::Add, I64, dropped, DROPPED);
        let sticky = self.op(Op::Or, I64, &[x, carry]);
        let coarse = self.with(Op::And, I64, sticky, !DROPPED);
        let centred = self.with(Op::Add, I64, x, if signed { 1 << 52 } else { 0 });
        let limit = self.like(x, I64, 1 << 53);
        let is_exact = self.compare(LtUnsigned, I64, centred, limit);
        let chosen = self.select(is_exact, x, coarse);
        self.double_from_integer(chosen, signed)
    }

    fn integer_from_single(&mut self, x: Value) -> Value {
        let truncated = self.op(Op::ToInteger, I32, &[x]);
        self.saturated(F32, x, truncated, 31)
    }

    /// Converts an f64 to an integer of `bits` bits, which stays in a 64-bit lane.
    fn integer_from_double(&mut self, x: Value, bits: u32, signed: bool) -> Value {
        let magnitude_bits = bits - u32::from(signed);
        let least = self.float(F64, if signed { -2f64.powi(magnitude_bits as i32) } else { 0.0 });
        let bounded = self.op(Op::Max { signed }, F64, &[x, least]);
        let whole = self.op(Op::Round(Rounding::TowardZero), F64, &[bounded]);
        let truncated = if bits == 32 {
            self.with(Op::Add, F64, whole, ALIGNER.to_bits())
        } else {
            let scaled = self.with(Op::Mul, F64, whole, 2f64.powi(-32).to_bits());
            let (high, scale) = (self.op(Op::Round(Rounding::Down), F64, &[scaled]), self.float(F64, -2f64.powi(32)));
            let low = self.op(Op::Fma, F64, &[high, scale, whole]);
            let [high, low] = [high, low].map(|half| self.with(Op::Add, F64, half, ALIGNER.to_bits()));
            let halves = [self.with(Op::ShiftLeft, I64, high, 32), self.with(Op::And, I64, low, LOW_HALF)];
            self.op(Op::Or, I64, &halves)
        };
        self.saturated(F64, x, truncated, magnitude_bits)
    }

    /// Corrects `truncated` where `x` is a NaN, or needs more than `bits`.
    fn saturated(&mut self, ty: Type, x: Value, truncated: Value, bits: u32) -> Value {
        let limit = self.float(ty, 2f64.powi(bits as i32));
        let [greatest, zero] = [u64::MAX >> (64 - bits), 0].map(|bits| self.like(x, ty, bits));
        let (overflows, is_number) = (self.compare(Le, ty, limit, x), self.compare(Eq, ty, x, x));
        let number = self.select(overflows, greatest, truncated);
        self.select(is_number, number, zero)
    }
}
