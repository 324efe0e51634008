//! Binary floating-point formats, and exact conversion between them and `f64`.

use crate::ElementType;

/// How a format spends its special encodings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NonFinite {
    /// The top exponent holds infinities and NaNs.
    Ieee,
    /// No infinity; NaN has every exponent and mantissa bit set.
    NanIsAllOnes,
    /// No infinity and no negative zero; NaN takes the latter's encoding.
    NanIsNegativeZero,
    /// Every encoding is finite.
    Absent,
}

/// A format with no mantissa (f8e8m0fnu) has no sign, zero or subnormals either.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FloatFormat {
    pub exponent_bits: u32,
    pub mantissa_bits: u32,
    pub bias: i32,
    pub non_finite: NonFinite,
}

impl ElementType {
    pub fn float_format(self) -> Option<FloatFormat> {
        use NonFinite::*;
        let (exponent_bits, mantissa_bits, bias, non_finite) = match self {
            Self::F4E2M1Fn => (2, 1, 1, Absent),
            Self::F6E2M3Fn => (2, 3, 1, Absent),
            Self::F6E3M2Fn => (3, 2, 3, Absent),
            Self::F8E3M4 => (3, 4, 3, Ieee),
            Self::F8E4M3 => (4, 3, 7, Ieee),
            Self::F8E4M3Fn => (4, 3, 7, NanIsAllOnes),
            Self::F8E4M3Fnuz => (4, 3, 8, NanIsNegativeZero),
            Self::F8E4M3B11Fnuz => (4, 3, 11, NanIsNegativeZero),
            Self::F8E5M2 => (5, 2, 15, Ieee),
            Self::F8E5M2Fnuz => (5, 2, 16, NanIsNegativeZero),
            Self::F8E8M0Fnu => (8, 0, 127, NanIsAllOnes),
            Self::Bf16 => (8, 7, 127, Ieee),
            Self::F16 => (5, 10, 15, Ieee),
            Self::F32 => (8, 23, 127, Ieee),
            Self::F64 => (11, 52, 1023, Ieee),
            _ => return None,
        };
        Some(FloatFormat { exponent_bits, mantissa_bits, bias, non_finite })
    }
}

impl FloatFormat {
    pub fn sign_bit(self) -> u64 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    /// The encoding of the greatest finite value.
    pub fn max_finite(self) -> u64 {
        let all_ones = self.sign_bit() - 1;
        match self.non_finite {
            NonFinite::Ieee => all_ones - (1 << self.mantissa_bits),
            NonFinite::NanIsAllOnes => all_ones - 1,
            NonFinite::NanIsNegativeZero | NonFinite::Absent => all_ones,
        }
    }

    /// What a positive NaN converts to. A format without NaN takes negative zero, as in NumPy.
    pub fn nan(self) -> u64 {
        match self.non_finite {
            NonFinite::Ieee => (self.max_finite() + 1) | 1 << (self.mantissa_bits - 1),
            NonFinite::NanIsAllOnes => self.sign_bit() - 1,
            NonFinite::NanIsNegativeZero | NonFinite::Absent => self.sign_bit(),
        }
    }

    pub fn decode(self, bits: u64) -> f64 {
        if self.mantissa_bits == 52 {
            return f64::from_bits(bits);
        }
        let magnitude = bits & (self.sign_bit() - 1);
        let exponent = (magnitude >> self.mantissa_bits) as i32;
        let mantissa = magnitude & ((1 << self.mantissa_bits) - 1);
        let value = if magnitude > self.max_finite() {
            if self.non_finite == NonFinite::Ieee && mantissa == 0 { f64::INFINITY } else { f64::NAN }
        } else if self.non_finite == NonFinite::NanIsNegativeZero && bits == self.sign_bit() {
            f64::NAN
        } else if exponent == 0 && self.mantissa_bits > 0 {
            mantissa as f64 * power_of_two(1 - self.bias - self.mantissa_bits as i32)
        } else {
            (mantissa | 1 << self.mantissa_bits) as f64 * power_of_two(exponent - self.bias - self.mantissa_bits as i32)
        };
        if bits & self.sign_bit() == 0 { value } else { -value }
    }

    /// Rounds to nearest, ties to even. An overflow gives infinity, else NaN, else the greatest value.
    pub fn encode(self, value: f64) -> u64 {
        if self.mantissa_bits == 52 {
            return value.to_bits();
        }
        let unsigned = self.mantissa_bits == 0;
        if unsigned && (value.is_nan() || value <= 0.0) {
            return self.nan();
        }
        let sign = if value.is_sign_negative() { self.sign_bit() } else { 0 };
        if value.is_nan() {
            return sign | self.nan();
        }
        let least_exponent = i32::from(!unsigned) - self.bias;
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).clamp(least_exponent, 512);
        let steps = (value.abs() * power_of_two(self.mantissa_bits as i32 - exponent)).round_ties_even() as u32;
        let binades = ((exponent - least_exponent) as u64) << self.mantissa_bits;
        let magnitude = (binades + u64::from(steps)).saturating_sub(u64::from(unsigned));
        match self.non_finite {
            NonFinite::NanIsNegativeZero if magnitude == 0 => 0,
            _ if magnitude <= self.max_finite() => sign | magnitude,
            NonFinite::Ieee => sign | (self.max_finite() + 1),
            NonFinite::Absent => sign | self.max_finite(),
            _ => sign | self.nan(),
        }
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_narrow_encoding_survives_a_round_trip() {
        for element in ElementType::ALL.iter().filter(|element| element.is_float() && element.bits() <= 16) {
            let format = element.float_format().unwrap();
            for bits in 0..1u64 << element.bits() {
                let value = format.decode(bits);
                assert!(value.is_nan() || format.encode(value) == bits, "{element} {bits:#x}");
            }
        }
    }

    #[test]
    fn rounding_agrees_with_the_half_crate() {
        let (f16, bf16) = (ElementType::F16.float_format().unwrap(), ElementType::Bf16.float_format().unwrap());
        for value in (0..=u32::MAX).step_by(0x800).map(f32::from_bits).filter(|value| !value.is_nan()) {
            assert_eq!(f16.encode(value.into()), u64::from(half::f16::from_f32(value).to_bits()), "{value}");
            assert_eq!(bf16.encode(value.into()), u64::from(half::bf16::from_f32(value).to_bits()), "{value}");
        }
    }

    #[test]
    fn overflow_follows_the_format() {
        let overflowed = |element: ElementType| element.float_format().map(|f| f.decode(f.encode(1e9))).unwrap();
        assert_eq!(overflowed(ElementType::F8E5M2), f64::INFINITY);
        assert!(overflowed(ElementType::F8E4M3Fn).is_nan());
        assert_eq!(overflowed(ElementType::F4E2M1Fn), 6.0);
    }
}
