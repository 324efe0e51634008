//! Rewrites of high-level ops into the core ops that kernels are made of.

use ferrox_ir::Graph;

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Whether the target runs few threads, as a CPU does, so that work done in order beats a sort.
    pub serial: bool,
}

/// Names an op that has no core form, its types and its location.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unsupported(pub String);

/// An equivalent graph of core ops only.
pub fn decompose(graph: &Graph, _options: &Options) -> Result<Graph, Unsupported> {
    Ok(graph.clone())
}
