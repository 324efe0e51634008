//! Ways to compile a program that must not change its results.

use ferrox_compiler::{CompileError, Options, PASSES, Pass, compile_with};
use ferrox_device_model::Target;
use ferrox_ir::{Graph, Module, Node};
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
    /// Random schedules for a card with so few multiprocessors that each block takes several tiles. The matmuls, which
    /// must be as `select-matmul` leaves them, stay on the tensor cores however small they are.
    Tilings,
}

impl Variation {
    /// The program, and the graph that the last pass left.
    pub fn compile(self, module: &Module, target: &Target, seed: u64) -> Result<(Program, Graph), CompileError> {
        let (mut random, mut options) =
            (SmallRng::seed_from_u64(seed), Options { verifies: true, ..Options::default() });
        let mut target = target.clone();
        match self {
            Self::None => {}
            Self::Schedules => target.schedule_seed = Some(seed),
            Self::Rewrites if seed.is_multiple_of(2) => {
                let skipped = PASSES.iter().filter(|pass| pass.is_optional && random.random_bool(0.5));
                options.skipped_passes = skipped.map(|pass| pass.name).collect();
            }
            Self::Rewrites => {
                let mut rewrites = 0;
                compile_with(module, &target, &options, |stage| rewrites += stage.rewrites.len())?;
                options.most_rewrites = random.random_range(0..=rewrites);
            }
            Self::Tilings => {
                (target.schedule_seed, target.processors) = (Some(seed), 2 + seed as usize % 4);
                // Only `select-matmul` widens the operands that a card's tensor cores do not take.
                if target.has_float8_tensor_cores() || !module.main.any_node(&multiplies_float8) {
                    options.passes = passes_for_selected_matmuls();
                }
            }
        }
        let (last, mut graph) = (options.passes.last().unwrap().name, None);
        let program = compile_with(module, &target, &options, |stage| {
            if stage.pass == last {
                graph = Some(stage.graph.clone());
            }
        })?;
        Ok((program, graph.unwrap()))
    }
}

/// `decompose`, and the passes after `select-matmul`.
pub fn passes_for_selected_matmuls() -> Vec<Pass> {
    let later = PASSES.iter().skip_while(|pass| pass.name != "select-matmul").skip(1);
    PASSES.iter().filter(|pass| pass.name == "decompose").chain(later).copied().collect()
}

fn multiplies_float8(graph: &Graph, node: &Node) -> bool {
    let element = || graph.ty(node.operands[0]).element;
    node.op.is_matmul() && element().is_float() && element().bytes() == 1
}
