//! Merges pairs of sorted runs of tiles. Each block writes one tile of the result.

use std::sync::Arc;

use ferrox_device_model::SortTimes;
use ferrox_kernel_ir::{Binary, Builder, Comparison, Kernel, Reg, Regs, Storage, Type, WARP};

use crate::launch::Launch;
use crate::merge::{Merge, Run, set_all};
use crate::problem::{Problem, divide, load, load_each, store};
use crate::tiling::SortTiling;
use crate::workspace::{Transfer, Workspace, any_in_warp, write_out};

pub(crate) fn launches(problem: &Problem, tiling: SortTiling) -> Vec<Launch> {
    let tiles = tiling.tiles_per_row(problem);
    if tiles == 1 {
        return Vec::new();
    }
    let kernel = Arc::new(kernel(problem, tiling));
    let launch =
        |level: u32| Launch { kernel: kernel.clone(), blocks: problem.rows * tiles, scalars: vec![level.into()] };
    (1..=tiles.next_power_of_two().ilog2()).map(launch).collect()
}

/// The predicted time to sort `runs` tiles in each row, and then that of each launch that merges them.
pub(crate) fn seconds(problem: &Problem, runs: usize, times: &SortTimes) -> Vec<f64> {
    let (count, levels) = (problem.rows * problem.length, runs.next_power_of_two().ilog2());
    [times.tile_sort.seconds(count)].into_iter().chain((0..levels).map(|_| times.merge.seconds(count))).collect()
}

/// Its scalar is the level: each merge makes a run of `2^level` tiles.
fn kernel(problem: &Problem, tiling: SortTiling) -> Kernel {
    let (mut builder, buffers) = problem.begin_kernel("sort_merge", tiling.threads);
    let b = &mut builder;
    let workspace = Workspace::new(b, problem, tiling.threads, tiling.slots());
    let (block, level) = (b.block(), b.scalar());
    let (block, level) = (b.convert(block, problem.index, true), b.convert(level, Type::I32, true));
    let (row, tile) = divide(b, block, tiling.tiles_per_row(problem));
    let fetch = |b: &mut Builder, position: Reg| {
        let offset = problem.offset(b, row, position);
        [offset].into_iter().chain(load_each(b, &buffers.keys, offset)).collect()
    };
    let [left, right] = sources_of_tile(b, problem, tiling, tile, level, &fetch);

    // The slots hold the left part, and then the right one.
    let [middle, right_length] = [left.length(b), right.length(b)].map(|length| b.convert(length, Type::I32, true));
    let (zero, length) = (b.int(Type::I32, 0), b.add(middle, right_length));
    let last = b.binary_with(Binary::Sub, length, 1);
    let left_length = left.length(b);
    let right_origin = b.sub(right.start, left_length);
    let offset_from = |b: &mut Builder, origin: Reg, slot: Reg| {
        let slot = b.convert(slot, problem.index, true);
        let position = b.add(origin, slot);
        problem.offset(b, row, position)
    };
    let source_of = |b: &mut Builder, slot: Reg| {
        let is_left = b.compare(Comparison::Lt, slot, middle);
        let origin = b.select(is_left, left.start, right_origin);
        offset_from(b, origin, slot)
    };
    let slots = tiling.striped(b);
    let slot_and_offset = |slot| {
        let valid = b.min(slot, last);
        (slot, source_of(b, valid))
    };
    let places: Vec<_> = slots.into_iter().map(slot_and_offset).collect();
    workspace.fill(b, &buffers, &places);

    let (left, right) = (Run { start: zero, end: middle }, Run { start: middle, end: length });
    let merge = Merge { problem, left, right, fetch: &|b, slot| workspace.fetch(b, slot) };
    let share = tiling.share(b, length);
    let failed = workspace.merge(b, &merge, share, last, zero);
    workspace.repair(b, failed, tiling.threads, share, zero);

    let tile_start = b.binary_with(Binary::Mul, tile, tiling.tile_length() as i64);
    write_out(b, &buffers, tiling, |b, slot| {
        let valid = b.min(slot, last);
        let origin = load(b, workspace.order, valid);
        let exists = b.compare(Comparison::Lt, slot, length);
        Transfer { source: source_of(b, origin), destination: offset_from(b, tile_start, slot), exists }
    });
    builder.finish()
}

