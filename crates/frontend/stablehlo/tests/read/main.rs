mod chlo;
mod errors;
mod fixtures;
mod meaning;
mod robustness;
mod text;

use ferrox_ir::{Module, verify};

fn read(source: impl AsRef<[u8]>) -> Module {
    let module = ferrox_stablehlo::read(source.as_ref(), "test.mlir").unwrap();
    verify(&module.main).unwrap();
    module
}

/// The kind and message of the error that `source` gives.
fn error(source: impl AsRef<[u8]>) -> String {
    match ferrox_stablehlo::read(source.as_ref(), "test.mlir").unwrap_err() {
        ferrox_stablehlo::ReadError::Invalid(message) => format!("invalid: {message}"),
        ferrox_stablehlo::ReadError::Unsupported(message) => format!("unsupported: {message}"),
    }
}

/// The values of the results of a program without arguments.
fn evaluate(source: &str) -> Vec<Vec<f64>> {
    let results = ferrox_interp::evaluate(&read(source).main, &[]).unwrap();
    results.iter().map(|result| (0..result.ty().count()).map(|index| result.f64_at(index)).collect()).collect()
}
