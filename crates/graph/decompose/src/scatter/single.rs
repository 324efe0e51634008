//! Expands a scatter that has one window in each batch slice, so that no updates can collide.

use ferrox_ir::{Builder, Direction, ElementType, Op, Value, Values};
use itertools::Itertools;

use super::Scatter;
use crate::shorthand::Shorthand;

impl Scatter<'_> {
    /// Whether along each axis a window is either one indexed element or all of them.
    pub(super) fn is_point_or_whole(&self) -> bool {
        let is_point = |axis: usize| self.window[axis] == 1 && self.start(axis).is_some();
        self.window_axes().into_iter().all(|axis| is_point(axis) || self.window[axis] == self.dims[axis])
    }

    /// Each element asks whether the window is on it. Being elementwise, this fuses with its neighbours.
    pub(super) fn by_selection(&self, b: &mut Builder) -> Values {
        let axes = [self.batch_axes, &self.window_axes()].concat();
        let mut updates = Values::new();
        for &update in &self.updates {
            let update = b.split_axis(update, self.batch_axes.len(), &[]);
            updates.push(b.broadcast(update, &self.dims, &axes));
        }
        let hits = self.starts.iter().map(|&(axis, start)| {
            let start = b.reshape(start, &self.batch_dims);
            let start = b.broadcast(start, &self.dims, self.batch_axes);
            let needed =
                if self.window[axis] == 1 { b.iota(b.element(start), &self.dims, axis) } else { b.like(start, 0.0) };
            b.compare(Direction::Eq, start, needed)
        });
        let hit = hits.collect_vec().into_iter().reduce(|all, hit| b.and(all, hit));
        self.combined(b, hit, self.targets, &updates)
    }

    /// Reads the only window, and writes it back in place.
    pub(super) fn by_slice(&self, b: &mut Builder) -> Values {
        let start = |axis| match self.start(axis) {
            Some(start) => b.reshape(start, &[]),
            None => b.zero(self.starts.first().map_or(ElementType::I32, |&(_, start)| b.element(start))),
        };
        let starts = (0..self.dims.len()).map(start).collect_vec();
        let read = |&target| b.op(Op::DynamicSlice(self.window.clone()), &[&[target], &starts[..]].concat());
        let old: Values = self.targets.iter().map(read).collect();
        let updates: Values = self.updates.iter().map(|&update| b.reshape(update, &self.window)).collect();
        let inside = self.in_bounds(b);
        let inside = b.reshape(inside, &[]);
        let inside = b.broadcast(inside, &self.window, &[]);
        let new = self.combined(b, Some(inside), &old, &updates);
        let write = |(&target, new)| b.op(Op::DynamicUpdateSlice, &[&[target, new], &starts[..]].concat());
        self.targets.iter().zip(new).map(write).collect()
    }

    /// `body(old, updates)` where `condition` holds, and `old` elsewhere.
    fn combined(&self, b: &mut Builder, condition: Option<Value>, old: &[Value], updates: &[Value]) -> Values {
        let new = b.map(self.body, &[old, updates].concat());
        new.into_iter().zip(old).map(|(new, &old)| condition.map_or(new, |holds| b.select(holds, new, old))).collect()
    }
}
