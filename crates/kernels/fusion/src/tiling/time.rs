//! The predicted time of a tiling, from what a warp does in one step along K.

use ferrox_device_model::{Capability, Target};
use ferrox_kernel_ir::{VECTOR_BYTES, WARP};
use num_integer::Integer;

use super::{CODE_BUDGET, MatmulTiling, QUAD, QUADS};
use crate::cost::{self, Estimate, SECTOR_BYTES, launch_seconds};
use crate::schedule::MOST_SHARED_BYTES;
use crate::survey::{ElementWork, KLoop, Matmuls, Traffic};

/// A multiprocessor's cycles for one matmul of a warp.
const MMA_CYCLES: f64 = 1.7;
/// What each multiprocessor can draw from the last-level cache in a cycle when all do.
const SHARED_CACHE_BYTES_PER_CYCLE: f64 = 22.0;
/// A multiprocessor's cycles for one request to that cache, which is for what 128 bytes' worth of lanes read of a line.
const REQUEST_CYCLES: f64 = 2.3;
/// To clamp the addresses of a step that may lie past K, and to clear its fragments.
const MASKING_INSTRUCTIONS: f64 = 20.0;
const LINE_BYTES: usize = 128;
/// Those that a thread needs for addresses and counters.
const OVERHEAD_REGISTERS: f64 = 24.0;

/// What one warp does in one step along K.
#[derive(Clone, Copy, Default)]
pub(super) struct Step {
    instructions: f64,
    mmas: f64,
    /// Cycles of the first-level cache.
    lookups: f64,
    registers: f64,
    /// Those that hold what is the same in every step.
    kept_registers: f64,
}

impl MatmulTiling {
    fn accumulator_registers(&self, matmuls: &Matmuls) -> f64 {
        (2 * self.per_thread[0] * self.per_thread[1] * matmuls.matrices()) as f64
    }

    /// Unrolls as far as registers and the length of the code allow. `None` if there are too few for even one step.
    pub(super) fn unrolled(self, matmuls: &Matmuls, steps: &[Step]) -> Option<Self> {
        let spare = (Capability::REGISTERS / self.threads()).min(240) as f64
            - OVERHEAD_REGISTERS
            - self.accumulator_registers(matmuls);
        let most = |step: &Step| {
            ((spare - step.kept_registers) / step.registers).min((CODE_BUDGET / step.instructions).max(1.0))
        };
        let unroll = steps.iter().map(|step| most(step) as usize).min()?.min(8);
        (unroll > 0).then_some(Self { unroll, ..self })
    }

    pub(super) fn step(&self, matmuls: &Matmuls, k_loop: &KLoop) -> Step {
        let run = matmuls.run();
        let count = (self.per_thread[0] * self.per_thread[1] * k_loop.matrices.len()) as f64;
        let mut step = Step { instructions: count + 6.0, mmas: count, ..Step::default() };
        for (side, (element_work, lines)) in k_loop.operands.iter().zip(self.per_thread).enumerate() {
            step.add_operand(element_work, [lines, run], self.regroups(k_loop, side), 1.0);
        }
        if let Some((side, inner)) = &k_loop.inner {
            let (lines, steps) = (self.per_thread[*side], matmuls.steps(inner.k) as f64);
            let count = (lines * run / 2 * inner.matrices.len()) as f64;
            step.add_operand(&inner.operands[1], [run / 2, run], false, steps);
            step.instructions += count * steps;
            step.mmas += count * steps;
            step.registers += 2.0 * count;
            step.kept_registers = (4 * lines * inner.operands[0].loads.len()) as f64 * steps;
        }
        step
    }

