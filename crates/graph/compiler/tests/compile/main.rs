//! The compiler's decisions, from StableHLO text and without a device.

mod attention;
mod calls;
mod cards;
mod convolutions;
mod decoding;
mod factorisations;
mod fusion;
mod guards;
mod host_matmuls;
mod large_matmuls;
mod loops;
mod matmuls;
mod memory;
mod narrow_types;
mod offload;
mod op_costs;
mod overlap;
mod partition;
mod scans;
mod schedule;
mod simplify;
mod sizes;
mod stencils;
mod updates;

use ferrox_compiler::Options;
use ferrox_device_model::Target;
use ferrox_ir::Module;
use ferrox_program::{Program, ThunkKind};

/// `<4xf32>` stands for a tensor, and `s.` for `stablehlo.`.
fn expanded(text: &str) -> String {
    let text = text.replace("s.", "stablehlo.");
    [" <", "(<"].iter().fold(text, |text, before| text.replace(before, &before.replace('<', "tensor<")))
}

/// `text` is a function's signature and body, before it is [`expanded`].
fn module(text: &str) -> Module {
    ferrox_stablehlo::read(format!("func.func @main{}", expanded(text)).as_bytes(), "test").unwrap()
}

fn after(pass: &str, text: &str) -> String {
    after_for(&Target::h100(), pass, text)
}

fn after_for(target: &Target, pass: &str, text: &str) -> String {
    let options = Options::default().ending_with(pass).unwrap();
    ferrox_compiler::optimise(&module(text).main, target, &options).unwrap().to_string()
}

fn compile(text: &str) -> Program {
    ferrox_compiler::compile(&module(text), &Target::h100()).unwrap()
}

/// The kinds of all thunks, each before its children.
fn kinds(program: &Program) -> Vec<&'static str> {
    let mut kinds = Vec::new();
    program.root.for_all(&mut |thunk| {
        kinds.push(match thunk.kind {
            ThunkKind::Kernel(_) => "kernel",
            ThunkKind::Call { callee: ferrox_ir::Callee::Gemm(_), .. } => "gemm",
            ThunkKind::Copy { .. } => "copy",
            ThunkKind::Repeat { .. } => "repeat",
            ThunkKind::While { .. } => "while",
            _ => "other",
        });
    });
    kinds
}

fn arena_bytes(program: &Program) -> usize {
    program.allocations.last().unwrap().bytes
}
