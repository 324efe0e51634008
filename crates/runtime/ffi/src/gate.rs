//! Lets the embedder keep Ferrox out of foreign code, which may be Python's, once its process has begun to exit.

use std::any::Any;
use std::sync::OnceLock;

use crate::{Error, Result};

/// Gives what to hold for as long as foreign code runs, or says why none may.
type Gate = fn() -> std::result::Result<Box<dyn Any>, String>;

static GATE: OnceLock<Gate> = OnceLock::new();

/// Only the first call has an effect.
pub fn set_gate(gate: Gate) {
    GATE.get_or_init(|| gate);
}

pub(crate) fn enter<T>(foreign_code: impl FnOnce() -> Result<T>) -> Result<T> {
    let _pass = GATE.get().map(|gate| gate()).transpose().map_err(Error::unready)?;
    foreign_code()
}
