//! Sorts tiles in shared memory. A tile is a whole short row, or a piece of a long one.

use std::sync::Arc;

use ferrox_kernel_ir::{Binary, Builder, Comparison, Reg, Type, Unary};

use crate::launch::Launch;
use crate::merge::{Merge, Run};
use crate::problem::{Problem, divide, load, store};
use crate::tiling::SortTiling;
use crate::workspace::{Transfer, Workspace, write_out};

/// One of a block's tiles. Those beyond the last tile of all repeat it, and are not written out.
struct MergeTile {
    exists: Reg,
    row: Reg,
    /// In the row.
    start: Reg,
    first_slot: Reg,
    length: Reg,
}

impl MergeTile {
    fn new(b: &mut Builder, problem: &Problem, tiling: SortTiling, in_block: Reg) -> Self {
        let (tiles_per_row, full) = (tiling.tiles_per_row(problem), tiling.tile_length() as i64);
        let last = (problem.rows * tiles_per_row) as i64 - 1;
        let [block, wide_in_block] = [b.block(), in_block].map(|value| b.convert(value, problem.index, true));
        let before = b.binary_with(Binary::Mul, block, tiling.tiles_per_block() as i64);
        let number = b.add(before, wide_in_block);
        let valid = b.binary_with(Binary::Min, number, last);
        let (row, in_row) = divide(b, valid, tiles_per_row);
        let start = b.binary_with(Binary::Mul, in_row, full);
        let row_length = b.int(problem.index, problem.length as i64);
        let rest = b.sub(row_length, start);
        let length = b.binary_with(Binary::Min, rest, full);
        Self {
            exists: b.compare_with(Comparison::Le, number, last),
            row,
            start,
            first_slot: b.binary_with(Binary::Mul, in_block, full),
            length: b.convert(length, Type::I32, true),
        }
    }

    /// The tile and the place in it that a [striped](SortTiling::striped) number stands for, so that neighbouring
    /// numbers are neighbours in memory.
    fn of_number(b: &mut Builder, problem: &Problem, tiling: SortTiling, number: Reg) -> (Self, Reg) {
        let (in_block, place) = if problem.stride > 1 || tiling.tiles_per_block() == 1 {
            let (place, in_block) = divide(b, number, tiling.tiles_per_block());
            (in_block, place)
        } else {
            divide(b, number, tiling.tile_length())
        };
        (Self::new(b, problem, tiling, in_block), place)
    }

    fn clamp(&self, b: &mut Builder, place: Reg) -> Reg {
        let last = b.binary_with(Binary::Sub, self.length, 1);
        b.min(place, last)
    }

    fn offset(&self, b: &mut Builder, problem: &Problem, place: Reg) -> Reg {
        let place = b.convert(place, problem.index, true);
        let position = b.add(self.start, place);
        problem.offset(b, self.row, position)
    }
}

pub(crate) fn launch(problem: &Problem, tiling: SortTiling) -> Launch {
    let (mut builder, buffers) = problem.begin_kernel("sort_tiles", tiling.threads);
    let b = &mut builder;
    let workspace = Workspace::new(b, problem, tiling.threads, tiling.slots());
    let numbers = tiling.striped(b);
    let slot_and_offset = |number| {
        let (tile, place) = MergeTile::of_number(b, problem, tiling, number);
        let valid = tile.clamp(b, place);
        (b.add(tile.first_slot, place), tile.offset(b, problem, valid))
    };
    let slots: Vec<_> = numbers.into_iter().map(slot_and_offset).collect();
    workspace.fill(b, &buffers, &slots);

    let order_start = sort_slots(b, problem, tiling, &workspace);

    write_out(b, &buffers, tiling, |b, number| {
        let (tile, place) = MergeTile::of_number(b, problem, tiling, number);
        let valid = tile.clamp(b, place);
        let index = b.add(tile.first_slot, valid);
        let index = b.add(order_start, index);
        let slot = load(b, workspace.order, index);
        let origin = b.sub(slot, tile.first_slot);
        let is_inside = b.compare(Comparison::Lt, place, tile.length);
        let [source, destination] = [origin, valid].map(|place| tile.offset(b, problem, place));
        Transfer { source, destination, exists: b.and(tile.exists, is_inside) }
    });
    let blocks = (problem.rows * tiling.tiles_per_row(problem)).div_ceil(tiling.tiles_per_block());
    Launch { kernel: Arc::new(builder.finish()), blocks, scalars: Vec::new() }
}

/// Each thread sorts its share, and ever larger teams merge them. Returns where the final order begins.
fn sort_slots(b: &mut Builder, problem: &Problem, tiling: SortTiling, workspace: &Workspace) -> Reg {
    let thread = b.thread();
    let (in_block, _) = divide(b, thread, tiling.group);
    let tile = MergeTile::new(b, problem, tiling, in_block);
    let limit = b.add(tile.first_slot, tile.length);
    let share = tiling.share(b, limit);
    insertion_sort(b, problem, workspace, share);

    let order_after = |b: &mut Builder, levels: Reg| {
        let parity = b.binary_with(Binary::And, levels, 1);
        b.binary_with(Binary::Mul, parity, tiling.slots() as i64)
    };
    let [zero, levels, items, all_but_one] =
        [0, tiling.group.ilog2().into(), tiling.items as i64, -2].map(|value| b.int(Type::I32, value));
    if tiling.group == 1 {
        b.barrier();
        return zero;
    }
    let no = b.truth(false);
    let has_failed = b.variable(no);
    b.for_range(zero, levels, 1, |b, level| {
        b.barrier();
        let [width, team_mask] = [items, all_but_one].map(|value| b.binary(Binary::ShiftLeft, value, level));
        let first_thread = b.and(thread, team_mask);
        let start = b.mul(first_thread, items);
        let left = Run::within(b, start, width, limit);
        let right = Run::within(b, left.end, width, limit);
        let next_level = b.binary_with(Binary::Add, level, 1);
        let [old_order, new_order] = [level, next_level].map(|levels| order_after(b, levels));
        let fetch = |b: &mut Builder, position: Reg| {
            let index = b.add(old_order, position);
            let slot = load(b, workspace.order, index);
            workspace.fetch(b, slot)
        };
        let last = b.binary_with(Binary::Sub, limit, 1);
        let fails = workspace.merge(b, &Merge { problem, left, right, fetch: &fetch }, share, last, new_order);
        let failed = b.get(has_failed);
        let failed = b.or(failed, fails);
        b.set(has_failed, failed);
    });
    let (failed, order_start) = (b.get(has_failed), order_after(b, levels));
    workspace.repair(b, failed, tiling.group, share, order_start);
    order_start
}

fn insertion_sort(b: &mut Builder, problem: &Problem, workspace: &Workspace, slots: Run) {
    b.for_range(slots.start, slots.end, 1, |b, slot| {
        let (newcomer, gap) = (workspace.fetch(b, slot), b.variable(slot));
        b.begin_loop();
        let here = b.get(gap);
        let is_first = b.compare(Comparison::Eq, here, slots.start);
        b.break_if(is_first);
        let before = b.binary_with(Binary::Sub, here, 1);
        let neighbour = load(b, workspace.order, before);
        let neighbour = workspace.fetch(b, neighbour);
        let overtakes = problem.precedes(b, &newcomer[1..], &neighbour[1..]);
        let stays = b.unary(Unary::Not, overtakes);
        b.break_if(stays);
        store(b, workspace.order, here, neighbour[0]);
        b.set(gap, before);
        b.end_loop();
        let here = b.get(gap);
        store(b, workspace.order, here, slot);
    });
}
