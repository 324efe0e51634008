//! The latencies, rates and sizes of one processor, as the cost models and the schedules assume them.

use serde::{Deserialize, Serialize};

/// One of a device's [`processors`](crate::Target::processors). Each kind has schedules and cost formulas of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Processor {
    Multiprocessor(Multiprocessor),
    Core(Core),
}

/// A GPU's streaming multiprocessor.
///
/// The rates and latencies are those that the cost models expect generated kernels to reach, not the hardware's
/// greatest. What a launch may not exceed is in [`Capability`](crate::Capability).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Multiprocessor {
    /// The 32-bit registers that its resident threads share.
    pub registers: usize,
    /// The most of those that are allocated to one thread.
    pub registers_per_thread: usize,
    /// The shared memory that its resident blocks are taken to share, when a matmul's occupancy is predicted.
    pub shared_bytes: usize,
    /// The most blocks, and the most threads, that are resident at once.
    pub most_resident_blocks: usize,
    pub most_resident_threads: usize,
    /// The resident threads that are assumed for a kernel whose registers have not been counted.
    pub usual_resident_threads: usize,
    /// The resident threads that are enough to hide the latency of memory.
    pub saturating_threads: usize,

    /// The warp schedulers, each of which has a tensor core.
    pub schedulers: usize,
    /// The instructions of whole warps that all the schedulers issue in a cycle.
    pub warp_instructions_per_cycle: f64,
    /// The same for single threads, as the estimates for loop kernels count them.
    pub thread_instructions_per_cycle: f64,
    /// Between two instructions of a warp that has a scheduler to itself.
    pub lone_warp_instruction_cycles: f64,
    /// Between two instructions of which the second needs the first's result.
    pub dependent_instruction_cycles: f64,
    /// To combine a value across a block, with the barrier that this needs.
    pub barrier_cycles: f64,
    /// For one `mma.sync` of one warp, when all the tensor cores are busy.
    pub mma_cycles: f64,

    /// The size of a line of the caches.
    pub line_bytes: usize,
    /// What a loop kernel can read in every iteration and still find in the L1 cache.
    pub l1_bytes: usize,
    /// The rate at which one block of a loop kernel reads arrays that are larger than that.
    pub l1_miss_bytes_per_cycle: f64,
    /// What it can draw from the caches in a cycle.
    pub cache_bytes_per_cycle: f64,
    /// What it can draw from the L2 cache in a cycle while all the other multiprocessors do too.
    pub contended_l2_bytes_per_cycle: f64,
    /// For one request to the L2 cache, which is for what 128 bytes' worth of lanes read of a line.
    pub l2_request_cycles: f64,
    /// What it can draw from main memory in a cycle.
    pub memory_bytes_per_cycle: f64,
    pub memory_latency_cycles: f64,

    pub sort_times: SortTimes,
}

/// The times of the steps of a GPU's sorts, over the whole device.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SortTimes {
    /// A merge sort's first launch, which sorts each tile.
    pub tile_sort: LinearTime,
    /// Each later launch, which merges pairs of runs.
    pub merge: LinearTime,
    /// A radix sort's pass over one digit, in two launches.
    pub radix_pass: LinearTime,
    /// The same with a third launch, which sums the counts of many tiles.
    pub long_radix_pass: LinearTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinearTime {
    pub fixed_seconds: f64,
    pub seconds_per_element: f64,
}

/// A CPU's core. An instruction on a whole vector takes one cycle.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Core {
    /// The lanes of a vector. The order of a reduction depends on it, so it does not follow the machine's vectors.
    pub lanes: usize,
    /// The vectors of accumulators that hide the latency of a multiply-add, and that fit in the registers.
    pub accumulators: usize,
    /// What stays in the core's own cache.
    pub cache_bytes: usize,
    /// The work that a block needs in order to hide the cost of handing it to another core.
    pub block_cycles: f64,
    /// For one instruction on a scalar.
    pub scalar_cycles: f64,
    /// Between two instructions of which the second needs the first's result.
    pub dependent_instruction_cycles: f64,
    /// For a vector of elements that are not neighbours, if one instruction loads it.
    pub gather_cycles: f64,
    /// For such a vector, if its elements are moved one by one.
    pub scatter_cycles: f64,
    /// To add up a vector's lanes, and to store one of them.
    pub horizontal_sum_cycles: f64,
    pub sort_cycles: SortCycles,
}

/// The cycles of the steps of a CPU's sorts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SortCycles {
    /// For an element in a radix sort's pass.
    pub radix_element: usize,
    /// For each value that the digit of such a pass can have.
    pub radix_bucket: usize,
    /// For a pair of elements, when each element is ranked by counting those that are less.
    pub ranked_pair: usize,
    /// For an element in one level of a merge sort.
    pub merged_element: usize,
}

impl Multiprocessor {
    /// The figures that every card has unless it overrides them. The sizes suit Hopper: many other cards have less
    /// shared memory and fewer resident threads, so their occupancy is predicted too high.
    pub fn typical() -> Self {
        // Measured on Hopper. Small blocks that drift apart keep the tensor cores busier than large ones in step, and
        // their kernels assemble sooner.
        let time = |fixed_seconds, seconds_per_element| LinearTime { fixed_seconds, seconds_per_element };
        Self {
            registers: 64 << 10,
            registers_per_thread: 256,
            shared_bytes: 200 << 10,
            most_resident_blocks: 32,
            most_resident_threads: 2048,
            usual_resident_threads: 1536,
            saturating_threads: 1024,

            schedulers: 4,
            warp_instructions_per_cycle: 3.4,
            thread_instructions_per_cycle: 100.0,
            lone_warp_instruction_cycles: 2.5,
            dependent_instruction_cycles: 3.5,
            barrier_cycles: 80.0,
            mma_cycles: 1.7,

            line_bytes: 128,
            l1_bytes: 128 << 10,
            l1_miss_bytes_per_cycle: 24.0,
            cache_bytes_per_cycle: 80.0,
            contended_l2_bytes_per_cycle: 22.0,
            l2_request_cycles: 2.3,
            memory_bytes_per_cycle: 40.0,
            memory_latency_cycles: 450.0,

            // Measured on an H200.
            sort_times: SortTimes {
                tile_sort: time(15e-6, 30e-12),
                merge: time(5e-6, 11e-12),
                radix_pass: time(6e-6, 13e-12),
                long_radix_pass: time(8e-6, 13e-12),
            },
        }
    }
}

impl LinearTime {
    pub fn seconds(self, elements: usize) -> f64 {
        self.fixed_seconds + self.seconds_per_element * elements as f64
    }
}

impl Core {
    pub fn typical() -> Self {
        Self {
            lanes: 16,
            accumulators: 8,
            cache_bytes: 256 << 10,
            block_cycles: 30_000.0,
            scalar_cycles: 0.5,
            dependent_instruction_cycles: 3.5,
            gather_cycles: 32.0,
            scatter_cycles: 48.0,
            horizontal_sum_cycles: 14.0,
            sort_cycles: SortCycles { radix_element: 8, radix_bucket: 4, ranked_pair: 2, merged_element: 40 },
        }
    }
}
