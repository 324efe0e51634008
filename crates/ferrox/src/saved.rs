//! Saving programs, and loading them.

use std::borrow::Cow;

use ferrox_ir::Library;
use ferrox_program::saved::{self, LoadError, Saved};
use ferrox_program::{Program, ThunkKind};
use ferrox_target::Target;

use crate::error::guarded;
use crate::executable::{ORIGIN, build, with_large_stack};
use crate::{Device, Error, ErrorKind, Executable, Result};

/// Compiles a program for a GPU that need not be present, and gives it as [`Executable::save`] would.
///
/// `gpu` is a compute capability such as `sm_90`, or a card's name such as `H100`. `program` is what
/// [`Device::compile`] takes. The result holds PTX, which the driver assembles when it is loaded.
pub fn compile_for(gpu: &str, program: impl AsRef<[u8]>) -> Result<Vec<u8>> {
    compile_for_target(&named_target(gpu)?, program.as_ref(), ORIGIN)
}

impl Executable {
    /// The program as bytes, which [`Device::load`] takes in this release and in every later one.
    pub fn save(&self) -> Result<Vec<u8>> {
        let cubins = guarded(|| self.0.loaded.cubins())?;
        with_large_stack(|| Ok(saved::encode(self.0.loaded.program(), &cubins, &self.0.source)))
    }
}

impl Device {
    /// Loads a saved program without compiling it. One that another release saved is compiled again, from the
    /// StableHLO that it holds.
    ///
    /// A saved program is code, and can do all that code can: load only what you trust.
    ///
    /// This fails if the bytes are truncated, corrupt or of a newer format, if they were compiled for another kind
    /// of device or another compute capability, or if they call a library that is not installed.
    pub fn load(&self, saved: impl AsRef<[u8]>) -> Result<Executable> {
        load(self, saved.as_ref(), |_| true)
    }
}

/// Like [`Device::load`], but compiles again for a card or a set of libraries that differs at all.
pub fn load_or_retarget(device: &Device, bytes: &[u8]) -> Result<Executable> {
    load(device, bytes, |target| target == device.inner.target())
}

fn load(device: &Device, bytes: &[u8], accepts: impl Fn(&Target) -> bool + Sync) -> Result<Executable> {
    const ADVICE: &str = "`ferrox compile` can compile it again for this device";
    with_large_stack(|| {
        let (saved, present) = (decode(bytes)?, device.inner.target());
        if saved.architecture != present.architecture {
            let [wanted, present] = [(&*saved.device, saved.architecture), (device.name(), present.architecture)]
                .map(|(name, architecture)| architecture.label(name));
            return Err(Error::invalid(format!("the saved program is for {wanted}, not for {present}; {ADVICE}")));
        }
        let Some((program, cubins)) = saved.compiled.filter(|(program, _)| accepts(&program.target)) else {
            return Executable::compile(device, &saved.source, ORIGIN);
        };
        if let Some(library) = missing_library(&program, present) {
            let name = ferrox_cuda::library_name(library);
            let message = format!(
                "the saved program needs the library {name}, which is missing; `ferrox devices` says how to install \
                 it, and {ADVICE}"
            );
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        device.inner.adopt(&program, &cubins);
        Executable::new(device, program, saved.source.into())
    })
}

fn missing_library(program: &Program, target: &Target) -> Option<Library> {
    let mut needed = Vec::new();
    program.root.for_all(&mut |thunk| match &thunk.kind {
        ThunkKind::Gemm { .. } => needed.push(Library::Gemm),
        ThunkKind::Routine { routine, .. } => needed.push(routine.library()),
        _ => {}
    });
    needed.into_iter().find(|&library| !target.libraries.contains(library))
}

/// Like [`compile_for`]. `origin` names the program's file in messages.
pub fn compile_for_target(target: &Target, program: &[u8], origin: &str) -> Result<Vec<u8>> {
    with_large_stack(|| {
        let source = stablehlo_of(program)?;
        Ok(saved::encode(&build(&source, origin, target)?, &[], &source))
    })
}

/// The GPU of that name, or an error that lists the names.
pub fn named_target(gpu: &str) -> Result<Target> {
    Target::named(gpu).ok_or_else(|| {
        let names = Target::names().collect::<Vec<_>>().join(", ");
        Error::invalid(format!("{gpu:?} is no GPU that Ferrox knows; these are: {names}"))
    })
}

/// `program` itself, or the source inside it if it is a saved one.
pub fn stablehlo_of(program: &[u8]) -> Result<Cow<'_, [u8]>> {
    Ok(if saved::is_saved(program) { decode(program)?.source.into() } else { program.into() })
}

fn decode(bytes: &[u8]) -> Result<Saved> {
    saved::decode(bytes).map_err(|error| {
        let kind =
            if matches!(error, LoadError::Newer(_)) { ErrorKind::Unsupported } else { ErrorKind::InvalidArgument };
        Error::new(kind, error.to_string())
    })
}