    pub(super) fn predict(&self, matmuls: &Matmuls, steps: &[Step], bytes: f64, target: &Target) -> Option<Estimate> {
        let (blocks, shared_bytes) = (self.blocks(matmuls), 4 * matmuls.matrices() * self.shared_length(matmuls));
        if shared_bytes > MOST_SHARED_BYTES || blocks > Capability::MOST_BLOCKS as usize {
            return None;
        }
        let (tile, width, output_trips) = (self.tile(), self.output_width(matmuls), self.output_trips(matmuls));
        let gathering = (matmuls.matrices() * self.k_splits) as f64 * (1.0 + 1.0 / width as f64);
        let epilogue = width as f64 * (matmuls.epilogue.instructions + gathering) + 15.0;
        let setup = 40.0 + self.accumulator_registers(matmuls) / 2.0;
        let (mut code, mut registers) = (setup + epilogue, 0.0_f64);
        let mut warp = Step { instructions: setup + epilogue * output_trips as f64, ..Step::default() };
        let mut waits = if matmuls.epilogue.loads.is_empty() || output_trips == 1 { 0.3 } else { output_trips as f64 };
        let streamed = matmuls.epilogue.loads.iter().filter(|load| load.row_stride > 0.0 && load.column_stride > 0.0);
        let in_epilogue = self.kept_count(matmuls) * (4 + streamed.map(|load| load.element_bytes).sum::<usize>());
        let mut drawn = vec![(in_epilogue, (4 * tile[Self::minor_side(matmuls)]).min(LINE_BYTES))];
        for (k_loop, step) in matmuls.k_loops.iter().zip(steps) {
            let [trips, unroll] = self.trips(matmuls, k_loop.k).map(|count| count as f64);
            warp.instructions += trips * unroll * step.instructions;
            warp.mmas += trips * unroll * step.mmas;
            warp.lookups += trips * unroll * step.lookups;
            if trips as usize * unroll as usize * self.k_splits * QUAD * matmuls.run() > k_loop.k {
                warp.instructions += trips * unroll * MASKING_INSTRUCTIONS;
            }
            (code, waits) = (code + unroll * step.instructions, waits + trips);
            registers = registers.max(unroll * step.registers + step.kept_registers);
            for (side, element_work) in k_loop.operands.iter().enumerate() {
                let together = if self.regroups(k_loop, side) { QUADS * self.per_thread[side] } else { 1 };
                let draws = element_work.draws([tile[side].min(matmuls.domain.lines[side]), k_loop.k], together);
                // The larger operand is usually weights, which a kernel without a loop asks for before it is due.
                let is_early = trips == 1.0 && matmuls.domain.lines[side] > 2 * matmuls.domain.lines[1 - side];
                drawn.extend(draws.map(|(bytes, each)| (bytes, if is_early { 3 * each } else { each })));
            }
            if let Some((side, inner)) = &k_loop.inner {
                drawn.extend(inner.operands[0].draws([tile[*side], inner.k], 1));
                drawn.extend(inner.operands[1].draws([k_loop.k, inner.k], 1));
            }
        }
        let requests = drawn.iter().map(|&(bytes, each)| bytes.div_ceil(each)).sum::<usize>() as f64;
        let drawn = drawn.iter().map(|(bytes, _)| bytes).sum::<usize>() as f64;

        let registers = (registers + OVERHEAD_REGISTERS + self.accumulator_registers(matmuls)) as usize;
        let resident = (Capability::REGISTERS / (registers * self.threads()))
            .min(2048 / self.threads())
            .min((200 << 10) / shared_bytes);
        let (on_each, busy) = (blocks.div_ceil(target.processors), blocks.min(target.processors) as f64);
        let warps = (on_each * self.threads() / WARP) as f64;
        let own = (warp.instructions * cost::CYCLES_PER_INSTRUCTION).max(4.0 * MMA_CYCLES * warp.mmas);
        let cycles = [
            cost::memory_cycles(bytes, busy, target),
            (on_each as f64 * requests * REQUEST_CYCLES)
                .max(blocks as f64 * drawn / (SHARED_CACHE_BYTES_PER_CYCLE * target.processors as f64)),
            warps * warp.lookups,
            warps * (warp.instructions / cost::WARP_INSTRUCTIONS_PER_CYCLE).max(warp.mmas * MMA_CYCLES),
            on_each.div_ceil(resident.clamp(1, 32)) as f64 * (own + waits * cost::MEMORY_LATENCY_CYCLES),
        ];
        Some(Estimate {
            seconds: launch_seconds(target) + cost::overlapped(&cycles) / target.clock_hz,
            bytes,
            code,
            has_matmuls: true,
        })
    }
}

