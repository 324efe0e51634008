//! Finds the registers that hold 16-bit floats, and the step that computes each.
//!
//! The kernel IR spells a bf16 product as an F32 product and a rounding, and an f16 one with two decodings as well. A
//! [`Step`] is such a sequence seen as one operation, which the GPU can apply to both halves of a word at once.

use ferrox_kernel_ir::{Binary, Expr, Kernel, Reg, Storage, Type, Unary};
use half::f16;

use crate::uses::Uses;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Format {
    /// In the high half of an F32.
    Bf16,
    /// In the low half of an I32.
    F16,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Input {
    Register(Reg),
    /// The encoding of a constant.
    Constant(u16),
}

#[derive(Clone, Copy)]
pub(crate) enum Step {
    /// `Add`, `Sub`, `Mul`, `Min` or `Max`.
    Arithmetic(Binary, [Input; 2]),
    /// `Neg` or `Abs`.
    Sign(Unary, Reg),
    /// Rounds an F32 that no other step describes.
    Round(Reg),
    FromInteger(Reg, Field),
    FromE4m3(Reg),
    FromE5m2(Reg),
}

/// The low bits of a register, as an integer. There are at most eight.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Field {
    pub bits: u32,
    pub is_signed: bool,
}

pub(crate) struct Halves {
    formats: Vec<Option<Format>>,
    steps: Vec<Option<Step>>,
}

impl Format {
    /// The format of a 16-bit float that lies in a register of this type.
    pub fn of(ty: Type) -> Self {
        if ty == Type::F32 { Self::Bf16 } else { Self::F16 }
    }

    pub fn pair_suffix(self) -> &'static str {
        if self == Self::Bf16 { "bf16x2" } else { "f16x2" }
    }
}

impl Step {
    /// Whether one sequence of instructions can take this step in one half of a word and `other` in the other.
    pub fn goes_with(self, other: Self) -> bool {
        let constants = |inputs: [Input; 2]| inputs.map(|input| matches!(input, Input::Constant(_)));
        match (self, other) {
            (Self::Arithmetic(op, a), Self::Arithmetic(other, b)) => op == other && constants(a) == constants(b),
            (Self::Sign(op, _), Self::Sign(other, _)) => op == other,
            (Self::FromInteger(_, field), Self::FromInteger(_, other)) => field == other,
            (Self::Round(_), Self::Round(_))
            | (Self::FromE4m3(_), Self::FromE4m3(_))
            | (Self::FromE5m2(_), Self::FromE5m2(_)) => true,
            _ => false,
        }
    }

    /// The 16-bit floats that it reads.
    pub fn halves(self) -> impl Iterator<Item = Reg> {
        let inputs = match self {
            Self::Arithmetic(_, inputs) => inputs.map(Some),
            Self::Sign(_, a) => [Some(Input::Register(a)), None],
            _ => [None; 2],
        };
        inputs.into_iter().filter_map(|input| if let Some(Input::Register(reg)) = input { Some(reg) } else { None })
    }
}

impl Halves {
    pub fn of(kernel: &Kernel, uses: &Uses) -> Self {
        let count = kernel.registers.len();
        let mut halves = Self { formats: vec![None; count], steps: vec![None; count] };
        for &reg in uses.in_order() {
            let (format, step) = halves.classify(kernel, uses, reg).unzip();
            (halves.formats[reg.as_u32() as usize], halves.steps[reg.as_u32() as usize]) = (format, step.flatten());
        }
        halves
    }

    pub fn format(&self, reg: Reg) -> Option<Format> {
        self.formats[reg.as_u32() as usize]
    }

    pub fn step(&self, reg: Reg) -> Option<Step> {
        self.steps[reg.as_u32() as usize]
    }

