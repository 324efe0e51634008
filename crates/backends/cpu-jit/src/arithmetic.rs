//! The kernel IR's arithmetic on one scalar or vector, in the ops that every processor has.

use ferrox_kernel_ir::Comparison::{Lt, LtUnsigned, Ne};
use ferrox_kernel_ir::Type::{F32, I32, I64};
use ferrox_kernel_ir::{Binary, Type, Unary};

use crate::builder::{Builder, integer};
use crate::ir::{Op, Rounding, Value, signed};

pub const SHIFT_RIGHT: Op = Op::ShiftRight { signed: false };
pub const LOW_HALF: u64 = 0xffff_ffff;
/// The difference between the exponent biases of f32 and f16, in the place of an f32's exponent.
const F16_REBIAS: u64 = (127 - 15) << 23;
const F16_INFINITY: u64 = 0x7c00;
const F32_INFINITY: u64 = 0x7f80_0000;

fn sign_bit(ty: Type) -> u64 {
    1 << (ty.bits() - 1)
}

impl Builder {
    /// `None` for an op that only a GPU has.
    pub fn unary(&mut self, op: Unary, ty: Type, x: Value) -> Option<Value> {
        Some(match op {
            Unary::Neg => self.negated(ty, x),
            Unary::Abs if ty.is_float() => self.with(Op::And, integer(ty), x, !sign_bit(ty)),
            Unary::Abs => {
                let sign = self.sign(ty, x);
                self.negated_where(ty, x, sign)
            }
            Unary::Not => self.with(Op::Xor, ty, x, u64::MAX),
            Unary::Sqrt => self.op(Op::Sqrt, ty, &[x]),
            Unary::Floor => self.op(Op::Round(Rounding::Down), ty, &[x]),
            Unary::Ceil => self.op(Op::Round(Rounding::Up), ty, &[x]),
            Unary::Trunc => self.op(Op::Round(Rounding::TowardZero), ty, &[x]),
            Unary::RoundEven => self.op(Op::Round(Rounding::Nearest), ty, &[x]),
            Unary::Popcount => self.popcount(ty, x),
            Unary::LeadingZeros => {
                let filled =
                    (0..ty.bits().ilog2()).fold(x, |x, step| self.combine_with_shifted(Op::Or, ty, x, 1 << step));
                let zeros = self.with(Op::Xor, ty, filled, u64::MAX);
                self.popcount(ty, zeros)
            }
            Unary::RoundToBf16 => self.round_to_bf16(x),
            Unary::EncodeF16 => self.encode_f16(x),
            Unary::DecodeF16 => self.decode_f16(x),
            Unary::Exp2Approx | Unary::Log2Approx | Unary::RsqrtApprox | Unary::RecipApprox => return None,
            Unary::TanhApprox | Unary::EncodeE4m3 | Unary::EncodeE5m2 | Unary::E4m3ToF16 => return None,
        })
    }

    /// A shift's count has the type `ty` too, and only a scalar integer may be divided by one that is not constant.
    /// `None` for an op that only a GPU has.
    pub fn binary(&mut self, op: Binary, ty: Type, x: Value, y: Value) -> Option<Value> {
        let is_wide_vector = ty == I64 && self.is_vector(x);
        let direct = match op {
            Binary::Add => Op::Add,
            Binary::Sub => Op::Sub,
            Binary::And => Op::And,
            Binary::Or => Op::Or,
            Binary::Xor => Op::Xor,
            Binary::ShiftLeft => Op::ShiftLeft,
            Binary::ShiftRightUnsigned => SHIFT_RIGHT,
            Binary::ShiftRight if is_wide_vector => {
                let sign = self.sign(ty, x);
                let magnitude = self.op(Op::Xor, ty, &[x, sign]);
                let shifted = self.op(SHIFT_RIGHT, ty, &[magnitude, y]);
                return Some(self.op(Op::Xor, ty, &[shifted, sign]));
            }
            Binary::ShiftRight => Op::ShiftRight { signed: true },
            Binary::Div if ty.is_float() => Op::Div { signed: true },
            Binary::Mul => return Some(self.product(ty, x, y)),
            Binary::MulHighUnsigned => return Some(self.high_product(ty, x, y)),
            Binary::Div | Binary::DivUnsigned | Binary::Rem | Binary::RemUnsigned => {
                return Some(self.divide(op, ty, x, y));
            }
            Binary::Min | Binary::Max if ty.is_float() => return Some(self.float_extreme(op, ty, x, y)),
            Binary::Min | Binary::Max | Binary::MinUnsigned | Binary::MaxUnsigned => {
                return Some(self.integer_extreme(op, ty, x, y));
            }
            Binary::CopySign => {
                let parts = [(x, !sign_bit(ty)), (y, sign_bit(ty))];
                let parts = parts.map(|(value, mask)| self.with(Op::And, integer(ty), value, mask));
                return Some(self.op(Op::Or, integer(ty), &parts));
            }
            Binary::DivApprox => return None,
        };
        Some(self.op(direct, ty, &[x, y]))
    }

