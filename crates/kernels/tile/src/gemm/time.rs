//! The predicted time of a GEMM's tiling: the cycles of one step along K, then of one tile, and then of all the waves.
//!
//! The constants are fitted to an H100, on which each tiling of some forty matmuls was timed: squares, the layers of
//! transformers and their gradients, and tall or skinny ones, with and without epilogues.

use ferrox_device_model::{Multiprocessor, Processor, Target, overlapped};
use ferrox_kernel_ir::{WARP, WARPGROUP, WARPGROUP_ROWS};
use num_integer::Integer;

use super::producer::pieces_in_trip;
use super::{Gemm, Ragged, Raw, SourceKind, Tiling, UNIT, WARPGROUP_WARPS};

/// The bytes of each line in a stage, which is also what shared memory moves in a cycle.
const LINE_BYTES: f64 = 128.0;
/// What a multiprocessor's TMA draws from the L2 cache in a cycle, while all the others do too.
const L2_BYTES_PER_CYCLE: f64 = 48.0;
/// What a row of a stage costs on top of that, if it lies across two cache lines.
const STRADDLING_COST: f64 = 0.75;
/// For each cache line that a strided load or store touches. Operands and epilogues with the batch as their minor axis
/// took 2.6 to 3.
const STRIDED_LINE_CYCLES: f64 = 2.7;
/// From a stage's release until it is full again.
const REFILL_CYCLES: f64 = 1500.0;
/// The least for a step, which a consumer spends on its barrier objects.
const LEAST_STEP_CYCLES: f64 = 200.0;
/// From the launch until the first stage is full.
const START_CYCLES: f64 = 3500.0;
/// For the tensor cores to drain at the end of a tile, and to start again.
const TILE_CYCLES: f64 = 300.0;
/// Between two instructions of a warp that evaluates the program's own code.
const WARP_INSTRUCTION_CYCLES: f64 = 2.5;
/// For a thread to start the copy of 16 bytes, once it knows their index.
const COPY_INSTRUCTIONS: f64 = 6.0;
/// For each raw element, to load it and to pack it.
const RAW_INSTRUCTIONS: f64 = 0.7;
/// What each instruction of a conversion takes from its own consumer, since few of them are independent, and what it
/// takes from the tensor cores, whatever the other consumers do meanwhile.
const RAW_INSTRUCTION_CYCLES: f64 = 2.3;
const RAW_EXPOSED_CYCLES: f64 = 0.5;
/// What a consumer waits for shared memory and for its matmuls in each step, if it reads a raw operand.
const RAW_LATENCY_CYCLES: f64 = 330.0;
/// A producer's wait for one trip of its loads, in waits for an idle memory.
const PRODUCER_WAIT: f64 = 2.0;
/// An epilogue and its mirror image, which reads the staging area one element at a time, against the first alone.
const MIRRORED_COST: f64 = 4.0;
/// The most that the clock rises by, when multiprocessors are idle.
const MOST_BOOST: f64 = 1.1;
/// The share of the lesser bounds that does not overlap with the greatest. A pipeline hides more than other kernels do.
const EXPOSED: f64 = 0.08;

pub(super) fn predict(gemm: &Gemm, tiling: &Tiling, target: &Target) -> f64 {
    let Processor::Multiprocessor(sm) = &target.processor else { unreachable!("only a GPU has tensor cores") };
    let order = tiling.order(gemm);
    // On average, half of a ragged group's last tile or step is empty.
    let tiles = (crate::order::Order { ragged: None, ..order }.most_tiles() + order.most_tiles()).div_ceil(2);
    let segment_cycles = |segment: &Gemm| {
        let k = if gemm.ragged == Some(Ragged::K) { gemm.k / gemm.batches + gemm.stage_k() / 2 } else { segment.k };
        TILE_CYCLES + k.div_ceil(gemm.stage_k()) as f64 * step_cycles(segment, tiling, sm)
    };
    let waves = tiles.div_ceil(order.blocks) as f64;
    let (epilogue, passes) = (epilogue_cycles(gemm, tiling, sm), tiling.passes() as f64);
    let staging = (tiling.rows() * tiling.columns * gemm.matrices() * gemm.staged.bytes()) as f64 / LINE_BYTES;
    // The consumers wait for the epilogue of every pass but the last.
    let matmuls = gemm.segments().map(segment_cycles).sum::<f64>() + staging + epilogue * (passes - 1.0) / passes;
    let busy = START_CYCLES
        + matmuls
        + (waves - 1.0) * overlapped(&[matmuls, epilogue + staging], EXPOSED)
        + epilogue / passes;
    let bandwidth =
        (target.streaming_bandwidth() / target.clock_hz).min(tiles as f64 / waves * sm.memory_bytes_per_cycle);
    // The power limit leaves a higher clock if some multiprocessors are idle.
    let clock_hz =
        tiling.tensor_cores.loaded_clock_hz * (waves * target.processors as f64 / tiles as f64).sqrt().min(MOST_BOOST);
    let slowing = target.clock_hz / clock_hz.min(target.clock_hz);
    target.launch_seconds
        + overlapped(&[busy * slowing, START_CYCLES + gemm.bytes / bandwidth], EXPOSED) / target.clock_hz
}

