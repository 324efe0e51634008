//! The registers that have a fixed job, by their numbers in an instruction.

pub const STACK: u8 = 4;
/// Points at the spill slots.
pub const FRAME: u8 = 5;
/// Free for any instruction's own use, like `SPARE_VECTOR`.
pub const SPARE: u8 = 11;
pub const SPARE_VECTOR: u8 = 15;
/// The registers in which the System V convention passes the first three integer arguments.
pub const ARGUMENTS: [u8; 3] = [7, 6, 2];
/// The callee-saved registers of that convention.
pub const PRESERVED: [u8; 6] = [3, FRAME, 12, 13, 14, 15];
