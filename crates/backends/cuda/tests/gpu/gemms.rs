//! GEMMs.

use std::time::{Duration, Instant};

use ferrox_ir::ElementType::{self, Bf16, F16, F32, F64};
use ferrox_ir::{Callee, Gemm, Literal, Precision, TensorType};
use ferrox_program::{Slice, Thunk, ThunkKind};
use ferrox_runtime::Buffer;
use ferrox_runtime::device_time::{DeviceType, Measurement};
use ferrox_runtime::trace::LOG_GEMM;

use crate::programs::*;

pub fn shape([batch, m, n, k]: [usize; 4], element: ElementType) -> Gemm {
    let (operands, precision, ragged) = ([element; 2], Precision::Default, None);
    Gemm { batch, m, n, k, transpose_lhs: false, transpose_rhs: false, operands, result: element, precision, ragged }
}

pub fn types(&Gemm { batch, m, n, k, operands, result, .. }: &Gemm) -> [TensorType; 3] {
    [(operands[0], m * k), (operands[1], k * n), (result, m * n)]
        .map(|(element, size)| TensorType::new(element, &[batch * size]))
}

pub fn gemm_thunk(plan: &mut Plan, gemm: Gemm) -> Thunk {
    let [lhs, rhs, result] = types(&gemm);
    let [lhs, rhs]: [Slice; 2] = [lhs, rhs].map(|ty| plan.parameter(ty, false));
    thunk(ThunkKind::Call { callee: Callee::Gemm(gemm), operands: vec![lhs, rhs], results: vec![plan.result(result)] })
}

/// Small integers, whose products and sums are exact in f32.
pub fn operands(gemm: &Gemm, seed: usize) -> [Literal; 2] {
    let [lhs, rhs, _] = types(gemm);
    [(lhs, seed), (rhs, seed + 100)].map(|(ty, seed)| {
        let values =
            (0..ty.count()).map(|index| (((index + seed).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) % 7) as f64 - 3.0);
        Literal::from_f64(ty, values)
    })
}

pub fn on_card(literal: &Literal) -> Buffer {
    device().upload(literal.ty().clone(), literal.bytes()).unwrap()
}

fn assert_result(gemm: &Gemm, [lhs, rhs]: &[Literal; 2], result: &Buffer) {
    let &Gemm { m, n, k, .. } = gemm;
    let result = Literal::new(result.ty().clone(), result.to_vec().unwrap());
    let count = result.ty().count();
    for index in (0..count).rev().step_by((count / 200) | 1) {
        let (batch, row, column) = (index / (m * n), index / n % m, index % n);
        let term = |step: usize| {
            let left = if gemm.transpose_lhs { step * m + row } else { row * k + step };
            let right = if gemm.transpose_rhs { column * k + step } else { step * n + column };
            lhs.f64_at(batch * m * k + left) * rhs.f64_at(batch * k * n + right)
        };
        let expected = Literal::scalar(gemm.result, (0..k).map(term).sum());
        assert_eq!(result.f64_at(index), expected.f64_at(0), "element {index} of {gemm}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn products_are_right_in_every_layout_and_type_as_their_memory_moves() {
    let sizes =
        [[1, 64, 48, 32], [3, 5, 7, 9], [1, 1, 33, 100], [1, 256, 512, 128], [1, 8, 8, 8192], [70_000, 2, 2, 3]];
    for (operand, result) in [(F32, F32), (Bf16, Bf16), (Bf16, F32), (F16, F16), (F16, F32), (F64, F64)] {
        for (size, layout) in sizes.into_iter().flat_map(|size| (0..4).map(move |layout| (size, layout))) {
            let gemm =
                Gemm { transpose_lhs: layout & 1 != 0, transpose_rhs: layout & 2 != 0, result, ..shape(size, operand) };
            let mut plan = Plan::new();
            let step = gemm_thunk(&mut plan, gemm);
            let program = plan.load([repeat(3, [step])]);
            let literals = [0, 1, 2].map(|seed| operands(&gemm, seed));
            let arguments = literals.each_ref().map(|pair| pair.each_ref().map(on_card));
            let results = arguments.clone().map(|arguments| run(&program, arguments));
            literals.iter().zip(&results).for_each(|(pair, results)| assert_result(&gemm, pair, &results[0]));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_highest_precision_keeps_every_bit_of_f32() {
    let gemm = Gemm { precision: Precision::Highest, ..shape([1, 128, 128, 128], F32) };
    let [ty, ..] = types(&gemm);
    let identity = Literal::from_f64(ty.clone(), (0..128 * 128).map(|index| f64::from(index % 129 == 0)));
    let thirds = Literal::from_f64(ty, (0..128 * 128).map(|index| f64::from(index) / 3.0));
    let mut plan = Plan::new();
    let step = gemm_thunk(&mut plan, gemm);
    assert_eq!(run(&plan.load([step]), [on_card(&thirds), on_card(&identity)])[0].to_vec().unwrap(), thirds.bytes());
}

#[test]
#[ignore = "needs a GPU"]
fn products_run_inside_loops_and_are_traced() {
    for gemm in [shape([1, 256, 384, 128], Bf16), shape([1, 24, 16, 16384], F32)] {
        for in_while in [false, true] {
            let mut plan = Plan::new();
            let counter = plan.parameter(integers(1), true);
            let steps = repeat(150, [gemm_thunk(&mut plan, gemm)]);
            let root = if in_while { count_up(&mut plan, counter, 2, [steps]) } else { steps };
            let (program, device) = (plan.load([root]), device());
            let mut kept = Vec::new();
            for seed in 0..4 {
                device.api_trace().set_mode(if seed == 2 { LOG_GEMM } else { 0 });
                let pair = operands(&gemm, seed);
                let arguments = [upload(&[0]), on_card(&pair[0]), on_card(&pair[1])];
                let results = run(&program, arguments.clone());
                assert_result(&gemm, &pair, &results[1]);
                kept.push((arguments, results));
            }
            let calls = device.api_trace().extract();
            assert_eq!(calls.iter().filter(|call| call.gemm == gemm).count(), if in_while { 300 } else { 150 });
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn device_time_counts_work_in_flight_and_no_sleep() {
    let gemm = shape([1, 2048, 2048, 2048], F32);
    let mut plan = Plan::new();
    let step = gemm_thunk(&mut plan, gemm);
    let (program, arguments) = (plan.load([repeat(50, [step])]), operands(&gemm, 0).each_ref().map(on_card));
    let (measurement, pause, start) = (Measurement::new(), Duration::from_millis(50), Instant::now());
    let scope = measurement.key().enter();
    std::thread::sleep(pause);
    let results = run(&program, arguments);
    drop(scope);
    let total = measurement.total(DeviceType::Gpu);
    assert!(results[0].ready().is_ready());
    assert!(Duration::ZERO < total && total < start.elapsed() - pause, "{total:?}");
}
