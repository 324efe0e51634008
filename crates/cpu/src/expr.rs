//! The Cranelift instructions for each expression. A predicate is a byte that holds 0 or 1.

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::immediates::{Ieee32, Ieee64};
use cranelift_codegen::ir::{self, InstBuilder, MemFlagsData, Value, types};
use ferrox_kernel::{Binary, Comparison, Expr, Type, Unary};
use ferrox_runtime::Result;
use smallvec::SmallVec;

use crate::lower::{Lowering, gpu_only};

/// The difference between the exponent biases of f32 and f16, in the place of an f32's exponent.
const F16_REBIAS: i64 = (127 - 15) << 23;
const F16_INFINITY: i64 = 0x7c00;
const F32_INFINITY: i64 = 0x7f80_0000;

pub(crate) fn machine_type(ty: Type) -> ir::Type {
    match ty {
        Type::Pred => types::I8,
        Type::I32 => types::I32,
        Type::I64 => types::I64,
        Type::F32 => types::F32,
        Type::F64 => types::F64,
    }
}

impl Lowering<'_> {
    /// `ty` is the type of the result.
    pub fn expr(&mut self, ty: Type, expr: Expr) -> Result<Value> {
        let operands: SmallVec<[_; 3]> = expr.operands().into_iter().map(|reg| self.get(reg)).collect();
        let types = &self.kernel.registers;
        Ok(match expr {
            Expr::Constant(bits) => self.constant(ty, bits),
            Expr::Thread => self.constant(ty, 0),
            Expr::Block => self.block,
            Expr::Scalar(index) => self.scalars[index as usize],
            Expr::Copy(_) => operands[0],
            Expr::Unary(op, _) => self.unary(op, ty, operands[0])?,
            Expr::Binary(op, ..) => self.binary(op, ty, operands[0], operands[1])?,
            Expr::Compare(comparison, a, _) => self.compare(comparison, types[a], operands[0], operands[1]),
            Expr::Fragment(..) => return Err(gpu_only("a fragment")),
            Expr::Fma(..) => self.b.ins().fma(operands[0], operands[1], operands[2]),
            Expr::Select(..) => self.select(ty, operands[0], operands[1], operands[2]),
            Expr::Convert { value, signed } => self.convert(types[value], ty, signed, operands[0]),
            Expr::Bitcast(_) => self.bitcast(ty, operands[0]),
        })
    }

    pub fn bitcast(&mut self, to: Type, value: Value) -> Value {
        self.b.ins().bitcast(machine_type(to), MemFlagsData::new(), value)
    }

    fn constant(&mut self, ty: Type, bits: u64) -> Value {
        match ty {
            Type::F32 => self.b.ins().f32const(Ieee32::with_bits(bits as u32)),
            Type::F64 => self.b.ins().f64const(Ieee64::with_bits(bits)),
            _ => self.b.ins().iconst(machine_type(ty), bits as i64),
        }
    }

    fn unary(&mut self, op: Unary, ty: Type, x: Value) -> Result<Value> {
        Ok(match op {
            Unary::Neg if ty.is_float() => self.b.ins().fneg(x),
            Unary::Neg => self.b.ins().ineg(x),
            Unary::Abs if ty.is_float() => self.b.ins().fabs(x),
            Unary::Abs => self.b.ins().iabs(x),
            Unary::Not if ty == Type::Pred => self.b.ins().icmp_imm_u(IntCC::Equal, x, 0),
            Unary::Not => self.b.ins().bnot(x),
            Unary::Sqrt => self.b.ins().sqrt(x),
            Unary::Floor => self.b.ins().floor(x),
            Unary::Ceil => self.b.ins().ceil(x),
            Unary::Trunc => self.b.ins().trunc(x),
            Unary::RoundEven => self.b.ins().nearest(x),
            Unary::Popcount => self.b.ins().popcnt(x),
            Unary::LeadingZeros => self.b.ins().clz(x),
            Unary::RoundToBf16 => self.round_to_bf16(x),
            Unary::EncodeF16 => self.encode_f16(x),
            Unary::DecodeF16 => self.decode_f16(x),
            Unary::Exp2Approx | Unary::Log2Approx | Unary::RsqrtApprox | Unary::RecipApprox => {
                return Err(gpu_only(format_args!("{op:?}")));
            }
        })
    }

    fn binary(&mut self, op: Binary, ty: Type, x: Value, y: Value) -> Result<Value> {
        let ins = self.b.ins();
        Ok(match op {
            Binary::Add if ty.is_float() => ins.fadd(x, y),
            Binary::Sub if ty.is_float() => ins.fsub(x, y),
            Binary::Mul if ty.is_float() => ins.fmul(x, y),
            Binary::Div if ty.is_float() => ins.fdiv(x, y),
            Binary::Min if ty.is_float() => ins.fmin(x, y),
            Binary::Max if ty.is_float() => ins.fmax(x, y),
            Binary::CopySign => ins.fcopysign(x, y),
            Binary::Add => ins.iadd(x, y),
            Binary::Sub => ins.isub(x, y),
            Binary::Mul => ins.imul(x, y),
            Binary::Div => ins.sdiv(x, y),
            Binary::DivUnsigned => ins.udiv(x, y),
            Binary::Rem => ins.srem(x, y),
            Binary::RemUnsigned => ins.urem(x, y),
            Binary::MulHighUnsigned => ins.umulhi(x, y),
            Binary::Min => ins.smin(x, y),
            Binary::Max => ins.smax(x, y),
            Binary::MinUnsigned => ins.umin(x, y),
            Binary::MaxUnsigned => ins.umax(x, y),
            Binary::And => ins.band(x, y),
            Binary::Or => ins.bor(x, y),
            Binary::Xor => ins.bxor(x, y),
            Binary::ShiftLeft => ins.ishl(x, y),
            Binary::ShiftRight => ins.sshr(x, y),
            Binary::ShiftRightUnsigned => ins.ushr(x, y),
            Binary::DivApprox => return Err(gpu_only("DivApprox")),
        })
    }

    fn compare(&mut self, comparison: Comparison, ty: Type, x: Value, y: Value) -> Value {
        let (float, integer) = match comparison {
            Comparison::Eq => (FloatCC::Equal, IntCC::Equal),
            Comparison::Ne => (FloatCC::NotEqual, IntCC::NotEqual),
            Comparison::Lt => (FloatCC::LessThan, IntCC::SignedLessThan),
            Comparison::Le => (FloatCC::LessThanOrEqual, IntCC::SignedLessThanOrEqual),
            Comparison::LtUnsigned => (FloatCC::LessThan, IntCC::UnsignedLessThan),
            Comparison::LeUnsigned => (FloatCC::LessThanOrEqual, IntCC::UnsignedLessThanOrEqual),
        };
        if ty.is_float() { self.b.ins().fcmp(float, x, y) } else { self.b.ins().icmp(integer, x, y) }
    }

    /// On x86 Cranelift selects between floats with a branch, which data would mispredict, so they go as integers.
    fn select(&mut self, ty: Type, condition: Value, x: Value, y: Value) -> Value {
        if !ty.is_float() || !cfg!(target_arch = "x86_64") {
            return self.b.ins().select(condition, x, y);
        }
        let [x, y] = [x, y].map(|value| self.bitcast(if ty == Type::F32 { Type::I32 } else { Type::I64 }, value));
        let bits = self.b.ins().select(condition, x, y);
        self.bitcast(ty, bits)
    }

    fn convert(&mut self, from: Type, to: Type, signed: bool, x: Value) -> Value {
        let (ins, result) = (self.b.ins(), machine_type(to));
        match (from.is_float(), to.is_float()) {
            (true, true) if to == Type::F64 => ins.fpromote(result, x),
            (true, true) => ins.fdemote(result, x),
            (true, false) if signed => ins.fcvt_to_sint_sat(result, x),
            (true, false) => ins.fcvt_to_uint_sat(result, x),
            (false, true) if signed => ins.fcvt_from_sint(result, x),
            (false, true) => ins.fcvt_from_uint(result, x),
            (false, false) if to == Type::I32 => ins.ireduce(result, x),
            (false, false) if signed => ins.sextend(result, x),
            (false, false) => ins.uextend(result, x),
        }
    }

    fn round_to_bf16(&mut self, x: Value) -> Value {
        let bits = self.bitcast(Type::I32, x);
        let (rounded, quiet) = (self.round_off(bits, 16), self.b.ins().bor_imm_u(bits, 1 << 22));
        let is_nan = self.b.ins().fcmp(FloatCC::Unordered, x, x);
        let chosen = self.b.ins().select(is_nan, quiet, rounded);
        let high = self.b.ins().band_imm_u(chosen, 0xffff_0000);
        self.bitcast(Type::F32, high)
    }

    fn encode_f16(&mut self, x: Value) -> Value {
        let bits = self.bitcast(Type::I32, x);
        let magnitude = self.b.ins().band_imm_u(bits, 0x7fff_ffff);

        let rebiased = self.b.ins().iadd_imm_s(magnitude, -F16_REBIAS);
        let rounded = self.round_off(rebiased, 13);
        let (normal, infinity) = (self.b.ins().ushr_imm_u(rounded, 13), self.constant(Type::I32, F16_INFINITY as u64));
        let normal = self.b.ins().umin(normal, infinity);

        // The last place of 0.5 is f16's least subnormal, so adding it rounds to a multiple of that.
        let (absolute, half) = (self.b.ins().fabs(x), self.b.ins().f32const(0.5));
        let sum = self.b.ins().fadd(absolute, half);
        let sum = self.bitcast(Type::I32, sum);
        let subnormal = self.b.ins().band_imm_u(sum, 0x7ff);

        let is_subnormal = self.b.ins().icmp_imm_u(IntCC::UnsignedLessThan, magnitude, F16_REBIAS + (1 << 23));
        let is_nan = self.b.ins().icmp_imm_u(IntCC::UnsignedGreaterThan, magnitude, F32_INFINITY);
        let (number, nan) = (self.b.ins().select(is_subnormal, subnormal, normal), self.constant(Type::I32, 0x7e00));
        let (unsigned, high) = (self.b.ins().select(is_nan, nan, number), self.b.ins().ushr_imm_u(bits, 16));
        let sign = self.b.ins().band_imm_u(high, 0x8000);
        self.b.ins().bor(sign, unsigned)
    }

    fn decode_f16(&mut self, x: Value) -> Value {
        let magnitude = self.b.ins().band_imm_u(x, 0x7fff);
        let aligned = self.b.ins().ishl_imm_u(magnitude, 13);

        // A multiplication corrects the exponent's bias, and normalises a subnormal too.
        let (small, scale) = (self.bitcast(Type::F32, aligned), self.b.ins().f32const(2f32.powi(127 - 15)));
        let finite = self.b.ins().fmul(small, scale);
        let (finite, other) = (self.bitcast(Type::I32, finite), self.b.ins().bor_imm_u(aligned, F32_INFINITY));

        let is_finite = self.b.ins().icmp_imm_u(IntCC::UnsignedLessThan, magnitude, F16_INFINITY);
        let (unsigned, sign) = (self.b.ins().select(is_finite, finite, other), self.b.ins().band_imm_u(x, 0x8000));
        let sign = self.b.ins().ishl_imm_u(sign, 16);
        let bits = self.b.ins().bor(sign, unsigned);
        self.bitcast(Type::F32, bits)
    }

    /// Adds what makes dropping the low `count` bits round to nearest, ties to even.
    fn round_off(&mut self, bits: Value, count: i64) -> Value {
        let kept = self.b.ins().ushr_imm_u(bits, count);
        let (odd, biased) = (self.b.ins().band_imm_u(kept, 1), self.b.ins().iadd_imm_u(bits, (1 << (count - 1)) - 1));
        self.b.ins().iadd(biased, odd)
    }
}
