//! The command `ferrox`. It is a library so that the Python package can run it too.

#![forbid(unsafe_code)]

mod arrays;
mod bench;
mod cache;
mod check;
mod compile;
mod devices;
mod files;
mod inputs;
mod inspect;
mod loops;
mod profile;
mod profile_ops;
mod program;
mod run;
mod timings;
mod traffic;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};

use clap::Parser;

/// Compiles, runs and examines StableHLO programs. FERROX_DEVICE=auto|cuda|cpu|sim picks the device
#[derive(Parser)]
#[command(name = "ferrox", bin_name = "ferrox", version)]
enum Command {
    Devices(devices::Devices),
    Compile(compile::Compile),
    Run(run::Run),
    Bench(bench::Bench),
    Inspect(inspect::Inspect),
    Check(check::Check),
    Profile(profile::ProfileCommand),
    ProfileOps(profile_ops::ProfileOps),
    Cache(cache::Cache),
}

impl Command {
    fn run(self, out: &mut (dyn Write + Send)) -> anyhow::Result<()> {
        match self {
            Self::Devices(command) => command.run(out),
            Self::Compile(command) => command.run(out),
            Self::Run(command) => command.run(out),
            Self::Bench(command) => command.run(out),
            Self::Inspect(command) => command.run(out),
            Self::Check(command) => command.run(out),
            Self::Profile(command) => command.run(out),
            Self::ProfileOps(command) => command.run(out),
            Self::Cache(command) => command.run(out),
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
    // A panic is reported as an error, so printing it too would be noise.
    if std::env::var_os("RUST_BACKTRACE").is_none() {
        std::panic::set_hook(Box::new(|_| {}));
    }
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

/// Tells the user something that is no part of the output.
fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "note: {text}");
}
