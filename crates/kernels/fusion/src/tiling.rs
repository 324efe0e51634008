//! How the results of a kernel's matmuls are given to blocks and warps.
//!
//! A block computes one *tile* of the results. Its warps split the tile, or K, among them. A *side* of a matmul is M
//! (0) or N (1), and a side's *lines* are the result's rows or its columns. A *step* is the part of K that a warp
//! covers with one vector load for each line.
//!
//! Operands go from memory straight to the registers of the threads that feed them to the tensor cores, and a block's
//! warps share them through the cache. That has the least latency and takes any computation in front of it, but does
//! not reach the pipelined GEMM's rate on large matmuls.

mod search;
mod time;

use ferrox_device_model::Target;
use ferrox_kernel_ir::{VECTOR_BYTES, WARP};
use ferrox_tile::direct::{QUAD, QUADS};
use num_integer::Integer;

use crate::schedule::Schedule;
use crate::survey::{KLoop, Matmuls, OperandLoad, Prologue};

/// Accumulators are f32.
const ACCUMULATOR_BYTES: usize = 4;
/// Those that one vector access holds.
const VECTOR_ACCUMULATORS: usize = VECTOR_BYTES / ACCUMULATOR_BYTES;
/// Instructions up to which the loop along K is unrolled.
const CODE_BUDGET: f64 = 700.0;
/// The most steps that an iteration is lengthened to, so that they load a group's scales once.
const MOST_GROUPED_STEPS: usize = 4;
/// The elements of a prologue that a thread computes in one iteration.
const MOST_PROLOGUE_ELEMENTS: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct MatmulTiling {
    /// The side whose lines the tensor cores take 16 at a time; they take the other's 8 at a time.
    pub tall_side: usize,
    /// For each side, the neighbouring lines that a thread loads.
    pub per_thread: [usize; 2],
    /// For each side, the warps of a block that lie along it.
    pub warps: [usize; 2],
    /// Warps that compute the same results, each over its own part of K.
    pub k_splits: usize,
    /// Steps along K in one iteration.
    pub unroll: usize,
}

impl Matmuls {
    /// The neighbouring positions along K that a thread takes in one step: a full vector.
    pub fn run(&self) -> usize {
        VECTOR_BYTES / self.element_bytes
    }

    pub fn steps(&self, k: usize) -> usize {
        k.div_ceil(QUAD * self.run())
    }

    /// The neighbouring steps that share some load, such as the scale of a group of weights.
    fn grouped_steps(&self) -> usize {
        let steps = self.k_loops.iter().flat_map(KLoop::loads).map(|load| load.sharers[1] / (QUAD * self.run()));
        steps.fold(self.joined_steps(), usize::max).min(MOST_GROUPED_STEPS)
    }

    /// The steps whose runs together fill a vector of narrow weights, such as int8, whose neighbours lie along K.
    pub fn joined_steps(&self) -> usize {
        let is_along_k = |load: &&OperandLoad| load.strides[1] == 1.0 && self.weights.contains(&load.value);
        let run_bytes = |load: &OperandLoad| self.run().div_ceil(load.sharers[1]) * load.element_bytes;
        let loads =
            self.k_loops.iter().flat_map(KLoop::loads).filter(is_along_k).filter(|load| load.sharers[1] <= self.run());
        let steps = loads.map(|load| VECTOR_BYTES / run_bytes(load)).max();
        steps
            .filter(|_| self.k_loops.iter().all(|k_loop| k_loop.inner.is_none()))
            .map_or(1, |steps| steps.clamp(1, MOST_GROUPED_STEPS))
    }

    /// Whether some weights have elements of one byte, whose neighbours lie along the lines.
    fn streams_bytes(&self) -> bool {
        let is_bytes = |load: &OperandLoad| load.element_bytes == 1 && load.strides[0] == 1.0;
        self.k_loops.iter().flat_map(KLoop::loads).any(|load| is_bytes(load) && self.weights.contains(&load.value))
    }

    /// The order in which a thread gives the positions of its run to the tensor cores, which is the same for both
    /// operands. A fragment is made fastest of values that lie half a word apart, if they are packed in words.
    pub fn run_order(&self, k_loop: &KLoop) -> Vec<usize> {
        let run = self.run();
        let is_word = |load: &OperandLoad| load.element_bytes == 4 && load.sharers == [1, run];
        let is_packed = self.element_bytes == 2 && k_loop.inner.is_none() && k_loop.loads().any(is_word);
        (0..run).map(|place| if is_packed { place / 2 + place % 2 * run / 2 } else { place }).collect()
    }

    fn matrices(&self) -> usize {
        self.k_loops.iter().map(|k_loop| k_loop.matrices.len()).sum()
    }
}

impl KLoop {
    fn loads(&self) -> impl Iterator<Item = &OperandLoad> {
        self.operands.iter().flat_map(|operand| &operand.loads)
    }
}

