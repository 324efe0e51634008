//! Chooses the shape of a kernel's blocks, and how the op's work is shared among them.
//!
//! Each list of shapes is in the order of the speeds measured on an H100, and the first that fits is used. Several blocks
//! on a multiprocessor hide one another's starts and ends. Where a head has so little work that those would still
//! dominate, a block takes a run of heads, and a producer copies the next while it computes one.

use ferrox_device_model::{Architecture, Processor, Target};
use ferrox_ir::{Attention, AttentionPart, AttentionTiling, ElementType, TermSource};
use ferrox_kernel_ir::{MOST_BOX_ROWS, PANEL_WORDS, WARP, WARPGROUP_ROWS};
use itertools::Itertools;

use crate::across::Share;
use crate::footprint::{self, threads};

const VERY_LONG_FORWARD: &[AttentionTiling] = &[lagging(shape([64, 128], 2, 3))];
const FORWARD: &[AttentionTiling] = &[
    lagging(shape([128, 64], 4, 2)),
    shape([128, 64], 2, 2),
    lagging(shape([128, 128], 3, 1)),
    lagging(shape([128, 64], 3, 1)),
    lagging(shape([128, 64], 2, 1)),
];
const OF_QUERIES: &[AttentionTiling] = &[shape([128, 64], 4, 2), fed(shape([128, 64], 4, 1)), shape([128, 64], 2, 1)];
const OF_KEYS: &[AttentionTiling] =
    &[shape([128, 64], 4, 2), shape([64, 64], 3, 3), shape([64, 64], 2, 2), shape([128, 64], 2, 1)];
const SINGLE_PASS: &[AttentionTiling] = &[shape([128, 128], 3, 1), lagging(shape([128, 64], 3, 1))];
const SHORT_FORWARD: &[AttentionTiling] = &[lagging(fed(shape([128, 128], 3, 1))), fed(shape([128, 128], 2, 1))];
const SHORT: &[AttentionTiling] =
    &[fed(shape([128, 64], 4, 1)), fed(shape([128, 64], 3, 1)), fed(shape([128, 64], 2, 1))];
/// For no more columns than they have.
const NARROW: &[AttentionTiling] =
    &[fed(shape([64, 16], 3, 4)), fed(shape([64, 16], 3, 3)), fed(shape([64, 32], 3, 3))];
/// For few rows, and for whatever fits nothing else.
const SMALL: &[AttentionTiling] = &[
    fed(shape([64, 64], 3, 3)),
    fed(shape([64, 64], 2, 3)),
    fed(shape([64, 64], 3, 2)),
    fed(shape([64, 64], 2, 2)),
    fed(shape([64, 64], 3, 1)),
    shape([64, 64], 2, 2),
    fed(shape([64, 64], 2, 1)),
    shape([64, 32], 2, 2),
    shape([128, 32], 2, 1),
    fed(shape([64, 32], 2, 1)),
];

/// Up to this many columns a head is short, and from the next number on very long.
const MOST_SHORT_COLUMNS: usize = 256;
const VERY_LONG_COLUMNS: usize = 4096;
/// A sum by turns costs a fence and a pass through the L2 cache for each tile. That takes less time than computing the
/// scores again only from this many features, queries and keys on, and only if the kernel loads no terms beside.
const FEWEST_FEATURES_BY_TURNS: usize = 112;
const SHORTEST_BY_TURNS: usize = 2048;
/// Under a mask the blocks are shorter and wait more, so that the two ways tie at 4,096.
const SHORTEST_MASKED_BY_TURNS: usize = 8192;
/// Each block that adds to such a sum runs a tile behind the one before. So only about this many should start on one head
/// together, and a multiprocessor should have this many tiles for each that it waits. Measured on an H100.
const BLOCKS_IN_LINE: usize = 4;
const TILES_FOR_EACH_WAIT: usize = 64;
/// In the time of a tile: to start and end a block, to store a whole tile of rows in f32 and read it back, and to launch
/// the kernel that combines segments.
const BLOCK_TILES: usize = 2;
const PARTIAL_TILES: usize = 2;
const COMBINING_TILES: usize = 3;
/// Segments are for blocks that would not fill the device, and may then fill it up to this many times.
const MOST_SEGMENTED_WAVES: usize = 4;
/// Without the TMA and `wgmma`, threads also hold the addresses of their copies, and the fragments of their matmuls.
const COPYING_REGISTERS: usize = 48;

