//! The program that a command works on.

use std::path::PathBuf;

use anyhow::{Context, Result};
use ferrox::{Device, Executable, unstable};
use ferrox_program::saved::{self, Saved};

use crate::files;

#[derive(clap::Args)]
pub struct ProgramFile {
    /// StableHLO text or bytecode, or a saved program
    #[arg(value_name = "PROGRAM")]
    pub path: PathBuf,
}

impl ProgramFile {
    /// Compiles or loads the program on the [`device`].
    pub fn open(&self) -> Result<(Device, Executable)> {
        let bytes = files::read(&self.path)?;
        let device = device()?;
        let executable = self.open_on(&device, &bytes)?;
        Ok((device, executable))
    }

    /// `bytes` are the file's.
    pub fn open_on(&self, device: &Device, bytes: &[u8]) -> Result<Executable> {
        if saved::is_saved(bytes) {
            return device.load(bytes).with_context(|| self.name());
        }
        Ok(unstable::for_one_device(unstable::compile(device, bytes, &self.name())?)?)
    }

    /// The program's StableHLO, and the rest of the file if it is a saved one.
    pub fn read(&self) -> Result<(Vec<u8>, Option<Saved>)> {
        let bytes = files::read(&self.path)?;
        if !saved::is_saved(&bytes) {
            return Ok((bytes, None));
        }
        let saved = saved::decode(&bytes, unstable::BUILD).with_context(|| self.name())?;
        Ok((saved.source.clone(), Some(saved)))
    }

    pub fn name(&self) -> String {
        self.path.display().to_string()
    }
}

/// Opens the first device of those that `FERROX_DEVICE` names.
pub fn device() -> Result<Device> {
    Ok(unstable::first_device()?)
}
