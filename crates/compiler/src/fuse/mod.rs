//! Decides which values are stored, and which kernel computes each.
//!
//! A stored value is a *root* of some cluster; every other op is computed by whichever kernels need it. The first
//! clusters come from structure alone, and compute nothing twice. From there the cost model has the say: a root goes
//! when its readers can recompute it for less, and two clusters merge when one kernel would beat the two.

mod clusters;
mod extract;
mod merge;
mod order;
mod recompute;

use ferrox_ir::{Graph, Op, rewrite_graph};
use ferrox_target::Target;

use self::clusters::Clusters;
use self::merge::Partners;
use crate::{CompileError, with_bodies};

pub fn run(graph: &Graph, target: &Target) -> Result<Graph, CompileError> {
    fuse(graph, target, false)
}

fn fuse(graph: &Graph, target: &Target, repeats: bool) -> Result<Graph, CompileError> {
    let mut failure = None;
    let graph = rewrite_graph(graph, |b, node, operands| {
        let fuse_body = |body: &Graph| {
            fuse(body, target, repeats || !matches!(node.op, Op::Case(_))).unwrap_or_else(|error| {
                failure = Some(error);
                body.clone()
            })
        };
        b.push(with_bodies(&node.op, fuse_body), operands)
    });
    if let Some(error) = failure {
        return Err(error);
    }

    let mut clusters = Clusters::new(&graph, target, repeats, ferrox_codegen::roots(&graph))?;
    // Launches do not count yet: merging saves them too, and without computing anything twice.
    clusters.recompute(false);
    clusters.merge(Partners::LongReaders);
    clusters.merge(Partners::Readers);
    clusters.merge(Partners::Siblings);
    clusters.recompute(true);
    clusters.tried.clear();
    clusters.merge(Partners::Neighbours);
    Ok(clusters.into_graph())
}
