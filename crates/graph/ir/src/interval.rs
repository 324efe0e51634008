//! Bounds on the values of integers and booleans.

use crate::{BinaryOp, Direction, ElementType};

/// The integers from `least` to `greatest`. A boolean is 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Interval {
    pub least: i128,
    pub greatest: i128,
}

impl Interval {
    pub const fn new(least: i128, greatest: i128) -> Self {
        Self { least, greatest }
    }

    pub const fn exactly(value: i128) -> Self {
        Self::new(value, value)
    }

    /// Every value of an integer type. Any other type gives the booleans.
    pub fn all(element: ElementType) -> Self {
        let (least, greatest) = if element.is_integer() { element.integer_range() } else { (0, 1) };
        Self::new(least, greatest)
    }

    pub fn constant(self) -> Option<i128> {
        (self.least == self.greatest).then_some(self.least)
    }

    pub fn is_empty(self) -> bool {
        self.least > self.greatest
    }

    pub fn contains(self, other: Self) -> bool {
        self.least <= other.least && other.greatest <= self.greatest
    }

    pub fn hull(self, other: Self) -> Self {
        Self::new(self.least.min(other.least), self.greatest.max(other.greatest))
    }

    pub fn intersection(self, other: Self) -> Self {
        Self::new(self.least.max(other.least), self.greatest.min(other.greatest))
    }

    /// What these values may be once they have wrapped to `element`.
    pub fn wrapped(self, element: ElementType) -> Self {
        let all = Self::all(element);
        if all.contains(self) { self } else { all }
    }

    /// The results of `op` on values of type `element`.
    pub fn binary(self, op: BinaryOp, other: Self, element: ElementType) -> Self {
        let corners = |apply: fn(i128, i128) -> i128| {
            let along = |x| Self::exactly(apply(x, other.least)).hull(Self::exactly(apply(x, other.greatest)));
            along(self.least).hull(along(self.greatest))
        };
        let are_constants = self.constant().and(other.constant()).is_some();
        let (is_natural, is_shift) = (self.least >= 0, other.least >= 0 && other.greatest < element.bits().into());
        let rounds_down = other.constant().is_some_and(|mask| mask < 0 && mask.unsigned_abs().is_power_of_two());
        let results = match op {
            BinaryOp::Add => corners(|x, y| x + y),
            BinaryOp::Sub => corners(|x, y| x - y),
            BinaryOp::Mul => corners(i128::saturating_mul),
            BinaryOp::Min => corners(i128::min),
            BinaryOp::Max => corners(i128::max),
            BinaryOp::Div if other.least > 0 => corners(|x, y| x / y),
            BinaryOp::Rem if other.least > 0 && are_constants => corners(|x, y| x % y),
            BinaryOp::Rem if other.least > 0 && is_natural => Self::new(0, self.greatest.min(other.greatest - 1)),
            BinaryOp::ShiftLeft if is_shift => corners(|x, y| x << y),
            BinaryOp::ShiftRightArithmetic if is_shift && element.is_signed() => corners(|x, y| x >> y),
            BinaryOp::ShiftRightLogical if is_shift && is_natural => corners(|x, y| x >> y),
            BinaryOp::And if are_constants || element == ElementType::Bool => corners(|x, y| x & y),
            BinaryOp::Or if are_constants || element == ElementType::Bool => corners(|x, y| x | y),
            BinaryOp::Xor if are_constants => corners(|x, y| x ^ y),
            BinaryOp::And if rounds_down => corners(|x, y| x & y),
            BinaryOp::And if other.least >= 0 => Self::new(0, other.greatest),
            BinaryOp::And if is_natural => Self::new(0, self.greatest),
            _ => Self::all(element),
        };
        results.wrapped(element)
    }

    /// Whether the comparison holds, if that is the same for all values.
    pub fn compare(self, direction: Direction, other: Self) -> Option<bool> {
        match direction {
            Direction::Lt if self.greatest < other.least => Some(true),
            Direction::Lt => (self.least >= other.greatest).then_some(false),
            Direction::Eq if self.intersection(other).is_empty() => Some(false),
            Direction::Eq => self.constant().and(other.constant()).map(|_| true),
            Direction::Gt => other.compare(Direction::Lt, self),
            Direction::Ge => self.compare(Direction::Lt, other).map(|holds| !holds),
            Direction::Le => other.compare(Direction::Ge, self),
            Direction::Ne => self.compare(Direction::Eq, other).map(|holds| !holds),
        }
    }
}
