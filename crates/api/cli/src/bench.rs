//! `ferrox bench`.

use std::io::Write;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::Result;
use ferrox_program::saved;

use crate::files;
use crate::inputs::Inputs;
use crate::program::{self, ProgramFile};

/// A program's graphs are complete after its second run.
const WARM_UP_RUNS: usize = 2;
/// Unless their number is given, the runs of each kind go on for this long, and are at least `FEWEST_RUNS`.
const MEASURING_TIME: Duration = Duration::from_millis(500);
const FEWEST_RUNS: usize = 3;

/// Time a program's compilation, its first run and its later runs
#[derive(clap::Args)]
pub struct Bench {
    #[command(flatten)]
    program: ProgramFile,
    #[command(flatten)]
    inputs: Inputs,
    /// How many runs to time by each clock [default: as many as fit in half a second, and at least 3]
    #[arg(long, value_name = "N")]
    runs: Option<NonZeroUsize>,
}

impl Bench {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        ferrox_cache::turn_off();
        let (bytes, device) = (files::read(&self.program.path)?, program::device()?);
        let start = Instant::now();
        let executable = self.program.open_on(&device, &bytes)?;
        let opening = start.elapsed();
        let arguments = self.inputs.upload(&device, &executable)?;
        arguments.iter().try_for_each(|argument| argument.ready().wait())?;
        let run = || -> Result<Duration> {
            let start = Instant::now();
            executable.execute(arguments.iter().cloned())?.iter().try_for_each(|result| result.ready().wait())?;
            Ok(start.elapsed())
        };
        let run_on_device_clock = || {
            let (outcome, time) = ferrox::device_time(run);
            outcome.map(|_| time.total())
        };

        let first = run()?;
        writeln!(out, "{:<13}{}", "device", device.name())?;
        writeln!(out, "{:<13}{opening:.2?}", if saved::is_saved(&bytes) { "load" } else { "compile" })?;
        writeln!(out, "{:<13}{first:.2?}", "first run")?;
        (0..WARM_UP_RUNS).try_for_each(|_| run().map(drop))?;
        writeln!(out, "{:<13}{}", "wall time", self.summary(run)?)?;
        writeln!(out, "{:<13}{}", "device time", self.summary(run_on_device_clock)?)?;
        Ok(writeln!(out, "{:<13}{} bytes", "peak memory", device.memory_stats().peak_bytes_in_use)?)
    }

    fn summary(&self, run: impl Fn() -> Result<Duration>) -> Result<String> {
        let start = Instant::now();
        let is_enough = |count| match self.runs {
            Some(runs) => count == runs.get(),
            None => count >= FEWEST_RUNS && start.elapsed() >= MEASURING_TIME,
        };
        let mut times = Vec::new();
        while !is_enough(times.len()) {
            times.push(run()?);
        }
        times.sort_unstable();
        let (count, least, median, most) = (times.len(), times[0], times[times.len() / 2], times[times.len() - 1]);
        Ok(format!("{median:.2?} (median of {count}, from {least:.2?} to {most:.2?})"))
    }
}
