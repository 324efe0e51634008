//! Records where in the user's program an op came from, for error messages and profiles.

use std::fmt;
use std::sync::Arc;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Location {
    /// JAX's name stack, such as `jit(f)/mul`; empty if unknown.
    pub name: Arc<str>,
    /// The innermost frame of the user's code, or the StableHLO text itself; empty if unknown.
    pub file: Arc<str>,
    pub line: u32,
    pub column: u32,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, file, line, column } = self;
        match (file.is_empty(), name.is_empty()) {
            (true, _) => write!(f, "{name}"),
            (false, true) => write!(f, "{file}:{line}:{column}"),
            (false, false) => write!(f, "{file}:{line}:{column} ({name})"),
        }
    }
}
