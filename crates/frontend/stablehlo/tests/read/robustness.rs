//! No input makes the reader panic, overflow its stack or run on without end.

use ferrox_ir::verify;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::{error, fixtures, read};

fn mutate(source: &mut Vec<u8>, random: &mut SmallRng) {
    let (at, other) = (random.random_range(0..source.len()), random.random_range(0..source.len()));
    let digit = source[at..].iter().position(u8::is_ascii_digit).map_or(at, |offset| at + offset);
    match random.random_range(0..6) {
        0 => source[at] = random.random(),
        1 => source[at] ^= 1 << random.random_range(0..8),
        2 => source[at] = source[other],
        3 => source[digit] = random.random_range(b'0'..=b'9'),
        4 => drop(source.splice(digit..=digit, *b"9223372036854775807")),
        _ => drop(source.drain(at..source.len().min(at + other % 16))),
    }
}

#[test]
fn mutated_programs_are_read_or_refused() {
    let mut random = SmallRng::seed_from_u64(1);
    for original in fixtures::ALL.as_flattened() {
        let mut accepted = 0;
        for _ in 0..2000 {
            let mut source = original.to_vec();
            for _ in 0..random.random_range(1..=3) {
                mutate(&mut source, &mut random);
            }
            if let Ok(module) = ferrox_stablehlo::read(&source, "mutant") {
                verify(&module.main).unwrap();
                accepted += 1;
            }
        }
        assert!(accepted > 0, "no mutant reached the end of the importer");
    }
}

#[test]
fn truncated_bytecode_is_refused() {
    for [_, bytecode] in fixtures::ALL {
        assert!((0..bytecode.len()).all(|length| ferrox_stablehlo::read(&bytecode[..length], "part").is_err()));
    }
}

#[test]
fn deep_text_is_refused() {
    for (start, opening) in [
        ("", "module {"),
        ("", "\"a.b\"() ({"),
        ("#a = ", "["),
        ("#a = loc(", "callsite("),
        ("#a = loc(", "fused["),
        ("!a = ", "tuple<"),
        ("!a = ", "("),
        ("stablehlo.convolution() ", "window = {"),
    ] {
        let message = error(start.to_owned() + &opening.repeat(100_000));
        assert!(message.contains("nested more than"), "{message}");
    }
}

/// Functions of which each calls the next with `body`, where `NEXT` is its name.
fn chain(length: usize, body: &str) -> String {
    let function = |name: String, body: &str| format!("func.func @{name}(%x: !t) -> !t {{ {body} return %y : !t }}\n");
    let callers =
        (0..length).map(|index| function(format!("f{index}"), &body.replace("NEXT", &format!("@f{}", index + 1))));
    let ends = [
        function("main".into(), "%y = call @f0(%x) : (!t) -> !t"),
        function(format!("f{length}"), "%y = stablehlo.negate %x : !t"),
    ];
    callers.chain(ends).fold("!t = tensor<i32>\n".into(), |text, function| text + &function)
}

#[test]
fn calls_nest_deeply_but_not_without_end() {
    let call = "%y = call NEXT(%x) : (!t) -> !t";
    assert_eq!(read(chain(250, call)).main.nodes().len(), 2);
    assert!(error(chain(1000, call)).contains("nested more than"));
    let branch = format!("%y = \"stablehlo.case\"(%x) ({{ {call} stablehlo.return %y : !t }}) : (!t) -> !t");
    assert!(read(chain(140, &branch)).main.any_node(&|_, node| node.op.name() == "negate"));
    assert!(error(chain(1000, &branch)).contains("nested more than"));
}

#[test]
fn inlining_is_bounded() {
    let wide = format!("%t = stablehlo.tuple {}%x : tuple<{}!t>", "%x, ".repeat(500), "!t, ".repeat(500));
    let twice = format!("{wide} %a = call NEXT(%x) : (!t) -> !t %y = call NEXT(%a) : (!t) -> !t");
    assert!(error(chain(60, &twice)).contains("more than the limit of 16777216 operations"));
}

#[test]
fn a_size_beyond_a_limit_names_it() {
    let taking = |shape: &str| format!("func.func @main(%x: tensor<{shape}f32>) {{ return }}");
    read(taking(&"1x".repeat(128)));
    read(taking("268435456x0x268435456x"));
    assert!(error(taking(&"1x".repeat(129))).contains("129 axes, and the limit is 128"));
    assert!(error(taking("4294967296x0x4294967296x")).contains("the limit of 2^56 elements"));

    let padded = "func.func @main(%x: tensor<2xf32>, %y: tensor<f32>) {
        %z = stablehlo.pad %x, %y, low = [-9223372036854775807], high = [9223372036854775807], interior = [0]
            : (tensor<2xf32>, tensor<f32>) -> tensor<2xf32>
        return
    }";
    assert!(error(padded).contains("a padded axis spans more than the limit of 2^56 elements"));
}