/// The parts of two runs that merge into `tile`.
///
/// A warp cuts the merge into 32 pieces, and the block goes on in the piece that holds its tile. All blocks of a
/// piece thus see the same cuts, and can agree to disregard them if they cross.
fn sources_of_tile(
    b: &mut Builder,
    problem: &Problem,
    tiling: SortTiling,
    tile: Reg,
    level: Reg,
    fetch: &dyn Fn(&mut Builder, Reg) -> Regs,
) -> [Run; 2] {
    let cuts = b.shared(if problem.index == Type::I32 { Storage::I32 } else { Storage::I64 }, WARP as u32 + 1);
    let [tile_length, row_length] = [tiling.tile_length(), problem.length].map(|n| b.int(problem.index, n as i64));
    let span = b.binary(Binary::ShiftLeft, tile_length, level);
    let merge_number = b.binary(Binary::ShiftRightUnsigned, tile, level);
    let (start, width) = (b.mul(merge_number, span), b.binary_with(Binary::ShiftRightUnsigned, span, 1));
    let left = Run::within(b, start, width, row_length);
    let right = Run::within(b, left.end, width, row_length);
    let state = [level, left.start, left.end, right.start, right.end].map(|value| b.variable(value));
    let read = |b: &mut Builder| {
        let [level, left_start, left_end, right_start, right_end] = state.map(|variable| b.get(variable));
        (level, [Run { start: left_start, end: left_end }, Run { start: right_start, end: right_end }])
    };

    b.begin_loop();
    let (level, [left, right]) = read(b);
    let is_one_tile = b.compare_with(Comparison::Eq, level, 0);
    b.break_if(is_one_tile);
    let piece_level = b.binary_with(Binary::Sub, level, WARP.ilog2().into());
    let piece_level = b.binary_with(Binary::Max, piece_level, 0);
    let (left_length, right_length) = (left.length(b), right.length(b));
    let count_before = |b: &mut Builder, piece: Reg| {
        let (piece, total) = (b.convert(piece, problem.index, true), b.add(left_length, right_length));
        let piece_length = b.binary(Binary::ShiftLeft, tile_length, piece_level);
        let count = b.mul(piece, piece_length);
        b.min(count, total)
    };
    let thread = b.thread();
    let has_cut = b.compare_with(Comparison::Le, thread, WARP as i64);
    b.when(has_cut, |b| {
        let count = count_before(b, thread);
        let from_left = Merge { problem, left, right, fetch }.split(b, count);
        store(b, cuts, thread, from_left);
    });
    b.barrier();

    // At both ends of a piece: how many elements come before, and how many of those are from the left.
    let ends_of = |b: &mut Builder, piece: Reg| {
        [piece, b.binary_with(Binary::Add, piece, 1)].map(|cut| (count_before(b, cut), load(b, cuts, cut)))
    };
    let (_, lane) = divide(b, thread, WARP);
    let [low, high] = ends_of(b, lane);
    let (count, from_left) = (b.sub(high.0, low.0), b.sub(high.1, low.1));
    let crosses = b.compare(Comparison::LtUnsigned, count, from_left);
    let crossings = any_in_warp(b, crosses, WARP);
    let are_sound = b.compare_with(Comparison::Eq, crossings, 0);

    let first_tile = b.binary(Binary::ShiftRightUnsigned, tile, level);
    let first_tile = b.binary(Binary::ShiftLeft, first_tile, level);
    let tiles_before = b.sub(tile, first_tile);
    let piece = b.binary(Binary::ShiftRightUnsigned, tiles_before, piece_level);
    let [start, end] = ends_of(b, piece).map(|(count, from_left)| {
        let left_first = b.min(count, left_length);
        let from_left = b.select(are_sound, from_left, left_first);
        let from_right = b.sub(count, from_left);
        (b.add(left.start, from_left), b.add(right.start, from_right))
    });
    set_all(b, &state, &[piece_level, start.0, end.0, start.1, end.1]);
    b.barrier();
    b.end_loop();
    read(b).1
}
