//! The checks that need to know allocations: what has been written, and which buffers overlap.

mod early_loads;

use std::sync::Arc;

use ferrox_ir::{ElementType, Gemm, Precision, TensorType};
use ferrox_kernel_ir::{
    Access, BarrierObject, Builder, Kernel, MmaInput, Storage, TensorCopy, TensorMap, Type, WarpStatement,
};
use ferrox_program::{Allocation, AllocationKind, CompiledKernel, Launch, Output, Program};
use ferrox_program::{SequentialThunk, Slice, Thunk, ThunkInfo, ThunkKind};
use ferrox_runtime::{ErrorKind, Result};

use crate::at;

const BYTES: usize = 256;
const INPUT: Slice = Slice { allocation: 0, offset: 0, bytes: BYTES };
const OUTPUT: Slice = Slice { allocation: 1, ..INPUT };
const FIRST: Slice = Slice { allocation: 2, ..INPUT };
const SECOND: Slice = Slice { offset: BYTES, ..FIRST };

/// The program's kernels, in each of which a thread copies an element, by the kind of their source.
#[derive(Clone, Copy)]
enum Copier {
    ReadOnly,
    Writable,
    /// Sees its source as bytes, and reads the last of each word.
    Bytes,
    /// Loads its source while the kernel before it may still be running.
    Early,
}

fn launch(copier: Copier, blocks: u32, source: Slice, destination: Slice) -> ThunkKind {
    ThunkKind::Kernel(Launch { kernel: copier as usize, blocks, buffers: vec![source, destination], scalars: vec![] })
}

fn run(thunks: impl IntoIterator<Item = ThunkKind>) -> Result<Vec<u8>> {
    run_with(|_| {}, thunks)
}

/// Lets `change` edit each of the kernels first.
fn run_with(change: impl Fn(&mut Kernel), thunks: impl IntoIterator<Item = ThunkKind>) -> Result<Vec<u8>> {
    let sources = [
        (Storage::I32, Access::Read),
        (Storage::I32, Access::ReadWrite),
        (Storage::U8, Access::ReadWrite),
        (Storage::I32, Access::EarlyRead),
    ];
    let kernels = sources.map(|(storage, access)| {
        let mut b = Builder::new("copy", BYTES as u32 / 4, true);
        let (source, destination) = (b.buffer(storage, access), b.buffer(Storage::I32, Access::ReadWrite));
        let (thread, per_word) = (b.thread(), 4 / storage.bytes() as i32);
        let stride = b.int(Type::I32, per_word.into());
        let index = b.mul(thread, stride);
        crate::copy(&mut b, at(source, index, per_word - 1), at(destination, thread, 0));
        let mut ir = b.finish();
        change(&mut ir);
        Arc::new(CompiledKernel { ir, ptx: None })
    });
    let (device, ty) = (ferrox_sim::executor(0)?, TensorType::new(ElementType::U8, &[BYTES]));
    let thunk = |(id, kind)| Thunk { info: ThunkInfo { id, ..ThunkInfo::default() }, kind };
    let program = Program {
        name: "test".into(),
        partitioning: None,
        formats: Default::default(),
        remarks: Vec::new(),
        target: device.target().clone(),
        parameters: vec![ty.clone()],
        results: vec![Output { ty: ty.clone(), allocation: 1 }],
        allocations: vec![
            Allocation::on_device(BYTES, AllocationKind::Parameter { donated: false }),
            Allocation::on_device(BYTES, AllocationKind::Result),
            Allocation::on_device(2 * BYTES, AllocationKind::Arena),
        ],
        kernels: kernels.into(),
        root: SequentialThunk { thunks: thunks.into_iter().enumerate().map(thunk).collect() },
    };
    let mut arguments = vec![device.upload(ty, &[7; BYTES])?];
    device.load(Arc::new(program))?.execute(&mut arguments, None)?.results[0].to_vec()
}

#[track_caller]
fn fails(text: &str, thunks: impl IntoIterator<Item = ThunkKind>) {
    let error = run(thunks).unwrap_err();
    assert!(error.kind() == ErrorKind::DeviceFault && error.message().contains(text), "{error}");
}

fn copy(source: Slice, destination: Slice) -> ThunkKind {
    ThunkKind::Copy { source, destination }
}

