//! Fingerprints the source of every crate, so that no other build's programs are taken from the cache.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{fs, io};

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    let sources = children(Path::new(".."))?.into_iter().map(|member| member.join("src"));
    for path in sources.chain(["../../Cargo.lock".into()]).filter(|path| path.exists()) {
        println!("cargo::rerun-if-changed={}", path.display());
        hash(&path, &mut hasher)?;
    }
    println!("cargo::rustc-env=BUILD_FINGERPRINT={:016x}", hasher.finish());
    Ok(())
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
