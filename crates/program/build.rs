//! Fingerprints this crate's source, so that no change to thunks or their messages can keep the payload's version.

use std::path::Path;
use std::{fs, io};

fn main() -> io::Result<()> {
    let mut hasher = crc32fast::Hasher::new();
    hash(Path::new("src"), &mut hasher)?;
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-env=SOURCE_FINGERPRINT={:08x}", hasher.finalize());
    Ok(())
}

fn hash(folder: &Path, hasher: &mut crc32fast::Hasher) -> io::Result<()> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        if path.is_dir() {
            hash(&path, hasher)?;
        } else if path.is_file() && path.extension().is_some_and(|extension| extension == "rs") {
            hasher.update(&fs::read(path)?);
        }
    }
    Ok(())
}