impl Step {
    /// For `times` patches of an operand, each of `lines` lines by `run` positions along K.
    fn add_operand(&mut self, element_work: &ElementWork, [lines, run]: [usize; 2], regroups: bool, times: f64) {
        let (elements, shuffles) = (lines * run, if regroups { 4.0 * times * lines as f64 } else { 0.0 });
        (self.instructions, self.lookups) = (self.instructions + shuffles, self.lookups + shuffles);
        // The survey counts a load for each element, but here vectors share them.
        let arithmetic = (element_work.instructions - 2.0 * element_work.loads.len() as f64).max(0.0);
        self.instructions +=
            times * (elements as f64 * arithmetic + (4 * lines * element_work.loads.len().max(1)) as f64);
        for load in element_work.loads.iter().filter(|load| load.column_stride > 0.0) {
            let bytes = load.element_bytes;
            let vector = |most: usize, stride: f64| most.min(VECTOR_BYTES / bytes).gcd(&(stride as usize));
            let (count, lookups) = match (load.row_stride, load.column_stride) {
                (0.0, _) => (run.div_ceil(VECTOR_BYTES / bytes), 1),
                (across, 1.0) => (elements / vector(run, across), QUADS),
                (1.0, along) => {
                    let passes = (WARP * lines * bytes).div_ceil(LINE_BYTES).min(QUAD);
                    (
                        elements / vector(lines, along),
                        QUAD * if regroups { (QUADS * lines * bytes).div_ceil(LINE_BYTES) } else { passes },
                    )
                }
                _ => (elements, WARP),
            };
            self.instructions += times * count as f64;
            self.lookups += times * (count * lookups) as f64;
            self.registers +=
                times * (if load.row_stride == 0.0 { run } else { elements } * bytes / 4).max(count) as f64;
        }
    }
}

impl ElementWork {
    /// The bytes that each load draws from the last-level cache for `lines` lines of an operand, and how many of them
    /// one request brings. Neighbouring threads load `together` neighbouring lines.
    fn draws(&self, [lines, k]: [usize; 2], together: usize) -> impl Iterator<Item = (usize, usize)> {
        self.loads.iter().map(move |&Traffic { row_stride, column_stride, element_bytes: bytes, .. }| {
            match (row_stride, column_stride) {
                (_, 0.0) => (lines * bytes, SECTOR_BYTES),
                (0.0, _) => (k * bytes, 2 * SECTOR_BYTES),
                (_, 1.0) => (lines * k * bytes, 2 * SECTOR_BYTES),
                (1.0, _) => (
                    k * (lines * bytes).next_multiple_of(SECTOR_BYTES),
                    (together * bytes).clamp(SECTOR_BYTES, LINE_BYTES),
                ),
                _ => (lines * k * SECTOR_BYTES, SECTOR_BYTES),
            }
        })
    }
}

impl Matmuls {
    /// About how many different elements a load reads in the whole kernel.
    pub(super) fn distinct(&self, load: &Traffic) -> f64 {
        let longest = self.k_loops.iter().map(|k_loop| k_loop.k).chain(self.domain.lines).max().unwrap_or(1);
        let lines = if load.row_stride > 0.0 { longest.min(self.domain.lines[0].max(self.domain.lines[1])) } else { 1 };
        (self.domain.batches * lines) as f64 * load.frequency.per_row as f64
    }
}
