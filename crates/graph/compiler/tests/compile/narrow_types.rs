use ferrox_compiler::Options;
use ferrox_device_model::Target;
use ferrox_ir::{ElementType, Literal, TensorType};

use crate::{after_for, module};

/// The element types of the only dot's operands and result, and its precision, on that card.
fn dot_on(card: &str, text: &str) -> String {
    let target = Target::named(card).unwrap_or_else(Target::cpu);
    let graph = after_for(&target, "narrow-types", text);
    let definition = |name: &str| Some(graph.split_once(&format!("{name}: "))?.1);
    let element = |definition: &str| definition.split('[').next().unwrap().to_owned();
    let words: Vec<_> = graph.lines().find(|line| line.contains("= dot")).unwrap().split_whitespace().collect();
    let [lhs, rhs] = [words[4], words[5]].map(|name| element(definition(name.trim_end_matches(',')).unwrap()));
    format!("{lhs} {rhs} {} {}", element(words[1]), words[words.len() - 1])
}

/// `(a * s) @ (b * t).T` in `wide`, of squares whose scales vary along `axes`.
fn dequantised(size: usize, [a, b]: [&str; 2], wide: &str, axes: &str, precision: &str) -> String {
    let (scale, square) = (if axes.is_empty() { String::new() } else { format!("{size}x") }, format!("{size}x{size}x"));
    format!(
        "(%a: <{square}{a}>, %b: <{square}{b}>, %s: <{scale}{wide}>, %t: <{scale}{wide}>) -> <{square}{wide}> {{
        %0 = s.convert %a : (<{square}{a}>) -> <{square}{wide}>
        %1 = s.convert %b : (<{square}{b}>) -> <{square}{wide}>
        %2 = s.broadcast_in_dim %s, dims = [{axes}] : (<{scale}{wide}>) -> <{square}{wide}>
        %3 = s.broadcast_in_dim %t, dims = [{axes}] : (<{scale}{wide}>) -> <{square}{wide}>
        %4 = s.multiply %0, %2 : <{square}{wide}>
        %5 = s.multiply %3, %1 : <{square}{wide}>
        %6 = s.transpose %5, dims = [1, 0] : (<{square}{wide}>) -> <{square}{wide}>
        %7 = s.dot_general %4, %6, contracting_dims = [1] x [0], precision = [{precision}, {precision}]
            : (<{square}{wide}>, <{square}{wide}>) -> <{square}{wide}>
        return %7 : <{square}{wide}> }}"
    )
}

const FLOAT8S: [&str; 2] = ["f8E5M2", "f8E4M3FN"];

#[test]
fn fp8_operands_stay_narrow_if_the_matmul_is_large_and_the_card_multiplies_them() {
    let dot = |card, size| dot_on(card, &dequantised(size, FLOAT8S, "bf16", "", "DEFAULT"));
    assert_eq!([dot("H100", 1024), dot("L4", 1024)], ["f8e5m2 f8e4m3fn f32 default"; 2]);
    assert_eq!([dot("H100", 256), dot("A100", 1024), dot("cpu", 1024)], ["bf16 bf16 bf16 default"; 3]);
}

#[test]
fn fp8_accumulates_fast_only_where_xla_does() {
    let dot = |wide, axes, precision| dot_on("H100", &dequantised(1024, FLOAT8S, wide, axes, precision));
    assert_eq!([dot("f32", "", "HIGHEST"), dot("bf16", "0", "DEFAULT")], ["f8e5m2 f8e4m3fn f32 highest"; 2]);
    assert_eq!(dot("f32", "0", "HIGHEST"), "f32 f32 f32 highest");
}

#[test]
fn a_scale_that_varies_along_k_stays_in_front_of_the_matmul() {
    let dot = |axes| dot_on("H100", &dequantised(1024, ["i8", "ui8"], "bf16", axes, "DEFAULT"));
    assert_eq!([dot("0"), dot("1")], ["s8 u8 s32 default", "bf16 bf16 bf16 default"]);
}

