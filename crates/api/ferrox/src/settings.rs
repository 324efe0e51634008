//! Reads the environment variables that configure a client's devices and its compiler: Ferrox's own, and where one of
//! those is unset, XLA's with the same meaning.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bytesize::ByteSize;
use ferrox_compiler::{Options, PASSES};

use crate::{Error, Result};

/// Each logical device has threads of its own, and a channel to every other.
const MOST_LOGICAL_DEVICES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MemoryLimit {
    Bytes(u64),
    Percent(f64),
}

impl MemoryLimit {
    const NONE: Self = Self::Percent(100.0);

    fn parse(text: &str) -> Option<Self> {
        match text.strip_suffix('%') {
            Some(number) => {
                number.trim().parse().ok().filter(|&share| 0.0 < share && share <= 100.0).map(Self::Percent)
            }
            None => text.parse().ok().filter(|&ByteSize(bytes)| bytes > 0).map(|size| Self::Bytes(size.0)),
        }
    }

    pub fn bytes_of(self, capacity: usize) -> usize {
        match self {
            Self::Bytes(bytes) => bytes as usize,
            Self::Percent(share) => (capacity as f64 * (share / 100.0)) as usize,
        }
    }
}

pub(crate) fn memory_limit() -> Result<MemoryLimit> {
    let expected = "a size such as 8GiB or 500MB, a number of bytes, or a share of the device such as 50%";
    if let Some(limit) = read("FERROX_MEMORY_LIMIT", expected, MemoryLimit::parse)? {
        return Ok(limit);
    }
    // XLA takes a fraction above 1 to mean that the host's memory may be used too.
    let share = |text: &str| text.parse().ok().filter(|&share: &f64| share > 0.0).map(|share| share.min(1.0));
    for name in ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"] {
        if let Some(share) = read(name, "a share of the device, such as 0.5", share)? {
            return Ok(MemoryLimit::Percent(100.0 * share));
        }
    }
    Ok(MemoryLimit::NONE)
}

pub(crate) fn logical_devices() -> Result<Option<usize>> {
    device_count("FERROX_DEVICE_COUNT", env::var_os("FERROX_DEVICE_COUNT"))
}

/// How many devices the CPU has without `FERROX_DEVICE_COUNT`. As in JAX, the caller's count comes before XLA's flag.
pub(crate) fn cpu_devices(asked_for: Option<usize>) -> Result<Option<usize>> {
    const FLAG: &str = "--xla_force_host_platform_device_count";
    match asked_for {
        Some(count) => device_count("jax_num_cpu_devices", Some(count.to_string().into())),
        None => device_count(&format!("{FLAG} in XLA_FLAGS"), xla_flag(FLAG)),
    }
}

fn device_count(name: &str, setting: Option<OsString>) -> Result<Option<usize>> {
    let parse = |text: &str| text.parse().ok().filter(|count| (1..=MOST_LOGICAL_DEVICES).contains(count));
    parsed(name, setting, &format!("a number from 1 to {MOST_LOGICAL_DEVICES}"), parse)
}

/// The folder that gets each stage of every compilation.
pub(crate) fn dump_folder() -> Option<PathBuf> {
    let settings = [env::var_os("FERROX_DUMP"), xla_flag("--xla_dump_to")];
    settings.into_iter().flatten().find(|folder| !folder.is_empty()).map(PathBuf::from)
}

/// The last value that `XLA_FLAGS` gives a flag.
fn xla_flag(name: &str) -> Option<OsString> {
    let flags = env::var_os("XLA_FLAGS")?;
    let value = |word: Vec<u8>| Some(OsStr::from_bytes(word.strip_prefix(name.as_bytes())?.strip_prefix(b"=")?).into());
    shlex::bytes::Shlex::new(flags.as_bytes()).filter_map(value).last()
}

/// The settings for finding a fault in the compiler.
pub fn compiler_options() -> Result<Options> {
    let optional: Vec<_> = PASSES.iter().filter(|pass| pass.is_optional).map(|pass| pass.name).collect();
    let known = |name: &str| optional.iter().copied().find(|&known| known == name.trim());
    let expected = format!("some of these, joined by commas: {}", optional.join(", "));
    let skipped_passes = read("FERROX_SKIP_PASSES", &expected, |list| list.split(',').map(known).collect())?;
    let most_rewrites = read("FERROX_MOST_REWRITES", "a whole number", |text| text.parse().ok())?;
    let verifies = read("FERROX_VERIFY", "0 or 1", |text| ["0", "1"].contains(&text).then(|| text == "1"))?;
    let usual = Options::default();
    Ok(Options {
        skipped_passes: skipped_passes.unwrap_or(usual.skipped_passes),
        most_rewrites: most_rewrites.unwrap_or(usual.most_rewrites),
        verifies: verifies.unwrap_or(usual.verifies),
        passes: usual.passes,
    })
}

/// The seed that replaces the cost model's choice of each kernel's schedule.
pub(crate) fn schedule_seed() -> Result<Option<u64>> {
    read("FERROX_RANDOM_SCHEDULES", "a whole number", |text| text.parse().ok())
}

/// `None` if the variable is unset or empty.
fn read<T>(name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    parsed(name, env::var_os(name), expected, parse)
}

fn parsed<T>(
    name: &str,
    setting: Option<OsString>,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    let Some(setting) = setting.filter(|setting| !setting.is_empty()) else { return Ok(None) };
    let value = parse(setting.to_string_lossy().trim());
    value.map(Some).ok_or_else(|| Error::invalid(format!("{name} is {setting:?}, but must be {expected}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_a_size_or_a_share() {
        let of_1000 = |text| MemoryLimit::parse(text).map(|limit| limit.bytes_of(1000));
        let sizes = [("4096", 4096), ("1.5 GiB", 3 << 29), ("500mb", 500_000_000), ("2G", 2_000_000_000), ("25%", 250)];
        sizes.into_iter().for_each(|(text, bytes)| assert_eq!(of_1000(text), Some(bytes), "{text}"));
        for text in ["0", "0.5", "-1", "101%", "0%", "nan%", "lots", "8 GiB more"] {
            assert_eq!(of_1000(text), None, "{text}");
        }
    }
}
