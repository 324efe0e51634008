//! Reading and writing whole files.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};

pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Replaces the file in one step, so that it is never seen half written.
pub fn write(path: &Path, contents: &[u8]) -> Result<()> {
    replace(path, contents).with_context(|| format!("cannot write {}", path.display()))
}

fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    let existing = fs::metadata(path).ok();
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        // A pipe or a device cannot be replaced.
        return Ok(File::options().write(true).open(path)?.write_all(contents)?);
    }
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let permissions = existing.map_or(Permissions::from_mode(0o666), |existing| existing.permissions());
    let folder = path.parent().context("it has no folder")?;
    let draft = tempfile::Builder::new().prefix(".ferrox-").permissions(permissions).tempfile_in(folder);
    // The error's own text would name the draft.
    let mut draft = draft.map_err(|error| std::io::Error::from(error.kind()))?;
    draft.as_file_mut().write_all(contents)?;
    draft.as_file().sync_all()?;
    draft.persist(&path).map_err(|failure| failure.error)?;
    Ok(())
}
