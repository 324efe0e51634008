//! `ferrox profile`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use ferrox::unstable::{Profile, Profiler};
use ferrox::{Buffer, Executable, GemmCall};
use itertools::Itertools;

use crate::files;
use crate::inputs::Inputs;
use crate::program::ProgramFile;

/// The first run pays for cold caches and for loading, and any one may be interrupted.
const RUNS: usize = 3;

/// Time each kernel and library call of a program
#[derive(clap::Args)]
pub struct ProfileCommand {
    #[command(flatten)]
    program: ProgramFile,
    #[command(flatten)]
    inputs: Inputs,
    /// How many of the slowest rows to print
    #[arg(long, value_name = "N", default_value_t = 40)]
    rows: u16,
    /// Write a trace that opens in Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Write a page with the timeline and memory over time
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also list the library matrix products of one execution, in order
    #[arg(long)]
    api_trace: bool,
}

impl ProfileCommand {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let (device, executable) = self.program.open()?;
        let arguments = self.inputs.upload(&device, &executable)?;
        let execute = || execute(&executable, &arguments);
        let profile = fastest_profile(execute)?;
        self.trace.map(|path| files::write(&path, profile.trace().as_bytes())).transpose()?;
        self.html.map(|path| files::write(&path, profile.page().as_bytes())).transpose()?;
        write!(out, "{profile:.*}", self.rows.into())?;

        let times = (0..RUNS).map(|_| {
            let (outcome, time) = ferrox::device_time(execute);
            outcome.map(|()| time.total())
        });
        let least = times.process_results(|times| times.min())?.unwrap_or_default();
        writeln!(out, "device time without the profiler: {least:.1?}")?;
        if self.api_trace {
            let (outcome, calls) = device.api_trace(execute)?;
            outcome?;
            print_calls(&calls, out)?;
        }
        Ok(())
    }
}

fn execute(executable: &Executable, arguments: &[Buffer]) -> ferrox::Result<()> {
    executable.execute(arguments.iter().cloned())?.iter().try_for_each(|result| result.ready().wait())
}

fn fastest_profile(execute: impl Fn() -> ferrox::Result<()>) -> Result<Profile> {
    let profiler = Profiler::start();
    (0..RUNS).try_for_each(|_| execute())?;
    let profiles = profiler.finish().into_iter().map(Profile::new);
    profiles.min_by(|a, b| a.seconds().total_cmp(&b.seconds())).context("the program failed")
}

fn print_calls(calls: &[GemmCall], out: &mut dyn Write) -> Result<()> {
    writeln!(out, "matmuls: {}", calls.len())?;
    for (count, call) in calls.iter().dedup_with_count() {
        let GemmCall { kind, lhs, rhs, result, .. } = call;
        let [lhs_note, rhs_note] =
            [call.transpose_lhs, call.transpose_rhs].map(|is| if is { " transposed" } else { "" });
        writeln!(out, "{count:>6} x {kind} {lhs}{lhs_note} by {rhs}{rhs_note} into {result}")?;
    }
    Ok(())
}
