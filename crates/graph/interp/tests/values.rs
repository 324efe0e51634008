//! Values worked out by hand, for the corners of the ops' definitions.

use ferrox_interp::{EvalError, evaluate};
use ferrox_ir::ElementType::{self, *};
use ferrox_ir::{BinaryOp, Builder, Direction, FftKind, Literal, Op, Region, TensorType, UnaryOp, WindowAxis};

fn array(element: ElementType, dims: &[usize], values: &[f64]) -> Literal {
    Literal::from_f64(TensorType::new(element, dims), values.iter().copied())
}

fn vector(element: ElementType, values: &[f64]) -> Literal {
    array(element, &[values.len()], values)
}

fn complex(parts: &[f64]) -> Literal {
    vector(F32, parts).reinterpreted(TensorType::new(C64, &[parts.len() / 2]))
}

/// The first result, as text.
fn run(op: Op, arguments: &[Literal]) -> String {
    let (mut b, parameters) = Builder::with_parameters(arguments.iter().map(|argument| argument.ty().clone()));
    let results = b.push(op, &parameters);
    format!("{:?}", evaluate(&b.finish(&results), arguments).unwrap()[0])
}

/// `10 * old + new`, which spells out the order in which it was applied.
fn append_digit() -> Region {
    let (mut b, parameters) = Builder::with_parameters(vec![TensorType::scalar(I32); 2]);
    let shifted = b.binary_with(BinaryOp::Mul, parameters[0], 10.0);
    let result = b.add(shifted, parameters[1]);
    b.finish(&[result]).into()
}

#[test]
fn integers_wrap_at_their_own_width() {
    let operands = [vector(I4, &[-8.0, 7.0, -3.0, -1.0]), vector(I4, &[-1.0, 0.0, 2.0, -3.0])];
    let binary = |op| run(Op::Binary(op), &operands);
    assert_eq!(binary(BinaryOp::Div), "[-8, -1, -1, 0]");
    assert_eq!(binary(BinaryOp::Rem), "[0, 7, -1, -1]");
    assert_eq!(binary(BinaryOp::Pow), "[0, 1, -7, -1]");
    assert_eq!(binary(BinaryOp::ShiftRightLogical), "[0, 7, 3, 0]");
    assert_eq!(binary(BinaryOp::ShiftRightArithmetic), "[-1, 7, -1, -1]");
}

#[test]
fn conversions_saturate_and_round_once() {
    assert_eq!(run(Op::Convert(I8), &[vector(F32, &[-1e9, -1.9, f64::NAN, 300.0])]), "[-128, -1, 0, 127]");
    let just_past_a_tie = Literal::integer(I64, (1 << 60) + (1 << 36) + 1);
    assert_eq!(run(Op::Convert(F32), &[just_past_a_tie]), format!("{:?}", ((1u64 << 60) + (1 << 37)) as f32));
    assert_eq!(run(Op::Fma, &[17.0, 17.0, 1e-30].map(|value| Literal::scalar(Bf16, value))), "290.0");
}

#[test]
fn zeros_and_nans_have_an_order() {
    let operands = [vector(F16, &[-0.0, 1.0, -f64::NAN]), vector(F16, &[0.0, f64::NAN, -1.0])];
    let less = |total_order| run(Op::Compare { direction: Direction::Lt, total_order }, &operands);
    assert_eq!((less(false), less(true)), ("[false, false, false]".into(), "[true, true, true]".into()));
    assert_eq!(run(Op::Binary(BinaryOp::Min), &operands), "[-0.0, NaN, NaN]");
}

#[test]
fn complex_functions_keep_to_their_side_of_a_cut() {
    let operand = complex(&[-4.0, 0.0, -4.0, -0.0, f64::NAN, f64::INFINITY]);
    assert_eq!(run(Op::Unary(UnaryOp::Sqrt), &[operand]), "[(0.0, 2.0), (0.0, -2.0), (inf, inf)]");
    let fft = Op::Fft { kind: FftKind::RealInverse, lengths: [2][..].into() };
    assert_eq!(run(fft, &[complex(&[4.0, 0.0, 2.0, 0.0])]), "[3.0, 1.0]");
}

#[test]
fn updates_and_segments_go_in_order() {
    let offsets = array(I32, &[2, 3], &[0.0, -1.0, 0.0, 2.0, 3.0, 2.0]);
    let values = array(I32, &[2, 3], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    assert_eq!(run(Op::Update(append_digit()), &[vector(I32, &[9.0; 3]), offsets, values.clone()]), "[913, 9, 946]");
    let operands = [array(I32, &[2, 3], &[9.0; 6]), values, vector(I32, &[0.0, 1.0]), vector(I32, &[2.0, 1.0])];
    assert_eq!(run(Op::SegmentedReduce(append_digit()), &operands), "[914, 925, 936, 9, 9, 9]");
}

#[test]
fn windows_list_positions_and_then_taps() {
    let window = WindowAxis { stride: 2, dilation: 3, ..WindowAxis::sliding(2) };
    assert_eq!(run(Op::Windows(vec![window]), &[vector(U8, &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0])]), "[0, 3, 2, 5]");
}

#[test]
fn wrong_arguments_and_host_transfers_are_errors() {
    let error = evaluate(&append_digit(), &[Literal::scalar(F32, 1.0)]).unwrap_err();
    assert_eq!(error.to_string(), "the graph takes (s32[], s32[]), but was given (f32[])");
    let mut b = Builder::new();
    let token = b.op(Op::AfterAll, &[]);
    let received = b.push(Op::Recv { channel: 1, types: vec![ferrox_ir::TensorType::scalar(F32)] }, &[token]);
    assert!(matches!(evaluate(&b.finish(&received), &[]), Err(EvalError::External("recv"))));
}
