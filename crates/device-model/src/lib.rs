//! Device descriptions and op costs, as data.

mod capability;
mod cards;
mod costs;
mod profiles;

use ferrox_ir::{Libraries, Library};
use serde::{Deserialize, Serialize};

pub use capability::Capability;
pub use costs::OpCosts;
pub use profiles::{OpProfile, OpProfiles, OpTiming, ProfileError};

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
    pub clock_hz: f64,
    /// Bytes a second, to and from main memory.
    pub bandwidth: f64,
    pub last_level_cache_bytes: usize,
    /// Those that the executor can call. Generated kernels do the work of the others.
    pub libraries: Libraries,
    /// Not saved with a program, since only the compiler reads them.
    #[serde(skip)]
    pub op_costs: OpCosts,
}

impl Target {
    /// The card that the simulator stands in for, and that tests compile for.
    pub fn h100() -> Self {
        Self {
            name: "NVIDIA H100 80GB HBM3".into(),
            architecture: Architecture::Gpu(Capability { major: 9, minor: 0 }),
            processors: 132,
            clock_hz: 1.98e9,
            bandwidth: 3.35e12,
            last_level_cache_bytes: 50 << 20,
            libraries: [Library::Gemm, Library::Solver, Library::Fft, Library::Convolution].into_iter().collect(),
            op_costs: OpCosts::default(),
        }
        .with_op_profiles(OpProfiles::built_in())
    }

    /// A typical processor. It is the same on every machine, so that no result depends on the number of cores.
    pub fn cpu() -> Self {
        Self {
            name: "cpu".into(),
            architecture: Architecture::Cpu,
            processors: 8,
            clock_hz: 3e9,
            bandwidth: 3e10,
            last_level_cache_bytes: 16 << 20,
            libraries: [Library::Gemm, Library::Solver, Library::Fft, Library::Convolution].into_iter().collect(),
            op_costs: OpCosts::default(),
        }
    }

    /// Whether a kernel can start before the one that it follows has ended.
    pub fn overlaps_kernels(&self) -> bool {
        matches!(self.architecture, Architecture::Gpu(capability) if capability.major >= 9)
    }

    /// Whether generated kernels can use tensor cores, for TF32 and both 16-bit types.
    pub fn has_tensor_cores(&self) -> bool {
        matches!(self.architecture, Architecture::Gpu(capability) if capability.major >= 8)
    }

    /// Whether the libraries multiply and convolve bfloat16. NVIDIA's promise that only from Ampere on.
    pub fn libraries_take_bf16(&self) -> bool {
        !self.is_gpu() || self.has_tensor_cores()
    }

    pub fn is_gpu(&self) -> bool {
        self.architecture != Architecture::Cpu
    }
}
