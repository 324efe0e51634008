//! The registers of a block's threads, and the meaning of each expression.

use std::cell::Cell;

use ferrox_ir::{ElementType, FloatFormat};
use ferrox_kernel_ir::{Binary, Comparison, Expr, Kernel, Reg, Type, Unary};
use half::{bf16, f16};

use crate::{Cause, Fault, fragment};

/// Each register's bits in each thread, zero-extended.
pub(crate) struct Registers<'a> {
    kernel: &'a Kernel,
    bits: Vec<Cell<u64>>,
}

/// A view of a register's bits.
trait Value: Copy {
    fn decode(bits: u64) -> Self;
    fn encode(self) -> u64;
}

macro_rules! values {
    ($($ty:ty: $decode:expr, $encode:expr;)*) => {$(
        impl Value for $ty {
            #[inline(always)]
            fn decode(bits: u64) -> Self {
                ($decode)(bits)
            }

            #[inline(always)]
            fn encode(self) -> u64 {
                ($encode)(self)
            }
        }
    )*};
}

values! {
    bool: |bits| bits != 0, u64::from;
    u32: |bits| bits as u32, u64::from;
    i32: |bits| bits as i32, |value| u64::from(value as u32);
    u64: |bits| bits, |value| value;
    i64: |bits| bits as i64, |value| value as u64;
    f32: |bits| f32::from_bits(bits as u32), |value: f32| u64::from(value.to_bits());
    f64: f64::from_bits, f64::to_bits;
}

impl<'a> Registers<'a> {
    pub fn new(kernel: &'a Kernel) -> Self {
        Self { kernel, bits: vec![Cell::new(0); kernel.registers.len() * kernel.threads as usize] }
    }

    pub fn ty(&self, reg: Reg) -> Type {
        self.kernel.registers[reg]
    }

    /// The register's bits, by thread.
    pub fn lanes(&self, reg: Reg) -> &[Cell<u64>] {
        let threads = self.kernel.threads as usize;
        &self.bits[reg.as_u32() as usize * threads..][..threads]
    }

    pub fn evaluate(
        &self,
        result: Reg,
        expr: Expr,
        active: &[usize],
        block: u32,
        scalars: &[i64],
    ) -> Result<(), Fault> {
        let step = Step { registers: self, result, expr, active };
        match expr {
            Expr::Constant(bits) => step.each(|_| bits),
            Expr::Thread => step.each(|thread| thread as u64),
            Expr::Block => step.each(|_| block.into()),
            Expr::Scalar(index) => step.each(|_| scalars[index as usize] as u64),
            Expr::Copy(a) | Expr::Bitcast(a) => step.map(a, |bits: u64| bits),
            Expr::Unary(op, a) => step.unary(op, a),
            Expr::Binary(op, a, b) => step.binary(op, a, b),
            Expr::Compare(comparison, a, b) => step.compare(comparison, a, b),
            Expr::Fma(a, b, c) if self.ty(a) == Type::F32 => step.map3(a, b, c, f32::mul_add),
            Expr::Fma(a, b, c) => step.map3(a, b, c, f64::mul_add),
            Expr::Select(condition, a, b) => step.map3(condition, a, b, |is, a: u64, b| if is { a } else { b }),
            Expr::Fragment(input, low, high) => step.map2(low, high, |low, high| fragment::pack(input, low, high)),
            Expr::Convert { value, signed } => step.convert(value, signed),
        }
    }
}

/// One expression, about to be evaluated by the active threads.
struct Step<'a> {
    registers: &'a Registers<'a>,
    result: Reg,
    expr: Expr,
    active: &'a [usize],
}