    fn classify(&self, kernel: &Kernel, uses: &Uses, reg: Reg) -> Option<(Format, Option<Step>)> {
        let format = Format::of(kernel.registers[reg]);
        if let Some((storage, _)) = uses.load_of(reg) {
            return matches!(storage, Storage::Bf16 | Storage::U16).then_some((format, None));
        }
        let is = |format, reg| self.format(reg) == Some(format);
        let step = match uses.definition(reg)? {
            Expr::Constant(bits) if kernel.registers[reg] == Type::F32 && bits as u16 == 0 => None,
            Expr::Select(_, a, b) if is(format, a) && is(format, b) => None,
            Expr::Unary(Unary::RoundToBf16 | Unary::EncodeF16, wide) => {
                let exact = self.arithmetic(uses, format, wide).or_else(|| from_integer(kernel, uses, wide));
                Some(exact.unwrap_or(Step::Round(wide)))
            }
            Expr::Unary(Unary::E4m3ToF16, byte) => Some(Step::FromE4m3(byte)),
            Expr::Unary(op @ (Unary::Neg | Unary::Abs), a) if is(Format::Bf16, a) => Some(Step::Sign(op, a)),
            Expr::Binary(Binary::Min | Binary::Max, ..) if kernel.registers[reg] == Type::F32 => {
                Some(self.arithmetic(uses, Format::Bf16, reg)?)
            }
            Expr::Binary(op, a, b) => Some(match (op, uses.constant(b)?) {
                (Binary::Xor, 0x8000) if is(Format::F16, a) => Step::Sign(Unary::Neg, a),
                (Binary::And, 0x7fff) if is(Format::F16, a) => Step::Sign(Unary::Abs, a),
                (Binary::ShiftLeft, 8) if matches!(uses.load_of(a), Some((Storage::U8, _))) => Step::FromE5m2(a),
                _ => return None,
            }),
            _ => return None,
        };
        Some((format, step))
    }

    /// The step of which the F32 `wide` is the unrounded result. Rounding that gives the bits that rounding the exact
    /// result would, since an F32 has more than twice the digits of either format.
    fn arithmetic(&self, uses: &Uses, format: Format, wide: Reg) -> Option<Step> {
        use Binary::{Add, Max, Min, Mul, Sub};
        let Expr::Binary(op @ (Add | Sub | Mul | Min | Max), a, b) = uses.definition(wide)? else { return None };
        let input = |reg| match (format, uses.definition(reg)) {
            (Format::Bf16, Some(Expr::Constant(bits))) => {
                (bits as u16 == 0).then_some(Input::Constant((bits >> 16) as u16))
            }
            (Format::Bf16, _) => (self.format(reg) == Some(format)).then_some(Input::Register(reg)),
            (Format::F16, Some(Expr::Constant(bits))) => {
                let value = f32::from_bits(bits as u32);
                let nearest = f16::from_f32(value);
                (nearest.to_f32() == value).then_some(Input::Constant(nearest.to_bits()))
            }
            (Format::F16, Some(Expr::Unary(Unary::DecodeF16, half))) => Some(Input::Register(half)),
            (Format::F16, _) => None,
        };
        Some(Step::Arithmetic(op, [input(a)?, input(b)?]))
    }
}

fn from_integer(kernel: &Kernel, uses: &Uses, wide: Reg) -> Option<Step> {
    let Expr::Convert { value, signed } = uses.definition(wide)? else { return None };
    let (source, field) = field(uses, value).filter(|_| kernel.registers[value] == Type::I32)?;
    (signed || !field.is_signed).then_some(Step::FromInteger(source, field))
}

/// The register whose low bits give all of the I32 `value`.
fn field(uses: &Uses, value: Reg) -> Option<(Reg, Field)> {
    if let Some((storage @ (Storage::U8 | Storage::S8), _)) = uses.load_of(value) {
        return Some((value, Field { bits: 8, is_signed: storage == Storage::S8 }));
    }
    let Expr::Binary(op, a, b) = uses.definition(value)? else { return None };
    let (source, outer) = match (op, uses.constant(b)?, uses.definition(a)) {
        (Binary::And, mask @ 1..=0xff, _) if (mask + 1).is_power_of_two() => {
            (a, Field { bits: mask.count_ones(), is_signed: false })
        }
        (Binary::ShiftRight, unused @ 24..32, Some(Expr::Binary(Binary::ShiftLeft, source, count))) if count == b => {
            (source, Field { bits: 32 - unused as u32, is_signed: true })
        }
        _ => return None,
    };
    // Wrapping a nibble to a byte changes nothing.
    let is_unchanged = |inner: Field| inner.bits < outer.bits && (outer.is_signed || !inner.is_signed);
    Some(field(uses, source).filter(|&(_, inner)| is_unchanged(inner)).unwrap_or((source, outer)))
}
