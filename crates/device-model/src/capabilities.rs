//! The questions that the compiler and the runtime may ask of a device.
//!
//! Several have the same answer on every GPU and the opposite one on the CPU. Ask the one that gives the reason for the
//! decision, so that a reader learns it, and so that a new kind of device can answer each by itself.

use crate::{Architecture, Processor, Target};

impl Target {
    /// Whether threads run in warps, whose blocks have shared memory and barriers. It takes tens of thousands of such
    /// threads to fill the device, so one thread that works through an array in order is very slow.
    pub fn has_warps(&self) -> bool {
        matches!(self.processor, Processor::Multiprocessor(_))
    }

    /// Whether a block is one core's task, and its threads are the lanes of vectors, which run in lockstep. A few
    /// blocks fill the device, barriers are free, and the core's cache takes the place of shared memory.
    pub fn threads_are_vector_lanes(&self) -> bool {
        matches!(self.processor, Processor::Core(_))
    }

    /// Whether a launch takes as long as a small kernel's work, so that it pays to join independent ops into one.
    pub fn launches_are_expensive(&self) -> bool {
        /// Between the cost of calling a kernel on a CPU and that of launching one on a GPU.
        const EXPENSIVE_SECONDS: f64 = 1e-6;
        self.launch_seconds >= EXPENSIVE_SECONDS
    }

    /// Whether work is queued on streams that run apart from the host. A collective can then overlap with kernels, and
    /// a loop is either captured in a graph or driven from the host.
    pub fn has_streams(&self) -> bool {
        self.architecture != Architecture::Cpu
    }

    /// Whether kernels become PTX. The driver is slow to assemble that, so it pays to share a kernel between shapes.
    pub fn compiles_to_ptx(&self) -> bool {
        matches!(self.architecture, Architecture::Gpu(_))
    }

    /// Whether the libraries are cuBLASLt, cuDNN, cuSOLVER and cuFFT, with their rules and their costs, and not
    /// Ferrox's own for the host.
    pub fn has_nvidia_libraries(&self) -> bool {
        matches!(self.architecture, Architecture::Gpu(_))
    }

    /// Whether the device is the processor that runs the caller. A simulated GPU is not.
    pub fn is_host(&self) -> bool {
        self.architecture == Architecture::Cpu
    }

    /// Whether there are instructions that approximate `exp2`, `log2`, reciprocals and the like.
    pub fn has_special_functions(&self) -> bool {
        matches!(self.architecture, Architecture::Gpu(_))
    }

    /// Whether a kernel can start before the one that it follows has ended: programmatic dependent launch.
    pub fn overlaps_kernels(&self) -> bool {
        matches!(self.architecture, Architecture::Gpu(capability) if capability.major >= 9)
    }

    /// Whether generated kernels can use tensor cores, for TF32 and both 16-bit types.
    pub fn has_tensor_cores(&self) -> bool {
        self.tensor_cores().is_some()
    }

    /// Whether they are Hopper's `wgmma`, which comes with the TMA and clusters.
    pub fn has_asynchronous_tensor_cores(&self) -> bool {
        self.tensor_cores().is_some_and(|tensor_cores| tensor_cores.is_asynchronous)
    }

    /// Whether the tensor cores also multiply f8e4m3fn and f8e5m2.
    pub fn has_float8_tensor_cores(&self) -> bool {
        self.tensor_cores().is_some_and(|tensor_cores| tensor_cores.takes_fp8)
    }

    /// Whether the tensor cores do over ten times as many multiply-adds in 16 bits as the other cores do in f32, which
    /// is so on the A100, H100 and B200. On the cards that are made for graphics too, they do two to four times as many.
    pub fn has_full_rate_tensor_cores(&self) -> bool {
        const FULL_RATE: f64 = 1024.0;
        self.tensor_cores().is_some_and(|tensor_cores| tensor_cores.multiply_adds_per_cycle >= FULL_RATE)
    }

    /// Whether the libraries multiply and convolve bfloat16. NVIDIA's promise that only from Ampere on.
    pub fn libraries_take_bf16(&self) -> bool {
        !self.has_nvidia_libraries() || self.has_tensor_cores()
    }
}
