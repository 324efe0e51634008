//! Reduces any finite angle to a number of quarter turns and a rest.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use ferrox_kernel_ir::{Binary, Type, Unary};

use super::{HALF_PI, rounder};
use crate::term::{Term, power_of_two};

/// For an `angle` that is not negative: an I32 whose two low bits count quarter turns, and a rest of about `pi / 4`
/// at most.
pub fn reduce(angle: Term) -> [Term; 2] {
    let rounded = angle.fma(FRAC_2_PI, rounder(angle));
    let turns = rounded - rounder(angle);
    let (high, middle) = HALF_PI.parts(angle);
    let low = angle.by_type(-1.7151245e-15, -1.4973849048591698e-33);
    let rest = [high, middle, low].into_iter().fold(angle, |rest, part| turns.fma(-part, rest));
    let is_huge = angle.gt(angle.by_type(power_of_two(17), power_of_two(40)));
    is_huge
        .branch([low_word(rounded), rest], || if angle.is_single() { huge_single(angle) } else { huge_double(angle) })
}

fn low_word(x: Term) -> Term {
    x.bits().convert(Type::I32, false)
}

/// From each exponent `e` on, `2 / pi` modulo `2^(25 - e)` in two parts. The digits left out add only whole turns.
const INVERSE_BY_EXPONENT: [(i64, f64, f64); 4] = [
    (48, 8.528719804229428e-8, 6.074026489649846e-24),
    (71, 2.93709554037182e-16, 1.018166438749971e-32),
    (94, 8.79576753345647e-22, 2.5184173833409495e-39),
    (117, 2.471138875912043e-29, 9.806594596464336e-46),
];

fn huge_single(angle: Term) -> [Term; 2] {
    let x = angle.convert(Type::F64, true);
    let (mut high, mut low) = (x.like(FRAC_2_PI), x.like(-3.935735335036497e-17));
    for (exponent, later_high, later_low) in INVERSE_BY_EXPONENT {
        let is_reached = angle.ge(power_of_two(exponent));
        (high, low) = (high.unless(is_reached, later_high), low.unless(is_reached, later_low));
    }
    let rounded = x.fma(high, rounder(x));
    let fraction = x.fma(low, x.fma(high, x.like(rounder(x)) - rounded));
    [low_word(rounded), (fraction * FRAC_PI_2).convert(Type::F32, true)]
}

/// The digits of `2 / pi` after the point.
const INVERSE_WORDS: [u64; 19] = [
    0xa2f9_836e_4e44_1529,
    0xfc27_57d1_f534_ddc0,
    0xdb62_9599_3c43_9041,
    0xfe51_63ab_debb_c561,
    0xb724_6e3a_424d_d2e0,
    0x0649_2eea_09d1_921c,
    0xfe1d_eb1c_b129_a73e,
    0xe882_35f5_2ebb_4484,
    0xe99c_7026_b45f_7e41,
    0x3991_d639_8353_39f4,
    0x9c84_5f8b_bdf9_283b,
    0x1ff8_97ff_de05_980f,
    0xef2f_118b_5a0a_6d1f,
    0x6d36_7ecf_27cb_09b7,
    0x4f46_3f66_9e5f_ea2d,
    0x7527_bac7_ebe5_f17b,
    0x3d07_39f7_8a52_92ea,
    0x6bfb_5fb1_1f8d_5d08,
    0x5603_3046_fc7b_6bab,
];

/// `2^64 * pi / 4`.
const QUARTER_PI: u64 = 0xc90f_daa2_2168_c235;

/// Payne and Hanek's method: the mantissa times those digits of `2 / pi` that matter at the angle's exponent.
fn huge_double(angle: Term) -> [Term; 2] {
    let mantissa = (angle.bits() & ((1 << 52) - 1)) | (1 << 52);
    // The first digit that adds less than whole turns, counted from a word of zeros before the point.
    let first_digit = (angle.bits() >> 52).convert(Type::I32, false) - (1075 - 62);
    let (first_word, offset) = (first_digit >> 6, first_digit & 63);
    let zero = angle.constant(Type::I64, 0);

    // Multiplies from the least significant word up, and keeps the last two words of the product.
    let [.., high, low] = Term::iterate(
        [first_word + 3, zero, zero, zero, zero],
        |[index, ..]| index.lt(first_word),
        |[index, next_word, carry, high, _]| {
            let word = (1..).zip(INVERSE_WORDS).fold(zero, |word, (at, bits)| word.unless(index.eq(at), bits as i64));
            let digits = funnel(word, next_word, offset);
            let (product, overflow) = (mantissa * digits + carry, mantissa.binary(Binary::MulHighUnsigned, digits));
            [index - 1, word, overflow.unless(product.lt_unsigned(carry), overflow + 1), product, high]
        },
    );

    // The top two bits count quarter turns. The others, read as signed, are the fraction from the nearest.
    let turns = ((high + (1 << 61)) >> 62).convert(Type::I32, false);
    let (high, low) = (high << 2 | low >> 62, low << 2);
    let sign = high.shift_signed(63);
    let (high, low) = (high ^ sign, low ^ sign);
    let zeros = (high | 1).unary(Unary::LeadingZeros);
    let digits = funnel(high, low, zeros.convert(Type::I32, false)).binary(Binary::MulHighUnsigned, QUARTER_PI as i64);
    let scale = ((-zeros + (1023 - 63)) << 52 | sign << 63).as_float();
    // An infinite angle gives a NaN.
    [turns, digits.convert(Type::F64, false).fma(scale, angle * 0.0)]
}

/// The upper word of `high:low << count`, for a `count` below 64.
fn funnel<'a>(high: Term<'a>, low: Term<'a>, count: Term<'a>) -> Term<'a> {
    high << count | low >> 1 >> (count ^ 63)
}