#[test]
fn widened_integers_are_multiplied_as_bytes_unless_that_could_overflow() {
    let dot = |k: usize, narrow: &str, wide: &str| {
        let text = format!(
            "(%a: <4x{k}x{narrow}>) -> <4x4x{wide}> {{
            %0 = s.convert %a : (<4x{k}x{narrow}>) -> <4x{k}x{wide}>
            %1 = s.dot_general %0, %0, contracting_dims = [1] x [1] : (<4x{k}x{wide}>, <4x{k}x{wide}>) -> <4x4x{wide}>
            return %1 : <4x4x{wide}> }}"
        );
        dot_on("cpu", &text)
    };
    assert_eq!([dot(1 << 17, "i8", "i32"), dot(64, "i8", "i64"), dot(64, "i4", "i32")], ["s8 s8 s32 default"; 3]);
    assert_eq!([dot(1 << 17, "i8", "i64"), dot(64, "i8", "ui32")], ["s64 s64 s64 default", "u32 u32 u32 default"]);
}

/// An f32 matmul by an algorithm that makes `passes` over parts of that type.
fn in_passes([m, k, n]: [usize; 3], part: &str, passes: usize) -> String {
    format!(
        "(%x: <{m}x{k}xf32>, %w: <{k}x{n}xf32>) -> <{m}x{n}xf32> {{
        %0 = s.dot_general %x, %w, contracting_dims = [1] x [0], algorithm =<lhs_precision_type = {part},
            rhs_precision_type = {part}, accumulation_type = f32, num_primitive_operations = {passes}>
            : (<{m}x{k}xf32>, <{k}x{n}xf32>) -> <{m}x{n}xf32>
        return %0 : <{m}x{n}xf32> }}"
    )
}

#[test]
fn an_algorithm_of_several_passes_is_split_only_where_that_is_faster() {
    let dot = |card, m, part, passes| dot_on(card, &in_passes([m, 4096, 4096], part, passes));
    assert_eq!([dot("H100", 4096, "bf16", 3), dot("A100", 4096, "bf16", 6)], ["bf16 bf16 f32 default"; 2]);
    assert_eq!(dot("H100", 4096, "tf32", 3), "f32 f32 f32 default");
    let whole = [dot("H100", 64, "bf16", 3), dot("RTX 4090", 4096, "bf16", 3), dot("cpu", 4096, "bf16", 3)];
    assert_eq!(whole, ["f32 f32 f32 bf16x3"; 3]);
}

#[test]
fn a_split_product_keeps_its_bits_its_infinities_and_its_nans() {
    // On this device splitting costs nothing, so even an outer product is split.
    let target = Target { bandwidth: f64::INFINITY, launch_seconds: 0.0, ..Target::h100() };
    let special = [0.0, 1.0, -2.0, f32::MAX.into(), f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    let values: Vec<f64> = (1..30).map(|n| f64::from((n as f32).sin() * 3.0)).chain(special).collect();
    let count = values.len();
    let vector = |dims: [usize; 2]| Literal::from_f64(TensorType::new(ElementType::F32, &dims), values.iter().copied());
    for (part, passes, bits) in [("bf16", 3, 13), ("bf16", 6, 20), ("bf16", 9, 22), ("tf32", 3, 19)] {
        let options = Options::default().ending_with("narrow-types").unwrap();
        let source = module(&in_passes([count, 1, count], part, passes));
        let graph = ferrox_compiler::optimise(&source.main, &target, &options).unwrap();
        assert!(graph.to_string().contains(&format!("[{count},{passes}] = concatenate")), "{graph}");
        let product = ferrox_interp::evaluate(&graph, &[vector([count, 1]), vector([1, count])]).unwrap().remove(0);
        for at in 0..count * count {
            let (actual, exact) = (product.f64_at(at), values[at / count] * values[at % count]);
            let is_good = match f64::from(exact as f32) {
                rounded if rounded.is_nan() => actual.is_nan(),
                rounded if rounded.is_infinite() => actual == rounded,
                _ => (actual - exact).abs() <= exact.abs() * 0.5f64.powi(bits),
            };
            assert!(is_good, "{passes} passes of {part} give {actual} for {exact}");
        }
    }
}
