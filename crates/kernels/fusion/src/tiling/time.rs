//! The predicted time of a matmul's tiling, from what a warp does in one step along K.

use ferrox_device_model::{Capability, Multiprocessor, Target};
use ferrox_kernel_ir::{VECTOR_BYTES, WARP};
use num_integer::Integer;

use super::{ACCUMULATOR_BYTES, CODE_BUDGET, MOST_GROUPED_STEPS, MatmulTiling, QUAD, QUADS};
use crate::cost::{self, Estimate};
use crate::schedule::MOST_SHARED_BYTES;
use crate::survey::{KLoop, Matmuls, Operand, OperandLoad, Traffic};

/// For a thread to find its lines, before the first step.
const SETUP_INSTRUCTIONS: f64 = 40.0;
/// For the counter and the addresses of a step.
const STEP_INSTRUCTIONS: f64 = 6.0;
/// To clamp the addresses of a step that may lie past the end of K, and to clear its fragments.
const MASKING_INSTRUCTIONS: f64 = 20.0;
/// For the addresses and bounds checks of one trip of the epilogue.
const EPILOGUE_INSTRUCTIONS: f64 = 15.0;
/// About what the survey has counted for each element that is loaded.
const SURVEYED_LOAD_INSTRUCTIONS: f64 = 2.0;

/// The share of the survey's instructions that is left for packed weights, whose shifts are constants and whose
/// elements are unpacked in pairs. It was counted in the assembler's output for int4.
const UNPACKING_SHARE: f64 = 0.2;
/// For a prologue's shuffles and barriers.
const PROLOGUE_INSTRUCTIONS: f64 = 40.0;

const REGISTER_BYTES: usize = 4;
/// The registers that one line's vector fills in a step. Each is one fragment.
const LINE_FRAGMENTS: usize = VECTOR_BYTES / REGISTER_BYTES;
/// Those that a thread needs for addresses and counters.
const OVERHEAD_REGISTERS: f64 = 24.0;
/// Unrolling stays this far below the most registers that a thread can have.
const REGISTER_MARGIN: usize = 16;
/// The most steps in one iteration of the loop along K.
const MOST_UNROLL: usize = 8;

/// The wait of an epilogue that has no loop of loads, as a share of a wait for memory.
const SHORT_EPILOGUE_WAIT: f64 = 0.3;
/// A side with over this many times the lines of the other is taken to be weights, which get early loads.
const WEIGHTS_RATIO: usize = 2;
/// How many times less a request to the L2 cache costs if it is an early load.
const EARLY_LOAD_DISCOUNT: usize = 3;
/// What it costs main memory to start a run of neighbouring bytes, as that many more of them. On an H100, weights in
/// runs of 32 and of 64 bytes took about 17% and 7% longer than in whole lines.
const RUN_START_BYTES: f64 = 8.0;

/// What one warp does in one step along K.
#[derive(Clone, Copy, Default)]
pub(super) struct Step {
    instructions: f64,
    mmas: f64,
    /// Cycles of the L1 cache.
    lookups: f64,
    registers: f64,
    /// Those that hold what is the same in every step.
    kept_registers: f64,
}

/// What one block reads of one array from the L2 cache.
struct Draw {
    bytes: usize,
    bytes_per_request: usize,
}

/// Predicts the times of the tilings of one kernel.
pub(super) struct Model<'a> {
    pub matmuls: &'a Matmuls,
    /// Those that the kernel moves to and from main memory, with any tiling.
    pub bytes: f64,
    pub sm: &'a Multiprocessor,
    pub target: &'a Target,
}