impl MatmulTiling {
    /// How the block's threads share out a prologue's rows and columns.
    pub fn prologue_schedule(&self, prologue: &Prologue, target: &Target) -> Schedule {
        let (rows, columns) = (prologue.survey.rows, prologue.columns);
        let slots = rows.gcd(&(self.threads() / WARP));
        let (lanes, jam) = (self.threads() / slots, rows / slots);
        let width = columns.gcd(&(VECTOR_BYTES / 2).min((columns / lanes).next_power_of_two()));
        let unroll = (columns / width).div_ceil(lanes).min(MOST_PROLOGUE_ELEMENTS / (jam * width));
        Schedule { slots, lanes, jam, width, unroll, ..Schedule::plain(rows, target) }
    }

    pub fn threads(&self) -> usize {
        self.warps[0] * self.warps[1] * self.k_splits * WARP
    }

    /// The lines of each side that a block computes.
    pub fn tile(&self) -> [usize; 2] {
        [0, 1].map(|side| QUADS * self.per_thread[side] * self.warps[side])
    }

    /// How many tiles lie along each side.
    pub fn grid(&self, matmuls: &Matmuls) -> [usize; 2] {
        [0, 1].map(|side| matmuls.domain.lines[side].div_ceil(self.tile()[side]))
    }

    pub fn blocks(&self, matmuls: &Matmuls) -> usize {
        matmuls.domain.batches * self.grid(matmuls).iter().product::<usize>()
    }

    /// The side along which the outputs are contiguous.
    pub fn minor_side(matmuls: &Matmuls) -> usize {
        usize::from(matmuls.domain.strides[2] == 1)
    }

    /// The lines of a tile, along the other side, whose accumulators are kept: a vector fills only one of them.
    pub fn kept_lines(&self, matmuls: &Matmuls) -> usize {
        let side = 1 - Self::minor_side(matmuls);
        self.tile()[side].min(matmuls.domain.lines[side])
    }

    fn kept_count(&self, matmuls: &Matmuls) -> usize {
        self.kept_lines(matmuls) * self.tile()[Self::minor_side(matmuls)]
    }

    /// The neighbouring elements of each output that a thread computes together.
    pub fn output_width(&self, matmuls: &Matmuls) -> usize {
        let affordable = (CODE_BUDGET / matmuls.epilogue.instructions) as usize;
        let most = (self.kept_count(matmuls) / self.threads()).min(affordable).clamp(1, VECTOR_ACCUMULATORS);
        matmuls.domain.lines[Self::minor_side(matmuls)].gcd(&(1 << most.ilog2()))
    }

    pub fn output_trips(&self, matmuls: &Matmuls) -> usize {
        self.kept_count(matmuls).div_ceil(self.threads() * self.output_width(matmuls))
    }

    /// Whether no thread only repeats an element of the outputs that another stores.
    pub fn is_exact(&self, matmuls: &Matmuls) -> bool {
        let count = self.blocks(matmuls) * self.output_trips(matmuls) * self.threads() * self.output_width(matmuls);
        count == matmuls.domain.count()
    }

    /// The distance between the lines of a tile in shared memory, which keeps neighbouring quads in different banks.
    pub fn pitch(&self, matmuls: &Matmuls) -> usize {
        self.tile()[Self::minor_side(matmuls)] + VECTOR_ACCUMULATORS
    }

    /// The accumulators of one matrix that all splits of K leave in shared memory.
    pub fn shared_length(&self, matmuls: &Matmuls) -> usize {
        self.k_splits * self.kept_lines(matmuls) * self.pitch(matmuls)
    }

    /// The iterations along a K of size `k`, and the steps in each.
    pub fn trips(&self, matmuls: &Matmuls, k: usize) -> [usize; 2] {
        let steps = matmuls.steps(k).div_ceil(self.k_splits);
        let trips = steps.div_ceil(self.unroll);
        [trips, steps.div_ceil(trips).next_multiple_of(matmuls.grouped_steps()).min(self.unroll)]
    }

    /// Whether neighbouring threads load neighbouring lines of a side, and then exchange them.
    ///
    /// The tensor cores want neighbouring threads along K, and so each would read a sector of another row.
    pub fn regroups(&self, k_loop: &KLoop, side: usize) -> bool {
        let has_inner = k_loop.inner.as_ref().is_some_and(|(inner_side, _)| *inner_side == side);
        let streamed = || k_loop.operands[side].loads.iter().filter(|load| load.is_streamed());
        // Packed weights would be exchanged once they are unpacked, which costs more than their narrow requests do.
        let is_wide = |load: &OperandLoad| {
            load.sharers == [1, 1] && load.strides[0] == 1.0 && self.per_thread[side] * load.element_bytes >= 8
        };
        !has_inner && streamed().next().is_some() && streamed().all(is_wide)
    }
}
