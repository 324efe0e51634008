//! `ferrox inspect`.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use ferrox::unstable;
use ferrox_compiler::PASSES;
use ferrox_device_model::{Architecture, Target};
use ferrox_ir::{PartitionSpec, Partitioning, Space, TensorType};
use ferrox_program::saved::Saved;
use ferrox_program::{AllocationKind, Program};
use itertools::Itertools;

use crate::program::{self, ProgramFile};
use crate::{loops, note, traffic};

/// The stage before the first pass.
const INPUT: &str = "input";

/// Print a program's thunks, or its IR, PTX or memory plan
#[derive(clap::Args)]
pub struct Inspect {
    #[command(flatten)]
    program: ProgramFile,
    /// Print the IR as it was read, or as this pass leaves it
    #[arg(long, value_name = "PASS", group = "view", value_parser = stages())]
    ir: Option<String>,
    /// Print each kernel's PTX
    #[arg(long, group = "view")]
    ptx: bool,
    /// Print each allocation, and the thunks that use each part of it
    #[arg(long, group = "view")]
    memory: bool,
    /// Compile for this GPU, such as sm_90 or H100 [default: a saved program's device, or else this machine's]
    #[arg(long, value_name = "GPU")]
    target: Option<String>,
}

fn stages() -> PossibleValuesParser {
    PossibleValuesParser::new([INPUT].into_iter().chain(PASSES.iter().map(|pass| pass.name)))
}

impl Inspect {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let text = unstable::with_large_stack(|| Ok(self.text()))??;
        Ok(out.write_all(text.as_bytes())?)
    }

    fn text(&self) -> Result<String> {
        let (source, saved) = self.program.read()?;
        if let Some(pass) = &self.ir {
            let mut module = unstable::read(&source, &self.program.name())?;
            if pass != INPUT {
                let options = unstable::compiler_options()?.ending_with(pass).context("there is no such pass")?;
                module.main = ferrox_compiler::optimise(&module.main, &self.target(saved.as_ref())?, &options)?;
            }
            return Ok(format!("{module}\n"));
        }
        let program = match saved {
            Some(Saved { compiled: Some((program, _)), .. }) if self.target.is_none() => program,
            _ => {
                if saved.is_some() && self.target.is_none() {
                    note("another release saved this program, so it is shown as this one compiles it");
                }
                unstable::build(&source, &self.program.name(), &self.target(saved.as_ref())?)?
            }
        };
        match (self.ptx, self.memory) {
            (true, _) => ptx(&program),
            (_, true) => Ok(memory_plan(&program)),
            _ => {
                let stored: String =
                    program.stored_scores().chain(program.slow_grids()).map(|line| line + "\n").collect();
                Ok(thunk_tree(&program) + &shares(&program) + &loops::describe(&program) + &stored)
            }
        }
    }

    fn target(&self, saved: Option<&Saved>) -> Result<Target> {
        Ok(match (&self.target, saved) {
            (Some(gpu), _) => unstable::named_target(gpu)?,
            (None, None) => unstable::target(&program::device()?).clone(),
            (None, Some(Saved { compiled: Some((program, _)), .. })) => {
                program.target.clone().with_configured_op_profiles()?
            }
            (None, Some(Saved { architecture: Architecture::Cpu, .. })) => Target::cpu(),
            (None, Some(Saved { architecture: Architecture::Gpu(capability), device, .. })) => {
                unstable::named_target(device).or_else(|_| unstable::named_target(&capability.to_string()))?
            }
        })
    }
}

fn thunk_tree(program: &Program) -> String {
    let Program { name, target, parameters, results, .. } = program;
    let (parameters, results) = (parameters.iter().format(", "), results.iter().map(|result| &result.ty).format(", "));
    format!("{name}({parameters}) -> ({results}), for {}\n{program}", target.architecture.label(&target.name))
}

/// How a program for several devices shares its arrays out, and where it could not.
fn shares(program: &Program) -> String {
    let Some(Partitioning { devices, parameters, results, gathered, .. }) = &program.partitioning else {
        return String::new();
    };
    let line = |role: &str, (index, (part, spec)): (usize, (&TensorType, &PartitionSpec))| match spec.parts() {
        parts if parts.iter().all(|&count| count == 1) => format!("  {role} {index}: {part}, replicated\n"),
        parts => format!("  {role} {index}: {} in {} parts of {part}\n", spec.whole(part), parts.iter().format("x")),
    };
    let parameters = program.parameters.iter().zip(parameters).enumerate().map(|array| line("parameter", array));
    let results =
        program.results.iter().map(|result| &result.ty).zip(results).enumerate().map(|array| line("result", array));
    let gathered = gathered.iter().map(|op| format!("  gathered for {op}\n"));
    let lines = parameters.chain(results).chain(gathered).format("");
    let (total, temporaries) = device_bytes(program);
    let memory = format!("each device holds {total} bytes, of which {temporaries} are temporaries");
    format!("partitioned over {devices} devices\n{lines}{memory}\n{}", traffic::describe(program))
}

fn ptx(program: &Program) -> Result<String> {
    ensure!(program.target.compiles_to_ptx(), "a program for the CPU has no PTX; name a GPU, as in --target sm_90");
    let modules = program.kernels.iter().enumerate().filter_map(|(index, kernel)| {
        let (threads, bytes, ptx) = (kernel.ir.threads, kernel.ir.shared_bytes(), kernel.ptx.as_ref()?);
        Some(format!("// kernel {index}\n// {threads} threads, {bytes} bytes of shared memory\n{ptx}"))
    });
    Ok(modules.format("\n").to_string())
}

fn memory_plan(program: &Program) -> String {
    let mut users = vec![BTreeMap::<_, Vec<_>>::new(); program.allocations.len()];
    program.root.for_all(&mut |thunk| {
        for slice in thunk.slices() {
            if let Some(parts) = users.get_mut(slice.allocation) {
                parts.entry((slice.offset, slice.bytes)).or_default().push(thunk.info.id);
            }
        }
    });
    let mut text = String::new();
    for (index, (allocation, parts)) in program.allocations.iter().zip(users).enumerate() {
        let returned = program.results.iter().positions(|result| result.allocation == index);
        let holds = program.parameters.get(index).map(|ty| format!(", {ty}")).into_iter();
        let holds =
            holds.chain(returned.map(|result| format!(", returned as {result}, {}", program.results[result].ty)));
        text += &format!("a{index}: {allocation}{}\n", holds.format(""));
        for ((offset, bytes), thunks) in parts {
            let thunks = thunks.iter().dedup().map(|id| format!("{id:03}")).join(" ");
            text += &format!("  +{offset:<10} {bytes:>10} bytes  thunks {thunks}\n");
        }
    }
    let (total, temporaries) = device_bytes(program);
    text + &format!("total: {total} bytes, of which {temporaries} are temporaries\n")
}

/// All that an execution holds in the device's memory, and the part of that which is temporaries.
fn device_bytes(program: &Program) -> (usize, usize) {
    let total = |wanted: fn(&AllocationKind) -> bool| {
        let allocations = program.allocations.iter().filter(|own| own.space == Space::Device && wanted(&own.kind));
        allocations.map(|allocation| allocation.bytes).fold(0, usize::saturating_add)
    };
    (total(|_| true), total(|kind| matches!(kind, AllocationKind::Arena)))
}
