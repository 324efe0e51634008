//! The error of the elementary functions in ulps, which the crate's documentation tabulates.

use std::f64::consts::FRAC_PI_2;

use ferrox_ir::ElementType::{self, F32, F64};
use ferrox_ir::{BinaryOp, Literal, Op, TensorType, UnaryOp};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::harness::{interpret, simulate};

/// Set `FERROX_ULP_SAMPLES` to search harder.
fn samples() -> usize {
    std::env::var("FERROX_ULP_SAMPLES").map_or(20_000, |count| count.parse().unwrap())
}

/// From the whole range of the type, or from one of the ranges where functions change their method.
fn argument(element: ElementType, rng: &mut SmallRng) -> f64 {
    let format = element.float_format().unwrap();
    let unit = rng.random_range(-1.0..1.0);
    match rng.random_range(0..8) {
        0 | 1 => format.decode(rng.random()),
        2 | 3 => unit * 1.5,
        4 => unit * 7.0,
        5 => unit * f64::from(format.bias) * 1.2,
        6 => 1.0 + unit * 2f64.powi(rng.random_range(-24..0)),
        _ => (unit * 2f64.powi(rng.random_range(0..45))).round() * FRAC_PI_2,
    }
}

fn operands(op: &Op, element: ElementType) -> Vec<Literal> {
    let (rng, ty) = (&mut SmallRng::seed_from_u64(1), TensorType::new(element, &[samples()]));
    let first = Literal::from_f64(ty.clone(), (0..ty.count()).map(|_| argument(element, rng)));
    let range = f64::from(element.float_format().unwrap().bias) * 1.2;
    let second = |at: usize| match op {
        // Spreads the results over the type's range, where the logarithm's error is magnified most.
        Op::Binary(BinaryOp::Pow) if rng.random() => rng.random_range(-range..range) / first.f64_at(at).abs().log2(),
        _ => argument(element, rng),
    };
    let second = Literal::from_f64(ty.clone(), (0..ty.count()).map(second));
    if matches!(op, Op::Binary(_)) { vec![first, second] } else { vec![first] }
}

fn reference(op: &Op, operands: &[Literal]) -> Literal {
    match (op, operands) {
        // The libm crate's powers are hundreds of ulps out for a base near 1 and an exponent beyond 2^31.
        (Op::Binary(BinaryOp::Pow), [x, y]) => {
            Literal::from_f64(x.ty().clone(), (0..x.ty().count()).map(|at| x.f64_at(at).powf(y.f64_at(at))))
        }
        _ => interpret(op, operands).unwrap(),
    }
}

/// Against a reference in f64. Infinity counts as the number after the greatest.
fn worst_error(op: &Op, operands: &[Literal], special_functions: bool) -> (f64, Vec<f64>) {
    let ty = operands[0].ty();
    let format = ty.element.float_format().unwrap();
    let wide: Vec<_> =
        operands.iter().map(|x| interpret(&Op::Convert(F64), std::slice::from_ref(x)).unwrap()).collect();
    let (actual, expected) = (simulate(op, operands, ty, special_functions), reference(op, &wide));
    let limit = 2f64.powi(format.bias + 1).min(f64::MAX);
    let error = |at: usize| {
        let [actual, expected] = [&actual, &expected].map(|result| result.f64_at(at).clamp(-limit, limit));
        if actual.is_nan() || expected.is_nan() {
            return if actual.is_nan() && expected.is_nan() { 0.0 } else { f64::INFINITY };
        }
        let binade = f64::from_bits(expected.abs().to_bits() >> 52 << 52).max(format.decode(1 << format.mantissa_bits));
        (actual - expected).abs() / binade * 2f64.powi(format.mantissa_bits as i32)
    };
    let (error, at) = (0..ty.count()).map(|at| (error(at), at)).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
    (error, wide.iter().map(|operand| operand.f64_at(at)).collect())
}

/// The rows of the table in the documentation.
fn documented_bounds() -> Vec<(Op, Vec<f64>)> {
    let row = |line: &str| {
        let mut cells = line.strip_prefix("| ")?.split_terminator('|').map(str::trim);
        let name = cells.next()?;
        let unary = UnaryOp::ALL.iter().map(|&op| Op::Unary(op));
        let op = unary.chain(BinaryOp::ALL.iter().map(|&op| Op::Binary(op))).find(|op| op.name() == name)?;
        Some((op, cells.map(|bound| bound.parse().unwrap()).collect()))
    };
    include_str!("../../../../../docs/compatibility.md").lines().filter_map(row).collect()
}

#[test]
fn errors_are_within_the_documented_bounds() {
    let (table, mut excesses) = (documented_bounds(), Vec::new());
    assert_eq!(table.len(), 19);
    for (op, bounds) in table {
        for (column, (element, special_functions)) in [(F32, true), (F32, false), (F64, false)].into_iter().enumerate()
        {
            let (error, at) = worst_error(&op, &operands(&op, element), special_functions);
            if error > bounds[column] {
                excesses.push(format!("{} in column {column}: {error:.3} ulps at {at:?}", op.name()));
            }
        }
    }
    assert!(excesses.is_empty(), "{}", excesses.join("\n"));
}

#[test]
fn angles_nearest_to_multiples_of_a_quarter_turn_are_reduced() {
    for (element, angle) in [(F32, 16367173.0 * 2f64.powi(72)), (F64, 6381956970095103.0 * 2f64.powi(797))] {
        let angles = [Literal::from_f64(TensorType::new(element, &[3]), [angle, -angle, 2.0 * angle])];
        for op in [UnaryOp::Sin, UnaryOp::Cos, UnaryOp::Tan] {
            assert!(worst_error(&Op::Unary(op), &angles, true).0 <= 2.0, "{op:?} of {element}");
        }
    }
}
