//! The program that a command works on.

use std::path::PathBuf;

use anyhow::Result;
use ferrox::{Client, Device, Executable};

use crate::files;

#[derive(clap::Args)]
pub struct ProgramFile {
    /// StableHLO text or bytecode, or a saved program
    #[arg(value_name = "PROGRAM")]
    path: PathBuf,
}

impl ProgramFile {
    /// Opens the device that `FERROX_DEVICE` names, and compiles or loads the program there.
    pub fn open(&self) -> Result<(Device, Executable)> {
        let bytes = files::read(&self.path)?;
        let device = Client::new()?.devices()[0].clone();
        let executable = device.compile(bytes)?;
        Ok((device, executable))
    }
}
