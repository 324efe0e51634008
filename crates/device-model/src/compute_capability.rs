//! NVIDIA's compute capabilities, and what a kernel may ask of each.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Capability {
    pub major: u32,
    pub minor: u32,
}

impl Capability {
    pub const OLDEST: Self = Self { major: 7, minor: 5 };
    pub const MOST_THREADS: u32 = 1024;
    pub const MOST_BLOCKS: u32 = i32::MAX as u32;
    /// Of 64 bits each.
    pub const MOST_ARGUMENTS: usize = 32764 / 8;
    /// More than this must be asked for at launch.
    pub const MOST_STATIC_SHARED_BYTES: usize = 48 << 10;

    /// The most shared memory that each block can have, if `residents` of them are to fit in a multiprocessor.
    ///
    /// A card that is not listed is given the least of any since Ampere.
    pub fn shared_bytes_per_block(self, residents: usize) -> usize {
        let in_processor: usize = match (self.major, self.minor) {
            (..8, _) => 64 << 10,
            (8, 0 | 7) => 164 << 10,
            (9, 0) | (10, 0 | 1 | 3) | (11, 0) => 228 << 10,
            _ => 100 << 10,
        };
        let kept_by_driver = if self.major >= 8 { 1 << 10 } else { 0 };
        (in_processor / residents).saturating_sub(kept_by_driver)
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}{}", self.major, self.minor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_has_the_shared_memory_that_nvidia_lists() {
        let kibibytes = |sm: u32| Capability { major: sm / 10, minor: sm % 10 }.shared_bytes_per_block(1) >> 10;
        assert_eq!([75, 80, 86, 89, 90, 100, 120].map(kibibytes), [64, 163, 99, 99, 227, 227, 99]);
        assert_eq!([95, 107, 130].map(kibibytes), [99; 3]);
    }
}
