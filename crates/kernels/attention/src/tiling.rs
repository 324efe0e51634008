//! Chooses the shape of a kernel's blocks, and how the op's work is shared among them.

use ferrox_device_model::{Architecture, Processor, Target};
use ferrox_ir::{Attention, AttentionPart, AttentionTiling, ElementType};
use ferrox_kernel_ir::{MOST_BOX_ROWS, PANEL_WORDS, WARP};
use itertools::Itertools;

use crate::across::Share;
use crate::footprint::{self, threads};

/// The rows and the columns of a tile, the stages, the residents, and whether there is a producer and a lag.
type Shape = ([usize; 2], usize, usize, bool, bool);

const FORWARD: &[Shape] = &[
    ([128, 64], 4, 2, false, true),
    ([128, 64], 2, 2, false, false),
    ([128, 128], 3, 1, false, true),
    ([128, 64], 3, 1, false, true),
    ([128, 64], 2, 1, false, true),
];
const SINGLE_PASS: &[Shape] = &[([128, 128], 3, 1, false, false), ([128, 64], 3, 1, false, true)];
const BACKWARD: &[Shape] = &[([128, 64], 4, 2, false, false), ([64, 64], 3, 3, false, false), ([64, 64], 2, 2, false, false), ([128, 64], 2, 1, false, false)];
const SHORT: &[Shape] = &[([128, 64], 4, 1, true, false), ([128, 64], 3, 1, true, false),  ([128, 64], 2, 1, true, false)];
const SHORT_FORWARD: &[Shape] = &[([128, 128], 3, 1, true, true), ([128, 128], 2, 1, true, false)];
/// For few rows or columns, and for whatever fits nothing else.
const SMALL: &[Shape] = &[
    ([64, 16], 3, 4, true, false),
    ([64, 16], 3, 3, true, false),
    ([64, 32], 3, 3, true, false),
    ([64, 64], 3, 3, true, false),
    ([64, 64], 2, 3, true, false),
    ([64, 64], 3, 2, true, false),
    ([64, 64], 2, 2, true, false),
    ([64, 64], 3, 1, true, false),
    ([64, 64], 2, 2, false, false),
    ([64, 64], 2, 1, true, false),
    ([64, 32], 2, 2, false, false),
    ([128, 32], 2, 1, false, false),
    ([64, 32], 2, 1, true, false),
];

/// The best tiling for `op`, whose inputs need not be listed yet. `None` if none fits the device.
///
/// If the op has [sums of runs](AttentionPart::RunSums), a run must divide `summed_heads`.
pub fn tiling(op: &Attention, summed_heads: usize, target: &Target) -> Option<AttentionTiling> {
    let is_across = op.outputs.iter().any(|output| op.is_across(output));
    let [rows, columns] = op.rows_and_columns();
    let large = if op.is_forward() { FORWARD } else if is_across { SINGLE_PASS } else { BACKWARD };
    let suits = |&&([height, width], ..): &&Shape| {
        target.chooser(op).is_random() || (height == 64 || rows > 64) && (width >= 64 || columns <= width) && (width <= 64 || columns > 64)
    };
    let short = if columns > 256 && !has_run_sums(op) { &[] } else if op.is_forward() { SHORT_FORWARD } else { SHORT };
    let mut shapes = short.iter().chain(large).chain(SMALL).filter(suits).chain(SMALL.iter().filter(|shape| shape.0[1] > 16)).copied().collect_vec();
    shapes.retain(|shape| shape.3 || !has_run_sums(op));
    // EXPERIMENT
    let kind = if op.is_forward() { "F" } else if is_across { "B" } else if op.outputs[0].part.summed().is_none() { "S" } else if op.rows_are_keys { "K" } else { "Q" };
    let mut forced = vec![];
    if let Ok(text) = std::env::var(format!("FERROX_{kind}")) {
        forced = text.split(':').map(|x| x.parse::<usize>().unwrap()).collect_vec();
        let f = &forced;
        if f.len() == 1 { return None; }
        shapes = vec![([f[0], f[1]], f[2], f[3], f[4] == 1, f[5] == 1)];
    }
    let tilings = shapes.into_iter().filter_map(|(tile, stages, residents, has_producer, lags)| {
        let tiling = AttentionTiling { tile, stages, residents, has_producer, lags, segment: 1, run: 1 };
        let mut op = Attention { tiling, ..op.clone() };
        share_out(&mut op, summed_heads, target);
        if let Some(&run) = forced.get(6).filter(|&&x| x > 0) { op.tiling.run = run; } // EXPERIMENT
        if let Some(&n) = forced.get(7) { op.tiling.segment = op.tiles()[1].div_ceil(n); } // EXPERIMENT
        (is_legal(&op, target) && fits(&op, target, !forced.is_empty())).then_some(op.tiling)
    });
    target.chooser(op).first(tilings)
}

