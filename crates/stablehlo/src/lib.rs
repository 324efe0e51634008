//! Readers for VHLO bytecode and StableHLO text.

use ferrox_ir::Module;

/// The newest version of StableHLO whose bytecode can be read.
pub const VERSION: [i64; 3] = [1, 25, 3];

/// Why a program could not be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    /// The input is not a well-formed program.
    #[error("{0}")]
    Invalid(String),
    /// The program uses something that Ferrox does not implement.
    #[error("{0}")]
    Unsupported(String),
}

/// Reads a program from bytecode or text. `origin` is the name of its file.
pub fn read(source: &[u8], origin: &str) -> Result<Module, ReadError> {
    Err(ReadError::Unsupported(format!("{origin}: no reader takes these {} bytes", source.len())))
}