    pub fn float(&mut self, ty: Type, number: f64) -> Value {
        self.pattern(ty, |_| if ty == F32 { (number as f32).to_bits().into() } else { number.to_bits() })
    }

    fn negated(&mut self, ty: Type, x: Value) -> Value {
        if ty.is_float() {
            return self.with(Op::Xor, integer(ty), x, sign_bit(ty));
        }
        let zero = self.like(x, ty, 0);
        self.op(Op::Sub, ty, &[zero, x])
    }

    /// All ones where `x` is negative.
    fn sign(&mut self, ty: Type, x: Value) -> Value {
        if ty == I64 && self.is_vector(x) {
            let zero = self.like(x, ty, 0);
            return self.compare(Lt, ty, x, zero);
        }
        self.with(Op::ShiftRight { signed: true }, ty, x, u64::from(ty.bits()) - 1)
    }

    fn negated_where(&mut self, ty: Type, x: Value, sign: Value) -> Value {
        let flipped = self.op(Op::Xor, ty, &[x, sign]);
        self.op(Op::Sub, ty, &[flipped, sign])
    }

    /// `x op (x >> distance)`.
    fn combine_with_shifted(&mut self, op: Op, ty: Type, x: Value, distance: u64) -> Value {
        let shifted = self.with(SHIFT_RIGHT, ty, x, distance);
        self.op(op, ty, &[x, shifted])
    }

    fn popcount(&mut self, ty: Type, x: Value) -> Value {
        (0..ty.bits().ilog2()).fold(x, |counts, step| {
            let width = 1 << step;
            let upper = self.with(SHIFT_RIGHT, ty, counts, width);
            let fields = [counts, upper].map(|value| self.with(Op::And, ty, value, u64::MAX / ((1 << width) + 1)));
            self.op(Op::Add, ty, &fields)
        })
    }

    fn integer_extreme(&mut self, op: Binary, ty: Type, x: Value, y: Value) -> Value {
        let (signed, is_least) =
            (matches!(op, Binary::Min | Binary::Max), matches!(op, Binary::Min | Binary::MinUnsigned));
        if ty == I32 && self.is_vector(x) {
            return self.op(if is_least { Op::Min { signed } } else { Op::Max { signed } }, ty, &[x, y]);
        }
        let is_less = self.compare(if signed { Lt } else { LtUnsigned }, ty, x, y);
        if is_least { self.select(is_less, x, y) } else { self.select(is_less, y, x) }
    }

    fn float_extreme(&mut self, op: Binary, ty: Type, x: Value, y: Value) -> Value {
        let plain = if op == Binary::Min { Op::Min { signed: true } } else { Op::Max { signed: true } };
        let infinity = if ty == F32 { F32_INFINITY } else { f64::INFINITY.to_bits() };
        for (bound, other) in [(y, x), (x, y)] {
            if self.known(bound, ty).is_some_and(|bits| (1..=infinity).contains(&(bits & !sign_bit(ty)))) {
                return self.op(plain, ty, &[bound, other]);
            }
        }
        if op == Binary::Max {
            let [x, y] = [x, y].map(|value| self.negated(ty, value));
            let least = self.float_extreme(Binary::Min, ty, x, y);
            return self.negated(ty, least);
        }
        // The two orders differ only for a NaN and for zeros, and then the union of their bits is right.
        let orders = [[x, y], [y, x]].map(|operands| self.op(plain, ty, &operands));
        self.op(Op::Or, integer(ty), &orders)
    }

