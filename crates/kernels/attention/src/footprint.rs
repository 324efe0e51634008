//! What a kernel keeps in shared memory and in registers.

use ferrox_ir::{Attention, AttentionPart, Graph, Role, TermSource};
use ferrox_kernel_ir::{PANEL_WORDS, WARP, WARPGROUP, WARPGROUP_ROWS};
use itertools::Itertools;

use crate::across::Share;

/// Addresses, counters and the values in flight.
const SPARE_REGISTERS: usize = 24;
/// Each shared array starts at a multiple of this many words.
const ALIGNMENT_WORDS: usize = 256;
/// Room for the barrier objects.
const BARRIER_BYTES: usize = 256;

/// Those that multiply.
pub fn warpgroups(op: &Attention) -> usize {
    op.tiling.tile[0] / WARPGROUP_ROWS
}

pub fn threads(op: &Attention) -> usize {
    warpgroups(op) * WARPGROUP + WARP * usize::from(op.tiling.has_producer)
}

/// The rows of the next head of a run arrive while those of this one are in use.
pub fn row_stages(op: &Attention) -> usize {
    op.tiling.run.min(op.tiling.stages)
}

/// What is copied once for each head.
pub fn held(op: &Attention) -> Vec<Role> {
    op.factors().into_iter().map(|[matrix, _]| Role::Matrix(matrix)).collect()
}

/// What is copied for each tile of columns.
pub fn streamed(op: &Attention) -> Vec<Role> {
    let factors = op.factors().into_iter().map(|[_, matrix]| Role::Matrix(matrix));
    let summed = op.outputs.iter().filter(|output| !op.is_across(output)).filter_map(|output| op.summed_role(output));
    factors.chain(summed).unique().chain(op.statistics().iter().copied().filter(|_| op.rows_are_keys)).collect()
}

/// The height and the words of a tile of `length` rows or columns.
pub fn tile_shape(op: &Attention, role: Role, length: usize) -> [usize; 2] {
    match role {
        Role::Matrix(matrix) => [length, (op.features(matrix) * op.element.bytes() / 4).next_multiple_of(PANEL_WORDS)],
        Role::Transposed(matrix) => [op.features(matrix).next_multiple_of(16), length],
        _ => [1, length],
    }
}

pub fn shared_bytes(op: &Attention) -> usize {
    let words = |roles: Vec<Role>, stages: usize, length| {
        roles.into_iter().map(move |role| stages * tile_shape(op, role, length).iter().product::<usize>())
    };
    let [rows, columns] = op.tiling.tile;
    let arrays = words(held(op), row_stages(op), rows).chain(words(streamed(op), op.tiling.stages, columns));
    let arrays = Share::of(op).into_iter().flat_map(|share| share.shared_words(op)).chain(arrays);
    4 * arrays.fold(0, |end: usize, words| end.next_multiple_of(ALIGNMENT_WORDS) + words) + BARRIER_BYTES
}

/// An estimate, for each thread.
pub fn registers(op: &Attention) -> usize {
    let scores = op.tiling.tile[1] / 2;
    let accumulators = op.outputs.iter().map(|output| match output.part.summed() {
        _ if op.is_across(output) => 0,
        Some(matrix) => op.features(matrix).next_multiple_of(16) / 2,
        None if matches!(output.part, AttentionPart::RunSums(_)) => scores,
        None => 2,
    });
    let weights = scores * op.element.bytes() / 4;
    let terms = op.typed_terms().filter(|(term, ..)| !term.is_of_mask).map(|(term, element, _)| match term.source {
        TermSource::Elements | TermSource::Interleaved | TermSource::Diagonals => {
            scores * element.bytes().clamp(2, 4) / 4
        }
        TermSource::Bits => scores / 8,
        _ => 0,
    });
    let keeps_scores = op.regions().skip(1).any(|region| reads_score(region));
    let softmax = (op.factors().len() + usize::from(keeps_scores)) * scores + terms.max().unwrap_or(0);
    let working = match Share::of(op) {
        Some(share) => softmax.max(2 * weights + share.features / 2),
        None if op.tiling.lags => softmax + weights,
        None => softmax,
    };
    accumulators.sum::<usize>() + working + SPARE_REGISTERS
}

/// Whether one of the op's regions needs the raw score, which must then stay in a register.
pub fn reads_score(region: &Graph) -> bool {
    region.use_counts()[region.parameters()[1]] > 0
}
