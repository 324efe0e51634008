//! Arithmetic on positions that are known only at run time. All are I32, and none is negative.

use ferrox_kernel_ir::{Binary, Builder, Comparison, Reg, Type};
use num_integer::Integer;

/// The position `steps * step` along one axis. Whoever loads from it needs its alignment, to use wide accesses, and its
/// range, to leave out bounds checks.
#[derive(Clone, Copy, Debug)]
pub struct Coordinate {
    pub steps: Reg,
    pub step: usize,
    /// The greatest value of the position.
    pub greatest: usize,
}

impl Coordinate {
    /// `index * step`, for an index below `count`.
    pub fn new(index: Reg, count: usize, step: usize) -> Self {
        Self { steps: index, step, greatest: (count - 1) * step }
    }

    pub fn zero(b: &mut Builder) -> Self {
        Self::new(b.int(Type::I32, 0), 1, 1)
    }

    pub fn plus(self, b: &mut Builder, other: Self) -> Self {
        if self.greatest == 0 || other.greatest == 0 {
            return if self.greatest == 0 { other } else { self };
        }
        let (step, zero) = (self.step.gcd(&other.step), b.int(Type::I32, 0));
        let steps = offset(b, zero, &[self, other].map(|part| (part.steps, part.step / step)));
        Self { steps, step, greatest: self.greatest + other.greatest }
    }

    /// Whether the position that is `beyond` after this one is less than `limit`. It is a constant if the range decides
    /// that, and aligned neighbours get the same register.
    pub fn is_below(self, b: &mut Builder, beyond: usize, limit: usize) -> Reg {
        match limit.saturating_sub(beyond) {
            room if room == 0 || self.greatest < room => b.truth(room > 0),
            room => b.compare_with(Comparison::Lt, self.steps, room.div_ceil(self.step) as i64),
        }
    }

    pub fn register(self, b: &mut Builder) -> Reg {
        self.in_units_of(b, 1)
    }

    /// `unit` must divide the step.
    pub fn in_units_of(self, b: &mut Builder, unit: usize) -> Reg {
        match self.greatest {
            0 => b.int(Type::I32, 0),
            _ => b.binary_with(Binary::Mul, self.steps, (self.step / unit) as i64),
        }
    }
}

/// The quotient and the remainder of a number that is not negative.
pub fn divide(b: &mut Builder, number: Reg, divisor: usize) -> (Reg, Reg) {
    let bits = divisor.next_power_of_two().ilog2() as i64;
    if divisor.is_power_of_two() {
        return (
            b.binary_with(Binary::ShiftRightUnsigned, number, bits),
            b.binary_with(Binary::And, number, divisor as i64 - 1),
        );
    }
    let scaled = b.binary_with(Binary::MulHighUnsigned, number, (1 << (31 + bits)) / divisor as i64 + 1);
    let quotient = b.binary_with(Binary::ShiftRightUnsigned, scaled, bits - 1);
    let multiple = b.binary_with(Binary::Mul, quotient, divisor as i64);
    (quotient, b.sub(number, multiple))
}

/// `start`, plus each index times its stride.
pub fn offset(b: &mut Builder, start: Reg, moves: &[(Reg, usize)]) -> Reg {
    moves.iter().filter(|(_, stride)| *stride != 0).fold(start, |sum, &(index, stride)| {
        let distance = b.binary_with(Binary::Mul, index, stride as i64);
        b.add(sum, distance)
    })
}