fn square(operand: Slice, result: Slice) -> ThunkKind {
    let (operands, precision) = (ElementType::F32, Precision::Default);
    let (transpose_lhs, transpose_rhs) = (false, false);
    let gemm =
        Gemm::of([&TensorType::new(operands, &[1, 8, 8]); 2], [transpose_lhs, transpose_rhs], precision, operands);
    ThunkKind::Call { callee: ferrox_ir::Callee::Gemm(gemm), operands: vec![operand; 2], results: vec![result] }
}

#[test]
fn kernels_and_copies_initialise_what_they_write() {
    let in_place = launch(Copier::Writable, 1, SECOND, SECOND);
    let thunks = [launch(Copier::ReadOnly, 1, INPUT, FIRST), copy(FIRST, SECOND), in_place, copy(SECOND, OUTPUT)];
    assert_eq!(run(thunks).unwrap(), [7; BYTES]);
}

#[test]
fn even_a_kernel_that_never_runs_is_verified() {
    let error = run_with(|kernel| kernel.body.reverse(), [copy(INPUT, OUTPUT)]).unwrap_err();
    assert!(error.message().contains("kernel copy, statement 0"), "{error}");
}

#[test]
fn nothing_may_read_what_was_never_written() {
    fails("element 0, which is uninitialised", [copy(INPUT, FIRST), launch(Copier::ReadOnly, 1, SECOND, OUTPUT)]);
    fails("on the left is uninitialised", [square(FIRST, OUTPUT)]);
    fails("byte 0 is uninitialised", [copy(INPUT, OUTPUT), copy(FIRST, OUTPUT)]);
    fails("byte 100 is uninitialised", [copy(Slice { bytes: 100, ..INPUT }, Slice { bytes: 100, ..OUTPUT })]);
}

#[test]
fn a_tensor_copy_needs_only_its_matrix_to_be_initialised() {
    // The matrix is the first 16 bytes of each half of the source.
    let mut b = Builder::new("tensor", 32, true);
    b.specialise(1);
    _ = [Access::Read, Access::ReadWrite].map(|access| b.buffer(Storage::I32, access));
    let (shared, zero) = (b.shared(Storage::I32, 256), b.int(Type::I32, 0));
    let map = TensorMap { buffer: 0, format: MmaInput::U8, rows: 2, columns: 16, row_bytes: 128, box_rows: 8 };
    let (map, barrier) = (b.tensor_map(map), BarrierObject { index: zero, offset: b.barrier_objects(1, 1) });
    let to = at(shared, zero, 0);
    b.warp(WarpStatement::ArriveExpecting(barrier, 1024));
    let tensor_copy = TensorCopy { map, origin: zero, row: zero, column: zero, to, barrier, multicasts: false };
    b.warp(WarpStatement::CopyTensor(tensor_copy));
    b.warp(WarpStatement::Wait(barrier, zero));
    let kernel = b.finish();
    let after_writing = |bytes| {
        let write = copy(Slice { bytes, ..INPUT }, Slice { bytes, ..FIRST });
        let thunks = [write, launch(Copier::ReadOnly, 1, FIRST, SECOND), copy(INPUT, OUTPUT)];
        run_with(|other| *other = kernel.clone(), thunks)
    };
    after_writing(144).unwrap();
    assert!(after_writing(143).unwrap_err().message().contains("row 1 is uninitialised"));
}

#[test]
fn bounds_are_those_of_the_slice() {
    fails("outside its 32 elements", [launch(Copier::ReadOnly, 1, INPUT, Slice { bytes: 128, ..FIRST })]);
    fails("not aligned to 16 bytes", [launch(Copier::ReadOnly, 1, INPUT, Slice { offset: 4, ..FIRST })]);
}

#[test]
fn overlapping_buffers_are_one_memory() {
    let shifted = Slice { offset: 16, ..FIRST };
    fails("passed as Read in g0", [copy(INPUT, FIRST), launch(Copier::ReadOnly, 1, FIRST, FIRST)]);
    fails("thread 4 read", [copy(INPUT, FIRST), launch(Copier::Writable, 1, FIRST, shifted)]);
    fails("thread 4 read", [copy(INPUT, FIRST), launch(Copier::Bytes, 1, FIRST, shifted)]);
    fails("another block wrote", [copy(INPUT, FIRST), launch(Copier::Bytes, 2, FIRST, FIRST)]);
    fails("overlaps an operand", [copy(INPUT, FIRST), square(FIRST, shifted)]);
}
