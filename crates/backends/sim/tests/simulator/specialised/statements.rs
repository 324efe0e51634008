//! What the GEMM does not show of single statements.

use ferrox_kernel_ir::WarpStatement::*;
use ferrox_kernel_ir::{Access, Address, Array, BarrierObject, Binary, Builder, Comparison, Lhs, MmaInput, Reg};
use ferrox_kernel_ir::{SharedTile, Storage, Type, Variable};
use ferrox_sim::{Cause, Fault};

use crate::{at, copy};

const THREADS: usize = 256;
/// The words of 64 rows of a panel.
const TILE: i64 = 64 * 32;

/// Two warpgroups, two tiles' worth of shared memory, and a barrier object at which every warp arrives.
struct Example {
    b: Builder,
    shared: Array,
    out: Array,
    empty: Array,
    thread: Reg,
    zero: Reg,
    barrier: BarrierObject,
}

impl Example {
    /// Fills both tiles with bytes, which are 1 in the first and 2 in the second, and gives each warpgroup its own.
    fn fill(&mut self) -> SharedTile {
        let Self { ref mut b, shared, thread, zero, barrier, .. } = *self;
        let (group, index) = (b.binary_with(Binary::Div, thread, 128), b.binary_with(Binary::Mul, thread, 16));
        let byte = b.binary_with(Binary::Add, group, 1);
        let word = b.binary_with(Binary::Mul, byte, 0x0101_0101);
        (0..4).for_each(|piece| b.store(at(shared, index, 4 * piece), &[word; 4]));
        [FenceTiles, Arrive(barrier), Wait(barrier, zero)].into_iter().for_each(|statement| b.warp(statement));
        SharedTile { start: at(shared, b.binary_with(Binary::Mul, group, TILE), 0), height: 64, rows_are_k: false }
    }

    fn report(&mut self, variable: Variable) {
        let value = self.b.get(variable);
        self.b.store(at(self.out, self.thread, 0), &[value]);
    }
}

fn run(cluster: u32, body: impl FnOnce(&mut Example)) -> Result<Vec<i32>, Fault> {
    let mut b = Builder::new("example", THREADS as u32, true);
    b.specialise(cluster);
    let (shared, out) = (b.shared(Storage::I32, 2 * TILE as u32), b.buffer(Storage::I32, Access::ReadWrite));
    let (empty, thread, zero) = (b.buffer(Storage::I32, Access::Read), b.thread(), b.int(Type::I32, 0));
    let barrier = BarrierObject { index: zero, offset: b.barrier_objects(1, THREADS / 32) };
    let mut example = Example { b, shared, out, empty, thread, zero, barrier };
    body(&mut example);
    let mut bytes = vec![1; 4 * THREADS];
    ferrox_sim::launch(&example.b.finish(), 1, &mut [&mut bytes, &mut []], &[])?;
    Ok(bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word)).collect())
}

#[track_caller]
fn fails(cause: Cause, text: &str, body: impl FnOnce(&mut Example)) {
    let fault = run(1, body).unwrap_err();
    assert!(fault.cause == cause && fault.to_string().contains(text), "{fault:?}");
}

#[test]
fn each_warpgroup_multiplies_its_own_rows_and_integer_sums_wrap() {
    let sums = run(1, |e| {
        let (own, greatest) = (e.fill(), e.b.int(Type::I32, i32::MAX.into()));
        let first = SharedTile { start: Address { index: e.zero, ..own.start }, ..own };
        let accumulator = [(); 8].map(|()| e.b.variable(greatest));
        (0..3).for_each(|_| e.b.start_accumulation([MmaInput::S8; 2], 1, (Lhs::Shared(own), first), &accumulator));
        e.b.await_matmuls(0);
        e.report(accumulator[7]);
    });
    assert_eq!(sums.unwrap(), [1, 2].map(|byte| [i32::MAX.wrapping_add(3 * 32 * byte); 128]).concat());
}

#[test]
fn a_matmul_is_awaited_and_keeps_its_accumulator_until_then() {
    let start = |e: &mut Example| {
        let tile = e.fill();
        (tile, e.b.start_matmul([MmaInput::S8; 2], 1, [tile; 2], 32))
    };
    fails(Cause::Race, "ends with matmuls in flight", |e| _ = start(e));
    fails(Cause::Race, "starts a matmul that replaces", |e| {
        let (tile, accumulator) = start(e);
        e.b.start_accumulation([MmaInput::S8; 2], 1, (Lhs::Shared(tile), tile), &accumulator[..8]);
    });
}

#[test]
fn an_arrival_orders_the_lanes_of_its_warp() {
    let exchange = |e: &mut Example, arrives: bool| {
        let neighbour = e.b.binary_with(Binary::Xor, e.thread, 1);
        e.b.store(at(e.shared, e.thread, 0), &[e.thread]);
        e.b.warp(if arrives { Arrive(e.barrier) } else { FenceTiles });
        copy(&mut e.b, at(e.shared, neighbour, 0), at(e.out, e.thread, 0));
    };
    assert_eq!(run(1, |e| exchange(e, true)).unwrap(), Vec::from_iter((0..THREADS as i32).map(|thread| thread ^ 1)));
    fails(Cause::Race, "which lane 1 of warp 0 wrote", |e| exchange(e, false));
}

#[test]
fn a_thread_sees_its_own_copies_once_it_awaits_them() {
    let fetch = |e: &mut Example, unfinished, mask| {
        let never = e.b.truth(false);
        e.b.start_copy(at(e.shared, e.thread, 0), at(e.empty, e.zero, 0), 1, never);
        e.b.group_copies();
        e.b.await_copies(unfinished);
        let other = e.b.binary_with(Binary::Xor, e.thread, mask);
        copy(&mut e.b, at(e.shared, other, 0), at(e.out, e.thread, 0));
    };
    assert_eq!(run(1, |e| fetch(e, 0, 0)).unwrap(), [0; THREADS]);
    fails(Cause::Race, "which a copy by lane 0 of warp 0 wrote", |e| fetch(e, 1, 0));
    fails(Cause::Race, "which a copy by lane 1 of warp 0 wrote", |e| fetch(e, 0, 1));
}

#[test]
fn a_store_races_with_every_read_since_the_last() {
    // Warp 7 runs last, and has read the word itself, after the other warps.
    fails(Cause::Race, "lanes of warp 6 read, and warp 7 has not waited", |e| {
        e.fill();
        copy(&mut e.b, at(e.shared, e.zero, 0), at(e.out, e.thread, 0));
        let is_last = e.b.compare_with(Comparison::Eq, e.thread, THREADS as i64 - 1);
        e.b.warp(Arrive(e.barrier));
        e.b.when(is_last, |b| b.store(at(e.shared, e.zero, 0), &[e.zero]));
    });
}

#[test]
fn operands_are_in_range() {
    fails(Cause::OutOfBounds, "barrier object 1 of 1", |e| {
        let index = e.b.int(Type::I32, 1);
        e.b.warp(Arrive(BarrierObject { index, offset: 0 }));
    });
    fails(Cause::Malformed, "the parity 2", |e| {
        let two = e.b.int(Type::I32, 2);
        e.b.warp(Wait(e.barrier, two));
    });
    fails(Cause::Divergence, "without thread 1", |e| {
        let is_first = e.b.compare_with(Comparison::Eq, e.thread, 0);
        e.b.when(is_first, |b| b.warp(Arrive(e.barrier)));
    });
    assert!(run(2, |_| {}).unwrap_err().to_string().contains("1 blocks in clusters of 2"));
}
