//! StableHLO text, through the reader and the compiler.

#![no_main]

use ferrox_device_model::Target;

libfuzzer_sys::fuzz_target!(|source: &str| {
    ferrox_fuzz::exercise(source.as_bytes(), &Target::h100());
});