const fn shape(tile: [usize; 2], stages: usize, residents: usize) -> AttentionTiling {
    AttentionTiling { tile, segment: 1, run: 1, stages, residents, has_producer: false, lags: false }
}

const fn fed(shape: AttentionTiling) -> AttentionTiling {
    AttentionTiling { has_producer: true, ..shape }
}

const fn lagging(shape: AttentionTiling) -> AttentionTiling {
    AttentionTiling { lags: true, ..shape }
}

/// The best tiling for `op`, whose inputs need not be listed yet. `None` if none fits the device, or if two ops would
/// give its outputs sooner.
///
/// If the op has [sums of runs](AttentionPart::RunSums), a run must divide `summed_heads`.
pub fn tiling(op: &Attention, summed_heads: usize, target: &Target) -> Option<AttentionTiling> {
    let chooser = target.chooser(op);
    let tilings = shapes(op, chooser.is_random()).into_iter().filter_map(|tiling| {
        let mut op = Attention { tiling, ..op.clone() };
        op.tiling.lags &= op.tiles()[1] > 1;
        share_out(&mut op, summed_heads, target);
        (is_legal(&op, target) && fits(&op, target) && (chooser.is_random() || repays_turns(&op, target)))
            .then_some(op.tiling)
    });
    chooser.first(tilings)
}

pub fn blocks(op: &Attention) -> usize {
    op.heads().div_ceil(op.tiling.run) * op.tiles()[0] * op.segments()
}

/// How many runs start each of their tiles of rows together: usually as many as have room for their columns in the cache.
pub fn runs_together(op: &Attention, target: &Target) -> usize {
    let head_bytes = op.rows_and_columns()[1] * (op.key_features + op.value_features) * op.element.bytes();
    let runs = op.heads().div_ceil(op.tiling.run);
    let most = match op.tiles()[0] {
        1 => runs,
        _ if is_by_turns(op) => target.processors / BLOCKS_IN_LINE,
        _ => target.last_level_cache_bytes / 2 / head_bytes,
    };
    (1..=most.min(runs)).rfind(|&count| runs.is_multiple_of(count)).unwrap_or(1)
}

/// Those that suit the op, best first, or `all` that could compute it.
fn shapes(op: &Attention, all: bool) -> Vec<AttentionTiling> {
    let [rows, columns] = op.rows_and_columns();
    let (short, long) = match op.outputs.iter().any(|output| op.is_across(output)) {
        _ if op.is_forward() => (SHORT_FORWARD, FORWARD),
        true => (SHORT, SINGLE_PASS),
        false => (SHORT, if op.rows_are_keys { OF_KEYS } else { OF_QUERIES }),
    };
    let has_many_rows = all || rows > WARPGROUP_ROWS;
    let lists = [
        (VERY_LONG_FORWARD, op.is_forward() && has_many_rows && (all || columns >= VERY_LONG_COLUMNS)),
        (short, has_many_rows && (all || columns <= MOST_SHORT_COLUMNS || has_run_sums(op))),
        (long, has_many_rows),
        (NARROW, true),
        (SMALL, true),
    ];
    let shapes = lists.into_iter().filter(|(_, suits)| *suits).flat_map(|(list, _)| list);
    let suits = |shape: &&AttentionTiling| match shape.tile[1] {
        _ if has_run_sums(op) && !shape.has_producer => false,
        width if NARROW.contains(shape) => all || columns <= width,
        width => all || width <= WARPGROUP_ROWS || columns > width / 2,
    };
    shapes.filter(suits).copied().collect()
}

pub fn has_tma(target: &Target) -> bool {
    target.tensor_cores().is_some_and(|cores| cores.is_asynchronous)
}

fn has_run_sums(op: &Attention) -> bool {
    op.outputs.iter().any(|output| matches!(output.part, AttentionPart::RunSums(_)))
}

fn is_by_turns(op: &Attention) -> bool {
    op.outputs.iter().any(|output| op.is_summed_by_turns(output))
}

