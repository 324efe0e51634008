//! CHLO functions, against values computed to 40 digits.

use crate::evaluate;

/// A function, an argument that f32 holds exactly, and the result.
#[rustfmt::skip]
const VALUES: &[(&str, f64, f64)] = &[
    ("acos", -0.75, 2.4188584057763776),
    ("acos", 0.9990234375, 0.04419777114571532),
    ("acosh", 1.0009765625, 0.044190578083110096),
    ("acosh", 1.2676506002282294e30, 70.00786523655448),
    ("asin", 9.5367431640625e-07, 9.536743164063946e-07),
    ("asin", -0.9375, -1.2153751251046732),
    ("asinh", -0.0009765625, -0.0009765623447796375),
    ("asinh", 1.2676506002282294e30, 70.00786523655448),
    ("atan", -3.5, -1.2924966677897853),
    ("atanh", 0.0009765625, 0.000976562810441036),
    ("atanh", -0.9375, -1.7169936022425731),
    ("bessel_i1e", -0.125, -0.05526385324160324),
    ("bessel_i1e", 9.5, 0.12413824765488178),
    ("bessel_i1e", 40.0, 0.062482229074442064),
    ("cosh", 0.5, 1.1276259652063807),
    ("cosh", -89.0, 2.2448064095871728e38),
    ("digamma", 0.125, -8.388492663295855),
    ("digamma", 1.4609375, -0.0006724023902428804),
    ("digamma", 7.5, 1.9467574842460869),
    ("digamma", 25.0, 3.198742512851974),
    ("digamma", -2.25, 4.158583564657972),
    ("erf_inv", 0.0625, 0.05544594877278202),
    ("erf_inv", -0.998046875, -2.190099968353768),
    ("erf_inv", 0.9999990463256836, 3.465505025803331),
    ("erfc", -1.5, 1.9661051464753108),
    ("erfc", 0.75, 0.28884436634648486),
    ("erfc", 8.25, 1.8735664705504997e-31),
    ("lgamma", -0.25, 1.589575312551186),
    ("lgamma", 1.0078125, -0.0044594880379522995),
    ("lgamma", 6.75, 6.115915891431546),
    ("lgamma", 40.5, 108.47307506906539),
    ("lgamma", -7.25, -7.54188344347575),
    ("sinh", 0.0009765625, 0.0009765626552204365),
    ("sinh", -89.0, -2.2448064095871728e38),
];

/// The real and imaginary parts at -1.5 + 0.25i.
const COMPLEX_VALUES: &[(&str, f64, f64)] = &[
    ("acos", 2.925421937341255, -0.9937304660372428),
    ("acosh", 0.9937304660372428, 2.925421937341255),
    ("asin", -1.3546256105463585, 0.9937304660372428),
    ("asinh", -1.202745551643968, 0.13819517113326382),
    ("atan", -0.9916033841961419, 0.07605284360074788),
    ("atanh", -0.7514206511017898, 1.3888068485400746),
    ("cosh", 2.279278897160741, -0.526792167549771),
    ("sinh", -2.063085313334642, 0.5819954525995883),
];

fn apply(name: &str, element: &str, arguments: &[String]) -> f64 {
    let constant = |(index, value)| format!("%{index} = stablehlo.constant dense<{value}> : !t\n");
    let constants: String = arguments.iter().enumerate().map(constant).collect();
    let operands = if arguments.len() == 1 { "%0 : !t" } else { "%0, %1 : !t, !t" };
    let body = format!("{constants} %y = chlo.{name} {operands} -> !t return %y : !t");
    evaluate(&format!("!t = tensor<{element}> func.func @main() -> !t {{ {body} }}"))[0][0]
}

fn assert_close(name: &str, actual: f64, expected: f64, epsilon: f64) {
    assert!((actual - expected).abs() <= 4.0 * epsilon * expected.abs(), "{name}: {actual} is not {expected}");
}

#[test]
fn real_functions_are_accurate() {
    for (element, epsilon) in [("f32", f32::EPSILON.into()), ("f64", f64::EPSILON)] {
        for &(name, argument, expected) in VALUES {
            assert_close(name, apply(name, element, &[format!("{argument:e}")]), expected, epsilon);
        }
        let arguments = ["3.0".into(), "0.75".into()];
        assert_close("zeta", apply("zeta", element, &arguments), 2.6513166081688198, epsilon);
        assert_close("polygamma", apply("polygamma", element, &arguments), 19.7633125348506, epsilon);
    }
}

#[test]
fn complex_functions_are_accurate() {
    for &(name, real, imag) in COMPLEX_VALUES {
        let parts = evaluate(&format!(
            "func.func @main() -> (tensor<f64>, tensor<f64>) {{
              %z = stablehlo.constant dense<(-1.5, 0.25)> : tensor<complex<f64>>
              %w = chlo.{name} %z : tensor<complex<f64>> -> tensor<complex<f64>>
              %0 = stablehlo.real %w : (tensor<complex<f64>>) -> tensor<f64>
              %1 = stablehlo.imag %w : (tensor<complex<f64>>) -> tensor<f64>
              return %0, %1 : tensor<f64>, tensor<f64>
            }}"
        ));
        assert_close(name, parts[0][0], real, f64::EPSILON);
        assert_close(name, parts[1][0], imag, f64::EPSILON);
    }
}

#[test]
fn edge_cases_are_exact() {
    for (name, element, arguments, expected) in [
        ("erf_inv", "f32", &["-1.0"][..], f64::NEG_INFINITY),
        ("erfc", "f32", &["0x7F800000"], 0.0),
        ("lgamma", "f16", &["-3.0"], f64::INFINITY),
        ("lgamma", "f32", &["2.0"], 0.0),
        ("square", "i32", &["-7"], 49.0),
        ("next_after", "bf16", &["-1.0", "5.0"], -255.0 / 256.0),
        ("next_after", "f64", &["0.0", "-1.0"], -5e-324),
        ("mulhi", "i8", &["-100", "100"], -40.0),
        ("mulhi", "i64", &["-4611686018427387904", "9"], -3.0),
        ("mulhi", "ui64", &["0xFFFFFFFFFFFFFFFF", "9"], 8.0),
        ("broadcast_subtract", "f32", &["1.0", "3.0"], -2.0),
    ] {
        let arguments: Vec<_> = arguments.iter().map(ToString::to_string).collect();
        assert_eq!(apply(name, element, &arguments), expected, "{name} of {arguments:?}");
    }
}
