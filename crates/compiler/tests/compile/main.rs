//! The compiler's decisions, from StableHLO text and without a device.

mod attention;
mod fusion;
mod loops;
mod memory;
mod op_costs;
mod products;
mod scans;
mod simplify;
mod sizes;

use ferrox_ir::Module;
use ferrox_program::{Program, ThunkKind};
use ferrox_target::Target;

/// `text` is a function's signature and body. `<4xf32>` stands for a tensor, and `s.` for `stablehlo.`.
fn module(text: &str) -> Module {
    let text = [" <", "(<"]
        .iter()
        .fold(text.replace("s.", "stablehlo."), |text, before| text.replace(before, &before.replace('<', "tensor<")));
    ferrox_stablehlo::read(format!("func.func @main{text}").as_bytes(), "test").unwrap()
}

fn after(pass: &str, text: &str) -> String {
    ferrox_compiler::graph_after(pass, &module(text), &Target::h100()).unwrap().unwrap().to_string()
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
            ThunkKind::Gemm { .. } => "gemm",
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
