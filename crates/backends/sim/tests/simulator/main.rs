//! The simulator runs correct kernels, and each of its checks fires.

mod device;
mod faults;
mod specialised;
mod threads;
mod tiles;

use ferrox_kernel_ir::{Access, Address, Array, Builder, Reg, Storage};
use ferrox_sim::Fault;

const THREADS: usize = 64;

fn at(array: Array, index: Reg, offset: i32) -> Address {
    Address { array, index, offset }
}

/// Gives `body` the thread's index and an array of I32 that counts from zero, one for each thread of a block.
fn run(blocks: u32, body: impl FnOnce(&mut Builder, Array, Reg)) -> Result<Vec<i32>, Fault> {
    let mut b = Builder::new("example", THREADS as u32, true);
    let (array, thread) = (b.buffer(Storage::I32, Access::ReadWrite), b.thread());
    body(&mut b, array, thread);
    let mut bytes: Vec<u8> = (0..THREADS as i32).flat_map(i32::to_le_bytes).collect();
    ferrox_sim::launch(&b.finish(), blocks, &mut [&mut bytes], &[])?;
    Ok(bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word)).collect())
}

/// A load and a store of one element.
fn copy(b: &mut Builder, from: Address, to: Address) {
    let values = b.load(from, 1);
    b.store(to, &values);
}
