//! Looks compiled programs up in the cache on disk, and stores those that it had to compile. Their kernels' machine
//! code is cached separately.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrox_cache::Key;
use ferrox_device_model::Target;
use ferrox_program::{AllocationKind, Program, saved};

use crate::executable::build;
use crate::saved::BUILD;
use crate::{Result, settings};

/// A program that compiles sooner, as those of op-by-op code do, is not worth a file.
const LEAST_TIME_SAVED: Duration = Duration::from_millis(10);
/// Encoding makes several copies of a program's constants.
const MOST_CONSTANT_BYTES: usize = 32 << 20;

/// What [`build`] gives, from the cache if it is there.
pub(crate) fn find_or_build(source: &[u8], origin: &str, target: &Target) -> Result<Arc<Program>> {
    let is_usual = settings::dump_folder().is_none()
        && settings::compiler_options()?.are_usual()
        && settings::schedule_seed()?.is_none();
    let Some(store) = ferrox_cache::current().filter(|_| is_usual) else {
        return build(source, origin, target).map(Arc::new);
    };
    let search = tracing::info_span!("search the cache").entered();
    let key = key(source, origin, target);
    if let Some((program, _)) = store.get(key).and_then(|entry| saved::decode(&entry, BUILD).ok()?.compiled) {
        return Ok(Arc::new(Program { target: target.clone(), ..program }));
    }
    search.exit();

    let start = Instant::now();
    let program = Arc::new(build(source, origin, target)?);
    let constants = program.allocations.iter().filter(|whole| matches!(whole.kind, AllocationKind::Constants(_)));
    if start.elapsed() >= LEAST_TIME_SAVED && constants.map(|whole| whole.bytes).sum::<usize>() <= MOST_CONSTANT_BYTES {
        let program = program.clone();
        ferrox_cache::write_later(move |store| store.put(key, &saved::encode(&program, &[], b"", BUILD)));
    }
    Ok(program)
}

/// Source locations count, and so does `origin`, because thunks carry them into profiles.
fn key(source: &[u8], origin: &str, target: &Target) -> Key {
    let (device, costs) = (format!("{target:?}"), bytemuck::cast_slice(target.op_costs.all()));
    Key::of(&[b"program", BUILD.as_bytes(), device.as_bytes(), costs, origin.as_bytes(), source])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_covers_all_that_the_compiler_reads() {
        let h100 = Target::h100;
        let usual = key(b"source", "origin", &h100());
        assert_eq!(usual, key(b"source", "origin", &h100()));
        assert!(usual != key(b"other", "origin", &h100()) && usual != key(b"source", "other", &h100()));
        for target in [
            Target { processors: 114, ..h100() },
            Target { libraries: Default::default(), ..h100() },
            Target { op_costs: Default::default(), ..h100() },
        ] {
            assert_ne!(usual, key(b"source", "origin", &target));
        }
    }
}
