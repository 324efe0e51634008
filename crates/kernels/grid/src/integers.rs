//! What is known of the signed integers in registers.
//!
//! Each is a **base** plus a constant, and a base has an alignment and a range. The indices of a thread's neighbouring
//! elements then share their base, and the comparisons in their masks share their register. That is all that a vector
//! access needs, however the kernel has spelled its indices. Sums and products wrap, as the body's own ops do.

use ferrox_ir::{BinaryOp, Direction, ElementType, Interval, Op};
use ferrox_kernel_ir::{Binary, Builder, Comparison, Reg, Type, Unary};
use itertools::Itertools;
use rustc_hash::FxHashMap;

/// The alignment of zero. No index needs more.
const MOST_ALIGNMENT: i64 = 1 << 30;
/// The difference of two sums that are this small cannot wrap.
const SMALL: Interval = Interval::new(-(1 << 28), 1 << 28);

#[derive(Clone, Copy)]
pub struct Facts {
    /// A power of two that divides the value.
    pub alignment: i64,
    pub range: Interval,
}

#[derive(Default)]
pub struct Integers {
    sums: FxHashMap<Reg, (Reg, i64)>,
    bases: FxHashMap<Reg, Facts>,
}

fn element(b: &Builder, reg: Reg) -> ElementType {
    if b.ty(reg) == Type::I64 { ElementType::I64 } else { ElementType::I32 }
}

fn signed(ty: Type, value: i64) -> i64 {
    if ty == Type::I64 { value } else { (value as i32).into() }
}

pub fn alignment_of(value: i64) -> i64 {
    1 << value.trailing_zeros().min(MOST_ALIGNMENT.ilog2())
}

impl Integers {
    /// The base and the constant.
    pub fn split(&self, b: &mut Builder, reg: Reg) -> (Reg, i64) {
        match b.constant_bits(reg) {
            Some(bits) => (b.int(b.ty(reg), 0), signed(b.ty(reg), bits as i64)),
            None => self.sums.get(&reg).copied().unwrap_or((reg, 0)),
        }
    }

    pub fn facts(&self, b: &mut Builder, reg: Reg) -> Facts {
        let ((base, constant), element) = (self.split(b, reg), element(b, reg));
        let Facts { alignment, range } = match self.bases.get(&base) {
            _ if b.constant_bits(base).is_some() => Facts { alignment: MOST_ALIGNMENT, range: Interval::exactly(0) },
            Some(&facts) => facts,
            None => Facts { alignment: 1, range: Interval::all(element) },
        };
        let range = range.binary(BinaryOp::Add, Interval::exactly(constant.into()), element);
        Facts { alignment: alignment.min(alignment_of(constant)), range }
    }

    /// Records a range that `reg` has wherever it is visible.
    pub fn bounded(&mut self, b: &mut Builder, reg: Reg, range: Interval) -> Reg {
        self.known(b, reg, Facts { alignment: 1, range })
    }

    fn known(&mut self, b: &mut Builder, reg: Reg, facts: Facts) -> Reg {
        if let Some(value) = facts.range.constant() {
            return b.int(b.ty(reg), value as i64);
        }
        let old = self.bases.entry(reg).or_insert(facts);
        *old = Facts { alignment: old.alignment.max(facts.alignment), range: old.range.intersection(facts.range) };
        reg
    }

    pub fn plus(&mut self, b: &mut Builder, reg: Reg, more: i64) -> Reg {
        let (base, constant) = self.split(b, reg);
        let constant = signed(b.ty(reg), constant.wrapping_add(more));
        let sum = b.binary_with(Binary::Add, base, constant);
        if constant != 0 {
            self.sums.insert(sum, (base, constant));
        }
        sum
    }

    pub fn add(&mut self, b: &mut Builder, x: Reg, y: Reg) -> Reg {
        let [(x, first), (y, second)] = [x, y].map(|reg| self.split(b, reg));
        let ([of_x, of_y], sum) = ([x, y].map(|base| self.facts(b, base)), b.add(x, y));
        let range = of_x.range.binary(BinaryOp::Add, of_y.range, element(b, x));
        let base = self.known(b, sum, Facts { alignment: of_x.alignment.min(of_y.alignment), range });
        self.plus(b, base, first.wrapping_add(second))
    }

