//! `ferrox run`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use ferrox::{Buffer, ElementType};
use ferrox_ir::{Literal, TensorType};
use itertools::Itertools;

use crate::arrays::Format;
use crate::files;
use crate::inputs::Inputs;
use crate::program::ProgramFile;

/// Run a program once, and print the start of each result
#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    program: ProgramFile,
    #[command(flatten)]
    inputs: Inputs,
    /// Write the results: all to one .npz or .safetensors file, or each to a file of its own, which may be .npy
    #[arg(short, long = "output", value_name = "FILE")]
    outputs: Vec<PathBuf>,
}

impl Run {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let formats: Vec<_> = self.outputs.iter().map(|path| Format::of_output(path)).try_collect()?;
        ensure!(self.outputs.iter().all_unique(), "an output is named twice");
        let (device, executable) = self.program.open()?;
        let elements = executable.results().iter().map(|shape| shape.element()).filter(|&e| e != ElementType::Token);
        let elements = elements.collect_vec();
        let share = match formats[..] {
            [] | [Format::Npz | Format::Safetensors] => elements.len(),
            _ if formats.len() == elements.len() => 1,
            _ => anyhow::bail!(
                "the program has {} results, but -o names {}: name a file for each, or one .npz or .safetensors file",
                elements.len(),
                formats.len()
            ),
        };
        let part = |file: usize| file * share..(file + 1) * share;
        for (file, format) in formats.iter().enumerate() {
            elements[part(file)].iter().try_for_each(|&element| format.check(element))?;
        }

        let results = executable.execute(self.inputs.upload(&device, &executable)?)?;
        let results: Vec<_> = results.iter().map(download).try_collect()?;
        let results = results.into_iter().filter(|result| result.ty().element != ElementType::Token).collect_vec();
        for (file, (path, format)) in self.outputs.iter().zip(formats).enumerate() {
            files::write(path, &format.encode(&results[part(file)])?)?;
        }
        Ok(results.iter().try_for_each(|result| writeln!(out, "{} {result:?}", result.ty()))?)
    }
}

pub fn download(buffer: &Buffer) -> Result<Literal> {
    let shape = buffer.shape();
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(shape.bytes()).with_context(|| format!("the host has no room for a {shape}"))?;
    bytes.resize(shape.bytes(), 0);
    buffer.read_bytes(&mut bytes)?;
    Ok(Literal::new(TensorType::new(shape.element(), shape.dims()), bytes))
}
