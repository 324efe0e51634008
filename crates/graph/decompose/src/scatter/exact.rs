//! Sums f32 updates exactly, in integers, so that a GPU's atomics give the same bits in any order.
//!
//! The exponents of f32 are cut into ranges, and each element of the target gets a 64-bit **limb** for each range. An
//! update is added to the limb of its exponent, as a whole multiple of the least bit there. A range is so narrow that
//! all the updates together cannot overflow it. The limbs are then summed in f64, and rounded once.
//!
//! ```text
//! 6.0 = 3 × 2^22 × 2^-21      =>      limbs[8] += 3 × 2^22      (with 16 exponents in a range)
//! ```

use ferrox_ir::formula::{formula, formulas};
use ferrox_ir::{BinaryOp, Builder, ElementType, Literal, Monoid, TensorType, Value};

use super::{atomic, offset_type};

const MANTISSA_BITS: usize = 23;
/// The biased exponent of infinities and NaNs.
const NOT_FINITE: usize = 255;
/// The exponent of the least subnormal number.
const LEAST_EXPONENT: i32 = -149;
/// The last limb counts positive infinities in its low half, and negative ones in its high half. A NaN is one of each.
const NEGATIVE_INFINITY: usize = 1 << 32;

/// The limbs for elements that may each get up to some number of updates, which is under 2³¹.
#[derive(Clone, Copy)]
pub(super) struct Limbs {
    /// How many exponents each range has.
    width: usize,
}

impl Limbs {
    pub fn for_updates(count: usize) -> Self {
        Self { width: 63 - MANTISSA_BITS - count.next_power_of_two().ilog2() as usize }
    }

    pub fn count(self) -> usize {
        (NOT_FINITE - 1).div_ceil(self.width) + 1
    }

    /// `target`, with each of `values` added to the element at its offset, unless that is negative.
    pub fn add(self, b: &mut Builder, target: Value, [offsets, values]: [Value; 2]) -> Value {
        let (size, finite_limbs) = (b.ty(target).count(), self.count() - 1);
        let offsets = b.convert(offsets, offset_type(&[self.count(), size]));
        let updates = formulas(b, [offsets, values], |[offset, value]| {
            let bits = value.bitcast(ElementType::I32);
            let (exponent, fraction) = ((bits >> MANTISSA_BITS) & NOT_FINITE, bits & ((1_usize << MANTISSA_BITS) - 1));
            let mantissa = exponent.gt(0).select(fraction | (1_usize << MANTISSA_BITS), fraction);
            let above_least = exponent.max(1) - 1;
            let magnitude = mantissa.convert(ElementType::I64) << (above_least % self.width).convert(ElementType::I64);
            let [positive, negative] = [!value.lt(0), !value.gt(0)].map(|is| is.convert(ElementType::I64));
            let is_finite = exponent.lt(NOT_FINITE);
            let term =
                is_finite.select(bits.lt(0).select(-magnitude, magnitude), positive + negative * NEGATIVE_INFINITY);
            let limb = is_finite.select(above_least / self.width, finite_limbs).convert(offset.element());
            [(offset.ge(0) & mantissa.ne(0)).select(limb * size + offset, -1.0), term]
        });
        let empty = b.filled(Literal::integer(ElementType::I64, 0), &[self.count(), size]);
        let limbs = atomic::combine(b, Monoid { op: BinaryOp::Add, element: ElementType::I64 }, empty, updates);

        let units = (0..finite_limbs).map(|limb| 2_f64.powi((limb * self.width) as i32 + LEAST_EXPONENT));
        let units = b.constant(Literal::from_f64(TensorType::new(ElementType::F64, &[finite_limbs, 1]), units));
        let [finite, infinities] = [(0, finite_limbs), (finite_limbs, self.count())]
            .map(|(start, limit)| b.slice_axis(limbs, 0, start, limit));
        let parts = formula(b, [finite, units], |[limb, unit]| limb.convert(ElementType::F64) * unit);
        let sums = b.reduce(BinaryOp::Add, parts, &[0]);
        let [sums, infinities] = [sums, infinities].map(|array| b.reshape(array, &b.dims(target)));
        formula(b, [target, sums, infinities], |[old, sum, infinities]| {
            let infinity = sum.like(f64::INFINITY);
            let sum = sum + (infinities % NEGATIVE_INFINITY).gt(0).select(infinity, 0)
                - infinities.ge(NEGATIVE_INFINITY).select(infinity, 0);
            // Adding zero would turn an untouched -0 into +0.
            sum.eq(0).select(old, (old.convert(ElementType::F64) + sum).convert(ElementType::F32))
        })
    }
}