    pub fn times(&mut self, b: &mut Builder, reg: Reg, factor: i64) -> Reg {
        let ((base, constant), factor) = (self.split(b, reg), signed(b.ty(reg), factor));
        let (facts, product) = (self.facts(b, base), b.binary_with(Binary::Mul, base, factor));
        let range = facts.range.binary(BinaryOp::Mul, Interval::exactly(factor.into()), element(b, reg));
        let base =
            self.known(b, product, Facts { alignment: alignment_of(facts.alignment * alignment_of(factor)), range });
        self.plus(b, base, constant.wrapping_mul(factor))
    }

    pub fn subtract(&mut self, b: &mut Builder, x: Reg, y: Reg) -> Reg {
        let negated = self.times(b, y, -1);
        self.add(b, x, negated)
    }

    pub fn less(&mut self, b: &mut Builder, x: Reg, y: Reg) -> Reg {
        let [of_x, of_y] = [x, y].map(|reg| self.facts(b, reg));
        if let Some(holds) = of_x.range.compare(Direction::Lt, of_y.range) {
            return b.truth(holds);
        }
        let [(left, first), (right, second)] = [x, y].map(|reg| self.split(b, reg));
        let ranges = [left, right].map(|base| self.facts(b, base).range);
        if ranges.into_iter().chain([of_x.range, of_y.range]).all(|range| SMALL.contains(range)) {
            let difference = self.subtract(b, left, right);
            let alignment = self.facts(b, difference).alignment;
            return b.compare_with(Comparison::Lt, difference, (second - first + alignment - 1) & -alignment);
        }
        let x = self.rounded_down(b, x, of_y.alignment);
        b.compare(Comparison::Lt, x, y)
    }

    /// Whether an I32 is in `0..size`.
    pub fn is_inside(&mut self, b: &mut Builder, index: Reg, size: usize) -> Reg {
        let end = b.int(Type::I32, size as i64);
        if self.facts(b, index).range.least >= 0 {
            return self.less(b, index, end);
        }
        let index = self.rounded_down(b, index, alignment_of(size as i64));
        b.compare(Comparison::LtUnsigned, index, end)
    }

    /// A sum that neighbours of `reg` share, and that is less than a multiple of `alignment` just where `reg` is.
    fn rounded_down(&mut self, b: &mut Builder, reg: Reg, alignment: i64) -> Reg {
        let (base, constant) = self.split(b, reg);
        let alignment = alignment.min(self.facts(b, base).alignment);
        self.plus(b, base, constant & -alignment)
    }

    /// The exclusive or of the `weights` of the bits that are set in the thread's index.
    pub fn of_thread(&mut self, b: &mut Builder, weights: &[usize]) -> Reg {
        let (thread, mut total, mut bit) = (b.thread(), b.int(Type::I32, 0), 0);
        while let Some(&weight) = weights.get(bit) {
            // One product stands for a run of weights that double, unless they would carry into one another.
            let continues = |&k: &usize| weights.get(bit + k) == Some(&(weight << k)) && weight & (weight << k) == 0;
            let length = 1 + (1..).take_while(continues).count();
            if weight != 0 {
                let shifted = b.binary_with(Binary::ShiftRightUnsigned, thread, bit as i64);
                let field = b.binary_with(Binary::And, shifted, (1 << length) - 1);
                let part = b.binary_with(Binary::Mul, field, weight as i64);
                total = b.xor(total, part);
            }
            bit += length;
        }
        let all = weights.iter().fold(0, |all, weight| all | weight) as i64;
        self.known(b, total, Facts { alignment: alignment_of(all), range: Interval::new(0, all.into()) })
    }

