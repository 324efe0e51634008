//! `ferrox cache`.

use std::io::Write;

use anyhow::{Context, Result, anyhow};

/// Show or clear the cache of compiled programs and kernels
#[derive(clap::Args)]
pub struct Cache {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Remove every entry
    Clear,
}

impl Cache {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let Some(store) = ferrox_cache::open().map_err(|message| anyhow!(message))? else {
            return Ok(writeln!(out, "the cache is off; set FERROX_CACHE to a folder to turn it on")?);
        };
        let folder = store.folder().display();
        if let Some(Action::Clear) = self.action {
            store.clear().with_context(|| format!("cannot clear {folder}"))?;
        }
        let usage = store.usage().with_context(|| format!("cannot read {folder}"))?;
        writeln!(out, "{:<9}{folder}", "folder")?;
        writeln!(out, "{:<9}{}", "entries", usage.entries)?;
        Ok(writeln!(out, "{:<9}{:.1} of {} MiB", "size", usage.bytes as f64 / f64::from(1 << 20), store.limit() >> 20)?)
    }
}
