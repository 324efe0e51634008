//! Leaves only core ops and library calls, by `ferrox_decompose` with the options that suit the target.

use ferrox_decompose::{Options, decompose};
use ferrox_device_model::Architecture;
use ferrox_ir::Graph;

use super::select_matmul::{has_convolution_kernel, has_ragged_kernel};
use crate::{CompileError, Context};

pub fn run(graph: &Graph, cx: &Context) -> Result<Graph, CompileError> {
    let options = Options {
        few_threads: cx.target.threads_are_vector_lanes(),
        libraries: cx.target.libraries,
        nvidia_libraries: cx.target.has_nvidia_libraries(),
        transform_bytes: match cx.target.architecture {
            // The kernel pads its lines, and may have other uses for shared memory.
            Architecture::Gpu(capability) => capability.shared_bytes_per_block(1) * 3 / 4,
            Architecture::Cpu => 0,
        },
        reads_windows: Some(&|spec, elements| has_convolution_kernel(elements, spec.result, spec.precision, cx.target)),
        keeps_ragged_dot: Some(&|dot, operands| has_ragged_kernel(dot, operands, cx.target)),
    };
    decompose(graph, &options).map_err(|error| CompileError::Unsupported(error.0))
}
