//! [`Client`], the API's entry point, chooses a back end and opens its devices.

use std::path::Path;
use std::{env, fmt, thread};

use ferrox_ir::Space;

use crate::error::{guarded, refuse_forked_child};
use crate::settings::{cpu_devices, logical_devices, memory_limit};
use crate::{Device, Error, ErrorKind, Result};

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

    /// One of the logical devices of a card, or of the host.
    fn open(self, card: usize, index: usize) -> ferrox_runtime::Result<ferrox_runtime::Device> {
        match self {
            Self::Cuda => ferrox_cuda::logical_executor(card, index),
            Self::Cpu => ferrox_cpu::executor(index),
            Self::Sim => ferrox_sim::executor(index),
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
    ///
    /// Every visible card is a device. With `FERROX_DEVICE_COUNT`, that many devices share the first card or the host.
    pub fn new() -> Result<Self> {
        open_client(&DeviceChoice::default())
    }

    /// Opens `backend`, whatever `FERROX_DEVICE` says.
    pub fn with_backend(backend: Backend) -> Result<Self> {
        Self::open(backend, logical_devices()?, &DeviceChoice::default())
    }

    fn open_configured(count: Option<usize>, choice: &DeviceChoice) -> Result<Self> {
        refuse_forked_child()?;
        let setting = env::var_os("FERROX_DEVICE").unwrap_or_default();
        match &*setting.to_string_lossy() {
            "" | "auto" if has_gpu() => Self::open(Backend::Cuda, count, choice).map_err(|error| {
                if error.kind() == ErrorKind::InvalidArgument {
                    return error;
                }
                let advice = "set FERROX_DEVICE=cpu to run without it";
                Error::new(error.kind(), format!("this machine's NVIDIA GPU cannot be used: {error}; {advice}"))
            }),
            "" | "auto" | "cpu" => Self::open(Backend::Cpu, count, choice),
            "cuda" => Self::open(Backend::Cuda, count, choice),
            "sim" => Self::open(Backend::Sim, count, choice),
            other => Err(Error::invalid(format!("FERROX_DEVICE is {other:?}, but must be auto, cuda, cpu or sim"))),
        }
    }

    fn open(backend: Backend, count: Option<usize>, choice: &DeviceChoice) -> Result<Self> {
        ferrox_cache::open().map_err(Error::invalid)?;
        let (limit, cards) = (memory_limit()?, &choice.cards);
        let count = if backend == Backend::Cpu && count.is_none() { cpu_devices(choice.cpu_devices)? } else { count };
        let devices = guarded(|| match (backend, count) {
            (Backend::Cuda, None) => open_cards(cards),
            _ => {
                (0..count.unwrap_or(1)).map(|index| backend.open(cards.first().copied().unwrap_or(0), index)).collect()
            }
        })?;
        for account in devices.iter().map(ferrox_runtime::Device::account) {
            account.set_limit(limit.bytes_of(account.capacity()));
        }
        Ok(Self { devices: devices.into_iter().map(|inner| Device { inner, backend, space: Space::Device }).collect() })
    }

    /// The devices, of which there is at least one.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }
}

/// Which devices to open, where the settings leave a choice.
#[derive(Default)]
pub struct DeviceChoice {
    /// The GPUs to open. Empty means all.
    pub cards: Vec<usize>,
    /// How many logical devices share the CPU.
    pub cpu_devices: Option<usize>,
}

/// Like [`Client::new`], with the caller's choice of devices.
pub fn open_client(choice: &DeviceChoice) -> Result<Client> {
    Client::open_configured(logical_devices()?, choice)
}

/// Opens no device but the first of the back end that `FERROX_DEVICE` names.
pub fn first_device() -> Result<Device> {
    Ok(Client::open_configured(Some(1), &DeviceChoice::default())?.devices[0].clone())
}

/// Starts the `chosen` cards, or else all, side by side. Of all, any but the first is left out if it cannot be used, as
/// an old one for a display.
fn open_cards(chosen: &[usize]) -> ferrox_runtime::Result<Vec<ferrox_runtime::Device>> {
    let cards = if chosen.is_empty() { (0..ferrox_cuda::device_count()?.max(1)).collect() } else { chosen.to_vec() };
    thread::scope(|scope| {
        let start = |&ordinal| (ordinal, scope.spawn(move || ferrox_cuda::executor(ordinal)));
        let others: Vec<_> = cards[1..].iter().map(start).collect();
        let mut devices = vec![ferrox_cuda::executor(cards[0])?];
        for (ordinal, starting) in others {
            match starting.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
                Ok(device) => devices.push(device),
                Err(error) if chosen.is_empty() => tracing::warn!("card {ordinal} is left out: {error}"),
                Err(error) => return Err(error),
            }
        }
        Ok(devices)
    })
}

/// Whether the driver or the kernel shows a card that the user has not hidden. The kernel does even if the driver fails.
fn has_gpu() -> bool {
    let hidden = env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|cards| cards.is_empty() || cards == "-1");
    !hidden && (guarded(ferrox_cuda::device_count).is_ok() || Path::new("/dev/nvidiactl").exists())
}