impl Step<'_> {
    #[inline(always)]
    fn each(&self, value: impl Fn(usize) -> u64) -> Result<(), Fault> {
        let result = self.registers.lanes(self.result);
        for &thread in self.active {
            result[thread].set(value(thread));
        }
        Ok(())
    }

    fn map<A: Value, R: Value>(&self, a: Reg, f: impl Fn(A) -> R) -> Result<(), Fault> {
        let a = self.registers.lanes(a);
        self.each(|t| f(A::decode(a[t].get())).encode())
    }

    fn map2<A: Value, B: Value, R: Value>(&self, a: Reg, b: Reg, f: impl Fn(A, B) -> R) -> Result<(), Fault> {
        let (a, b) = (self.registers.lanes(a), self.registers.lanes(b));
        self.each(|t| f(A::decode(a[t].get()), B::decode(b[t].get())).encode())
    }

    fn map3<A: Value, B: Value>(&self, a: Reg, b: Reg, c: Reg, f: impl Fn(A, B, B) -> B) -> Result<(), Fault> {
        let (a, b, c) = (self.registers.lanes(a), self.registers.lanes(b), self.registers.lanes(c));
        self.each(|t| f(A::decode(a[t].get()), B::decode(b[t].get()), B::decode(c[t].get())).encode())
    }

    /// As `map2`, for an op that is undefined where `f` gives nothing.
    fn partial<A, B>(&self, cause: Cause, a: Reg, b: Reg, f: impl Fn(A, B) -> Option<A>) -> Result<(), Fault>
    where
        A: Value + std::fmt::Display,
        B: Value + std::fmt::Display,
    {
        let [result, a, b] = [self.result, a, b].map(|reg| self.registers.lanes(reg));
        for &thread in self.active {
            let (a, b) = (A::decode(a[thread].get()), B::decode(b[thread].get()));
            let Some(value) = f(a, b) else {
                let message = format_args!("{} = {:?} is undefined for {a} and {b}", self.result, self.expr);
                return Err(Fault::in_thread(cause, thread, message));
            };
            result[thread].set(value.encode());
        }
        Ok(())
    }

    fn ill_typed(&self) -> ! {
        unreachable!("the verifier rejects the types of {} = {:?}", self.result, self.expr)
    }

    fn unary(&self, op: Unary, a: Reg) -> Result<(), Fault> {
        macro_rules! integer {
            ($signed:ty) => {
                match op {
                    Unary::Neg => self.map(a, <$signed>::wrapping_neg),
                    Unary::Abs => self.map(a, <$signed>::wrapping_abs),
                    Unary::Not => self.map(a, |x: $signed| !x),
                    Unary::Popcount => self.map(a, <$signed>::count_ones),
                    Unary::LeadingZeros => self.map(a, <$signed>::leading_zeros),
                    _ => self.ill_typed(),
                }
            };
        }
        macro_rules! float {
            ($float:ty) => {
                match op {
                    Unary::Neg => self.map(a, |x: $float| -x),
                    Unary::Abs => self.map(a, <$float>::abs),
                    Unary::Sqrt => self.map(a, <$float>::sqrt),
                    Unary::Floor => self.map(a, <$float>::floor),
                    Unary::Ceil => self.map(a, <$float>::ceil),
                    Unary::Trunc => self.map(a, <$float>::trunc),
                    Unary::RoundEven => self.map(a, <$float>::round_ties_even),
                    _ => self.ill_typed(),
                }
            };
        }
        match (self.registers.ty(a), op) {
            (Type::Pred, Unary::Not) => self.map(a, |x: bool| !x),
            (Type::F32, Unary::RoundToBf16) => self.map(a, |x| u32::from(bf16::from_f32(x).to_bits()) << 16),
            (Type::F32, Unary::EncodeF16) => self.map(a, |x| u32::from(f16::from_f32(x).to_bits())),
            (Type::I32, Unary::DecodeF16) => self.map(a, |x: u32| f16::from_bits(x as u16).to_f32()),
            (Type::F32, Unary::EncodeE4m3) => self.map(a, |x: f32| format(ElementType::F8E4M3Fn).encode(x.into())),
            (Type::F32, Unary::EncodeE5m2) => self.map(a, |x: f32| format(ElementType::F8E5M2).encode(x.into())),
            (Type::I32, Unary::E4m3ToF16) => self
                .map(a, |bits: u64| format(ElementType::F16).encode(format(ElementType::F8E4M3Fn).decode(bits & 0xff))),
            (Type::F32, Unary::TanhApprox) => self.map(a, |x: f32| f64::from(x).tanh() as f32),
            (Type::F32, Unary::Exp2Approx) => self.map(a, special(f64::exp2)),
            (Type::F32, Unary::Log2Approx) => self.map(a, special(f64::log2)),
            (Type::F32, Unary::RsqrtApprox) => self.map(a, special(|x| x.sqrt().recip())),
            (Type::F32, Unary::RecipApprox) => self.map(a, special(f64::recip)),
            (Type::Pred, _) => self.ill_typed(),
            (Type::I32, _) => integer!(i32),
            (Type::I64, _) => integer!(i64),
            (Type::F32, _) => float!(f32),
            (Type::F64, _) => float!(f64),
        }
    }

    fn binary(&self, op: Binary, a: Reg, b: Reg) -> Result<(), Fault> {
        macro_rules! integer {
            ($signed:ty, $unsigned:ty) => {
                match op {
                    Binary::Add => self.map2(a, b, <$signed>::wrapping_add),
                    Binary::Sub => self.map2(a, b, <$signed>::wrapping_sub),
                    Binary::Mul => self.map2(a, b, <$signed>::wrapping_mul),
                    Binary::Div => self.partial(Cause::Division, a, b, <$signed>::checked_div),
                    Binary::DivUnsigned => self.partial(Cause::Division, a, b, <$unsigned>::checked_div),
                    Binary::Rem => self.partial(Cause::Division, a, b, <$signed>::checked_rem),
                    Binary::RemUnsigned => self.partial(Cause::Division, a, b, <$unsigned>::checked_rem),
                    Binary::MulHighUnsigned => self.map2(a, b, |x: $unsigned, y: $unsigned| {
                        ((u128::from(x) * u128::from(y)) >> <$unsigned>::BITS) as $unsigned
                    }),
                    Binary::Min => self.map2(a, b, <$signed>::min),
                    Binary::Max => self.map2(a, b, <$signed>::max),
                    Binary::MinUnsigned => self.map2(a, b, <$unsigned>::min),
                    Binary::MaxUnsigned => self.map2(a, b, <$unsigned>::max),
                    Binary::ShiftLeft => self.partial(Cause::Shift, a, b, <$signed>::checked_shl),
                    Binary::ShiftRight => self.partial(Cause::Shift, a, b, <$signed>::checked_shr),
                    Binary::ShiftRightUnsigned => self.partial(Cause::Shift, a, b, <$unsigned>::checked_shr),
                    _ => self.ill_typed(),
                }
            };
        }
        macro_rules! float {
            ($float:ty) => {
                match op {
                    Binary::Add => self.map2(a, b, |x: $float, y: $float| x + y),
                    Binary::Sub => self.map2(a, b, |x: $float, y: $float| x - y),
                    Binary::Mul => self.map2(a, b, |x: $float, y: $float| x * y),
                    Binary::Div => self.map2(a, b, |x: $float, y: $float| x / y),
                    Binary::Min => self.map2(a, b, |x: $float, y: $float| {
                        if x.is_nan() || y.is_nan() { x + y } else { std::cmp::min_by(x, y, <$float>::total_cmp) }
                    }),
                    Binary::Max => self.map2(a, b, |x: $float, y: $float| {
                        if x.is_nan() || y.is_nan() { x + y } else { std::cmp::max_by(x, y, <$float>::total_cmp) }
                    }),
                    Binary::CopySign => self.map2(a, b, <$float>::copysign),
                    _ => self.ill_typed(),
                }
            };
        }
        match (self.registers.ty(a), op) {
            (Type::F32, Binary::DivApprox) => self.map2(a, b, |x: f32, y: f32| x / y),
            (Type::F32, _) => float!(f32),
            (Type::F64, _) => float!(f64),
            (_, Binary::And) => self.map2(a, b, |x: u64, y: u64| x & y),
            (_, Binary::Or) => self.map2(a, b, |x: u64, y: u64| x | y),
            (_, Binary::Xor) => self.map2(a, b, |x: u64, y: u64| x ^ y),
            (Type::Pred, _) => self.ill_typed(),
            (Type::I32, _) => integer!(i32, u32),
            (Type::I64, _) => integer!(i64, u64),
        }
    }

    fn compare(&self, comparison: Comparison, a: Reg, b: Reg) -> Result<(), Fault> {
        match (self.registers.ty(a), comparison) {
            (Type::I32 | Type::I64, Comparison::LtUnsigned) => self.compare_as::<u64>(Comparison::Lt, a, b),
            (Type::I32 | Type::I64, Comparison::LeUnsigned) => self.compare_as::<u64>(Comparison::Le, a, b),
            (Type::I32, _) => self.compare_as::<i32>(comparison, a, b),
            (Type::I64, _) => self.compare_as::<i64>(comparison, a, b),
            (Type::F32, _) => self.compare_as::<f32>(comparison, a, b),
            (Type::F64, _) => self.compare_as::<f64>(comparison, a, b),
            (Type::Pred, _) => self.ill_typed(),
        }
    }

    fn compare_as<T: Value + PartialOrd>(&self, comparison: Comparison, a: Reg, b: Reg) -> Result<(), Fault> {
        match comparison {
            Comparison::Eq => self.map2(a, b, |x: T, y: T| x == y),
            Comparison::Ne => self.map2(a, b, |x: T, y: T| x != y),
            Comparison::Lt => self.map2(a, b, |x: T, y: T| x < y),
            Comparison::Le => self.map2(a, b, |x: T, y: T| x <= y),
            Comparison::LtUnsigned | Comparison::LeUnsigned => self.ill_typed(),
        }
    }

    /// Rust's `as` rounds, saturates and treats NaN as the IR does.
    fn convert(&self, a: Reg, signed: bool) -> Result<(), Fault> {
        macro_rules! casts {
            ($($types:pat => $from:ty as $to:ty,)*) => {
                match (self.registers.ty(a), self.registers.ty(self.result), signed) {
                    $($types => self.map(a, |x: $from| x as $to),)*
                    _ => self.ill_typed(),
                }
            };
        }
        use Type::{F32, F64, I32, I64};
        casts! {
            (I32, I64, true) => i32 as i64,
            (I32, I64, false) => u32 as u64,
            (I64, I32, _) => u64 as u32,
            (F32, F64, _) => f32 as f64,
            (F64, F32, _) => f64 as f32,
            (I32, F32, true) => i32 as f32,
            (I32, F64, true) => i32 as f64,
            (I64, F32, true) => i64 as f32,
            (I64, F64, true) => i64 as f64,
            (I32 | I64, F32, false) => u64 as f32,
            (I32 | I64, F64, false) => u64 as f64,
            (F32, I32, true) => f32 as i32,
            (F32, I32, false) => f32 as u32,
            (F32, I64, true) => f32 as i64,
            (F32, I64, false) => f32 as u64,
            (F64, I32, true) => f64 as i32,
            (F64, I32, false) => f64 as u32,
            (F64, I64, true) => f64 as i64,
            (F64, I64, false) => f64 as u64,
        }
    }
}

fn format(element: ElementType) -> FloatFormat {
    element.float_format().expect("the element is a float")
}

/// An ideal special function unit: it rounds correctly, and flushes subnormals in and out.
fn special(function: impl Fn(f64) -> f64) -> impl Fn(f32) -> f32 {
    let flush = |x: f32| if x.is_subnormal() { 0f32.copysign(x) } else { x };
    move |x| flush(function(flush(x).into()) as f32)
}
