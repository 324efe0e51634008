//! The device model: all that the compiler knows about the device that will run a program, as data.
//!
//! A [`Target`] comes from the driver, from a card's name ([`Target::named`]) or from [`Target::cpu`]. The compiler
//! reads nothing else about the device, so every decision about speed can be tested without one.
//!
//! | To add | Edit |
//! | --- | --- |
//! | A card, or figures of its own for one | `cards.rs` |
//! | A latency, rate or size that a cost model needs | A field of [`Multiprocessor`] or [`Core`], in `processor.rs` |
//! | A property that a pass asks about, such as [`Target::has_warps`] | `capabilities.rs` |
//! | A limit that a launch must not exceed | [`Capability`], in `compute_capability.rs` |
//! | What an architecture's tensor cores take, and how fast | [`TensorCores`], in `tensor_cores.rs` |
//! | The cost of an elementwise op | `costs.rs`, or a measured row in `profiles/built_in.txtpb` |
//!
//! A constant that describes an algorithm and not the machine, such as how far to unroll, stays beside the algorithm.

mod capabilities;
mod cards;
mod chooser;
mod compute_capability;
mod costs;
mod overlap;
mod processor;
mod profiles;
mod tensor_cores;

use std::hash::Hash;

use ferrox_ir::{Libraries, Library};
use serde::{Deserialize, Serialize};

pub use chooser::Chooser;
pub use compute_capability::Capability;
pub use costs::OpCosts;
pub use overlap::overlapped;
pub use processor::{Core, LinearTime, Multiprocessor, Processor, SortCycles, SortTimes};
pub use profiles::{OpProfile, OpProfiles, OpTiming, ProfileError};
pub use tensor_cores::TensorCores;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Architecture {
    Cpu,
    Gpu(Capability),
}

impl Architecture {
    /// The name of a device of this architecture, with its capability unless that is the name.
    pub fn label(self, name: &str) -> String {
        match self {
            Self::Gpu(capability) if capability.to_string() != name => format!("{name} ({capability})"),
            _ => name.into(),
        }
    }
}

/// Everything that the compiler may know about the device that will run a program.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    /// For a GPU, the driver's name for the card.
    pub name: String,
    pub architecture: Architecture,
    /// Streaming multiprocessors, or cores.
    pub processors: usize,
    /// What each of them is like.
    pub processor: Processor,
    pub clock_hz: f64,
    /// Bytes a second, to and from main memory.
    pub bandwidth: f64,
    /// The share of that which a streaming kernel reaches.
    pub bandwidth_reached: f64,
    pub last_level_cache_bytes: usize,
    /// The least that the caches are taken to move for one access.
    pub sector_bytes: usize,
    /// The cost of one more kernel, however small.
    pub launch_seconds: f64,
    /// The cost, in launches, of testing a loop's or a branch's condition. A GPU does that between a graph's nodes.
    pub launches_per_condition: f64,
    /// With programmatic dependent launch, a kernel that is shorter than this may start before the previous one has
    /// ended. A longer one would not notice the half microsecond that this saves.
    pub early_start_seconds: f64,
    /// A kernel that is shorter than this lets the next one start early. After a longer one, the next loses more by
    /// crowding its blocks into what room is left than it gains by its start.
    pub short_kernel_seconds: f64,
    /// Those that the executor can call. Generated kernels do the work of the others.
    pub libraries: Libraries,
    /// Not saved with a program, since only the compiler reads them.
    #[serde(skip)]
    pub op_costs: OpCosts,
    /// For tests. With a seed, kernels get pseudo-random legal schedules in place of the fastest ones. The order of a
    /// floating-point reduction follows its schedule, so the last bits of results may change.
    pub schedule_seed: Option<u64>,
}

impl Target {
    /// The card that the simulator stands in for, and that tests compile for.
    pub fn h100() -> Self {
        Self {
            name: "NVIDIA H100 80GB HBM3".into(),
            libraries: [Library::Gemm, Library::Solver, Library::Fft, Library::Convolution].into_iter().collect(),
            ..Self::named("H100").expect("it is in the table of cards")
        }
        .with_op_profiles(OpProfiles::built_in())
    }

    /// A typical processor. It is the same on every machine, so that no result depends on the number of cores.
    pub fn cpu() -> Self {
        Self {
            name: "cpu".into(),
            architecture: Architecture::Cpu,
            processors: 8,
            processor: Processor::Core(Core::typical()),
            clock_hz: 3e9,
            bandwidth: 3e10,
            bandwidth_reached: 1.0,
            last_level_cache_bytes: 16 << 20,
            sector_bytes: 32,
            launch_seconds: 1e-7,
            launches_per_condition: 3.0,
            early_start_seconds: 40e-6,
            short_kernel_seconds: 9e-6,
            libraries: [Library::Gemm, Library::Solver, Library::Fft, Library::Convolution].into_iter().collect(),
            op_costs: OpCosts::default(),
            schedule_seed: None,
        }
    }

    /// The bytes a second that a streaming kernel moves.
    pub fn streaming_bandwidth(&self) -> f64 {
        self.bandwidth * self.bandwidth_reached
    }

    /// The threads that keep the whole device busy.
    pub fn saturating_threads(&self) -> usize {
        self.processors
            * match &self.processor {
                Processor::Multiprocessor(multiprocessor) => multiprocessor.saturating_threads,
                Processor::Core(core) => core.lanes,
            }
    }

    /// What chooses the schedule of `subject`. Its choices depend only on that and on [`Self::schedule_seed`].
    pub fn chooser(&self, subject: impl Hash) -> Chooser {
        Chooser::new(self.schedule_seed, subject)
    }
}
