//! The command `ferrox`. It is a library so that the Python package can run it too.

#![forbid(unsafe_code)]

mod files;
mod inputs;
mod program;
mod run;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::Parser;

/// Compiles, runs and examines StableHLO programs.
#[derive(Parser)]
#[command(name = "ferrox", bin_name = "ferrox", version)]
enum Command {
    Run(run::Run),
}

impl Command {
    fn run(self, out: &mut dyn Write) -> anyhow::Result<()> {
        match self {
            Self::Run(command) => command.run(out),
        }
    }
}

/// Runs the command line `arguments`, whose first is the program's name, and returns the exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let command = match Command::try_parse_from(arguments) {
        Ok(command) => command,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let mut out = io::stdout();
    match ferrox::unstable::catch_panic(|| command.run(&mut out).and_then(|()| Ok(out.flush()?))) {
        Ok(()) => 0,
        // The reader, such as `head`, has seen all that it wants.
        Err(error) if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) => 0,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error:#}");
            1
        }
    }
}
