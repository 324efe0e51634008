//! `ferrox run`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use crate::files;
use crate::inputs::Inputs;
use crate::program::ProgramFile;

/// Run a program once
#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    program: ProgramFile,
    #[command(flatten)]
    inputs: Inputs,
    /// Where to write each result's bytes
    #[arg(short, long, value_name = "FILE")]
    output: Vec<PathBuf>,
}

impl Run {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let (device, executable) = self.program.open()?;
        for (index, result) in executable.execute(self.inputs.upload(&device, &executable)?)?.iter().enumerate() {
            let mut bytes = vec![0; result.shape().bytes()];
            result.read_bytes(&mut bytes)?;
            self.output.get(index).map(|path| files::write(path, &bytes)).transpose()?;
            writeln!(out, "{}", result.shape())?;
        }
        Ok(())
    }
}
