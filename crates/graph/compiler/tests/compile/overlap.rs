use ferrox_device_model::Target;
use ferrox_ir::{BinaryOp, Builder, Donation, ElementType, Exchange, Module, Op, TensorType, UnaryOp, Value};
use ferrox_program::{Program, ThunkKind};

const SUM: Exchange = Exchange::AllReduce(BinaryOp::Add);

/// A program of arrays whose sizes differ, so that no two of them share a kernel.
fn compile(sizes: &[usize], build: impl FnOnce(&mut Builder, &[Value]) -> Vec<Value>) -> Program {
    let (mut b, parameters) = Builder::with_parameters(sizes.iter().map(|&n| TensorType::new(ElementType::F32, &[n])));
    let results = build(&mut b, &parameters);
    let donations = vec![Donation::default(); sizes.len()];
    let module = Module {
        name: "test".into(),
        main: b.finish(&results),
        donations,
        formats: Default::default(),
        partitioning: None,
    };
    ferrox_compiler::compile(&module, &Target::h100()).unwrap()
}

fn exchange(b: &mut Builder, exchange: &Exchange, operand: Value) -> Value {
    b.exchange(exchange, &[vec![0, 1]], operand)
}

/// Each thunk's kind, and the number of elements in its smallest slice.
fn steps(program: &Program) -> Vec<String> {
    let sizes = program.root.thunks.iter().map(|thunk| thunk.slices().iter().map(|slice| slice.bytes / 4).min());
    crate::kinds(program).iter().zip(sizes).map(|(kind, size)| format!("{kind} {}", size.unwrap())).collect()
}

#[test]
fn independent_work_runs_during_a_reduction_and_leaves_its_memory_alone() {
    let program = compile(&[3_000_017, 2_000_003], |b, x| {
        let part = b.unary(UnaryOp::Exp, x[0]);
        let sum = exchange(b, &SUM, part);
        let reader = b.unary(UnaryOp::Tanh, sum);
        let stored = b.unary(UnaryOp::Exp, x[1]);
        let stored = b.op(Op::Barrier, &[stored]);
        vec![reader, b.binary(BinaryOp::Add, stored, stored), x[0]]
    });
    assert_eq!(steps(&program)[..3], ["kernel 3000017", "other 3000017", "kernel 2000003"]);
    let [_, collective, other, ..] = &program.root.thunks[..] else { unreachable!() };
    assert!(matches!(collective.kind, ThunkKind::Call { .. }));
    for (a, b) in itertools::iproduct!(collective.slices(), other.slices()) {
        assert!(a.allocation != b.allocation || a.offset + a.bytes <= b.offset || b.offset + b.bytes <= a.offset);
    }
}

#[test]
fn gathers_run_one_ahead_of_their_readers() {
    let program = compile(&[1_000_003, 2_000_003, 3_000_017], |b, parts| {
        let read_whole = |&part| {
            let whole = exchange(b, &Exchange::AllGather, part);
            b.unary(UnaryOp::Tanh, whole)
        };
        parts.iter().map(read_whole).collect()
    });
    let expected =
        ["other 1000003", "other 2000003", "kernel 2000006", "other 3000017", "kernel 4000006", "kernel 6000034"];
    assert_eq!(steps(&program), expected);
}
