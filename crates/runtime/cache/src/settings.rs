//! Reads from the environment where the cache is, and how large it may grow.

use std::ffi::OsString;
use std::path::{self, PathBuf};

use crate::Store;

const DEFAULT_MIB: u64 = 1024;

/// `None` if the store is turned off, or the user has no home.
pub fn store(variable: impl Fn(&str) -> Option<OsString>) -> Result<Option<Store>, String> {
    let setting = |name| variable(name).filter(|value| !value.is_empty());
    let absolute = |name| setting(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let is_any = |value: &OsString, words: [&str; 3]| words.iter().any(|word| value.eq_ignore_ascii_case(word));
    let folder = match setting("FERROX_CACHE").filter(|value| !is_any(value, ["1", "on", "true"])) {
        Some(value) if is_any(&value, ["0", "off", "false"]) => None,
        // The process may yet change its working directory.
        Some(folder) => path::absolute(folder).ok(),
        None => {
            absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache"))).map(|all| all.join("ferrox"))
        }
    };
    let mebibytes = setting("FERROX_CACHE_MIB").map_or(Ok(DEFAULT_MIB), |value| {
        let number = value.to_str().and_then(|text| text.parse().ok());
        number.ok_or_else(|| format!("FERROX_CACHE_MIB is {value:?}, but must be a whole number"))
    })?;
    Ok(folder.map(|folder| Store::new(folder, mebibytes.saturating_mul(1 << 20))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(variables: &[(&str, &str)]) -> Result<Option<(String, u64)>, String> {
        let store = store(|name| variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.into()))?;
        Ok(store.map(|store| (store.folder().display().to_string(), store.limit() >> 20)))
    }

    #[test]
    fn the_most_specific_setting_wins() {
        let (home, caches) = (("HOME", "/h"), ("XDG_CACHE_HOME", "/x"));
        let at = |folder: &str, limit| Ok(Some((folder.into(), limit)));
        assert_eq!(with(&[]), Ok(None));
        assert_eq!(with(&[home, ("XDG_CACHE_HOME", "relative")]), at("/h/.cache/ferrox", 1024));
        assert_eq!(with(&[home, caches, ("FERROX_CACHE", "1")]), at("/x/ferrox", 1024));
        assert_eq!(with(&[caches, ("FERROX_CACHE", "/f"), ("FERROX_CACHE_MIB", "5")]), at("/f", 5));
        assert_eq!(with(&[caches, ("FERROX_CACHE", "0")]), Ok(None));
        assert_eq!(with(&[caches, ("FERROX_CACHE", "Off")]), Ok(None));
        assert!(with(&[("FERROX_CACHE_MIB", "5G")]).unwrap_err().contains("must be a whole number"));
    }
}
