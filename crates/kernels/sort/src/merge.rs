//! Merges two sorted runs, from any point of the result on.

use ferrox_kernel_ir::{Binary, Builder, Comparison, Reg, Regs, Variable};

use crate::problem::Problem;

/// The positions `start..end`.
#[derive(Clone, Copy)]
pub struct Run {
    pub start: Reg,
    pub end: Reg,
}

impl Run {
    /// The `length` positions from `start`, as far as they are below `limit`.
    pub fn within(b: &mut Builder, start: Reg, length: Reg, limit: Reg) -> Self {
        let end = b.add(start, length);
        Self { start: b.min(start, limit), end: b.min(end, limit) }
    }

    pub fn length(self, b: &mut Builder) -> Reg {
        b.sub(self.end, self.start)
    }
}

/// Among equal elements, those of the left run come first.
pub struct Merge<'a> {
    pub problem: &'a Problem<'a>,
    pub left: Run,
    pub right: Run,
    /// Gives, for a position, a register that identifies its element and then the element's keys.
    pub fetch: &'a dyn Fn(&mut Builder, Reg) -> Regs,
}

impl Merge<'_> {
    /// How many of the first `count` elements of the result come from the left run. Whatever the comparator says,
    /// the left run has that many, and the right run has the others.
    pub fn split(&self, b: &mut Builder, count: Reg) -> Reg {
        let (left_length, right_length) = (self.left.length(b), self.right.length(b));
        let excess = b.sub(count, right_length);
        let (least, most) = (b.binary_with(Binary::Max, excess, 0), b.min(count, left_length));
        let right_end = b.add(self.right.start, count);
        let right_last = b.binary_with(Binary::Sub, right_end, 1);
        let bounds = [b.variable(least), b.variable(most)];
        b.begin_loop();
        let [low, high] = bounds.map(|bound| b.get(bound));
        let found = b.compare(Comparison::Le, high, low);
        b.break_if(found);
        let sum = b.add(low, high);
        let middle = b.binary_with(Binary::ShiftRightUnsigned, sum, 1);
        let [left, right] = [b.add(self.left.start, middle), b.sub(right_last, middle)].map(|at| (self.fetch)(b, at));
        let is_too_many = self.problem.precedes(b, &right[1..], &left[1..]);
        let above = b.binary_with(Binary::Add, middle, 1);
        let narrowed = [b.select(is_too_many, low, above), b.select(is_too_many, middle, high)];
        set_all(b, &bounds, &narrowed);
        b.end_loop();
        b.get(bounds[0])
    }

    /// Merges from the positions `from` of the two runs on, and calls `put` with each position of `output` and what
    /// identifies its element. Looks ahead no further than `last`. Returns the position reached in the left run.
    pub fn run(
        &self,
        b: &mut Builder,
        from: [Reg; 2],
        last: Reg,
        output: Run,
        put: impl FnOnce(&mut Builder, Reg, Reg),
    ) -> Reg {
        // A cursor is a position, and what was fetched from it.
        let cursor_at = |b: &mut Builder, position: Reg| -> Regs {
            let valid = b.min(position, last);
            [position].into_iter().chain((self.fetch)(b, valid)).collect()
        };
        let cursors = from.map(|at| cursor_at(b, at).into_iter().map(|value| b.variable(value)).collect::<Vec<_>>());
        b.for_range(output.start, output.end, 1, |b, position| {
            let [left, right] = cursors.each_ref().map(|cursor| cursor.iter().map(|&v| b.get(v)).collect::<Regs>());
            let left_is_spent = b.compare(Comparison::Le, self.left.end, left[0]);
            let right_remains = b.compare(Comparison::Lt, right[0], self.right.end);
            let right_precedes = self.problem.precedes(b, &right[2..], &left[2..]);
            let right_wins = b.and(right_remains, right_precedes);
            let takes_right = b.or(left_is_spent, right_wins);
            let taken = select_all(b, takes_right, &right[..2], &left[..2]);
            let following = b.binary_with(Binary::Add, taken[0], 1);
            let advanced = cursor_at(b, following);
            put(b, position, taken[1]);
            let (left, right) =
                (select_all(b, takes_right, &left, &advanced), select_all(b, takes_right, &advanced, &right));
            set_all(b, &cursors[0], &left);
            set_all(b, &cursors[1], &right);
        });
        b.get(cursors[0][0])
    }
}

fn select_all(b: &mut Builder, condition: Reg, on_true: &[Reg], on_false: &[Reg]) -> Regs {
    on_true.iter().zip(on_false).map(|(&on_true, &on_false)| b.select(condition, on_true, on_false)).collect()
}

pub fn set_all(b: &mut Builder, variables: &[Variable], values: &[Reg]) {
    variables.iter().zip(values).for_each(|(&variable, &value)| b.set(variable, value));
}