    /// As [`ferrox_elementwise::lower`], keeping track of what is known.
    pub fn lower(&mut self, b: &mut Builder, op: &Op, operands: &[(ElementType, Reg)]) -> Reg {
        let is_tracked = |element| matches!(element, ElementType::I32 | ElementType::I64);
        match (op, operands) {
            (&Op::Binary(op), &[(element, x), (_, y)]) if is_tracked(element) => self.binary(b, op, x, y),
            (Op::Binary(BinaryOp::And), &[(ElementType::Bool, x), (_, y)]) => both(b, x, y),
            (&Op::Compare { direction, .. }, &[(element, x), (_, y)]) if is_tracked(element) => {
                self.compare(b, direction, x, y)
            }
            (Op::Select, &[(_, condition), (element, x), (_, y)]) if is_tracked(element) => {
                let ([of_x, of_y], chosen) = ([x, y].map(|reg| self.facts(b, reg)), b.select(condition, x, y));
                let alignment = of_x.alignment.min(of_y.alignment);
                self.known(b, chosen, Facts { alignment, range: of_x.range.hull(of_y.range) })
            }
            (&Op::Convert(to), &[(from, x)]) if is_tracked(from) && is_tracked(to) => self.convert(b, x, to),
            _ => ferrox_elementwise::lower(b, op, operands),
        }
    }

    fn binary(&mut self, b: &mut Builder, op: BinaryOp, x: Reg, y: Reg) -> Reg {
        let ([of_x, of_y], element) = ([x, y].map(|reg| self.facts(b, reg)), element(b, x));
        let alignment = match (op, of_x.range.constant(), of_y.range.constant()) {
            (BinaryOp::Add, ..) => return self.add(b, x, y),
            (BinaryOp::Sub, ..) => return self.subtract(b, x, y),
            (BinaryOp::Mul, _, Some(factor)) => return self.times(b, x, factor as i64),
            (BinaryOp::Mul, Some(factor), _) => return self.times(b, y, factor as i64),
            (BinaryOp::ShiftLeft, _, Some(bits @ 0..31)) => return self.times(b, x, 1 << bits),
            (BinaryOp::Mul, ..) => alignment_of(of_x.alignment * of_y.alignment),
            (BinaryOp::And, ..) => of_x.alignment.max(of_y.alignment),
            (BinaryOp::Min | BinaryOp::Max, ..) => of_x.alignment.min(of_y.alignment),
            _ => 1,
        };
        let result = ferrox_elementwise::lower(b, &Op::Binary(op), &[(element, x), (element, y)]);
        self.known(b, result, Facts { alignment, range: of_x.range.binary(op, of_y.range, element) })
    }

    fn compare(&mut self, b: &mut Builder, direction: Direction, x: Reg, y: Reg) -> Reg {
        if let Some(holds) = self.facts(b, x).range.compare(direction, self.facts(b, y).range) {
            return b.truth(holds);
        }
        let (x, y) = if matches!(direction, Direction::Gt | Direction::Le) { (y, x) } else { (x, y) };
        match direction {
            Direction::Eq => b.compare(Comparison::Eq, x, y),
            Direction::Ne => b.compare(Comparison::Ne, x, y),
            Direction::Lt | Direction::Gt => self.less(b, x, y),
            Direction::Ge | Direction::Le => {
                let less = self.less(b, x, y);
                b.unary(Unary::Not, less)
            }
        }
    }

    fn convert(&mut self, b: &mut Builder, reg: Reg, to: ElementType) -> Reg {
        let ty = if to == ElementType::I64 { Type::I64 } else { Type::I32 };
        let (base, constant) = self.split(b, reg);
        // A sum that may have wrapped is not the sum of its widened parts.
        let may_wrap =
            [base, reg].map(|reg| self.facts(b, reg).range).iter().contains(&Interval::all(ElementType::I32));
        let (base, constant) = if ty == Type::I64 && may_wrap { (reg, 0) } else { (base, constant) };
        let (facts, converted) = (self.facts(b, base), b.convert(base, ty, true));
        let base = self.known(b, converted, Facts { range: facts.range.wrapped(to), ..facts });
        self.plus(b, base, constant)
    }
}

/// The conjunction of two predicates.
pub fn both(b: &mut Builder, x: Reg, y: Reg) -> Reg {
    match [x, y].map(|reg| b.constant_bits(reg)) {
        [Some(0), _] | [_, Some(0)] => b.truth(false),
        _ if x == y => x,
        _ => b.and(x, y),
    }
}