pub fn blocks(op: &Attention) -> usize {
    op.heads().div_ceil(op.tiling.run) * op.tiles()[0] * op.segments()
}

fn has_run_sums(op: &Attention) -> bool {
    op.outputs.iter().any(|output| matches!(output.part, AttentionPart::RunSums(_)))
}

/// Sets the segments and the runs.
fn share_out(op: &mut Attention, summed_heads: usize, target: &Target) {
    let ([row_tiles, column_tiles], chooser) = (op.tiles(), target.chooser(&*op));
    let (slots, mut tasks) = (target.processors * op.tiling.residents, op.heads() * row_tiles);
    if has_run_sums(op) {
        tasks *= column_tiles;
        let runs = (1..=summed_heads).filter(|&run| summed_heads.is_multiple_of(run) && (run == 1 || op.tiling.has_producer));
        let time = |&run: &usize| ((tasks / run).div_ceil(slots) * (run + 4)) as f64;
        op.tiling.run = chooser.cheapest(runs, time).unwrap_or(1);
        return;
    }
    let time = |&segment: &usize| {
        let segments = column_tiles.div_ceil(segment);
        ((tasks * segments).div_ceil(slots) * (segment + 2 + if segments > 1 && op.rows_and_columns()[0] > 32 { 2 } else { 0 }) + if segments > 1 { 3 } else { 0 }) as f64
    };
    let lengths = (1..=column_tiles.min(4 * slots / tasks).max(1)).map(|segments| column_tiles.div_ceil(segments)).dedup();
    op.tiling.segment = chooser.cheapest(lengths, time).unwrap_or(column_tiles);
    if op.tiling.has_producer {
        let usual = if column_tiles <= 8 { op.heads().div_ceil((slots / (row_tiles * op.segments())).max(1)) } else { 1 };
        op.tiling.run = chooser.usually(usual, [1, 2, 3]).min(op.heads());
    }
}

fn is_legal(op: &Attention, target: &Target) -> bool {
    let has_tma = target.tensor_cores().is_some_and(|cores| cores.is_asynchronous);
    let shares_queries = Share::of(op).is_none_or(|share| {
        let is_by_turns = op.outputs.iter().any(|output| op.is_summed_by_turns(output));
        share.features > 0 && op.element != ElementType::F32 && (has_tma || !is_by_turns)
    });
    // Other outputs would be stored for every tile of columns.
    let sums_runs = !has_run_sums(op) || op.tiles()[1] == 1 || op.outputs.iter().all(|output| matches!(output.part, AttentionPart::RunSums(_)));
    let mut summed = op.outputs.iter().filter_map(|output| output.part.summed());
    shares_queries
        && sums_runs
        && summed.all(|matrix| op.features(matrix) <= MOST_BOX_ROWS)
        && (op.element != ElementType::F32 || op.tiling.tile[1] >= PANEL_WORDS)
}

fn fits(op: &Attention, target: &Target, forced: bool) -> bool {
    let (Architecture::Gpu(capability), Processor::Multiprocessor(sm), true) =
        (target.architecture, &target.processor, target.has_tensor_cores())
    else {
        return false;
    };
    // Each scheduler has its own part of the registers, and gives them out by eights.
    let warps = (threads(op) / WARP * op.tiling.residents).next_multiple_of(sm.schedulers);
    let registers = (sm.registers / WARP / warps / 8 * 8).min(sm.registers_per_thread);
    (forced || footprint::registers(op) <= registers)
        && footprint::shared_bytes(op) <= capability.shared_bytes_per_block(op.tiling.residents)
}
