//! The command, with faults planted in the compiler's passes.

use clap::Parser;
use ferrox_compiler::{CompileError, Context, Options};
use ferrox_ir::{BinaryOp, Graph, Op, rewrite_graph};

use crate::Command;

const PROGRAM: &str = "func.func @main(%x: tensor<64xf32>, %y: tensor<64xf32>) -> tensor<64xf32> {
  %0 = stablehlo.add %x, %y : tensor<64xf32>
  %1 = stablehlo.maximum %0, %y : tensor<64xf32>
  %2 = stablehlo.subtract %1, %x : tensor<64xf32>
  %3 = stablehlo.multiply %2, %0 : tensor<64xf32>
  return %3 : tensor<64xf32>
}";

/// What the command prints, and its error.
fn check(options: &Options) -> (String, Option<String>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, PROGRAM).unwrap();
    let line = ["ferrox", "check", file.path().to_str().unwrap(), "--target", "H100", "--seed", "1"];
    let Command::Check(command) = Command::parse_from(line) else { unreachable!() };
    let mut out = Vec::new();
    let error = command.run_with(options, &mut out).err().map(|error| error.to_string());
    (String::from_utf8(out).unwrap(), error)
}

fn with_pass(name: &str, run: fn(&Graph, &Context) -> Result<Graph, CompileError>) -> Options {
    let mut options = Options::default();
    options.passes.iter_mut().find(|pass| pass.name == name).unwrap().run = run;
    options
}

/// Swaps the operands of binary ops, which is wrong for a subtraction alone.
fn commuted(graph: &Graph, is_allowed: impl Fn(&ferrox_ir::Node) -> bool) -> Graph {
    rewrite_graph(graph, |b, node, operands| match node.op {
        Op::Binary(BinaryOp::Add | BinaryOp::Max | BinaryOp::Sub | BinaryOp::Mul) if is_allowed(node) => {
            b.push(node.op.clone(), &[operands[1], operands[0]])
        }
        _ => b.push(node.op.clone(), operands),
    })
}

#[test]
fn the_real_passes_change_nothing() {
    let (out, error) = check(&Options::default());
    assert_eq!(error, None, "{out}");
    assert_eq!(out.matches(" same\n").count(), ferrox_compiler::PASSES.len());
}

#[test]
fn a_planted_fault_is_traced_to_its_pass_and_its_rewrite() {
    let options = with_pass("form-fma", |graph, cx| Ok(commuted(graph, |node| cx.allows("commute", node))));
    let (out, error) = check(&options);
    let error = error.unwrap();
    assert!(
        error.contains("the pass form-fma, at rewrite 3: commute, on subtract at ") && error.contains(":4:"),
        "{error}"
    );
    let differing: Vec<_> = out.lines().filter(|line| line.contains("DIFFERS")).collect();
    assert!(matches!(differing[..], [line] if line.starts_with("form-fma") && line.contains("64 of 64")), "{out}");

    assert_eq!(check(&Options { most_rewrites: 2, ..options.clone() }).1, None);
    assert_eq!(check(&Options { skipped_passes: vec!["form-fma"], ..options }).1, None);
}

#[test]
fn a_fault_outside_any_optional_rewrite_is_traced_to_its_pass() {
    let (_, error) = check(&with_pass("decompose", |graph, _| Ok(commuted(graph, |_| true))));
    assert!(error.unwrap().ends_with("the pass decompose, even without its optional rewrites"));
}
