//! `ferrox compile`.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use ferrox::unstable;

use crate::files;
use crate::program::{self, ProgramFile};
use crate::timings::Timings;

/// Compile a program, and save it
#[derive(clap::Args)]
pub struct Compile {
    #[command(flatten)]
    program: ProgramFile,
    /// Where to save it
    #[arg(short, long, value_name = "SAVED")]
    output: PathBuf,
    /// Compile for this GPU, such as sm_90 or H100, which need not be present [default: this machine's device]
    #[arg(long, value_name = "GPU")]
    target: Option<String>,
    /// Print the time that each stage took, without the cache
    #[arg(long)]
    timings: bool,
}

impl Compile {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let (source, saved) = self.program.read()?;
        let is_input = fs::canonicalize(&self.output)
            .is_ok_and(|output| fs::canonicalize(&self.program.path).is_ok_and(|input| input == output));
        ensure!(saved.is_some() || !is_input, "the output would replace the source, {}", self.program.name());
        if self.timings {
            ferrox_cache::turn_off();
        }
        let timings = self.timings.then(Timings::start).transpose()?;
        let (bytes, device) = match &self.target {
            Some(gpu) => {
                let target = unstable::named_target(gpu)?;
                let bytes = unstable::compile_for_target(&target, &source, &self.program.name())?;
                (bytes, target.architecture.label(&target.name))
            }
            None => {
                let device = tracing::info_span!("open the device").in_scope(program::device)?;
                let executable = unstable::compile(&device, &source, &self.program.name())?;
                let bytes = tracing::info_span!("assemble and save").in_scope(|| executable.save())?;
                (bytes, unstable::target(&device).architecture.label(device.name()))
            }
        };
        files::write(&self.output, &bytes)?;
        timings.map(|timings| timings.print(out)).transpose()?;
        Ok(writeln!(out, "{}: {} bytes, for {device}", self.output.display(), bytes.len())?)
    }
}
