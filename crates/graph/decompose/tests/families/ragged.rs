//! Ragged dots.

use ferrox_decompose::{Options, decompose};
use ferrox_interp::evaluate;
use ferrox_ir::ElementType::{self, Bf16, Bool, C64, F32, F64, I8, I32};
use ferrox_ir::{Graph, Libraries, Literal, Op, Precision, Ragged, RaggedDot};

use crate::harness::{Random, array, check_against, count_of, decomposed, single};

const FORMS: [Ragged; 2] = [Ragged::Rows, Ragged::Contraction];

fn op(ragged: Ragged, result: ElementType) -> Op {
    Op::RaggedDot(RaggedDot { ragged, precision: Precision::Default, result })
}

/// Returns the decomposed graph. For few threads, small arrays are enough to get a loop.
fn check(op: Op, arguments: &[Literal]) -> Graph {
    let graph = single(op, arguments);
    let core = decomposed(&graph, true);
    check_against(&graph, &core, arguments, 0.0);
    core
}

/// The ragged dimension has `length`, and the other two have `side`.
fn operands(ragged: Ragged, element: ElementType, [length, side]: [usize; 2], offsets: &[usize]) -> [Literal; 3] {
    let shapes = match ragged {
        Ragged::Rows => [[1, length, side], [offsets.len() - 1, side, side]],
        Ragged::Contraction => [[1, side, length], [1, length, side]],
    };
    let mut random = Random::new(length as u64);
    let [lhs, rhs] = shapes.map(|dims| random.integers(element, &dims, -9, 9));
    [lhs, rhs, array(I32, &[offsets.len()], |at| offsets[at] as f64)]
}

#[test]
fn the_interpreter_multiplies_each_group_by_itself() {
    let numbers = |dims: &[usize], numbers: &[f64]| array(F32, dims, |at| numbers[at]);
    let offsets = array(I32, &[4], |at| [0.0, 2.0, 2.0, 3.0][at]);
    let run = |ragged, lhs: &[usize], rhs| {
        let arguments = [numbers(lhs, &[1.0, 2.0, 3.0, f64::NAN]), rhs, offsets.clone()];
        evaluate(&single(op(ragged, F32), &arguments), &arguments).unwrap().remove(0)
    };
    let rows = run(Ragged::Rows, &[1, 4, 1], numbers(&[3, 1, 1], &[10.0, f64::NAN, 100.0]));
    assert_eq!(rows, numbers(&[1, 4, 1], &[10.0, 20.0, 300.0, 0.0]));
    let sums = run(Ragged::Contraction, &[1, 1, 4], numbers(&[1, 4, 1], &[10.0, 100.0, 1000.0, 1.0]));
    assert_eq!(sums, numbers(&[3, 1, 1], &[210.0, 0.0, 3000.0]));
}

#[test]
fn a_tiny_ragged_dot_is_one_matmul() {
    for ragged in FORMS {
        for (element, result) in [(F32, F32), (Bf16, Bf16), (I8, I32), (C64, C64), (Bool, Bool)] {
            let core = check(op(ragged, result), &operands(ragged, element, [11, 3], &[0, 0, 4, 4, 9]));
            assert_eq!(count_of(&core, "repeat"), 0);
        }
        check(op(ragged, F32), &operands(ragged, F32, [0, 3], &[0, 0, 0]));
        check(op(ragged, F32), &operands(ragged, F32, [5, 3], &[0]));
    }
}

#[test]
fn a_larger_one_is_a_loop_over_blocks() {
    // The groups end inside blocks, at their edges, before the array does and where it does.
    let cases: [(_, &[usize], _, _); 4] = [
        (100, &[0, 0, 32, 33, 33, 70, 97], Bf16, Bf16),
        (96, &[0, 5, 64, 96, 96, 96, 96], F64, F64),
        (100, &[0, 1, 2, 3, 4, 98, 100], I8, I32),
        (100, &[0, 0, 0, 0, 0, 0, 0], F32, F32),
    ];
    for ragged in FORMS {
        for (length, offsets, element, result) in cases {
            let core = check(op(ragged, result), &operands(ragged, element, [length, 23], offsets));
            assert_eq!(count_of(&core, "repeat"), 1);
        }
    }
}

#[test]
fn nans_stay_in_their_group() {
    for (ragged, side) in itertools::iproduct!(FORMS, [3, 23]) {
        let mut arguments = operands(ragged, F32, [100, side], &[0, 10, 20, 40, 50, 70, 90]);
        for operand in &mut arguments[..2] {
            let last = operand.ty().count() - 1;
            *operand = array(F32, &operand.ty().dims, |at| if at % last == 0 { f64::NAN } else { operand.f64_at(at) });
        }
        check(op(ragged, F32), &arguments);
    }
}

#[test]
fn it_is_kept_where_the_target_has_a_kernel() {
    let options = Options { keeps_ragged_dot: Some(&|_, [lhs, _]| lhs.element == Bf16), ..Options::default() };
    for (element, kept) in [(Bf16, 1), (F64, 0)] {
        let graph = single(op(Ragged::Rows, element), &operands(Ragged::Rows, element, [8, 4], &[0, 3, 8]));
        assert_eq!(count_of(&decompose(&graph, &options).unwrap(), "ragged-dot"), kept);
    }
}

#[test]
fn the_host_library_takes_floats_and_bytes() {
    let options = Options { libraries: Libraries::ALL, ..Options::default() };
    for (ragged, (element, result, calls)) in itertools::iproduct!(
        FORMS,
        [(Bf16, F32, 1), (F32, Bf16, 1), (I8, I8, 1), (I8, F64, 1), (I32, I32, 0), (C64, C64, 0)]
    ) {
        let arguments = operands(ragged, element, [11, 3], &[0, 0, 4, 4, 9]);
        let graph = single(op(ragged, result), &arguments);
        let core = decompose(&graph, &options).unwrap();
        check_against(&graph, &core, &arguments, 0.0);
        assert_eq!(count_of(&core, "gemm"), calls);
    }
}
