//! Library routines. Each library is found when the card starts, and loaded when a program first calls it.

mod fft;
mod solver;

use std::path::{Path, PathBuf};

use ferrox_ir::{Callee, Library};
use ferrox_runtime::{Error, Result};
use parking_lot::Mutex;

use self::fft::Cufft;
use self::solver::Cusolver;
use crate::driver::Version;
use crate::gpu::Gpu;
use crate::{libraries, shutdown};

pub struct Routines {
    solver: OnDemand<Cusolver>,
    fft: OnDemand<Cufft>,
}

struct OnDemand<T> {
    /// The file's name and the wheel's, less their prefixes.
    name: &'static str,
    path: Option<PathBuf>,
    load: fn(&Gpu, &Path) -> Result<T>,
    loaded: Mutex<Option<T>>,
}

/// An operand or result, on the card.
#[derive(Clone, Copy)]
struct Array {
    address: u64,
    bytes: usize,
}

impl Routines {
    /// Looks for files, and loads none.
    pub fn find(driver: Version) -> Self {
        Self {
            solver: OnDemand::find("cusolver", driver, Cusolver::load),
            fft: OnDemand::find("cufft", driver, Cufft::load),
        }
    }

    /// Where cuSOLVER and cuFFT are.
    pub fn paths(self) -> [Option<PathBuf>; 2] {
        [self.solver.path, self.fft.path]
    }

    /// Those that were found.
    pub fn libraries(&self) -> impl Iterator<Item = Library> {
        let paths = [(Library::Solver, &self.solver.path), (Library::Fft, &self.fft.path)];
        paths.into_iter().filter_map(|(library, path)| path.is_some().then_some(library))
    }

    /// Does ahead of time what makes the first call slow. A failure recurs in that call.
    pub fn warm(&self, gpu: &'static Gpu, callee: &Callee) {
        let Ok(_active) = gpu.context.activate() else { return };
        drop(match callee {
            Callee::Solver(_) => self.solver.with(gpu, |_| Ok(())),
            Callee::Fft(fft) => self.fft.with(gpu, |library| library.warm(gpu, fft)),
            _ => Ok(()),
        });
    }

    /// Issues the call to the compute stream, given the addresses of its operands and then its results. The context
    /// must be active.
    pub fn run(&self, gpu: &'static Gpu, callee: &Callee, addresses: &[u64]) -> Result<()> {
        let signature = callee.signature().ok_or_else(|| Error::invalid_argument(format!("there is no {callee}")))?;
        let types = signature.operands.iter().chain(&signature.results);
        let arrays: Vec<_> =
            addresses.iter().zip(types).map(|(&address, ty)| Array { address, bytes: ty.bytes() }).collect();
        let (operands, results) = arrays.split_at(signature.operands.len());
        match callee {
            Callee::Solver(solver) => self.solver.with(gpu, |library| library.run(gpu, solver, operands, results)),
            Callee::Fft(fft) => self.fft.with(gpu, |library| library.run(gpu, fft, operands[0], results[0])),
            _ => Err(Error::internal(format!("no shared library runs the {callee}"))),
        }
    }
}

impl<T> OnDemand<T> {
    fn find(name: &'static str, driver: Version, load: fn(&Gpu, &Path) -> Result<T>) -> Self {
        // The version of either library is one less than that of the CUDA that it belongs to.
        let majors = [13, 12].into_iter().filter(|&major| major <= driver.0);
        let names: Vec<_> = majors.map(|major| format!("lib{name}.so.{}", major - 1)).collect();
        Self { name, path: libraries::find(&names), load, loaded: Mutex::new(None) }
    }

    /// Lends `work` the library, whose handles serve one thread at a time.
    fn with(&self, gpu: &Gpu, work: impl FnOnce(&mut T) -> Result<()>) -> Result<()> {
        let (name, mut loaded) = (self.name, self.loaded.lock());
        let path = self.path.as_ref().ok_or_else(|| {
            let advice = format!("install nvidia-{name}, or list its directory in FERROX_LIBRARY_PATH");
            Error::unavailable(format!("lib{name} was not found: {advice}"))
        })?;
        shutdown::guarded(|| {
            let load = || tracing::debug_span!("load a library", name).in_scope(|| (self.load)(gpu, path));
            let library = loaded.take().map_or_else(load, Ok)?;
            work(loaded.insert(library))
        })
    }
}