    fn product(&mut self, ty: Type, x: Value, y: Value) -> Value {
        if ty != I64 || !self.is_vector(x) {
            return self.op(Op::Mul, ty, &[x, y]);
        }
        let [low, left, right, _] = self.partial_products(x, y);
        let middle = self.op(Op::Add, I64, &[left, right]);
        let middle = self.with(Op::ShiftLeft, I64, middle, 32);
        self.op(Op::Add, I64, &[low, middle])
    }

    /// The four products of the 32-bit halves of `x` and `y`, from the least significant to the most.
    fn partial_products(&mut self, x: Value, y: Value) -> [Value; 4] {
        let [x_high, y_high] = [x, y].map(|value| self.with(SHIFT_RIGHT, I64, value, 32));
        [[x, y], [x_high, y], [x, y_high], [x_high, y_high]].map(|factors| self.op(Op::MulWide, I64, &factors))
    }

    fn high_product(&mut self, ty: Type, x: Value, y: Value) -> Value {
        if !self.is_vector(x) && ty == I64 {
            return self.op(Op::MulHigh, ty, &[x, y]);
        }
        if !self.is_vector(x) {
            let factors = [x, y].map(|value| self.op(Op::Resize { signed: false }, I64, &[value]));
            let product = self.op(Op::Mul, I64, &factors);
            let high = self.with(SHIFT_RIGHT, I64, product, 32);
            return self.op(Op::Resize { signed: false }, I32, &[high]);
        }
        let [low, left, right, high] = self.partial_products(x, y);
        let carry = self.with(SHIFT_RIGHT, I64, low, 32);
        if ty == I32 {
            let odd = self.with(Op::And, I64, high, !LOW_HALF);
            return self.op(Op::Or, I64, &[carry, odd]);
        }
        let left = self.op(Op::Add, I64, &[left, carry]);
        let rest = self.with(Op::And, I64, left, LOW_HALF);
        let right = self.op(Op::Add, I64, &[right, rest]);
        [left, right].into_iter().fold(high, |sum, middle| {
            let carry = self.with(SHIFT_RIGHT, I64, middle, 32);
            self.op(Op::Add, I64, &[sum, carry])
        })
    }

    fn divide(&mut self, op: Binary, ty: Type, x: Value, y: Value) -> Value {
        let (is_signed, is_quotient) =
            (matches!(op, Binary::Div | Binary::Rem), matches!(op, Binary::Div | Binary::DivUnsigned));
        let Some(divisor) = self.known(y, ty) else {
            let op = if is_quotient { Op::Div { signed: is_signed } } else { Op::Rem { signed: is_signed } };
            return self.effect(op, ty, false, &[x, y]);
        };
        let quotient = if is_signed {
            let (divisor, sign) = (signed(divisor, ty), self.sign(ty, x));
            let magnitude = self.negated_where(ty, x, sign);
            let quotient = self.quotient(ty, magnitude, divisor.unsigned_abs());
            let sign = self.with(Op::Xor, ty, sign, (divisor >> 63) as u64);
            self.negated_where(ty, quotient, sign)
        } else {
            self.quotient(ty, x, divisor)
        };
        if is_quotient {
            return quotient;
        }
        let multiple = self.product(ty, quotient, y);
        self.op(Op::Sub, ty, &[x, multiple])
    }

