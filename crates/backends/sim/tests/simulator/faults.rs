//! The checks within one launch.

use ferrox_kernel_ir::{Access, Array, Binary, Builder, Comparison, Reg, Storage, Type, Unary};
use ferrox_sim::{Cause, launch};

use crate::{at, copy, run};

#[track_caller]
fn fails(blocks: u32, cause: Cause, text: &str, body: impl FnOnce(&mut Builder, Array, Reg)) {
    let fault = run(blocks, body).unwrap_err();
    assert!(fault.cause == cause && fault.to_string().contains(text), "{fault:?}");
}

/// Runs `body` where `index` is `value`.
fn only(b: &mut Builder, index: Reg, value: i64, body: impl FnOnce(&mut Builder)) {
    let is_chosen = b.compare_with(Comparison::Eq, index, value);
    b.when(is_chosen, body);
}

#[test]
fn bounds() {
    let message = "kernel example, block 0, thread 63: stores 1 I32 at g0[r0+1], element 64, outside its 64 elements";
    fails(1, Cause::OutOfBounds, message, |b, array, thread| b.store(at(array, thread, 1), &[thread]));
    fails(1, Cause::OutOfBounds, "element -1", |b, array, thread| copy(b, at(array, thread, -1), at(array, thread, 0)));
    fails(1, Cause::OutOfBounds, "negative index -1", |b, array, thread| {
        let index = b.binary_with(Binary::Sub, thread, 1);
        b.store(at(array, index, 1), &[thread]);
    });
    fails(1, Cause::OutOfBounds, "outside its 3 elements", |b, _, thread| {
        let shared = b.shared(Storage::I32, 3);
        only(b, thread, 0, |b| b.store(at(shared, thread, 0), &[thread; 4]));
    });
}

#[test]
fn alignment() {
    fails(1, Cause::Misaligned, "element 2", |b, array, thread| {
        only(b, thread, 0, |b| b.store(at(array, thread, 2), &[thread; 4]))
    });
}

#[test]
fn shared_memory_is_uninitialised_in_each_block() {
    fails(2, Cause::Uninitialised, "block 1, thread 0: loads 1 I32 at s0", |b, array, thread| {
        let (shared, block) = (b.shared(Storage::I32, 64), b.block());
        only(b, block, 0, |b| b.store(at(shared, thread, 0), &[thread]));
        only(b, block, 1, |b| copy(b, at(shared, thread, 0), at(array, thread, 0)));
    });
}

#[test]
fn a_read_buffer_takes_no_store() {
    let mut b = Builder::new("example", 1, true);
    let (array, zero) = (b.buffer(Storage::I32, Access::Read), b.thread());
    b.store(at(array, zero, 0), &[zero]);
    assert_eq!(launch(&b.finish(), 1, &mut [&mut [0; 4]], &[]).unwrap_err().cause, Cause::Malformed);
}

#[test]
fn races_in_a_block() {
    fails(1, Cause::Race, "thread 0 wrote", |b, array, thread| {
        let half = b.binary_with(Binary::Div, thread, 2);
        b.store(at(array, half, 0), &[thread]);
    });
    fails(1, Cause::Race, "thread 1 read", |b, array, thread| {
        let neighbour = b.binary_with(Binary::Xor, thread, 1);
        copy(b, at(array, neighbour, 0), at(array, thread, 0));
    });
    fails(1, Cause::Race, "thread 1 wrote", |b, array, thread| {
        let (shared, neighbour) = (b.shared(Storage::I32, 64), b.binary_with(Binary::Xor, thread, 1));
        b.store(at(shared, thread, 0), &[thread]);
        copy(b, at(shared, neighbour, 0), at(array, thread, 0));
    });
    fails(1, Cause::Race, "other threads read", |b, array, thread| {
        let (shared, last) = (b.shared(Storage::I32, 64), b.int(Type::I32, 63));
        copy(b, at(array, last, 0), at(shared, thread, 0));
        only(b, thread, 63, |b| b.store(at(array, last, 0), &[thread]));
    });
}

#[test]
fn races_between_blocks_whatever_the_barriers() {
    fails(2, Cause::Race, "another block wrote", |b, array, thread| {
        b.store(at(array, thread, 0), &[thread]);
        b.barrier();
    });
    for (writer, text) in [(0, "another block wrote"), (1, "another block read")] {
        fails(2, Cause::Race, text, |b, array, thread| {
            let (value, block) = (b.load(at(array, thread, 0), 1), b.block());
            b.barrier();
            only(b, block, writer, |b| b.store(at(array, thread, 0), &value));
        });
    }
}

#[test]
fn divergence() {
    fails(1, Cause::Divergence, "thread 1 does not reach", |b, _, thread| only(b, thread, 0, Builder::barrier));
    fails(1, Cause::Divergence, "thread 0 does not reach", |b, _, thread| {
        let zero = b.int(Type::I32, 0);
        b.for_range(zero, thread, 1, |b, _| b.barrier());
    });
    fails(1, Cause::Divergence, "without thread 40", |b, array, thread| {
        let is_early = b.compare_with(Comparison::Lt, thread, 40);
        b.when(is_early, |b| {
            let other = b.shuffle_xor(thread, 1);
            b.store(at(array, thread, 0), &[other]);
        });
    });
}

#[test]
fn undefined_arithmetic() {
    use Binary::*;
    let divisions = [Div, DivUnsigned, Rem, RemUnsigned].map(|op| (op, 1, 0, Cause::Division));
    let overflows = [Div, Rem].map(|op| (op, i32::MIN, -1, Cause::Division));
    let shifts = [(ShiftLeft, 32), (ShiftRight, -1), (ShiftRightUnsigned, 32)].map(|(op, y)| (op, 1, y, Cause::Shift));
    for (op, x, y, cause) in divisions.into_iter().chain(overflows).chain(shifts) {
        fails(1, cause, &format!("{op:?}"), |b, array, thread| {
            let x = b.int(Type::I32, x.into());
            let value = b.binary_with(op, x, y);
            b.store(at(array, thread, 0), &[value]);
        });
    }
}

#[test]
fn malformed_kernels() {
    fails(1, Cause::Malformed, "Sqrt", |b, array, thread| {
        let root = b.unary(Unary::Sqrt, thread);
        b.store(at(array, thread, 0), &[root]);
    });
    fails(1, Cause::Malformed, "moves 8 I32", |b, array, thread| b.store(at(array, thread, 0), &[thread; 8]));
    fails(1, Cause::Malformed, "shared memory", |b, _, _| _ = b.shared(Storage::F64, 8192));
    fails(1, Cause::Malformed, "0 scalars", |b, _, _| _ = b.scalar());
}