fn repays_turns(op: &Attention, target: &Target) -> bool {
    let is_light =
        op.terms.iter().all(|term| term.is_of_mask || matches!(term.source, TermSource::Row | TermSource::Column));
    let shortest = if op.terms.is_empty() { SHORTEST_BY_TURNS } else { SHORTEST_MASKED_BY_TURNS };
    let is_large = op.key_features >= FEWEST_FEATURES_BY_TURNS && op.queries.min(op.keys) >= shortest;
    let ([rows, columns], in_line) = (op.tiles(), target.processors / runs_together(op, target));
    let is_busy = op.heads() * rows * columns / target.processors >= TILES_FOR_EACH_WAIT * in_line.min(rows);
    !is_by_turns(op) || is_large && is_busy && is_light && op.tiling.tile[0] > WARPGROUP_ROWS
}

/// Sets the segments and the runs.
fn share_out(op: &mut Attention, summed_heads: usize, target: &Target) {
    let ([row_tiles, column_tiles], chooser) = (op.tiles(), target.chooser(&*op));
    let (slots, tasks) = (target.processors * op.tiling.residents, op.heads() * row_tiles);
    if has_run_sums(op) {
        let runs = (1..=summed_heads).filter(|&run| summed_heads.is_multiple_of(run));
        let time =
            |&run: &usize| ((tasks * column_tiles / run).div_ceil(slots) * (run + BLOCK_TILES + PARTIAL_TILES)) as f64;
        op.tiling.run = chooser.cheapest(runs, time).unwrap_or(1);
        return;
    }
    let partial_tiles = PARTIAL_TILES * op.rows_and_columns()[0].min(op.tiling.tile[0]) / op.tiling.tile[0];
    let time = |&segment: &usize| match column_tiles.div_ceil(segment) {
        1 => (tasks.div_ceil(slots) * (segment + BLOCK_TILES)) as f64,
        count => ((tasks * count).div_ceil(slots) * (segment + BLOCK_TILES + partial_tiles) + COMBINING_TILES) as f64,
    };
    let counts = 1..=if tasks < slots { column_tiles.min(MOST_SEGMENTED_WAVES * slots / tasks) } else { 1 };
    let lengths = counts.map(|count| column_tiles.div_ceil(count)).dedup();
    op.tiling.segment = chooser.cheapest(lengths, time).unwrap_or(column_tiles);
    if op.tiling.has_producer {
        let one_wave = op.heads().div_ceil((slots / (row_tiles * op.segments())).max(1));
        let usual = if op.rows_and_columns()[1] <= MOST_SHORT_COLUMNS { one_wave } else { 1 };
        op.tiling.run = chooser.usually(usual, [1, 2, 3]).min(op.heads());
    }
}

fn is_legal(op: &Attention, target: &Target) -> bool {
    let shares_queries = Share::of(op).is_none_or(|share| {
        share.features > 0 && op.element != ElementType::F32 && (has_tma(target) || !is_by_turns(op))
    });
    // Other outputs would be stored for every tile of columns.
    let sums_runs = !has_run_sums(op)
        || op.tiles()[1] == 1
        || op.outputs.iter().all(|output| matches!(output.part, AttentionPart::RunSums(_)));
    let mut summed = op.outputs.iter().filter_map(|output| output.part.summed());
    shares_queries
        && sums_runs
        && summed.all(|matrix| op.features(matrix) <= MOST_BOX_ROWS)
        && (op.element != ElementType::F32 || op.tiling.tile[1] >= PANEL_WORDS)
}

fn fits(op: &Attention, target: &Target) -> bool {
    let (Architecture::Gpu(capability), Processor::Multiprocessor(sm), true) =
        (target.architecture, &target.processor, target.has_tensor_cores())
    else {
        return false;
    };
    // Each scheduler has its own part of the registers, and gives them out by eights.
    let warps = (threads(op) / WARP * op.tiling.residents).next_multiple_of(sm.schedulers);
    let registers = (sm.registers / WARP / warps / 8 * 8).min(sm.registers_per_thread);
    let copying = if has_tma(target) { 0 } else { COPYING_REGISTERS };
    footprint::registers(op) + copying <= registers
        && footprint::shared_bytes(op) <= capability.shared_bytes_per_block(op.tiling.residents)
}