    /// Divides by a constant, by Granlund and Montgomery's method. A divisor of zero is in code that never runs.
    fn quotient(&mut self, ty: Type, x: Value, divisor: u64) -> Value {
        if divisor.count_ones() <= 1 {
            return self.with(SHIFT_RIGHT, ty, x, divisor.max(1).ilog2().into());
        }
        let excess = (2 << divisor.ilog2()) - u128::from(divisor);
        let multiplier = self.like(x, ty, ((excess << ty.bits()) / u128::from(divisor)) as u64 + 1);
        let high = self.high_product(ty, x, multiplier);
        let rest = self.op(Op::Sub, ty, &[x, high]);
        let half = self.with(SHIFT_RIGHT, ty, rest, 1);
        let sum = self.op(Op::Add, ty, &[high, half]);
        self.with(SHIFT_RIGHT, ty, sum, divisor.ilog2().into())
    }

    fn round_to_bf16(&mut self, x: Value) -> Value {
        let (rounded, quiet) = (self.round_off(x, 16), self.with(Op::Or, I32, x, 1 << 22));
        let is_nan = self.compare(Ne, F32, x, x);
        let chosen = self.select(is_nan, quiet, rounded);
        self.with(Op::And, I32, chosen, 0xffff_0000)
    }

    fn encode_f16(&mut self, x: Value) -> Value {
        let magnitude = self.with(Op::And, I32, x, 0x7fff_ffff);
        let rebiased = self.with(Op::Sub, I32, magnitude, F16_REBIAS);
        let rounded = self.round_off(rebiased, 13);
        let normal = self.with(SHIFT_RIGHT, I32, rounded, 13);
        let normal = self.with(Op::Min { signed: false }, I32, normal, F16_INFINITY);

        // The last place of 0.5 is f16's least subnormal, so adding it rounds to a multiple of that.
        let sum = self.with(Op::Add, F32, magnitude, 0.5f32.to_bits().into());
        let subnormal = self.with(Op::And, I32, sum, 0x7ff);

        let [least_normal, nan] = [F16_REBIAS + (1 << 23), 0x7e00].map(|bits| self.like(x, I32, bits));
        let (is_subnormal, is_nan) = (self.compare(Lt, I32, magnitude, least_normal), self.compare(Ne, F32, x, x));
        let number = self.select(is_subnormal, subnormal, normal);
        let (unsigned, high) = (self.select(is_nan, nan, number), self.with(SHIFT_RIGHT, I32, x, 16));
        let sign = self.with(Op::And, I32, high, 0x8000);
        self.op(Op::Or, I32, &[sign, unsigned])
    }

    fn decode_f16(&mut self, x: Value) -> Value {
        let magnitude = self.with(Op::And, I32, x, 0x7fff);
        let aligned = self.with(Op::ShiftLeft, I32, magnitude, 13);
        let (normal, other) =
            (self.with(Op::Add, I32, aligned, F16_REBIAS), self.with(Op::Or, I32, aligned, F32_INFINITY));
        // Scaling a whole number spares the processor a subnormal f32, over which it would take a hundred cycles.
        let whole = self.op(Op::ToFloat, F32, &[magnitude]);
        let subnormal = self.with(Op::Mul, F32, whole, 2f32.powi(-24).to_bits().into());
        let unsigned =
            [(F16_INFINITY, normal), (1 << 10, subnormal)].into_iter().fold(other, |above, (limit, below)| {
                let limit = self.like(x, I32, limit);
                let is_below = self.compare(Lt, I32, magnitude, limit);
                self.select(is_below, below, above)
            });
        let sign = self.with(Op::And, I32, x, 0x8000);
        let sign = self.with(Op::ShiftLeft, I32, sign, 16);
        self.op(Op::Or, I32, &[sign, unsigned])
    }

    /// Adds what makes dropping the low `count` bits round to nearest, ties to even.
    fn round_off(&mut self, bits: Value, count: u64) -> Value {
        let kept = self.with(SHIFT_RIGHT, I32, bits, count);
        let (odd, biased) = (self.with(Op::And, I32, kept, 1), self.with(Op::Add, I32, bits, (1 << (count - 1)) - 1));
        self.op(Op::Add, I32, &[biased, odd])
    }
}
