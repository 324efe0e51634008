//! Bounds the recursion with which statements are decoded, so that no file can overflow the stack.

use std::cell::Cell;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::Statement;

/// A kernel has a few levels for each of a program's nested regions.
const MAX_DEPTH: usize = 2048;

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

pub fn block<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Statement>, D::Error> {
    let outer = DEPTH.get();
    if outer == MAX_DEPTH {
        return Err(D::Error::custom("statements are nested too deeply"));
    }
    DEPTH.set(outer + 1);
    let statements = Vec::deserialize(deserializer);
    DEPTH.set(outer);
    statements
}
