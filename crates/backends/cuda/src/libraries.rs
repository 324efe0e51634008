//! Finding NVIDIA's libraries without loading them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use parking_lot::Mutex;

use crate::driver::Version;

const USUAL_DIRECTORIES: [&str; 3] = ["/usr/local/cuda/lib64", "/usr/lib64", "/usr/lib"];

static ADDED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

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
