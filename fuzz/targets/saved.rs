//! Saved programs, through the loader and the checks that precede execution.
//!
//! Only the build that wrote a payload decodes it, so the seeds are StableHLO, which the mutator compiles and saves.

#![no_main]

use ferrox_device_model::Target;
use ferrox_program::saved;
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};

const BUILD: &str = "fuzz";

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let file = match ferrox_fuzz::read(&data[..size]).and_then(|module| ferrox_fuzz::compile(&module, &Target::cpu())) {
        Some(program) => saved::encode(&program, &[], b"", BUILD),
        None => {
            let size = fuzzer_mutate(data, size, max_size);
            match data[..size].get(saved::HEADER_BYTES..) {
                // Most changes get a new header, or none would pass the checksum.
                Some(envelope) if saved::is_saved(data) && !seed.is_multiple_of(32) => saved::seal(envelope),
                _ => return size,
            }
        }
    };
    let size = file.len().min(max_size);
    data[..size].copy_from_slice(&file[..size]);
    size
});

fuzz_target!(|file: &[u8]| {
    if let Ok(saved::Saved { compiled: Some((program, _)), .. }) = saved::decode(file, BUILD) {
        let _ = (program.to_string(), program.check());
    }
});
