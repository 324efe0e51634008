//! The order of the graph passes, and the loop that runs them.

use ferrox_device_model::Target;
use ferrox_ir::Graph;
use ferrox_program::Remark;

use crate::CompileError;
use crate::context::{Context, Rewrite};
use crate::passes::*;

/// A graph pass.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    /// What settings and the command line call it.
    pub name: &'static str,
    /// Whether it can be switched off. Even then it runs, but its [`Context`] allows no optional rewrite.
    pub is_optional: bool,
    pub run: Run,
}

type Run = fn(&Graph, &Context) -> Result<Graph, CompileError>;

const fn optional(name: &'static str, run: Run) -> Pass {
    Pass { name, is_optional: true, run }
}

const fn required(name: &'static str, run: Run) -> Pass {
    Pass { name, is_optional: false, run }
}

/// The graph passes, in order.
pub const PASSES: &[Pass] = &[
    // On StableHLO's own ops.
    optional("grids", |graph, cx| Ok(grids::run(graph, cx))),
    optional("simplify", |graph, cx| Ok(simplify::run(graph, cx))),
    optional("updates", |graph, cx| Ok(updates::run(graph, cx))),
    optional("loops", |graph, cx| Ok(loops::run(graph, cx))),
    optional("scans", |graph, cx| Ok(loops::shorten(graph, cx))),
    optional("stack-stores", |graph, cx| Ok(caches::stores::run(graph, cx))),
    optional("convolutions", |graph, cx| Ok(convolutions::run(graph, cx))),
    optional("factorisations", |graph, cx| Ok(loops::factorisations::run(graph, cx))),
    required("decompose", decompose::run),
    // On core ops, of which kernels are made.
    optional("offload", |graph, cx| Ok(offload::run(graph, cx))),
    optional("merge-dots", |graph, cx| Ok(merge_dots::run(graph, cx))),
    optional("flatten-branches", |graph, cx| Ok(flatten_branches::run(graph, cx))),
    optional("simplify-core", |graph, cx| Ok(simplify::run(graph, cx))),
    optional("caches", |graph, cx| Ok(caches::run(graph, cx))),
    optional("attention", |graph, cx| Ok(attention::run(graph, cx))),
    optional("narrow-types", |graph, cx| Ok(narrow_types::run(graph, cx))),
    required("select-matmul", |graph, cx| Ok(select_matmul::run(graph, cx.target))),
    optional("simplify-matmul", |graph, cx| Ok(simplify::run(graph, cx))),
    optional("stencils", |graph, cx| Ok(stencils::run(graph, cx))),
    optional("align", |graph, cx| Ok(align::run(graph, cx))),
    optional("sum-matmuls", |graph, cx| Ok(sum_matmuls::run(graph, cx))),
    optional("rolls", |graph, cx| Ok(rolls::run(graph, cx))),
    optional("merge-scatters", |graph, cx| Ok(merge_scatters::run(graph, cx))),
    optional("split-epilogues", |graph, cx| Ok(split_epilogues::run(graph, cx))),
    optional("split-softmax", |graph, cx| Ok(split_softmax::run(graph, cx))),
    optional("form-fma", |graph, cx| Ok(form_fma::run(graph, cx))),
    optional("split-reductions", |graph, cx| Ok(split_reductions::run(graph, cx))),
    optional("rotate", |graph, cx| Ok(rotate::run(graph, cx))),
    optional("transfer-rows", |graph, cx| Ok(offload::rows::run(graph, cx))),
    optional("library-slices", |graph, cx| Ok(library_slices::run(graph, cx))),
    optional("loop-starts", |graph, cx| Ok(loop_starts::run(graph, cx))),
    optional("fuse", fuse::run),
    // On kernels, library calls and control flow.
    optional("batch", |graph, cx| Ok(batch::run(graph, cx))),
    optional("unroll", |graph, cx| Ok(unroll::run(graph, cx))),
    optional("overlap", |graph, cx| Ok(overlap::run(graph, cx))),
    optional("transfers", |graph, cx| Ok(offload::schedule::run(graph, cx))),
];

/// Ways to depart from the usual compilation, for finding a fault in it.
#[derive(Clone, Debug)]
pub struct Options {
    pub passes: Vec<Pass>,
    /// The names of the optional passes that are switched off.
    pub skipped_passes: Vec<&'static str>,
    /// No optional rewrite is made after this many.
    pub most_rewrites: usize,
    /// Whether the graph is verified after every pass, and every kernel once it is generated.
    pub verifies: bool,
}

impl Default for Options {
    fn default() -> Self {
        let verifies = cfg!(debug_assertions);
        Self { passes: PASSES.to_vec(), skipped_passes: Vec::new(), most_rewrites: usize::MAX, verifies }
    }
}

impl Options {
    /// Whether they ask for nothing but the usual compilation.
    pub fn are_usual(&self) -> bool {
        let usual = Self::default();
        self.skipped_passes.is_empty() && self.most_rewrites == usual.most_rewrites && self.verifies == usual.verifies
    }

    /// These options, less the passes that follow the one of that name. `None` if there is no such pass.
    pub fn ending_with(mut self, name: &str) -> Option<Self> {
        self.passes.truncate(1 + self.passes.iter().position(|pass| pass.name == name)?);
        Some(self)
    }
}

/// What a pass has done.
pub struct Stage<'a> {
    pub pass: &'static str,
    pub graph: &'a Graph,
    /// How many rewrites the passes before it made.
    pub earlier_rewrites: usize,
    pub rewrites: &'a [Rewrite],
}

/// The graph after the last pass, and the remarks of the passes.
pub(crate) fn run(
    graph: &Graph,
    target: &Target,
    options: &Options,
    mut observe: impl FnMut(Stage),
) -> Result<(Graph, Vec<Remark>), CompileError> {
    let (mut latest, mut earlier_rewrites, mut all_remarks) = (None, 0, Vec::new());
    for &Pass { name, run, .. } in &options.passes {
        let allowance =
            if options.skipped_passes.contains(&name) { 0 } else { options.most_rewrites - earlier_rewrites };
        let cx = Context::new(target, allowance);
        let next = tracing::info_span!("pass", name).in_scope(|| run(latest.as_ref().unwrap_or(graph), &cx))?;
        let (rewrites, remarks) = cx.into_records();
        observe(Stage { pass: name, graph: &next, earlier_rewrites, rewrites: &rewrites });
        if options.verifies {
            ferrox_ir::verify(&next).map_err(|error| CompileError::Internal(format!("after {name}: {error}")))?;
        }
        all_remarks.extend(remarks);
        (latest, earlier_rewrites) = (Some(next), earlier_rewrites + rewrites.len());
    }
    Ok((latest.unwrap_or_else(|| graph.clone()), all_remarks))
}
