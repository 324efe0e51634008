//! `ferrox check`: finds the pass, and the rewrite within it, that changes a program's results.

mod difference;

use std::io::Write;

use anyhow::{Context, Result, bail};
use ferrox::unstable;
use ferrox_compiler::{Options, Rewrite};
use ferrox_device_model::Target;
use ferrox_ir::{Graph, Literal, Module};
use itertools::Itertools;

use self::difference::{Difference, default_tolerance};
use crate::inputs::Inputs;
use crate::program::{self, ProgramFile};
use crate::run::download;

/// Interpret a program after every pass, and name the first pass that changes its results
#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    program: ProgramFile,
    #[command(flatten)]
    inputs: Inputs,
    /// Check the passes for this GPU, such as sm_90 or H100, and run no kernel [default: this machine's device]
    #[arg(long, value_name = "GPU")]
    target: Option<String>,
    /// How far floats may differ, as a share of their array's largest [default: by the program's narrowest float]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    tolerance: Option<f64>,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| *share >= 0.0).ok_or("it must be a number that is not negative, such as 1e-4")
}

/// What a pass left.
struct Step {
    pass: &'static str,
    graph: Graph,
    earlier_rewrites: usize,
    rewrites: Vec<Rewrite>,
}

/// A program with its arguments, and the way in which it is compiled.
struct Subject<'a> {
    module: &'a Module,
    arguments: &'a [Literal],
    target: &'a Target,
    options: &'a Options,
    tolerance: Option<f64>,
}

impl Check {
    pub fn run(self, out: &mut (dyn Write + Send)) -> Result<()> {
        self.run_with(&unstable::compiler_options()?, out)
    }

    fn run_with(&self, options: &Options, out: &mut (dyn Write + Send)) -> Result<()> {
        let faults = unstable::with_large_stack(|| Ok(self.faults(options, out)))??;
        match faults.first() {
            Some(fault) => bail!("the results first change in {fault}"),
            None => Ok(writeln!(out, "no result changes")?),
        }
    }

    /// Prints a line for each stage, and returns a description of each that changes a result.
    fn faults(&self, options: &Options, out: &mut dyn Write) -> Result<Vec<String>> {
        let (source, name) = (self.program.read()?.0, self.program.name());
        let module = unstable::read(&source, &name)?;
        let arguments = self.inputs.read(&module.main.types(module.main.parameters()))?;
        let (target, device) = match &self.target {
            Some(gpu) => (unstable::named_target(gpu)?, None),
            None => program::device().map(|device| (unstable::target(&device).clone(), Some(device)))?,
        };
        let subject =
            Subject { module: &module, arguments: &arguments, target: &target, options, tolerance: self.tolerance };

        let steps = subject.steps()?;
        let (mut graph, mut results) = (&module.main, subject.interpret(&module.main)?);
        let mut faults = Vec::new();
        for step in &steps {
            let mut difference = None;
            if step.graph != *graph {
                let next = subject.interpret(&step.graph).with_context(|| format!("after {}", step.pass))?;
                let tolerance = subject.tolerance(&[graph, &step.graph], false);
                difference = Difference::between(&results, &next, tolerance);
                if difference.is_some() {
                    faults.push(subject.blame(step, &results, tolerance)?);
                }
                (graph, results) = (&step.graph, next);
            }
            let detail = match options.skipped_passes.contains(&step.pass) {
                true => "switched off".into(),
                false => format!("{:>6} rewrites", step.rewrites.len()),
            };
            report(out, step.pass, &detail, difference)?;
        }

        if module.partitioning.is_some() || module.main.has_effects() {
            writeln!(out, "{:<17}not run: only JAX runs a program with several devices or callbacks", "device")?;
        } else if let Some(device) = device {
            let executable = unstable::compile(&device, &source, &name)?;
            let upload = |(shape, argument): (_, &Literal)| device.upload_bytes(shape, argument.bytes());
            let buffers: Vec<_> = executable.parameters().iter().zip(&arguments).map(upload).try_collect()?;
            let actual: Vec<_> = executable.execute(buffers)?.iter().map(download).try_collect()?;
            let difference =
                Difference::between(&results, &actual, subject.tolerance(&[graph], target.has_tensor_cores()));
            faults.extend(difference.as_ref().map(|_| "the kernels, the library calls or the memory plan".into()));
            report(out, "device", "", difference)?;
        }
        Ok(faults)
    }
}

fn report(out: &mut dyn Write, stage: &str, detail: &str, difference: Option<Difference>) -> Result<()> {
    let outcome = difference.map_or("same".into(), |difference| format!("DIFFERS: {difference}"));
    Ok(writeln!(out, "{stage:<17}{detail:<17}{outcome}")?)
}

impl Subject<'_> {
    fn steps(&self) -> Result<Vec<Step>> {
        let mut steps = Vec::new();
        let options = Options { verifies: true, ..self.options.clone() };
        ferrox_compiler::compile_with(self.module, self.target, &options, |stage| {
            let (graph, rewrites) = (stage.graph.clone(), stage.rewrites.to_vec());
            steps.push(Step { pass: stage.pass, graph, earlier_rewrites: stage.earlier_rewrites, rewrites });
        })?;
        Ok(steps)
    }

    /// `decompose` changes the types of complex parameters, but not their bytes.
    fn interpret(&self, graph: &Graph) -> Result<Vec<Literal>> {
        let types = graph.types(graph.parameters());
        let arguments = self.arguments.iter().zip(types).map(|(argument, ty)| argument.reinterpreted(ty));
        Ok(ferrox_interp::evaluate(graph, &arguments.collect_vec())?)
    }

    fn tolerance(&self, graphs: &[&Graph], on_tensor_cores: bool) -> f64 {
        self.tolerance.unwrap_or_else(|| default_tolerance(graphs, on_tensor_cores))
    }

    /// Bisects the rewrites of a pass whose results differ from `expected`.
    fn blame(&self, step: &Step, expected: &[Literal], tolerance: f64) -> Result<String> {
        let options = self.options.clone().ending_with(step.pass).expect("the pass has run");
        let differs_after = |count: usize| -> Result<bool> {
            let options = Options { most_rewrites: step.earlier_rewrites + count, ..options.clone() };
            let graph = ferrox_compiler::optimise(&self.module.main, self.target, &options)?;
            Ok(Difference::between(expected, &self.interpret(&graph)?, tolerance).is_some())
        };
        if differs_after(0)? {
            return Ok(format!("the pass {}, even without its optional rewrites", step.pass));
        }
        let (mut good, mut bad) = (0, step.rewrites.len());
        while bad - good > 1 {
            let middle = good.midpoint(bad);
            *(if differs_after(middle)? { &mut bad } else { &mut good }) = middle;
        }
        Ok(format!("the pass {}, at rewrite {}: {}", step.pass, step.earlier_rewrites + bad, step.rewrites[good]))
    }
}

#[cfg(test)]
mod tests;
