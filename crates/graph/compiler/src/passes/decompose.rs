//! Leaves only core ops and library calls, by `ferrox_decompose` with the options that suit the target.

use ferrox_decompose::{Options, decompose};
use ferrox_ir::Graph;

use super::select_matmul::has_ragged_kernel;
use crate::{CompileError, Context};

pub fn run(graph: &Graph, cx: &Context) -> Result<Graph, CompileError> {
    let options = Options {
        few_threads: cx.target.threads_are_vector_lanes(),
        libraries: cx.target.libraries,
        nvidia_libraries: cx.target.has_nvidia_libraries(),
        keeps_ragged_dot: Some(&|dot, operands| has_ragged_kernel(dot, operands, cx.target)),
    };
    decompose(graph, &options).map_err(|error| CompileError::Unsupported(error.0))
}
