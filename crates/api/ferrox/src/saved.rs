//! Saves a compiled program as bytes and loads it again, and compiles ahead of time for a GPU that is not present.

use std::borrow::Cow;

use ferrox_device_model::Target;
use ferrox_ir::Callee;
use ferrox_program::Program;
use ferrox_program::saved::{self, LoadError, Saved};

use crate::error::guarded;
use crate::executable::{ORIGIN, build, with_large_stack};
use crate::unstable::for_one_device;
use crate::{Device, Error, ErrorKind, Executable, Result};

/// The release, with a fingerprint of all its source. A compiled program holds types from many crates, whose variants
/// are stored by position, so only the build that wrote one may decode it.
pub const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("BUILD_FINGERPRINT"));

const ADVICE: &str = "`ferrox compile` can compile it again for this device";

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
        with_large_stack(|| Ok(saved::encode(self.0.loaded.program(), &cubins, &self.0.source, BUILD)))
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
        load(self, saved.as_ref(), |_| true).and_then(for_one_device)
    }
}

/// Like [`Device::load`], but compiles again for a card or a set of libraries that differs at all.
pub fn load_or_retarget(device: &Device, bytes: &[u8]) -> Result<Executable> {
    let present = device.inner.target();
    load(device, bytes, |target| target.name == present.name && target.libraries == present.libraries)
}

fn load(device: &Device, bytes: &[u8], accepts: impl Fn(&Target) -> bool + Sync) -> Result<Executable> {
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
        require_libraries(&program, present)?;
        device.inner.adopt(&program, &cubins);
        Executable::new(device, program.into(), saved.source.into())
    })
}

fn require_libraries(program: &Program, target: &Target) -> Result<()> {
    let mut needed = Vec::new();
    program.root.for_all(&mut |thunk| needed.extend(thunk.kind.callee().and_then(Callee::library)));
    let Some(missing) = needed.into_iter().find(|&library| !target.libraries.contains(library)) else { return Ok(()) };
    let name = ferrox_cuda::library_name(missing);
    let remedy = format!("`ferrox devices` says how to install it, and {ADVICE}");
    Err(Error::new(ErrorKind::Unavailable, format!("the saved program needs {name}, which is missing; {remedy}")))
}

/// Like [`compile_for`]. `origin` names the program's file in messages.
pub fn compile_for_target(target: &Target, program: &[u8], origin: &str) -> Result<Vec<u8>> {
    with_large_stack(|| {
        let source = stablehlo_of(program)?;
        Ok(saved::encode(&build(&source, origin, target)?, &[], &source, BUILD))
    })
}

/// The GPU of that name, or an error that lists the names.
pub fn named_target(gpu: &str) -> Result<Target> {
    let target = Target::named(gpu).ok_or_else(|| {
        let names = Target::names().collect::<Vec<_>>().join(", ");
        Error::invalid(format!("{gpu:?} is no GPU that Ferrox knows; these are: {names}"))
    })?;
    target.with_configured_op_profiles().map_err(|error| Error::invalid(error.to_string()))
}

/// `program` itself, or the source inside it if it is a saved one.
pub fn stablehlo_of(program: &[u8]) -> Result<Cow<'_, [u8]>> {
    Ok(if saved::is_saved(program) { decode(program)?.source.into() } else { program.into() })
}

