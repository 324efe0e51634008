//! VHLO bytecode, through the reader and the compiler.

#![no_main]

use ferrox_device_model::Target;

libfuzzer_sys::fuzz_target!(|source: &[u8]| {
    if source.starts_with(b"ML\xefR") {
        ferrox_fuzz::exercise(source, &Target::h100());
    }
});
