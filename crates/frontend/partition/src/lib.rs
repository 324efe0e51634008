//! Turns a program on whole arrays into the one that each device runs on its parts.
//!
//! A [`rule`] says which axes of an op's arrays belong together. Through the rules, partition specs [`propagate`] from the
//! arrays that have one to all others. Each op is then made [`local`] under whichever partition spec moves the fewest bytes,
//! and what arrives in another is [`reshard`]ed. An axis that no rule covers is gathered, so every op has an answer.

mod assignment;
mod combine;
mod halo;
mod indexing;
mod local;
mod mesh;
mod pieces;
mod propagate;
mod ragged;
mod regather;
mod reshard;
mod rule;
mod shifts;

use ferrox_ir::{Builder, Graph, Module, Partitioning};
use itertools::Itertools;

use self::local::Partitioner;
use self::mesh::Mesh;
pub use self::pieces::{joined_along, pieces_along};
use self::propagate::PartitionSpecs;

/// A valid program that Ferrox cannot partition.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unsupported(String);

/// A program for one device is left as it is.
pub fn partition(module: Module) -> Result<Module, Unsupported> {
    let Some(Partitioning { devices, parameters, unreduced, .. }) = module.partitioning else { return Ok(module) };
    let whole = &module.main;
    let mesh = Mesh::of(whole, &parameters, devices)?;
    let parameters = parameters.iter().map(|spec| mesh.refined(spec)).collect_vec();
    let mut types = whole.types(whole.parameters());
    for (position, (ty, spec)) in types.iter_mut().zip(&parameters).enumerate() {
        if spec.whole(&spec.part(ty)) != *ty {
            return Err(Unsupported(format!(
                "argument {position}, a {ty}, does not divide into {:?} parts",
                spec.parts()
            )));
        }
        *ty = spec.part(ty);
    }

    let on_parts = |whole: &Graph| {
        let (specs, scope) = PartitionSpecs::propagate(whole, &parameters, &mesh);
        let results = scope.results.iter().map(|&array| mesh.in_named_axes(specs.of(array))).collect_vec();
        let (mut b, arguments) = Builder::with_parameters(types.clone());
        let mut partitioner = Partitioner { mesh: &mesh, specs: &specs, gathered: Vec::new() };
        let values = partitioner.inline(&mut b, whole, &scope, &arguments, &results);
        let gathered = partitioner.gathered.into_iter().unique().collect();
        (
            b.finish(&values),
            Partitioning { devices, parameters: parameters.clone(), results, unreduced: unreduced.clone(), gathered },
        )
    };
    // Along an axis that is not cut, a roll is faster as it was written.
    let mut best = on_parts(whole);
    if !best.1.gathered.is_empty() {
        best = std::cmp::min_by_key(best, on_parts(&shifts::run(whole)), |(_, shares)| shares.gathered.len());
    }
    Ok(Module { main: combine::run(&best.0), partitioning: Some(best.1), ..module })
}
