//! Elementary functions, division and `erf`, on F32 and F64.
//!
//! A `coarse` function needs the special function unit, and is good to about 14 bits.

pub mod division;
pub mod erf;
pub mod exponential;
pub mod logarithm;
mod polynomial;
pub mod power;
mod quadrant;
pub mod root;
pub mod trigonometry;

use std::f64::consts;

use crate::term::Term;

/// A real number: the f64 nearest to it, and the rest.
#[derive(Clone, Copy)]
struct Split(f64, f64);

const LN_2: Split = Split(consts::LN_2, 2.3190468138462996e-17);
const LOG2_E: Split = Split(consts::LOG2_E, 2.0355273740931033e-17);
const HALF_PI: Split = Split(consts::FRAC_PI_2, 6.123233995736766e-17);
const TWELFTH: Split = Split(1.0 / 12.0, 4.625929269271485e-18);

impl Split {
    /// The nearest float of the type of `model`, and the rest.
    fn parts(self, model: Term) -> (f64, f64) {
        let high = model.by_type((self.0 as f32).into(), self.0);
        (high, (self.0 - high) + self.1)
    }
}

/// Adding this to a small float rounds it to an integer, and leaves that in the low bits of the sum's encoding.
fn rounder(model: Term) -> f64 {
    (3i64 << (model.mantissa_bits() - 1)) as f64
}