fn decode(bytes: &[u8]) -> Result<Saved> {
    saved::decode(bytes, BUILD).map_err(|error| {
        let kind =
            if matches!(error, LoadError::Newer(_)) { ErrorKind::Unsupported } else { ErrorKind::InvalidArgument };
        Error::new(kind, error.to_string())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Backend, Client};

    fn elementwise(op: &str) -> Vec<u8> {
        let ty = "tensor<2xf32>";
        format!("func.func @main(%x: {ty}) -> {ty} {{ %y = stablehlo.{op} %x, %x : {ty} return %y : {ty} }}").into()
    }

    fn device(backend: Backend) -> Device {
        Client::with_backend(backend).unwrap().devices()[0].clone()
    }

    fn run(device: &Device, executable: &Executable) -> Vec<f32> {
        executable.execute([device.upload(&[2], &[3f32, 5.0]).unwrap()]).unwrap()[0].to_vec().unwrap()
    }

    #[test]
    fn the_payload_runs_if_its_version_matches_and_otherwise_the_source() {
        for device in [Backend::Cpu, Backend::Sim].map(device) {
            let sum = build(&elementwise("add"), ORIGIN, device.inner.target()).unwrap();
            for (build, expected) in [(BUILD, [6.0, 10.0]), ("another", [9.0, 25.0])] {
                let file = saved::encode(&sum, &[], &elementwise("multiply"), build);
                assert_eq!(run(&device, &device.load(&file).unwrap()), expected);
            }
        }
    }

    #[test]
    fn the_version_covers_every_crate_of_the_project() {
        // Only the project's own packages have no source in the lock file.
        let packages = include_str!(env!("LOCK_FILE")).split("[[package]]").skip(1);
        let own = packages.filter(|package| !package.contains("\nsource = "));
        assert_eq!(own.count().to_string(), env!("FINGERPRINTED_CRATES"));
    }

    #[test]
    fn a_program_for_another_device_is_refused_but_can_be_compiled_again() {
        let (sim, file) = (device(Backend::Sim), compile_for("A100", elementwise("add")).unwrap());
        let error = sim.load(&file).unwrap_err().to_string();
        assert!(error.contains("for NVIDIA A100 (sm_80), not for sim (sm_90)"), "{error}");
        assert_eq!(run(&sim, &sim.compile(&file).unwrap()), [6.0, 10.0]);
        assert_eq!(run(&sim, &sim.load(compile_for("sm_90", &file).unwrap()).unwrap()), [6.0, 10.0]);
    }

    #[test]
    fn a_cached_program_is_compiled_again_only_for_another_card() {
        let (sim, file) = (device(Backend::Sim), compile_for("H200", elementwise("add")).unwrap());
        assert_eq!(sim.load(&file).unwrap().0.loaded.program().target.name, "NVIDIA H200");
        assert_eq!(&load_or_retarget(&sim, &file).unwrap().0.loaded.program().target, sim.inner.target());

        let sum = build(&elementwise("add"), ORIGIN, sim.inner.target()).unwrap();
        assert_eq!(run(&sim, &load_or_retarget(&sim, &saved::encode(&sum, &[], b"", BUILD)).unwrap()), [6.0, 10.0]);
    }

    #[test]
    fn a_missing_library_is_named() {
        let ty = "tensor<2048x2048xf64>";
        let matmul = format!("stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : ({ty}, {ty}) -> {ty}");
        let source = format!("func.func @main(%x: {ty}) -> {ty} {{ %y = {matmul} return %y : {ty} }}");
        let program = build(source.as_bytes(), ORIGIN, &Target::h100()).unwrap();
        let error = require_libraries(&program, &Target { libraries: Default::default(), ..Target::h100() });
        let error = error.unwrap_err();
        assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains("needs cuBLASLt"), "{error}");
    }

    #[test]
    fn a_plan_that_does_not_fit_its_thunks_is_refused() {
        let cpu = device(Backend::Cpu);
        let faults: [fn(&mut Program); 4] = [
            |program| program.kernels.clear(),
            |program| program.results[0].allocation = 99,
            |program| program.root.for_each_slice_mut(&mut |slice| slice.allocation += 99),
            |program| program.root.for_each_slice_mut(&mut |slice| slice.offset = usize::MAX),
        ];
        for fault in faults {
            let mut program = build(&elementwise("add"), ORIGIN, &Target::cpu()).unwrap();
            fault(&mut program);
            let error = cpu.load(saved::encode(&program, &[], b"", BUILD)).unwrap_err();
            assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains("malformed"), "{error}");
        }
    }
}
