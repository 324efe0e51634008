//! The memory limit counts what library calls allocate by themselves. This is one test, since it watches the heap.

use std::sync::Arc;

use ferrox_device_model::Target;
use ferrox_ir::ElementType::{Bf16, C64, F32, F64, I8, I32};
use ferrox_ir::{
    Callee, Fft, FftKind, Gemm, Literal, Method, Precision, Signature, SingularVectors, Solver, TensorType,
};
use ferrox_ir::{Transposition, TriangularSolve};
use ferrox_program::{Allocation, AllocationKind, Output, Program};
use ferrox_program::{SequentialThunk, Slice, Thunk, ThunkInfo, ThunkKind};
use ferrox_runtime::ErrorKind;
use itertools::{Itertools, chain, iproduct};
use peak_alloc::PeakAlloc;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// What an execution allocates whatever its sizes, such as its events.
const OVERHEAD_BYTES: usize = 64 << 10;

fn program(callee: Callee) -> Program {
    let Signature { operands, results } = callee.signature().unwrap();
    let kinds = chain!(
        operands.iter().map(|ty| (ty, AllocationKind::Parameter { donated: false })),
        results.iter().map(|ty| (ty, AllocationKind::Result))
    );
    let allocations = kinds.map(|(ty, kind)| Allocation::on_device(ty.bytes(), kind)).collect_vec();
    let slices = allocations.iter().enumerate().map(|(allocation, a)| Slice { allocation, offset: 0, bytes: a.bytes });
    let kind = ThunkKind::Call {
        callee,
        operands: slices.clone().take(operands.len()).collect(),
        results: slices.skip(operands.len()).collect(),
    };
    Program {
        name: "test".into(),
        partitioning: None,
        formats: Default::default(),
        remarks: Vec::new(),
        target: Target::cpu(),
        results: results.into_iter().zip(operands.len()..).map(|(ty, allocation)| Output { ty, allocation }).collect(),
        parameters: operands,
        kernels: Vec::new(),
        root: SequentialThunk { thunks: vec![Thunk { info: ThunkInfo::default(), kind }] },
        allocations,
    }
}

fn transforms() -> impl Iterator<Item = Program> {
    // Smooth lengths, Rader's primes, Bluestein's, and several axes.
    let shapes: [(usize, &[usize]); 9] = [
        (1, &[1 << 17]),
        (3, &[3 * 5 * 7 * 1024]),
        (1, &[177_147]),
        (1, &[65_537]),
        (2, &[65_543]),
        (1, &[2 * 37_889]),
        (1, &[40_000, 3]),
        (2, &[257, 130]),
        (1, &[48, 50, 52]),
    ];
    let kinds = [(FftKind::Forward, F32), (FftKind::RealForward, F32), (FftKind::RealInverse, F64)];
    iproduct!(shapes, kinds).map(|((batch, lengths), (kind, real))| {
        program(Callee::Fft(Fft { kind, real, batch, lengths: lengths.into() }))
    })
}

fn factorisations() -> impl Iterator<Item = Program> {
    let solve =
        TriangularSolve { left_side: true, lower: true, unit_diagonal: false, transposition: Transposition::None };
    let problems = [
        (Method::Cholesky, 200, 200),
        (Method::TriangularSolve(solve), 150, 300),
        (Method::Lu, 300, 150),
        (Method::Qr, 2000, 40),
        (Method::HouseholderProduct { reflectors: 40 }, 2000, 40),
        (Method::Eigh, 140, 140),
        (Method::Svd(SingularVectors::None), 1000, 60),
        (Method::Svd(SingularVectors::Thin), 140, 140),
        (Method::Svd(SingularVectors::Full), 300, 20),
        (Method::Eig { vectors: true }, 80, 80),
    ];
    iproduct!(problems, [(F32, 3), (C64, 1)]).map(|((method, rows, columns), (element, batch))| {
        program(Callee::Solver(Solver { method, element, batch, rows, columns }))
    })
}

fn matmuls() -> impl Iterator<Item = Program> {
    let floats = iproduct!([[700, 1100, 64], [100, 100, 9000]], [(Bf16, Bf16), (F64, F64)]);
    floats.chain([([100, 100, 9000], (I8, I32))]).map(|([m, n, k], (element, result))| {
        let (transpose_lhs, transpose_rhs, precision) = (true, false, Precision::Default);
        let gemm = Gemm {
            batch: 1,
            m,
            n,
            k,
            transpose_lhs,
            transpose_rhs,
            operands: [element; 2],
            result,
            precision,
            ragged: None,
        };
        program(Callee::Gemm(gemm))
    })
}

#[test]
fn a_call_is_refused_if_its_scratch_space_would_pass_the_limit() {
    let mut random = SmallRng::seed_from_u64(0);
    let mut faults = Vec::new();
    for program in chain!(transforms(), factorisations(), matmuls()).map(Arc::new) {
        // A new device has new threads, which have kept nothing.
        let device = ferrox_cpu::executor(0).unwrap();
        let upload = |ty: &TensorType| {
            let numbers = Literal::from_f64(ty.clone(), (0..ty.count()).map(|_| random.random_range(-1.0..1.0)));
            device.upload(ty.clone(), numbers.bytes()).unwrap()
        };
        let (arguments, loaded) =
            (program.parameters.iter().map(upload).collect_vec(), device.load(program.clone()).unwrap());
        let run = || loaded.execute(&mut arguments.clone(), None)?.done.wait();

        device.release_memory().unwrap();
        let results: usize = program.results.iter().map(|result| result.ty.bytes()).sum();
        let (before, arrays) = (HEAP.current_usage(), device.memory_stats().bytes_in_use + results);
        HEAP.reset_peak_usage();
        run().unwrap();
        let taken = HEAP.peak_usage() - before - results;

        device.account().set_limit(arrays + taken.saturating_sub(OVERHEAD_BYTES));
        if !run().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory) {
            faults.push(format!("takes {taken} bytes, more than it is charged: {program}"));
        }
        // The charge allows for every thread, though fewer may have been at work.
        device.account().set_limit(arrays + 4 * taken + (rayon::current_num_threads() << 22));
        if let Err(error) = run() {
            faults.push(format!("takes only {taken} bytes: {program}{error}"));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
