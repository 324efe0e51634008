//! Decodes the bits of an element of any type into a number to compute with, and rounds such a number back.

use ferrox_ir::{ElementKind, ElementType, Literal};
use num_complex::Complex64;

/// The encoding of an element, in the low bits.
pub(crate) type Bits = u128;

/// A value, exactly. Booleans are the integers 0 and 1.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Number {
    Integer(i128),
    Float(f64),
    Complex(Complex64),
}

pub(crate) fn low_bits(bits: Bits, count: u32) -> Bits {
    bits & Bits::MAX.checked_shr(128 - count).unwrap_or(0)
}

pub(crate) fn sign_extended(bits: Bits, width: u32) -> i128 {
    (bits as i128) << (128 - width) >> (128 - width)
}

/// `nearest + error`, rounded to an odd mantissa if inexact, so that rounding again to a narrower type is right.
pub(crate) fn round_to_odd(nearest: f64, error: f64) -> f64 {
    match nearest.to_bits() & 1 {
        0 if error > 0.0 => nearest.next_up(),
        0 if error < 0.0 => nearest.next_down(),
        _ => nearest,
    }
}

impl Number {
    pub fn decode(element: ElementType, bits: Bits) -> Self {
        let real = element.real();
        match element.kind() {
            ElementKind::Signed => Self::Integer(sign_extended(bits, element.bits())),
            ElementKind::Float => Self::Float(decode_float(element, bits)),
            ElementKind::Complex => Self::Complex(Complex64::new(
                decode_float(real, low_bits(bits, real.bits())),
                decode_float(real, bits >> real.bits()),
            )),
            _ => Self::Integer(bits as i128),
        }
    }

    pub fn at(literal: &Literal, offset: usize) -> Self {
        Self::decode(literal.ty().element, literal.bits_at(offset))
    }

    /// Converts as [`ferrox_ir::Op::Convert`] does.
    pub fn encode(self, element: ElementType) -> Bits {
        let real = element.real();
        match (element.kind(), self) {
            (ElementKind::Bool, _) => Bits::from(self.real() != 0.0),
            (ElementKind::Complex, Self::Complex(z)) => {
                encode_float(real, z.re) | encode_float(real, z.im) << real.bits()
            }
            (ElementKind::Float | ElementKind::Complex, Self::Integer(value)) if real != ElementType::F64 => {
                let nearest = value as f64;
                encode_float(real, round_to_odd(nearest, (value - nearest as i128) as f64))
            }
            (ElementKind::Float | ElementKind::Complex, _) => encode_float(real, self.real()),
            (_, Self::Integer(value)) => low_bits(value as Bits, element.bits()),
            _ => {
                let (least, greatest) = element.integer_range();
                low_bits((self.real() as i128).clamp(least, greatest) as Bits, element.bits())
            }
        }
    }

    pub fn real(self) -> f64 {
        self.complex().re
    }

    pub fn complex(self) -> Complex64 {
        match self {
            Self::Integer(value) => (value as f64).into(),
            Self::Float(value) => value.into(),
            Self::Complex(value) => value,
        }
    }
}

impl From<bool> for Number {
    fn from(boolean: bool) -> Self {
        Self::Integer(boolean.into())
    }
}

fn decode_float(element: ElementType, bits: Bits) -> f64 {
    match element {
        ElementType::F32 => f32::from_bits(bits as u32).into(),
        _ => element.float_format().expect("the type is a float").decode(bits as u64),
    }
}

fn encode_float(element: ElementType, value: f64) -> Bits {
    match element {
        ElementType::F32 => (value as f32).to_bits().into(),
        _ => element.float_format().expect("the type is a float").encode(value).into(),
    }
}
