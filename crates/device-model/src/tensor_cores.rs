//! What the tensor cores of each architecture can do.

use crate::{Architecture, Capability, Target};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TensorCores {
    /// Whether matmuls are Hopper's asynchronous `wgmma`, which comes with the TMA and clusters. Otherwise they are
    /// `mma.sync`, fed by `cp.async`.
    pub is_asynchronous: bool,
    /// Whether they take e4m3 and e5m2. All take TF32, both 16-bit floats and 8-bit integers.
    pub takes_fp8: bool,
    /// Those of 16-bit floats with f32 sums, for one multiprocessor and with the instructions above.
    pub multiply_adds_per_cycle: f64,
    /// The clock that the power limit leaves a card whose tensor cores are busy.
    pub loaded_clock_hz: f64,
}

impl Capability {
    /// `None` before Ampere, whose tensor cores generated kernels do not use.
    pub fn tensor_cores(self) -> Option<TensorCores> {
        // The rates follow from the peaks that NVIDIA publishes. Hopper's clock was measured on an H100.
        let (multiply_adds_per_cycle, loaded_clock_hz) = match (self.major, self.minor) {
            (..8, _) => return None,
            (9, 0) => (2048.0, 1.6e9),
            (8, 0) | (10 | 11, _) => (1024.0, f64::INFINITY),
            _ => (512.0, f64::INFINITY),
        };
        let (is_asynchronous, takes_fp8) = ((self.major, self.minor) == (9, 0), (self.major, self.minor) >= (8, 9));
        Some(TensorCores { is_asynchronous, takes_fp8, multiply_adds_per_cycle, loaded_clock_hz })
    }
}

impl Target {
    pub fn tensor_cores(&self) -> Option<TensorCores> {
        if let Architecture::Gpu(capability) = self.architecture { capability.tensor_cores() } else { None }
    }

    /// The multiply-adds that all its tensor cores complete in a second, on operands of so many bytes.
    pub fn tensor_core_rate(&self, element_bytes: usize) -> Option<f64> {
        let TensorCores { multiply_adds_per_cycle, loaded_clock_hz, .. } = self.tensor_cores()?;
        let in_16_bits = multiply_adds_per_cycle * self.processors as f64 * loaded_clock_hz.min(self.clock_hz);
        Some(in_16_bits * 2.0 / element_bytes as f64)
    }
}
