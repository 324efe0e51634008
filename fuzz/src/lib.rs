//! What the fuzz targets share. libFuzzer's panic hook aborts, so a panic that Ferrox would catch is still a finding.

mod extreme;

use std::cell::RefCell;
use std::collections::HashSet;
use std::hash::BuildHasher;

use ferrox_compiler::CompileError;
use ferrox_device_model::Target;
use ferrox_ir::Module;
use ferrox_program::Program;

pub use extreme::extreme_program;

/// Takes a program as far as it is accepted. Each stage may refuse it, but not as a fault of its own.
pub fn exercise(source: &[u8], target: &Target) {
    thread_local! {
        /// Most mutants that are read at all mean what an earlier one did, and compiling is far slower than reading.
        static COMPILED: RefCell<HashSet<u64>> = RefCell::default();
    }
    let Some(module) = read(source) else { return };
    if COMPILED.with_borrow_mut(|all| all.insert(all.hasher().hash_one((&module.main, &target.name, target.libraries))))
    {
        compile(&module, target);
    }
}

pub fn read(source: &[u8]) -> Option<Module> {
    let module = ferrox_stablehlo::read(source, "input").ok()?;
    ferrox_ir::verify(&module.main).unwrap();
    ferrox_partition::partition(module).ok()
}

pub fn compile(module: &Module, target: &Target) -> Option<Program> {
    match ferrox_compiler::compile(module, target) {
        Err(error @ CompileError::Internal(_)) => panic!("{error}"),
        outcome => outcome.ok().inspect(|program| program.check().unwrap()),
    }
}
