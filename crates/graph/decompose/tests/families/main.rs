//! Each family of ops must give, once decomposed, what the evaluator gives for the op itself.

mod bits;
mod complex;
mod harness;
mod numeric;
mod ragged;
mod scatter;
mod windows;