fn step_cycles(gemm: &Gemm, tiling: &Tiling, sm: &Multiprocessor) -> f64 {
    let (rows, columns) = (tiling.rows() as f64, (tiling.columns * gemm.matrices()) as f64);
    // A stage is 64 positions of a 16-bit K, and other types take the same time for their own number.
    let mut tensor = rows * columns * (LINE_BYTES / 2.0) / tiling.tensor_cores.multiply_adds_per_cycle;
    if tiling.promotes(gemm) {
        tensor *= if tiling.consumers == 1 { 1.8 } else { 1.15 };
    }
    // A warpgroup's matmul reads the columns once. With `mma.sync`, each of its warps does.
    let readers = if tiling.tensor_cores.is_asynchronous { 1.0 } else { WARPGROUP_WARPS as f64 };
    let shared = rows + rows / WARPGROUP_ROWS as f64 * columns * readers;

    let (mut drawn, mut strided, mut filling, mut instructions) = (0.0, 0.0, 0.0, 0.0);
    for (number, source) in gemm.sources.iter().enumerate() {
        let (side, kind) = (number.min(1), tiling.kind(gemm, number));
        let lines = tiling.loaded_lines(gemm, side);
        let (elements, pieces) = ((lines * gemm.stage_k()) as f64, lines * 8 / WARPGROUP);
        let straddling = match kind {
            SourceKind::Strided(row_bytes) => 1.0 - row_bytes.gcd(&sm.line_bytes) as f64 / sm.line_bytes as f64,
            _ => 0.0,
        };
        let raw = source.raw.filter(|_| kind == SourceKind::Raw);
        let each =
            raw.map_or(source.bytes, |raw| raw.storage.bytes() as f64 / (raw.packing[0] * raw.packing[1]) as f64);
        let bytes = (lines.min(gemm.lines[side]) * gemm.stage_k()) as f64 * each;
        drawn += bytes * (1.0 + STRADDLING_COST * straddling) / tiling.cluster[1 - side] as f64;
        strided += (lines.min(gemm.lines[side]) * gemm.stage_k()) as f64 * source.strided_lines;
        let (own, waits) = match kind {
            SourceKind::Strided(_) => continue,
            // While a consumer computes its operand, it has no matmul running.
            SourceKind::Chained => {
                let own = elements / WARPGROUP as f64 * (source.instructions + 1.0);
                tensor = (tensor + own)
                    .max((TILE_CYCLES + tensor + WARP_INSTRUCTION_CYCLES * own) / tiling.consumers as f64);
                continue;
            }
            SourceKind::Raw => {
                let Raw { instructions, loads_more, .. } = raw.expect("a raw source has its matrix");
                let own = elements / WARPGROUP as f64 * (instructions + RAW_INSTRUCTIONS);
                let waiting = RAW_LATENCY_CYCLES + if loads_more { sm.memory_latency_cycles / 2.0 } else { 0.0 };
                let each = (tensor + RAW_INSTRUCTION_CYCLES * own) / tiling.consumers as f64;
                tensor = (tensor + RAW_EXPOSED_CYCLES * own).max(each + waiting);
                continue;
            }
            SourceKind::Gathered => {
                // Where K is not the minor axis, each piece has a position of its own to find in every step.
                let locating = source.instructions * if source.k_is_minor { 1.0 } else { 2.0 };
                ((COPY_INSTRUCTIONS + locating) * pieces as f64, 0)
            }
            SourceKind::Computed => (
                elements / WARPGROUP as f64 * (source.instructions + 1.0),
                pieces / pieces_in_trip(gemm, tiling, number, pieces),
            ),
        };
        instructions += own;
        filling += own * WARP_INSTRUCTION_CYCLES + waits as f64 * PRODUCER_WAIT * sm.memory_latency_cycles;
    }
    let pipeline = (REFILL_CYCLES + filling) / (tiling.stages - 1) as f64;
    let supply =
        (filling / tiling.producers.max(1) as f64).max(1.3 * instructions).max(pipeline).max(LEAST_STEP_CYCLES);
    overlapped(&[tensor.max(shared), drawn / L2_BYTES_PER_CYCLE + strided * STRIDED_LINE_CYCLES, supply], EXPOSED)
}

/// For a whole tile.
fn epilogue_cycles(gemm: &Gemm, tiling: &Tiling, sm: &Multiprocessor) -> f64 {
    let filled = (gemm.lines[0] as f64 / tiling.rows() as f64).min(1.0);
    let elements = (tiling.passes() * tiling.unit_rounds() * tiling.unit_rows * UNIT / WARP) as f64;
    let elements = elements * if tiling.mirrors { MIRRORED_COST } else { 1.0 };
    let instructions =
        elements * (gemm.epilogue.instructions + 1.0) + 40.0 * (tiling.passes() * tiling.unit_rounds()) as f64;
    let waits = elements / 16.0 * if gemm.epilogue.streams { 0.7 * sm.memory_latency_cycles } else { 40.0 };
    let each = gemm.epilogue.bytes / L2_BYTES_PER_CYCLE + gemm.epilogue.strided_lines * STRIDED_LINE_CYCLES;
    let traffic = filled * (tiling.rows() * tiling.columns) as f64 * each;
    (instructions * WARP_INSTRUCTION_CYCLES + waits).max(1.4 * instructions * tiling.epilogues as f64).max(traffic)
}
