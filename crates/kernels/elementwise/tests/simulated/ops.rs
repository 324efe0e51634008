//! Every op on every type, at special and random values.

use ferrox_ir::{BinaryOp, Direction, ElementType, Literal, Op, UnaryOp};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::harness::{array, interpret, simulate};

fn real_types() -> impl Iterator<Item = ElementType> {
    ElementType::ALL.iter().copied().filter(|element| !element.is_complex() && element.bits() > 0)
}

fn specials(element: ElementType) -> Vec<u64> {
    let Some(format) = element.float_format() else {
        let (least, greatest) = element.integer_range();
        let small = [0, 1, -1, 2, -2, 3, 7, -7, 8, 15, 16, 31, 32, 33, 63, 64, 65, 256, 1 << 32];
        return small.into_iter().chain([least, least + 1, greatest, greatest - 1]).map(|value| value as u64).collect();
    };
    let values =
        [0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 10.0, 255.0, 1e10, f64::INFINITY, f64::NAN].map(|v| format.encode(v));
    let (least_normal, half) = (1 << format.mantissa_bits, format.encode(0.5));
    let edges = [1, least_normal - 1, least_normal, half - 1, format.max_finite(), format.sign_bit() - 1];
    values.into_iter().chain(edges).flat_map(|bits| [bits, bits ^ format.sign_bit()]).collect()
}

/// Any bits, moderate values, or either close to a tie when rounded to fewer digits.
fn random(element: ElementType, rng: &mut SmallRng) -> u64 {
    let bits = match (element.float_format(), rng.random()) {
        (_, true) => rng.random(),
        (Some(format), false) => format.encode(rng.random_range(-2.0..2.0) * 2f64.powi(rng.random_range(-12..12))),
        (None, false) => (rng.random::<i64>() >> rng.random_range(0..64)) as u64,
    };
    let dropped = rng.random_range(0..element.bits());
    if rng.random() { bits } else { (bits >> dropped << dropped).wrapping_add_signed(rng.random_range(-1..=1)) }
}

/// Every combination of special values, and then random ones.
fn operands(element: ElementType, arity: u32, randoms: usize) -> Vec<Literal> {
    let (specials, rng) = (specials(element), &mut SmallRng::seed_from_u64(element as u64));
    let combinations = specials.len().pow(arity);
    let mut operand = |position| {
        let special = |at: usize| specials[at / specials.len().pow(position) % specials.len()];
        array(element, (0..combinations).map(special).chain((0..randoms).map(|_| random(element, rng))))
    };
    (0..arity).map(&mut operand).collect()
}

/// How many representable values a result may be from the interpreter's.
fn tolerance(op: &Op, element: ElementType, special_functions: bool) -> u64 {
    use UnaryOp::*;
    match op {
        _ if !element.is_float() => 0,
        Op::Binary(BinaryOp::Div) => u64::from(special_functions && element.float_format().unwrap().exponent_bits == 8),
        Op::Unary(Erfc) if element.bits() >= 32 => 5,
        Op::Binary(BinaryOp::Pow | BinaryOp::Atan2)
        | Op::Unary(
            Cbrt | Cos | Erf | Erfc | Exp | Exp2 | Expm1 | Log | Log1p | Log2 | Logistic | Rsqrt | Sin | Tan | Tanh,
        ) => {
            if element.bits() >= 32 {
                2
            } else {
                1
            }
        }
        _ => 0,
    }
}

fn agree(element: ElementType, actual: u64, expected: u64, tolerance: u64) -> bool {
    match element.float_format().map(|format| (format.decode(actual), format.decode(expected))) {
        Some((actual, expected)) if actual.is_nan() || expected.is_nan() => actual.is_nan() && expected.is_nan(),
        Some((actual, expected)) if actual.is_infinite() || expected.is_infinite() => actual == expected,
        _ => actual.abs_diff(expected) <= tolerance,
    }
}

/// Checks nothing if the op is not defined on the operands.
fn check(op: &Op, operands: &[Literal]) {
    let Some(expected) = interpret(op, operands) else { return };
    let element = expected.ty().element;
    let may_differ = element.is_float() && matches!(op, Op::Unary(_) | Op::Binary(_));
    let converts = matches!(op, Op::Convert(_));
    for special_functions in [false].into_iter().chain((may_differ || converts).then_some(true)) {
        let actual = simulate(op, operands, expected.ty(), special_functions);
        let tolerance = tolerance(op, element, special_functions);
        // This format has no zero, so a result that underflows f32 becomes a NaN and not its least value.
        let underflows = |at| may_differ && element == ElementType::F8E8M0Fnu && expected.bits_at(at) == 0;
        for at in (0..expected.ty().count()).filter(|&at| !(underflows(at) && actual.f64_at(at).is_nan())) {
            let show = |literal: &Literal| format!("{:e} ({:#x})", literal.f64_at(at), literal.bits_at(at));
            assert!(
                agree(element, actual.bits_at(at) as u64, expected.bits_at(at) as u64, tolerance),
                "{op:?} of {} {:?} is {}, not {}; special functions: {special_functions}",
                operands[0].ty().element,
                operands.iter().map(show).collect::<Vec<_>>(),
                show(&actual),
                show(&expected),
            );
        }
    }
}

