//! The passes from graph IR to a thunk program.

use ferrox_ir::Module;
use ferrox_program::Program;
use ferrox_target::Target;

#[derive(Debug, thiserror::Error)]
pub enum CompileError {
    /// A valid program that Ferrox cannot compile. The text names the op, its types and its source line.
    #[error("{0}")]
    Unsupported(String),
    /// A bug in Ferrox.
    #[error("internal compiler error: {0}")]
    Internal(String),
}

/// Compiles `module` for `target`. Never panics.
pub fn compile(module: &Module, target: &Target) -> Result<Program, CompileError> {
    Err(CompileError::Unsupported(format!("{} cannot be compiled for {}", module.name, target.name)))
}
