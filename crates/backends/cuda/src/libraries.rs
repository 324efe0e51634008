//! Finding NVIDIA's libraries, which are loaded only when they are needed.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use ferrox_runtime::{Error, Result};
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use crate::driver::Version;
use crate::shutdown;

const USUAL_DIRECTORIES: [&str; 3] = ["/usr/local/cuda/lib64", "/usr/lib64", "/usr/lib"];

static ADDED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// cuSOLVER or cuFFT, which is found when the card starts and loaded when it is first needed.
pub struct OnDemand<T> {
    /// The file's name and the wheel's, less their prefixes.
    name: &'static str,
    pub path: Option<PathBuf>,
    loaded: OnceCell<T>,
}

impl<T> OnDemand<T> {
    pub fn find(name: &'static str, driver: Version) -> Self {
        // The version of either library is one less than that of the CUDA that it belongs to.
        let majors = [13, 12].into_iter().filter(|&major| major <= driver.0);
        let names: Vec<_> = majors.map(|major| format!("lib{name}.so.{}", major - 1)).collect();
        Self { name, path: find(&names), loaded: OnceCell::new() }
    }

    pub fn get(&self, load: impl FnOnce(&Path) -> Result<T>) -> Result<&T> {
        let name = self.name;
        let path = self.path.as_ref().ok_or_else(|| {
            let advice = format!("install nvidia-{name}, or list its directory in FERROX_LIBRARY_PATH");
            Error::unavailable(format!("lib{name} was not found: {advice}"))
        })?;
        let span = || tracing::debug_span!("load a library", name);
        self.loaded.get_or_try_init(|| span().in_scope(|| shutdown::guarded(|| load(path))))
    }
}

/// Has executors that start from now on look for NVIDIA's libraries in `directories`: after those listed in
/// `FERROX_LIBRARY_PATH`, and before the system's.
pub fn add_library_directories(directories: impl IntoIterator<Item = impl Into<PathBuf>>) {
    ADDED.lock().extend(directories.into_iter().map(Into::into));
}

/// The first cuBLASLt that `driver` can run.
pub fn find_cublas_lt(driver: Version) -> Option<PathBuf> {
    let majors = [13, 12].into_iter().filter(|&major| major <= driver.0);
    let names: Vec<_> = majors.map(|major| format!("libcublasLt.so.{major}")).collect();
    find(&names)
}

/// The first file of one of these names. Those earlier in the list win within a directory.
pub fn find(names: &[String]) -> Option<PathBuf> {
    let listed = [listed_in("FERROX_LIBRARY_PATH"), ADDED.lock().clone(), listed_in("LD_LIBRARY_PATH")].concat();
    in_directories(&listed, names)
        .or_else(|| in_loader_cache(&fs::read("/etc/ld.so.cache").ok()?, names))
        .or_else(|| in_directories(&USUAL_DIRECTORIES, names))
}

/// An empty entry would stand for the working directory, from which no code should be loaded by accident.
fn listed_in(variable: &str) -> Vec<PathBuf> {
    let list = env::var_os(variable).unwrap_or_default();
    env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect()
}

fn in_directories(directories: &[impl AsRef<Path>], names: &[String]) -> Option<PathBuf> {
    let mut paths = directories.iter().flat_map(|directory| names.iter().map(|name| directory.as_ref().join(name)));
    paths.find(|path| path.is_file())
}

/// Every version of the dynamic loader's cache holds its paths as C strings.
fn in_loader_cache(cache: &[u8], names: &[String]) -> Option<PathBuf> {
    let paths = cache.split(|&byte| byte == 0).map(|text| Path::new(OsStr::from_bytes(text)));
    let find = |name| paths.clone().find(|path| path.is_absolute() && path.ends_with(name) && path.is_file());
    names.iter().find_map(find).map(Path::to_path_buf)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_library_that_the_driver_can_run_is_found() {
        let directory = env::temp_dir().join(format!("ferrox-libraries-{}", std::process::id()));
        fs::create_dir_all(&directory).unwrap();
        let [old, new] = ["libcublasLt.so.12", "libcublasLt.so.13"].map(|name| directory.join(name));
        [&old, &new].into_iter().for_each(|path| fs::write(path, "").unwrap());
        let cache = format!("\x01\0libcublasLt.so.12\0/gone/libcublasLt.so.12\0{}\0", old.display());
        assert_eq!(in_loader_cache(cache.as_bytes(), &["libcublasLt.so.12".into()]), Some(old.clone()));
        if env::var_os("FERROX_LIBRARY_PATH").is_none() {
            add_library_directories([&directory]);
            assert_eq!(find_cublas_lt(Version(13, 0)), Some(new));
            assert_eq!(find_cublas_lt(Version(12, 8)), Some(old));
        }
        fs::remove_dir_all(directory).unwrap();
    }
}
