//! Runs the generated code on the simulator, and compares it with the interpreter, whose functions are libm's.

mod accuracy;
mod harness;
mod ops;
