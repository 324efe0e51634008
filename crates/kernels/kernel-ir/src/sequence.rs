//! Several launches that together compute one op.

use std::sync::Arc;

use crate::Kernel;

/// The memory that a step passes as one of its kernel's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Slot {
    /// The op's operand of that index.
    Input(usize),
    /// The op's result of that index.
    Output(usize),
    /// One of [`Sequence::scratch_bytes`]; uninitialised at first.
    Scratch(usize),
}

#[derive(Clone, Debug)]
pub struct Step {
    pub kernel: Arc<Kernel>,
    pub blocks: u32,
    pub buffers: Vec<Slot>,
    pub scalars: Vec<i64>,
}

#[derive(Clone, Debug, Default)]
pub struct Sequence {
    pub steps: Vec<Step>,
    pub scratch_bytes: Vec<usize>,
}
