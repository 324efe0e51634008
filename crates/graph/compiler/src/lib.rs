//! The passes from graph IR to a thunk program. [`PASSES`] lists them in order.

mod lower;
mod passes;
mod readers;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use ferrox_device_model::Target;
use ferrox_ir::{Graph, Module};
use ferrox_program::Program;
use rayon::{ThreadPool, ThreadPoolBuildError, ThreadPoolBuilder};

use self::passes::*;

#[derive(Debug, thiserror::Error)]
pub enum CompileError {
    /// A valid program that Ferrox cannot compile. The text names the op, its types and its source line.
    #[error("{0}")]
    Unsupported(String),
    /// An array that is larger than any device.
    #[error("out of memory: {bytes} bytes were requested for {subject}, and no device has that many")]
    TooLarge { bytes: usize, subject: String },
    /// A bug in Ferrox.
    #[error("internal compiler error: {0}")]
    Internal(String),
}

type Pass = fn(&Graph, &Target) -> Result<Graph, CompileError>;

/// The graph passes. The last leaves only fusions, library calls and control flow, which become thunks.
pub const PASSES: &[(&str, Pass)] = &[
    ("simplify", |graph, _| Ok(simplify::run(graph))),
    ("loops", |graph, target| Ok(loops::run(graph, target))),
    ("scans", |graph, target| Ok(loops::shorten(graph, target))),
    ("convolutions", |graph, target| Ok(convolutions::run(graph, target))),
    ("decompose", |graph, target| {
        let options = ferrox_decompose::Options { serial: !target.is_gpu(), libraries: target.libraries };
        ferrox_decompose::decompose(graph, &options).map_err(|error| CompileError::Unsupported(error.0))
    }),
    ("merge-dots", |graph, target| Ok(if target.is_gpu() { merge_dots::run(graph) } else { graph.clone() })),
    ("simplify-core", |graph, _| Ok(simplify::run(graph))),
    ("attention", |graph, target| Ok(attention::run(graph, target))),
    ("select-matmul", |graph, target| Ok(simplify::run(&select_matmul::run(graph, target)))),
    ("align", |graph, target| Ok(align::run(graph, target))),
    ("merge-scatters", |graph, _| Ok(merge_scatters::run(graph))),
    ("form-fma", |graph, _| Ok(form_fma::run(graph))),
    ("split-reductions", |graph, target| Ok(split_reductions::run(graph, target))),
    ("rotate", |graph, target| Ok(rotate::run(graph, target))),
    ("library-slices", |graph, _| Ok(library_slices::run(graph))),
    ("loop-starts", |graph, _| Ok(loop_starts::run(graph))),
    ("fuse", fuse::run),
    ("batch", |graph, target| Ok(batch::run(graph, target))),
    ("unroll", |graph, _| Ok(unroll::run(graph))),
    ("overlap", |graph, target| Ok(overlap::run(graph, target))),
];

/// Compiles `module` for `target`. Never panics.
pub fn compile(module: &Module, target: &Target) -> Result<Program, CompileError> {
    guarded(|| {
        let graph = run_passes(&module.main, target, PASSES)?;
        tracing::info_span!("lower").in_scope(|| lower::run(module, &graph, target))
    })
}

/// The graph as the pass of that name leaves it, or `None` if there is no such pass.
pub fn graph_after(pass: &str, module: &Module, target: &Target) -> Option<Result<Graph, CompileError>> {
    let last = PASSES.iter().position(|(name, _)| *name == pass)?;
    Some(guarded(|| run_passes(&module.main, target, &PASSES[..=last])))
}

/// A line for each loop of `module`: the form that it takes, and why that is not a faster one.
pub fn describe_loops(module: &Module, target: &Target) -> Result<String, CompileError> {
    guarded(|| {
        let mut text = String::new();
        loops::forms::describe(&simplify::run(&module.main), target, 0, &mut text);
        Ok(text)
    })
}

fn run_passes(graph: &Graph, target: &Target, passes: &[(&str, Pass)]) -> Result<Graph, CompileError> {
    let mut latest = None;
    for (name, pass) in passes {
        let next = tracing::info_span!("pass", name).in_scope(|| pass(latest.as_ref().unwrap_or(graph), target))?;
        if cfg!(debug_assertions) {
            ferrox_ir::verify(&next).map_err(|error| CompileError::Internal(format!("after {name}: {error}")))?;
        }
        latest = Some(next);
    }
    Ok(latest.expect("there is a first pass"))
}

/// Runs `work` on the compiler's threads, and turns a panic into an error.
fn guarded<T: Send>(work: impl FnOnce() -> Result<T, CompileError> + Send) -> Result<T, CompileError> {
    /// Kernels are surveyed and emitted by recursion over their ops. Only the pages that are touched cost memory.
    const STACK_BYTES: usize = 64 << 20;
    static POOL: LazyLock<Result<ThreadPool, ThreadPoolBuildError>> = LazyLock::new(|| {
        ThreadPoolBuilder::new().stack_size(STACK_BYTES).thread_name(|i| format!("ferrox-compile-{i}")).build()
    });

    let pool = POOL.as_ref().map_err(|error| CompileError::Internal(format!("cannot start threads: {error}")))?;
    catch_unwind(AssertUnwindSafe(|| pool.install(work))).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
        Err(CompileError::Internal(text.unwrap_or("a pass panicked").into()))
    })
}
