use std::sync::Arc;

use ferrox_ir::ElementType::{self, *};
use ferrox_ir::{BinaryOp, Builder, Direction, Literal, Op, TensorType, UnaryOp};
use itertools::{Itertools, iproduct};

use crate::harness::*;

/// Parts from the whole range, with both signs.
fn parts(element: ElementType, magnitudes: &[f64]) -> Vec<f64> {
    let extremes =
        if element == C64 { [1e-42, 1e-25, 89.0, 1e25, 3e38] } else { [1e-315, 1e-200, 710.0, 1e200, 1.7e308] };
    let all = magnitudes.iter().chain(&extremes).chain(&[0.0, f64::INFINITY]);
    all.flat_map(|&part| [part, -part]).chain([f64::NAN]).collect()
}

/// Every combination of `parts`, for `count` operands.
fn combinations(element: ElementType, parts: &[f64], count: usize) -> Vec<Literal> {
    let rows = (0..2 * count).map(|_| parts).multi_cartesian_product().collect_vec();
    (0..count).map(|operand| array(element, &[rows.len()], |at| *rows[at / 2][2 * operand + at % 2])).collect()
}

/// Each part must be within `ulps` of the greater part of the right value, or be the same infinity, or NaN as well.
fn check_function(op: Op, arguments: &[Literal], ulps: f64) {
    let (graph, element) = (single(op.clone(), arguments), arguments[0].ty().element.real());
    let (epsilon, least) = if element == F32 {
        (f32::EPSILON.into(), f32::MIN_POSITIVE.into())
    } else {
        (f64::EPSILON, f64::MIN_POSITIVE)
    };
    let (actual, expected) = outcomes(&graph, &decomposed(&graph, false), arguments).remove(0);
    let width = expected.ty().count() / arguments[0].ty().count();
    let wrong = (0..arguments[0].ty().count()).filter_map(|at| {
        let [a, e] =
            [&actual, &expected].map(|array| (0..width).map(|part| array.f64_at(at * width + part)).collect_vec());
        // Beside a part that overflowed, a quotient's other part is insignificant.
        let counts = |part: &f64| part.is_finite() || op == Op::Binary(BinaryOp::Div);
        let size = e.iter().filter(|part| counts(part)).map(|part| part.abs()).fold(least, f64::max);
        let close = |(a, e): (&f64, &f64)| {
            a == e || (a.is_nan() && e.is_nan()) || ((a - e).is_finite() && (a - e).abs() <= ulps * epsilon * size)
        };
        let operand = |array: &Literal| Literal::from_bits(TensorType::scalar(array.ty().element), [array.bits_at(at)]);
        (!a.iter().zip(&e).all(close))
            .then(|| format!("{:?}: {a:?}, not {e:?}", arguments.iter().map(operand).collect_vec()))
    });
    let wrong = wrong.collect_vec();
    assert!(wrong.is_empty(), "{} is wrong {} times:\n{}", op.name(), wrong.len(), wrong.iter().take(8).join("\n"));
}

#[test]
fn functions_over_the_whole_range() {
    use UnaryOp::*;
    let ops = [Abs, Neg, Sign, Real, Imag, Sqrt, Rsqrt, Exp, Expm1, Log, Log2, Log1p, Logistic, Sin, Cos, Tan, Tanh];
    for (element, op) in iproduct!([C64, C128], ops) {
        let operands = combinations(element, &parts(element, &[1e-5, 0.3, 0.6, 0.8, 1.0, 1.57, 4.0, 25.0]), 1);
        check_function(Op::Unary(op), &operands, 4.0);
    }
}

#[test]
fn division_and_order_over_the_whole_range() {
    for element in [C64, C128] {
        check_function(Op::Binary(BinaryOp::Div), &combinations(element, &parts(element, &[0.7]), 2), 4.0);
        let operands = combinations(element, &[-1.0, 0.0, 2.0, f64::NAN], 2);
        let comparisons = Direction::ALL.iter().map(|&direction| Op::Compare { direction, total_order: false });
        comparisons
            .chain([BinaryOp::Max, BinaryOp::Min].map(Op::Binary))
            .for_each(|op| check_function(op, &operands, 0.0));
    }
}

#[test]
fn functions_of_moderate_numbers() {
    use BinaryOp::*;
    for element in [C64, C128] {
        let operands = combinations(element, &[-2.3, -1.0, 0.0, 0.4, 1.0], 2);
        [Add, Sub, Mul].into_iter().for_each(|op| check_function(Op::Binary(op), &operands, 2.0));
        // Nothing is wider than f64, where a power magnifies the logarithm's error by |w log z|, here up to 10.
        check_function(Op::Binary(Pow), &operands, if element == C64 { 2.0 } else { 20.0 });
        // A zero `y` would lie on the branch cut.
        check_function(Op::Binary(Atan2), &combinations(element, &[-2.3, -0.9, 0.4, 1.1], 2), 8.0);
        [UnaryOp::Cbrt, UnaryOp::Exp2].into_iter().for_each(|op| check_function(Op::Unary(op), &operands[..1], 4.0));
    }
}

#[test]
fn parts_pass_through_loops_branches_sorts_and_moves() {
    let mut random = Random::new(0);
    let arguments = [Literal::integer(I32, 0), random.integers(C64, &[6], -2, 2), random.integers(C64, &[6], -2, 2)];
    let condition = Arc::new(graph_of(&arguments, |b, p| vec![b.compare_with(Direction::Lt, p[0], 3.0)]));
    let body = Arc::new(graph_of(&arguments, |b, p| {
        let branches = [BinaryOp::Mul, BinaryOp::Sub].map(|op| Arc::new(single(Op::Binary(op), &arguments[1..])));
        vec![b.binary_with(BinaryOp::Add, p[0], 1.0), b.op(Op::Case(branches.into()), p)]
    }));
    let graph = graph_of(&arguments, |b, p| {
        let looped = b.push(Op::While { condition, body }, p);
        let comparator = region(&[C64, C64, I32, I32], |b, p| vec![b.compare(Direction::Lt, p[0], p[1])]);
        let order = b.iota(I32, &[6], 0);
        let sorted = b.push(Op::Sort { axis: 0, comparator }, &[looped[1], order]);
        let (taken, filler) = (b.take(p[2], sorted[1]), b.constant(array(C64, &[], |part| part as f64 + 2.0)));
        let (padded, counted) = (b.pad_axis(taken, filler, 0, 1, 0), b.iota(C64, &[2], 0));
        let joined = b.concatenate(&[padded, counted], 0);
        let (joined, product) = (b.op(Op::Barrier, &[joined]), b.reduce(BinaryOp::Mul, p[1], &[0]));
        vec![looped[0], sorted[0], b.convert(joined, C128), b.convert(joined, I8), b.convert(order, C64), product]
    });
    check_against(&graph, &decomposed(&graph, false), &arguments, 0.0);
}

#[test]
fn the_host_sends_and_receives_pairs() {
    let mut b = Builder::new();
    let token = b.op(Op::AfterAll, &[]);
    let received = b.push(Op::Recv { channel: 1, types: vec![TensorType::new(C128, &[3])] }, &[token]);
    b.push(Op::Send { channel: 2 }, &received);
    let core = decomposed(&b.finish(&[]), false);
    let (_, send) = core.nodes().next_back().unwrap();
    assert_eq!((&send.op, core.ty(send.operands[0])), (&Op::Send { channel: 2 }, &TensorType::new(F64, &[3, 2])));
}
