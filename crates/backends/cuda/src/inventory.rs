//! What the machine has of NVIDIA's: the driver, cards and libraries. Taking stock starts no card.

use std::path::PathBuf;

use ferrox_device_model::Target;
use ferrox_ir::{Libraries, Library};
use ferrox_runtime::Result;

use crate::collectives::find_nccl;
use crate::convolution::ConvolutionLibrary;
use crate::driver::{self, Card, Version};
use crate::fft::FftLibrary;
use crate::libraries;
use crate::solver::SolverLibrary;

/// Without a driver, libraries are looked for as if it were the newest.
const NEWEST_DRIVER: Version = Version(13, 0);

pub struct Inventory {
    /// The newest CUDA that the driver supports, major and minor.
    pub driver: Result<(i32, i32)>,
    /// Each card with its memory in bytes, or the reason why it cannot be used.
    pub cards: Vec<Result<(Target, usize)>>,
    pub libraries: Vec<InstalledLibrary>,
}

pub struct InstalledLibrary {
    pub name: &'static str,
    /// What it is used for.
    pub purpose: &'static str,
    pub path: Option<PathBuf>,
    /// The requirement that has pip install a version which the driver can run.
    pub requirement: String,
}

pub fn inventory() -> Inventory {
    let driver = driver::start();
    let card = |ordinal| Card::get(ordinal).and_then(|card| Ok((card.target(Libraries::ALL)?, card.memory_bytes()?)));
    let cards = (0..driver::device_count().unwrap_or(0)).map(card).collect();
    let version = driver.clone().unwrap_or(NEWEST_DRIVER);
    let entry = |name, purpose, path, [for_12, for_13]: [&str; 2]| InstalledLibrary {
        name,
        purpose,
        path,
        requirement: if version.0 < 13 { for_12 } else { for_13 }.into(),
    };
    let (solver, fft) = (SolverLibrary::find(version).path(), FftLibrary::find(version).path());
    let libraries = vec![
        entry(
            library_name(Library::Gemm),
            "large matrix products",
            libraries::find_cublas_lt(version),
            ["nvidia-cublas-cu12", "nvidia-cublas==13.*"],
        ),
        entry(
            library_name(Library::Convolution),
            "large convolutions",
            ConvolutionLibrary::find().path(),
            ["nvidia-cudnn-cu12==9.*", "nvidia-cudnn-cu13==9.*"],
        ),
        entry(
            library_name(Library::Solver),
            "factorisations",
            solver,
            ["nvidia-cusolver-cu12", "nvidia-cusolver==12.*"],
        ),
        entry(library_name(Library::Fft), "Fourier transforms", fft, ["nvidia-cufft-cu12", "nvidia-cufft==12.*"]),
        entry("NCCL", "collectives with other cards", find_nccl(), ["nvidia-nccl-cu12", "nvidia-nccl-cu13"]),
    ];
    Inventory { driver: driver.map(|Version(major, minor)| (major, minor)), cards, libraries }
}

/// NVIDIA's name for its implementation.
pub fn library_name(library: Library) -> &'static str {
    match library {
        Library::Gemm => "cuBLASLt",
        Library::Solver => "cuSOLVER",
        Library::Fft => "cuFFT",
        Library::Convolution => "cuDNN",
    }
}
