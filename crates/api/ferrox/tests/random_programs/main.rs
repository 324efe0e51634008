//! Seeded random programs, compiled for each back end and compared with the interpreter.
//!
//! `FERROX_TEST_SEEDS=FIRST..END` chooses the programs; a failure prints its seed and its graph.

mod generator;

use std::ops::Range;
use std::sync::Arc;

use ferrox_device_model::Target;
use ferrox_ir::{Literal, Module};
use ferrox_runtime::Device;

#[test]
fn cpu_agrees_with_the_interpreter() {
    check(&ferrox_cpu::executor(0).unwrap(), 0..150);
}

#[test]
fn the_simulated_gpu_agrees_with_the_interpreter() {
    check(&ferrox_sim::executor(0).unwrap(), 0..150);
}

#[test]
fn other_simulated_cards_agree_with_the_interpreter() {
    for (card, seeds) in [("sm_75", 150..180), ("sm_120", 180..210)] {
        check(&ferrox_sim::executor_for(Target::named(card).unwrap(), 0).unwrap(), seeds);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_agrees_with_the_interpreter() {
    check(&ferrox_cuda::executor(0).unwrap(), 0..150);
}

fn check(device: &Device, default_seeds: Range<u64>) {
    let seeds = std::env::var("FERROX_TEST_SEEDS").map_or(default_seeds, |text| {
        let (first, end) = text.split_once("..").expect("FERROX_TEST_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let mut failures = Vec::new();
    for seed in seeds {
        let (module, arguments) = generator::program(seed);
        if let Err(reason) = run(device, &module, &arguments) {
            if failures.is_empty() {
                eprintln!("{module}");
            }
            failures.push(format!("seed {seed}: {reason}"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn run(device: &Device, module: &Module, arguments: &[Literal]) -> Result<(), Box<dyn std::error::Error>> {
    let expected = ferrox_interp::evaluate(&module.main, arguments)?;
    let program = device.load(Arc::new(ferrox_compiler::compile(module, device.target())?))?;
    // Later calls may replay a graph, and find the arena as an earlier one left it.
    for _ in 0..if device.target().name == "sim" { 1 } else { 3 } {
        let mut buffers =
            arguments.iter().map(|a| device.upload(a.ty().clone(), a.bytes())).collect::<Result<_, _>>()?;
        for (position, (result, expected)) in
            program.execute(&mut buffers, None)?.results.iter().zip(&expected).enumerate()
        {
            let actual = Literal::new(result.ty().clone(), result.to_vec()?);
            if let Some(at) = (0..actual.ty().count()).find(|&at| actual.f64_at(at) != expected.f64_at(at)) {
                let (got, wanted) = (actual.f64_at(at), expected.f64_at(at));
                return Err(format!("element {at} of result {position} is {got}, not {wanted}").into());
            }
        }
    }
    Ok(())
}
