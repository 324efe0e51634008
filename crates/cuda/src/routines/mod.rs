//! Library routines. Each library is found when the card starts, and loaded when a program first calls it.

use ferrox_ir::{Library, Routine};
use ferrox_runtime::{Error, Result};

use crate::driver::Version;
use crate::executor::Gpu;

pub struct Routines {}

impl Routines {
    /// Looks for files, and loads none.
    pub fn find(_driver: Version) -> Self {
        Self {}
    }

    /// Those that were found.
    pub fn libraries(&self) -> impl Iterator<Item = Library> {
        [].into_iter()
    }

    /// Does ahead of time what makes the first call slow. A failure recurs in that call.
    pub fn warm(&self, _gpu: &'static Gpu, _routine: &Routine) {}

    /// Issues `routine` to the compute stream, given the address of each array. The context must be active.
    pub fn run(&self, _gpu: &'static Gpu, routine: &Routine, _operands: &[u64], _results: &[u64]) -> Result<()> {
        Err(Error::unavailable(format!("there is no library for {routine}")))
    }
}
