//! The CPU back end against the simulator, which shares no code with it.

mod programs;

use ferrox_kernel_ir::{Address, Array, Reg};

fn at(array: Array, index: Reg, offset: i32) -> Address {
    Address { array, index, offset }
}
