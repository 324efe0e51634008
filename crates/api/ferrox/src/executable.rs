//! Compiles a program for a device into an [`Executable`], and runs it on buffers.

use std::sync::Arc;
use std::{fmt, thread};

use ferrox_device_model::Target;
use ferrox_ir::Module;
use ferrox_program::Program;
use ferrox_runtime::LoadedProgram;

use crate::cache::find_or_build;
use crate::dump::Dump;
use crate::error::{catch_panic, guarded, refuse_forked_child};
use crate::saved::stablehlo_of;
use crate::{Buffer, Device, Error, ErrorKind, Result, Shape, settings};

/// The reader and the passes recurse into nested regions. Only the pages that they touch are ever committed.
const COMPILER_STACK_BYTES: usize = 256 << 20;

/// What messages call a program that came from no file.
pub const ORIGIN: &str = "program";

/// A compiled program, loaded on a device.
#[derive(Clone)]
pub struct Executable(pub(crate) Arc<Compiled>);

pub(crate) struct Compiled {
    pub loaded: LoadedProgram,
    pub source: Box<[u8]>,
    parameters: Vec<Shape>,
    results: Vec<Shape>,
}

impl Executable {
    pub(crate) fn compile(device: &Device, program: &[u8], origin: &str) -> Result<Self> {
        with_large_stack(|| {
            let source = stablehlo_of(program)?;
            Self::new(device, find_or_build(&source, origin, device.inner.target())?, source.into())
        })
    }

    pub(crate) fn new(device: &Device, program: Arc<Program>, source: Box<[u8]>) -> Result<Self> {
        Ok(Self(Arc::new(Compiled {
            parameters: program.parameters.iter().cloned().map(Shape).collect(),
            results: program.results.iter().map(|result| Shape(result.ty.clone())).collect(),
            loaded: tracing::info_span!("load").in_scope(|| guarded(|| device.inner.load(program)))?,
            source,
        })))
    }

    /// The name of the program's module.
    pub fn name(&self) -> &str {
        &self.0.loaded.program().name
    }

    /// What the program takes.
    pub fn parameters(&self) -> &[Shape] {
        &self.0.parameters
    }

    /// What the program returns.
    pub fn results(&self) -> &[Shape] {
        &self.0.results
    }

    /// Starts the program, and returns its results without waiting for them.
    ///
    /// Where the program marks a parameter as donated, a result reuses the argument's memory if no clone of the
    /// argument is left. Otherwise the program works on a copy.
    pub fn execute(&self, arguments: impl IntoIterator<Item = Buffer>) -> Result<Vec<Buffer>> {
        let mut arguments = arguments.into_iter().map(|argument| argument.0).collect();
        let execution = guarded(|| self.0.loaded.execute(&mut arguments, None))?;
        Ok(execution.results.into_iter().map(Buffer).collect())
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executable({})", self.name())
    }
}

/// Reads and compiles `source`, which needs a [large stack](with_large_stack).
pub fn build(source: &[u8], origin: &str, target: &Target) -> Result<Program> {
    let (options, mut dump) = (settings::compiler_options()?, Dump::from_environment()?);
    dump.as_ref().map(|dump| dump.input(source)).transpose()?;
    let module = tracing::info_span!("read").in_scope(|| read(source, origin))?;
    dump.as_ref().map(|dump| dump.module(&module)).transpose()?;
    let target = &Target { schedule_seed: settings::schedule_seed()?, ..target.clone() };
    let mut dumped = Ok(());
    let program = ferrox_compiler::compile_with(&module, target, &options, |stage| {
        if let (Some(dump), Ok(())) = (&mut dump, &dumped) {
            dumped = dump.stage(&stage);
        }
    });
    dumped?;
    let program = program.map_err(Error::from_compiler)?;
    dump.as_ref().map(|dump| dump.program(&program)).transpose()?;
    Ok(program)
}

/// The program that each device runs. `origin` names the source's file in messages and locations.
pub fn read(source: &[u8], origin: &str) -> Result<Module> {
    let module = ferrox_stablehlo::read(source, origin).map_err(Error::from_reader)?;
    ferrox_partition::partition(module)
        .map(Module::on_stored_arrays)
        .map_err(|error| Error::new(ErrorKind::Unsupported, format!("{origin}: {error}")))
}

/// Runs `work` on a thread of its own, because the caller's stack may be small.
pub fn with_large_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    refuse_forked_child()?;
    catch_panic(|| {
        thread::scope(|scope| {
            let builder = thread::Builder::new().name("ferrox-compile".into()).stack_size(COMPILER_STACK_BYTES);
            let worker = builder.spawn_scoped(scope, work).map_err(|error| {
                Error::new(ErrorKind::OutOfMemory, format!("cannot start the compiler's thread: {error}"))
            })?;
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}
