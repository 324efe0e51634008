//! Whole programs on both executors.

use std::sync::Arc;

use ferrox_ir::Callee;
use ferrox_ir::ElementType::{self, Bf16, F16, F32, F64};
use ferrox_ir::{Gemm, Precision, TensorType};
use ferrox_kernel_ir::{Access, Builder, Kernel, Storage, Type};
use ferrox_program::{Allocation, AllocationKind, CompiledKernel, Launch, Output, Program};
use ferrox_program::{SequentialThunk, Slice, Thunk, ThunkInfo, ThunkKind};
use ferrox_runtime::host::HostSlice;
use ferrox_runtime::{Device, ErrorKind, Result};
use itertools::{Itertools, iproduct};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::at;

fn devices() -> [Device; 2] {
    [crate::executor(0).unwrap(), ferrox_sim::executor(0).unwrap()]
}

/// Runs one thunk, which is given the slices of the arguments and then that of the result.
fn run(
    device: &Device,
    kernels: &[Kernel],
    arguments: &[Vec<u8>],
    result_bytes: usize,
    thunk: impl FnOnce(Vec<Slice>) -> ThunkKind,
) -> Result<Vec<u8>> {
    let ty = |bytes| TensorType::new(ElementType::U8, &[bytes]);
    let parameter = |bytes: &Vec<u8>| Allocation::on_device(bytes.len(), AllocationKind::Parameter { donated: false });
    let result = Allocation::on_device(result_bytes, AllocationKind::Result);
    let allocations = arguments.iter().map(parameter).chain([result]).collect_vec();
    let slices = allocations.iter().enumerate().map(|(allocation, a)| Slice { allocation, offset: 0, bytes: a.bytes });
    let program = Program {
        name: "test".into(),
        partitioning: None,
        formats: Default::default(),
        remarks: Vec::new(),
        target: device.target().clone(),
        parameters: arguments.iter().map(|bytes| ty(bytes.len())).collect(),
        results: vec![Output { ty: ty(result_bytes), allocation: arguments.len() }],
        kernels: kernels.iter().map(|ir| Arc::new(CompiledKernel { ir: ir.clone(), ptx: None })).collect(),
        root: SequentialThunk { thunks: vec![Thunk { info: ThunkInfo::default(), kind: thunk(slices.collect()) }] },
        allocations,
    };
    let mut arguments = arguments.iter().map(|bytes| device.upload(ty(bytes.len()), bytes)).try_collect()?;
    device.load(Arc::new(program))?.execute(&mut arguments, None)?.results[0].to_vec()
}

#[test]
fn a_launch_runs_each_block_of_the_kernel_that_it_names() {
    let kernels = [Builder::add, Builder::mul].map(|op| {
        let mut b = Builder::new("scale", 1, false);
        let (output, block, scalar) = (b.buffer(Storage::U8, Access::ReadWrite), b.block(), b.scalar());
        let factor = b.convert(scalar, Type::I32, true);
        let value = op(&mut b, block, factor);
        b.store(at(output, block, 0), &[value]);
        b.finish()
    });
    for (device, blocks) in iproduct!(devices(), [1, 2, 1001]) {
        let launch = |buffers| ThunkKind::Kernel(Launch { kernel: 1, blocks, buffers, scalars: vec![3] });
        let expected = (0..blocks).map(|block| (3 * block) as u8).collect_vec();
        assert_eq!(run(&device, &kernels, &[], blocks as usize, launch).unwrap(), expected);
    }
}

#[test]
fn memory_that_cannot_be_had_is_an_error() {
    for device in devices() {
        let error = run(&device, &[], &[], 1 << 47, |_| ThunkKind::Sequential(SequentialThunk::default())).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    }
}

fn encode(element: ElementType, values: &[f64]) -> Vec<u8> {
    let (format, bytes) = (element.float_format().unwrap(), element.bits() as usize / 8);
    values.iter().flat_map(|&value| format.encode(value).to_le_bytes().into_iter().take(bytes)).collect()
}

fn gemm([batch, m, n, k]: [usize; 4], transposed: [bool; 2], operands: ElementType, result: ElementType) -> Gemm {
    let [transpose_lhs, transpose_rhs] = transposed;
    Gemm {
        batch,
        m,
        n,
        k,
        transpose_lhs,
        transpose_rhs,
        operands: [operands; 2],
        result,
        precision: Precision::Default,
        ragged: None,
    }
}

/// The operands are small integers, whose sums f32 holds exactly and 16 bits do not.
#[test]
fn gemms_are_exact() {
    let (devices, mut rng) = (devices(), SmallRng::seed_from_u64(3));
    let types = [(F32, F32), (F64, F64), (Bf16, Bf16), (Bf16, F32), (F16, F16), (F16, F32)];
    let shapes = [[1, 1, 1, 1], [3, 5, 7, 2], [2, 1, 9, 33], [2, 9, 1, 33], [2, 17, 35, 300]];
    for (shape, left, right, (operands, result)) in iproduct!(shapes, [false, true], [false, true], types) {
        let ([batch, m, n, k], gemm) = (shape, gemm(shape, [left, right], operands, result));
        let [lhs, rhs] =
            [m * k, k * n].map(|size| (0..batch * size).map(|_| rng.random_range(1..16).into()).collect_vec());
        let (lhs, rhs): (Vec<f64>, Vec<f64>) = (lhs, rhs);
        let sums = iproduct!(0..batch, 0..m, 0..n).map(|(b, i, j)| {
            let x = |p| lhs[b * m * k + if left { p * m + i } else { i * k + p }];
            let y = |p| rhs[b * k * n + if right { j * k + p } else { p * n + j }];
            (0..k).map(|p| x(p) * y(p)).sum()
        });
        let (expected, arguments) = (encode(result, &sums.collect_vec()), [&lhs, &rhs].map(|x| encode(operands, x)));
        for device in &devices {
            let thunk = |s: Vec<Slice>| ThunkKind::Call {
                callee: Callee::Gemm(gemm),
                operands: s[..2].into(),
                results: s[2..].into(),
            };
            let actual = run(device, &[], &arguments, expected.len(), thunk).unwrap();
            assert!(actual == expected, "{gemm} on {}", device.target().name);
        }
    }
}

#[test]
fn gemms_do_not_depend_on_the_number_of_threads() {
    let mut rng = SmallRng::seed_from_u64(4);
    let pools = [1, 2, 5].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    let shapes = [[1, 130, 150, 1100], [3, 70, 90, 600], [40, 30, 50, 70], [1, 1, 2000, 600], [1, 20, 30, 9000]];
    for (shape @ [batch, m, n, k], transposed) in iproduct!(shapes, [[false, false], [true, true]]) {
        let mut arrays = [m * k, k * n, m * n].map(|size| (0..batch * size).map(|_| rng.random::<f32>()).collect_vec());
        let mut multiply = || {
            let slices = arrays.each_mut().map(|a| HostSlice {
                pointer: a.as_mut_ptr().cast(),
                bytes: 4 * a.len(),
                shadow: &(),
                offset: 0,
            });
            crate::matmul::multiply(&gemm(shape, transposed, F32, F32), &slices[..2], slices[2]).unwrap();
            let blank = vec![f32::NAN; batch * m * n];
            std::mem::replace(&mut arrays[2], blank)
        };
        assert!(pools.iter().map(|pool| pool.install(&mut multiply)).all_equal(), "{shape:?}");
    }
}