impl Model<'_> {
    /// The most steps in an iteration that registers and the length of the code allow. It is 0 if not even one fits.
    pub fn most_unroll(&self, tiling: &MatmulTiling, steps: &[Step]) -> usize {
        let registers = (self.sm.registers / tiling.threads()).min(self.sm.registers_per_thread - REGISTER_MARGIN);
        let spare = registers as f64 - OVERHEAD_REGISTERS - self.accumulators(tiling);
        let most = |step: &Step| {
            ((spare - step.kept_registers) / step.registers).min((CODE_BUDGET / step.instructions).max(1.0))
        };
        let (most, group) =
            (steps.iter().map(|step| most(step) as usize).fold(MOST_UNROLL, usize::min), self.matmuls.grouped_steps());
        if most < group { most } else { most / group * group }
    }

    pub fn step(&self, tiling: &MatmulTiling, k_loop: &KLoop) -> Step {
        let run = self.matmuls.run();
        let mmas = (tiling.per_thread[0] * tiling.per_thread[1] * k_loop.matrices.len()) as f64;
        let mut step = Step { instructions: mmas + STEP_INSTRUCTIONS, mmas, ..Step::default() };
        for (side, (operand, lines)) in k_loop.operands.iter().zip(tiling.per_thread).enumerate() {
            self.add_operand(&mut step, operand, [lines, run], tiling.regroups(k_loop, side), 1.0);
        }
        if let Some((side, inner)) = &k_loop.inner {
            let (lines, steps) = (tiling.per_thread[*side], self.matmuls.steps(inner.k) as f64);
            let mmas = (lines * run / 2 * inner.matrices.len()) as f64;
            self.add_operand(&mut step, &inner.operands[1], [run / 2, run], false, steps);
            step.instructions += mmas * steps;
            step.mmas += mmas * steps;
            step.registers += 2.0 * mmas;
            step.kept_registers = (LINE_FRAGMENTS * lines * inner.operands[0].loads.len()) as f64 * steps;
        }
        step
    }

    /// `steps` has one for each loop along K. `None` if the tiling cannot be launched.
    pub fn predict(&self, tiling: &MatmulTiling, steps: &[Step]) -> Option<Estimate> {
        let &Self { matmuls, bytes, sm, target } = self;
        let shared_bytes = ACCUMULATOR_BYTES * matmuls.matrices() * tiling.shared_length(matmuls)
            + matmuls.prologue.as_ref().map_or(0, |prologue| prologue.bytes);
        let (blocks, threads) = (tiling.blocks(matmuls), tiling.threads());
        if shared_bytes > MOST_SHARED_BYTES || blocks > Capability::MOST_BLOCKS as usize {
            return None;
        }

        // What a warp does in the whole kernel, and how often it waits for memory.
        let (width, output_trips) = (tiling.output_width(matmuls) as f64, tiling.output_trips(matmuls));
        let gathering = (matmuls.matrices() * tiling.k_splits) as f64 * (1.0 + 1.0 / width);
        let epilogue = width * (matmuls.epilogue.instructions + gathering) + EPILOGUE_INSTRUCTIONS;
        let setup = SETUP_INSTRUCTIONS + self.accumulators(tiling) / 2.0;
        let (mut code, mut registers) = (setup + epilogue, 0.0_f64);
        let mut warp = Step { instructions: setup + epilogue * output_trips as f64, ..Step::default() };
        let is_short = matmuls.epilogue.loads.is_empty() || output_trips == 1;
        let mut waits = if is_short { SHORT_EPILOGUE_WAIT } else { output_trips as f64 };
        if let Some(prologue) = &matmuls.prologue {
            let (schedule, work) = (tiling.prologue_schedule(prologue, target), &prologue.survey.work);
            let (trips, columns) = (schedule.trips(prologue.columns) as f64, (schedule.width * schedule.unroll) as f64);
            let [row, iteration] = [work.row_code + PROLOGUE_INSTRUCTIONS, columns * work.column_code]
                .map(|each| each * schedule.jam as f64);
            warp.instructions += row + trips * iteration;
            (code, waits) = (code + row + iteration, waits + trips * f64::from(prologue.survey.stages()));
        }
        for (k_loop, step) in matmuls.k_loops.iter().zip(steps) {
            let [trips, unroll] = tiling.trips(matmuls, k_loop.k);
            let count = (trips * unroll) as f64;
            warp.instructions += count * step.instructions;
            warp.mmas += count * step.mmas;
            warp.lookups += count * step.lookups;
            if trips * unroll * tiling.k_splits * QUAD * matmuls.run() > k_loop.k {
                warp.instructions += count * MASKING_INSTRUCTIONS * matmuls.grouped_steps() as f64;
            }
            (code, waits) = (code + unroll as f64 * step.instructions, waits + trips as f64);
            registers = registers.max(unroll as f64 * step.registers + step.kept_registers);
        }

        let registers = (registers + OVERHEAD_REGISTERS + self.accumulators(tiling)) as usize;
        let resident = (sm.registers / (registers * threads))
            .min(sm.most_resident_threads / threads)
            .min(sm.shared_bytes / shared_bytes)
            .clamp(1, sm.most_resident_blocks);
        let (on_each, busy) = (blocks.div_ceil(target.processors), blocks.min(target.processors) as f64);
        let warps = (on_each * threads / WARP) as f64;
        // Weights are streamed by later waves of blocks only when the kernel has long since started.
        let draws = self.draws(tiling, matmuls.weights.is_empty() || on_each <= resident);
        let requests = draws.iter().map(|draw| draw.bytes.div_ceil(draw.bytes_per_request)).sum::<usize>() as f64;
        let drawn = draws.iter().map(|draw| draw.bytes).sum::<usize>() as f64;

        let memory = cost::memory_cycles(bytes * self.narrowness(tiling), busy, sm, target);
        let l2 = (on_each as f64 * requests * sm.l2_request_cycles)
            .max(blocks as f64 * drawn / (sm.contended_l2_bytes_per_cycle * target.processors as f64));
        let l1 = warps * warp.lookups;
        let issue = warps * (warp.instructions / sm.warp_instructions_per_cycle).max(warp.mmas * sm.mma_cycles);
        // One warp has only its own scheduler's tensor core.
        let alone =
            (warp.instructions * sm.lone_warp_instruction_cycles).max(sm.schedulers as f64 * sm.mma_cycles * warp.mmas);
        let latency = on_each.div_ceil(resident) as f64 * (alone + waits * sm.memory_latency_cycles);
        let seconds = target.launch_seconds + cost::overlapped(&[memory, l2, l1, issue, latency]) / target.clock_hz;
        Some(Estimate { seconds, bytes, code, has_matmuls: true })
    }

    /// How many times longer the weights take to read than they would in whole lines of the cache.
    fn narrowness(&self, tiling: &MatmulTiling) -> f64 {
        let (line, tile) = (self.sm.line_bytes, tiling.tile());
        let runs = self.matmuls.k_loops.iter().flat_map(|k_loop| k_loop.operands.iter().zip(tile)).flat_map(
            |(operand, lines)| {
                let weights = operand.loads.iter().filter(|load| self.matmuls.weights.contains(&load.value));
                weights.map(move |load| {
                    if load.strides[0] == 1.0 { lines.div_ceil(load.sharers[0]) * load.element_bytes } else { line }
                })
            },
        );
        let overhead = |bytes: usize| 1.0 + RUN_START_BYTES / bytes as f64;
        overhead(runs.max().map_or(line, |run| run.min(line))) / overhead(line)
    }

    /// Those of a thread, each in a register.
    fn accumulators(&self, tiling: &MatmulTiling) -> f64 {
        (2 * tiling.per_thread[0] * tiling.per_thread[1] * self.matmuls.matrices()) as f64
    }

    /// Accounts for `times` patches of an operand, each of `lines` lines by `run` positions along K.
    fn add_operand(&self, step: &mut Step, operand: &Operand, [lines, run]: [usize; 2], regroups: bool, times: f64) {
        let (elements, fragments) = (lines * run, lines * LINE_FRAGMENTS);
        let shuffles = if regroups { times * fragments as f64 } else { 0.0 };
        (step.instructions, step.lookups) = (step.instructions + shuffles, step.lookups + shuffles);
        // The survey counts a load for each element, but here vectors share them.
        let arithmetic = (operand.instructions - SURVEYED_LOAD_INSTRUCTIONS * operand.loads.len() as f64).max(0.0);
        let is_packed = operand.loads.iter().any(|load| load.sharers != [1, 1] && load.is_streamed());
        let (arithmetic, arrays) =
            if is_packed { (UNPACKING_SHARE * arithmetic, 1) } else { (arithmetic, operand.loads.len().max(1)) };
        step.instructions += times * (elements as f64 * arithmetic + (fragments * arrays) as f64);
        for load in operand.loads.iter().filter(|load| load.strides[1] > 0.0) {
            // The thread's patch of the stored array, and the steps that share it.
            let (bytes, steps) = (load.element_bytes, (load.sharers[1] / (QUAD * run)).clamp(1, MOST_GROUPED_STEPS));
            let (lines, run) = (lines.div_ceil(load.sharers[0]), run.div_ceil(load.sharers[1]));
            let (elements, times) = (lines * run, times / steps as f64);
            let vector = |most: usize, stride: f64| most.min(VECTOR_BYTES / bytes).gcd(&(stride as usize));
            let cache_lines = |threads: usize| (threads * lines * bytes).div_ceil(self.sm.line_bytes);
            // The load instructions, and the lookups that each causes.
            let (count, lookups) = match load.strides {
                [0.0, _] => (run.div_ceil(VECTOR_BYTES / bytes), 1),
                [across, 1.0] => (elements / vector(run, across), QUADS),
                [1.0, along] if regroups => (elements / vector(lines, along), QUAD * cache_lines(QUADS)),
                [1.0, along] => (elements / vector(lines, along), QUAD * cache_lines(WARP).min(QUAD)),
                _ => (elements, WARP),
            };
            let distinct = if load.strides[0] == 0.0 { run } else { elements };
            step.instructions += times * count as f64;
            step.lookups += times * (count * lookups) as f64;
            step.registers += times * (distinct * bytes / REGISTER_BYTES).max(count) as f64;
        }
    }

    /// All that one block draws from the L2 cache.
    fn draws(&self, tiling: &MatmulTiling, may_load_early: bool) -> Vec<Draw> {
        let (matmuls, tile, lines) = (self.matmuls, tiling.tile(), self.matmuls.domain.lines);
        let streamed = matmuls.epilogue.loads.iter().filter(|load| load.is_streamed());
        let each_result = ACCUMULATOR_BYTES + streamed.map(|load| load.element_bytes).sum::<usize>();
        let mut draws = vec![Draw {
            bytes: tiling.kept_count(matmuls) * each_result,
            bytes_per_request: (ACCUMULATOR_BYTES * tile[MatmulTiling::minor_side(matmuls)]).min(self.sm.line_bytes),
        }];
        if let Some(prologue) = &matmuls.prologue {
            let bytes = |load: &Traffic| prologue.survey.rows * load.frequency.per_row as usize * load.element_bytes;
            let draw = |load| Draw { bytes: bytes(load), bytes_per_request: self.sm.line_bytes };
            draws.extend(prologue.survey.loads.iter().map(draw));
        }
        for k_loop in &matmuls.k_loops {
            let [trips, _] = tiling.trips(matmuls, k_loop.k);
            for (side, operand) in k_loop.operands.iter().enumerate() {
                let together = if tiling.regroups(k_loop, side) { QUADS * tiling.per_thread[side] } else { 1 };
                // Only a kernel without a loop can ask for all its weights before they are due.
                let is_early = may_load_early && trips == 1 && lines[side] > WEIGHTS_RATIO * lines[1 - side];
                draws.extend(operand.loads.iter().map(|load| {
                    let mut draw = self.draw(load, [tile[side].min(lines[side]), k_loop.k], together);
                    draw.bytes_per_request *= if is_early { EARLY_LOAD_DISCOUNT } else { 1 };
                    draw
                }));
            }
            if let Some((side, inner)) = &k_loop.inner {
                for (operand, lines) in inner.operands.iter().zip([tile[*side], k_loop.k]) {
                    draws.extend(operand.loads.iter().map(|load| self.draw(load, [lines, inner.k], 1)));
                }
            }
        }
        draws
    }

    /// For one load of `lines` lines of an operand. Neighbouring threads load `together` neighbouring lines.
    fn draw(&self, load: &OperandLoad, [lines, k]: [usize; 2], together: usize) -> Draw {
        let (each, sector) = (load.element_bytes, self.target.sector_bytes);
        let (lines, k) = (lines.div_ceil(load.sharers[0]), k.div_ceil(load.sharers[1]));
        let (bytes, bytes_per_request) = match load.strides.into() {
            (_, 0.0) => (lines * each, sector),
            (0.0, _) => (k * each, QUAD * VECTOR_BYTES),
            (_, 1.0) => (lines * k * each, QUAD * VECTOR_BYTES),
            (1.0, _) => {
                (k * (lines * each).next_multiple_of(sector), (together * each).clamp(sector, self.sm.line_bytes))
            }
            _ => (lines * k * sector, sector),
        };
        Draw { bytes, bytes_per_request }
    }
}
