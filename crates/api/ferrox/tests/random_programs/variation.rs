//! Ways to compile a program that must not change its results.

use ferrox_compiler::{CompileError, Options, PASSES, compile, compile_with};
use ferrox_device_model::Target;
use ferrox_ir::Module;
use ferrox_program::Program;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

#[derive(Clone, Copy, PartialEq)]
pub enum Variation {
    None,
    /// Random legal schedules, in place of the cost model's.
    Schedules,
    /// Random passes are switched off, or the rewrites stop at a random one.
    Rewrites,
}

impl Variation {
    pub fn compile(self, module: &Module, target: &Target, seed: u64) -> Result<Program, CompileError> {
        let (mut random, mut options) =
            (SmallRng::seed_from_u64(seed), Options { verifies: true, ..Options::default() });
        match self {
            Self::None => {}
            Self::Schedules => return compile(module, &Target { schedule_seed: Some(seed), ..target.clone() }),
            Self::Rewrites if seed.is_multiple_of(2) => {
                let skipped = PASSES.iter().filter(|pass| pass.is_optional && random.random_bool(0.5));
                options.skipped_passes = skipped.map(|pass| pass.name).collect();
            }
            Self::Rewrites => {
                let mut rewrites = 0;
                compile_with(module, target, &options, |stage| rewrites += stage.rewrites.len())?;
                options.most_rewrites = random.random_range(0..=rewrites);
            }
        }
        compile_with(module, target, &options, |_| ())
    }
}
