//! Fingerprints the source of every crate, so that no other build's compiled programs are decoded, whether they come
//! from a saved file or from the cache.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{fs, io};

fn main() -> io::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().find(|folder| folder.join("Cargo.lock").exists());
    let root = root.ok_or_else(|| io::Error::other("the workspace has no Cargo.lock"))?;
    let (sources, lock_file) = (source_folders(&root.join("crates"))?, root.join("Cargo.lock"));
    let mut hasher = DefaultHasher::new();
    for path in sources.iter().chain([&lock_file]) {
        println!("cargo::rerun-if-changed={}", path.display());
        hash(path, &mut hasher)?;
    }
    println!("cargo::rustc-env=BUILD_FINGERPRINT={:016x}", hasher.finish());
    // A test checks with these that no crate is left out.
    println!("cargo::rustc-env=FINGERPRINTED_CRATES={}", sources.len());
    println!("cargo::rustc-env=LOCK_FILE={}", lock_file.display());
    Ok(())
}

/// The `src` of each crate in `folder`, at any depth.
fn source_folders(folder: &Path) -> io::Result<Vec<PathBuf>> {
    if folder.join("Cargo.toml").exists() {
        return Ok(vec![folder.join("src")]);
    }
    let nested = children(folder)?.into_iter().filter(|child| child.is_dir()).map(|child| source_folders(&child));
    Ok(nested.collect::<io::Result<Vec<_>>>()?.concat())
}

fn children(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    // Editors keep their own files under hidden names.
    paths.retain(|path| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")));
    paths.sort();
    Ok(paths)
}

fn hash(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if path.is_dir() {
        return children(path)?.iter().try_for_each(|child| hash(child, hasher));
    }
    fs::read(path).map(|contents| contents.hash(hasher))
}
