//! Loads of elements that lie close together without being neighbours, as in a repeat, a reversal or rows of three.
//!
//! A gather takes each lane apart. A few whole vectors, the *window*, and a permutation of each are several times
//! faster.

use ferrox_kernel_ir::{Binary, Comparison, Expr, Reg, Type};

use super::Lanes;
use super::memory::Elements;
use crate::builder::Builder;
use crate::ir::{Addressing, Op, Value, Values};

/// A wider window takes as long as a gather.
const MOST_VECTORS: i64 = 4;
/// A window may reach past its array, but not into another page of memory, which might not be mapped.
const PAGE_BYTES: u64 = 4096;

/// A guess at how far below and above the first lane of a vector of indices the others are. It is tested at run time.
#[derive(Clone, Copy)]
pub(super) struct Reach {
    below: i64,
    above: i64,
}

impl Reach {
    fn span(self) -> i64 {
        self.below + self.above + 1
    }

    fn times(self, factor: i64) -> Option<Self> {
        let [below, above] = [self.below, self.above].map(|distance| distance.checked_mul(factor.checked_abs()?));
        let (below, above) = if factor < 0 { (above?, below?) } else { (below?, above?) };
        (below.max(above) <= i64::from(i32::MAX)).then_some(Self { below, above })
    }

    fn plus(self, other: Self) -> Option<Self> {
        Self { below: self.below + other.below, above: self.above + other.above }.times(1)
    }
}

impl Lanes<'_> {
    fn reach(&self, reg: Reg) -> Option<Reach> {
        match self.get(reg).usual_step() {
            Some(step) => Reach { below: 0, above: self.lanes_in_part(Type::I32) as i64 - 1 }.times(step),
            None => self.reaches[reg],
        }
    }

    pub(super) fn reach_of(&self, expr: Expr) -> Option<Reach> {
        let Expr::Binary(op, x, y) = expr else { return None };
        let (reach, constant) = (self.reach(x).filter(|_| self.ty(x) == Type::I32)?, || self.constant(y));
        let (divisor, is_quotient) = match op {
            Binary::Add => return reach.plus(self.reach(y)?),
            Binary::Sub => return reach.plus(self.reach(y)?.times(-1)?),
            Binary::Mul => return reach.times(constant()?),
            Binary::Min | Binary::Max | Binary::MinUnsigned => return (self.reach(y)?.span() == 1).then_some(reach),
            Binary::DivUnsigned => (constant()?, true),
            Binary::ShiftRightUnsigned => (1 << (constant()? & 31), true),
            Binary::RemUnsigned => (constant()?, false),
            Binary::And => (constant()? + 1, false),
            _ => return None,
        };
        // Most vectors lie within one multiple of a divisor that is well over their span.
        let crosses = divisor < 2 * reach.span();
        let [below, above] = [reach.below, reach.above].map(|distance| match (is_quotient, crosses) {
            (true, true) => (distance + divisor - 1) / divisor.max(1),
            (true, false) => 0,
            (false, true) => divisor - 1,
            (false, false) => distance,
        });
        (divisor > 0).then_some(Reach { below, above })
    }

    /// The reach of an index, if its loads should try a window. The first lane must be running, so that its page is
    /// mapped.
    pub(super) fn window_of(&self, index: Reg, elements: Elements) -> Option<Reach> {
        let is_usable = self.vectors.has_masks && self.mask.is_none() && self.ty(index) == Type::I32;
        let most = MOST_VECTORS * self.lanes_in_part(elements.ty()) as i64;
        self.reach(index).filter(|reach| is_usable && reach.span() <= most)
    }

    /// The `elements` at `index`. It takes `otherwise` unless each vector of them lies in its window.
    pub(super) fn load_from_windows(
        &mut self,
        elements: Elements,
        index: Reg,
        reach: Reach,
        otherwise: impl FnOnce(&mut Self) -> Values,
    ) -> Values {
        let (ty, lanes) = (elements.ty(), self.lanes_in_part(elements.ty()));
        let (parts, length) = (self.parts(index, ty), (reach.span() as usize).next_multiple_of(lanes));
        let (b, bytes) = (&mut self.b, (length * elements.storage.bytes()) as u64);
        let all = b.scalar(Type::I32, b.all_bits());
        let (mut usable, mut windows) = (all, Vec::new());
        for indices in parts {
            let first = b.first(indices, ty);
            let start = b.with(Op::Sub, ty, first, reach.below as u64);
            let (starts, limit) = (b.splat(start), b.like(indices, ty, length as u64));
            let positions = b.op(Op::Sub, ty, &[indices, starts]);
            let (are_inside, address) =
                (b.compare(Comparison::LtUnsigned, ty, positions, limit), elements.low_address(b, start));
            let (in_page, room) =
                (b.with(Op::And, Type::I32, address, PAGE_BYTES - 1), b.scalar(Type::I32, PAGE_BYTES - bytes));
            for lanes in [b.bits(are_inside), b.compare(Comparison::Le, Type::I32, in_page, room)] {
                usable = b.op(Op::And, Type::I32, &[lanes, usable]);
            }
            windows.push((start, positions));
        }
        let is_usable = b.compare(Comparison::Eq, Type::I32, usable, all);
        let mut fork = b.begin_if(is_usable);
        let found = windows.into_iter().map(|(start, positions)| {
            let words = if ty == Type::I32 { positions } else { pairs_of_words(b, positions) };
            let permuted = |b: &mut Builder, skipped: usize| {
                let vector = elements.skip(skipped).load(b, Addressing::Contiguous, true, start, None);
                b.op(Op::Permute, Type::I32, &[vector, words])
            };
            (lanes..length).step_by(lanes).fold(permuted(b, 0), |earlier, skipped| {
                let (boundary, later) = (b.like(positions, ty, skipped as u64), permuted(b, skipped));
                let is_earlier = b.compare(Comparison::Lt, ty, positions, boundary);
                b.select(is_earlier, earlier, later)
            })
        });
        let found = found.collect();
        b.begin_else(&mut fork, found, true);
        let gathered = otherwise(self);
        self.b.end_if(fork, gathered.into_vec()).into()
    }
}

/// For each 64-bit lane of `positions`, the two words of the element at that position.
fn pairs_of_words(b: &mut Builder, positions: Value) -> Value {
    let [low, high] = [1, 33].map(|shift| b.with(Op::ShiftLeft, Type::I64, positions, shift));
    let both = b.op(Op::Or, Type::I64, &[low, high]);
    b.with(Op::Or, Type::I64, both, 1 << 32)
}
