//! `ferrox profile-ops`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use ferrox_device_model::OpProfiles;

use crate::files;

/// Measure each elementwise op on this machine's GPU, for FERROX_OP_PROFILES
#[derive(clap::Args)]
pub struct ProfileOps {
    /// Write the table here instead of printing it
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl ProfileOps {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let device = ferrox_cuda::executor(0).context("ops are measured on a GPU")?;
        let target = device.target();
        let profiles = OpProfiles::single(target.profile_name(), ferrox_profile::measure_ops(&device)?);
        let text = format!("# Measured by `ferrox profile-ops` on {}.\n{profiles}", target.name);
        match self.output {
            Some(path) => files::write(&path, text.as_bytes()),
            None => Ok(out.write_all(text.as_bytes())?),
        }
    }
}
