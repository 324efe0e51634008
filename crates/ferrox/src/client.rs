//! Choosing and opening devices.

use std::path::Path;
use std::{env, fmt};

use crate::error::guarded;
use crate::{Device, Error, Result};

/// What runs a device's programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// An NVIDIA GPU.
    Cuda,
    /// Native code on the host's processors.
    Cpu,
    /// The GPU's kernels, run slowly on the host with every access checked. It is meant for tests.
    Sim,
}

impl Backend {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Cpu => "cpu",
            Self::Sim => "sim",
        }
    }

    fn open(self, ordinal: usize) -> ferrox_runtime::Result<ferrox_runtime::Device> {
        match self {
            Self::Cuda => ferrox_cuda::executor(ordinal),
            Self::Cpu => ferrox_cpu::executor(ordinal),
            Self::Sim => ferrox_sim::executor(ordinal),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The open devices of one back end.
#[derive(Clone, Debug)]
pub struct Client {
    devices: Vec<Device>,
}

impl Client {
    /// Opens the back end that `FERROX_DEVICE` names.
    ///
    /// With `auto`, the default, that is the GPU if the machine has one, and otherwise the CPU. A GPU that is present
    /// but cannot be used is an error.
    pub fn new() -> Result<Self> {
        let setting = env::var_os("FERROX_DEVICE").unwrap_or_default();
        match &*setting.to_string_lossy() {
            "" | "auto" if has_gpu() => Self::with_backend(Backend::Cuda).map_err(|error| {
                let advice = "set FERROX_DEVICE=cpu to run without it";
                Error::new(error.kind(), format!("this machine's NVIDIA GPU cannot be used: {error}; {advice}"))
            }),
            "" | "auto" | "cpu" => Self::with_backend(Backend::Cpu),
            "cuda" => Self::with_backend(Backend::Cuda),
            "sim" => Self::with_backend(Backend::Sim),
            other => Err(Error::invalid(format!("FERROX_DEVICE is {other:?}, but must be auto, cuda, cpu or sim"))),
        }
    }

    /// Opens `backend`, whatever `FERROX_DEVICE` says.
    pub fn with_backend(backend: Backend) -> Result<Self> {
        ferrox_cache::open().map_err(Error::invalid)?;
        Ok(Self { devices: vec![Device { inner: guarded(|| backend.open(0))?, backend }] })
    }

    /// The devices, of which there is at least one.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }
}

/// Whether the driver or the kernel shows a card that the user has not hidden. The kernel does even if the driver fails.
fn has_gpu() -> bool {
    let hidden = env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|cards| cards.is_empty() || cards == "-1");
    !hidden && (guarded(ferrox_cuda::device_count).is_ok() || Path::new("/dev/nvidiactl").exists())
}
