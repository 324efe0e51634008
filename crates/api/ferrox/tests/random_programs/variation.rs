//! Ways to compile a program that must not change its results.

use ferrox_compiler::{CompileError, Options, PASSES, Pass, compile_with};
use ferrox_device_model::Target;
use ferrox_ir::{Format, Formats, Graph, Module, Node, Op, Space, Values, rewrite_graph};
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
    /// Random arguments, results and values are placed in the host's memory.
    Placements,
}

impl Variation {
    /// The program, and the graph that the last pass left.
    pub fn compile(self, module: &Module, target: &Target, seed: u64) -> Result<(Program, Graph), CompileError> {
        let (mut random, mut options) =
            (SmallRng::seed_from_u64(seed), Options { verifies: true, ..Options::default() });
        let (mut target, mut module) = (target.clone(), module.clone());
        match self {
            Self::None => {}
            Self::Schedules => target.schedule_seed = Some(seed),
            Self::Rewrites if seed.is_multiple_of(2) => {
                let skipped = PASSES.iter().filter(|pass| pass.is_optional && random.random_bool(0.5));
                options.skipped_passes = skipped.map(|pass| pass.name).collect();
            }
            Self::Rewrites => {
                let mut rewrites = 0;
                compile_with(&module, &target, &options, |stage| rewrites += stage.rewrites.len())?;
                options.most_rewrites = random.random_range(0..=rewrites);
            }
            Self::Placements => {
                let mut formats =
                    |count| (0..count).map(|_| Format { space: any_space(&mut random), ..Format::default() }).collect();
                let (parameters, results) = (module.main.parameters().len(), module.main.results().len());
                module.formats = Formats { parameters: formats(parameters), results: formats(results) };
                module.main = with_placements(&module.main, &mut random);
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
        let program = compile_with(&module, &target, &options, |stage| {
            if stage.pass == last {
                graph = Some(stage.graph.clone());
            }
        })?;
        Ok((program, graph.unwrap()))
    }
}

fn any_space(random: &mut SmallRng) -> Space {
    if random.random_bool(0.6) { Space::Host } else { Space::Device }
}

/// A mark that an array is on the host already may be wrong, which must cost no more than a copy.
fn with_placements(graph: &Graph, random: &mut SmallRng) -> Graph {
    rewrite_graph(graph, |b, node, operands| {
        let op = node.op.with_bodies(|body| with_placements(body, random));
        let mut operands = Values::from_slice(operands);
        for operand in &mut operands {
            if b.ty(*operand).bytes() > 0 && random.random_bool(0.3) {
                *operand = b.op(Op::Place { space: any_space(random), is_there: random.random_bool(0.1) }, &[*operand]);
            }
        }
        b.push(op, &operands)
    })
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
