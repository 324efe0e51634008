//! Reads the environment variables that configure a client's devices and its compiler.

use std::env;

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
    Ok(read("FERROX_MEMORY_LIMIT", expected, MemoryLimit::parse)?.unwrap_or(MemoryLimit::NONE))
}

pub(crate) fn logical_devices() -> Result<Option<usize>> {
    let parse = |text: &str| text.parse().ok().filter(|count| (1..=MOST_LOGICAL_DEVICES).contains(count));
    read("FERROX_DEVICE_COUNT", &format!("a number from 1 to {MOST_LOGICAL_DEVICES}"), parse)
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
    let Some(setting) = env::var_os(name).filter(|setting| !setting.is_empty()) else { return Ok(None) };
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