fn check_on_every_type(ops: impl IntoIterator<Item = Op>, arity: u32, randoms: usize) {
    let ops: Vec<_> = ops.into_iter().collect();
    for element in real_types() {
        let operands = operands(element, arity, randoms);
        ops.iter().for_each(|op| check(op, &operands));
    }
}

fn binary_ops() -> impl Iterator<Item = Op> {
    BinaryOp::ALL.iter().filter(|&&op| op != BinaryOp::Complex).map(|&op| Op::Binary(op))
}

#[test]
fn unary() {
    check_on_every_type(UnaryOp::ALL.iter().map(|&op| Op::Unary(op)), 1, 1000);
}

#[test]
fn binary() {
    check_on_every_type(binary_ops(), 2, 1500);
}

#[test]
fn binary_with_a_constant() {
    for element in real_types().filter(|element| element.bits() >= 16 || !element.is_float()) {
        let variable = operands(element, 1, 200).remove(0);
        for bits in specials(element) {
            let constant = array(element, vec![bits; variable.ty().count()]);
            binary_ops().for_each(|op| check(&op, &[variable.clone(), constant.clone()]));
            check(&Op::Binary(BinaryOp::Pow), &[constant, variable.clone()]);
        }
    }
}

#[test]
fn comparisons() {
    let orders = |&direction| [false, true].map(|total_order| Op::Compare { direction, total_order });
    check_on_every_type(Direction::ALL.iter().flat_map(orders), 2, 300);
}

#[test]
fn fma_rounds_once() {
    for element in real_types().filter(|element| element.is_float()) {
        check(&Op::Fma, &operands(element, 3, 4000));
    }
}

#[test]
fn conversions() {
    check_on_every_type(real_types().map(Op::Convert), 1, 3000);
}

#[test]
fn conversions_of_8_bit_floats_at_every_value() {
    use ElementType::{Bf16, F8E4M3Fn, F8E5M2, F16, F32};
    for (float8, wide) in [F8E4M3Fn, F8E5M2].into_iter().flat_map(|float8| [Bf16, F16, F32].map(|wide| (float8, wide)))
    {
        check(&Op::Convert(wide), &[array(float8, 0..1 << 8)]);
        check(&Op::Convert(float8), &[array(wide, (0..1 << 16).map(|bits| bits << (wide.bits() - 16)))]);
    }
}

#[test]
fn reduced_precision() {
    let widths = [(1, 0), (2, 1), (3, 9), (4, 3), (5, 2), (5, 10), (8, 7), (8, 23), (11, 0), (11, 52), (40, 70)];
    let op = |(exponent_bits, mantissa_bits)| Op::ReducePrecision { exponent_bits, mantissa_bits };
    check_on_every_type(widths.map(op), 1, 1000);
}

#[test]
fn bitcast_and_select_keep_every_bit() {
    for element in real_types() {
        let values = operands(element, 2, 300);
        let condition = array(ElementType::Bool, 0..values[0].ty().count() as u64);
        let bitcasts =
            real_types().filter(|to| to.bits() == element.bits()).map(|to| (Op::Bitcast(to), values[..1].to_vec()));
        for (op, operands) in bitcasts.chain([(Op::Select, [&[condition], &values[..]].concat())]) {
            let expected = interpret(&op, &operands).unwrap();
            assert!(simulate(&op, &operands, expected.ty(), true) == expected, "{op:?} of {element}");
        }
    }
}

#[test]
fn functions_at_every_bf16() {
    let every = [array(ElementType::Bf16, 0..1 << 16)];
    for op in [UnaryOp::Exp, UnaryOp::Log, UnaryOp::Log2, UnaryOp::Logistic, UnaryOp::Tanh] {
        check(&Op::Unary(op), &every);
    }
}

#[test]
fn whole_quotients_and_powers_are_exact() {
    let pairs =
        |keep: fn(u64, u64) -> Option<(u64, u64)>| (1..200).flat_map(move |x| (1..200).filter_map(move |y| keep(x, y)));
    let quotients: Vec<_> = pairs(|x, y| Some((x * y, y))).collect();
    let powers: Vec<_> =
        pairs(|x, y| x.checked_pow(y as u32).filter(|&power| power < 1 << 24).map(|_| (x, y))).collect();
    let by_constant: Vec<_> = (1..5000).map(|x| (41 * x, 41)).collect();
    for (op, pairs) in [(BinaryOp::Div, quotients), (BinaryOp::Div, by_constant), (BinaryOp::Pow, powers)] {
        for (element, special_functions) in
            [(ElementType::F32, true), (ElementType::F32, false), (ElementType::F64, false)]
        {
            let encode = |value: u64| element.float_format().unwrap().encode(value as f64);
            let (xs, ys): (Vec<_>, Vec<_>) = pairs.iter().map(|&(x, y)| (encode(x), encode(y))).unzip();
            let (op, operands) = (Op::Binary(op), [array(element, xs), array(element, ys)]);
            let expected = interpret(&op, &operands).unwrap();
            assert!(simulate(&op, &operands, expected.ty(), special_functions) == expected, "{op:?} of {element}");
        }
    }
}
