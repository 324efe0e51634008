use ferrox_ir::ElementType::{C128, F32, F64, I8};
use ferrox_ir::Op;

use super::*;

const TEXT: &str = r#"
    entries { key: "sm_80"  # "a card"

              value { entries {
                instruction {
                  opcode: "log-plus-one"
                  shape { element_type: F32 }
                }
                clock_cycles: 11
              }
                      entries { instruction { opcode: "divide" shape { element_type: S8 } } clock_cycles: 50 }
                      entries { instruction { opcode: "divide" shape { element_type: S8 } } clock_cycles: 60 }
              }
    }
    entries: < value: { entries: [
        { instruction { name: "a \"b\"", opcode: 'sqrt'; shape { dimensions: [1, 2] element_type: C128 } } },
        { instruction { opcode: "sine" shape { element_type: F64 } } clock_cycles: 400 throughput: 2.5e0 }
    ] } key: "sm_86" >
"#;

fn card(name: &str, major: u32, minor: u32) -> Target {
    Target { name: name.into(), architecture: Architecture::Gpu(Capability { major, minor }), ..Target::h100() }
}

fn one_row(row: &str) -> String {
    format!("entries {{ key: \"sm_90\" value {{\nentries {{ {row} }} }} }}")
}

#[test]
fn a_device_gets_its_own_table_or_the_default() {
    let profiles = OpProfiles::load(TEXT, "sm_86").unwrap();
    let own = profiles.get(&card("A100", 8, 0));
    assert_eq!(own[&("log-plus-one", F32)], OpTiming { clock_cycles: 11, throughput: None });
    assert_eq!((own[&("divide", I8)].clock_cycles, own.len()), (60, 2));
    let default = profiles.get_default();
    assert_eq!(default[&("sine", F64)], OpTiming { clock_cycles: 400, throughput: Some(2.5) });
    assert_eq!(default[&("sqrt", C128)].clock_cycles, 0);
    for other in [card("T4", 7, 5), Target::cpu()] {
        assert_eq!(profiles.get(&other), default);
    }
}

#[test]
fn profiles_are_named_as_in_xla() {
    let targets = [Target::h100(), card("NVIDIA B200", 10, 0), card("NVIDIA B300", 10, 3), Target::cpu()];
    assert_eq!(targets.map(|target| target.profile_name()), ["sm_90", "sm_100_B200", "sm_103", "<unknown>"]);
}

#[test]
fn what_is_written_reads_back() {
    let profiles = OpProfiles::load(&TEXT.replace('\n', "\r\n"), "sm_80").unwrap();
    assert_eq!(OpProfiles::load(&TEXT.replace('\n', "\r"), "sm_80").as_ref(), Ok(&profiles));
    assert_eq!(OpProfiles::load(&profiles.to_string(), "sm_80"), Ok(profiles));
}

#[test]
fn mistakes_are_errors_that_say_where() {
    let add = r#"instruction { opcode: "add" shape { element_type: F32 } }"#;
    for (text, message) in [
        (TEXT.into(), r#"there is no table for the default profile, "sm_90""#),
        (one_row(&add.replace("add", "sum")), r#"line 2, column 25: unknown elementwise opcode "sum""#),
        (one_row(&add.replace("F32", "F33")), r#"line 2, column 47: unknown element type "F33""#),
        (one_row(&format!("{add} cycles: 1")), "line 2, column 69: unknown field `cycles`"),
        (one_row(&format!("{add} {add}")), "line 2, column 69: `instruction` is given twice"),
        (one_row(&format!("{add} throughput: 0")), "line 2, column 69: `throughput` must be a positive number"),
        (one_row("instruction: 3"), "line 2, column 11: `instruction` must be a message"),
        (one_row("clock_cycles: 3"), "line 2, column 1: `entries` has no `instruction`"),
        ("entries { key: \"sm_90 }\n".into(), "line 1, column 16: the string has no end"),
        ("entries {".into(), "line 1, column 10: expected a field's name, but found the end of the text"),
        ("a{".repeat(1000), "line 1, column 130: messages are nested too deeply"),
    ] {
        assert_eq!(OpProfiles::load(&text, "sm_90").unwrap_err().to_string(), message);
    }
    for (end, _) in TEXT.char_indices().take(TEXT.trim_end().len()) {
        assert!(OpProfiles::load(&TEXT[..end], "sm_86").is_err(), "cut at {end}");
    }
}

#[test]
fn costs_come_from_throughput_or_else_latency_or_else_an_estimate() {
    let row = |op, clock_cycles, throughput| ((op, F32), OpTiming { clock_cycles, throughput });
    let table = [row("add", 10, Some(64.0)), row("tanh", 900, Some(4.0)), row("sine", 500, None)];
    let profiles = OpProfiles::single("sm_90".into(), table.into());
    let [gpu, cpu] = [Target::h100(), Target::cpu()].map(|target| target.with_op_profiles(&profiles));
    let costs =
        |target: &Target| [UnaryOp::Tanh, UnaryOp::Sin, UnaryOp::Log].map(|op| target.op_cost(&Op::Unary(op), F32));
    assert_eq!(costs(&gpu), [16.0, 50.0, 18.0]);
    assert_eq!(costs(&cpu), [18.0, 28.0, 18.0]);
}

#[test]
fn the_built_in_table_is_measured_and_serves_every_card() {
    let profiles = OpProfiles::built_in();
    assert!(std::ptr::eq(profiles, OpProfiles::built_in()));
    let table = profiles.get(&card("T4", 7, 5));
    assert!(table.values().all(|row| row.throughput.is_some()));
    let throughput = |opcode| table[&(opcode, F32)].throughput.unwrap();
    let cost = Target::h100().op_cost(&Op::Unary(UnaryOp::Tanh), F32);
    assert_eq!(cost as f32, (throughput("add") / throughput("tanh")) as f32);
    assert!(table[&("divide", F64)].clock_cycles > table[&("divide", F32)].clock_cycles);
}
